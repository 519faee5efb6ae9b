"""A framework's messages as they were read for a conversation's last call, so that the next reads only what changed."""

from collections.abc import Callable, Sequence
from dataclasses import is_dataclass
from datetime import date
from itertools import compress, count, dropwhile, takewhile
from operator import ne
from typing import Any, NamedTuple

from ctxstream.adapters.request import RequestReader, original_meaning
from ctxstream.processors.formats.reading import check, read_new
from ctxstream.processors.messages.json_text import dumps
from ctxstream.processors.messages.message import SYSTEM_ROLES, Message
from ctxstream.streams.client.sync import Json, WholeHistory
from ctxstream.streams.session.sync import chained_ids, system_length

STAND_IN = "ctxstream gives the model this result."
"""`read_history` returns this to the framework. The real answer is made anew for each request, and never stored."""

_COPIES_OF_TEXT, _BYTES_PER_MESSAGE = 3, 2500


class CallMessages(NamedTuple):
    """A call's messages, which are converted only on demand."""

    states: Sequence[Any]
    """Each is a quick view of a message's own values, which differs whenever what the message says does."""
    said: Callable[[int], Json]
    """It returns a copy of the message at an index, as JSON in `format` that reads as one message."""
    format: str

    def read(self, index: int) -> tuple[Json, Message]:
        """Raises `InvalidMessage`."""
        check(fields := self.said(index), self.format, f"messages.{index}")
        return fields, read_new(fields, self.format)[0]


class Transcript:
    """Each list has one item for each message. An id is empty if the session's history leaves that message out."""

    def __init__(self, target: str, answers_reads: bool) -> None:
        self.originals: list[Message] = []
        self.meanings: list[str] = []
        self.requests = RequestReader(target)
        self._target, self._answers_reads = target, answers_reads
        self._states: list[Any] = []
        self._fields: list[Json] = []
        self._roles: list[str] = []
        self._ids: list[str] = []
        self._sizes: list[int] = []

    @property
    def weight(self) -> int:
        """Roughly how many bytes it takes."""
        return _COPIES_OF_TEXT * sum(self._sizes) + _BYTES_PER_MESSAGE * len(self._sizes)

    def update(self, messages: CallMessages) -> None:
        """Keep the messages up to the first that has changed, and read the others."""
        same = self._count_unchanged(messages)
        for column in self._columns():
            del column[same:]
        last_id = next(filter(None, reversed(self._ids)), "")
        for index in range(same, len(messages.states)):
            fields, message = messages.read(index)
            is_stand_in = self._answers_reads and message.role == "tool" and message.text == STAND_IN
            is_system = not last_id and (_is_system_text(message) or system_length([(fields, messages.format)]))
            its_id = "" if is_stand_in or is_system else (last_id := chained_ids([fields], last_id)[0])
            state, meaning = _snapshot(messages.states[index]), original_meaning(message, self._target)
            row = message, meaning, state, fields, message.role, its_id, len(dumps(fields))
            for column, value in zip(self._columns(), row, strict=True):
                column.append(value)

    def opening(self) -> list[str]:
        """Return the texts of the system messages that open the history, which join the agent's instructions."""
        return [message.text for message in takewhile(_is_system_text, self.originals)]

    def history(self, format: str, settings: Json) -> WholeHistory:
        """Return what the session must hold. Later updates do not change it."""
        ids, head = self._ids, takewhile(lambda at: not self._ids[at], range(len(self.opening()), len(self._ids)))
        system = [self._fields[at] for at in head if self._roles[at] in SYSTEM_ROLES]
        messages, roles = list(compress(self._fields, ids)), list(compress(self._roles, ids))
        return WholeHistory(format, settings, system, messages, roles, list(filter(None, ids)))

    def _columns(self) -> Sequence[list[Any]]:
        return self.originals, self.meanings, self._states, self._fields, self._roles, self._ids, self._sizes

    def _count_unchanged(self, messages: CallMessages) -> int:
        # This is the only work for an old message. It runs in C, and skips a string that is still the same object.
        for index in compress(count(), map(ne, self._states, messages.states)):
            if messages.said(index) != self._fields[index]:
                return index
            self._states[index] = _snapshot(messages.states[index])
        return min(len(self._states), len(messages.states))


def id_at_second_answer(messages: CallMessages) -> str | None:
    """Hash the history up to the start of the model's second answer, or return None if it has none."""
    opening: list[Json] = []
    answers, was_answer = 0, False
    each = map(messages.read, range(len(messages.states)))
    for fields, message in dropwhile(lambda read: _is_system_text(read[1]), each):
        opening.append(fields)
        answers += message.role == "assistant" and not was_answer
        if answers == 2:
            return chained_ids(opening)[-1]
        was_answer = message.role == "assistant"
    return None


def _is_system_text(message: Message) -> bool:
    return message.role in SYSTEM_ROLES and all(part["type"] == "text" for part in message.parts)


def _snapshot(value: Any) -> Any:
    """Copy whatever could be changed in place. An unknown object's copy equals nothing, so it is read again."""
    if value is None or isinstance(value, str | bytes | int | float | date):
        return value
    if isinstance(value, dict):
        return {name: _snapshot(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_snapshot, value))
    if is_dataclass(value) and hasattr(value, "__dict__"):
        vars(copied := object.__new__(type(value))).update(_snapshot(vars(value)))
        return copied
    return object()
