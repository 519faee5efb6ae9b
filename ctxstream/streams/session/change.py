"""What one event does to a session: the state as it would be, and the row that gets it there."""

from collections.abc import Mapping, Sequence
from typing import Any

from ctxstream.processors.messages.message import SYSTEM_ROLES
from ctxstream.processors.messages.stored import StoredMessage
from ctxstream.processors.state.history import History
from ctxstream.processors.state.memory import Memory
from ctxstream.streams.session.state import BLANK_MEMORY, NO_SETTINGS, NO_SNIPPETS, Session, revised
from ctxstream.streams.storage.rows import Base, Row

REMEMBERED_TURNS = 100
"""How many turn ids outlive the rows that hold them, so that a late retry is still recognised."""
_ROW_OVERHEAD, _TOLERATED_WASTE = 256, 2**19


class Change:
    """Nothing here touches the session, so a turn that is refused halfway leaves no mark."""

    __slots__ = ("_first", "_floor", "history", "memory", "next_position", "row", "session", "settings", "snippets")

    def __init__(self, session: Session, offset: int) -> None:
        self.session = session
        self.row = Row(offset, session.active_at, session.seq, session.ended)
        self.history, self.next_position = session.history, session.next_position
        self.settings, self.snippets, self.memory = session.settings, session.snippets, session.memory
        self._floor: int | None = None
        self._first = 0

    def position_of(self, message_id: str) -> int | None:
        position = self.session.positions.get(message_id)
        rewound = position is not None and self.row.rewind_to is not None and position > self.row.rewind_to
        return None if position is None or position < self._first or rewound else position

    def message_at(self, position: int) -> StoredMessage:
        return next(message for message in reversed(self.history) if message.position == position)

    def append(self, messages: Sequence[Mapping[str, Any]], default_ids: Sequence[str]) -> None:
        last, added = self.history.last, []
        for position, (fields, default_id) in enumerate(zip(messages, default_ids, strict=True), self.next_position):
            last = StoredMessage.of(fields, position, default_id, self.row.active_at, not last or last.kind == "head")
            added.append(last)
        self.row.append = tuple(added)
        self.history = self.history.extend(added)
        self.next_position += len(added)

    def rewind_to(self, position: int) -> None:
        self.row.rewind_to = position
        self.history = History(revised(self.history, self.row))
        self.memory = self.memory.after_change(position + 1)

    def delete(self, position: int) -> None:
        self.row.delete = position
        self._revise(self.message_at(position))

    def edit(self, position: int, fields: Mapping[str, Any]) -> None:
        old = self.message_at(position)
        new = StoredMessage.of(fields, position, old.id, old.at, opens=old.kind == "head")
        self.row.edit = new._replace(id=old.id, pinned=old.pinned if fields.get("pinned") is None else new.pinned)
        self._revise(old, new)

    def clear_history(self) -> None:
        self._floor, self._first = self.row.offset, self.next_position
        # Whether thinking blocks are stale is judged by the bytes last sent, so that much carries over.
        self.history, self.snippets, self.memory = History(), NO_SNIPPETS, Memory(sent=self.memory.sent)

    def end(self, how: str, at: int) -> None:
        """Leave only ids and positions."""
        self.clear_history()
        self.settings, self.memory = NO_SETTINGS, BLANK_MEMORY
        self.row.ended, self.row.active_at = how, at

    def trim(self, first: int, still_needed: frozenset[int], memory: Memory) -> None:
        self.history = History(one for one in self.history if one.position >= first or one.position in still_needed)
        self.memory = memory
        if self._floor is None:
            rows = [mark for mark in self.session.rows if mark.offset >= self.session.floor]
            reaching = [mark.offset for mark in rows if mark.start <= first]
            self._floor = reaching[-1] if reaching else rows[0].offset if rows else self.row.offset
        self._first = first

    def finish(self) -> Row:
        row, session = self.row, self.session
        turns_to_keep = REMEMBERED_TURNS
        if self._floor is None and self._is_mostly_waste():
            self._floor, self._first = row.offset, self.next_position
            turns_to_keep += len(self.history)
        if self._floor is None:
            row.settings = None if self.settings == session.settings else self.settings
            row.snippets = None if self.snippets == session.snippets else self.snippets
            row.memory = None if self.memory is session.memory else _changes(self.memory, session.memory) or None
            return row
        kept = tuple(message for message in self.history if message.position < self._first)
        sources = session.sources | dict([row.source] if row.source else [])
        turns = [(turn, offset) for turn, offset in session.turns.items() if offset < self._floor][-turns_to_keep:]
        row.base = Base(
            self._floor, self._first, kept, self.next_position, tuple(sorted(sources.items())), tuple(turns)
        )
        row.append = tuple(message for message in row.append if message.position >= self._first)
        row.settings, row.snippets, row.memory = self.settings, self.snippets, _changes(self.memory, BLANK_MEMORY)
        return row

    def _revise(self, *versions: StoredMessage) -> None:
        self.history = History(revised(self.history, self.row))
        # System messages never enter a summary, so changing one costs the session nothing else.
        is_system = all(version.kind in ("head", *SYSTEM_ROLES) for version in versions)
        self.memory = self.memory.after_change(self.next_position if is_system else versions[0].position)

    def _is_mostly_waste(self) -> bool:
        """Edits, rewinds and refused turns add rows but no messages, so trimming alone would never collect them."""
        session = self.session
        useful = session.history.size + _ROW_OVERHEAD * len(session.history) + session.base_bytes
        return session.stored_bytes > 2 * useful + _TOLERATED_WASTE


def _changes(memory: Memory, earlier: Memory) -> dict[str, Any]:
    fields = zip(Memory._fields, memory, earlier, strict=True)
    return {name: value for name, value, before in fields if value is not before and value != before}
