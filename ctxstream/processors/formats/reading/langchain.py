"""Read LangChain's messages: as objects, from `messages_to_dict`, or from `dumpd`."""

from typing import Any

from ctxstream.processors.formats.reading import chat, gemini, openai_responses
from ctxstream.processors.formats.reading.fields import (
    Fields,
    Piece,
    Unreadable,
    as_text,
    each,
    lookup,
    messages_from,
    need,
    optional,
    reasoning,
    rest,
    result,
    role_of,
    text_or_each,
    with_native,
)
from ctxstream.processors.messages.media import Media
from ctxstream.processors.messages.message import (
    NATIVE,
    Message,
    Origin,
    Part,
    ToolCall,
    arguments_text,
    image_part,
    opaque,
    text_part,
)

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
    found = lookup(fields, f"{_place(fields)}id")
    return found if isinstance(found, str) else None


def read(fields: Fields, origin: Origin) -> list[Message]:
    place = _place(fields).removesuffix(".")
    data = need(fields, place, dict) if place else fields
    class_path = fields.get("id") if place == "kwargs" else None
    named = class_path[-1] if isinstance(class_path, list) and class_path else data.get("type", fields.get("type"))
    kind = _kind(named)
    if kind not in _ROLES:
        raise Unreadable("type", f"must be one of {', '.join(_ROLES)}")
    try:
        return _messages(_ROLES[kind] or role_of(data, "user", "assistant", "system", "developer"), data, origin)
    except Unreadable as error:
        raise (error.under(place) if place else error) from None


def _place(fields: Fields) -> str:
    return "kwargs." if "lc" in fields else "data." if "data" in fields else ""


def _kind(name: object) -> str:
    return str(name).removesuffix("Chunk").removesuffix("Message").lower()


def _messages(role: str, data: Fields, origin: Origin) -> list[Message]:
    name, content = optional(data, "name", str), data.get("content")
    if isinstance(content, list):
        data = {**data, "content": [text_part(one) if isinstance(one, str) else one for one in content]}
    parts = [part for part in text_or_each(data, "content", _part) if part and part != text_part("")]
    if role == "tool":
        answer = result(optional(data, "tool_call_id", str), parts, name, data.get("status") == "error")
        return messages_from(role, [answer], origin)
    thought = optional(data, "additional_kwargs.reasoning_content", str)
    pieces: list[Piece] = [reasoning(thought) if thought else None, *parts]
    return messages_from(role, pieces + list(_calls(data) if role == "assistant" else ()), origin, name=name)


def _calls(data: Fields) -> list[ToolCall]:
    def call(fields: dict[str, Any]) -> ToolCall:
        call_id = optional(fields, "id", str) or ""
        fields = optional(fields, "function", dict) or fields
        arguments = arguments_text(fields.get("args", fields.get("arguments")))
        extra = gemini.signed(signature if isinstance(signature := signatures.get(call_id), str) else None)
        native: dict[str, Any] = {gemini.NAME: {}} if extra else {}
        return ToolCall(call_id, optional(fields, "name", str) or "", arguments, extra, native=native)

    signatures = optional(data, _GEMINI_SIGNATURES, dict) or {}
    calls = [one for path in ("tool_calls", "invalid_tool_calls") if data.get(path) for one in each(data, path, call)]
    if not calls and lookup(data, "additional_kwargs.tool_calls"):
        return each(data, "additional_kwargs.tool_calls", call)
    legacy = optional(data, "additional_kwargs.function_call", dict)
    return calls or ([call(legacy)] if legacy else [])


def _part(block: dict[str, Any]) -> Part | None:
    """Content is LangChain's own blocks, or those of whichever provider answered."""
    block = rest(block, "index", NATIVE)
    match block:
        case {"type": "text"} | {"text": _} if block.get("type", "text") in ("text", "text-plain"):
            for_claude = {name: block[name] for name in ("cache_control", "citations") if block.get(name)}
            cited = {"annotations": block["annotations"]} if block.get("annotations") else {}
            return with_native(chat.read_block(text_part(need(block, "text", str)) | for_claude), NAME, cited)
        case {"type": str(kind)} if kind in _REPEATED_CALLS:
            return None
        case {"type": "non_standard", "value": dict(value)}:
            return _part(value)
        case {"type": "image_url", "image_url": str(url) | {"url": str(url)}}:
            return block if isinstance(block["image_url"], dict) else image_part(url)
        case {"type": "thinking", "thinking": str(text)}:
            return reasoning(text, "anthropic", block.get("signature"))
        case {"type": "redacted_thinking", "data": str()} | {"type": "file", "file": dict()}:
            return block
        case {"type": "input_audio", "input_audio": dict()}:
            return block
        case {"type": "reasoning", "id": str(), "summary": list()}:
            return openai_responses.reasoning(block)
        case {"type": "reasoning"}:
            text = optional(block, "reasoning", str) or ""
            if encrypted := lookup(block, "extras.encrypted_content"):
                return reasoning(text, "openai", encrypted, block.get("id"))
            return reasoning(text, "anthropic", lookup(block, "extras.signature"))
        case {"type": "reasoning_content", "reasoning_content": {"text": str(text)} as thought}:
            return reasoning(text, "bedrock", thought.get("signature"))
        case {"type": "image" | "file" | "audio" | "video" | "media" as kind} if "source" not in block:
            source = block.get("base64") or block.get("data") or block.get("url")
            media_type = optional(block, "mime_type", str) or ("image" if kind == "image" else "")
            name = block.get("filename") or lookup(block, "extras.filename")
            if isinstance(source, str):
                return Media.at(source, media_type, name and as_text(name)).to_part()
            return opaque(NAME, "file", block)
        case {"type": "server_tool_call" | "server_tool_result"}:
            return opaque(NAME, "server tool", block)
        case {"type": str(kind)} if chat.is_own_block(block) and kind not in ("thinking", "redacted_thinking"):
            return chat.read_block(block)
    return opaque(NAME, as_text(block.get("type") or next(iter(block), "block")), block)
