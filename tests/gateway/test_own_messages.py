"""The proxy edits the caller's own request, and keeps whatever it does not know."""

import base64
import json
import random
import re
from itertools import count

import pytest

from ctxstream.processors import MessageTransform
from ctxstream.processors.testing import assistant, system, user, violations
from tests.support.native_histories import CONVERSATIONS

CHAT, RESPONSES, CLAUDE = "/v1/chat/completions", "/v1/responses", "/v1/messages"
GEMINI = "/v1beta/models/gemini-3.8-flash:generateContent"
SECRET = "sk-proj-" + "a1B2" * 12
SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "leeks"}}
MARK = {"cache_control": {"type": "ephemeral"}}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def chat_step(key, arguments, output):
    call = {"id": key, "type": "function", "function": {"name": "read", "arguments": json.dumps(arguments)}}
    return [
        assistant([text("Reading.")]) | {"tool_calls": [call]},
        {"role": "tool", "tool_call_id": key, "content": output},
    ]


def responses_step(key, arguments, output):
    return [
        {"type": "reasoning", "id": f"rs_{key}", "summary": [], "encrypted_content": "c2VhbGVk"},
        {"type": "function_call", "call_id": key, "name": "read", "arguments": json.dumps(arguments)},
        {"type": "function_call_output", "call_id": key, "output": [text(output, "input_text")]},
    ]


def claude_step(key, arguments, output):
    result = {"type": "tool_result", "tool_use_id": key, "content": [text(output)]}
    return [assistant([{"type": "tool_use", "id": key, "name": "read", "input": arguments}]), user([result])]


def gemini_step(key, arguments, output):
    return [
        {"role": "model", "parts": [{"functionCall": {"id": key, "name": "read", "args": arguments}}]},
        {"role": "user", "parts": [{"functionResponse": {"id": key, "name": "read", "response": {"output": output}}}]},
    ]


APIS = {
    CHAT: ("gpt-5.4", "messages", chat_step, lambda words: user([text(words)])),
    RESPONSES: ("gpt-5.4", "input", responses_step, lambda words: user([text(words, "input_text")])),
    CLAUDE: ("claude-sonnet-5-5", "messages", claude_step, lambda words: user([text(words)])),
    GEMINI: ("gemini-3.8-flash", "contents", gemini_step, lambda words: {"role": "user", "parts": [{"text": words}]}),
}


def lines(number, length):
    return "\n".join(f"bed {number} row {row}: leeks, {row * 7 % 31} cm apart" for row in range(length))


def with_novelties(message, path, chance, numbers):
    """Tag the message, and add unknown fields to it and its blocks, and sometimes an unknown block."""
    message = message | {"x_tag": next(numbers), "x_new": {"deep": [None, 2**70, ""]}}
    for name in {"content", "parts", "output", "tool_calls"} & message.keys():
        if isinstance(message[name], list):
            message[name] = [block | {"x_block": next(numbers)} for block in message[name]]
            if name in ("content", "parts") and chance.random() < 0.3:
                block = {"hologram": {"beam": next(numbers)}}
                message[name].append(block if path == GEMINI else block | {"type": "hologram"})
    return message


def without_payloads(message):
    """Blank what compaction may shorten: long texts, and the marks and placeholders that stand for them."""
    return re.sub(r'"(bed \d+ row|\[result cleared|\\n\[\\u2026)(\\.|[^"\\])*"', '""', json.dumps(message))


