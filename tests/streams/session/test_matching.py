import pytest

from ctxstream.streams.session.sync import message_digest

RESULTS = {
    "pydantic_ai": lambda data: {"kind": "request", "parts": [{"part_kind": "tool-return", "content": data}]},
    "vercel": lambda data: {"role": "assistant", "parts": [{"type": "tool-find", "toolCallId": "c", "output": data}]},
    "otel": lambda data: {"role": "tool", "parts": [{"type": "tool_call_response", "response": data}]},
    "langchain": lambda data: {"type": "tool", "tool_call_id": "c", "content": data},
    "openai": lambda data: {"role": "tool", "tool_call_id": "c", "content": data},
    "responses": lambda data: {"type": "function_call_output", "call_id": "c", "output": data},
    "anthropic": lambda data: {"role": "user", "content": [{"type": "tool_result", "content": data}]},
}


@pytest.mark.parametrize("format", RESULTS)
@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"index": 1}, {"index": 7}),
        ({"type": "row", "annotations": ["a"]}, {"type": "row", "annotations": ["b"]}),
        ({"paid": False}, {"paid": None}),
        ({"status": "completed"}, {}),
    ],
)
def test_every_key_of_a_tools_data_counts(format, one, other):
    assert message_digest(RESULTS[format]([one])) != message_digest(RESULTS[format]([other]))


@pytest.mark.parametrize("format", ["pydantic_ai", "vercel", "otel"])
def test_empty_results_differ_where_a_result_is_any_json(format):
    assert len({message_digest(RESULTS[format](data)) for data in (False, [], {}, "", 0)}) == 5


@pytest.mark.parametrize("format", ["langchain", "openai", "anthropic"])
def test_a_cache_mark_on_a_results_own_block_does_not_count(format):
    marked = [{"type": "text", "text": "Shelf 7", "cache_control": {"type": "ephemeral"}}]
    assert message_digest(RESULTS[format](marked)) == message_digest(RESULTS[format]("Shelf 7"))
