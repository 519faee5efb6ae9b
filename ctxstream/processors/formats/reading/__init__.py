"""Recognize, check and read messages. A new format is a module with `recognizes` and `read`, and a line here."""

from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from ctxstream.processors.errors import InvalidMessage
from ctxstream.processors.formats.reading import (
    bedrock,
    chat,
    gemini,
    langchain,
    openai_responses,
    otel,
    pydantic_ai,
    vercel,
)
from ctxstream.processors.formats.reading.fields import Fields, Unreadable, objects_in
from ctxstream.processors.messages.json_text import hold
from ctxstream.processors.messages.message import SYSTEM_ROLES, Message, Origin
from ctxstream.processors.messages.schema import CommonShape, MessageShape
from ctxstream.processors.messages.sdk_objects import message_in
from ctxstream.processors.messages.stored import StoredMessage
from ctxstream.processors.settings.validation import describe

__all__ = ["READERS", "check", "is_message", "opens_with", "read", "read_new", "recognized", "stored_message"]


class Reader(NamedTuple):
    """A format in which messages arrive."""

    recognizes: Callable[[Fields], bool]
    """Says whether a message, which may be malformed, bears a mark of this format."""
    read: Callable[[Fields, Origin], list[Message]]
    """Returns at least one message: one for each result, one for each step, and one for the rest."""


READERS: dict[str, Reader] = {
    "pydantic_ai": Reader(pydantic_ai.recognizes, pydantic_ai.read),
    "langchain": Reader(langchain.recognizes, langchain.read),
    "gemini": Reader(gemini.recognizes, gemini.read),
    "otel": Reader(otel.recognizes, otel.read),
    "bedrock": Reader(bedrock.recognizes, bedrock.read),
    "openai_responses": Reader(openai_responses.recognizes, openai_responses.read),
    "vercel": Reader(vercel.recognizes, vercel.read),
    "anthropic": Reader(chat.is_anthropic, chat.read),
    "openai": Reader(chat.is_openai, chat.read),
}
"""The readers are tried in this order."""

_MAY_MIX = ("anthropic", "openai")
_OWN_IDS = {"langchain": langchain.id_of, "openai_responses": openai_responses.id_of}
_CHAT_SHAPE, _COMMON_SHAPE = TypeAdapter(MessageShape), TypeAdapter(CommonShape)
_CHAT_PARTS = ("text", "image_url")


def recognized(messages: Sequence[Any], named: str | None = None) -> list[tuple[Any, str | None]]:
    """Take each message out of any response around it, and find the format to store with it.

    One whose own format is in doubt, because of a type that is not known here, takes that of the others.
    """
    if not named and all(map(chat.is_plain, messages)):
        return list(zip(messages, repeat(None)))
    messages = list(map(message_in, messages))
    if named:
        return [(fields, named) for fields in messages]
    marks = list(map(_format_of, messages))
    common = found.pop() if len(found := set(marks) - {None}) == 1 else None
    return [(fields, _to_store(fields, mark, common)) for fields, mark in zip(messages, marks, strict=True)]


def is_message(value: Any) -> bool:
    """Say whether a value looks like a message in some format, valid or not."""
    return isinstance(value, dict) and ("role" in value or _format_of(value) is not None)


def check(fields: Any, format: str | None, place: str) -> None:
    """Raise `InvalidMessage` unless the message can be read. `place` starts the name of the field at fault."""
    try:
        if format in (None, *_MAY_MIX) or not isinstance(fields, dict):
            _CHAT_SHAPE.validate_python(fields)
            chat.refuse_misplaced_content(fields)
        else:
            _COMMON_SHAPE.validate_python({**fields, "id": _id_of(fields, format)})
            read_new(fields, format)
    except ValidationError as error:
        raise InvalidMessage("; ".join(describe(error, under=place)[:3])) from None
    except Unreadable as error:
        raise InvalidMessage(f"{error.under(place)}{f' (read as {format})' if format else ''}") from None


def stored_message(
    fields: Fields, format: str | None, position: int, default_id: str, at: int | None, opens: bool
) -> StoredMessage:
    """`fields` has passed `check`. `opens` says that only system messages come before this one."""
    first = kind = str(fields.get("role"))
    pinned = bool(fields.get("pinned"))
    if format:
        messages = read_new(fields, format)
        roles, pinned = [one.role for one in messages], pinned or messages[0].origin.pinned
        first, kind = roles[0], "assistant" if "assistant" in roles else "user" if "user" in roles else roles[-1]
    if opens and first in SYSTEM_ROLES and not (format and pinned):
        kind = "head"
    return StoredMessage(position, _id_of(fields, format) or default_id, at, kind, pinned, hold(fields), format)


def opens_with(last: StoredMessage | None) -> bool:
    """Say whether a history that ends with this message holds only system messages."""
    return not last or (last.kind == "head" and (not last.format or read(last)[-1].role in SYSTEM_ROLES))


def read(stored: StoredMessage) -> list[Message]:
    """Read a stored message for processors. One that holds several tool results or steps gives several messages."""
    fields = stored.fields()
    return read_new(fields, stored.format, stored.origin(fields))


def read_new(fields: Fields, format: str | None, origin: Origin = Origin()) -> list[Message]:  # noqa: B008
    """Read a message that has passed `check` but is not stored."""
    if format not in (None, *_MAY_MIX):
        return READERS[str(format)].read(fields, origin)
    if type(fields.get("content")) is not list and not chat.system_options(fields):
        return chat.read_openai(fields, origin)
    messages, format = chat.read(fields, origin), format or _format_of(fields, _MAY_MIX)
    # Their parts look alike, so the message says whose they are.
    return [one._replace(native={format: {}, **one.native}) for one in messages] if format else messages


def _format_of(fields: Any, among: Sequence[str] = tuple(READERS)) -> str | None:
    if not isinstance(fields, dict) or chat.is_plain(fields):
        return None
    return next((name for name in among if READERS[name].recognizes(fields)), None)


def _to_store(fields: Any, mark: str | None, common: str | None) -> str | None:
    if not isinstance(fields, dict) or mark not in (None, *_MAY_MIX):
        return mark
    if chat.has_rare_calls(fields):
        return "openai"
    if mark is None and common == "openai_responses" and "type" in fields and "role" not in fields:
        return common
    is_new = mark is None and any(part.get("type") not in _CHAT_PARTS for part in objects_in(fields.get("content")))
    return common if is_new and common in _MAY_MIX else None


def _id_of(fields: Fields, format: str | None) -> str | None:
    return _OWN_IDS[format](fields) if format in _OWN_IDS else fields.get("id")
