"""One conversation, as each framework holds it, gives each target what its plain form gives."""

import base64
import copy
import json
from contextlib import suppress

import pytest
from langchain_core import messages as langchain
from langchain_core.load import dumpd
from pydantic_ai import messages as pydantic_ai

from ctxstream.processors import History, InvalidMessage, build_context
from ctxstream.processors.testing import assistant, result, system, user, violations
from tests.support.native_histories import CONVERSATIONS, PNG, PNG_URL
from tests.support.sdk_types import TARGETS
from tests.support.sessions import Driver

PROMPT, QUESTION, LOOKING, FOUND, ANSWER, THANKS = (
    "Be brief.",
    "What is it?",
    "I will look.",
    "Celadon",
    "A glaze.",
    "Ta.",
)
ARGUMENTS = {"shelf": 3}
FUNCTION = {"name": "stock", "arguments": '{"shelf":3}'}
ASKING = user([{"type": "text", "text": QUESTION}, {"type": "image_url", "image_url": {"url": PNG_URL}}])
PLAIN = [
    *(system(PROMPT), ASKING),
    *(assistant(LOOKING, {"id": "c1", "type": "function", "function": FUNCTION}), result("c1", FOUND)),
    *(assistant(ANSWER), user(THANKS)),
]


def text(value):
    return {"type": "text", "text": value}


LANGCHAIN = [
    langchain.SystemMessage(PROMPT),
    langchain.HumanMessage([text(QUESTION), {"type": "image", "base64": PNG, "mime_type": "image/png"}]),
    langchain.AIMessage(
        [text(LOOKING), {"type": "tool_use", "id": "c1", "name": "stock", "input": ARGUMENTS}],
        tool_calls=[{"id": "c1", "name": "stock", "args": ARGUMENTS}],
    ),
    langchain.ToolMessage(FOUND, tool_call_id="c1", artifact="Not for the model."),
    langchain.AIMessageChunk(ANSWER),
    langchain.ChatMessage(THANKS, role="user"),
]
PICTURE = pydantic_ai.BinaryContent(base64.b64decode(PNG), media_type="image/png")
PYDANTIC_AI = [
    pydantic_ai.ModelRequest([pydantic_ai.UserPromptPart([QUESTION, PICTURE])], instructions=PROMPT),
    pydantic_ai.ModelResponse([pydantic_ai.TextPart(LOOKING), pydantic_ai.ToolCallPart("stock", ARGUMENTS, "c1")]),
    pydantic_ai.ModelRequest([pydantic_ai.ToolReturnPart("stock", FOUND, "c1")], instructions=PROMPT),
    pydantic_ai.ModelResponse([pydantic_ai.TextPart(ANSWER)]),
    pydantic_ai.ModelRequest([pydantic_ai.UserPromptPart(THANKS)], instructions=PROMPT),
]
CALL = {"toolCallId": "c1", "toolName": "stock"}
STEP = {"type": "step-start"}


def otel(role, *parts):
    return {"role": role, "parts": [{"type": "text", "content": one} if isinstance(one, str) else one for one in parts]}


