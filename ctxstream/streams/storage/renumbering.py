"""A session's rows at the offsets 0, 1, 2 and so on, for a move to another partition."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping

from ctxstream.streams.storage.codec import UNREADABLE, decode_row, encode_row


def renumbered(rows: Mapping[int, bytes]) -> Iterator[bytes]:
    """The values in order. Only base rows name offsets, so the others keep their bytes."""
    offsets = sorted(rows)
    for offset in offsets:
        try:
            row = decode_row(offset, rows[offset])
        except UNREADABLE:
            yield rows[offset]  # A worker says so when the session is next used.
            continue
        if base := row.base:
            # A turn whose row is gone stays below the floor, at -1 if need be.
            turns = tuple((turn, bisect_right(offsets, at) - 1) for turn, at in base.turns)
            row.base, row.encoded = base._replace(floor=bisect_left(offsets, base.floor), turns=turns), None
        yield encode_row(row)
