"""Join a request's pieces, and tell whether it starts with the last request. Both cost only what is new in it."""

import zlib
from bisect import bisect_left, bisect_right
from operator import attrgetter
from typing import Any

from msgspec import Struct

from ctxstream.processors.formats.base import Format, Layout, Rendered
from ctxstream.processors.ledger.frozen import UNREAD, Thaw
from ctxstream.processors.messages.json_text import HeldJson
from ctxstream.processors.plugin.context import common_prefix

Stamp = tuple[int, int]
"""The length and the CRC-32 of a request's parts, joined by commas."""
_CALLS = attrgetter("tool_calls")


class Draft(Struct, frozen=True):
    """The non-empty pieces of a request, in order, before any are joined or written out."""

    head: Rendered
    pieces: list[Rendered]
    bodies: list[HeldJson]
    turn_start: int
    warnings: list[str]
    tokens_saved: int
    """The tokens saved by leaving out attachments beyond the target's limits."""


class Joiner:
    """Joins the neighbouring pieces that a target wants as one, and keeps the result for a session's next request."""

    def __init__(self) -> None:
        self._target: Format | None = None
        self._given: list[Rendered] = []
        self.pieces: list[Rendered] = []
        """The pieces of the last request, after joining."""
        self._bodies: list[Any] = []
        self._long: list[int] = []
        """The indexes of the pieces whose JSON is not held as bytes, and so is written out for each request."""
        self._starts: list[int] = []
        """For each joined piece, the index of the first given one in it."""
        self._marked: list[int] = []
        self._warnings: dict[str, int] = {}
        """Each warning maps to the index of the first joined piece that has it."""
        self._first_call: int | None = None

    def join(self, draft: Draft, target: Format) -> Layout:
        given, starts = draft.pieces, self._starts
        same = common_prefix(self._given, given) if target is self._target else 0
        self._target = None  # Until this has succeeded.
        if same and same == len(self._given):
            run = given[starts[-1] : same]  # The last run may go on.
        else:
            kept = max(bisect_left(starts, same) - 1, 0)
            same, run = starts[kept] if kept else 0, []
            self._forget_from(kept)
        for index, piece in enumerate(given[same:], same):
            if run and run[0].messages is not UNREAD and piece.messages is not UNREAD and target.joins(run, piece):
                run.append(piece)
                continue
            if len(run) > 1:
                self._join_last(run, given, target)
            run = [piece]
            self._add(piece, index)
        if len(run) > 1:
            self._join_last(run, given, target)
        self._target, self._given = target, given
        bodies = self._bodies.copy()
        for index in self._long:
            bodies[index] = bytes(bodies[index])
        turn_start = draft.turn_start and bisect_right(starts, draft.turn_start) - 1
        warnings, has_calls = [*draft.warnings, *self._warnings], self._first_call is not None
        return Layout(draft.head, self.pieces, bodies, turn_start, warnings, self._marked, has_calls)

    def _join_last(self, run: list[Rendered], given: list[Rendered], target: Format) -> None:
        """Replace the last piece with the whole run that it starts."""
        start = self._starts[-1]
        if any(piece.messages is UNREAD for piece in given[max(start - 1, 0) : start + len(run) + 1]):
            raise Thaw
        self._forget_from(len(self.pieces) - 1)
        self._add(target.joined(run), start)

    def _forget_from(self, index: int) -> None:
        del self.pieces[index:], self._bodies[index:], self._starts[index:]
        del self._marked[bisect_left(self._marked, index) :], self._long[bisect_left(self._long, index) :]
        if self._warnings:
            self._warnings = {warning: first for warning, first in self._warnings.items() if first < index}
        if self._first_call is not None and self._first_call >= index:
            self._first_call = None

    def _add(self, piece: Rendered, start: int) -> None:
        index = len(self.pieces)
        self.pieces.append(piece)
        self._bodies.append(piece.json)
        self._starts.append(start)
        if type(piece.json) is not bytes:
            self._long.append(index)
        if piece.marked:
            self._marked.append(index)
        for warning in piece.warnings:
            self._warnings.setdefault(warning, index)
        if self._first_call is None and piece.messages is not UNREAD and any(map(_CALLS, piece.messages)):
            self._first_call = index


class Checksums:
    """Stamps one session's requests. It remembers the last one, so that only new parts are read."""

    def __init__(self) -> None:
        self._parts: list[HeldJson] = []
        self._stamp: Stamp | None = None

    def starts_with(self, parts: list[HeldJson], earlier: Stamp) -> bool:
        """Say whether the parts begin with the bytes that got this stamp."""
        if earlier == self._stamp and self._are_continued_by(parts):
            return True
        return zlib.crc32(memoryview(_joined(parts))[: earlier[0]]) == earlier[1]

    def stamp(self, parts: list[HeldJson]) -> Stamp:
        """Return the stamp of `parts`, which must not be changed afterwards."""
        if self._stamp and self._are_continued_by(parts):
            (length, checksum), new = self._stamp, _joined([b"", *parts[len(self._parts) :]])
        else:
            (length, checksum), new = (0, 0), _joined(parts)
        self._parts, self._stamp = parts, (length + len(new), zlib.crc32(new, checksum))
        return self._stamp

    def _are_continued_by(self, parts: list[HeldJson]) -> bool:
        return parts[: len(self._parts)] == self._parts


def _joined(parts: list[HeldJson]) -> bytes:
    return b",".join(map(bytes, parts))
