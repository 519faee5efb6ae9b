"""What every reader turns a message's blocks into: parts, calls and results, and then messages made of those."""

from collections.abc import Iterable, Mapping
from typing import Any

from ctxstream.processors.formats.reading.fields import Unreadable, rest
from ctxstream.processors.messages.message import SYSTEM_ROLES, Content, Message, Origin, ToolCall, arguments_text
from ctxstream.processors.messages.parts import BLOCK, CALL_SLOT, NATIVE, Media, Part

Piece = Part | ToolCall | Message | None
"""A block is read as a part, a call, a tool's result, or nothing that a model sees."""
UNSIGNED = ""
"""The format of reasoning that is only text. It goes to models that ask for `reasoning_content`."""


def media(source: str, media_type: str, name: str | None = None) -> Part:
    return Media.at(source, media_type, name).to_part()


def opaque(format: str, kind: str, block: Mapping[str, Any]) -> Part:
    """Make a part for a block that only this format can take back."""
    return {"type": BLOCK, "format": format, "kind": kind, "block": dict(block)}


def with_native(part: Part, format: str, fields: Mapping[str, Any]) -> Part:
    """Add fields to the part that go back to this format alone."""
    return part | {NATIVE: {format: fields}} if fields else part


def with_cache_mark(pieces: list[Piece], mark: Mapping[str, Any]) -> list[Piece]:
    """Put a framework's mark for Claude's cache on the last of the pieces."""
    if not pieces or (last := pieces[-1]) is None:
        return pieces
    marked = {"cache_control": mark}
    last = last | marked if isinstance(last, dict) else last.replace(native={**last.native, "anthropic": marked})
    return [*pieces[:-1], last]


def reasoning(text: str, provider: str = "", signature: object = None, item_id: object = None) -> Part:
    """Make the part that the provider's own format would give for reasoning that a framework has stored."""
    if isinstance(signature, str) and signature:
        if provider.startswith(("anthropic", "bedrock", "amazon")):
            return {"type": "thinking", "thinking": text, "signature": signature}
        if provider.startswith(("google", "vertex")):
            return opaque("gemini", "reasoning", {"text": text, "thought": True, "thoughtSignature": signature})
        if provider.startswith(("openai", "azure")) and isinstance(item_id, str):
            summary = [{"type": "summary_text", "text": text}] if text else []
            item = {"type": "reasoning", "id": item_id, "summary": summary, "encrypted_content": signature}
            return reasoning_item(item)
    return opaque(UNSIGNED, "reasoning", {"text": text})


def reasoning_item(item: Mapping[str, Any]) -> Part:
    return opaque("openai_responses", "reasoning", {"summary": []} | rest(item))


def call(call_id: str | None, name: str, arguments: Any, signature: str | None = None) -> ToolCall:
    """Make a call. Gemini's thought signature is held as its Chat Completions endpoint writes it."""
    made = ToolCall(call_id or "", name, arguments_text(arguments))
    signed = {"extra_content": {"google": {"thought_signature": signature}}}
    return made.replace(extra=signed, native={"gemini": {}}) if signature else made


def result(
    call_id: str | None, content: Content, name: str | None = None, failed: bool = False, native: Mapping[str, Any] = {}
) -> Message:
    content = _simplest(content) if isinstance(content, list) else content
    return Message("tool", content, (), call_id or "", name, {"is_error": True} if failed else {}, native=native)


def messages(role: str, pieces: Iterable[Piece], origin: Origin, **fields: Any) -> list[Message]:
    """Make a message of this role, and one for each result. Results follow an assistant, and precede others."""
    parts: list[Part] = []
    calls: list[ToolCall] = []
    results: list[Message] = []
    for piece in pieces:
        if isinstance(piece, ToolCall):
            calls.append(piece if piece.id else piece.replace(id=made_up_id(origin, len(calls))))
            parts.append({"type": CALL_SLOT})
        elif isinstance(piece, Message):
            results.append(piece.replace(origin=origin.replace(kind="tool")))
        elif piece is not None:
            parts.append(piece)
    if calls and role != "assistant":
        raise Unreadable("role", "only the model's message can call a tool")
    while parts and parts[-1]["type"] == CALL_SLOT:
        parts.pop()
    if results and not parts and not calls:
        return results
    role = "user" if role == "tool" else role
    own = Message(role, _simplest(parts), tuple(calls), origin=origin_for(role, origin), **fields)
    return [own, *results] if role == "assistant" else [*results, own]


def made_up_id(origin: Origin, index: int) -> str:
    """Make an id for a call that came without one. Its result finds it by the tool's name."""
    return f"call_{origin.position}_{index}"


def origin_for(role: str, origin: Origin) -> Origin:
    """Return the origin of one of the messages that a stored one holds."""
    return origin if origin.kind == "head" and role in SYSTEM_ROLES else origin.replace(kind=role)


def _simplest(parts: list[Part]) -> Content:
    is_plain_text = len(parts) == 1 and parts[0]["type"] == "text" and len(parts[0]) == 2
    return parts[0]["text"] if is_plain_text else parts or None
