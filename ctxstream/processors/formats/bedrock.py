"""Bedrock's Converse API. Bytes are written as base64; `for_sdk` makes them real for boto3."""

import re
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

from msgspec import Raw

from ctxstream.processors.formats import claude
from ctxstream.processors.formats.base import (
    PER_CALL,
    PER_MESSAGE,
    Layout,
    Rendered,
    Sections,
    described,
    join_request,
    schema_of,
    to_body,
)
from ctxstream.processors.formats.claude import LONGEST_SIDE, AttachmentLimits, longest_side
from ctxstream.processors.formats.convert import (
    arguments_object,
    as_user_note,
    merged,
    native_of,
    side_of,
    with_prefix,
    with_speaker,
)
from ctxstream.processors.formats.reading.bedrock import DOCUMENT_TYPES, JSON, NAME, VIDEO_TYPES
from ctxstream.processors.formats.reading.fields import lookup
from ctxstream.processors.messages.exchanges import Exchange
from ctxstream.processors.messages.json_text import JsonError, JsonObject, dumps, loads
from ctxstream.processors.messages.media import WEB_IMAGE_TYPES, Media
from ctxstream.processors.messages.message import (
    BLOCK,
    NATIVE,
    SYSTEM_ROLES,
    THINKING_TYPES,
    Message,
    Part,
    ToolCall,
    is_blank,
    kind_of,
)
from ctxstream.processors.settings.models import output_cap
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.settings.tools import Tool

_AUDIO = (
    "mp3",
    "opus",
    "wav",
    "aac",
    "flac",
    "mp4",
    "ogg",
    "mkv",
    "mka",
    "x-aac",
    "m4a",
    "mpeg",
    "mpga",
    "pcm",
    "webm",
)
_ENCODINGS = {media_type: name for name, media_type in (DOCUMENT_TYPES | VIDEO_TYPES).items()}
_ENCODINGS |= {name: name.partition("/")[2] for name in (*WEB_IMAGE_TYPES, *(f"audio/{one}" for one in _AUDIO))}
_NOT_IN_NAMES = re.compile(r"[^A-Za-z0-9()\[\]-]+")
_LONGEST_NAME = 200
_LARGEST = {"image": 5_000_000, "file": 6_000_000, "audio": 25_000_000, "video": 25_000_000}  # In base64.
_CACHES = re.compile(r"claude-(?!v|instant|3-(haiku|sonnet|opus|5-sonnet))|nova")
_EXTRA_FIELDS = "additionalModelRequestFields"
_PER_DOCUMENT = 16  # Allows for a number after its name.


