"""Old exchanges that a session has not read, because a snapshot has their rendered bytes and their totals.

Most turns need no more than that. Code that does need them cannot get a wrong answer: any look at a frozen exchange
raises `Thaw`, and the turn is then done again on the whole history.
"""

from collections.abc import Sequence
from typing import NoReturn

from msgspec import Struct

from ctxstream.processors.formats.base import Rendered
from ctxstream.processors.messages.message import Message


class Thaw(BaseException):
    """A frozen exchange is needed. That is no failure, so a handler for `Exception` must not see it."""


def _thaw(*_: object) -> NoReturn:
    raise Thaw


class _Unread(Sequence[Message]):
    __getitem__ = __len__ = _thaw


UNREAD: Sequence[Message] = _Unread()
"""The messages of a frozen piece of a request."""


class Stretch(Struct, frozen=True, array_like=True):
    """What a request needs of the neighbouring exchanges whose messages have the positions `first` to `last`."""

    first: int
    last: int
    calls: list[tuple[str, str, int]]
    """Each call's own id, portable id and number, which later calls must not take again."""
    provider_ids: list[str]
    """The ids of items and server tools' calls that no later message has repeated."""
    body: bytes = b""
    """The JSON of the exchanges that are shown."""
    tokens: int = 0
    whole_tokens: int = 0
    tool_uses: int = 0


class Stretches(Struct, frozen=True):
    """The frozen parts of one history, which hold only for the plan that has this digest."""

    plan: bytes
    stretches: list[Stretch]


class Frozen:
    """Takes a stretch's place among a history's exchanges, and among a ledger's entries."""

    __getattr__ = _thaw

    def __init__(self, stretch: Stretch, view: object) -> None:
        self.stretch = stretch
        self.view = view
        """The stretch was rendered for this `Memory.view`."""
        self.shown = Rendered(stretch.body, stretch.tokens, UNREAD)
