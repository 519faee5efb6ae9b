"""One exchange in the ledger, with its processed messages and rendered bytes made on first use."""

from collections.abc import Sequence
from typing import cast

from msgspec import Struct

from ctxstream.processors.formats.base import Rendered
from ctxstream.processors.ledger.frozen import Frozen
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


class Entry(Struct, eq=False):
    """An exchange stands at the `position` of its first message, and is as old as its last, at `end`."""

    exchange: Exchange
    """The exchange as it is stored."""
    source: Exchange
    """The exchange as far as the pipeline has taken it. The ledger applies the remaining transforms."""
    position: int
    end: int
    kind: str
    is_question: bool
    is_tool_use: bool
    permanent: bool
    prepared: Sequence[Message] | None = None
    """The messages after the transforms, and before compaction."""
    whole: Rendered | None = None
    shown: Rendered = NOTHING
    shortening: Shortening | None = None
    readings: tuple[Reading, ...] | None = None
    clearable: dict[int, int] | None = None

    @property
    def is_note(self) -> bool:
        """Say whether it is a system message that does not open the history."""
        return self.kind in SYSTEM_ROLES

    @property
    def key(self) -> tuple[int, int]:
        """Return its name in `Memory.cleared_results`. The steps of one stored message share their position."""
        return self.end, self.exchange.messages[0].origin.step


def entry_for(stored: Exchange | Frozen, source: Exchange) -> Entry:
    if isinstance(stored, Frozen):
        return cast(Entry, stored)
    opening, *results = stored.messages
    origin = opening.origin
    kind, end = origin.kind, max(origin.position, origin.through, stored.last_late_result)
    is_tool_use, permanent = kind == "tool" or bool(opening.tool_calls), origin.pinned or kind == "head"
    for result in results:
        end, permanent = max(end, result.origin.position), permanent or result.origin.pinned
    return Entry(stored, source, origin.position, end, kind, kind == "user", is_tool_use, permanent)
