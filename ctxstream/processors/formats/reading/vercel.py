"""Read the Vercel AI SDK's ModelMessage, which has `content`, and its UIMessage, which has `parts`."""

from itertools import groupby

from ctxstream.processors.formats.reading import pieces
from ctxstream.processors.formats.reading.fields import Fields, Unreadable, as_text, lookup, objects_in
from ctxstream.processors.formats.reading.pieces import Piece, opaque
from ctxstream.processors.messages.message import Message, Origin, ToolCall
from ctxstream.processors.messages.parts import Part, text_part

NAME = "vercel"

_OWN_TYPES = ("tool-call", "tool-result", "tool-approval-request", "tool-approval-response", "reasoning")
_OWN_FIELDS = {"mediaType", "providerOptions", "image"}
_NOT_FOR_THE_MODEL = ("data-", "source-", "step-start", "tool-approval-")
_DENIED = "The user did not allow this call."


def recognizes(fields: Fields) -> bool:
    if parts := list(objects_in(fields.get("parts"))):
        return all("type" in part for part in parts)
    if fields.get("parts") == [] and "content" not in fields:
        return True
    if "providerOptions" in fields and "tool_calls" not in fields and "tool_call_id" not in fields:
        return True
    parts = list(objects_in(fields.get("content")))
    return any(part.get("type") in _OWN_TYPES or ("type" in part and part.keys() & _OWN_FIELDS) for part in parts)


def read(fields: Fields, origin: Origin) -> list[Message]:
    role = fields.role("system", "user", "assistant", "tool")
    if fields.get("parts") is None:
        found = _marked(fields, fields.content(lambda part: _marked(part, [_piece(part)])[0]))
        is_approval = role == "tool" and not any(found)
        return pieces.messages("assistant" if is_approval else role, found, origin)
    parts = zip(fields.each("parts", _shown_pieces), fields["parts"], strict=True)
    steps = groupby(parts, lambda pair: pair[1]["type"] == "step-start")
    messages = []
    for step, (is_boundary, pairs) in enumerate(steps):
        if not is_boundary and any(found := [piece for read_as, _ in pairs for piece in read_as]):
            messages += pieces.messages(role, found, origin.replace(step=step))
    return messages or pieces.messages(role, (), origin)


def _marked(holder: Fields, found: list[Piece]) -> list[Piece]:
    """Add the cache mark that a message or a part asks for."""
    mark = lookup(holder, "providerOptions.anthropic.cacheControl")
    return pieces.with_cache_mark(found, mark) if isinstance(mark, dict) else found


def _shown_pieces(part: Fields) -> list[Piece]:
    """Read a UIMessage's part, which may be both a call and its result."""
    kind = part.need("type", str)
    if kind == "tool-invocation":  # As version 4 of the SDK has it.
        old = part.need("toolInvocation", dict)
        state = "output-available" if "result" in old else ""
        part = Fields(old, input=old.get("args"), output=old.get("result"), state=state)
    elif kind.startswith("tool-"):
        part = Fields({"toolName": kind.removeprefix("tool-")} | part)
    elif kind != "dynamic-tool":
        return [_piece(part)]
    if not isinstance(call := _piece(Fields(part, type="tool-call")), ToolCall):
        return [call]
    match part.get("state"):
        case "output-available":
            return [call, pieces.result(call.id, as_text(part.get("output")))]
        case "output-error":
            return [call, pieces.result(call.id, part.optional("errorText", str), failed=True)]
        case "output-denied":
            return [call, pieces.result(call.id, part.optional("approval.reason", str) or _DENIED, failed=True)]
    return [call]


def _piece(part: Fields) -> Piece:
    kind = part.need("type", str)
    if kind.startswith(_NOT_FOR_THE_MODEL):
        return None
    if part.get("providerExecuted"):
        return opaque(NAME, "server tool", part)
    if kind == "tool-call":
        call_id, name = part.need("toolCallId", str), part.need("toolName", str)
        signature = _option(part, "google.thoughtSignature") or _option(part, "vertex.thoughtSignature")
        return pieces.call(call_id, name, part.get("input", part.get("args", part.get("rawInput"))), signature)
    return _result(part) if kind == "tool-result" else _part(part)


def _part(part: Fields) -> Part:
    match kind := part.need("type", str):
        case "text":
            return text_part(part.need("text", str))
        case "reasoning":
            return _reasoning(part)
        case "image" | "file" | "media" | "image-data" | "image-url" | "file-data" | "file-url":
            source = part.get("image") or part.get("data") or part.get("url")
            source = (source.get("data") or source.get("url") or source) if isinstance(source, dict) else source
            if not isinstance(source, str | dict):
                raise Unreadable("image" if kind == "image" else "data", "must be base64 or a URL")
            media_type = part.optional("mediaType", str) or ("image" if kind.startswith("image") else "")
            if isinstance(source, str):
                return pieces.media(source, media_type, part.optional("filename", str))
            return text_part(text) if isinstance(text := source.get("text"), str) else opaque(NAME, "file", part)
    return opaque(NAME, kind, part)


def _reasoning(part: Fields) -> Part:
    if data := _option(part, "anthropic.redactedData") or _option(part, "bedrock.redactedData"):
        return {"type": "redacted_thinking", "data": data}
    text = part.optional("text", str) or ""
    for path in ("anthropic.signature", "bedrock.signature", "google.thoughtSignature"):
        if signature := _option(part, path):
            return pieces.reasoning(text, path, signature)
    encrypted = _option(part, "openai.reasoningEncryptedContent")
    return pieces.reasoning(text, "openai", encrypted, _option(part, "openai.itemId"))


def _result(part: Fields) -> Message:
    call_id, kind, value = part.need("toolCallId", str), lookup(part, "output.type"), lookup(part, "output.value")
    if kind == "content":
        return pieces.result(call_id, part.each("output.value", _part))
    if kind == "execution-denied":
        return pieces.result(call_id, part.optional("output.reason", str) or _DENIED, failed=True)
    if kind not in ("text", "json", "error-text", "error-json"):
        return pieces.result(call_id, as_text(part.get("output", part.get("result"))), failed=bool(part.get("isError")))
    return pieces.result(call_id, as_text(value), failed=kind.startswith("error"))


def _option(part: Fields, path: str) -> str | None:
    places = ("providerOptions", "providerMetadata", "callProviderMetadata")
    return next((value for place in places if isinstance(value := lookup(part, f"{place}.{path}"), str)), None)