def answering(message, sent):
    """A result goes with its call, even from a message that stays for its other blocks."""
    calls, key = str([one for one in sent if one.get("role") != "user"]), "parts" if "parts" in message else "content"
    if message.get("role") != "user":
        return message
    return message | {
        key: [one for one in message[key] if all(id in calls for id in re.findall(r"'call_\d+'", str(one)))]
    }


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("path", APIS)
async def test_unknown_fields_blocks_and_items_arrive_unchanged(start_local, model, path, seed):
    http, chance, numbers = await start_local(max_context_tokens=4000), random.Random(seed), count()
    name, field, step, question = APIS[path]
    history, kinds = [with_novelties(question("Survey the beds."), path, chance, numbers)], []
    for number in range(30):
        added = step(f"call_{number}", {"path": f"bed{number}.txt"}, lines(number, 600 if number == 20 else 25))
        if path == RESPONSES and chance.random() < 0.3:
            added.insert(0, {"type": "hologram", "id": f"holo_{number}"})
        history += [with_novelties(one, path, chance, numbers) for one in added]
        others = {"model": name, "x_feature": {"on": None}}
        raw = json.dumps(others | {field: history}, indent=1).encode()

        response = await http.post(path, content=raw)

        assert response.headers["x-ctxstream-outcome"] == "managed"
        sent, own = model.calls[-1].body, {one["x_tag"]: one for one in history}
        kept = [one for one in sent.pop(field) if "x_tag" in one or "<summary>" not in str(one)]
        tags = [one["x_tag"] for one in kept]
        assert sent == others and tags == sorted(set(tags)) and kept[0] == history[0] and tags[-1] == max(own)
        assert list(map(without_payloads, kept)) == [without_payloads(answering(own[tag], kept)) for tag in tags]
        kinds.append(kept == history)
        assert model.calls[-1].raw == raw or kept != history
    assert kinds[:6] == [True] * 6 and not any(kinds[20:])


@pytest.mark.parametrize(
    ("path", "ending"),
    [
        (CLAUDE, [assistant([SEARCH, {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}])]),
        (CLAUDE, [system("Plan mode is on")]),
        (RESPONSES, [{"type": "current_time_reminder", "id": "t1"}]),
        (RESPONSES, [{"type": "compaction", "id": "cmp_1", "encrypted_content": "c2VhbGVk"}]),
        (CHAT, chat_step("call_7__thought__" + "c2ln" * 40, {}, "")),
    ],
)
async def test_a_shortened_request_ends_as_the_callers_did(start_local, model, path, ending):
    name, field, step, question = APIS[path]
    steps = [one for number in range(20) for one in step(f"call_{number}", {}, lines(number, 25))]
    history = [question("Survey the beds."), *steps, *ending]

    await (await start_local()).post(path, json={"model": name, field: history})

    sent = model.calls[0].body[field]
    assert len(str(sent)) < len(str(history)) / 2 and sent[-len(ending) :] == ending


async def test_a_system_message_that_stays_is_still_between_the_user_and_the_model(start_local, model):
    change = system([{"type": "tool_addition", "tool": {"type": "tool_reference", "name": "dig"}}])
    history = [user("Survey the beds."), system("Plan mode is on")]
    for number in range(40):
        history += [*claude_step(f"call_{number}", {}, lines(number, 25)), *[change] * (number == 3)]
        history += [assistant("Done."), user(f"Now bed {number}.")] if number % 8 == 7 else []

    await (await start_local()).post(CLAUDE, json={"model": "claude-sonnet-5-5", "messages": history})

    sent = model.calls[0].body["messages"]
    roles = "".join(one["role"][0] for one in sent)
    assert change in sent and len(sent) < 40 and "su" not in roles and "as" not in roles


async def test_half_an_emoji_in_a_result_does_not_stop_compaction(start_local, model):
    steps = [one for number in range(9) for one in chat_step(f"call_{number}", {}, lines(number, 99) + "\ud83d")]

    response = await (await start_local()).post(
        CHAT, content=json.dumps({"model": "gpt-5.4", "messages": [user("Survey \ud83d"), *steps]})
    )

    assert response.headers["x-ctxstream-outcome"] == "managed" and len(model.calls[0].raw) < len(str(steps)) / 2


async def test_a_message_has_the_cache_marks_of_this_call(start_local, model):
    http, history = await start_local(), [user("Survey the beds.")]
    for number in range(12):
        call, _ = step = claude_step(f"call_{number}", {}, lines(number, 300 if number % 4 == 3 else 25))
        marked = user([step[1]["content"][0] | MARK])

        await http.post(CLAUDE, json={"model": "claude-sonnet-5-5", "messages": [*history, call, marked]})

        assert model.calls[-1].raw.count(b"cache_control") == 1
        assert model.calls[-1].body["messages"][-1]["content"][0].items() >= MARK.items()
        history += step


