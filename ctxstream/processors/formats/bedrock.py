"""Bedrock's Converse API. Bytes are written as base64; `for_sdk` makes them real for boto3."""

import re
from collections.abc import Sequence
from itertools import count
from typing import Any

from msgspec import Raw

from ctxstream.processors.formats.base import PER_CALL, Layout, Rendered, blocks_of, merged, to_body
from ctxstream.processors.formats.claude import ClaudeFormat, is_oversized, with_possible_thinking
from ctxstream.processors.formats.convert import as_turn
from ctxstream.processors.formats.reading.bedrock import DOCUMENT_TYPES, JSON, NAME, VIDEO_TYPES
from ctxstream.processors.formats.reading.fields import lookup, objects_in
from ctxstream.processors.messages.json_text import JsonError, JsonObject, dumps, loads
from ctxstream.processors.messages.message import Message, ToolCall
from ctxstream.processors.messages.parts import (
    BLOCK,
    NATIVE,
    THINKING_TYPES,
    WEB_IMAGE_TYPES,
    Media,
    Part,
    kind_of,
    native_of,
)
from ctxstream.processors.settings.models import output_cap
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.settings.tools import Tool

_ENCODINGS = {media_type: name for name, media_type in (DOCUMENT_TYPES | VIDEO_TYPES).items()}
_ENCODINGS |= {media_type: media_type.removeprefix("image/") for media_type in WEB_IMAGE_TYPES}
_ENCODINGS |= {f"audio/{name}": name for name in ("mp3", "mp4", "m4a", "mpeg", "mpga", "aac", "x-aac")}
_ENCODINGS |= {f"audio/{name}": name for name in ("opus", "ogg", "webm", "mkv", "mka", "wav", "flac", "pcm")}
_NOT_IN_NAMES = re.compile(r"[^A-Za-z0-9()\[\]-]+")
_LONGEST_NAME = 200
_LARGEST = {"image": 5_000_000, "file": 6_000_000, "audio": 25_000_000, "video": 25_000_000}  # In base64.
_CACHES = re.compile(r"claude-(?!v|instant|3-(haiku|sonnet|opus|5-sonnet))|nova")
_EXTRA_FIELDS = "additionalModelRequestFields"
_PER_DOCUMENT = 16  # Allows for a number after its name.


