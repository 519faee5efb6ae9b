"""Recognize, check and read messages. A new format is a module with `recognizes` and `read`, and a line here."""

from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import repeat
from typing import Any, Protocol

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
from ctxstream.processors.messages.json_text import hold, value_of
from ctxstream.processors.messages.message import SYSTEM_ROLES, Message, Origin, StoredMessage
from ctxstream.processors.messages.schema import CommonShape, MessageShape
from ctxstream.processors.messages.sdk_objects import message_in
from ctxstream.processors.settings.validation import describe


class Reader(Protocol):
    """A module that reads one format."""

    NAME: str

    def recognizes(self, fields: Fields) -> bool:
        """Say whether a message, which may be malformed, bears a mark of this format."""

    def read(self, fields: Fields, origin: Origin) -> list[Message]:
        """Return a message for each result, one for each step, and one for the rest. Raises `Unreadable`."""


_IN_ORDER: tuple[Reader, ...] = (pydantic_ai, langchain, gemini, otel, bedrock, openai_responses, vercel)
"""These are tried first. `chat` then reads `anthropic` and `openai`, which may mix."""
_READERS = {reader.NAME: reader for reader in _IN_ORDER}

_OWN_IDS = {langchain.NAME: langchain.id_of, openai_responses.NAME: openai_responses.id_of}
_CHAT_SHAPE, _COMMON_SHAPE = TypeAdapter(MessageShape).validator, TypeAdapter(CommonShape).validator
_CHAT_PARTS = ("text", "image_url")
_LATEST_SECONDS = 1e11  # Larger times are in milliseconds.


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
        if format in _READERS and isinstance(fields, dict):
            _COMMON_SHAPE.validate_python({**fields, "id": _id_of(fields, format)})
            read_new(fields, format)
        else:
            _CHAT_SHAPE.validate_python(fields)
            chat.refuse_misplaced_content(fields)
    except ValidationError as error:
        raise InvalidMessage("; ".join(describe(error, under=place)[:3])) from None
    except Unreadable as error:
        raise InvalidMessage(f"{error.under(place)}{f' (read as {format})' if format else ''}") from None


def stored_message(
    fields: dict[str, Any], format: str | None, position: int, default_id: str, at: int | None, opens: bool
) -> StoredMessage:
    """Make a message that has passed `check` ready to store. `opens` says that only system messages precede it."""
    pinned = bool(fields.get("pinned"))
    if format:
        messages = read_new(fields, format)
        roles, own_id = [one.role for one in messages], _id_of(fields, format)
        pinned |= messages[0].origin.pinned
        first, kind = roles[0], "assistant" if "assistant" in roles else "user" if "user" in roles else roles[-1]
    else:
        first, kind, own_id = fields["role"], fields["role"], fields.get("id")
    if opens and first in SYSTEM_ROLES and not (format and pinned):
        kind = "head"
    return StoredMessage(position, own_id or default_id, at, kind, pinned, hold(fields), format)


def opens_with(last: StoredMessage | None) -> bool:
    """Say whether a history that ends with this message holds only system messages."""
    return not last or (last.kind == "head" and (not last.format or read(last)[-1].role in SYSTEM_ROLES))


def read(stored: StoredMessage) -> list[Message]:
    """Read a stored message for processors. One that holds several tool results or steps gives several messages."""
    fields = value_of(stored.json)
    at = stored.at if fields.get("created_at") is None else _created_at(fields["created_at"], stored.at)
    return read_new(fields, stored.format, Origin(stored.kind, stored.position, stored.id, at, stored.pinned))


def read_new(fields: Any, format: str | None, origin: Origin = Origin()) -> list[Message]:  # noqa: B008
    """Read a message that has passed `check` but is not stored."""
    return _READERS[format].read(Fields(fields), origin) if format in _READERS else chat.read(fields, origin, format)


def _format_of(fields: Any) -> str | None:
    if not isinstance(fields, dict) or chat.is_plain(fields):
        return None
    fields = Fields(fields)
    return next((reader.NAME for reader in _IN_ORDER if reader.recognizes(fields)), None) or chat.format_of(fields)


def _to_store(fields: Any, mark: str | None, common: str | None) -> str | None:
    if not isinstance(fields, dict) or mark in _READERS:
        return mark
    if chat.has_rare_calls(fields):
        return "openai"
    if mark is None and common == "openai_responses" and "type" in fields and "role" not in fields:
        return common
    is_new = mark is None and any(part.get("type") not in _CHAT_PARTS for part in objects_in(fields.get("content")))
    return common if is_new and common not in _READERS else None


def _id_of(fields: Any, format: str) -> str | None:
    return _OWN_IDS[format](fields) if format in _OWN_IDS else fields.get("id")


def _created_at(value: str | float, fallback: int | None) -> int | None:
    """Read a message's own time, which comes before the time of its arrival."""
    try:
        if isinstance(value, str):
            moment = datetime.fromisoformat(value)
            moment = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
        else:
            moment = datetime.fromtimestamp(value / 1000 if value > _LATEST_SECONDS else value, UTC)
    except (ValueError, OverflowError, OSError):
        return fallback
    return round(moment.timestamp() * 1000) if 1 < moment.year < 9999 else fallback
