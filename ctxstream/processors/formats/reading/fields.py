"""What the readers share: checked access to a message's fields, and building `Message`s from its pieces."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from ctxstream.processors.messages.json_text import dumps
from ctxstream.processors.messages.message import (
    CALL_SLOT,
    NATIVE,
    Content,
    Message,
    Origin,
    Part,
    ToolCall,
    opaque,
    text_part,
)

T = TypeVar("T")
Fields = Mapping[str, Any]
Piece = Part | ToolCall | Message | None
"""What a block is read as: a part, a call, a tool's result, or nothing that a model sees."""

_IN_WORDS = {str: "a string", dict: "an object", list: "a list", bool: "true or false"}


class Unreadable(ValueError):
    """A message does not fit its format. `field` is the path to the fault."""

    def __init__(self, field: str, reason: str) -> None:
        super().__init__(f"{field}: {reason}")
        self.field, self.reason = field, reason

    def under(self, place: str) -> "Unreadable":
        """Return the same fault, with a path that starts further out."""
        return Unreadable(f"{place}.{self.field}" if self.field else place, self.reason)


def lookup(fields: Any, path: str) -> Any:
    """Return the value at a dotted path, or None."""
    for name in path.split("."):
        fields = fields.get(name) if isinstance(fields, dict) else None
    return fields


def need(fields: Fields, path: str, kind: type[T]) -> T:
    """Return the value at a dotted path. Raises `Unreadable` unless it is of this kind."""
    if not isinstance(value := lookup(fields, path), kind):
        raise Unreadable(path, f"must be {_IN_WORDS[kind]}")
    return value


def optional(fields: Fields, path: str, kind: type[T]) -> T | None:
    """Do what `need` does, but allow the value to be null or missing."""
    return None if lookup(fields, path) is None else need(fields, path, kind)


def role_of(fields: Fields, *roles: str) -> str:
    """Return the message's role, which must be one of these."""
    if fields.get("role") not in roles:
        raise Unreadable("role", f"must be {', '.join(roles[:-1])} or {roles[-1]}")
    return str(fields["role"])


def each(fields: Fields, path: str, read: Callable[[dict[str, Any]], T]) -> list[T]:
    """Read every object in the list at this path."""
    values = []
    for index, item in enumerate(need(fields, path, list)):
        try:
            if not isinstance(item, dict):
                raise Unreadable("", "must be an object")
            values.append(read(item))
        except Unreadable as error:
            raise error.under(f"{path}.{index}") from None
    return values


def objects_in(value: Any) -> Iterator[dict[str, Any]]:
    """Yield the objects in what may be a list. Recognizing a message comes before any check of it."""
    return (item for item in value if isinstance(item, dict)) if isinstance(value, list) else iter(())


def rest(fields: Fields, *read: str) -> dict[str, Any]:
    """Return the other fields, less nulls. SDKs write nulls for absent fields, which APIs may refuse."""
    return {name: value for name, value in fields.items() if name not in read and value is not None}


def with_native(part: Part, format: str, fields: Fields) -> Part:
    """Add fields to the part that go back to this format alone."""
    return part | {NATIVE: {format: fields}} if fields else part


def with_cache_mark(pieces: list[Piece], mark: Fields) -> list[Piece]:
    """Put a framework's mark for Claude's cache on the last of the pieces."""
    if not pieces or (last := pieces[-1]) is None:
        return pieces
    marked = {"cache_control": mark}
    return [
        *pieces[:-1],
        last | marked if isinstance(last, dict) else last._replace(native={**last.native, "anthropic": marked}),
    ]


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else dumps(value).decode()


def made_up_id(origin: Origin, index: int) -> str:
    """Make an id for a call that came without one. Its result finds it by the tool's name."""
    return f"call_{origin.position}_{index}"


def result(
    call_id: str | None, content: Content, name: str | None = None, failed: bool = False, native: Mapping[str, Any] = {}
) -> Message:
    """Make a tool's result, for `messages_from`."""
    content = _simplest(content) if isinstance(content, list) else content
    return Message("tool", content, (), call_id or "", name, {"is_error": True} if failed else {}, native=native)


def messages_from(role: str, pieces: Iterable[Piece], origin: Origin, **fields: Any) -> list[Message]:
    """Make a message of this role, and one for each result. Results follow an assistant, and precede others."""
    parts: list[Part] = []
    calls: list[ToolCall] = []
    results: list[Message] = []
    for piece in pieces:
        if isinstance(piece, ToolCall):
            calls.append(piece if piece.id else piece._replace(id=made_up_id(origin, len(calls))))
            parts.append({"type": CALL_SLOT})
        elif isinstance(piece, Message):
            results.append(piece._replace(origin=origin._replace(kind="tool")))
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


def origin_for(role: str, origin: Origin) -> Origin:
    """Return the origin of one of the messages that a stored one holds."""
    return origin if origin.kind == "head" and role in ("system", "developer") else origin._replace(kind=role)


def text_or_each(fields: Fields, path: str, read: Callable[[dict[str, Any]], T]) -> list[T | Part]:
    """Read content that is either a string or a list of objects."""
    content = lookup(fields, path)
    if not isinstance(content, str | list):
        raise Unreadable(path, "must be a string or a list")
    return [text_part(content)] if isinstance(content, str) else list(each(fields, path, read))


def _simplest(parts: list[Part]) -> Content:
    is_plain_text = len(parts) == 1 and parts[0]["type"] == "text" and len(parts[0]) == 2
    return parts[0]["text"] if is_plain_text else parts or None


UNSIGNED = ""
"""The format of reasoning that is only text. It goes to models that ask for `reasoning_content`."""


def reasoning(text: str, provider: str = "", signature: object = None, item_id: object = None) -> Part:
    """Make the part that the issuer's own format would give."""
    if isinstance(signature, str) and signature:
        if provider.startswith(("anthropic", "bedrock", "amazon")):
            return {"type": "thinking", "thinking": text, "signature": signature}
        if provider.startswith(("google", "vertex")):
            return opaque("gemini", "reasoning", {"text": text, "thought": True, "thoughtSignature": signature})
        if provider.startswith(("openai", "azure")) and isinstance(item_id, str):
            summary = [{"type": "summary_text", "text": text}] if text else []
            item = {"summary": summary, "type": "reasoning", "id": item_id, "encrypted_content": signature}
            return opaque("openai_responses", "reasoning", item)
    return opaque(UNSIGNED, "reasoning", {"text": text})
