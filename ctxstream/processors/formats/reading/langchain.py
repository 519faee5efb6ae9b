"""Read LangChain's messages: as objects, from `messages_to_dict`, or from `dumpd`."""

from typing import Any

from ctxstream.processors.formats.reading import chat, pieces
from ctxstream.processors.formats.reading.fields import Fields, Unreadable, as_text, lookup, rest
from ctxstream.processors.formats.reading.pieces import Piece, opaque, with_native
from ctxstream.processors.messages.message import Message, Origin, ToolCall
from ctxstream.processors.messages.parts import NATIVE, Part, image_part, text_part

NAME = "langchain"

_ROLES = {"human": "user", "ai": "assistant", "system": "system", "tool": "tool", "function": "tool", "chat": ""}
_REPEATED_CALLS = ("tool_use", "tool_call", "tool_call_chunk", "invalid_tool_call", "function_call")
_GEMINI_SIGNATURES = "additional_kwargs.__gemini_function_call_thought_signatures__"


def recognizes(fields: Fields) -> bool:
    if "lc" in fields and "kwargs" in fields:
        return True
    is_flat = "content" in fields and ("role" not in fields or "additional_kwargs" in fields)
    return _kind(fields.get("type")) in _ROLES and (isinstance(fields.get("data"), dict) or is_flat)


def id_of(fields: Fields) -> str | None:
    """Return the message's id. That of `dumpd`'s envelope names a class."""
    found = lookup(fields, "kwargs.id" if "lc" in fields else "data.id" if "data" in fields else "id")
    return found if isinstance(found, str) else None


def read(fields: Fields, origin: Origin) -> list[Message]:
    place = "kwargs" if "lc" in fields else "data" if "data" in fields else ""
    data = Fields(fields.need(place, dict)) if place else fields
    class_path = fields.get("id") if place == "kwargs" else None
    named = class_path[-1] if isinstance(class_path, list) and class_path else data.get("type", fields.get("type"))
    if (kind := _kind(named)) not in _ROLES:
        raise Unreadable("type", f"must be one of {', '.join(_ROLES)}")
    try:
        return _messages(_ROLES[kind] or data.role("user", "assistant", "system", "developer"), data, origin)
    except Unreadable as error:
        raise error.under(place) from None


def _kind(name: object) -> str:
    return str(name).removesuffix("Chunk").removesuffix("Message").lower()


def _messages(role: str, data: Fields, origin: Origin) -> list[Message]:
    name, content = data.optional("name", str), data.get("content")
    if isinstance(content, list):
        data = Fields(data, content=[text_part(one) if isinstance(one, str) else one for one in content])
    parts = [part for part in data.content(_part) if part and part != text_part("")]
    if role == "tool":
        answer = pieces.result(data.optional("tool_call_id", str), parts, name, data.get("status") == "error")
        return pieces.messages(role, [answer], origin)
    thought = data.optional("additional_kwargs.reasoning_content", str)
    found: list[Piece] = [pieces.reasoning(thought) if thought else None, *parts]
    return pieces.messages(role, found + list(_calls(data) if role == "assistant" else ()), origin, name=name)


def _calls(data: Fields) -> list[ToolCall]:
    def call(fields: Fields) -> ToolCall:
        call_id = fields.optional("id", str) or ""
        fields, signature = Fields(fields.optional("function", dict) or fields), signatures.get(call_id)
        name, arguments = fields.optional("name", str) or "", fields.get("args", fields.get("arguments"))
        return pieces.call(call_id, name, arguments, signature if isinstance(signature, str) else None)

    signatures = data.optional(_GEMINI_SIGNATURES, dict) or {}
    calls = [one for path in ("tool_calls", "invalid_tool_calls") if data.get(path) for one in data.each(path, call)]
    if not calls and lookup(data, "additional_kwargs.tool_calls"):
        return data.each("additional_kwargs.tool_calls", call)
    legacy = data.optional("additional_kwargs.function_call", dict)
    return calls or ([call(Fields(legacy))] if legacy else [])


def _part(given: dict[str, Any]) -> Part | None:
    """Read one of LangChain's own blocks, or one of whichever provider answered."""
    block = Fields(rest(given, "index", NATIVE))
    match block:
        case {"type": "text"} | {"text": _} if block.get("type", "text") in ("text", "text-plain"):
            for_claude = {name: block[name] for name in ("cache_control", "citations") if block.get(name)}
            cited = {"annotations": block["annotations"]} if block.get("annotations") else {}
            return with_native(chat.read_block(text_part(block.need("text", str)) | for_claude), NAME, cited)
        case {"type": str(kind)} if kind in _REPEATED_CALLS:
            return None
        case {"type": "non_standard", "value": dict(value)}:
            return _part(value)
        case {"type": "image_url", "image_url": str(url) | {"url": str(url)}}:
            return dict(block) if isinstance(block["image_url"], dict) else image_part(url)
        case {"type": "thinking", "thinking": str(text)}:
            return pieces.reasoning(text, "anthropic", block.get("signature"))
        case {"type": "redacted_thinking", "data": str()} | {"type": "file", "file": dict()}:
            return dict(block)
        case {"type": "input_audio", "input_audio": dict()}:
            return dict(block)
        case {"type": "reasoning", "id": str(), "summary": list()}:
            return pieces.reasoning_item(block)
        case {"type": "reasoning"}:
            text = block.optional("reasoning", str) or ""
            if encrypted := lookup(block, "extras.encrypted_content"):
                return pieces.reasoning(text, "openai", encrypted, block.get("id"))
            return pieces.reasoning(text, "anthropic", lookup(block, "extras.signature"))
        case {"type": "reasoning_content", "reasoning_content": {"text": str(text)} as thought}:
            return pieces.reasoning(text, "bedrock", thought.get("signature"))
        case {"type": "image" | "file" | "audio" | "video" | "media" as kind} if "source" not in block:
            source = block.get("base64") or block.get("data") or block.get("url")
            media_type = block.optional("mime_type", str) or ("image" if kind == "image" else "")
            name = block.get("filename") or lookup(block, "extras.filename")
            if isinstance(source, str):
                return pieces.media(source, media_type, name and as_text(name))
            return opaque(NAME, "file", block)
        case {"type": "server_tool_call" | "server_tool_result"}:
            return opaque(NAME, "server tool", block)
        case {"type": str(kind)} if chat.is_anthropic_block(block) and kind not in ("thinking", "redacted_thinking"):
            return chat.read_block(dict(block))
    return opaque(NAME, as_text(block.get("type") or next(iter(block), "block")), block)
