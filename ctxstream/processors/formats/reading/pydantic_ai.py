"""Read Pydantic AI's `ModelRequest` and `ModelResponse`."""

from typing import Any

from ctxstream.processors.formats.reading import pieces
from ctxstream.processors.formats.reading.fields import Fields, Unreadable, as_text, objects_in
from ctxstream.processors.formats.reading.pieces import Piece, opaque, with_native
from ctxstream.processors.messages.message import RESTATED, Message, Origin
from ctxstream.processors.messages.parts import Part, text_part

NAME = "pydantic_ai"

_LINKS = {"image-url": "image", "audio-url": "audio", "video-url": "video", "document-url": ""}
_MEDIA = ("binary", *_LINKS)
_BOOKKEEPING = ("-delta", "-baseline", "capability")
"""How the kinds of part end in which the framework notes its own state. Only their `content` is for the model."""


def recognizes(fields: Fields) -> bool:
    return "kind" in fields and "parts" in fields and "role" not in fields


def read(fields: Fields, origin: Origin) -> list[Message]:
    if fields.get("kind") == "response":
        return pieces.messages("assistant", fields.each("parts", _response_piece), origin)
    if fields.get("kind") != "request":
        raise Unreadable("kind", "must be request or response")
    parts = fields.each("parts", lambda part: _request_part(part, origin))
    messages = [message for part in parts for message in part]
    if instructions := fields.optional("instructions", str):
        messages[:0] = pieces.messages("system", [text_part(instructions)], origin, native={RESTATED: True})
    return messages or pieces.messages("assistant" if parts else "user", (), origin)


def _request_part(part: Fields, origin: Origin) -> list[Message]:
    kind, content = part.need("part_kind", str), part.get("content")
    if kind == "system-prompt":
        return pieces.messages("system", [text_part(part.need("content", str))], origin)
    if kind == "user-prompt":
        return pieces.messages("user", _prompt(content), origin)
    if kind == "retry-feedback" or (kind == "retry-prompt" and not part.get("tool_name")):
        return pieces.messages("user", [text_part(as_text(content))], origin)
    if kind == "speech":
        return pieces.messages("user", [_response_piece(part)], origin)
    if kind.endswith(_BOOKKEEPING):
        return pieces.messages("system", [text_part(as_text(content))], origin) if content else []
    if kind not in ("tool-return", "retry-prompt"):
        return pieces.messages("user", [opaque(NAME, kind, part)], origin)
    items = content if isinstance(content, list) else [content]
    media = [item for item in objects_in(items) if item.get("kind") in _MEDIA]
    values = [as_text(item) for item in items if item not in media] if media else [as_text(content)]
    parts = [*map(text_part, values), *filter(None, Fields(content=media).each("content", _user_part))]
    failed = kind == "retry-prompt" or part.get("outcome") not in (None, "success")
    answer = pieces.result(part.optional("tool_call_id", str), parts, part.optional("tool_name", str), failed)
    return pieces.messages("tool", [answer], origin)


def _prompt(content: Any) -> list[Piece]:
    if isinstance(content, str):
        return [text_part(content)]
    items = [text_part(one) if isinstance(one, str) else one for one in content] if type(content) is list else content
    found: list[Piece] = []
    for part, item in zip(Fields(content=items).each("content", _user_part), items, strict=True):
        lifetime = {"ttl": "1h"} if item.get("ttl") == "1h" else {}
        found = [*found, part] if part else pieces.with_cache_mark(found, {"type": "ephemeral", **lifetime})
    return found


def _user_part(item: Fields) -> Part | None:
    match item:
        case {"type": "text", "text": str(text)}:
            return text_part(text)
        case {"kind": "text-content" | "structured-content", "content": str(text)}:
            return text_part(text)
        case {"kind": "binary"}:
            return pieces.media(item.need("data", str), item.need("media_type", str))
        case {"kind": str(kind)} if kind in _LINKS:
            return pieces.media(item.need("url", str), item.optional("media_type", str) or _LINKS[kind])
        case {"kind": "cache-point"}:
            return None
    return opaque(NAME, item.need("kind", str), item)


def _response_piece(part: Fields) -> Piece:
    match kind := part.need("part_kind", str):
        case "text":
            cited = {"citations": part["citations"]} if part.get("citations") else {}
            return with_native(text_part(part.need("content", str)), NAME, cited)
        case "speech" if transcript := part.optional("transcript", str):
            return text_part(transcript)
        case "thinking" if part.get("id") in ("redacted_thinking", "redacted_content"):
            return {"type": "redacted_thinking", "data": part.need("signature", str)}
        case "thinking":
            provider, text = part.optional("provider_name", str) or "", part.optional("content", str) or ""
            return pieces.reasoning(text, provider, part.get("signature"), part.get("id"))
        case "tool-call":
            call_id, name = part.optional("tool_call_id", str), part.need("tool_name", str)
            signature = part.optional("provider_details.thought_signature", str)
            return pieces.call(call_id, name, part.get("args"), signature)
        case "file":
            return _user_part(Fields(part.need("content", dict)))
        case "compaction" if summary := part.optional("content", str):
            return text_part(summary)
    return opaque(NAME, "server tool" if kind.startswith(("builtin-tool", "native-tool")) else kind, part)
