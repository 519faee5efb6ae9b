"""What every target provides. It renders each exchange once, and joins the rendered bytes into a request."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from msgspec import Struct

from ctxstream.processors.formats.convert import COMMON_PARTS, adapted, left_out
from ctxstream.processors.formats.reading.fields import objects_in
from ctxstream.processors.messages.exchanges import HISTORY_TOOL_NAME, Exchange, is_first_use
from ctxstream.processors.messages.json_text import (
    HeldJson,
    JsonObject,
    dumps,
    hold_items,
    json_to_keep,
    loads,
)
from ctxstream.processors.messages.media import Media
from ctxstream.processors.messages.message import (
    BLOCK,
    SYSTEM_ROLES,
    Message,
    Part,
    ToolCall,
)
from ctxstream.processors.pausing import may_pause
from ctxstream.processors.settings.models import model_facts
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.settings.tools import HISTORY_TOOL, Tool, read_tools
from ctxstream.processors.tokens.costs import Costs
from ctxstream.processors.tokens.known import CountKeys, KnownCounts

PER_MESSAGE = PER_CALL = REPLY_PRIMER = 3


class Attachment(NamedTuple):
    """An image or a document, and where it is among some messages."""

    place: tuple[int, int]
    part: Part
    is_image: bool
    size: int
    is_large: bool


class Rendered(Struct, frozen=True):
    """Some messages as they are sent: JSON objects separated by commas. It may be empty."""

    json: HeldJson = b""
    """If long, it shares its text with the history, and is written out for each request."""
    tokens: int = 0
    messages: Sequence[Message] = ()
    warnings: tuple[str, ...] = ()
    marked: bytes = b""
    """The body with the caller's cache marks, if it has any. Only a few marks can be sent."""
    attachments: tuple[Attachment, ...] = ()
    """Attachments are listed only for a target that has `limits`."""

    @property
    def body(self) -> bytes:
        return bytes(self.json)


class Layout(Struct, frozen=True):
    """The non-empty pieces of a request, in order."""

    head: Rendered
    pieces: list[Rendered]
    bodies: list[bytes]
    """The JSON of each piece."""
    turn_start: int
    """The index of the first piece that belongs to the current user turn, its knowledge included."""
    warnings: list[str]
    """Each step that finishes the request adds its own."""
    marked: Sequence[int]
    """The indexes of the pieces that have the caller's cache marks."""
    has_calls: bool


class Sections(NamedTuple):
    """A finished request, taken apart."""

    tools: list[JsonObject]
    head: list[JsonObject]
    """The system prompt's blocks, where it is not among the messages."""
    messages: list[JsonObject]


