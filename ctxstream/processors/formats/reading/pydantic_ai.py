"""Read Pydantic AI's `ModelRequest` and `ModelResponse`."""

from typing import Any

from ctxstream.processors.formats.reading import gemini
from ctxstream.processors.formats.reading.fields import (
    Fields,
    Piece,
    Unreadable,
    as_text,
    each,
    messages_from,
    need,
    objects_in,
    optional,
    origin_for,
    reasoning,
    result,
    with_cache_mark,
    with_native,
)
from ctxstream.processors.messages.media import Media
from ctxstream.processors.messages.message import (
    RESTATED,
    Message,
    Origin,
    Part,
    ToolCall,
    arguments_text,
    opaque,
    text_part,
)

NAME = "pydantic_ai"

_LINKS = {"image-url": "image", "audio-url": "audio", "video-url": "video", "document-url": ""}
_MEDIA = ("binary", *_LINKS)
_BOOKKEEPING = ("-delta", "-baseline", "capability")
"""How the kinds of part end in which the framework notes its own state. Only their `content` is for the model."""


def recognizes(fields: Fields) -> bool:
    return "kind" in fields and "parts" in fields and "role" not in fields


def read(fields: Fields, origin: Origin) -> list[Message]:
    if fields.get("kind") == "response":
        return messages_from("assistant", each(fields, "parts", _response_piece), origin)
    if fields.get("kind") != "request":
        raise Unreadable("kind", "must be request or response")
    parts = each(fields, "parts", lambda part: _request_part(part, origin))
    messages = [message for part in parts for message in part]
    if instructions := optional(fields, "instructions", str):
        messages.insert(
            0, Message("system", instructions, origin=origin_for("system", origin), native={RESTATED: True})
        )
    return messages or messages_from("assistant" if parts else "user", (), origin)


def _request_part(part: dict[str, Any], origin: Origin) -> list[Message]:
    kind, content = need(part, "part_kind", str), part.get("content")
    if kind == "system-prompt":
        return messages_from("system", [text_part(need(part, "content", str))], origin)
    if kind == "user-prompt":
        return messages_from("user", _prompt(content), origin)
    if kind == "retry-feedback" or (kind == "retry-prompt" and not part.get("tool_name")):
        return messages_from("user", [text_part(as_text(content))], origin)
    if kind == "speech":
        return messages_from("user", [_response_piece(part)], origin)
    if kind.endswith(_BOOKKEEPING):
        return messages_from("system", [text_part(as_text(content))], origin) if content else []
    if kind not in ("tool-return", "retry-prompt"):
        return messages_from("user", [opaque(NAME, kind, part)], origin)
    items = content if isinstance(content, list) else [content]
    media = [item for item in objects_in(items) if item.get("kind") in _MEDIA]
    values = [as_text(item) for item in items if item not in media] if media else [as_text(content)]
    parts = [*map(text_part, values), *filter(None, each({"content": media}, "content", _user_part))]
    failed = kind == "retry-prompt" or part.get("outcome") not in (None, "success")
    answer = result(optional(part, "tool_call_id", str), parts, optional(part, "tool_name", str), failed)
    return messages_from("tool", [answer], origin)


def _prompt(content: Any) -> list[Piece]:
    if isinstance(content, str):
        return [text_part(content)]
    items = [text_part(one) if isinstance(one, str) else one for one in content] if type(content) is list else content
    pieces: list[Piece] = []
    for part, item in zip(each({"content": items}, "content", _user_part), items, strict=True):
        lifetime = {"ttl": "1h"} if item.get("ttl") == "1h" else {}
        pieces = [*pieces, part] if part else with_cache_mark(pieces, {"type": "ephemeral", **lifetime})
    return pieces


def _user_part(item: dict[str, Any]) -> Part | None:
    match item:
        case {"type": "text", "text": str(text)} | {
            "kind": "text-content" | "structured-content",
            "content": str(text),
        }:
            return text_part(text)
        case {"kind": "binary"}:
            return Media.at(need(item, "data", str), need(item, "media_type", str)).to_part()
        case {"kind": str(kind)} if kind in _LINKS:
            return Media.at(need(item, "url", str), optional(item, "media_type", str) or _LINKS[kind]).to_part()
        case {"kind": "cache-point"}:
            return None
    return opaque(NAME, need(item, "kind", str), item)


def _response_piece(part: dict[str, Any]) -> Piece:
    match kind := need(part, "part_kind", str):
        case "text":
            cited = {"citations": part["citations"]} if part.get("citations") else {}
            return with_native(text_part(need(part, "content", str)), NAME, cited)
        case "speech" if transcript := optional(part, "transcript", str):
            return text_part(transcript)
        case "thinking" if part.get("id") in ("redacted_thinking", "redacted_content"):
            return {"type": "redacted_thinking", "data": need(part, "signature", str)}
        case "thinking":
            provider = optional(part, "provider_name", str) or ""
            return reasoning(optional(part, "content", str) or "", provider, part.get("signature"), part.get("id"))
        case "tool-call":
            call_id, name = optional(part, "tool_call_id", str) or "", need(part, "tool_name", str)
            extra = gemini.signed(optional(part, "provider_details.thought_signature", str))
            native: dict[str, Any] = {gemini.NAME: {}} if extra else {}
            return ToolCall(call_id, name, arguments_text(part.get("args")), extra, native=native)
        case "file":
            return _user_part(need(part, "content", dict))
        case "compaction" if summary := optional(part, "content", str):
            return text_part(summary)
    return opaque(NAME, "server tool" if kind.startswith(("builtin-tool", "native-tool")) else kind, part)
