"""What every format provides. A format renders each exchange once, and joins the rendered bytes into a request."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from pydantic import TypeAdapter

from ctxstream.processors.messages.json_text import dumps, json_to_keep
from ctxstream.processors.messages.message import Message, Origin, Part, text_part
from ctxstream.processors.messages.schema import MessageShape
from ctxstream.processors.pausing import may_pause
from ctxstream.processors.settings.history_tool import HISTORY_TOOL
from ctxstream.processors.settings.models import model_facts
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.settings.texts import fill
from ctxstream.processors.tokens.costs import Costs

JsonObject = dict[str, Any]
_HOLD_VALUES = ("default", "const")


class Rendered(NamedTuple):
    """Some messages as they are sent: JSON objects separated by commas. It may be empty."""

    body: bytes = b""
    tokens: int = 0
    messages: Sequence[Message] = ()


class Layout(NamedTuple):
    """The non-empty bodies of a request, in order."""

    head: bytes
    bodies: list[bytes]
    turn_start: int
    """The index of the first body that belongs to the current user turn, its knowledge included."""


class InputFormat(ABC):
    """A shape in which messages arrive."""

    shape: ClassVar[TypeAdapter[Any]] = TypeAdapter(MessageShape)
    """Validates a message. Only the fields that `read` relies on are checked."""

    @classmethod
    @abstractmethod
    def recognizes(cls, fields: JsonObject) -> bool:
        """Whether a message bears a mark of this format."""

    @classmethod
    @abstractmethod
    def read(cls, fields: JsonObject, origin: Origin) -> list[Message]:
        """Turn a valid message into `Message`s: one for each tool result in it, and one for the rest."""


class Format(InputFormat):
    """A model API's format, which requests are written in too. An instance serves one set of settings."""

    messages_field: ClassVar[str] = "messages"
    """The request's field that holds the conversation."""
    head_is_message: ClassVar[bool] = False
    """Whether the system prompt is in that field too."""

    binds_reasoning = False
    """Whether a thinking block must go once anything before it has changed."""
    overhead: int
    """Tokens of the tool definitions and the request's framing."""
    reserve = 0
    """Tokens to keep free where `overhead` rests on a formula that the provider does not promise."""
    tools_json: bytes
    """The request's `"tools":[...],` or nothing."""

    def __init__(self, settings: SessionConfig) -> None:
        self.settings = settings
        self.model = model_facts(settings)
        self.costs = Costs(settings)
        self.offers_history = settings.history_tool and self.model.supports_tools
        self.counter = self.costs.counter
        self._last_head = (0, 0)
        """A hash and a token count. Sessions share the format and often the prompt, but its text must go with them."""
        definitions = [*(settings.tools or ()), *[HISTORY_TOOL] * settings.history_tool]
        self.tools = [_without_nulls(tool) for tool in definitions] if self.model.supports_tools else []

    def repair(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Rewrite what the API would refuse and `render` would let through. Returns `messages` if all is well."""
        return messages

    @abstractmethod
    def render(self, messages: Sequence[Message]) -> list[JsonObject]:
        """The API's objects for the messages of one exchange."""

    @abstractmethod
    def count(self, item: JsonObject) -> int:
        """Tokens of one rendered object, before the safety factor."""

    @abstractmethod
    def request(self, layout: Layout, settings: SessionConfig) -> bytes:
        """The finished request, as JSON."""

    def refuses_stale_reasoning(self, settings: SessionConfig) -> bool:
        """`binds_reasoning`, unless this request's parameters have the API drop such blocks itself."""
        return self.binds_reasoning

    def counts_like(self, other: "Format") -> bool:
        """Whether token counts that `other` made hold here too."""
        return type(self) is type(other) and self.counter is other.counter and self.model == other.model

    def render_head(self, messages: Sequence[Message]) -> list[JsonObject]:
        """The API's objects for the system messages that open the request."""
        return self.render(messages)

    def rendered(self, messages: Sequence[Message], known: Mapping[bytes, int] = {}, head: bool = False) -> Rendered:
        """Render and count. `known` holds the tokens of bodies that were counted before."""
        may_pause()
        items = self.render_head(messages) if head else self.render(messages)
        body = json_to_keep(items[0]) if len(items) == 1 else dumps(items)[1:-1]
        tokens = known.get(body) if known else None
        if head and (last := self._last_head)[0] == hash(body):
            tokens = last[1]
        elif tokens is None:
            tokens = self.counter.scaled(sum(map(self.count, items)))
        if head:
            self._last_head = (hash(body), tokens)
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
    opening = b"".join((dumps(fields)[:-1], b",", middle, b'"messages":['))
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
