"""The messages around the conversation: the head, the preface and the tail."""

from collections.abc import Iterable
from itertools import takewhile

from msgspec import Struct

from ctxstream.processors.formats.base import Format
from ctxstream.processors.ledger.entry import NOTHING
from ctxstream.processors.ledger.ledger import RenderedSurroundings
from ctxstream.processors.messages.message import Message
from ctxstream.processors.plugin.base import opens_request
from ctxstream.processors.plugin.context import common_prefix
from ctxstream.processors.tokens.known import KnownCounts

_PLACES = ("head", "preface", "tail")


class Surroundings(Struct, frozen=True, dict=True):
    """What providers wrote is held without the turn's time, so that it compares equal from turn to turn."""

    messages: tuple[Message, ...]
    repairs_ends: bool = False

    @classmethod
    def of(cls, messages: Iterable[Message], repairs_ends: bool) -> "Surroundings":
        return cls(tuple(_dated(messages, None)), repairs_ends)

    def at(self, now: int | None) -> list[Message]:
        return _dated(self.messages, now)

    def around(self, conversation: list[Message], now: int | None) -> list[Message]:
        """Return all messages, in the order of the request."""
        before, tail = _without_tail(self.at(now))
        messages = before + conversation
        if tail:
            questions = (index for index in reversed(range(len(messages))) if messages[index].origin.kind == "user")
            place = next(questions, len(messages))
            messages[place:place] = tail
        return messages

    def rendered(self, target: Format, known: KnownCounts | None) -> RenderedSurroundings:
        """Render the three places, once: surroundings do not outlast a change of target."""
        kept: dict[str, RenderedSurroundings] = self.__dict__
        if not kept:
            head = tuple(takewhile(opens_request, self.messages))
            places = _without_tail(self.messages[len(head) :])
            preface, tail = (target.rendered(tuple(one), known) if one else NOTHING for one in places)
            kept["places"] = RenderedSurroundings(self.repairs_ends, target.rendered(head, known, True), preface, tail)
        return kept["places"]


class SurroundingsChange(Struct, frozen=True):
    """Records what some processors last did to the surroundings, and what that depended on."""

    given: Surroundings
    text: str | None
    reads_time: bool
    now: int | None
    output: Surroundings
    counters: dict[int, dict[str, int]]
    """What each processor counted, by its index."""


def split(messages: list[Message], earlier: list[Message]) -> tuple[list[Message], list[Message]]:
    """Part the surroundings from the conversation. What matches the `earlier` conversation holds no tail."""
    before = list(takewhile(lambda message: message.origin.position < 0 or message.origin.kind == "head", messages))
    del messages[: len(before)]
    same = common_prefix(earlier, messages)
    messages[same:], tail = _without_tail(messages[same:])
    return before + tail, messages


def _without_tail(messages: Iterable[Message]) -> tuple[list[Message], list[Message]]:
    parts: tuple[list[Message], list[Message]] = [], []
    for message in messages:
        parts[message.origin.kind == "tail"].append(message)
    return parts


def _dated(messages: Iterable[Message], at: int | None) -> list[Message]:
    return [
        one.replace(origin=one.origin.replace(at=at)) if one.origin.id in _PLACES and one.origin.position < 0 else one
        for one in messages
    ]
