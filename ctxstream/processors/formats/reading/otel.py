"""Read the messages of OpenTelemetry's conventions for generative AI."""

from ctxstream.processors.formats.reading import pieces
from ctxstream.processors.formats.reading.fields import Fields, as_text, objects_in
from ctxstream.processors.formats.reading.pieces import Piece, opaque
from ctxstream.processors.messages.message import Message, Origin
from ctxstream.processors.messages.parts import text_part

NAME = "otel"

_OWN_TYPES = ("tool_call", "tool_call_response", "blob", "uri", "server_tool_call", "server_tool_call_response")


def recognizes(fields: Fields) -> bool:
    return any(
        "type" in part and (part["type"] in _OWN_TYPES or "content" in part or "modality" in part)
        for part in objects_in(fields.get("parts"))
    )


def read(fields: Fields, origin: Origin) -> list[Message]:
    role = fields.role("system", "developer", "user", "assistant", "tool")
    return pieces.messages(role, fields.each("parts", _piece), origin, name=fields.optional("name", str))


def _piece(part: Fields) -> Piece:
    match kind := part.need("type", str):
        case "text":
            return text_part(part.need("content", str))
        case "reasoning" | "thinking":
            return pieces.reasoning(part.optional("content", str) or "")
        case "tool_call":
            return pieces.call(part.optional("id", str), part.need("name", str), part.get("arguments"))
        case "tool_call_response":
            content = as_text(part.get("response", part.get("result")))
            return pieces.result(part.optional("id", str), content, part.optional("name", str))
        case "blob" | "uri" if source := part.optional("content" if kind == "blob" else "uri", str):
            return pieces.media(source, part.optional("mime_type", str) or part.optional("modality", str) or "")
    return opaque(NAME, "server tool" if kind.startswith("server_tool") else kind, part)
