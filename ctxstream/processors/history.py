"""A session's messages as they were sent. They are held as JSON bytes, so no processor can change them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import orjson
from pydantic import BaseModel, TypeAdapter, ValidationError

from ctxstream.processors.errors import InvalidMessage
from ctxstream.processors.messages import SYSTEM_ROLES
from ctxstream.processors.schema import MessageShape
from ctxstream.processors.validation import describe

_MESSAGE = TypeAdapter(MessageShape)


class StoredMessage(NamedTuple):
    position: int
    id: str
    at: int | None
    kind: str
    """The role, or `head` for the system messages that open the history."""
    pinned: bool
    body: bytes

    @classmethod
    def of(
        cls, fields: Mapping[str, Any], position: int, default_id: str, at: int | None, opens: bool
    ) -> "StoredMessage":
        """`fields` is already validated. `opens` says that only `head` messages come before this one."""
        kind = "head" if opens and fields["role"] in SYSTEM_ROLES else fields["role"]
        return cls(position, fields.get("id") or default_id, at, kind, bool(fields.get("pinned")), json_to_keep(fields))

    @property
    def permanent(self) -> bool:
        """Whether it stays verbatim however old it gets."""
        return self.pinned or self.kind == "head" or self.kind in SYSTEM_ROLES


class History:
    """An immutable sequence with cheap appends: a history and its extensions share one list."""

    __slots__ = ("_length", "_messages", "size")

    def __init__(self, messages: Iterable[StoredMessage] = ()) -> None:
        self._messages = list(messages)
        self._length = len(self._messages)
        self.size = sum(len(message.body) for message in self._messages)

    @classmethod
    def of(cls, messages: Iterable[Any]) -> "History":
        return cls().add(*messages)

    def add(self, *messages: Any, at: int | None = None) -> "History":
        """A longer history. Takes dicts in any supported format, or a provider SDK's message objects."""
        stored: list[StoredMessage] = []
        last = self.last
        for index, message in enumerate(messages):
            position = last.position + 1 if last else 0
            try:
                fields = _validated(message, f"messages.{index}")
                last = StoredMessage.of(fields, position, str(position), at, not last or last.kind == "head")
            except orjson.JSONEncodeError as error:
                raise InvalidMessage(f"messages.{index}: cannot be written as JSON: {error}") from None
            stored.append(last)
        return self.extend(stored)

    def extend(self, messages: Sequence[StoredMessage]) -> "History":
        start, end = self._length, self._length + len(messages)
        longer = object.__new__(History)
        longer._messages = shared = self._messages
        if len(shared) == start:
            shared.extend(messages)
        elif shared[start:end] != list(messages):
            longer._messages = [*shared[:start], *messages]
        longer._length, longer.size = end, self.size
        for message in messages:
            longer.size += len(message.body)
        return longer

    def added_since(self, earlier: "History") -> list[StoredMessage] | None:
        """The messages that follow `earlier`, or None if this history does not start with it."""
        start = earlier._length
        if start > self._length:
            return None
        if self._messages is not earlier._messages and self._messages[:start] != earlier._messages[:start]:
            return None
        return self._messages[start : self._length]

    @property
    def last(self) -> StoredMessage | None:
        return self._messages[self._length - 1] if self._length else None

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[StoredMessage]:
        return islice(self._messages, self._length)

    def __reversed__(self) -> Iterator[StoredMessage]:
        return (self._messages[index] for index in range(self._length - 1, -1, -1))


def json_to_keep(value: Any) -> bytes:
    """orjson returns its whole work buffer, a kilobyte or more. The copy holds only the bytes."""
    return bytes(memoryview(orjson.dumps(value)))


def _validated(message: Any, place: str) -> Mapping[str, Any]:
    fields = message.model_dump(mode="json", exclude_none=True) if isinstance(message, BaseModel) else message
    try:
        _MESSAGE.validate_python(fields)
    except ValidationError as error:
        raise InvalidMessage("; ".join(describe(error, under=place)[:3])) from None
    return dict(fields)
