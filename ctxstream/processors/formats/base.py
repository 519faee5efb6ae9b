"""What every target provides. It renders each exchange once, and joins the rendered bytes into a request."""

import re
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from msgspec import Struct

from ctxstream.processors.formats.convert import Converter, left_out, with_prefix
from ctxstream.processors.formats.reading.fields import lookup, objects_in
from ctxstream.processors.messages.exchanges import HISTORY_TOOL_NAME, Exchange, is_first_use
from ctxstream.processors.messages.json_text import HeldJson, JsonObject, dumps, hold_items, loads
from ctxstream.processors.messages.message import Message, ToolCall, Value, is_blank
from ctxstream.processors.messages.parts import Part, text_part
from ctxstream.processors.pausing import may_pause
from ctxstream.processors.settings.models import model_facts
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.settings.tools import HISTORY_TOOL, Tool, read_tools
from ctxstream.processors.tokens.costs import Costs
from ctxstream.processors.tokens.known import CountKeys, KnownCounts

PER_MESSAGE = PER_CALL = REPLY_PRIMER = 3


class Attachment(NamedTuple):
    """An image or a document, with the index of its message and its index among that message's parts."""

    place: tuple[int, int]
    part: Part
    is_image: bool
    size: int
    is_large: bool


class Rendered(Value, frozen=True):
    """Some messages as they are sent: JSON objects separated by commas. It may be empty."""

    json: HeldJson = b""
    """If long, it shares its text with the history, and is written out for each request."""
    tokens: int = 0
    messages: Sequence[Message] = ()
    warnings: tuple[str, ...] = ()
    marked: bytes = b""
    marks: int = 0
    """The body with the caller's cache marks, if it has any, and their number. Only a few can be sent."""
    mark_at: int = 0
    """Where our own cache mark goes, as a negative index into the body, or 0 if it has no place for one."""
    attachments: tuple[Attachment, ...] = ()
    """Attachments are listed only for a target that limits them."""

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