class Format(ABC):
    """A model API's format for requests. An instance serves one set of settings."""

    name: str
    head_is_message: ClassVar[bool] = False
    """Whether the system prompt stands among the messages."""
    reads_params: ClassVar[tuple[str, ...]] = ()
    """The `request_params` that bear on how messages are rendered. An instance sees no others."""
    own_call_ids: ClassVar[re.Pattern[str] | None] = None
    """The ids that it takes back on its own calls, beyond the portable ones."""
    mark_key: ClassVar[str] = ""
    """The key of a cache mark on a rendered block, if a request may have only a few."""

    binds_reasoning = False
    """Whether a thinking block must go once anything before it has changed."""
    reserve = 0
    """Tokens to keep free where `overhead` rests on a formula that the provider does not promise."""

    def __init__(self, settings: SessionConfig) -> None:
        self.settings = settings
        self.model = model_facts(settings)
        self.costs = Costs(settings)
        self.offers_history = settings.history_tool and self.model.supports_tools
        self.history_tool_name = HISTORY_TOOL_NAME if self.offers_history else settings.history_tool_name
        """Marks name this tool, if there is one."""
        self.counter = self.costs.counter
        self.count_keys = CountKeys(self.model.tokenizer, (self.name, self.model, settings.texts))
        self._last_head = (b"", 0)
        """A hash and a token count. Sessions share the format and often the prompt, but its text must go with them."""
        given = read_tools([*(settings.tools or ()), *[HISTORY_TOOL] * self.offers_history], self.name)
        offered = list(filter(self._offers, given))
        self.warnings = [left_out(f"the tool {one.name}") for one in given if not self._offers(one)]
        """These warnings apply to every request."""
        self.tools = self.render_tools(offered)
        self.tools_body = to_body(self.tools)
        self.tools_json = self.tools_body and b'"tools":[%b],' % self.tools_body
        self.overhead = self.counter.scaled(REPLY_PRIMER + self.count_tools(self.tools))
        """Tokens of the tool definitions that are not deferred, and the request's framing."""

    @abstractmethod
    def render_tools(self, tools: Sequence[Tool]) -> list[JsonObject]:
        """Write the tools' definitions for the API. Any tool of kind `native` is in this format already."""

    @abstractmethod
    def render(self, messages: Sequence[Message]) -> list[JsonObject]:
        """Write adapted messages as the API's objects. They are one exchange, or several that `joins` put together."""

    @abstractmethod
    def count(self, item: JsonObject) -> int:
        """Count the tokens of one rendered object, before the safety factor."""

    @abstractmethod
    def request(self, layout: Layout, settings: SessionConfig) -> bytes:
        """Write the finished request as JSON. This may use up `layout.bodies`."""

    @classmethod
    @abstractmethod
    def sections(cls, request: Mapping[str, Any]) -> Sections:
        """Take a finished request of this format apart."""

    @abstractmethod
    def takes_media(self, media: Media, role: str) -> bool:
        """Say whether a message of this role can hold the media."""

    def takes(self, part: Part, message: Message) -> bool:
        """Say whether a part other than text can be sent in this message."""
        if part["type"] not in COMMON_PARTS:
            return bool(part["type"] == BLOCK and part["format"] == self.name)
        media = Media.of(part)
        return media is not None and message.role not in SYSTEM_ROLES and self.takes_media(media, message.role)

    def takes_field(self, name: str, message: Message) -> bool:
        """Say whether a field that Chat Completions or Anthropic add to a part can be sent."""
        return False

    def takes_signature(self, call: ToolCall) -> bool:
        """Say whether the call's `extra`, which holds Gemini's signature, can be sent."""
        return False

    def call_ids(self, exchange: Exchange) -> tuple[str, ...]:
        """Return the ids that the exchange's calls are sent with."""
        if (rule := self.own_call_ids) is None:
            return exchange.portable_ids
        return tuple(
            call.id if self.name in call.native and is_first_use(call.id, other) and rule.fullmatch(call.id) else other
            for call, other in zip(exchange.messages[0].tool_calls, exchange.portable_ids, strict=True)
        )

    def repair(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Rewrite what the API would refuse. Returns `messages` if all is well."""
        for message in messages:
            if adapted(message, self) is not message:
                return tuple([adapted(one, self) for one in messages])
        return messages

    def ready(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Do as much of `repair` as `render` needs, in case the pipeline has not done it."""
        return self.repair(messages)

    def render_head(self, messages: Sequence[Message]) -> list[JsonObject]:
        """Write the system messages that open the request as the API's objects."""
        return self.render(messages)

    def count_tools(self, tools: list[JsonObject]) -> int:
        """Count the tokens of rendered definitions that are not deferred, before the safety factor."""
        return self.counter.count(f"[{to_body(without_deferred(tools)).decode()}]") if tools else 0

    def count_loaded_tools(self, items: list[JsonObject]) -> int:
        """Count the deferred definitions that these objects bring into the prompt by naming them."""
        return 0

    def asks_for_compaction(self, settings: SessionConfig, last: Exchange) -> bool:
        """Say whether a request that ends with this exchange has the provider summarize the history."""
        return False

    def joins(self, run: Sequence[Rendered], later: Rendered) -> bool:
        """Say whether a piece must be rendered together with the run before it. Doing so must add no tokens."""
        return False

    def mend(self, run: Sequence[Rendered]) -> list[Message]:
        """Return the messages of pieces that are rendered together."""
        return [message for piece in run for message in piece.messages]

    def refuses_stale_reasoning(self, settings: SessionConfig) -> bool:
        """Return `binds_reasoning`, unless the request's parameters have the API drop stale blocks itself."""
        return self.binds_reasoning

    def rendered(self, messages: Sequence[Message], known: KnownCounts | None = None, head: bool = False) -> Rendered:
        """Render and count. `known` holds the tokens of bodies that were counted before."""
        may_pause()
        messages = self.ready(messages)
        items, body, messages, warnings, marked = self._written(messages, head)
        tokens = self._tokens(items, body, known, head) + self.count_loaded_tools(items) if items else 0
        attachments = self.attachments(messages)
        return Rendered(body if head else hold_items(items, body), tokens, messages, warnings, marked, attachments)

    def joined(self, run: Sequence[Rendered]) -> Rendered:
        """Render a run that `joins` put together as one piece. It is not counted again."""
        items, body, messages, own_warnings, marked = self._written(self.mend(run), head=False)
        warnings = (*(warning for one in run for warning in one.warnings), *own_warnings)
        return Rendered(hold_items(items, body), sum(one.tokens for one in run), messages, warnings, marked)

    def attachments(self, messages: Sequence[Message]) -> tuple[Attachment, ...]:
        """List the images and documents, if the API limits how many a request may hold."""
        return ()

    def within_limits(self, pieces: Sequence[Rendered]) -> dict[int, Rendered]:
        """Return the pieces that must be replaced, by index, for the API to accept a request's attachments."""
        return {}

    def _tokens(self, items: list[JsonObject], body: bytes, known: KnownCounts | None, head: bool) -> int:
        may_be_estimate = len(body) > self.costs.exact_up_to
        key = self.count_keys.key(b"%d%b" % (self.costs.exact_up_to, body) if may_be_estimate else body)
        if known is None or (tokens := known.get(key)) is None:
            is_shared = self._last_head[0] == key
            tokens = self._last_head[1] if is_shared else self.counter.scaled(sum(map(self.count, items)))
            if known is not None:
                known.add(key, tokens)
        if head:
            self._last_head = (key, tokens)
        return tokens

    def _written(
        self, messages: Sequence[Message], head: bool
    ) -> tuple[list[JsonObject], bytes, Sequence[Message], tuple[str, ...], bytes]:
        """Return the API's objects, and the `body`, `messages`, `warnings` and `marked` of their `Rendered`."""
        warnings: tuple[str, ...] = ()
        for message in messages:
            warnings += message.warnings
        if warnings and any(message.is_gone for message in messages):
            messages = tuple(message for message in messages if not message.is_gone)
        items = self.render_head(messages) if head else self.render(messages)
        body, marked = to_body(items), b""
        if self.mark_key and self.mark_key.encode() in body and take_marks(items, self.mark_key):
            body, marked = to_body(items), body
        return items, body, messages, warnings, marked

    def _offers(self, tool: Tool) -> bool:
        return self.model.supports_tools and (tool.kind != "native" or tool.format == self.name)


_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def to_body(items: Sequence[JsonObject]) -> bytes:
    """Write JSON objects, separated by commas."""
    return json_to_keep(items[0]) if len(items) == 1 else dumps(items)[1:-1]


def from_body(body: bytes) -> list[JsonObject]:
    return list(loads(b"[%b]" % body))


def join_request(fields: Mapping[str, Any], middle: bytes, name: bytes, bodies: list[bytes]) -> bytes:
    """Splice bodies into a request as the list `name`. `bodies` is used up, so its bytes are copied only once."""
    opening = b'%b,%b"%b":[' % (dumps(fields)[:-1], middle, name)
    if not bodies:
        return opening + b"]}"
    bodies[0] = opening + bodies[0]
    bodies[-1] += b"]}"
    return b",".join(bodies)


def marked_blocks(items: Any, key: str) -> Iterator[JsonObject]:
    """Yield the objects that have a cache mark, in the order in which a model reads them."""
    for item in items if isinstance(items, list) else ():
        if isinstance(item, dict):
            yield from marked_blocks(item.get("content"), key)
            if isinstance(item.get(key), dict):
                yield item


def take_marks(items: list[JsonObject], key: str) -> bool:
    """Replace the items with copies that have no cache marks. Returns whether there were any."""
    items[:] = from_body(to_body(items))
    return bool([block.pop(key) for block in list(marked_blocks(items, key))])


def schema_of(tool: Tool) -> JsonObject:
    """Return the schema of the tool's arguments, for an API that takes only an object."""
    return _FREE_TEXT if tool.kind == "custom" else {"type": "object", **(tool.parameters or {"properties": {}})}


def described(tool: Tool) -> JsonObject:
    return {"name": tool.name, "description": tool.description} if tool.description else {"name": tool.name}


def deferral(tool: Tool) -> JsonObject:
    """Pass on a neutral definition's `defer_loading`. Another API's tool has lost the search that finds it."""
    return {"defer_loading": True} if not tool.format and tool.definition.get("defer_loading") else {}


def without_deferred(tools: Sequence[JsonObject]) -> list[JsonObject]:
    """Return the definitions that are in the prompt before any search, those within a namespace included."""
    return [
        tool | {"tools": without_deferred(list(objects_in(tool.get("tools"))))}
        if tool.get("type") == "namespace"
        else tool
        for tool in tools
        if not tool.get("defer_loading")
    ]
