"""A session's messages as they were sent. No processor can change them."""

from collections.abc import Iterable, Iterator
from itertools import count, islice
from typing import Any, get_args

from ctxstream.processors.errors import InvalidMessage
from ctxstream.processors.formats.reading import check, opens_with, recognized, stored_message
from ctxstream.processors.messages.json_text import JsonError, checked_dumps, loads, weight_of
from ctxstream.processors.messages.message import StoredMessage
from ctxstream.processors.messages.schema import FormatName
from ctxstream.processors.messages.sdk_objects import plain


class History:
    """An immutable sequence with cheap appends: a history and its extensions share one list."""

    __slots__ = ("_extension", "_length", "_messages", "last", "size", "weight")

    def __init__(self, messages: Iterable[StoredMessage] = ()) -> None:
        self._messages = list(messages)
        self._length = len(self._messages)
        self._extension: tuple[list[StoredMessage], History] | None = None
        self.last = self._messages[-1] if self._messages else None
        bodies = [message.json for message in self._messages]
        self.size = sum(map(len, bodies))
        self.weight = sum(map(weight_of, bodies))
        """Roughly the bytes that its text takes in memory."""

    @classmethod
    def of(cls, messages: Iterable[Any], format: FormatName | None = None) -> "History":
        """Make a history of these messages, in any form that `add` takes."""
        return cls().add(*messages, format=format)

    def add(self, *messages: Any, at: int | None = None, format: FormatName | None = None) -> "History":
        """Return a longer history. It takes dicts or SDKs' objects, in the named format or any that is recognized."""
        if format is not None and format not in get_args(FormatName):
            raise InvalidMessage(f"format: must be one of {', '.join(get_args(FormatName))}")
        stored: list[StoredMessage] = []
        last = self.last
        for index, (fields, read_as) in enumerate(recognized(list(map(_as_json, messages, count())), format)):
            check(fields, read_as, f"messages.{index}")
            position = last.position + 1 if last else 0
            last = stored_message(fields, read_as, position, str(position), at, opens_with(last))
            stored.append(last)
        longer, self._extension = self.extend(stored), None
        return longer

    def extend(self, messages: Iterable[StoredMessage]) -> "History":
        """Return a longer history. A session asks for each twice, in its step and in its fold, and gets the same."""
        added = [*messages]
        if (known := self._extension) and known[0] == added:
            self._extension = None
            return known[1]
        longer = object.__new__(History)
        shared, size, weight, last = self._messages, self.size, self.weight, self.last
        if len(shared) == (start := self._length):
            shared += added
        elif shared[start : start + len(added)] != added:
            shared = shared[:start] + added
        for last in added:
            size += len(last.json)
            weight += weight_of(last.json)
        longer._messages, longer._length, longer.last = shared, start + len(added), last
        longer.size, longer.weight, longer._extension, self._extension = size, weight, None, (added, longer)
        return longer

    def added_since(self, earlier: "History") -> list[StoredMessage] | None:
        """Return the messages that follow `earlier`, or None if this history does not start with it."""
        own, start = self._messages, earlier._length
        if start <= self._length and (own is earlier._messages or own[:start] == earlier._messages[:start]):
            return own[start : self._length]
        return None

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[StoredMessage]:
        return islice(self._messages, self._length)

    def __reversed__(self) -> Iterator[StoredMessage]:
        return (self._messages[index] for index in range(self._length - 1, -1, -1))


def _as_json(message: Any, index: int) -> Any:
    """Convert the message to what a worker would get."""
    try:
        return loads(checked_dumps(plain(message)))
    except (JsonError, RecursionError) as error:
        raise InvalidMessage(f"messages.{index}: cannot be written as JSON: {error}") from None