class Bedrock(ClaudeFormat):
    """Roles always alternate here, since several of its models demand that."""

    name = NAME
    tools_at = "toolConfig.tools"
    params_at = f"{_EXTRA_FIELDS}."
    mark_key = "cachePoint"
    own_mark = b'},{"cachePoint":{"type":"default"}'
    own_call_ids = re.compile(r"[\w.:-]{1,64}", re.ASCII)
    most_images, most_documents, most_base64 = 20, 5, 25_000_000

    def __init__(self, settings: SessionConfig) -> None:
        super().__init__(settings)
        name, texts = self.model.name, settings.texts
        self._is_claude = "claude" in name
        self._may_be_claude = self._is_claude or name.startswith("arn") or "profile/" in settings.model
        """An inference profile's name does not say which model is behind it."""
        self.binds_reasoning &= self._may_be_claude
        self.sets_marks &= bool(_CACHES.search(name))
        self._takes_status = self._is_claude or "nova" in name
        parts_results = self.model.assistant_after_results
        self._parts_results = not self._takes_status if parts_results is None else parts_results
        self._results_seen = {"role": "assistant", "content": [{"text": texts.results_seen}]}
        self._stand_in = [self.define(Tool("function", "", {}, "no_tools", texts.no_tools))]
        self.reserve = 0 if self.tools else self.counter.scaled(self.count_tools(self._stand_in))

    def takes(self, part: Part, message: Message) -> bool:
        if part["type"] in THINKING_TYPES:
            is_own = NAME in part.get(NATIVE, ()) and self.model.context_window is None
            is_signed = message.role == "assistant" and bool(part.get("signature") or part.get("data"))
            return is_signed and (self._may_be_claude or is_own)
        is_unsigned = part["type"] == BLOCK and kind_of(part) == "reasoning"
        return super().takes(part, message) and not (is_unsigned and self._is_claude)

    def takes_media(self, media: Media, role: str) -> bool:
        is_readable = media.media_type in _ENCODINGS and 0 < len(media.data) <= _LARGEST[media.kind]
        if role == "assistant" or not is_readable:
            return False
        if media.kind in ("audio", "video"):
            return not self._is_claude and (role, media.kind) != ("tool", "audio")
        return media.kind != "image" or not is_oversized(media)

    def takes_mark(self, block: JsonObject) -> bool:
        """A cache point cannot follow reasoning, or a document that is no PDF."""
        return lookup(block, "document.format") == "pdf" if "document" in block else "reasoningContent" not in block

    def define(self, tool: Tool) -> JsonObject:
        return {"toolSpec": tool.heading | {"inputSchema": {"json": tool.schema}} | tool.flags("strict")}

    def render_head(self, messages: Sequence[Message]) -> list[JsonObject]:
        return [block for message in messages for block in _turn_blocks(message)]

    def render(self, messages: Sequence[Message]) -> list[JsonObject]:
        items: list[JsonObject] = []
        for message in messages:
            if message.role == "tool":
                role, blocks = "user", [self._result(message)]
            elif message.is_directive:
                role, blocks = "system", blocks_of(message, _part, _call)
            else:
                turn = as_turn(message)
                role, blocks = turn.role, _turn_blocks(turn)
            if not items or items[-1]["role"] != role:
                items += [{"role": role, "content": blocks}] if blocks else []
            elif message.role != "tool" and self._must_part(items[-1]["content"], blocks):
                items += [self._results_seen, {"role": role, "content": blocks}]
            else:
                items[-1]["content"] += blocks
        return items

    def joins(self, run: Sequence[Rendered], later: Rendered) -> bool:
        is_same_side = (run[-1].messages[-1].role == "assistant") == (later.messages[0].role == "assistant")
        return is_same_side or super().joins(run, later)

    def marks_written(self, items: list[JsonObject]) -> list[JsonObject]:
        """Make each mark a block of its own, after the block that it was a key of."""
        written = []
        for item in items:
            if "role" in item:
                written.append(item | {"content": self.marks_written(item["content"])})
            else:
                point = item.pop("cachePoint", None)
                written += filter(None, [item, None if point is None else {"cachePoint": point}])
        return written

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
        may_need_parting = "document" in set().union(*blocks) or (self._parts_results and "toolResult" in blocks[0])
        return super().count(item) + (self.count(self._results_seen) if may_need_parting else 0)

    def count_part(self, part: JsonObject) -> int:
        count = self.costs.text
        match part:
            case {"text": str(text)}:
                return count(text)
            case {"toolUse": use}:
                return PER_CALL + count(dumps(use).decode())
            case {"toolResult": {"toolUseId": str(call_id), "content": list(content)}}:
                inner = sum(map(self.count_part, objects_in(content)))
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
                return self.costs.media(next(iter(part)), lookup(media, "source.bytes"))
        return self.costs.json(part)

    def request(self, layout: Layout, settings: SessionConfig) -> bytes:
        fields: JsonObject = {"modelId": settings.model, **settings.request_params}
        if cap := output_cap(settings):
            fields["inferenceConfig"] = _with_fields(fields.get("inferenceConfig"), maxTokens=cap)
        if _EXTRA_FIELDS in fields:
            fields[_EXTRA_FIELDS] = with_possible_thinking(fields[_EXTRA_FIELDS], layout)
        tools, head = self.set_marks(layout)
        if not tools and layout.has_calls:
            tools = to_body(self._stand_in)  # The API refuses calls in a request that offers no tool.
        config = fields.pop("toolConfig", None)
        if tools:
            fields["toolConfig"] = _with_fields(config, tools=Raw(b"[%b]" % tools))
        return self.join_request(fields, head and b'"system":[%b],' % head, layout)

    def _result(self, message: Message) -> JsonObject:
        if message.failed and not self._takes_status and NAME not in message.native:
            message = self.with_failure_as_text(message)
        status = {"status": "error"} if message.failed else {}
        result = {"toolUseId": message.tool_call_id, "content": blocks_of(message, _result_part, _call), **status}
        return merged({"toolResult": result}, message.native.get(NAME))

    def _must_part(self, earlier: list[JsonObject], later: list[JsonObject]) -> bool:
        """Some models take nothing in the same turn as results, and Claude takes no document there."""
        return "toolResult" in earlier[0] and bool(later) and (self._parts_results or "document" in set().union(*later))


def _turn_blocks(message: Message) -> list[JsonObject]:
    """Write the blocks of a message that is no result. A document needs some text beside it."""
    blocks = blocks_of(message, _part, _call)
    if "document" in (kinds := set().union(*blocks)) and "text" not in kinds:
        blocks.append({"text": ", ".join(str(lookup(one, "document.name")) for one in blocks if "document" in one)})
    return blocks


def _call(call: ToolCall) -> JsonObject:
    use = {"toolUseId": call.id, "name": call.name, "input": call.arguments_object}
    return merged({"toolUse": use}, call.native.get(NAME))


def _part(part: Part) -> JsonObject:
    own = native_of(part, NAME)
    match part["type"]:
        case "text":
            return merged({"text": part["text"]}, own)
        case "thinking":
            return {"reasoningContent": {"reasoningText": {"text": part["thinking"], "signature": part["signature"]}}}
        case "redacted_thinking":
            return {"reasoningContent": {"redactedContent": part["data"]}}
    if (media := Media.of(part)) is None:
        return merged(part["block"], own)
    fields = {"format": _ENCODINGS.get(media.media_type), "source": {"bytes": media.data}}
    if media.kind != "file":
        return merged({media.kind: fields}, own)
    return merged(merged({"document": fields}, own), {"document": {"name": _valid_name(media.name)}})


def _result_part(part: Part) -> JsonObject:
    """Write a part of a result, the only place that takes a `json` block."""
    try:
        return {"json": loads(part["text"])} if JSON in native_of(part, NAME) else _part(part)
    except JsonError:  # It was cut.
        return _part(part)


def _valid_name(name: object) -> str:
    return _NOT_IN_NAMES.sub(" ", str(name or ""))[:_LONGEST_NAME].strip() or "document"


def _with_fields(group: Any, **fields: Any) -> JsonObject:
    return {**(group if isinstance(group, dict) else {}), **fields}
