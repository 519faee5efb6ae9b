import json
import sys

import anthropic.types
import openai.types.chat
import pytest

from ctxstream.processors import History, Memory, Message, SessionConfig, build_context
from ctxstream.processors.formats import format_for
from ctxstream.processors.testing import assistant, call, play, result, system, user, violations
from tests.support.histories import png_url, tool_loop
from tests.support.sdk_types import assert_sdk_accepts

CLAUDE = {"target": "anthropic", "model": "claude-opus-5-5"}
TOOLS = [{"type": "function", "function": {"name": "lookup", "description": "Find", "parameters": {"type": "object"}}}]
PNG = png_url(30, 30)
IMAGE_BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG.partition(",")[2]}}
MARK = {"cache_control": {"type": "ephemeral"}}


def text(value):
    return {"type": "text", "text": value}


def thinking(signature):
    return {"type": "thinking", "thinking": "Hm.", "signature": signature}


def use(call_id):
    return {"type": "tool_use", "id": call_id, "name": "lookup", "input": {}}


def signatures(built):
    return [block["signature"] for message in built.messages for block in message["content"] if "signature" in block]


def test_an_anthropic_request_in_full():
    messages = [
        system("Role."),
        user("Hi"),
        assistant("Hello."),
        user([{"type": "image_url", "image_url": {"url": PNG}}]),
    ]
    messages += [assistant("", call("a", q=1), call("b")), result("b", "B", is_error=True), result("a", "A")]
    request = build_context(messages, CLAUDE | {"tools": TOOLS, "request_params": {"stop_sequences": ["END"]}}).request
    assert request == {
        "model": "claude-opus-5-5",
        "max_tokens": 4096,
        "stop_sequences": ["END"],
        "tools": [{"name": "lookup", "description": "Find", "input_schema": {"type": "object"}}],
        "system": [text("Role.") | MARK],
        "messages": [
            user([text("Hi")]),
            assistant([text("Hello.") | MARK]),
            user([IMAGE_BLOCK]),
            assistant([use("a") | {"input": {"q": 1}}, use("b")]),
            user(
                [
                    {"type": "tool_result", "tool_use_id": "a", "content": "A"},
                    {"type": "tool_result", "tool_use_id": "b", "content": "B", "is_error": True} | MARK,
                ]
            ),
        ],
    }


def test_an_openai_request_in_full():
    settings = {"tools": TOOLS, "max_output_tokens": 50, "request_params": {"temperature": 0}}
    request = build_context([user("Hi", id="m", created_at=5, mood="fine")], settings).request
    assert request == {
        "model": "gpt-5.4",
        "max_completion_tokens": 50,
        "temperature": 0,
        "tools": TOOLS,
        "messages": [user("Hi")],
    }


@pytest.mark.parametrize("target", ["openai", "anthropic"])
def test_replies_of_either_sdk_go_back_as_they_came_to_either_target(target):
    from_openai = openai.types.chat.ChatCompletionMessage(role="assistant", tool_calls=[call("a")], annotations=[])
    from_anthropic = anthropic.types.Message(
        id="msg_1",
        type="message",
        role="assistant",
        model="claude",
        content=[thinking("s"), text("Looking."), use("b")],
        usage={"input_tokens": 1, "output_tokens": 1},
    )
    screenshot = {"type": "tool_result", "tool_use_id": "b", "content": [text("Shot"), IMAGE_BLOCK]}
    messages = [user("Go"), from_openai.model_dump(), result("a", "A"), from_anthropic.model_dump(), user([screenshot])]
    built = build_context(messages, {"target": target, "tools": TOOLS})
    assert violations(built.request, target) == []
    assert_sdk_accepts(built.request, target)
    assert IMAGE_BLOCK["source"]["data"].encode() in built.request_json
    assert (b'"signature"' in built.request_json) == (target == "anthropic")
    assert (
        build_context([user("Go"), from_openai, messages[2], from_anthropic, messages[4]], built.settings).request
        == built.request
    )


@pytest.mark.parametrize("target", ["openai", "anthropic"])
def test_media_that_a_provider_refuses_become_notes(target):
    link = [{"url": "https://example.com/a"}]
    messages = [user("See", videoList=link), assistant("Drawn.", imageList=link), user("Thanks")]
    built = build_context(messages, {"target": target, "supports_video": True})
    assert_sdk_accepts(built.request, target)
    assert built.request_json.count(b"https://example.com/a not shown") == 2


def test_broken_arguments_still_make_an_object_for_anthropic():
    broken = {"id": "a", "function": {"name": "lookup", "arguments": '{"q": "cut o'}}
    built = build_context([user("Go"), assistant(None, broken), result("a", "A")], CLAUDE)
    assert built.messages[1]["content"][0]["input"] == {"raw_arguments": '{"q": "cut o'}