SHAPES = {
    "LangChain's objects": LANGCHAIN,
    "messages_to_dict": langchain.messages_to_dict(LANGCHAIN),
    "dumpd": dumpd(LANGCHAIN),
    "Pydantic AI's objects": PYDANTIC_AI,
    "Pydantic AI's JSON": json.loads(pydantic_ai.ModelMessagesTypeAdapter.dump_json(PYDANTIC_AI)),
    "ModelMessage": [
        system(PROMPT),
        user([text(QUESTION), {"type": "image", "image": PNG, "mediaType": "image/png"}]),
        assistant([text(LOOKING), {"type": "tool-call", **CALL, "input": ARGUMENTS}]),
        {"role": "tool", "content": [{"type": "tool-result", **CALL, "output": {"type": "text", "value": FOUND}}]},
        *PLAIN[-2:],
    ],
    "UIMessage": [
        {"id": "a", "role": "system", "parts": [text(PROMPT)]},
        {
            "id": "b",
            "role": "user",
            "parts": [text(QUESTION), {"type": "file", "url": PNG_URL, "mediaType": "image/png"}],
        },
        {
            "id": "c",
            "role": "assistant",
            "parts": [
                *(STEP, text(LOOKING)),
                {
                    "type": "tool-stock",
                    "toolCallId": "c1",
                    "state": "output-available",
                    "input": ARGUMENTS,
                    "output": FOUND,
                },
                *(STEP, {"type": "data-progress", "data": "Not for the model."}, text(ANSWER)),
            ],
        },
        {"id": "d", "role": "user", "parts": [text(THANKS)]},
    ],
    "OpenTelemetry": [
        otel("system", PROMPT),
        otel("user", QUESTION, {"type": "blob", "modality": "image", "mime_type": "image/png", "content": PNG}),
        otel("assistant", LOOKING, {"type": "tool_call", "id": "c1", "name": "stock", "arguments": ARGUMENTS}),
        otel("tool", {"type": "tool_call_response", "id": "c1", "response": FOUND}),
        otel("assistant", ANSWER) | {"finish_reason": "stop"},
        otel("user", THANKS),
    ],
}
AS_JSON = {name: messages for name, messages in SHAPES.items() if "objects" not in name}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("shape", SHAPES)
def test_it_gives_the_request_of_the_plain_conversation(shape, target):
    built = build_context(SHAPES[shape], {"target": target})
    assert (built.request, built.warnings) == (build_context(PLAIN, {"target": target}).request, [])


@pytest.mark.parametrize("shape", AS_JSON)
def test_a_session_takes_it_turn_by_turn_and_after_a_restart(shape):
    driver = Driver()
    driver.play([message | {"created_at": "2026-03-01T09:00:00Z"} for message in SHAPES[shape][:-1]])
    driver.restart()
    assert driver.send(SHAPES[shape][-1]).request["messages"] == PLAIN


def test_a_legacy_call_gets_an_id_that_its_result_shares():
    messages = [ASKING, assistant(function_call=FUNCTION), {"role": "function", "name": "stock", "content": FOUND}]
    _, calling, answer = build_context(messages).messages
    assert calling == assistant(None, {"id": answer["tool_call_id"], "type": "function", "function": FUNCTION})
    assert answer["content"] == FOUND


THOUGHT = {"type": "thinking", "thinking": "Hm.", "signature": "c2ln"}
SIGNED = {"anthropic": {"signature": "c2ln"}}


@pytest.mark.parametrize(
    "answer",
    [
        langchain.AIMessage([THOUGHT, text(ANSWER)]),
        langchain.AIMessage([{"type": "reasoning", "reasoning": "Hm.", "extras": {"signature": "c2ln"}}, text(ANSWER)]),
        pydantic_ai.ModelResponse(
            [pydantic_ai.ThinkingPart("Hm.", signature="c2ln", provider_name="anthropic"), pydantic_ai.TextPart(ANSWER)]
        ),
        assistant([{"type": "reasoning", "text": "Hm.", "providerOptions": SIGNED}, text(ANSWER)]),
        {
            "role": "assistant",
            "parts": [{"type": "reasoning", "text": "Hm.", "providerMetadata": SIGNED}, text(ANSWER)],
        },
    ],
)
def test_signed_reasoning_returns_only_to_its_issuer(answer):
    messages = [user(QUESTION), answer, user(THANKS)]
    assert build_context(messages, {"target": "anthropic"}).messages[1]["content"][0] == THOUGHT
    elsewhere = build_context(messages, {"target": "gemini"})
    assert (elsewhere.messages[1]["parts"], elsewhere.warnings) == ([{"text": ANSWER}], ["left out: reasoning"])