@pytest.mark.parametrize("path", APIS)
async def test_masking_changes_only_the_secrets(start_local, model, path):
    name, field, step, question = APIS[path]

    def body(secret):
        messages = [question(f"Use {secret}"), *step("call_1", {"key": secret}, f"Took {secret}")]
        return {"model": name, field: [*messages[:-1], messages[-1] | {"x_new": f"Saw {secret}"}]}

    await (await start_local(redact=True)).post(path, json=body(SECRET))

    sent, wanted = (json.dumps(one, sort_keys=True) for one in (model.calls[0].body, body("[redacted]")))
    assert sent.replace(" ", "") == wanted.replace(" ", "")  # Masked arguments are written without spaces.


@pytest.mark.parametrize("path", APIS)
async def test_the_operators_system_prompt_is_all_that_is_added(start_local, model, path):
    http, (name, field, step, question) = await start_local(system_prompt="Be kind."), APIS[path]
    history = [question("Hello") | {"x_new": 1}]
    for number in range(2):
        await http.post(path, json={"model": name, field: history})

        assert model.calls[-1].raw.count(b"Be kind.") == 1 and model.calls[-1].body[field][-len(history) :] == history
        history += step(f"call_{number}", {}, "Dry")


async def test_a_cache_mark_is_added_only_if_the_operator_asks_and_the_caller_has_none(start_local, model):
    http, body = await start_local(cache_breakpoints=True), {"model": "claude-sonnet-5-5", "messages": [user("Hi")]}
    marked = body | {"messages": [user([text("Hi") | MARK])]}

    for one in (body, marked):
        await http.post(CLAUDE, json=one)

    assert [call.body for call in model.calls] == [body | MARK, marked]


class Signature(MessageTransform):
    def transform_message(self, message, scope):
        return message.append_text("Sent from the shed.") if message.text == "Sign" else message


async def test_a_message_that_a_plugin_reshapes_is_written_by_the_target(start_local, model):
    http = await start_local(pipeline="own", pipelines={"own": {"processors": ["default", f"{__name__}:Signature"]}})
    history = [user("Hi") | {"x_new": 1}, assistant("Yes?"), user([text("Sign")]), assistant("Done"), user("Thanks")]

    await http.post(CHAT, json={"model": "gpt-5.4", "messages": history})

    history[2] = user([text("Sign"), text("Sent from the shed.")])
    assert model.calls[0].body["messages"] == history


async def test_thinking_goes_only_once_compaction_has_made_it_stale(start_local, model):
    http, history, previous = await start_local(), [user("Survey the beds.")], []
    for number in range(15):
        await http.post(CLAUDE, json={"model": "claude-sonnet-5-5", "messages": history})

        sent = model.calls[-1].body["messages"]
        is_intact = sent[: len(previous)] == previous
        assert sent[len(previous) :] == history[-2:] if is_intact else "signature" not in str(sent)
        call, result = claude_step(f"call_{number}", {}, lines(number, 12))
        thinking = {"type": "thinking", "thinking": "Hm", "signature": f"s{number}"}
        history, previous = [*history, assistant([thinking, *call["content"]]), result], sent
    assert str(previous).count("signature") < 10


async def test_manual_thinking_is_off_while_the_turns_block_is_stale(start_local, model):
    steps = [one for number in range(20) for one in claude_step(f"call_{number}", {}, lines(number, 25))]
    for call in steps[::2]:
        call["content"].insert(0, {"type": "thinking", "thinking": "Hm", "signature": "s"})
    clearing = [{"type": "clear_thinking_20251015"}, {"type": "clear_tool_uses_20250919"}]
    body = {"model": "claude-sonnet-5-5", "thinking": {"type": "enabled", "budget_tokens": 1024}}

    await (await start_local()).post(
        CLAUDE, json=body | {"context_management": {"edits": clearing}, "messages": [user("Survey"), *steps]}
    )

    sent = model.calls[0].body
    assert (sent["thinking"], sent["context_management"]) == ({"type": "disabled"}, {"edits": clearing[1:]})


async def test_an_image_that_no_turn_could_carry_is_forwarded_whole_and_the_rest_is_shortened(start_local, model):
    header = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + (64).to_bytes(4) * 2 + b"\x08\x02\0\0\0"
    url = f"data:image/png;base64,{base64.b64encode(header + bytes(7 * 2**20)).decode()}"
    picture = user([text("What is this?"), {"type": "image_url", "image_url": {"url": url}}])
    steps = [one for number in range(20) for one in chat_step(f"call_{number}", {}, lines(number, 25))]

    await (await start_local()).post(CHAT, json={"model": "gpt-5.4", "messages": [user("Survey"), *steps, picture]})

    *others, last = model.calls[0].body["messages"]
    assert last == picture and len(str(others)) < len(str(steps)) / 2


