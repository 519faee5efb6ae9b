"""For each model API: the body that a request is sent as, and the tool calls in the answer."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ctxstream.processors.messages.json_text import loads
from ctxstream.processors.messages.message import arguments_text
from ctxstream.streams.config.probe import ProbeConfig
from ctxstream.streams.replay.probe.cases import Call, Request

_NOT_SENT = {
    *("extra_body", "extra_headers", "extra_query", "timeout", "betas"),  # Arguments of the SDKs, and not of the APIs.
    *("stream", "stream_options", "background", "n", "max_tokens", "max_completion_tokens", "max_output_tokens"),
    *("store", "conversation", "previous_response_id", "container", "mcp_servers"),  # They act beyond the one call.
}


class _Api(NamedTuple):
    messages_field: str
    text_type: str
    calls: Callable[[Any], Iterator[tuple[Any, Any]]]


def _chat_calls(body: Any) -> Iterator[tuple[Any, Any]]:
    for call in body["choices"][0]["message"].get("tool_calls") or ():
        yield call["function"]["name"], call["function"].get("arguments")


def _responses_calls(body: Any) -> Iterator[tuple[Any, Any]]:
    return ((item["name"], item.get("arguments")) for item in body["output"] if item["type"] == "function_call")


def _anthropic_calls(body: Any) -> Iterator[tuple[Any, Any]]:
    return ((part["name"], part.get("input")) for part in body["content"] if part["type"] == "tool_use")


_APIS = {
    "openai": _Api("messages", "text", _chat_calls),
    "openai_responses": _Api("input", "input_text", _responses_calls),
    "anthropic": _Api("messages", "text", _anthropic_calls),
}


class Body(NamedTuple):
    """What is posted, and the most tokens that it should take in and give out."""

    fields: dict[str, Any]
    input_tokens: int
    output_tokens: int


def body_of(request: Request, probe: ProbeConfig, suffix: str = "") -> Body:
    """The request, for the probe's model. `suffix` is added to its last message."""
    built = loads(request.body)
    built |= built.get("extra_body") or {}
    fields = {name: value for name, value in built.items() if name not in _NOT_SENT}
    if probe.api == "openai_responses":
        fields["store"] = False  # Unless told otherwise, OpenAI would keep the conversation.
    fields |= probe.request_params
    if suffix:
        _append(fields[_APIS[probe.api].messages_field][-1], suffix, _APIS[probe.api].text_type)
    cap = probe.max_output_tokens + _thinking_budget(fields)  # Anthropic refuses a cap that is not above it.
    cap_field = {"anthropic": "max_tokens", "openai_responses": "max_output_tokens"}.get(
        probe.api, probe.max_tokens_field
    )
    return Body(fields | {"model": probe.model, cap_field: cap}, request.tokens, cap)


def calls_in(answer: Any, api: str) -> tuple[Call, ...]:
    """Raises `LookupError`, `TypeError` or `AttributeError` for a body of another shape."""
    return tuple(Call(str(name), arguments_text(arguments)) for name, arguments in _APIS[api].calls(answer))


def _append(message: dict[str, Any], text: str, text_type: str) -> None:
    if isinstance(message["content"], str):
        message["content"] += f"\n\n{text}"
    else:
        message["content"].append({"type": text_type, "text": text})


def _thinking_budget(fields: dict[str, Any]) -> int:
    match fields:
        case {"thinking": {"budget_tokens": int(budget)}}:
            return budget
    return 0
