"""Histories as real clients resend them."""

import asyncio
import json
from itertools import islice, pairwise

import pytest

from ctxstream.processors.testing import assistant, system, user
from tests.support import garden
from tests.support.counting import tokens_of_request

pytestmark = pytest.mark.kafka
CHAT = list(islice(garden.chat(), 61))
MARK = {"cache_control": {"type": "ephemeral"}}
CLAUDE = {"model": "claude-sonnet-5-5", "max_tokens": 100}


@pytest.fixture
async def ask(start_proxy, model, settled):
    """Sends a history through two gateways in turn, and returns the messages that the model got."""
    gateways = [await start_proxy(), await start_proxy()]

    async def send(messages, path="/v1/chat/completions", headers=None, **fields):
        gateways.reverse()
        send.response = await gateways[0].post(
            path, json={"model": "gpt-5.4", "messages": messages, **fields}, headers=headers
        )
        assert send.response.headers["x-ctxstream-outcome"] == "managed"
        await settled()
        send.sessions.add(send.response.headers["x-ctxstream-session"])
        return model.calls[-1].body["messages"]

    send.sessions = set()
    return send


async def compacted(ask, head=(), **options):
    """Play the chat until it has been compacted and has grown a little again. Returns it, and its last request."""
    sizes = []
    for end in range(1, len(CHAT), 2):
        sizes.append(len(sent := await ask([*head, *CHAT[:end]], **options)))
        if sizes[-4:] == sorted(sizes[-4:]) and sizes[-1] < end - 8:
            return CHAT[:end], sent
    raise AssertionError("the chat was never compacted")


async def test_only_what_is_new_goes_to_kafka(ask, turns_of):
    tools = [{"type": "function", "function": {"name": "moisture", "description": "THE TOOL"}}]
    for end in range(1, 20, 2):
        await ask([system("THE PROMPT"), *CHAT[:end]], tools=tools)

    turns = await turns_of(ask.response)

    assert [message for turn in turns for message in turn["messages"]] == [system("THE PROMPT"), *CHAT[:19]]
    assert str(turns).count("THE TOOL") == 1 and len(turns) == 10


@pytest.mark.parametrize(
    ("kept", "added"),
    [(0, []), (-2, []), (-1, [user("Edited")]), (-5, [user("Edited")]), (0, [assistant("Yes"), user("Summarize")])],
    ids=["retry", "regenerate", "edit", "earlier edit", "side question"],
)
async def test_a_revision_keeps_the_session_and_its_prefix(ask, kept, added):
    chat, before = await compacted(ask)

    assert await ask([*chat[: kept or None], *added]) == [*before[: kept or None], *added]
    assert await ask(CHAT[: len(chat) + 2]) == [*before, *CHAT[len(chat) : len(chat) + 2]]
    assert len(ask.sessions) == 1


@pytest.mark.parametrize("hint", [{}, {"x-ctxstream-session": "one"}, {"x-claude-code-session-id": "one"}])
async def test_side_requests_under_the_same_id_disturb_nothing(ask, hint):
    chat, before = await compacted(ask, [system("Advise")], headers=hint)
    sides = [
        [system("Write a title"), user("Beds")],
        chat[:1],
        [*chat[:2], user("A title?")],
        [user("Summary"), *chat[-2:]],
    ]

    for side in sides:
        assert await ask(side, headers=hint) == side
    await ask(chat, model="gpt-5.4-mini", headers=hint)
    await ask([system("Summarize"), *chat, user("Now")], headers=hint)

    assert await ask([system("Advise"), *chat], headers=hint) == before


async def test_reminders_and_a_changing_prompt_keep_one_session_and_the_prefix(ask):
    requests = []
    for end in range(3, len(CHAT), 2):
        question = user(f"{CHAT[end - 1]['content']}\n<reminder>{end}</reminder>")
        requests.append(await ask([system(f"Minute {end}"), *CHAT[: end - 1], question]))
        assert (requests[-1][0], requests[-1][-1]) == (system(f"Minute {end}"), question)
        assert "<reminder>" not in str(requests[-1][:-1])

    breaks = [one[1:-1] != later[1 : len(one) - 1] for one, later in pairwise(requests)]
    assert len(ask.sessions) == 1 and 1 <= sum(breaks) <= 4


async def test_a_client_that_blanks_old_results_keeps_its_session(ask):
    chat = list(islice(garden.chat(rows=2), 31))
    for end in range(3, len(chat) + 1, 4):
        history = [
            one | {"content": "[gone]"} if "tool_call_id" in one and at < end - 8 else one
            for at, one in enumerate(chat[:end])
        ]
        assert [one.get("content") for one in await ask(history)] == [one.get("content") for one in history]

    assert len(ask.sessions) == 1


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/chat/completions"])
async def test_moving_cache_marks_change_nothing_and_never_pile_up(ask, turns_of, path):
    for end in range(1, 16, 2):
        marked = user([{"type": "text", "text": CHAT[end - 1]["content"], **MARK}])
        sent = await ask([*CHAT[: end - 1], marked], path, **CLAUDE)
        assert sent[-1] == marked and json.dumps(sent).count("cache_control") <= 4

    assert sum(len(turn["messages"]) for turn in await turns_of(ask.response)) == 15