class Bedrock(claude.ClaudeFormat):
    """Roles always alternate here, since several of its models demand that."""

    name = NAME
    mark_key = "cachePoint"
    own_call_ids = re.compile(r"[\w.:-]{1,64}", re.ASCII)
    limits = AttachmentLimits(images=20, documents=5, size=25_000_000)

    def __init__(self, settings: SessionConfig) -> None:
        super().__init__(settings)
        self.overhead += claude.added_tool_tokens(self.model, self.tools)
        name, texts = self.model.name, settings.texts
        self._is_claude = "claude" in name
        self._may_be_claude = self._is_claude or name.startswith("arn") or "profile/" in settings.model
        """An inference profile's name does not say which model is behind it."""
        self.binds_reasoning = self._may_be_claude and claude.binds_thinking(self.model)
        self._takes_status = self._is_claude or "nova" in name
        parts_results = self.model.assistant_after_results
        self._parts_results = not self._takes_status if parts_results is None else parts_results
        self._results_seen = {"role": "assistant", "content": [{"text": texts.results_seen}]}
        stand_in = Tool("function", "", {}, "no_tools", texts.no_tools)
        self._stand_in = self.render_tools([stand_in])
        self.reserve = 0 if self.tools else self.counter.scaled(self.count_tools(self._stand_in))

    @classmethod
    def sections(cls, request: Mapping[str, Any]) -> Sections:
        return Sections(lookup(request, "toolConfig.tools") or [], request.get("system") or [], request["messages"])

    def takes(self, part: Part, message: Message) -> bool:
        if part["type"] in THINKING_TYPES:
            is_own = NAME in part.get(NATIVE, ()) and self.model.context_window is None
            is_signed = message.role == "assistant" and bool(part.get("signature") or part.get("data"))
            return is_signed and (self._may_be_claude or is_own)
        is_unsigned = part["type"] == BLOCK and kind_of(part) == "reasoning"
        return super().takes(part, message) and not (is_unsigned and self._is_claude)

    def takes_media(self, media: Media, role: str) -> bool:
        if (
            role == "assistant"
            or not _ENCODINGS.get(media.media_type)
            or not 0 < len(media.data) <= _LARGEST[media.kind]
        ):
            return False
        if media.kind in ("audio", "video"):
            return not self._is_claude and (role, media.kind) != ("tool", "audio")
        return media.kind != "image" or longest_side(media) <= LONGEST_SIDE

    def refuses_stale_reasoning(self, settings: SessionConfig) -> bool:
        thinking = claude.thinking_in(settings.request_params.get(_EXTRA_FIELDS))
        return self.binds_reasoning and not claude.drops_stale_blocks(thinking)

    def render_tools(self, tools: Sequence[Tool]) -> list[JsonObject]:
        def spec(tool: Tool) -> JsonObject:
            strict = {"strict": True} if tool.strict else {}
            return {"toolSpec": described(tool) | {"inputSchema": {"json": schema_of(tool)}} | strict}

        return [tool.definition if tool.format == NAME else spec(tool) for tool in tools]

    def render_head(self, messages: Sequence[Message]) -> list[JsonObject]:
        return [block for message in messages for block in _message_blocks(message)]

    def render(self, messages: Sequence[Message]) -> list[JsonObject]:
        items: list[JsonObject] = []
        for message in messages:
            blocks, role = self._blocks(message), "system" if message.is_directive else side_of(message)
            if not items or items[-1]["role"] != role:
                items += [{"role": role, "content": blocks}] if blocks else []
            elif message.role != "tool" and self._must_part(items[-1]["content"], blocks):
                items += [self._results_seen, {"role": role, "content": blocks}]
            else:
                items[-1]["content"] += blocks
        return items

    def joins(self, run: Sequence[Rendered], later: Rendered) -> bool:
        last, first = run[-1].messages[-1], later.messages[0]
        return side_of(last) == side_of(first) or claude.joins_directive(last, first)

    def mend(self, run: Sequence[Rendered]) -> list[Message]:
        return claude.with_directives_placed(super().mend(run), self.settings.texts.closing)

    def asks_for_compaction(self, settings: SessionConfig, last: Exchange) -> bool:
        return bool(lookup(settings.request_params.get(_EXTRA_FIELDS), "compaction"))

    def in_agreement(self, documents: list[Part]) -> list[Part]:
        """No two documents may have one name, so the later ones get a number."""
        taken, renamed = set[str](), []
        for part in documents:
            name = _valid_name(lookup(part, "file.filename") or lookup(part, "block.document.name"))
            if name in taken:
                name = next(new for number in count(2) if (new := f"{name[:190].strip()} ({number})") not in taken)
                if part["type"] == BLOCK:
                    part = part | {"block": merged(part["block"], {"document": {"name": name}})}
                else:
                    part = part | {"file": part["file"] | {"filename": name}}
            taken.add(name)
            renamed.append(part)
        return renamed

    def count(self, item: JsonObject) -> int:
        blocks = item["content"] if "role" in item else [item]
        tokens = PER_MESSAGE + 1 + sum(map(self._count_block, blocks))
        if item.get("role") == "system":  # It may need a user's turn before it.
            tokens += self.count({"role": "user", "content": [{"text": self.settings.texts.closing}]})
        may_need_parting = _has_document(blocks) or (self._parts_results and "toolResult" in blocks[0])
        return tokens + (self.count(self._results_seen) if may_need_parting else 0)

    def request(self, layout: Layout, settings: SessionConfig) -> bytes:
        fields: JsonObject = {"modelId": settings.model, **settings.request_params}
        if cap := output_cap(settings):
            fields["inferenceConfig"] = _with_fields(fields.get("inferenceConfig"), maxTokens=cap)
        if claude.must_stop_thinking(claude.thinking_in(fields.get(_EXTRA_FIELDS)), layout):
            fields[_EXTRA_FIELDS] = claude.without_thinking(fields[_EXTRA_FIELDS])
        tools, bodies = self.tools_body, layout.bodies
        mark_end = _mark_end if settings.cache_breakpoints and _CACHES.search(self.model.name) else None
        marked = claude.with_marks(layout, self.mark_key, tools, mark_end)
        written = {index: to_body(_with_cache_points(items)) for index, items in marked.items()}
        tools, head = written.pop(claude.TOOLS, tools), written.pop(claude.HEAD, layout.head.body)
        for index, body in written.items():
            bodies[index] = body
        if not tools and layout.has_calls:
            tools = to_body(self._stand_in)  # The API refuses calls in a request that offers no tool.
        config = fields.pop("toolConfig", None)
        if tools:
            fields["toolConfig"] = _with_fields(config, tools=Raw(b"[%b]" % tools))
        return join_request(fields, head and b'"system":[%b],' % head, b"messages", bodies)

    def _blocks(self, message: Message) -> list[JsonObject]:
        if message.is_directive:
            return _blocks(message)
        if message.role != "tool":
            return _message_blocks(as_user_note(message) if message.role in SYSTEM_ROLES else with_speaker(message))
        if message.failed and not self._takes_status and NAME not in message.native:
            message = with_prefix(message, self.settings.texts.failed_result + "\n")._replace(extra={})
        status = {"status": "error"} if message.failed else {}
        result = {"toolUseId": message.tool_call_id, "content": _blocks(message), **status}
        return [merged({"toolResult": result}, message.native.get(NAME, {}))]

    def _must_part(self, earlier: list[JsonObject], later: list[JsonObject]) -> bool:
        """Some models take nothing in the same turn as results, and Claude takes no document there."""
        return "toolResult" in earlier[0] and bool(later) and (self._parts_results or _has_document(later))

    def _count_block(self, block: JsonObject) -> int:
        count = self.costs.text
        match block:
            case {"text": str(text)}:
                return count(text)
            case {"toolUse": use}:
                return PER_CALL + count(dumps(use).decode())
            case {"toolResult": {"toolUseId": str(call_id), "content": list(content)}}:
                inner = sum(self._count_block(one) for one in content if isinstance(one, dict))
                return PER_CALL + self.counter.count_cached(call_id) + inner
            case {"json": value}:
                return count(dumps(value).decode())
            case {"reasoningContent": {"reasoningText": {"text": str(text)} as signed}}:
                return self.costs.reasoning(text, str(signed.get("signature", "")))
            case {"reasoningContent": {"redactedContent": str(data)}}:
                return self.costs.reasoning("", data)
            case {"document": {"source": {"bytes": _} | {"s3Location": _} as source, **others}}:
                return _PER_DOCUMENT + self.costs.json(others) + self.costs.media("application", source.get("bytes"))
            case {"image": dict(media)} | {"video": dict(media)} | {"audio": dict(media)}:
                return self.costs.media(next(iter(block)), lookup(media, "source.bytes"))
        return self.costs.json(block)


