"""One exchange in the ledger, with its processed messages and rendered bytes made on first use."""

from collections.abc import Sequence

from msgspec import Struct

from ctxstream.processors.formats.base import Rendered
from ctxstream.processors.messages.exchanges import Exchange
from ctxstream.processors.messages.message import SYSTEM_ROLES, Message


class Shortening(Struct, frozen=True):
    """How the memory has an exchange shown."""

    condensed: bool = False
    cleared: bool = False
    clip: int | None = None
    drops_thinking: bool = False


WHOLE = Shortening()
NOTHING = Rendered()


class Entry:
    """An exchange stands at the `position` of its first message, and is as old as its last, at `end`."""

    __slots__ = (
        "end",
        "exchange",
        "is_note",
        "is_question",
        "is_tool_use",
        "kind",
        "permanent",
        "position",
        "prepared",
        "shortening",
        "shown",
        "source",
        "whole",
    )

    def __init__(self, exchange: Exchange, source: Exchange) -> None:
        self.exchange = exchange
        """As stored."""
        self.source = source
        """As far as the pipeline has taken it. The ledger applies the remaining transforms."""
        origin = exchange.messages[0].origin
        self.position, self.end = origin.position, max(origin.position, origin.through)
        self.kind = origin.kind
        self.is_question = origin.kind == "user"
        self.is_note = origin.kind in SYSTEM_ROLES
        """Whether it is a system message that does not open the history."""
        self.is_tool_use = origin.kind == "tool" or bool(exchange.messages[0].tool_calls)
        self.permanent = origin.pinned or origin.kind == "head"
        for result in exchange.messages[1:]:
            self.end = max(self.end, result.origin.position)
            self.permanent = self.permanent or result.origin.pinned
        self.prepared: Sequence[Message] | None = None
        """After the transforms, before compaction."""
        self.whole: Rendered | None = None
        self.shown = NOTHING
        self.shortening: Shortening | None = None
