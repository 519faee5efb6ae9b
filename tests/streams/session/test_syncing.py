import json
from itertools import islice

import hypothesis
import pytest
from hypothesis import strategies as st

from ctxstream.processors.testing import assistant, call, result, system, user
from ctxstream.streams.records.events import SummaryEvent
from tests.support import garden
from tests.support.histories import chat
from tests.support.sessions import WITH_LLM, Driver, restore, stored_state, texts

CHAT = list(islice(garden.chat(rows=10), 83))  # It ends with a result.
MARK = {"cache_control": {"type": "ephemeral"}}


def sync(driver, messages, **turn):
    return driver.send(op="sync", messages=messages, **turn)


def with_llm_summary(**config):
    """A session whose summary could not be made again, so that losing it shows."""
    driver = Driver(max_context_tokens=1500, **WITH_LLM, **config)
    for end in range(1, len(CHAT) + 1, 2):
        sync(driver, [system("Day 1"), *CHAT[:end]])
        if (pending := driver.session.memory.pending) and pending.text is None:
            driver.deliver(SummaryEvent("s", pending.id, driver.now, "THE LLM'S PROSE"))
    before = sync(driver, [system("Day 1"), *CHAT])
    assert "THE LLM'S PROSE" in str(before.request)
    return driver, before.request["messages"]


@pytest.mark.parametrize("window", [{}, {"max_messages": 24}])
def test_it_gives_the_requests_of_append_and_stores_each_message_once(window):
    syncing, appending = (Driver(max_context_tokens=1500, window=window) for _ in range(2))

    for end, message in enumerate(CHAT, 1):
        assert sync(syncing, CHAT[:end]).request == appending.send(message).request
        syncing.restart()

    assert syncing.written < 1.2 * appending.written


def as_blocks(message):
    return (
        message | {"content": [{"text": message["content"], "type": "text", **MARK}]}
        if "content" in message
        else message
    )


@pytest.mark.parametrize("window", [{}, {"max_messages": 40}])
@pytest.mark.parametrize(
    ("resent", "head", "dropped", "added"),
    [
        (CHAT, ["Day 1"], 0, []),
        (list(map(as_blocks, CHAT)), ["Day 1"], 0, []),
        ([one | {"id": str(n), "refusal": None, "annotations": []} for n, one in enumerate(CHAT)], ["Day 1"], 0, []),
        (CHAT[:-2], ["Day 1"], 2, []),
        ([*CHAT[:-3], user("Edited")], ["Day 1"], 3, [user("Edited")]),
        (CHAT, ["Day 2"], 0, []),
        (CHAT[:-2], ["Day 2"], 2, []),
        (CHAT, [], 0, []),
    ],
    ids=["retry", "marked blocks", "annotated", "regenerate", "edit", "new prompt", "both", "no prompt"],
)
def test_the_summary_and_the_prefix_survive(window, resent, head, dropped, added):
    driver, before = with_llm_summary(window=window)
    head = list(map(system, head))

    reply = sync(driver, [*head, *resent])

    assert reply.request["messages"] == [*head, *before[1 : len(before) - dropped], *added]
    assert stored_state(restore(driver.rows)) == stored_state(driver.session)


@pytest.mark.parametrize("window", [{}, {"max_messages": 40}])
@pytest.mark.parametrize("kept", [0, 1, 5])
def test_nothing_of_a_dropped_message_stays_in_the_summary(window, kept):
    driver, _ = with_llm_summary(window=window)

    reply = sync(driver, [*CHAT[:kept], user("Another matter")])

    assert (
        reply.request["messages"] == Driver().send(messages=[*CHAT[:kept], user("Another matter")]).request["messages"]
    )


@pytest.mark.parametrize("other", [{"city": ""}, {"city": None}, {"city": "Oslo", "cache_control": 1}, {"n": 2**70}])
def test_any_difference_in_arguments_counts(other):
    def history(arguments):
        use = {"type": "tool_use", "id": "1", "name": "f", "input": arguments}
        return [user("Go"), assistant([use]), user([{"type": "tool_result", "tool_use_id": "1", "content": "Done"}])]

    driver = Driver(target="anthropic")
    sync(driver, history({name: value for name, value in other.items() if value == "Oslo"}))

    assert sync(driver, history(other)).request["messages"][1]["content"][0]["input"] == other


def test_it_continues_what_the_other_ops_made_and_undoes_their_edits():
    driver = Driver()
    driver.send(messages=[user("One", id="1"), assistant("Two", id="2"), user("Three", id="3")])
    driver.send(user("Changed"), op="edit", message_id="3")

    reply = sync(driver, [user("One"), assistant("Two"), user("Three")])

    assert texts(reply) == ["One", "Two", "Three"]
    assert [one["id"] for one in driver.send(op="read").history.messages][:2] == ["1", "2"]


