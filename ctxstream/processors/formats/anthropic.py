"""Anthropic's Messages API. Neighbours of one role are left apart: the API merges them itself."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ctxstream.processors.formats import claude
from ctxstream.processors.formats.base import (
    PER_CALL,
    PER_MESSAGE,
    Layout,
    Rendered,
    Sections,
    deferral,
    described,
    join_request,
    schema_of,
    to_body,
)
from ctxstream.processors.formats.claude import LONGEST_SIDE, AttachmentLimits, longest_side
from ctxstream.processors.formats.convert import (
    COMMON_PARTS,
    arguments_object,
    as_user_note,
    continues_results,
    is_server_tool,
    left_out,
    side_of,
    with_speaker,
)
from ctxstream.processors.formats.reading.fields import rest
from ctxstream.processors.messages.exchanges import Exchange
from ctxstream.processors.messages.json_text import JsonObject, dumps
from ctxstream.processors.messages.media import PDF, WEB_IMAGE_TYPES, Media
from ctxstream.processors.messages.message import (
    BLOCK,
    NATIVE,
    SYSTEM_ROLES,
    THINKING_TYPES,
    TOOL_CHANGES,
    Message,
    Part,
    ToolCall,
    is_blank,
    server_tool_ids,
    text_part,
)
from ctxstream.processors.settings.models import DEFAULT_OUTPUT_TOKENS, output_cap
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.settings.tools import Tool

_LARGEST_IMAGE = 10_000_000
_LARGEST_ATTACHMENTS = 26_000_000  # Of the 32 MB that a request may have.
_PART_FIELDS = ("cache_control", "citations", "transformations")
_NOT_FROM_THE_MODEL = ("image", "document", "search_result")


class Anthropic(claude.ClaudeFormat):
    """This format also serves the servers that imitate the API."""

    name = "anthropic"
    mark_key = "cache_control"

    def __init__(self, settings: SessionConfig) -> None:
        super().__init__(settings)
        self.overhead += claude.added_tool_tokens(self.model, self.tools)
        self.binds_reasoning = claude.binds_thinking(self.model)
        self._deferred = {str(one.get("name")): one for one in self.tools if one.get("defer_loading")}
        images = 600 if (self.model.context_window or 0) > 200_000 else 100
        self.limits = AttachmentLimits(images, sys.maxsize, _LARGEST_ATTACHMENTS)

    @classmethod
    def sections(cls, request: Mapping[str, Any]) -> Sections:
        system = request.get("system") or []
        head = [text_part(system)] if isinstance(system, str) else system
        return Sections(request.get("tools") or [], head, request["messages"])

    def takes(self, part: Part, message: Message) -> bool:
        kind, from_model = part["type"], message.role == "assistant"
        if kind in (*COMMON_PARTS, BLOCK):
            return super().takes(part, message)
        if kind in THINKING_TYPES:
            return from_model and bool(part.get("signature") or part.get("data"))
        if kind in TOOL_CHANGES:
            return message.is_directive
        if kind in _NOT_FROM_THE_MODEL or is_server_tool(part):
            return message.role not in SYSTEM_ROLES and from_model == is_server_tool(part)
        return message.role not in SYSTEM_ROLES and kind != "tool_result" and "openai" not in message.native

    def takes_media(self, media: Media, role: str) -> bool:
        if media.kind != "image":
            return role != "assistant" and media.media_type == PDF
        is_small = len(media.data) <= _LARGEST_IMAGE and longest_side(media) <= LONGEST_SIDE
        return role != "assistant" and is_small and (bool(media.link) or media.media_type in WEB_IMAGE_TYPES)

    def takes_field(self, name: str, message: Message) -> bool:
        return name in _PART_FIELDS or (self.name in message.native and name != "prompt_cache_breakpoint")

    def refuses_stale_reasoning(self, settings: SessionConfig) -> bool:
        return self.binds_reasoning and not claude.drops_stale_blocks(claude.thinking_in(settings.request_params))

    def asks_for_compaction(self, settings: SessionConfig, last: Exchange) -> bool:
        return bool(settings.request_params.get("compaction"))

    def count_loaded_tools(self, items: list[JsonObject]) -> int:
        names = _referenced_tools(items) if self._deferred else ()
        loaded = [self._deferred[name] for name in names if name in self._deferred]
        return self.counter.scaled(self.costs.json(loaded)) if loaded else 0

    def render_tools(self, tools: Sequence[Tool]) -> list[JsonObject]:
        return [tool.definition if tool.format == self.name else _definition(tool) for tool in tools]

    def render_head(self, messages: Sequence[Message]) -> list[JsonObject]:
        return [block for message in messages for block in _blocks(message)]

    def render(self, messages: Sequence[Message]) -> list[JsonObject]:
        items: list[JsonObject] = []
        follows_result = False
        for message in messages:
            if message.is_directive:
                items.append(_directive(message))
                continue
            is_blank_note = message.role in SYSTEM_ROLES and is_blank(message.text)
            message = as_user_note(message) if message.role in SYSTEM_ROLES else with_speaker(message)
            blocks = [_result(message)] if message.role == "tool" else [] if is_blank_note else _blocks(message)
            if follows_result and side_of(message) == "user":
                items[-1]["content"] += blocks
            elif any(block["type"] not in THINKING_TYPES for block in blocks):
                # Our marks move along the request, and only blocks can hold one.
                is_bare = type(message.content) is str and len(blocks) == 1 and blocks[0]["type"] == "text"
                content = message.content if is_bare and not self.settings.cache_breakpoints else blocks
                items.append({"role": side_of(message), "content": content})
            follows_result = message.role == "tool"
        return items

    def joins(self, run: Sequence[Rendered], later: Rendered) -> bool:
        """Join words to the results that they came with, and a server tool's call to its result in a later message."""
        calls, results = _server_tools(later)
        if results - calls or continues_results(run[-1].messages, later.messages[0]):
            return True
        return claude.joins_directive(run[-1].messages[-1], later.messages[0]) or bool(_unpaired(run)[1])

    def mend(self, run: Sequence[Rendered]) -> list[Message]:
        broken = _unpaired(run)[0]
        messages = [_without_server_tools(message, broken) for message in super().mend(run)]
        return claude.with_directives_placed(messages, self.settings.texts.closing)

    def in_agreement(self, documents: list[Part]) -> list[Part]:
        """Citations must be on for all documents or for none."""
        cites = [isinstance(one.get("citations"), dict) and one["citations"].get("enabled") for one in documents]
        enabled = {"citations": {"enabled": True}}
        return [one | enabled if any(cites) and not does else one for one, does in zip(documents, cites, strict=True)]

    def count(self, item: JsonObject) -> int:
        tokens = PER_MESSAGE + 1 + self._count_content(item.get("content", []) if "role" in item else [item])
        may_need_turn = item.get("role") == "system"
        return tokens + (self.count({"role": "user", "content": self.settings.texts.closing}) if may_need_turn else 0)

    def request(self, layout: Layout, settings: SessionConfig) -> bytes:
        params, bodies = settings.request_params, layout.bodies
        fields = {"model": settings.model, "max_tokens": None, **params}
        fields["max_tokens"] = DEFAULT_OUTPUT_TOKENS if (cap := output_cap(settings)) is None else cap
        if claude.must_stop_thinking(claude.thinking_in(params), layout):
            fields = claude.without_thinking(fields)
        tools, at_end = self.tools_body, params.get(self.mark_key)
        mark_end = _mark_end if settings.cache_breakpoints else None
        marked = claude.with_marks(layout, self.mark_key, tools, mark_end, at_end if isinstance(at_end, dict) else None)
        tools = to_body(marked.pop(claude.TOOLS)) if claude.TOOLS in marked else tools
        head = to_body(marked.pop(claude.HEAD)) if claude.HEAD in marked else layout.head.body
        for index, items in marked.items():
            bodies[index] = to_body(items)
        middle = (tools and b'"tools":[%b],' % tools) + (head and b'"system":[%b],' % head)
        return join_request(fields, middle, b"messages", bodies)

    def _count_content(self, content: str | list[Part]) -> int:
        return self.costs.text(content) if isinstance(content, str) else sum(map(self._count_block, content))

    def _count_block(self, block: Part) -> int:
        count, count_cached = self.costs.text, self.counter.count_cached
        match block:
            case {"type": "text", "text": text}:
                return count(text) + (self.costs.json(block["citations"]) if "citations" in block else 0)
            case {"type": "thinking" | "redacted_thinking"}:
                opaque = block.get("signature") or block.get("data")
                return self.costs.reasoning(block.get("thinking") or "", str(opaque))
            case {"type": "tool_use", "id": call_id, "name": name, "input": arguments}:
                return PER_CALL + count_cached(call_id) + count_cached(name) + count(dumps(arguments).decode())
            case {"type": "tool_result", "tool_use_id": call_id, "content": content}:
                return PER_CALL + count_cached(call_id) + self._count_content(content)
            case {"type": "image", "source": dict(source)}:
                return self.costs.media("image", str(source.get("data", "")))
            case {"type": "document", "source": {"type": "url" | "file"}}:
                return self.costs.media("", None)
        return self.costs.json(block)