async def test_conversations_with_one_opening_never_mix_and_each_keeps_its_prefix(ask):
    chats = {name: [user("Hi"), *islice(garden.chat(start=1000 * name), 1, 61)] for name in (1, 2, 3)}
    last, breaks = {name: [] for name in chats}, 0
    for end in range(1, 61, 2):
        for name, chat in chats.items():
            sent = await ask(chat[:end])
            assert [other for other in chats if f"B-{other}0" in str(sent)] == [name] * (end > 1)
            breaks, last[name] = breaks + (sent[: len(last[name])] != last[name]), sent

    assert len(ask.sessions) == 3 and 3 <= breaks <= 12


async def test_calls_that_race_for_one_session_each_get_their_own_history(start_proxy, model):
    http = await start_proxy()
    histories = [[*CHAT[: 2 * (number % 5) + 2], user(f"Question {number}")] for number in range(20)]

    await asyncio.gather(
        *(
            http.post(
                "/v1/chat/completions", json={"model": "gpt-5.4", "messages": [system(str(n % 3)), *history], "seed": n}
            )
            for n, history in enumerate(histories)
        )
    )

    assert {call.body["seed"]: call.body["messages"] for call in model.calls} == {
        n: [system(str(n % 3)), *history] for n, history in enumerate(histories)
    }
    assert 'outcome="managed",reason=""} 20' in (await http.get("/metrics")).text


async def test_keys_and_hints_keep_equal_histories_apart_but_our_own_header_does_not(ask, key):
    for headers in ({}, {"authorization": f"Bearer {key}2"}, {"x-api-key": key}, {"x-ctxstream-session": "a"}, {}):
        await ask(CHAT[:3], headers=headers)
    await ask(CHAT[:3], headers={"x-ctxstream-session": ask.response.headers["x-ctxstream-session"]})

    assert len(ask.sessions) == 4


async def test_a_system_prompt_may_gain_and_lose_messages(ask):
    for end, count in zip(range(1, 13, 2), (0, 1, 3, 1, 0, 2), strict=True):
        history = [*(system(f"Rule {end} {number}") for number in range(count)), *CHAT[:end], system("A later note")]
        assert (await ask(history))[: len(history)] == history


async def test_a_forgotten_session_is_made_again(ask, served):
    _, before = await compacted(ask)
    await asyncio.to_thread(served.run, "forget", *ask.sessions, "--yes")

    sent = await ask(CHAT)

    assert sent[-1] == CHAT[-1] and sent != before and tokens_of_request({"messages": sent}) <= 1500


async def test_usage_that_only_confirms_our_count_goes_with_the_next_call(start_proxy, model, turns_of):
    http, model.count = await start_proxy(), tokens_of_request

    for end in (1, 3, 5):
        response = await http.post("/v1/chat/completions", json={"model": "gpt-5.4", "messages": CHAT[:end]})

    reported = [turn.get("usage", {}).get("prompt_tokens") for turn in await turns_of(response)]
    assert reported == [None, *(tokens_of_request(call.body) for call in model.calls[:2])]


async def test_a_history_too_large_for_one_turn_is_sent_in_several(start_proxy, model, monkeypatch, turns_of):
    monkeypatch.setattr("ctxstream.streams.client.transport.MAX_TURN_BYTES", 4000)

    response = await (await start_proxy()).post("/v1/chat/completions", json={"model": "gpt-5.4", "messages": CHAT})

    turns = await turns_of(response)
    assert len(turns) > 2 and model.calls[0].body["messages"][-1] == CHAT[-1]
    assert [message for turn in turns for message in turn["messages"]][-len(CHAT) :] == CHAT


async def test_thinking_outlasts_a_side_question_and_a_changing_billing_block(ask, model):
    def answer(number):
        return assistant(
            [{"type": "thinking", "thinking": "Hm", "signature": f"s{number}"}, {"type": "text", "text": "So"}]
        )

    history = [user("One"), answer(1), user("Two"), answer(2)]
    for number, messages in enumerate([history[:1], history[:3], [*history, user("Aside")], [*history, user("Three")]]):
        blocks = [
            {"type": "text", "text": f"x-anthropic-billing-header: {number}"},
            {"type": "text", "text": "Advise", **MARK},
        ]
        sent = await ask(messages, "/v1/messages", system=blocks, **CLAUDE)
        assert model.calls[-1].body["system"] == blocks

    assert sent == messages


async def test_counting_tokens_sees_the_shortened_request_and_changes_nothing(ask):
    chat, before = await compacted(ask, path="/v1/messages", **CLAUDE)

    assert await ask(chat, "/v1/messages/count_tokens", model=CLAUDE["model"]) == before
    assert len(await ask(CHAT, "/v1/messages/count_tokens", model=CLAUDE["model"])) < len(chat)

    assert await ask(chat, "/v1/messages", **CLAUDE) == before


@pytest.mark.parametrize("note", ["Plan mode is on", ""])
async def test_a_system_message_at_the_end_of_each_call_costs_no_thinking(ask, note):
    history = [user("One"), system(note)]
    await ask(history, "/v1/messages", **CLAUDE)
    thinking = {"type": "thinking", "thinking": "Hm", "signature": "s1"}
    history += [assistant([thinking, {"type": "text", "text": "So"}]), user("Two"), system(note)]

    sent = await ask(history, "/v1/messages", **CLAUDE)

    assert sent == history