@pytest.mark.parametrize("adds_marks", [True, False])
def test_of_the_callers_cache_marks_the_latest_four_stay(adds_marks):
    messages = [role([text("x") | MARK]) for role in (user, assistant, user, assistant, user, assistant, user)]
    built = build_context(messages, CLAUDE | {"cache_breakpoints": adds_marks})
    assert ["cache_control" in one["content"][0] for one in built.messages] == [False] * 3 + [True] * 4
    assert built.warnings == ["left out: the oldest cache marks, beyond 4"]


def test_reasoning_that_compatible_providers_need_back_survives_and_is_counted():
    signed = call("a") | {"extra_content": {"google": {"thought_signature": "sig"}}}
    messages = [user("Go"), assistant(None, signed, reasoning_content="think " * 100), result("a", "A")]
    built = build_context(messages, {"model": "deepseek-reasoner"})
    assert built.messages == messages and built.tokens.context > 100


def test_calls_from_another_model_are_made_acceptable_to_gemini_and_mistral():
    messages = [user("Go"), assistant(None, call("call_a"), call("b")), result("call_a", "A"), result("b", "B")]
    calls = build_context(messages, {"model": "gemini-3-pro"}).messages[1]["tool_calls"]
    assert ["skip_thought_signature_validator" in json.dumps(one) for one in calls] == [True, False]
    built = build_context(messages, {"model": "mistral-large"})
    assert violations(built.request) == [] and len(built.messages[2]["tool_call_id"]) == 9


def test_interleaved_thinking_keeps_its_order():
    blocks = [thinking("1"), use("a"), {"type": "redacted_thinking", "data": "2"}, text("And"), use("b")]
    built = build_context([user("Go"), assistant(blocks), result("a", "A"), result("b", "B")], CLAUDE)
    assert built.messages[1]["content"] == blocks


def thinking_loop(calls):
    return [
        message | {"content": [thinking(message["tool_calls"][0]["id"])]} if message.get("tool_calls") else message
        for message in tool_loop(calls)
    ]


def test_compaction_drops_all_thinking_so_far_for_good_and_keeps_later_blocks():
    expected = []
    for number, built in enumerate(list(play(thinking_loop(30), CLAUDE | {"max_context_tokens": 1500}))[1:]):
        expected = [] if built.actions else [*expected, f"c{number}"]
        assert signatures(built) == expected
    assert built.summary


@pytest.mark.parametrize("change", [{"system_prompt": "New."}, {"tools": TOOLS}, {"input_template": "> {{text}}"}])
def test_any_change_to_the_prefix_makes_thinking_stale(change):
    history = History.of(thinking_loop(2)[1:])
    first = build_context(history, CLAUDE)
    assert signatures(build_context(history, CLAUDE, memory=first.memory)) == ["c0", "c1"]
    assert signatures(build_context(history, CLAUDE | change, memory=first.memory)) == []


def test_manual_thinking_is_switched_off_for_a_turn_whose_block_went_stale():
    settings = CLAUDE | {"request_params": {"thinking": {"type": "enabled", "budget_tokens": 1024}}}
    edited = Memory().after_change(1)
    assert build_context(thinking_loop(1), settings).request["thinking"]["type"] == "enabled"
    assert build_context(thinking_loop(1), settings, memory=edited).request["thinking"] == {"type": "disabled"}
    assert (
        build_context([*thinking_loop(1), user("Next")], settings, memory=edited).request["thinking"]["type"]
        == "enabled"
    )


def test_thinking_stays_if_the_provider_is_told_to_drop_stale_blocks():
    params = {"thinking": {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}}
    built = build_context(thinking_loop(1), CLAUDE | {"request_params": params}, memory=Memory().after_change(1))
    assert signatures(built) == ["c0"]


def test_a_format_keeps_no_prompt_of_the_sessions_that_it_served():
    shared = format_for(SessionConfig())
    body = shared.rendered([Message("system", "Ann has measles.")], head=True).body
    assert sys.getrefcount(body) == sys.getrefcount(alone := bytes(bytearray(body))) and alone == body


def test_our_mark_passes_over_a_directive_at_the_end():
    directive = {"role": "system", "content": "Be brief, señor.", "output_config": {"effort": "low"}}
    messages = build_context([user("Go"), directive], {"target": "anthropic"}).request["messages"]
    assert messages == [user([{"type": "text", "text": "Go", "cache_control": {"type": "ephemeral"}}]), directive]


def test_our_cache_point_passes_over_a_document_that_cannot_precede_one():
    sheet = {"document": {"format": "csv", "source": {"bytes": b"a,b"}, "name": "sheet"}}
    built = build_context([{"role": "user", "content": [{"text": "Sum it"}, sheet]}], {"target": "bedrock"})
    assert built.request["messages"][0]["content"] == [{"text": "Sum it"}, {"cachePoint": {"type": "default"}}, sheet]


def test_our_mark_before_the_callers_for_an_hour_lasts_an_hour_too():
    question = user([{"type": "text", "text": "Go", "cache_control": {"type": "ephemeral", "ttl": "1h"}}])
    request = build_context([question], {"target": "anthropic", "system_prompt": "Be brief."}).request
    assert request["system"][0]["cache_control"] == {"type": "ephemeral", "ttl": "1h"}
    assert request["messages"] == [question]