class Format(Converter):
    """A model API's format for requests. An instance serves one set of settings."""

    tools_at: ClassVar[str] = "tools"
    head_at: ClassVar[str] = ""
    messages_at: ClassVar[str] = "messages"
    """These are the dotted paths to a request's tools, system prompt and messages."""
    content_key: ClassVar[str] = "content"
    head_is_message: ClassVar[bool] = False
    """Whether the system prompt stands among the messages."""
    reads_params: ClassVar[tuple[str, ...]] = ()
    """The `request_params` that bear on how messages are rendered. An instance sees no others."""
    own_call_ids: ClassVar[re.Pattern[str] | None] = None
    """The ids that it takes back on its own calls, beyond the portable ones."""

    binds_reasoning = False
    """Whether a thinking block must go once anything before it has changed."""
    reserve = 0
    """Tokens to keep free where `overhead` rests on a formula that the provider does not promise."""

    def __init__(self, settings: SessionConfig) -> None:
        self.settings = settings
        self.model = model_facts(settings)
        self.costs = Costs(settings)
        self.counter = self.costs.counter
        self.offers_history = settings.history_tool and self.model.supports_tools
        self.history_tool_name = HISTORY_TOOL_NAME if self.offers_history else settings.history_tool_name
        """Marks name this tool, if there is one."""
        self.count_keys = CountKeys(self.model.tokenizer, (self.name, self.model, settings.texts))
        self._head_tokens: dict[bytes, int] = {}
        """The last head's count, by its hash. Sessions share the format and often the prompt, but not its text."""
        given = read_tools([*(settings.tools or ()), *[HISTORY_TOOL] * self.offers_history], self.name)
        self.warnings = [left_out(f"the tool {one.name}") for one in given if not self._offers(one)]
        """These warnings apply to every request."""
        self.tools = self.render_tools(list(filter(self._offers, given)))
        self.tools_body = to_body(self.tools)
        self.tools_json = self.tools_body and b'"tools":[%b],' % self.tools_body
        self.overhead = self.counter.scaled(REPLY_PRIMER + self.count_tools(self.tools))
        """Tokens of the tool definitions that are not deferred, and the request's framing."""

    @abstractmethod
    def define(self, tool: Tool) -> JsonObject:
        """Write the definition of a tool that came in another format."""

    @abstractmethod
    def render(self, messages: Sequence[Message]) -> list[JsonObject]:
        """Write adapted messages as the API's objects. They are one exchange, or several that `joins` put together."""

    @abstractmethod
    def count_part(self, part: JsonObject) -> int:
        """Count the tokens of one of the parts or blocks in a rendered object."""

    @abstractmethod
    def request(self, layout: Layout, settings: SessionConfig) -> bytes:
        """Write the finished request as JSON. This may use up `layout.bodies`."""

    @classmethod
    def sections(cls, request: Mapping[str, Any]) -> tuple[list[JsonObject], list[JsonObject], list[JsonObject]]:
        """Return a finished request's tools, its system prompt's blocks unless that is a message, and its messages."""
        tools, head = lookup(request, cls.tools_at) or [], lookup(request, cls.head_at) or []
        return tools, [text_part(head)] if isinstance(head, str) else head, request[cls.messages_at]

    def call_ids(self, exchange: Exchange) -> tuple[str, ...]:
        if (rule := self.own_call_ids) is None:
            return exchange.portable_ids
        return tuple(
            call.id if self.name in call.native and is_first_use(call.id, other) and rule.fullmatch(call.id) else other
            for call, other in zip(exchange.messages[0].tool_calls, exchange.portable_ids, strict=True)
        )

    def render_tools(self, tools: Sequence[Tool]) -> list[JsonObject]:
        return [tool.definition if tool.format == self.name else self.define(tool) for tool in tools]

    def render_head(self, messages: Sequence[Message]) -> list[JsonObject]:
        """Write the system messages that open the request as the API's objects."""
        return self.render(messages)

    def count(self, item: JsonObject) -> int:
        """Count the tokens of a rendered turn, or of a block of the system prompt, before the safety factor."""
        return PER_MESSAGE + 1 + self.count_content(item.get(self.content_key) if "role" in item else [item])

    def count_content(self, content: str | list[JsonObject] | None) -> int:
        return self.costs.text(content) if isinstance(content, str) else sum(map(self.count_part, content or ()))

    def count_tools(self, tools: list[JsonObject]) -> int:
        """Count the tokens of rendered definitions that are not deferred, before the safety factor."""
        return self.counter.count(dumps(_without_deferred(tools)).decode()) if tools else 0

    def asks_for_compaction(self, settings: SessionConfig, last: Exchange) -> bool:
        """Say whether a request that ends with this exchange has the provider summarize the history."""
        return False

    def refuses_stale_reasoning(self, settings: SessionConfig) -> bool:
        """Return `binds_reasoning`, unless the request's parameters have the API drop stale blocks itself."""
        return False

    def joins(self, run: Sequence[Rendered], later: Rendered) -> bool:
        """Say whether a piece must be rendered together with the run before it. Doing so must add no tokens."""
        return False

    def mend(self, run: Sequence[Rendered]) -> list[Message]:
        """Return the messages of pieces that are rendered together."""
        return [message for piece in run for message in piece.messages]

    def within_limits(self, pieces: Sequence[Rendered]) -> dict[int, Rendered]:
        """Return the pieces that must be replaced, by index, for the API to accept a request's attachments."""
        return {}

    def rendered(self, messages: Sequence[Message], known: KnownCounts | None = None, head: bool = False) -> Rendered:
        """Render and count. `known` holds the tokens of bodies that were counted before."""
        may_pause()
        items, body, piece = self.write(self.ready(messages), head)
        tokens = self.tokens(items, body, known, head) if items else 0
        return piece.replace(json=body if head else hold_items(items, body), tokens=tokens)

    def joined(self, run: Sequence[Rendered]) -> Rendered:
        """Render a run that `joins` put together as one piece. It is not counted again."""
        items, body, piece = self.write(self.mend(run), head=False)
        warnings = tuple([warning for one in (*run, piece) for warning in one.warnings])
        return piece.replace(json=hold_items(items, body), tokens=sum(one.tokens for one in run), warnings=warnings)

    def write(self, messages: Sequence[Message], head: bool) -> tuple[list[JsonObject], bytes, Rendered]:
        """Return the API's objects and their JSON, both without cache marks, and the rest of what a piece holds."""
        warnings: tuple[str, ...] = ()
        for message in messages:
            warnings += message.warnings
        if warnings:
            messages = tuple([message for message in messages if not message.is_gone])
        items = self.render_head(messages) if head else self.render(messages)
        return items, to_body(items), Rendered(b"", 0, messages, warnings)

    def tokens(self, items: list[JsonObject], body: bytes, known: KnownCounts | None, head: bool) -> int:
        """Count the objects of a piece, unless the same body has been counted before."""
        exact_up_to = self.costs.exact_up_to
        key = self.count_keys.key(body if len(body) <= exact_up_to else b"%d%b" % (exact_up_to, body))
        if known is None or (tokens := known.get(key)) is None:
            tokens = self._head_tokens.get(key) or self.counter.scaled(sum(map(self.count, items)))
            if known is not None:
                known.add(key, tokens)
        if head:
            self._head_tokens = {key: tokens}
        return tokens

    def with_failure_as_text(self, result: Message) -> Message:
        """Say in a result's text that its call failed, for a model that takes no flag for that."""
        return with_prefix(result, self.settings.texts.failed_result + "\n").replace(extra={})

    def join_request(self, fields: JsonObject, middle: bytes, layout: Layout) -> bytes:
        """Write the fields, then `middle`, and then the messages, whose bytes are copied only once."""
        bodies = layout.bodies
        if self.head_is_message and layout.head.json:
            bodies.insert(0, bytes(layout.head.json))
        opening = b'%b,%b"%b":[' % (dumps(fields)[:-1], middle, self.messages_at.encode())
        if not bodies:
            return opening + b"]}"
        bodies[0] = opening + bodies[0]
        bodies[-1] += b"]}"
        return b",".join(bodies)

    def _offers(self, tool: Tool) -> bool:
        return self.model.supports_tools and (tool.kind != "native" or tool.format == self.name)


