"""Write Chat Completions messages from the pieces that apps store: text, media, reasoning, and calls with results."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ctxstream.processors.messages.parts import Media, text_part
from ctxstream.replay.files.readers.base import JsonObject
from ctxstream.replay.files.readers.shapes import dated, tool_call


class Thought(NamedTuple):
    text: str
    signature: str | None = None
    """Only Claude's signatures are kept, since Claude must be sent its reasoning again."""


class Call(NamedTuple):
    id: str
    name: str
    arguments: Any
    is_parallel: bool = False
    """Such a call was made together with the one before it, though that one's result is stored between them."""


class ToolOutput(NamedTuple):
    call_id: str
    content: Iterable[str | JsonObject | None]
    failed: bool = False
    at: Any = None


Piece = str | JsonObject | Thought | Call | ToolOutput | None
"""An object is a content part. None and empty text stand for nothing."""


def messages_of(role: str, pieces: Iterable[Piece], at: Any = None) -> Iterator[JsonObject]:
    """Apps store a whole run as one answer. What the model says after a result is a message of its own."""
    said: list[Piece] = []
    results: list[JsonObject] = []
    for piece in filter(None, pieces):
        if isinstance(piece, ToolOutput):
            message = {"role": "tool", "tool_call_id": piece.call_id, "content": _content(piece.content) or ""}
            results.append(dated(message | ({"is_error": True} if piece.failed else {}), piece.at or at))
            continue
        if results and not (isinstance(piece, Call) and piece.is_parallel):
            yield from (*_message(role, said, at), *results)
            said, at, results = [], results[-1].get("created_at"), []
        said.append(piece)
    yield from (*_message(role, said, at), *results)


def attachment(source: str | None, media_type: str | None, name: str | None = None, text: Any = "") -> str | JsonObject:
    """Make a part of a file's text, or else of its URL. One that stayed on the app's disk gets a short note."""
    if text:
        return f"{name}:\n{text}"
    if source and source.startswith(("data:", "http://", "https://")):
        return Media.at(source, media_type or "", name).to_part()
    return f"({name or Media(media_type or '').kind} not shown)"


def _message(role: str, pieces: list[Piece], at: Any) -> Iterator[JsonObject]:
    thoughts = [one for one in pieces if isinstance(one, Thought)]
    signed = [{"type": "thinking", "thinking": text, "signature": mark} for text, mark in thoughts if mark]
    message = {"role": role, "content": _content([*signed, *(one for one in pieces if not isinstance(one, tuple))])}
    if calls := [tool_call(one.id, one.name, one.arguments) for one in pieces if isinstance(one, Call)]:
        message["tool_calls"] = calls
    if reasoning := "\n\n".join(text for text, mark in thoughts if text and not mark):
        message["reasoning_content"] = reasoning
    if message["content"] or calls:
        yield dated(message, at)


def _content(pieces: Iterable[str | JsonObject | None]) -> Any:
    parts = list(filter(None, pieces))
    if len(texts := [one for one in parts if isinstance(one, str)]) == len(parts):
        return "\n\n".join(texts) or None
    return [text_part(one) if isinstance(one, str) else one for one in parts]
