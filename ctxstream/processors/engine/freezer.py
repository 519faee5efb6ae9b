"""Choose the exchanges that a snapshot may freeze, and sum them up in stretches."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby

from msgspec import Struct

from ctxstream.processors.engine.request import Joiner
from ctxstream.processors.ledger.entry import Entry
from ctxstream.processors.ledger.frozen import Frozen, Stretch
from ctxstream.processors.ledger.ledger import Ledger
from ctxstream.processors.messages.message import RESTATED
from ctxstream.processors.pausing import may_pause

_NEWEST = 3
"""A new message may be joined to one of this many last exchanges."""


class Stretches(Struct, frozen=True):
    """The frozen parts of one history."""

    plan: bytes
    """They hold only for a plan with this digest."""
    stretches: list[Stretch]
    weight: int
    """The bytes of their bodies."""


def freeze(ledger: Ledger, joiner: Joiner) -> list[Stretch]:
    """Return the stretches of the request that was just built."""
    live, alone = _looked_at(ledger), set(map(id, joiner.pieces))
    stretches = [_stretch(entry, ledger) for entry in ledger.entries]
    # A stored message may belong to two exchanges, and a result may arrive after later messages.
    ends = [-1, *accumulate((one.last for one in stretches), max)]

    def may_freeze(index: int) -> bool:
        if type(entry := ledger.entries[index]) is Frozen:
            return True
        if entry in live or ends[index] >= stretches[index].first or ends[index + 1] >= stretches[index + 1].first:
            return False
        if entry.exchange.caller or RESTATED in entry.exchange.messages[0].native:
            return False
        piece = entry.shown
        return not ledger.shows(entry) or (
            id(piece) in alone and not (piece.warnings or piece.marked or piece.attachments)
        )

    groups = groupby(range(len(stretches)), may_freeze)
    return [_merged([stretches[index] for index in indexes]) for is_frozen, indexes in groups if is_frozen]


def _looked_at(ledger: Ledger) -> set[Entry]:
    """Return the entries that an ordinary turn looks at, or puts a message of ctxstream's own beside."""
    shown, question = ledger.shown, ledger.turn_start
    opening = ledger.entries[: len(ledger.first_entries) + 1]
    after_opening = sum(entry in opening for entry in shown[: len(opening)])
    return {
        *opening,
        *shown[: after_opening + 1],
        *_first_with_calls(shown),
        *shown[max(question - 1, 0) : question + 2],
        *filter(None, [ledger.question]),
        *shown[-1:],
        *ledger.entries[-_NEWEST:],
    }


def _first_with_calls(shown: Sequence[Entry]) -> Iterator[Entry]:
    for entry in shown:
        if type(entry) is Entry and any(message.tool_calls for message in entry.shown.messages):
            yield entry
            return


def _stretch(entry: Entry, ledger: Ledger) -> Stretch:
    if isinstance(entry, Frozen):
        return entry.stretch
    may_pause()
    exchange = entry.exchange
    first = min(message.origin.position for message in exchange.messages)
    ids = [call.id for call in exchange.messages[0].tool_calls]
    calls = list(zip(ids, exchange.portable_ids, exchange.call_numbers, strict=True))
    if not ledger.shows(entry):
        return Stretch(first, entry.end, calls)
    piece = entry.shown
    return Stretch(first, entry.end, calls, piece.body, piece.tokens, ledger.whole(entry).tokens, entry.is_tool_use)


def _merged(stretches: list[Stretch]) -> Stretch:
    return Stretch(
        stretches[0].first,
        stretches[-1].last,
        [call for one in stretches for call in one.calls],
        b",".join([one.body for one in stretches if one.body]),
        sum([one.tokens for one in stretches]),
        sum([one.whole_tokens for one in stretches]),
        sum([one.tool_uses for one in stretches]),
    )
