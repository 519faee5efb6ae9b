"""Choose the exchanges that a snapshot may freeze, and sum them up in stretches.

A frozen piece cannot be joined to a neighbour or take a cache mark. So the pieces on either side of it are ones that
could have been frozen themselves, and `Joiner` raises `Thaw` if either of them is ever joined to another.
"""

from collections.abc import Collection, Iterator
from itertools import groupby, pairwise
from operator import attrgetter

from ctxstream.processors.formats.base import Rendered
from ctxstream.processors.ledger.entry import Entry
from ctxstream.processors.ledger.frozen import Frozen, Stretch
from ctxstream.processors.ledger.ledger import Ledger
from ctxstream.processors.messages.message import RESTATED

_NEWEST = 3
"""A new message may be joined to one of this many last exchanges."""


def freeze(ledger: Ledger, joined: list[Rendered]) -> list[Stretch]:
    """Return the stretches of the request that was last built, whose pieces are given."""
    entries, shown = ledger.entries, set(ledger.shown)
    plain = {id(piece) for piece in joined if not (piece.warnings or piece.marked or piece.attachments)}
    live = {*_looked_at(ledger), *_interleaved(entries)}
    stretches = []
    for entry in entries:
        if isinstance(entry, Frozen):
            stretches.append(entry.stretch)
            live.add(entry)
        elif entry not in live:
            is_simple = id(entry.shown) in plain if entry in shown else not ledger.shows(entry)
            if not is_simple or RESTATED in entry.exchange.messages[0].native:
                live.add(entry)
    for run in _runs(entries, live):
        in_request = [entry for entry in run if entry in shown]
        live.update(in_request[:1], in_request[-1:])
    stretches += [_stretch(run, [one for one in run if one in shown], ledger) for run in _runs(entries, live)]
    return sorted(stretches, key=attrgetter("first"))


def _runs(entries: list[Entry], live: Collection[Entry]) -> list[list[Entry]]:
    return [list(run) for is_live, run in groupby(entries, live.__contains__) if not is_live]


def _looked_at(ledger: Ledger) -> Iterator[Entry]:
    """Yield the entries that an ordinary turn looks at, or puts a message of ctxstream's own beside."""
    yield from (*ledger.entries[: len(ledger.first_entries) + 1], *ledger.entries[-_NEWEST:])
    if ledger.question is not None:
        yield ledger.question
    for entry in ledger.shown if ledger.tool_uses else ():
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
    return min([message.origin.position for message in entry.exchange.messages])


def _stretch(entries: list[Entry], shown: list[Entry], ledger: Ledger) -> Stretch:
    calls = [
        (call.id, portable_id, number)
        for exchange in [entry.exchange for entry in entries if entry.is_tool_use]
        for call, portable_id, number in zip(
            exchange.messages[0].tool_calls, exchange.portable_ids, exchange.call_numbers, strict=True
        )
    ]
    provider_ids = [
        provider_id
        for exchange in [entry.exchange for entry in entries if entry.kind != "tool"]
        for provider_id in exchange.messages[0].provider_ids
        if provider_id not in exchange.superseded
    ]
    return Stretch(
        _first_position(entries[0]),
        entries[-1].end,
        calls,
        provider_ids,
        b",".join([bytes(entry.shown.json) for entry in shown]),
        sum([entry.shown.tokens for entry in shown]),
        sum([ledger.whole(entry).tokens for entry in shown]),
        sum([entry.is_tool_use for entry in shown]),
    )
