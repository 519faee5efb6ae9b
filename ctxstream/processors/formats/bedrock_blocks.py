"""Converse's content blocks for the parts, calls and results of adapted messages."""

import re
from itertools import count

import orjson

from ctxstream.processors.formats.reading.bedrock import DOCUMENT_TYPES, JSON, NAME, VIDEO_TYPES
from ctxstream.processors.formats.reading.fields import lookup
from ctxstream.processors.formats.writing import JsonObject, arguments_object, merged, native_of
from ctxstream.processors.messages.json_text import loads
from ctxstream.processors.messages.media import WEB_IMAGE_TYPES, Media
from ctxstream.processors.messages.message import BLOCK, Message, Part, ToolCall, is_blank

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


def encoding_of(media: Media) -> str | None:
    """Converse's name for the media's type, if it has one."""
    return _ENCODINGS.get(media.media_type)


def has_document(blocks: list[JsonObject]) -> bool:
    """Whether one of the blocks themselves is a document."""
    return any("document" in block for block in blocks)


def blocks_of(message: Message) -> list[JsonObject]:
    """The blocks of a message that is no result. A document needs some text beside it."""
    blocks = _blocks(message)
    if has_document(blocks) and not any("text" in block for block in blocks):
        blocks.append({"text": ", ".join(str(lookup(one, "document.name")) for one in blocks if "document" in one)})
    return blocks


def result_block(message: Message) -> JsonObject:
    """The block of a tool's result."""
    status = {"status": "error"} if message.failed else {}
    result = {"toolUseId": message.tool_call_id, "content": _blocks(message), **status}
    return merged({"toolResult": result}, message.native.get(NAME, {}))


def with_distinct_names(documents: list[Part]) -> list[Part]:
    """Where documents share a name, the later ones get a number."""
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
            fields = {"format": encoding_of(media), "source": {"bytes": media.data}}
            if media.kind != "file":
                return merged({media.kind: fields}, own)
            return merged(merged({"document": fields}, own), {"document": {"name": _valid_name(media.name)}})
    return merged(piece["block"], own)


def _json_or_text(text: str) -> JsonObject:
    try:
        return {"json": loads(text)}
    except orjson.JSONDecodeError:  # It was cut.
        return {"text": text}


def _valid_name(name: object) -> str:
    return _NOT_IN_NAMES.sub(" ", str(name or ""))[:_LONGEST_NAME].strip() or "document"