def _definition(tool: Tool) -> JsonObject:
    strict = {"strict": True} if tool.strict else {}
    return described(tool) | strict | {"input_schema": schema_of(tool)} | deferral(tool)


def _referenced_tools(value: Any) -> Iterator[str]:
    """Yield the name of each tool that a search result or a `tool_addition` loads."""
    match value:
        case {"type": "tool_reference"}:
            yield str(value.get("tool_name") or value.get("name"))
        case dict() if value.get("type") not in ("tool_removal", "tool_use"):
            yield from _referenced_tools(list(value.values()))
        case list():
            for item in value:
                yield from _referenced_tools(item)


def _directive(message: Message) -> JsonObject:
    content = _blocks(message) if isinstance(message.content, list) else message.content or None
    return rest({"role": "system", "content": content, **message.native.get("anthropic", {})})


def _blocks(message: Message) -> list[Part]:
    return [block for piece in message.in_order() if (block := _block(piece))]


def _block(piece: Part | ToolCall) -> Part | None:
    if isinstance(piece, ToolCall):
        use = {"type": "tool_use", "id": piece.id, "name": piece.name, "input": arguments_object(piece)}
        return use | dict(piece.native.get("anthropic", {}))
    kind = piece["type"]
    if kind == "text" and is_blank(piece["text"]):
        return None
    # A summary that failed has null for its content, and must say so.
    block = {name: value for name, value in piece.items() if value is not None or name == "content"}
    block.pop(NATIVE, None)
    if kind in COMMON_PARTS and (media := Media.of(piece)):
        inline = {"type": "base64", "media_type": media.media_type, "data": media.data}
        block |= {"type": "image"} if media.kind == "image" else {"type": "document"}
        block |= {"source": {"type": "url", "url": media.link} if media.link else inline}
        block |= {"title": media.name} if media.name else {}
        del block[kind]
    return block


