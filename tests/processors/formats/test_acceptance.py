"""Histories that a provider would refuse, or that lose something on the way to it."""

import base64
import copy
import json
import re

import pytest

from ctxstream.processors import ConfigError, SessionConfig, build_context
from ctxstream.processors.messages.sdk_objects import for_sdk
from ctxstream.processors.testing import assistant, call, play, result, system, user, violations
from ctxstream.streams.session import snapshot
from tests.support.histories import chat, png_url, tool_loop
from tests.support.native_histories import CONVERSATIONS, PDF_URL, PNG, SCHEMA, TOOL
from tests.support.sdk_types import TARGETS, assert_sdk_accepts
from tests.support.sessions import Driver

CLAUDE = {"target": "anthropic", "cache_breakpoints": False}
RESPONSES = {"target": "openai_responses"}
SEARCH = {"type": "server_tool_use", "id": "srv_1", "name": "web_search", "input": {"query": "cones"}}
PAGE = {"type": "web_search_result", "url": "https://example.org/cones", "title": "Cones", "encrypted_content": "eA=="}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srv_1", "content": [PAGE]}


def text(value):
    return {"type": "text", "text": value}


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


def roles(built):
    return [message["role"] for message in built.messages]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("format", TARGETS)
def test_a_function_in_any_form_is_offered_to_every_target(format, target):
    def offered(tools):
        request = build_context([user("Go")], {"target": target, "tools": tools}).request
        assert_sdk_accepts(request, target)
        return json.dumps(request)

    sent = offered(CONVERSATIONS[format].tools[:1])
    assert all(json.dumps(part) in sent for part in (*TOOL.values(), SCHEMA))


def test_a_schema_loses_its_nulls_except_where_they_are_values():
    def schema(**absent):
        shelf = {"type": "integer", "enum": [1, None], "examples": [{"row": None}], "default": None, **absent}
        return {"type": "object", "properties": {"shelf": {"anyOf": [shelf, {"type": "null", **absent}], **absent}}}

    request = build_context([user("Go")], {"tools": [TOOL | {"parameters": schema(items=None)}]}).request
    assert request["tools"][0]["function"]["parameters"] == schema()


def test_geminis_schema_becomes_json_schema_at_every_depth():
    counts = {"type": "OBJECT", "additional_properties": {"type": "INTEGER", "nullable": True}}
    given = {"type": "OBJECT", "properties": {"by_shelf": {"type": "ARRAY", "items": {"any_of": [counts]}}}}
    tools = [{"function_declarations": [TOOL | {"parameters": given}]}]
    [tool] = build_context([user("Go")], {"tools": tools}).request["tools"]
    counts = {"type": "object", "additionalProperties": {"type": ["integer", "null"]}}
    expected = {"type": "object", "properties": {"by_shelf": {"type": "array", "items": {"anyOf": [counts]}}}}
    assert tool["function"]["parameters"] == expected


def test_a_providers_own_tool_goes_to_no_other():
    built = build_context([user("Go")], {"target": "gemini", "tools": [{"type": "web_search_20250305", "name": "web"}]})
    assert "tools" not in built.request["config"] and built.warnings == ["left out: the tool web_search_20250305"]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"tools": [{"label": "stock"}]}, "tool 0 is in no known format"),
        ({"tools": [TOOL, {"toolSpec": TOOL}]}, "two tools are named stock"),
        ({"tools": [{"name": "read_history", "input_schema": SCHEMA}], "history_tool": True}, "its own tool named"),
        (RESPONSES | {"request_params": {"previous_response_id": "r"}}, "previous_response_id cannot be passed"),
        ({"model": "gpt-6.3-astra", "tools": [TOOL]}, "use openai_responses"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, reason):
    with pytest.raises(ConfigError, match=reason):
        build_context([user("Go")], settings)


def test_a_session_that_returns_to_its_provider_gets_back_what_could_not_cross():
    answer = assistant([{"type": "thinking", "thinking": "Hm.", "signature": "s"}, SEARCH, FOUND, text("Cone six.")])
    driver = Driver(**CLAUDE)
    driver.play([user("Which cone?"), answer])
    away = driver.send(user("Sure?"), settings={"target": "gemini"})
    assert away.warnings == ["left out: reasoning", "left out: server tools' calls and results"]
    assert [part["text"] for part in away.request["contents"][1]["parts"]] == ["Cone six.", f"Sources: {PAGE['url']}"]
    back = driver.send(emit=True, settings={"target": "anthropic"})
    assert back.request["messages"][1]["content"][-3:] == answer["content"][-3:]


