"""Read the messages of Bedrock's Converse API. Bytes come as base64."""

from ctxstream.processors.formats.reading import pieces
from ctxstream.processors.formats.reading.fields import Fields, Unreadable, as_text, lookup, objects_in, rest
from ctxstream.processors.formats.reading.pieces import Piece, opaque, with_native
from ctxstream.processors.messages.message import Message, Origin, ToolCall
from ctxstream.processors.messages.parts import NATIVE, Part, text_part

NAME = "bedrock"
JSON = "$json"
"""Among a text's native fields: it is the JSON of a result's `json` block."""
DOCUMENT_TYPES = {
    "pdf": "application/pdf",
    "csv": "text/csv",
    "doc": "application/msword",
    "docx": "application/vnd.openxmlformats-officedocument.wordprocessingml.document",
    "xls": "application/vnd.ms-excel",
    "xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
    "html": "text/html",
    "txt": "text/plain",
    "md": "text/markdown",
}
VIDEO_TYPES = {"mkv": "video/x-matroska", "mov": "video/quicktime", "three_gp": "video/3gpp", "flv": "video/x-flv"}
VIDEO_TYPES |= {name: f"video/{name}" for name in ("mp4", "webm", "mpeg", "mpg", "wmv")}


def recognizes(fields: Fields) -> bool:
    blocks = list(objects_in(fields.get("content")))
    return bool(blocks) and all(len(block) == 1 and "type" not in block for block in blocks)


def read(fields: Fields, origin: Origin) -> list[Message]:
    role, found = fields.role("user", "assistant", "system"), list[Piece]()
    for block, piece in zip(fields.need("content", list), fields.each("content", _piece), strict=True):
        if piece is not None:
            found.append(piece)
        elif found:
            found[-1] = _marked(found[-1], block)
    return pieces.messages(role, found, origin)


def _marked(piece: Piece, cache_point: Fields) -> Piece:
    """Put a cache point on the piece before it, with which it then travels."""
    if isinstance(piece, dict):
        return piece | {NATIVE: {NAME: {**(lookup(piece, f"{NATIVE}.{NAME}") or {}), **cache_point}}}
    return piece and piece.replace(native={NAME: {**piece.native[NAME], **cache_point}})


def _piece(block: Fields) -> Piece:
    match block:
        case {"cachePoint": _}:
            block.need("cachePoint", dict)
            return None
        case {"toolUse": {"type": "server_tool_use"}} | {"toolResult": {"type": str()}}:
            return opaque(NAME, "server tool", block)
        case {"toolUse": use}:
            call_id, name = block.need("toolUse.toolUseId", str), block.need("toolUse.name", str)
            own = {NAME: {"toolUse": rest(use, "toolUseId", "name", "input")}}
            return ToolCall(call_id, name, as_text(use.get("input") or {}), native=own)
        case {"toolResult": answer}:
            call_id, parts = block.need("toolResult.toolUseId", str), block.each("toolResult.content", _part)
            own = {NAME: {"toolResult": rest(answer, "toolUseId", "content")}}
            return pieces.result(call_id, parts, failed=answer.get("status") == "error", native=own)
    return _part(block)


def _part(block: Fields) -> Part:
    if len(block) != 1:
        raise Unreadable("", "a block must have exactly one key")
    [(kind, value)] = block.items()
    match kind, value:
        case "text", _:
            return text_part(block.need("text", str))
        case "json", _:
            return with_native(text_part(as_text([value])[1:-1]), NAME, {JSON: True})
        case "reasoningContent", {"reasoningText": {"text": str(text), "signature": str(signature)}} if signature:
            return {"type": "thinking", "thinking": text, "signature": signature, NATIVE: {NAME: {}}}
        case "reasoningContent", {"redactedContent": str(data)}:
            return {"type": "redacted_thinking", "data": data, NATIVE: {NAME: {}}}
        case "image" | "document" | "video" | "audio", _:
            return _media(kind, block)
    return opaque(NAME, "reasoning" if kind == "reasoningContent" else kind, block)


def _media(kind: str, block: Fields) -> Part:
    source, data = block.need(f"{kind}.source", dict), block.optional(f"{kind}.source.bytes", str)
    if data is None:
        is_text = kind == "document" and "s3Location" not in source
        return opaque(NAME, "file" if kind == "document" and not is_text else kind, block)
    encoding, own = block.optional(f"{kind}.format", str) or "pdf", {kind: rest(block[kind], "source", "format")}
    known = {"document": DOCUMENT_TYPES, "video": VIDEO_TYPES}.get(kind, {})
    part = pieces.media(data, known.get(encoding, f"{kind}/{encoding}"), block.optional(f"{kind}.name", str))
    return with_native(part, NAME, own)