def _result(message: Message) -> Part:
    content = message.content if isinstance(message.content, str) else _blocks(message)
    result = {"type": "tool_result", "tool_use_id": message.tool_call_id, "content": content}
    own = dict(message.native.get("anthropic", {}))
    if message.failed and own.get("status") != "failed":
        own.pop("status", None)
        own["is_error"] = True
    elif "status" in own:
        own.pop("is_error", None)  # The API refuses the two together.
    return result | own


def _mark_end(items: list[JsonObject]) -> bool:
    last = next(
        (block for block in reversed(claude.markable_blocks(items)) if block["type"] not in THINKING_TYPES), None
    )
    if last is None:
        return False
    is_free = "cache_control" not in last
    last.setdefault("cache_control", {"type": "ephemeral"})
    return is_free


def _server_tools(piece: Rendered) -> tuple[set[str], set[str]]:
    content = piece.messages[0].content
    return server_tool_ids(content if isinstance(content, list) else ())


def _unpaired(run: Sequence[Rendered]) -> tuple[set[str], set[str]]:
    """Find the server calls of which only one half is in the run, and those whose result may still come."""
    broken, waiting = set[str](), set[str]()
    for piece in run:
        if piece.messages[0].role != "assistant":
            broken, waiting = broken | waiting, set()
        calls, results = _server_tools(piece)
        broken |= results - calls - waiting
        waiting = (waiting | calls) - results
    return broken, waiting


def _without_server_tools(message: Message, ids: set[str]) -> Message:
    parts = [part for part in message.parts if ids.isdisjoint(set().union(*server_tool_ids([part])))]
    if len(parts) == len(message.parts):
        return message
    return message.replace(content=parts or None).warn(left_out("a server tool's call or result that lacks the other"))