def _has_document(blocks: list[JsonObject]) -> bool:
    return any("document" in block for block in blocks)


def _message_blocks(message: Message) -> list[JsonObject]:
    """Write the blocks of a message that is no result. A document needs some text beside it."""
    blocks = _blocks(message)
    if _has_document(blocks) and not any("text" in block for block in blocks):
        blocks.append({"text": ", ".join(str(lookup(one, "document.name")) for one in blocks if "document" in one)})
    return blocks


def _blocks(message: Message) -> list[JsonObject]:
    return [block for piece in message.in_order() if (block := _block(piece))]


def _block(piece: Part | ToolCall) -> JsonObject | None:
    if isinstance(piece, ToolCall):
        use = {"toolUseId": piece.id, "name": piece.name, "input": arguments_object(piece)}
        return merged({"toolUse": use}, piece.native.get(NAME, {}))
    own = native_of(piece, NAME)
    match piece, Media.of(piece):
        case {"type": "text", "text": text}, _:
            return None if is_blank(text) else merged(_json_or_text(text) if JSON in own else {"text": text}, own)
        case {"type": "thinking", "thinking": text, "signature": signature}, _:
            return {"reasoningContent": {"reasoningText": {"text": text, "signature": signature}}}
        case {"type": "redacted_thinking", "data": data}, _:
            return {"reasoningContent": {"redactedContent": data}}
        case _, Media() as media:
            fields = {"format": _ENCODINGS.get(media.media_type), "source": {"bytes": media.data}}
            if media.kind != "file":
                return merged({media.kind: fields}, own)
            return merged(merged({"document": fields}, own), {"document": {"name": _valid_name(media.name)}})
    return merged(piece["block"], own)


def _json_or_text(text: str) -> JsonObject:
    try:
        return {"json": loads(text)}
    except JsonError:  # It was cut.
        return {"text": text}


def _valid_name(name: object) -> str:
    return _NOT_IN_NAMES.sub(" ", str(name or ""))[:_LONGEST_NAME].strip() or "document"


def _with_fields(group: Any, **fields: Any) -> JsonObject:
    return {**(group if isinstance(group, dict) else {}), **fields}


def _mark_end(items: list[JsonObject]) -> bool:
    """A cache point cannot follow reasoning, or a document that is no PDF."""
    for block in reversed(claude.markable_blocks(items)):
        if "reasoningContent" not in block and ("document" not in block or lookup(block, "document.format") == "pdf"):
            is_free = "cachePoint" not in block
            block.setdefault("cachePoint", {"type": "default"})
            return is_free
    return False


def _with_cache_points(blocks: list[JsonObject]) -> list[JsonObject]:
    """Until now a mark was a key of the block before it. The API wants it as a block."""
    written = []
    for block in blocks:
        if "role" in block:
            written.append(block | {"content": _with_cache_points(block["content"])})
        else:
            point = block.pop("cachePoint", None)
            written += filter(None, [block, None if point is None else {"cachePoint": point}])
    return written
