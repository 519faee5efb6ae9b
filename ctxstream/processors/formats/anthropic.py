"""Anthropic's Messages API. Neighbours of one role are left apart: the API merges them itself."""

import sys
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

from ctxstream.processors.formats.base import PER_CALL, Layout, Rendered, blocks_of, continues_results
from ctxstream.processors.formats.claude import ClaudeFormat, is_oversized, with_possible_thinking
from ctxstream.processors.formats.convert import COMMON_PARTS, as_turn, is_server_tool, with_only
from ctxstream.processors.formats.reading.fields import lookup, rest
from ctxstream.processors.messages.json_text import JsonObject, dumps
from ctxstream.processors.messages.message import (
    SYSTEM_ROLES,
    Message,
    ToolCall,
    arguments_text,
    is_blank,
    server_tool_ids,
)
from ctxstream.processors.messages.parts import BLOCK, NATIVE, PDF, THINKING_TYPES, TOOL_CHANGES, Media, Part
from ctxstream.processors.settings.models import DEFAULT_OUTPUT_TOKENS, output_cap
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.settings.tools import Tool
from ctxstream.processors.tokens.known import KnownCounts

_LARGEST_IMAGE = 10_000_000
_PART_FIELDS = ("cache_control", "citations", "transformations")
_NOT_FROM_THE_MODEL = ("image", "document", "search_result")
_ONLY_THINKING, _TYPE = set(THINKING_TYPES).issuperset, itemgetter("type")


class Anthropic(ClaudeFormat):
    """This format also serves the servers that imitate the API."""

    name = "anthropic"
    mark_key = "cache_control"
    own_mark = b',"cache_control":{"type":"ephemeral"}'
    most_documents, most_base64 = sys.maxsize, 26_000_000  # A whole request may have 32 MB.

    def __init__(self, settings: SessionConfig) -> None:
        super().__init__(settings)
        self._deferred = {str(one.get("name")): one for one in self.tools if one.get("defer_loading")}
        self.most_images = 600 if (self.model.context_window or 0) > 200_000 else 100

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
        is_image = media.is_web_image and len(media.data) <= _LARGEST_IMAGE and not is_oversized(media)
        return role != "assistant" and (is_image or media.media_type == PDF)

    def takes_field(self, name: str, message: Message) -> bool:
        return name in _PART_FIELDS or (self.name in message.native and name != "prompt_cache_breakpoint")

    def takes_mark(self, block: JsonObject) -> bool:
        return block["type"] not in THINKING_TYPES

    def define(self, tool: Tool) -> JsonObject:
        return tool.heading | tool.flags("strict") | {"input_schema": tool.schema} | tool.flags("defer_loading")

    def render_head(self, messages: Sequence[Message]) -> list[JsonObject]:
        return [block for message in messages for block in blocks_of(message, _part, _call)]

    def render(self, messages: Sequence[Message]) -> list[JsonObject]:
        items: list[JsonObject] = []
        follows_result = False
        for message in messages:
            role = message.role
            if role == "tool":
                blocks = [_result(message)]
            elif role in SYSTEM_ROLES and message.is_directive:
                content = _content(message) if message.content not in ("", None) else None
                items.append(rest({"role": "system", "content": content, **message.native.get(self.name, {})}))
                continue
            elif role in SYSTEM_ROLES and is_blank(message.text):
                blocks = []
            else:
                blocks = blocks_of(message := as_turn(message), _part, _call)
            if follows_result and role != "assistant":
                items[-1]["content"] += blocks
            elif not _ONLY_THINKING(map(_TYPE, blocks)):
                # Our marks move along the request, and only blocks can hold one.
                is_bare = not self.sets_marks and type(message.content) is str and list(map(_TYPE, blocks)) == ["text"]
                side = "assistant" if role == "assistant" else "user"
                items.append({"role": side, "content": message.content if is_bare else blocks})
            follows_result = role == "tool"
        return items

    def joins(self, run: Sequence[Rendered], later: Rendered) -> bool:
        """Join words to the results that they came with, and a server tool's call to its result in a later message."""
        if super().joins(run, later) or continues_results(run[-1].messages, later.messages[0]):
            return True
        may_have_half = len(run) > 1 or list in (type(run[0].messages[0].content), type(later.messages[0].content))
        return may_have_half and bool(_unpaired([later])[0] or _unpaired(run)[1])

    def mend(self, run: Sequence[Rendered]) -> list[Message]:
        broken, waiting = _unpaired(run)
        if any(piece.messages[0].is_directive for piece in run):
            broken |= waiting  # Directives go last, after a user's turn, which no open call may precede.
        messages = [_without_server_tools(message, broken) for piece in run for message in piece.messages]
        return self.with_directives_placed(messages)

    def in_agreement(self, documents: list[Part]) -> list[Part]:
        """Citations must be on for all documents or for none."""
        cites = [isinstance(one.get("citations"), dict) and one["citations"].get("enabled") for one in documents]
        enabled = {"citations": {"enabled": True}}
        return [one | enabled if any(cites) and not does else one for one, does in zip(documents, cites, strict=True)]

    def tokens(self, items: list[JsonObject], body: bytes, known: KnownCounts | None, head: bool) -> int:
        """Add the deferred definitions that these objects bring into the prompt by naming them."""
        tokens = super().tokens(items, body, known, head)
        if self._deferred and (names := [name for name in _referenced_tools(items) if name in self._deferred]):
            tokens += self.counter.scaled(self.costs.json([self._deferred[name] for name in names]))
        return tokens

    def count_part(self, part: JsonObject) -> int:
        costs = self.costs
        match part.get("type"):
            case "text" if "text" in part:
                return costs.text(part["text"]) + (costs.json(part["citations"]) if "citations" in part else 0)
            case "tool_use":
                names = self.counter.count_cached(part["id"]) + self.counter.count_cached(part["name"])
                return PER_CALL + names + costs.text(dumps(part["input"]).decode())
            case "tool_result":
                return PER_CALL + self.counter.count_cached(part["tool_use_id"]) + self.count_content(part["content"])
            case "thinking" | "redacted_thinking":
                return costs.reasoning(part.get("thinking") or "", str(part.get("signature") or part.get("data")))
            case "image" if isinstance(source := part.get("source"), dict):
                return costs.media("image", str(source.get("data", "")))
            case "document" if lookup(part, "source.type") in ("url", "file"):
                return costs.media("", None)
        return costs.json(part)

    def request(self, layout: Layout, settings: SessionConfig) -> bytes:
        params, cap = settings.request_params, output_cap(settings)
        fields = {"model": settings.model, "max_tokens": None, **params}
        fields["max_tokens"] = DEFAULT_OUTPUT_TOKENS if cap is None else cap
        if params:
            fields = with_possible_thinking(fields, layout)
        tools, head = self.set_marks(layout, at_end if isinstance(at_end := params.get(self.mark_key), dict) else None)
        middle = (tools and b'"tools":[%b],' % tools) + (head and b'"system":[%b],' % head)
        return self.join_request(fields, middle, layout)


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