def test_a_dry_run_is_answered_and_changes_nothing():
    driver, before = with_llm_summary()
    rows = dict(driver.rows)

    assert texts(sync(driver, [user("Give a title")], dry_run=True)) == ["Give a title"]

    assert driver.rows == rows
    assert sync(driver, [system("Day 1"), *CHAT]).request["messages"] == before


def test_the_gateway_cannot_rewind_to_before_the_window():
    driver, _ = with_llm_summary(window={"max_messages": 40})
    opening, rows = driver.send(op="read").history.messages[1], dict(driver.rows)
    assert opening["content"] == CHAT[0]["content"]

    reply = sync(driver, [user("Another matter")], omitted={"through": opening["id"]}, rewind=True)

    assert reply.request is None and opening["id"] not in reply.outline.ids and driver.rows == rows


def test_an_expired_session_starts_again():
    driver = Driver(window={"idle_seconds": 10})
    sync(driver, [user("One")])
    driver.now += 60_000

    assert texts(sync(driver, [user("One"), assistant("Two"), user("Three")])) == ["One", "Two", "Three"]


@pytest.mark.parametrize(
    ("turn", "field"),
    [
        ({"op": "sync"}, "messages"),
        ({"op": "sync", "messages": [], "parent_id": "1"}, "parent_id"),
        ({"op": "sync", "messages": [], "rewind": True}, "rewind"),
        ({"message": user("Hi"), "dry_run": True}, "dry_run"),
        ({"message": user("Hi"), "omitted": {}}, "omitted"),
    ],
)
def test_fields_that_do_not_suit_it_are_named(turn, field):
    assert Driver().send(**turn).error.message.startswith(field)


EXCHANGES = [[user("A")], [user("B")], [assistant("A")], [assistant(None, call("1")), result("1", "A")], [system("A")]]


@hypothesis.settings(max_examples=30)
@hypothesis.given(
    st.lists(
        st.tuples(st.integers(0, 3), st.integers(0, 12), st.lists(st.sampled_from(EXCHANGES), max_size=6)), max_size=12
    ),
    st.sampled_from([8, 10_000]),
)
def test_after_any_revisions_the_session_holds_the_last_history_and_restores_to_it(revisions, max_messages):
    driver, exchanges = Driver(window={"max_messages": max_messages}), []
    for number, (prompts, dropped, added) in enumerate(revisions):
        exchanges = exchanges[: max(len(exchanges) - dropped, 0)] + added
        head = [system(f"{index} {number // (index + 1)}") for index in range(prompts)]
        history = [*head, user("Go"), *(message for exchange in exchanges for message in exchange)]

        assert sync(driver, history).status != "error"

        stored = [json.loads(one.body) for one in driver.session.history]
        window = [json.loads(one.body) for one in driver.session.history if one.position >= driver.session.memory.floor]
        assert stored[:prompts] == head and window == history[-len(window) :]
        assert driver.session.memory.floor or stored == history
        assert stored_state(restore(driver.rows)) == stored_state(driver.session)


def test_edits_pass_over_a_part_without_a_type_when_half_a_server_tool_goes():
    found = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
    history = [*chat(60), assistant([found]), user("More.")]
    history += [{"role": "model", "parts": [{"text": "No."}]}, user("Why?")]
    driver = Driver(target="anthropic", max_context_tokens=1500)
    assert driver.send(op="sync", messages=history, edits={"digest": "", "forwarded": False}).status == "ok"


@pytest.mark.parametrize(("ending", "added"), [([], []), ([system("Plan mode is on")], []), ([], [system("Hurry")])])
@pytest.mark.parametrize("by_parent", [False, True])
def test_a_request_that_goes_back_to_a_compacted_result_shows_it_whole(ending, added, by_parent):
    steps = [[assistant(None, call(f"c{n}", "read")), result(f"c{n}", f"Row {n} is dry. " * 90)] for n in range(6)]
    for kept in range(1, len(steps)):
        driver, history = Driver(max_context_tokens=1500), [user("Survey the beds.")]
        for number, step in enumerate(steps, 1):
            sync(driver, history := [*history, *step, *ending * (number == kept)])
        history = history[: 1 + 2 * kept + len(ending)]
        parent = driver.send(op="read").history.messages[len(history) - 1]["id"]
        turn = {"parent_id": parent, "rewind": True} if by_parent else {"op": "sync", "messages": history + added}

        reply = driver.send(*added * by_parent, emit=True, **turn)

        assert history[2 * kept]["content"] in texts(reply)
