"""A framework's messages as they were read for a conversation's last call, so that the next reads only what changed."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import is_dataclass
from datetime import date
from itertools import compress, count, dropwhile, takewhile
from operator import itemgetter, ne
from typing import Any, NamedTuple

from ctxstream.adapters.request import RequestReader
from ctxstream.processors.formats.reading import check, read_new
from ctxstream.processors.messages.json_text import JsonObject, dumps
from ctxstream.processors.messages.message import SYSTEM_ROLES, Message
from ctxstream.processors.plugin.mask import Mask
from ctxstream.processors.settings.tools import HISTORY_TOOL
from ctxstream.streams.client.sync import WholeHistory
from ctxstream.streams.session.sync import chained_ids, system_length

READ_HISTORY = itemgetter("name", "description", "parameters")(HISTORY_TOOL["function"])
STAND_IN = "ctxstream gives the model this result."
"""`read_history` returns this to the framework. The real answer is made anew for each request, and never stored."""

_COPIES_OF_TEXT, _BYTES_PER_MESSAGE = 3, 2500


class Framework(NamedTuple):
    """These say how a framework's messages are read, and how the rest of its calls is masked."""

    format: str
    said: Callable[[Any], JsonObject]
    """It returns a copy of a message, as JSON in `format` that reads as one message."""
    states: Callable[[Sequence[Any]], Iterable[Any]] = iter
    """It gives a quick view of each message's own values, which differs whenever what the message says does."""
    mask_rest: Callable[[Mask, Any], Any] = Mask.parameters

    def read(self, given: Any, index: int) -> tuple[JsonObject, Message]:
        """Return the message as JSON and as it reads. Raises `InvalidMessage`, which names its index."""
        check(fields := self.said(given), self.format, f"messages.{index}")
        return fields, read_new(fields, self.format)[0]


class _Original(NamedTuple):
    fields: JsonObject
    message: Message
    is_in_history: bool
    weight: int


class Transcript:
    """Only one call may use it at a time. `weight` is roughly how many bytes it takes."""

    def __init__(self, framework: Framework, requests: RequestReader | None, answers_reads: bool) -> None:
        self.requests, self.weight = requests, 0
        self._framework, self._answers_reads = framework, answers_reads
        self._originals: list[_Original] = []
        self._states: list[Any] = []
        # The session's history leaves out the system prompt, and the stand-ins for results of `read_history`.
        self._fields: list[JsonObject] = []
        self._roles: list[str] = []
        self._ids: list[str] = []

    def update(self, messages: Sequence[Any]) -> None:
        """Keep the messages up to the first that has changed, and read the others."""
        same = self._count_unchanged(messages)
        while len(self._originals) > same:
            self._drop_last()
        for index, state in enumerate(self._framework.states(messages[same:]), same):
            self._add(*self._framework.read(messages[index], index), state)

    def opening(self) -> list[str]:
        """Return the texts of the system messages that open the history, which join the agent's instructions."""
        return [message.text for message in takewhile(_is_system_text, (one.message for one in self._originals))]

    def history(self, settings: JsonObject) -> WholeHistory:
        """Return what the session must hold. It is valid until the next update."""
        head = list(takewhile(lambda one: not one.is_in_history, self._originals))[len(self.opening()) :]
        system = [one.fields for one in head if one.message.role in SYSTEM_ROLES]
        return WholeHistory(self._framework.format, settings, system, self._fields, self._roles, self._ids)

    def _count_unchanged(self, messages: Sequence[Any]) -> int:
        # This is the only work for an old message. It runs in C, and skips a string that is still the same object.
        for index in compress(count(), map(ne, self._states, self._framework.states(messages))):
            if self._framework.said(messages[index]) != self._originals[index].fields:
                return index
            [self._states[index]] = map(_snapshot, self._framework.states([messages[index]]))
        return min(len(self._states), len(messages))

    def _add(self, fields: JsonObject, message: Message, state: Any) -> None:
        last_id, format = self._ids[-1] if self._ids else "", self._framework.format
        is_stand_in = self._answers_reads and message.role == "tool" and message.text == STAND_IN
        is_system = not last_id and (_is_system_text(message) or system_length([(fields, format)]))
        weight, state = _COPIES_OF_TEXT * len(dumps(fields)) + _BYTES_PER_MESSAGE, _snapshot(state)
        if is_in_history := not (is_stand_in or is_system):
            self._ids += chained_ids([fields], last_id)
            self._fields.append(fields)
            self._roles.append(message.role)
        self._originals.append(_Original(fields, message, is_in_history, weight))
        self._states.append(state)
        self.weight += weight
        if self.requests:
            self.requests.add_original(message)

    def _drop_last(self) -> None:
        original = self._originals.pop()
        self._states.pop()
        self.weight -= original.weight
        if original.is_in_history:
            del self._ids[-1], self._fields[-1], self._roles[-1]
        if self.requests:
            self.requests.drop_last_original()


def id_at_second_answer(messages: Sequence[Any], framework: Framework) -> str | None:
    """Hash the history up to the start of the model's second answer, or return None if it has none."""
    opening: list[JsonObject] = []
    answers, was_answer = 0, False
    for fields, message in dropwhile(lambda read: _is_system_text(read[1]), map(framework.read, messages, count())):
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
