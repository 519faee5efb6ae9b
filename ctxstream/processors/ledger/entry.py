"""One exchange in the ledger, with its processed messages and rendered bytes made on first use."""

from collections.abc import Sequence

from msgspec import Struct

from ctxstream.processors.formats.base import Rendered
from ctxstream.processors.ledger.purposes import Reading
from ctxstream.processors.messages.exchanges import Exchange
from ctxstream.processors.messages.message import SYSTEM_ROLES, Message


class Shortening(Struct, frozen=True):
    """The ways in which compaction has shortened an exchange."""

    cleared: frozenset[int] = frozenset()
    """The indexes of the calls whose results are placeholders."""
    clip: int | None = None
    drops_thinking: bool = False


WHOLE = Shortening()
NOTHING = Rendered()


class Entry:
    """An exchange stands at the `position` of its first message, and is as old as its last, at `end`."""

    __slots__ = (
        "clearable",
        "end",
        "exchange",
        "is_note",
        "is_question",
        "is_tool_use",
        "kind",
        "permanent",
        "position",
        "prepared",
        "readings",
        "shortening",
        "shown",
        "source",
        "whole",
    )

    def __init__(self, exchange: Exchange, source: Exchange) -> None:
        self.exchange = exchange
        """The exchange as it is stored."""
        self.source = source
        """The exchange as far as the pipeline has taken it. The ledger applies the remaining transforms."""
        opening, *results = exchange.messages
        origin = opening.origin
        kind, position, pinned, through = origin.kind, origin.position, origin.pinned, origin.through
        self.position, self.end = position, position if through < position else through
        self.kind = kind
        self.is_question = kind == "user"
        self.is_note = kind in SYSTEM_ROLES
        """Whether it is a system message that does not open the history."""
        self.is_tool_use = kind == "tool" or bool(opening.tool_calls)
        self.permanent = pinned or kind == "head"
        if exchange.last_late_result > self.end:
            self.end = exchange.last_late_result
        for result in results:
            self.end = max(self.end, result.origin.position)
            self.permanent = self.permanent or result.origin.pinned
        self.prepared: Sequence[Message] | None = None
        """The messages after the transforms, and before compaction."""
        self.whole: Rendered | None = None
        self.shown = NOTHING
        self.shortening: Shortening | None = None
        self.readings: tuple[Reading, ...] | None = None
        self.clearable: dict[int, int] | None = None

    @property
    def key(self) -> tuple[int, int]:
        """Return its name in `Memory.cleared_results`. The steps of one stored message share their position."""
        return self.end, self.exchange.messages[0].origin.step
