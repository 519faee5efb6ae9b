"""The two wire formats: OpenAI's Chat Completions and Anthropic's Messages."""

from typing import Any, NamedTuple, Protocol

from ctxstream.streams.config.summarizer import SummarizerConfig
from ctxstream.streams.summarizer.failure import Reason
from ctxstream.streams.summarizer.prompt import Prompt

_NATURAL_ENDS = {"", "stop", "end_turn", "stop_sequence", "eos", "eos_token"}
_REFUSALS = {"content_filter", "refusal", "safety", "tool_calls", "function_call", "tool_use"}


class Completion(NamedTuple):
    """`flaw` is what the provider itself reports as wrong. A count that it does not give is None."""

    text: str
    flaw: Reason | None
    input_tokens: int | None
    output_tokens: int | None


class Api(Protocol):
    default_url: str

    def path(self, base_path: str) -> str: ...

    def headers(self, key: str | None) -> dict[str, str]: ...

    def body(self, config: SummarizerConfig, prompt: Prompt, cap: int) -> dict[str, Any]: ...

    def read(self, body: Any) -> Completion:
        """Raises `LookupError`, `TypeError` or `AttributeError` if the body has another shape."""


class OpenAi:
    default_url = "https://api.openai.com/v1"

    def path(self, base_path: str) -> str:
        return base_path.removesuffix("/chat/completions") + "/chat/completions"

    def headers(self, key: str | None) -> dict[str, str]:
        return {"authorization": f"Bearer {key}"} if key else {}

    def body(self, config: SummarizerConfig, prompt: Prompt, cap: int) -> dict[str, Any]:
        messages = [{"role": "system", "content": prompt.instructions}, {"role": "user", "content": prompt.material}]
        return {"model": config.model, "messages": messages, config.max_tokens_field: cap}

    def read(self, body: Any) -> Completion:
        choice = body["choices"][0]
        message = choice["message"]
        declined = message.get("refusal") or message.get("tool_calls") or message.get("function_call")
        return Completion(
            _text_of(message.get("content")),
            Reason.REFUSED if declined else _flaw_of(choice.get("finish_reason")),
            _count(body, "prompt_tokens"),
            _count(body, "completion_tokens"),
        )


class Anthropic:
    default_url = "https://api.anthropic.com"

    def path(self, base_path: str) -> str:
        return base_path.removesuffix("/v1/messages").removesuffix("/v1") + "/v1/messages"

    def headers(self, key: str | None) -> dict[str, str]:
        return {"anthropic-version": "2023-06-01"} | ({"x-api-key": key} if key else {})

    def body(self, config: SummarizerConfig, prompt: Prompt, cap: int) -> dict[str, Any]:
        messages = [{"role": "user", "content": prompt.material}]
        return {"model": config.model, "system": prompt.instructions, "messages": messages, "max_tokens": cap}

    def read(self, body: Any) -> Completion:
        return Completion(
            _text_of(body["content"]),
            _flaw_of(body.get("stop_reason")),
            _count(body, "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"),
            _count(body, "output_tokens"),
        )


APIS: dict[str, Api] = {"openai": OpenAi(), "anthropic": Anthropic()}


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
