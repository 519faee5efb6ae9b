"""Choose the exchanges that a snapshot may freeze, and sum them up in stretches."""

from collections.abc import Iterator
from itertools import pairwise

from msgspec import Struct

from ctxstream.processors.engine.request import Joiner
from ctxstream.processors.ledger.entry import Entry
from ctxstream.processors.ledger.frozen import Frozen, Stretch
from ctxstream.processors.ledger.ledger import Ledger
from ctxstream.processors.messages.message import RESTATED

_NEWEST = 3
"""A new message may be joined to one of this many last exchanges."""


class Stretches(Struct, frozen=True):
    """The frozen parts of one history, which hold only for the plan that has this digest."""

    plan: bytes
    stretches: list[Stretch]


def freeze(ledger: Ledger, joiner: Joiner) -> list[Stretch]:
    """Return the stretches of the request that was last built."""
    shown = set(ledger.shown)
    plain = {id(piece) for piece in joiner.pieces if not (piece.warnings or piece.marked or piece.attachments)}
    live = {*_looked_at(ledger), *_interleaved(ledger.entries)}
    stretches: list[Stretch] = []
    run: list[Entry] = []
    for entry in ledger.entries:
        if type(entry) is Frozen or entry in live or RESTATED in entry.exchange.messages[0].native:
            may_freeze = False
        else:
            may_freeze = id(entry.shown) in plain if entry in shown else not ledger.shows(entry)
        if may_freeze:
            run.append(entry)
            continue
        if run:
            stretches.append(_stretch(run, [one for one in run if one in shown], ledger))
            run = []
        if type(entry) is Frozen:
            stretches.append(entry.stretch)
    return stretches


def _looked_at(ledger: Ledger) -> Iterator[Entry]:
    """Yield the entries that an ordinary turn looks at, or puts a message of ctxstream's own beside."""
    shown, question = ledger.shown, ledger.turn_start
    opening = ledger.entries[: len(ledger.first_entries) + 1]
    yield from (*opening, *shown[: len(opening) + 1], *shown[max(question - 1, 0) : question + 2])
    yield from (*filter(None, [ledger.question]), *shown[-1:], *ledger.entries[-_NEWEST:])
    for entry in shown if ledger.tool_uses else ():
        if type(entry) is Entry and any(message.tool_calls for message in entry.shown.messages):
            yield entry  # Some targets ask whether a request has any call.
            return


def _interleaved(entries: list[Entry]) -> Iterator[Entry]:
    """Yield the entries whose messages are not a range of their own, as when a result came early or late."""
    reaching = None
    for earlier, entry in pairwise(one for one in entries if type(one) is Entry):
        if reaching is None or earlier.end >= reaching.end:
            reaching = earlier
        if _first_position(entry) <= reaching.end:
            yield from (reaching, entry)


def _first_position(entry: Entry) -> int:
    return (
        min([message.origin.position for message in entry.exchange.messages]) if entry.is_tool_use else entry.position
    )


def _stretch(entries: list[Entry], shown: list[Entry], ledger: Ledger) -> Stretch:
    calls = [
        (call.id, portable_id, number)
        for exchange in [entry.exchange for entry in entries if entry.is_tool_use]
        for call, portable_id, number in zip(
            exchange.messages[0].tool_calls, exchange.portable_ids, exchange.call_numbers, strict=True
        )
    ]
    return Stretch(
        _first_position(entries[0]),
        entries[-1].end,
        calls,
        b",".join([bytes(entry.shown.json) for entry in shown]),
        sum([entry.shown.tokens for entry in shown]),
        sum([ledger.whole(entry).tokens for entry in shown]),
        sum([entry.is_tool_use for entry in shown]),
    )
