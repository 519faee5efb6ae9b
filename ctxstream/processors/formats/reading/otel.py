"""Read the messages of OpenTelemetry's conventions for generative AI."""

from typing import Any

from ctxstream.processors.formats.reading.fields import (
    Fields,
    Piece,
    as_text,
    each,
    messages_from,
    need,
    objects_in,
    optional,
    reasoning,
    result,
    role_of,
)
from ctxstream.processors.messages.media import Media
from ctxstream.processors.messages.message import Message, Origin, ToolCall, arguments_text, opaque, text_part

NAME = "otel"

_OWN_TYPES = ("tool_call", "tool_call_response", "blob", "uri", "server_tool_call", "server_tool_call_response")


def recognizes(fields: Fields) -> bool:
    return any(
        "type" in part and (part["type"] in _OWN_TYPES or "content" in part or "modality" in part)
        for part in objects_in(fields.get("parts"))
    )


def read(fields: Fields, origin: Origin) -> list[Message]:
    role = role_of(fields, "system", "developer", "user", "assistant", "tool")
    return messages_from(role, each(fields, "parts", _piece), origin, name=optional(fields, "name", str))


def _piece(part: dict[str, Any]) -> Piece:
    match kind := need(part, "type", str):
        case "text":
            return text_part(need(part, "content", str))
        case "reasoning" | "thinking":
            return reasoning(optional(part, "content", str) or "")
        case "tool_call":
            arguments = arguments_text(part.get("arguments"))
            return ToolCall(optional(part, "id", str) or "", need(part, "name", str), arguments)
        case "tool_call_response":
            content = as_text(part.get("response", part.get("result")))
            return result(optional(part, "id", str), content, optional(part, "name", str))
        case "blob" | "uri" if source := optional(part, "content" if kind == "blob" else "uri", str):
            media_type = optional(part, "mime_type", str) or optional(part, "modality", str) or ""
            return Media.at(source, media_type).to_part()
    return opaque(NAME, "server tool" if kind.startswith("server_tool") else kind, part)