@pytest.mark.parametrize("count", range(1, 6))
def test_a_server_tools_call_and_result_stay_or_go_together(count):
    use = {"type": "tool_use", "id": "a", "name": "stock", "input": {}}
    messages = [user("Go"), assistant([SEARCH, use]), result("a", "A"), assistant([FOUND, text("Six.")]), user("Next")]
    sent = build_context(messages, CLAUDE | {"history_count": count}).request_json
    assert sent.count(b"srv_1") == (2 if count > 3 else 0)


def test_a_paused_turn_gets_a_request_that_ends_with_it():
    paused = assistant([text("Searching."), SEARCH])
    assert Driver(**CLAUDE).play([user("Go"), paused])[-1].request["messages"] == [user("Go"), paused]
    interrupted = build_context([user("Go"), paused, user("Stop.")], CLAUDE)
    assert b"srv_1" not in interrupted.request_json and interrupted.warnings


def test_a_turn_that_paused_after_mere_text_goes_back_last():
    tools = [{"type": "web_search_20250305", "name": "web_search"}]
    paused = assistant([text("Searching.")])
    request = build_context([user("Go"), paused | {"stop_reason": "pause_turn"}], CLAUDE | {"tools": tools}).request
    assert request["messages"] == [user("Go"), paused] and not violations(request, "anthropic")
    assert violations(request | {"tools": []}, "anthropic") == [
        "the request does not end with a user message or results"
    ]


@pytest.mark.parametrize("directive_at", [1, 2])
@pytest.mark.parametrize("blocks", [[text("Searching.")], [FOUND | {"tool_use_id": "gone"}, text("Again."), SEARCH]])
def test_a_tool_change_beside_a_paused_turn_follows_a_users_turn(blocks, directive_at):
    messages = [user("Go"), assistant(blocks) | {"stop_reason": "pause_turn"}]
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "stock"}}
    messages.insert(directive_at, system([removal]))
    request = build_context(
        messages, CLAUDE | {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}
    ).request
    assert system([removal]) in request["messages"] and not violations(request, "anthropic")


