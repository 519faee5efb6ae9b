"""The model APIs that can write summaries: how to call each, and how to read its answer."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ctxstream.streams.config.summarizer import SummarizerConfig
from ctxstream.streams.summarizer.failure import Reason
from ctxstream.streams.summarizer.prompt import Prompt

_NATURAL_ENDS = {"", "stop", "completed", "end_turn", "stop_sequence", "eos", "eos_token"}
_REFUSALS = {"content_filter", "refusal", "safety", "tool_calls", "function_call", "tool_use"}


class Completion(NamedTuple):
    """An LLM's answer. `flaw` is what the API itself reports as wrong. A count that it does not give is None."""

    text: str
    flaw: Reason | None
    input_tokens: int | None
    output_tokens: int | None


class Api(NamedTuple):
    """One model API. `read` raises `LookupError`, `TypeError` or `AttributeError` for a body of another shape."""

    default_url: str
    route: str
    body: Callable[[SummarizerConfig, Prompt, int], dict[str, Any]]
    read: Callable[[Any], Completion]


def _chat_body(config: SummarizerConfig, prompt: Prompt, cap: int) -> dict[str, Any]:
    messages = [{"role": "system", "content": prompt.instructions}, {"role": "user", "content": prompt.material}]
    return {"model": config.model, "messages": messages, config.max_tokens_field: cap}


def _read_chat(body: Any) -> Completion:
    choice = body["choices"][0]
    message = choice["message"]
    declined = message.get("refusal") or message.get("tool_calls") or message.get("function_call")
    flaw = Reason.REFUSED if declined else _flaw_of(choice.get("finish_reason"))
    text = _text_of(message.get("content"))
    return Completion(text, flaw, _count(body, "prompt_tokens"), _count(body, "completion_tokens"))


def _responses_body(config: SummarizerConfig, prompt: Prompt, cap: int) -> dict[str, Any]:
    body = {"model": config.model, "instructions": prompt.instructions, "input": prompt.material}
    # Unless told otherwise, OpenAI would keep the conversation, out of the reach of `forget`.
    return body | {"max_output_tokens": cap, "store": config.request_params.get("store", False)}


def _read_responses(body: Any) -> Completion:
    parts = [part for item in body["output"] if item["type"] == "message" for part in item["content"]]
    text = "".join(part["text"] for part in parts if part["type"] == "output_text")
    declined = any(one["type"] == "refusal" or one["type"].endswith("_call") for one in (*body["output"], *parts))
    ending = (body.get("incomplete_details") or {}).get("reason") or body.get("status")
    flaw = Reason.REFUSED if declined else _flaw_of(ending)
    return Completion(text, flaw, _count(body, "input_tokens"), _count(body, "output_tokens"))


def _anthropic_body(config: SummarizerConfig, prompt: Prompt, cap: int) -> dict[str, Any]:
    messages = [{"role": "user", "content": prompt.material}]
    return {"model": config.model, "system": prompt.instructions, "messages": messages, "max_tokens": cap}


def _read_anthropic(body: Any) -> Completion:
    text, flaw = _text_of(body["content"]), _flaw_of(body.get("stop_reason"))
    input_tokens = _count(body, "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    return Completion(text, flaw, input_tokens, _count(body, "output_tokens"))


APIS = {
    "openai": Api("https://api.openai.com/v1", "/chat/completions", _chat_body, _read_chat),
    "openai_responses": Api("https://api.openai.com/v1", "/responses", _responses_body, _read_responses),
    "anthropic": Api("https://api.anthropic.com", "/v1/messages", _anthropic_body, _read_anthropic),
}


def _text_of(content: Any) -> str:
    """Text parts alone: reasoning never stands in for the summary."""
    if content is None or isinstance(content, str):
        return content or ""
    return "".join(part["text"] for part in content if part.get("type") == "text")


def _flaw_of(finish: Any) -> Reason | None:
    finish = (finish or "").lower()
    if finish in _NATURAL_ENDS:
        return None
    return Reason.REFUSED if finish in _REFUSALS else Reason.CUT_OFF


def _count(body: Any, *names: str) -> int | None:
    usage = body.get("usage")
    counts = [usage.get(name) for name in names] if isinstance(usage, dict) else []
    return sum(count for count in counts if isinstance(count, int) and count > 0) or None
