"""Build a session's state by folding its rows. No processor runs here."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import starmap
from typing import Any, Self

from msgspec import Struct

from ctxstream.processors import ConfigError, History, Memory, RenderCache
from ctxstream.processors.messages.message import StoredMessage
from ctxstream.streams.config import Configuration
from ctxstream.streams.records.wire import caller_of
from ctxstream.streams.session.cost import Meter
from ctxstream.streams.session.settings import Masks, Resolved, masks_of, resolve
from ctxstream.streams.storage.codec import decode_row
from ctxstream.streams.storage.rows import Aborted, Base, Row, Snippets

NO_SETTINGS = b"{}"
NO_SNIPPETS = Snippets()
BLANK_MEMORY = Memory()

# Measured with tracemalloc. Settings and snippets are held as stored, as strings and as rendered.
_BYTES_PER_SESSION, _BYTES_PER_MESSAGE, _COPIES_OF_PROMPT = 6000, 1450, 2.4


class RowMark(Struct, gc=False):
    offset: int
    start: int
    """This is the first position that this row or a later one appended."""
    size: int


class Session:
    """A session in memory is what its rows add up to, with the engine's cache."""

    def __init__(self, session_id: str) -> None:
        self.id, self.caller = session_id, caller_of(session_id)
        self._reset()

    def _reset(self) -> None:
        self.offset = -1
        """The newest row has this offset in the session log."""
        self.seq = 0
        self.active_at = 0
        self.ended: str | None = None
        self.owner: str | None = None
        self.resends = False
        self.erased_at: int | None = None
        self.aborted: tuple[Aborted, ...] = ()
        self.history = History()
        self.next_position = 0
        self.settings = NO_SETTINGS
        self.masks: Masks | None = None
        self.snippets = NO_SNIPPETS
        self.memory = BLANK_MEMORY
        self.sources: dict[int, int] = {}
        """This holds the last offset seen on each partition of `turns`."""
        self.turns: dict[str, int] = {}
        """This maps the ids of applied turns, oldest first, to their log offsets."""

        self.positions: dict[str, int] = {}
        self.rows: list[RowMark] = []
        self.floor = 0
        """The rows below this offset are obsolete."""
        self.stored_bytes = 0
        """The rows from the floor on take this many bytes."""
        self.base_bytes = 0
        self.snapshot_mark: tuple[int, object] = (0, None)
        """The last snapshot's `next_position`, and what would outdate that snapshot if it changed."""
        self.drop_caches()

    def apply(self, row: Row | None, obsolete: Sequence[int] = ()) -> None:
        """Take in what a step returned: its row, and the offsets of the oldest rows, which are being deleted."""
        if row is not None:
            self._fold((row,))
        if obsolete:
            self.rows = [mark for mark in self.rows if mark.offset > obsolete[-1]]
            if not self.rows:
                self._reset()

    def load(self, rows: Iterable[tuple[int, bytes]]) -> Self:
        """Take in stored rows, given as offsets and values, oldest first. Returns the session."""
        self._fold(starmap(decode_row, rows))
        self._restart_meter()
        return self

    def drop_caches(self) -> None:
        """Forget all that can be worked out again from the stored state."""
        self.cache = RenderCache()
        self._resolved: dict[tuple[Configuration, bytes], Resolved] = {}
        self._restart_meter()

    def thaw(self) -> None:
        """Give up the frozen exchanges of a snapshot, so that the next run reads the whole history."""
        known = self.cache.known
        self.drop_caches()
        self.cache.known = known

    def _restart_meter(self) -> None:
        known = self.memory.calibration
        self.meter = Meter(known[0].expected if known else 0, self.active_at)

    @property
    def weight(self) -> int:
        """Estimate the bytes that this session takes in memory."""
        prompt = len(self.settings)
        if self.snippets != NO_SNIPPETS:
            prompt += sum(len(one.text) for group in self.snippets for one in group)
        return (
            _BYTES_PER_SESSION
            + _BYTES_PER_MESSAGE * max(len(self.rows), len(self.history))
            + int(_COPIES_OF_PROMPT * prompt)
            + self.history.weight
            + self.cache.weight
        )

    def resolve(self, config: Configuration, settings: bytes) -> Resolved:
        """Resolve settings and hold on to them, since the configuration keeps them only while a session does."""
        if (resolved := self._resolved.get((config, settings))) is None:
            resolved = resolve(self.id, settings, config)
            self._resolved = {(config, settings): resolved}
        return resolved

    def masked(self, config: Configuration) -> Masks:
        """Return what the session's stored settings mask. A new session has the operator's masking."""
        with suppress(ConfigError):  # A turn may be mending settings that today's configuration refuses.
            if not (resolved := self.resolve(config, self.settings)).removed:
                return masks_of(resolved.settings, config)
        return self.masks or ()

    def rows_below(self, floor: int) -> tuple[int, ...]:
        if not self.rows or self.rows[0].offset >= floor:
            return ()
        return tuple(mark.offset for mark in self.rows if mark.offset < floor)

    def _fold(self, rows: Iterable[Row]) -> None:
        """Rows under a later base may be there or not, since the base overrides all that they did.

        What most rows change is gathered and taken in once, because a session may have thousands of them.
        """
        appended: list[StoredMessage] = []
        memory: dict[str, Any] = {}
        row, counts, calibration = None, "", None
        for row in rows:
            if row.source:
                self.sources[row.source[0]] = row.source[1]
            if row.turn_id is not None:
                self.turns.pop(row.turn_id, None)
                self.turns[row.turn_id] = row.offset
            if row.rewind_to is not None or row.delete is not None or row.edit:
                self._set_history(revised(self.history.extend(appended), row))
                appended = []
            self.rows.append(
                RowMark(row.offset, row.append[0].position if row.append else self.next_position, row.size)
            )
            self.stored_bytes += row.size
            for message in row.append:
                appended.append(message)
                self.positions[message.id] = message.position
                self.next_position = message.position + 1
            if row.base:
                self._rebase(row.base, appended)
                appended, memory, calibration, counts = [], {}, None, counts if self.history else ""
            if row.settings is not None:
                self.settings = row.settings
            if row.masks is not None:
                self.masks = row.masks
            if row.aborted is not None:
                self.aborted = row.aborted
            if row.snippets is not None:
                self.snippets = row.snippets
            if row.memory:
                memory |= row.memory
            if row.counts:
                counts += row.counts
            if row.calibration is not None:
                calibration = row.calibration
        if row is not None:
            self.offset, self.seq, self.active_at = row.offset, row.seq, row.active_at
            self.ended, self.owner, self.resends = row.ended, row.owner, row.resends
            self.erased_at = row.erased_at
        if appended:
            self.history = self.history.extend(appended)
        if counts:
            self.cache.known.load(counts)
        if memory:
            self.memory = self.memory._replace(**memory)
        if calibration is not None:
            self.memory = self.memory.calibrated(calibration)

    def _rebase(self, base: Base, appended: list[StoredMessage]) -> None:
        later = (message for message in (*self.history, *appended) if message.position >= base.first)
        self._set_history(History([*base.kept, *later]))
        self.floor, self.next_position, self.sources = base.floor, base.next_position, dict(base.sources)
        self.turns = dict(base.turns) | {turn: at for turn, at in self.turns.items() if at >= base.floor}
        self.settings, self.snippets, self.memory = NO_SETTINGS, NO_SNIPPETS, BLANK_MEMORY
        self.masks, self.aborted = None, ()
        self.stored_bytes = sum(mark.size for mark in self.rows if mark.offset >= base.floor)
        self.base_bytes = self.rows[-1].size
        if not self.history:
            self.drop_caches()  # An ended session leaves no text in memory either.

    def _set_history(self, history: History) -> None:
        self.history, self.positions = history, {message.id: message.position for message in history}


def revised(history: History, row: Row) -> History:
    return History(
        row.edit if row.edit and message.position == row.edit.position else message
        for message in history
        if message.position != row.delete and (row.rewind_to is None or message.position <= row.rewind_to)
    )