def _content(message: Message) -> str | list[Part]:
    return message.content if isinstance(message.content, str) else blocks_of(message, _part, _call)


def _call(call: ToolCall) -> Part:
    use = {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments_object}
    return {**use, **call.native.get("anthropic", {})}


def _part(part: Part) -> Part:
    if (kind := part["type"]) == "text" and len(part) == 2:
        return part
    # A summary that failed has null for its content, and must say so.
    block = {name: value for name, value in part.items() if name != NATIVE and (value is not None or name == "content")}
    if kind in COMMON_PARTS and (media := Media.of(part)):
        inline = {"type": "base64", "media_type": media.media_type, "data": media.data}
        block["type"] = "image" if media.kind == "image" else "document"
        block["source"] = {"type": "url", "url": media.link} if media.link else inline
        block |= {"title": media.name} if media.name else {}
        del block[kind]
    elif kind.endswith("_tool_use") and not isinstance(given := block.get("input"), dict):
        block["input"] = ToolCall("", "", arguments_text(given)).arguments_object  # A stream gives it as text.
    return block


def _result(message: Message) -> Part:
    result = {"type": "tool_result", "tool_use_id": message.tool_call_id, "content": _content(message)}
    own = dict(message.native.get("anthropic", {}))
    if message.failed and own.get("status") != "failed":
        own.pop("status", None)
        own["is_error"] = True
    elif "status" in own:
        own.pop("is_error", None)  # The API refuses the two together.
    return result | own


def _unpaired(run: Sequence[Rendered]) -> tuple[set[str], set[str]]:
    """Find the server calls of which only one half is in the run, and those whose result may still come."""
    broken, waiting = set[str](), set[str]()
    for piece in run:
        if piece.messages[0].role != "assistant":
            broken, waiting = broken | waiting, set()
        calls, results = server_tool_ids(piece.messages[0].parts)
        broken |= results - calls - waiting
        waiting = (waiting | calls) - results
    return broken, waiting


def _without_server_tools(message: Message, ids: set[str]) -> Message:
    kept = [part for part in message.parts if ids.isdisjoint(set().union(*server_tool_ids([part])))]
    return with_only(message, kept, "a server tool's call or result that lacks the other")