async def test_a_server_tools_call_and_its_later_result_stay_or_go_together(start_local, model):
    http, history = await start_local(), [user("Survey the beds.")]
    for number in range(12):
        call, result = claude_step(f"call_{number}", {}, lines(number, 20))
        found = {"type": "web_search_tool_result", "tool_use_id": f"srv_{number - 1}", "content": []}
        search = SEARCH | {"id": f"srv_{number}"}
        history += [assistant([*[found] * bool(number), search, *call["content"]]), result]

        await http.post(CLAUDE, json={"model": "claude-sonnet-5-5", "max_tokens": 9, "messages": history})

        assert (
            not violations(model.calls[-1].body, "anthropic")
            and search in model.calls[-1].body["messages"][-2]["content"]
        )
    assert len(model.calls[-1].body["messages"]) < len(history)


@pytest.mark.parametrize(
    ("path", "target", "seed"), [(CHAT, "openai", 1), (RESPONSES, "openai_responses", 1), (GEMINI, "gemini", 103)]
)
async def test_the_roles_stay_in_order_once_the_window_has_lost_questions(start_local, model, path, target, seed):
    http = await start_local(max_context_tokens=3000 if path == GEMINI else 30_000, window={"max_bytes": 3000})
    name, field, _, _ = APIS[path]
    messages = CONVERSATIONS[target](seed, 8, with_unknown=target == "gemini").messages
    bodies = [{"model": name, field: messages[:end]} for end in range(1, len(messages) + 1)]

    for body in (one for one in bodies if not violations(one, target)):
        await http.post(path, json=body)

        assert not violations(model.calls[-1].body, target)
    assert messages[0] not in model.calls[-1].body[field]


async def test_a_legacy_function_call_stays_when_its_arguments_are_masked(start_local, model):
    call = {
        "role": "assistant",
        "content": None,
        "function_call": {"name": "pay", "arguments": f'{{"key":"{SECRET}"}}'},
    }
    history = [user("Pay"), call, {"role": "function", "name": "pay", "content": "Paid"}]

    await (await start_local(redact=True)).post(CHAT, json={"model": "gpt-5.4", "messages": history})

    assert model.calls[0].body["messages"] == json.loads(json.dumps(history).replace(SECRET, "[redacted]"))


@pytest.mark.parametrize(("path", "target", "key"), [(CLAUDE, "anthropic", "content"), (GEMINI, "gemini", "parts")])
async def test_a_question_that_outlasts_the_window_does_not_bring_back_the_result_beside_it(
    start_local, model, path, target, key
):
    http, (name, field, step, question) = await start_local(window={"max_messages": 12}), APIS[path]
    history = [question("Survey the beds.")]
    for number in range(12):
        history += step(f"call_{number}", {}, lines(number, 3))
        history[-1][key] += question("Only the leeks.")[key] if number == 1 else []

        await http.post(path, json={"max_tokens": 9, field: history} | ({"model": name} if path == CLAUDE else {}))

        assert not violations(model.calls[-1].body, target)
    assert question("Only the leeks.") in model.calls[-1].body[field]


async def test_thinking_goes_when_a_question_is_replaced_just_after_the_window_has_moved(start_local, model, settled):
    http, history = await start_local(max_context_tokens=100_000, window={"max_messages": 12}), [user("Question 0")]
    for number in range(1, 7):
        thinking = {"type": "thinking", "thinking": "Hm", "signature": f"s{number}"}
        history += [assistant([thinking, text(f"Answer {number}")]), user(f"Question {number}")]

    for messages in (history[:-2], history, [*history[:-1], user("Another question")]):
        await http.post(CLAUDE, json={"model": "claude-sonnet-5-5", "messages": messages})
        await settled()

    *_, whole, shortened = (call.body["messages"] for call in model.calls)
    assert whole == history and len(shortened) < len(history) and "signature" not in str(shortened)