@pytest.mark.parametrize(
    "failure",
    [
        langchain.ToolMessage("No shelf.", tool_call_id="c1", status="error"),
        pydantic_ai.ModelRequest([pydantic_ai.ToolReturnPart("stock", "No shelf.", "c1", outcome="retried")]),
        {
            "role": "tool",
            "content": [{"type": "tool-result", **CALL, "output": {"type": "error-text", "value": "No shelf."}}],
        },
    ],
)
def test_a_failure_stays_one(failure):
    [block] = build_context([*PLAIN[:3], failure], {"target": "anthropic"}).messages[-1]["content"]
    assert (block["content"], block["is_error"]) == ("No shelf.", True)


HOUR = {"type": "ephemeral", "ttl": "1h"}
FOR_AN_HOUR = {"providerOptions": {"anthropic": {"cacheControl": HOUR}}}


@pytest.mark.parametrize(
    "question",
    [
        langchain.HumanMessage([text(QUESTION) | {"cache_control": HOUR}]),
        pydantic_ai.ModelRequest([pydantic_ai.UserPromptPart([QUESTION, pydantic_ai.CachePoint(ttl="1h")])]),
        user([text(QUESTION) | FOR_AN_HOUR]),
        user(QUESTION, **FOR_AN_HOUR),
    ],
)
def test_a_cache_mark_reaches_claude(question):
    built = build_context([question], {"target": "anthropic", "cache_breakpoints": False})
    assert built.messages == [user([text(QUESTION) | {"cache_control": HOUR}])]


def test_the_sources_of_an_answer_stay_as_text():
    cited = langchain.AIMessage(
        [text(ANSWER) | {"annotations": [{"type": "citation", "url": "https://example.org/a"}]}]
    )
    built = build_context([user(QUESTION), cited, user(THANKS)])
    assert "https://example.org/a" in str(built.messages[1]) and built.warnings == ["left out: citations"]


def test_of_pydantic_ais_own_parts_the_model_gets_only_the_words():
    parts = [
        {"part_kind": "tool-availability-delta", "tools_added": ["stock"]},
        {"part_kind": "instruction-delta", "id": "tone", "content": PROMPT},
        {"part_kind": "retry-feedback", "content": "Answer in JSON."},
    ]
    built = build_context([user(QUESTION), assistant(ANSWER), {"kind": "request", "parts": parts}])
    assert built.messages[2:] == [system(PROMPT), user("Answer in JSON.")]


@pytest.mark.parametrize(
    ("turn", "reason"),
    [
        ({"message": {"role": "user", "body": "Hi"}}, "message.content: missing, and no known format has `body`"),
        ({"message": {"speaker": "Ann", "text": "Hi"}}, "message.role: "),
        (
            {"message": {"role": "user", "parts": [{"text": 5}]}},
            "message.parts.0.text: must be a string (read as gemini)",
        ),
        ({"messages": [user("Hi"), {"type": "function_call", "call_id": "c"}]}, "messages.1.name: must be a string"),
        ({"message": user("Hi"), "format": "gemini"}, "message.parts: must be a list"),
        ({"message": user("Hi"), "format": "cobol"}, "format: "),
    ],
)
def test_what_cannot_be_read_is_refused_by_its_field(turn, reason):
    error = Driver().send(**turn).error
    assert error.code == "invalid_turn" and error.message.startswith(reason)


def places(value):
    """Every container inside a value, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def spoiled(messages, wrong_values):
    """The messages, with each field in turn set to each value."""
    for holder, key in list(places(messages)):
        right = holder[key]
        for wrong in wrong_values:
            holder[key] = copy.deepcopy(wrong)
            yield messages
        holder[key] = right


@pytest.mark.slow
@pytest.mark.parametrize("shape", [*AS_JSON, *CONVERSATIONS])
def test_a_field_of_another_type_is_refused_or_gives_a_valid_request(shape):
    messages = copy.deepcopy(SHAPES[shape]) if shape in SHAPES else CONVERSATIONS[shape](3, 2).history
    for number, wrong in enumerate(spoiled(messages, [None, 7, "", [None], {"type": []}, [{}]])):
        target = TARGETS[number % len(TARGETS)]
        with suppress(InvalidMessage):
            assert violations(build_context(History.of(wrong), {"target": target}).request, target) == []