GROUNDING = [
    {"toolUse": {"toolUseId": "srv_1", "name": "nova_grounding", "input": {}, "type": "server_tool_use"}},
    {"toolResult": {"toolUseId": "srv_1", "content": [{"text": "Six"}], "type": "nova_grounding_result"}},
]
ITEMS = [
    {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "eA=="},
    {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search", "query": "cones"}},
    {"type": "message", "id": "msg_1", "role": "assistant", "content": [{"type": "output_text", "text": "Six."}]},
]
ANSWERS_WITH_IDS = {
    "anthropic": assistant([SEARCH, FOUND, text("Six.")]),
    "bedrock": assistant([*GROUNDING, {"text": "Six."}]),
    "openai_responses": {"object": "response", "output": ITEMS},
}


@pytest.mark.parametrize("target", ANSWERS_WITH_IDS)
@pytest.mark.parametrize("between", [[], [user("Again")], chat(20)[1:]], ids=["nothing", "question", "chat"])
@pytest.mark.parametrize("restarts", [False, True])
def test_of_an_answer_that_is_stored_twice_only_the_later_keeps_its_ids(target, between, restarts):
    driver, answer = Driver(target=target, cache_breakpoints=False), ANSWERS_WITH_IDS[target]
    driver.send(messages=[*chat(10), user("Go"), answer, *between], emit=True)
    for messages in ([answer, user("Next")], [assistant("Yes."), *chat(10)[1:], user("More")], [user("Last")]):
        if restarts:
            driver.session = snapshot.restore("s", snapshot.take(driver.session))
        request = driver.send(messages=messages).request
        before, between_copies, after = re.split(r'"Six\."', json.dumps(request))
        ids = ["rs_1", "ws_1", "msg_1"] if target == "openai_responses" else ["srv_1"] * 2
        assert sorted(re.findall(r"\b(?:rs|ws|msg|srv)_1", between_copies + after)) == sorted(ids)
        assert not re.search(r"\b(rs|ws|srv)_1", before) and not violations(request, target)


@pytest.mark.parametrize("target", ANSWERS_WITH_IDS)
def test_a_repeated_id_of_an_item_or_a_server_tool_is_a_violation(target):
    request = build_context([user("Go"), ANSWERS_WITH_IDS[target], user("Next")], {"target": target}).request
    messages = request.get("input") or request["messages"]
    messages += messages[1:]
    assert any("repeated" in line for line in violations(request, target))


def test_a_paused_turn_that_is_stored_twice_stays_paused_and_gets_its_result():
    paused, answer = assistant([text("Searching."), SEARCH]), assistant([FOUND, text("Six.")])
    *_, resumed, _, last = Driver(**CLAUDE).play([user("Go"), paused, paused, answer, user("Next")])
    assert resumed.request["messages"] == [user("Go"), assistant([text("Searching.")]), paused]
    assert last.request["messages"] == [*resumed.request["messages"], answer, user("Next")]


def test_a_response_that_is_stored_twice_waits_for_one_result():
    use = {"type": "function_call", "id": "fc_1", "call_id": "a", "name": "stock", "arguments": "{}"}
    response = {"object": "response", "output": [ITEMS[0], use]}
    request = Driver(**RESPONSES).play([user("Go"), response, response, result("a", "7")])[-1].request
    assert [item.get("id") for item in request["input"]] == [None, None, None, "rs_1", "fc_1", None]
    assert request["input"][-1]["output"] == "7" and not violations(request, "openai_responses")


@pytest.mark.parametrize(("target", "blocks"), [("anthropic", [SEARCH, FOUND]), ("bedrock", GROUNDING)])
def test_a_server_tool_that_one_message_holds_twice_is_sent_once(target, blocks):
    built = build_context([user("Go"), assistant(blocks * 2), user("Next")], CLAUDE | {"target": target})
    assert built.request["messages"][1]["content"] == blocks


def test_a_server_tools_input_that_was_left_as_streamed_text_becomes_an_object():
    built = build_context([user("Go"), assistant([SEARCH | {"input": '{"query": "cones"}'}, FOUND]), user("?")], CLAUDE)
    assert built.request["messages"][1]["content"] == [SEARCH, FOUND]


def test_the_json_of_a_bedrock_result_without_a_call_is_sent_as_text():
    stray = user([{"toolResult": {"toolUseId": "gone", "content": [{"json": {"cones": 6}}]}}])
    request = build_context([stray], {"target": "bedrock"}).request
    assert {"text": '{"cones":6}'} in request["messages"][0]["content"]


def test_a_numbered_id_has_the_name_that_is_sent():
    use = {"type": "tool_use", "id": "a", "name": "", "input": {}}
    built = build_context([user("Go"), assistant([use]), result("a", "7")], {"model": "kimi-k2"})
    assert built.request["messages"][-1]["tool_call_id"] == "functions.unnamed:0"


@pytest.mark.parametrize(
    ("settings", "side", "count", "most"),
    [
        (CLAUDE, 2400, 22, 20),
        (CLAUDE | {"model": "claude-haiku-4-5"}, 30, 101, 100),
        ({"target": "bedrock"}, 30, 21, 20),
    ],
)
def test_the_oldest_images_give_way_to_the_limits(settings, side, count, most):
    messages = [one for n in range(count) for one in (assistant("Next."), user([image(png_url(side, 1 + n))]))]
    built = build_context(messages, settings)
    assert 0.7 * most <= built.request_json.count(b'"source"') <= most
    assert png_url(side, count).partition(",")[2].encode() in built.request_json
    assert built.warnings == ["left out: the oldest attachments, beyond what one request may hold"]


@pytest.mark.parametrize("target", ["anthropic", "bedrock"])
def test_an_image_that_is_too_large_becomes_a_note(target):
    built = build_context([user([image(png_url(8001, 10))])], {"target": target})
    assert b"not shown" in built.request_json and built.warnings == ["left out: image"]


@pytest.mark.parametrize("target", TARGETS)
def test_an_image_gets_the_type_of_its_bytes(target):
    sent = build_context([user([image(f"data:image/jpeg;base64,{PNG}")])], {"target": target}).request_json
    assert b"png" in sent and b"jpeg" not in sent


@pytest.mark.parametrize("target", TARGETS)
def test_a_lone_surrogate_is_replaced_wherever_it_is(target):
    cut, mended = "👍 \ud83d cut", "👍 \ufffd cut"

    def request(words):
        calling = assistant(words, call("a", q=words))
        return Driver(target=target).send(
            messages=[user(words), calling, result("a", words)], knowledge=[{"text": words}]
        )

    assert str(request(cut).request).replace("ud83d cut", "ufffd cut") == str(request(mended).request)


@pytest.mark.parametrize("target", TARGETS)
def test_read_history_is_answered_in_every_format(target):
    tool_prompt = 354 if target in ("anthropic", "bedrock") else 0
    settings = {"target": target, "history_tool": True, "max_context_tokens": 900 + tool_prompt}
    *_, before, after = play([*tool_loop(12), assistant(None, call("r", "read_history", id="#3"))], settings)
    first_result = tool_loop(12)[3]["content"]
    assert first_result not in str(before.messages) and first_result in str(after.messages[-1])
    assert violations(after.request, target) == []
    assert_sdk_accepts(after.request, target)


def test_a_response_that_lost_an_item_goes_back_without_reasoning_and_ids():
    thought = {"type": "reasoning", "id": "rs_1", "summary": []}
    calling = {"type": "function_call", "id": "fc_1", "call_id": "a", "name": "stock", "arguments": "{}"}
    messages = [user("Go"), thought, calling, {"type": "function_call_output", "call_id": "a", "output": "A"}]
    assert build_context(messages, RESPONSES).messages == messages
    unstored = build_context(messages, RESPONSES | {"request_params": {"store": False}})
    assert [item.get("id") for item in unstored.messages] == [None] * 3 and unstored.warnings == ["left out: reasoning"]
    assert build_context([user("Go"), thought, user("Well?")], RESPONSES).messages == [user("Go"), user("Well?")]


def test_gemini_may_come_in_snake_case_and_the_other_alphabet():
    data = base64.b64decode(PNG) + b"\xfb\xff\xff\xfe"
    part = {"inline_data": {"mime_type": "image/png", "data": base64.urlsafe_b64encode(data).decode()}, "text": None}
    [content] = build_context([{"role": "user", "parts": [part]}], {"target": "gemini"}).messages
    assert content["parts"] == [{"inlineData": {"mimeType": "image/png", "data": base64.b64encode(data).decode()}}]


def test_bedrock_gets_distinct_document_names_and_a_tool_for_old_calls():
    document = {"type": "file", "file": {"filename": "plan_v1.pdf", "file_data": PDF_URL}}
    messages = [user([document]), assistant(None, call("a")), result("a", "A"), user([document])]
    built = build_context(messages, {"target": "bedrock"})
    names = [block["document"]["name"] for one in built.messages for block in one["content"] if "document" in block]
    assert names == ["plan v1 pdf", "plan v1 pdf (2)"] and violations(built.request, "bedrock") == []
    assert_sdk_accepts(built.request, "bedrock")


def test_a_replys_bytes_are_written_as_the_base64_that_they_came_as():
    reply = Driver(target="bedrock").send(user([image(png_url(9, 9, padding=300))]))
    assert (
        json.loads(reply.model_copy(update={"request": for_sdk(copy.deepcopy(reply.request))}).model_dump_json())[
            "request"
        ]
        == reply.request
    )


UNTIDY = [
    *(system("Be brief."), user("Go"), user("Now")),
    assistant(None, {"id": "call_a", "type": "function", "function": {"name": "stock", "arguments": '{"cut'}}),
    *(result("call_a", "A"), system("Mind the kiln."), user("Next")),
]
HOUSE = {"models": {"house": {"rules_like": "gemma", "call_ids": "numbered"}}}


@pytest.mark.parametrize(
    ("model", "order", "call_id", "reasoning"),
    [
        ("mistral-large-latest", "system user assistant tool assistant user", "[a-z0-9]{9}", None),
        ("google/gemma-3-27b-it", "system user assistant tool assistant user", "call_a", None),
        ("Qwen/Qwen3.5-32B", "system user user assistant tool user user", "call_a", None),
        ("deepseek-v4-pro", "system user user assistant tool system user", "call_a", ""),
        ("moonshotai/Kimi-K2", "system user user assistant tool system user", "functions.stock:0", ""),
        ("llama-4-scout", "system user user assistant tool system user", "call_a", None),
        ("house", "system user assistant tool assistant user", "functions.stock:0", None),
    ],
)
def test_a_family_has_its_rules_by_name_or_by_configuration(model, order, call_id, reasoning):
    built = build_context(UNTIDY, {"model": model, **HOUSE})
    [calling] = [message for message in built.messages if "tool_calls" in message]
    assert roles(built) == order.split() and violations(built.request) == []
    assert re.fullmatch(call_id, calling["tool_calls"][0]["id"]) and calling.get("reasoning_content") == reasoning
    assert json.loads(calling["tool_calls"][0]["function"]["arguments"]) == {"raw_arguments": '{"cut'}
    assert b"Mind the kiln." in built.request_json


def test_openais_own_models_get_broken_arguments_as_they_were():
    [calling] = [message for message in build_context(UNTIDY, {"model": "gpt-5.4"}).messages if "tool_calls" in message]
    assert calling["tool_calls"][0]["function"]["arguments"] == '{"cut'


@pytest.mark.parametrize("params", [{}, {"thinking": {"type": "enabled", "budget_tokens": 2000}}])
def test_a_request_that_only_warms_the_cache_asks_for_no_output(params):
    settings = {"target": "anthropic", "max_output_tokens": 500, "request_params": {"max_tokens": 0, **params}}
    assert build_context([user("Hi")], settings).request["max_tokens"] == 0


def test_roles_alternate_around_a_summary_and_knowledge():
    settings = SessionConfig(model="gemma-3-27b-it", max_context_tokens=400)
    built = build_context(chat(30), settings, knowledge=["Cone six is 1222 °C."])
    assert built.summary and roles(built) == ["system", *["user", "assistant"] * (len(built.messages) // 2 - 1), "user"]
