"""Read Gemini's contents, in camelCase or snake_case."""

from typing import Any

from pydantic.alias_generators import to_camel

from ctxstream.processors.formats.reading import pieces
from ctxstream.processors.formats.reading.fields import Fields, Unreadable, as_text, lookup, objects_in, rest
from ctxstream.processors.formats.reading.pieces import Piece, opaque, with_native
from ctxstream.processors.messages.message import Message, Origin, is_blank
from ctxstream.processors.messages.parts import Media, Part, text_part

NAME = "gemini"
WHOLE_RESPONSE = "$whole"
"""Among a result's native fields: its text is the JSON of the whole `response`."""

_ROLES = {"user": "user", "model": "assistant", "system": "system", "function": "tool", "tool": "tool"}
_SERVER_TOOLS = ("executableCode", "codeExecutionResult", "toolCall", "toolResponse")


def recognizes(fields: Fields) -> bool:
    if not isinstance(fields.get("parts"), list) or fields.get("content"):
        return False
    return fields.get("role") == "model" or any("type" not in part for part in objects_in(fields["parts"]))


def read(fields: Fields, origin: Origin) -> list[Message]:
    role = "user" if fields.get("role") is None else fields.role(*_ROLES, "assistant")
    return pieces.messages(_ROLES.get(role, role), fields.each("parts", _piece), origin)


def _piece(given: Fields) -> Piece:
    part = _in_camel_case(given)
    signature = part.optional("thoughtSignature", str)
    if "functionCall" in part:
        own = rest(part, "thoughtSignature") | {"functionCall": rest(part.need("functionCall", dict), "name", "args")}
        call_id, name = part.optional("functionCall.id", str), part.need("functionCall.name", str)
        arguments = part.optional("functionCall.args", dict)
        return pieces.call(call_id, name, arguments, signature).replace(native={NAME: own})
    return _result(part) if "functionResponse" in part else _part(part)


def _part(given: Fields) -> Part:
    part = _in_camel_case(given)
    if part.get("thought") or (is_blank(part.optional("text", str)) and {"text", "thoughtSignature"} <= part.keys()):
        return opaque(NAME, "reasoning", part)
    if "text" in part:
        return with_native(text_part(part["text"]), NAME, rest(part, "text"))
    if "inlineData" in part:
        name = part.optional("inlineData.displayName", str)
        media = pieces.media(part.need("inlineData.data", str), part.need("inlineData.mimeType", str), name)
        return with_native(media, NAME, part | {"inlineData": rest(part["inlineData"], "data", "mimeType")})
    if "fileData" in part:
        return opaque(NAME, Media(part.optional("fileData.mimeType", str) or "").kind, part)
    if not part:
        raise Unreadable("", "a part must hold text, a call, a response or media")
    kind = next((name for name in part if name != "thoughtSignature"), "reasoning")
    return opaque(NAME, "server tool" if part.keys() & _SERVER_TOOLS else kind, part)


def _result(part: Fields) -> Message:
    name, response = part.need("functionResponse.name", str), part.optional("functionResponse.response", dict) or {}
    own = part | {"functionResponse": rest(part["functionResponse"], "id", "name", "response", "parts")}
    text = response.get("output", response.get("error"))
    if len(response) != 1 or not isinstance(text, str) or is_blank(text):
        text, own = as_text(response), own | {WHOLE_RESPONSE: True}
    media = part.each("functionResponse.parts", _part) if lookup(part, "functionResponse.parts") else []
    call_id = part.optional("functionResponse.id", str)
    return pieces.result(call_id, [text_part(text), *media], name, bool(response.get("error")), {NAME: own})


def _in_camel_case(part: Fields) -> Fields:
    """Rename the keys of a part and of its objects. Those further down are the caller's own."""
    return Fields(
        (name, _renamed(value) if isinstance(value, dict) and name != "partMetadata" else value)
        for name, value in _renamed(part).items()
    )


def _renamed(fields: dict[str, Any]) -> dict[str, Any]:
    return {to_camel(name) if "_" in name else name: value for name, value in fields.items() if value is not None}
