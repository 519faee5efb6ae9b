"""The provider SDKs' objects are accepted as they come."""

import pytest
from anthropic.types import Message
from openai.types.chat import ChatCompletion, ParsedChatCompletionMessage

from ctxstream.streams.client import Client
from ctxstream.streams.client.client import plain_message
from tests.support.waiting import TIMEOUT

CALL = {"id": "call_1", "type": "function", "function": {"name": "look_up", "arguments": '{"city":"Oslo"}'}}
COMPLETION = ChatCompletion.model_validate(
    {
        "id": "chatcmpl-1",
        "object": "chat.completion",
        "created": 1,
        "model": "gpt-4o",
        "choices": [
            {
                "index": 0,
                "finish_reason": "tool_calls",
                "message": {"role": "assistant", "content": None, "refusal": None, "tool_calls": [CALL]},
            }
        ],
    }
)
BLOCKS = [
    {"type": "thinking", "thinking": "I should look.", "signature": "c2ln"},
    {"type": "text", "text": "One moment."},
    {"type": "tool_use", "id": "toolu_1", "name": "look_up", "input": {"city": "Oslo", "parsed": None}},
]
RESPONSE = Message.model_validate(
    {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": "claude-sonnet-4-5",
        "content": BLOCKS,
        "stop_reason": "tool_use",
        "usage": {"input_tokens": 10, "output_tokens": 5},
    }
)
TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": {"type": "object", "properties": {}}}}]


@pytest.mark.parametrize("given", [COMPLETION, COMPLETION.choices[0].message])
def test_openai_objects_become_the_message(given):
    assert plain_message(given) == {"role": "assistant", "tool_calls": [CALL]}


@pytest.mark.parametrize("given", [RESPONSE, {"role": "assistant", "content": RESPONSE.content}])
def test_anthropic_objects_become_role_and_content(given):
    assert plain_message(given) == {"role": "assistant", "content": BLOCKS}


def test_what_the_sdk_parsed_is_left_out_and_a_providers_own_fields_stay():
    message = ParsedChatCompletionMessage[dict](role="assistant", content="{}", parsed={}, reasoning_content="Hm.")
    assert plain_message(message) == {"role": "assistant", "content": "{}", "reasoning_content": "Hm."}


@pytest.mark.kafka
async def test_an_anthropic_tool_round_comes_back_with_its_signed_thinking(served, session_id):
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "toolu_1", "content": "4 degrees"}]}
    settings = {"target": "anthropic", "model": "claude-sonnet-4-5", "tools": TOOLS, "cache_breakpoints": False}
    async with Client(served.service.brokers, prefix=served.service.prefix, timeout=TIMEOUT) as client:
        await client.send(session_id, "Weather in Oslo?", settings=settings)
        assert (await client.send(session_id, RESPONSE)).pending_tool_call_ids == ["toolu_1"]
        reply = await client.send(session_id, result)
    assert reply.request["messages"][1] == {"role": "assistant", "content": BLOCKS}
