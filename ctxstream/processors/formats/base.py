"""A target turns exchanges into one provider's request: first each into a piece, then the pieces into the whole."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import orjson

from ctxstream.processors.messages.json_text import json_to_keep
from ctxstream.processors.messages.message import Message, Part, text_part
from ctxstream.processors.settings.models import facts_about, safety_factor, supports_tools
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.settings.texts import fill
from ctxstream.processors.tokens import TokenCounter

JsonObject = dict[str, Any]
_HOLD_VALUES = ("default", "const")


class Rendered(NamedTuple):
    """Some messages as they are sent: JSON objects separated by commas. It may be empty."""

    body: bytes = b""
    tokens: int = 0
    messages: Sequence[Message] = ()


class Layout(NamedTuple):
    """The non-empty bodies of a request's pieces, in order."""

    head: bytes
    bodies: list[bytes]
    turn_start: int
    """The index of the first body that belongs to the current user turn, its knowledge included."""


class Format(ABC):
    binds_reasoning: ClassVar[bool] = False
    """Whether a thinking block is valid only after the very messages that it first followed."""

    overhead: int
    """Tokens of the tool definitions and the request's framing."""
    reserve = 0
    """Tokens to keep free where `overhead` rests on a formula that the provider does not promise."""
    tools_json: bytes
    """The request's `"tools":[...],` or nothing."""

    def __init__(self, settings: SessionConfig) -> None:
        self.settings = settings
        self.model = facts_about(settings.model)
        self.counter = TokenCounter.shared(self.model.vocabulary, safety_factor(settings))
        self._count_head = lru_cache(maxsize=4)(self._count_body)  # Many sessions open with the same prompt.
        self.tools = [_without_nulls(tool) for tool in settings.tools or ()] if supports_tools(settings) else []

    @abstractmethod
    def conform(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Rewrite what the provider would refuse. Returns `messages` itself if all is well."""

    @abstractmethod
    def render(self, messages: Sequence[Message]) -> list[JsonObject]: ...

    @abstractmethod
    def count(self, item: JsonObject) -> int:
        """Tokens of one rendered object, before the safety factor."""

    @abstractmethod
    def request(self, layout: Layout, settings: SessionConfig) -> bytes:
        """`settings` may differ from the target's own in `request_params` and `max_output_tokens`."""

    def counts_like(self, other: "Format") -> bool:
        return type(self) is type(other) and self.counter is other.counter and self.model == other.model

    def _count_body(self, body: bytes) -> int:
        return self.counter.scaled(sum(map(self.count, orjson.loads(b"[%b]" % body))))

    def render_head(self, messages: Sequence[Message]) -> list[JsonObject]:
        return self.render(messages)

    def rendered(self, messages: Sequence[Message], known: Mapping[bytes, int] = {}, head: bool = False) -> Rendered:
        """`known` holds the tokens of bodies that were counted before."""
        items = self.render_head(messages) if head else self.render(messages)
        body = json_to_keep(items[0]) if len(items) == 1 else orjson.dumps(items)[1:-1]
        tokens = self._count_head(body) if head else known.get(body) if known else None
        if tokens is None:
            tokens = self.counter.scaled(sum(map(self.count, items)))
        return Rendered(body, tokens, messages)


def _without_nulls(schema: dict[str, Any]) -> dict[str, Any]:
    """Definitions that passed through a table or an SDK object have nulls for absent keys, which providers refuse."""
    return {
        key: _without_nulls(value) if isinstance(value, dict) and key not in _HOLD_VALUES else value
        for key, value in schema.items()
        if value is not None or key in _HOLD_VALUES
    }


def join_request(fields: Mapping[str, Any], middle: bytes, bodies: list[bytes]) -> bytes:
    """Splice rendered parts into a request. `bodies` is used up, which lets its bytes be copied only once."""
    opening = b"".join((orjson.dumps(fields)[:-1], b",", middle, b'"messages":['))
    if not bodies:
        return opening + b"]}"
    bodies[0] = opening + bodies[0]
    bodies[-1] += b"]}"
    return b",".join(bodies)


def omitted(part: Part, settings: SessionConfig) -> Part:
    """A note in place of a part that cannot be sent. It names the link, if there is one."""
    kind = part["type"].removesuffix("_url")
    link = part.get(part["type"])
    url = link.get("url") if isinstance(link, dict) else None
    is_link = settings.include_file_url and isinstance(url, str) and not url.startswith("data:")
    return text_part(fill(settings.texts.omitted_media, kind=f"{kind} {url}" if is_link else kind))