def to_body(items: Sequence[JsonObject]) -> bytes:
    """Write JSON objects, separated by commas."""
    return dumps(items)[1:-1]


def from_body(body: bytes) -> list[JsonObject]:
    return list(loads(b"[%b]" % body))


def blocks_of(
    message: Message, write_part: Callable[[Part], JsonObject], write_call: Callable[[ToolCall], JsonObject]
) -> list[JsonObject]:
    """Write a message's parts and calls in the order in which the model gave them. APIs refuse blank text."""
    if not isinstance(content := message.content, list):
        said = [write_part({"type": "text", "text": content})] if content and not content.isspace() else []
        return [*said, *map(write_call, message.tool_calls)] if message.tool_calls else said
    return [
        write_call(piece) if isinstance(piece, ToolCall) else write_part(piece)
        for piece in message.in_order()
        if isinstance(piece, ToolCall) or piece["type"] != "text" or not is_blank(piece["text"])
    ]


def merged(block: JsonObject, native: Mapping[str, Any] | None) -> JsonObject:
    """Put a block's native fields back, two levels deep. Our own, which start with `$`, are left out."""
    if not native:
        return block
    return block | {
        name: {**block[name], **value} if isinstance(block.get(name), dict) and isinstance(value, dict) else value
        for name, value in native.items()
        if not name.startswith("$")
    }


def continues_results(earlier: Sequence[Message], later: Message) -> bool:
    """Say whether these words, or this late result, came in one message with a result that precedes them."""
    positions = (message.origin.position for message in earlier if message.role == "tool")
    return later.role in ("user", "tool") and later.origin.position in positions


def _without_deferred(tools: Sequence[JsonObject]) -> list[JsonObject]:
    """Return the definitions that are in the prompt before any search, those within a namespace included."""
    shown = [dict(tool) for tool in tools if not tool.get("defer_loading")]
    for namespace in (tool for tool in shown if tool.get("type") == "namespace"):
        namespace["tools"] = _without_deferred(list(objects_in(namespace.get("tools"))))
    return shown
