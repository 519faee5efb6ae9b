"""A session's messages as they were sent. They are held as JSON bytes, so no processor can change them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import orjson
from pydantic import BaseModel, ValidationError

from ctxstream.processors.errors import InvalidMessage
from ctxstream.processors.formats import format_of
from ctxstream.processors.messages.stored import StoredMessage
from ctxstream.processors.settings.validation import describe


class History:
    """An immutable sequence with cheap appends: a history and its extensions share one list."""

    __slots__ = ("_length", "_messages", "size")

    def __init__(self, messages: Iterable[StoredMessage] = ()) -> None:
        self._messages = list(messages)
        self._length = len(self._messages)
        self.size = sum(len(message.body) for message in self._messages)

    @classmethod
    def of(cls, messages: Iterable[Any]) -> "History":
        """A history of these messages, in any form that `add` takes."""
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
        """The newest message, as stored."""
        return self._messages[self._length - 1] if self._length else None

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[StoredMessage]:
        return islice(self._messages, self._length)

    def __reversed__(self) -> Iterator[StoredMessage]:
        return (self._messages[index] for index in range(self._length - 1, -1, -1))


def _validated(message: Any, place: str) -> Mapping[str, Any]:
    fields = message.model_dump(mode="json", exclude_none=True) if isinstance(message, BaseModel) else message
    try:
        format_of(fields if isinstance(fields, dict) else {}).shape.validate_python(fields)
    except ValidationError as error:
        raise InvalidMessage("; ".join(describe(error, under=place)[:3])) from None
    return dict(fields)
