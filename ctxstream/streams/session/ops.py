"""Apply one event to a session, with a function for each op, and record the result in a row."""

from collections.abc import Callable, Mapping, Sequence
from itertools import dropwhile, islice, takewhile
from typing import Any

from msgspec.structs import replace

from ctxstream.processors import AgentState, History, Memory, SessionConfig
from ctxstream.processors.engine.engine import snippets
from ctxstream.processors.formats.reading import opens_with, read, read_new, stored_message
from ctxstream.processors.messages.json_text import dumps, loads
from ctxstream.processors.messages.message import RESTATED, SYSTEM_ROLES, StoredMessage
from ctxstream.processors.pausing import may_pause
from ctxstream.processors.settings.validation import frozen
from ctxstream.streams.config import Configuration
from ctxstream.streams.records.events import messages_of
from ctxstream.streams.records.wire import Refusal
from ctxstream.streams.session.settings import (
    OUTLAST_EXPIRY,
    Resolved,
    merged,
    overridden,
    require_no_weaker_change,
    require_no_weaker_redaction,
)
from ctxstream.streams.session.state import BLANK_MEMORY, NO_SETTINGS, NO_SNIPPETS, Session, revised
from ctxstream.streams.storage.codec import encode_row
from ctxstream.streams.storage.rows import Base, Row, Snippets

Fields = Mapping[str, Any]
Op = Callable[["Change", Fields], None]

_REMEMBERED_TURNS = 100
"""This many turn ids outlive the rows that hold them, so that a late retry is still recognized."""
_ROW_OVERHEAD, _TOLERATED_WASTE = 256, 2**19
_PAGE_BYTES = 2**19
"""A page fits the smallest record that a managed Kafka allows, and keeps a worker for a few milliseconds."""
_ID_AND_PUNCTUATION = 32


class Change:
    """A change is a session as it would be after an event. The session is untouched, so a refusal leaves no mark."""

    in_force: Resolved | None = None
    """These are the turn's settings, once they are known."""
    base_from: int | None = None
    """If set, the row is a base row, and the rows below this offset become obsolete."""
    first = 0
    """With a base row, the remaining rows hold the messages from this position on."""

    def __init__(self, session: Session, offset: int) -> None:
        self.session = session
        self.row = Row(
            session.active_at, session.seq, session.ended, session.owner, session.resends, session.erased_at, offset
        )
        self.history, self.next_position = session.history, session.next_position
        self.settings, self.snippets, self.memory = session.settings, session.snippets, session.memory
        self.masks, self.aborted = session.masks, session.aborted

    @property
    def shown_history(self) -> History:
        """The engine is given this history, which lacks the aborted messages."""
        if not self.aborted:
            return self.history
        hidden = {one.position for one in self.aborted}
        return History(message for message in self.history if message.position not in hidden)

    def agent_state(
        self, settings: SessionConfig, summary_wait_ms: int | None = None, metadata: Any = None
    ) -> AgentState:
        session, row, (knowledge, memories) = self.session, self.row, self.snippets
        sender = row.owner, session.caller, None if metadata is None else frozen(metadata)
        return AgentState(
            self.shown_history, settings, session.id, row.active_at, knowledge, memories, summary_wait_ms, *sender
        )

    def settle(self, config: Configuration, overrides: Fields | None = None) -> Resolved:
        """Return the settings in force, and note what they mask. Raises `ConfigError` if that is less than before."""
        session = self.session
        before = session.masked(config) if self.settings != session.settings else ()
        lasting = session.resolve(config, self.settings)
        if before:
            require_no_weaker_change("settings", before, lasting.settings, config)
        if lasting.removed:
            require_no_weaker_redaction(lasting, session.masks, session.memory)
        else:
            self.masks = lasting.masks
        return overridden(session.id, lasting, overrides, config) if overrides else lasting

    def add(self, messages: tuple[StoredMessage, ...]) -> None:
        """Append messages whose positions count up from `next_position`."""
        self.row.append += messages
        self.history = self.history.extend(messages)
        self.next_position += len(messages)

    def rewind(self, position: int, added_roles: Sequence[object]) -> None:
        """Drop the messages after this one, and whatever compaction took from them.

        If the turn adds nothing but system messages, the model answers what is now newest, so that is shown whole.
        """
        self.row.rewind_to = position
        self.history, self.memory = revised(self.history, self.row), self.memory.after_change(position + 1)
        newest = next((one.position for one in reversed(self.history) if one.kind not in SYSTEM_ROLES), position)
        if newest < self.memory.compacted_below and all(role in SYSTEM_ROLES for role in added_roles):
            self.memory = self.memory.after_change(newest)

    def clear_history(self) -> None:
        self.base_from, self.first = self.row.offset, self.next_position
        self.session.cache.known.start_over()  # The rows that hold its counts are about to go.
        self.history, self.snippets = History(), NO_SNIPPETS
        # Whether thinking blocks are stale is judged by the bytes last sent, so that much carries over.
        self.memory = Memory(sent=self.memory.sent, numbered=self.memory.numbered, calibration=self.memory.calibration)

    def finish(self) -> Row:
        """Complete and encode the row with which `Session.apply` brings the session to where the change is."""
        row, session = self.row, self.session
        row.counts = session.cache.known.take_unsaved()
        if self.base_from is not None:
            self._record_base(self.base_from, self.first, _REMEMBERED_TURNS)
        # An ended session stays one row however many turns it refuses, so that the sweep has only that to read.
        elif row.ended or (session.stored_bytes > _TOLERATED_WASTE and _is_mostly_waste(session)):
            self._record_base(row.offset, self.next_position, _REMEMBERED_TURNS + len(self.history))
        else:
            if self.settings != session.settings:
                row.settings = self.settings
            if self.masks != session.masks:
                row.masks = self.masks
            if self.aborted != session.aborted:
                row.aborted = self.aborted
            if self.snippets != session.snippets:
                row.snippets = self.snippets
            if self.memory is not session.memory:
                _record_memory(row, self.memory, session.memory)
        encode_row(row)
        return row

    def _record_base(self, floor: int, first: int, turns_to_keep: int) -> None:
        row, session = self.row, self.session
        kept = tuple(message for message in self.history if message.position < first)
        sources = sorted((session.sources | dict([row.source] if row.source else [])).items())
        turns = [(turn, offset) for turn, offset in session.turns.items() if offset < floor][-turns_to_keep:]
        row.base = Base(floor, first, kept, self.next_position, tuple(sources), tuple(turns))
        row.append = tuple(message for message in row.append if message.position >= first)
        row.settings, row.masks, row.snippets = self.settings, self.masks, self.snippets
        row.aborted = self.aborted or None
        _record_memory(row, self.memory, BLANK_MEMORY)


def apply_turn(change: Change, turn: Fields, op: Op, config: Configuration) -> None:
    """Apply the turn's settings, op and snippets, or raise `Refusal`. The row already has the turn's id."""
    row, update = change.row, turn.get("settings")
    if op is _forget:
        _forget(change, turn)
        return
    if row.ended == "forgotten":
        row.erased_at = change.session.active_at
    row.ended, row.owner = None, turn.get("owner") or row.owner
    if update:
        change.settings = merged(change.session.id, change.settings, update, config)
    if turn.get("parent_id"):
        _follow_parent(change, turn)
    op(change, turn)
    if change.snippets != NO_SNIPPETS or "knowledge" in turn or "memories" in turn:
        _set_snippets(change, turn)
    if row.append or update:
        row.resends = turn.get("op") == "sync" and _resends(change, turn)


def history_page(change: Change, turn: Fields) -> dict[str, Any]:
    """Answer the op `read` with the newest messages, or those that precede `before`, as a `StoredHistory`."""
    row, before = change.row, turn.get("before")
    end = change.next_position if before is None else _find_message(change, turn, "before").position
    newest_first = dropwhile(lambda message: message.position >= end, reversed(change.history))
    settings = change.settings if before is None else b"{}"
    page, room = list[StoredMessage](), _PAGE_BYTES - len(settings)
    for message in islice(newest_first, turn.get("limit")):
        room -= len(message.json) + len(message.id) + _ID_AND_PUNCTUATION
        if page and room < 0:
            break
        page.append(message)
    return {
        "state": (row.ended or "active") if row.seq else "unknown",
        "owner": row.owner,
        "active_at": row.active_at if row.seq else None,
        "settings": loads(settings),
        "trimmed": change.memory.floor > 0,
        "more": bool(page) and page[-1].position > next(iter(change.history)).position,
        "messages": [_as_sent(message) for message in reversed(page)],
    }


def _append(change: Change, turn: Fields, already_stored: int = 0) -> None:
    messages, row, last = messages_of(turn), change.row, change.history.last
    added: dict[str, StoredMessage] = {}
    for index in range(already_stored, len(messages)):
        may_pause()
        (fields, format), position = messages[index], change.next_position + len(added)
        default_id = f"{row.turn_id}" if len(messages) == 1 else f"{row.turn_id}.{index}"
        last = stored_message(fields, format, position, default_id, row.active_at, opens_with(last))
        if last.id in added:
            raise Refusal("invalid_turn", f"messages.{index}.id: an earlier message of this turn has the same id")
        if last.id in change.session.positions and _position_of(change, last.id) is not None:
            raise Refusal("conflict", f"messages.{index}.id: the session already has a message with this id")
        added[last.id] = last
    change.add(tuple(added.values()))


def _replace(change: Change, turn: Fields) -> None:
    """A `replace` that only adds to the history keeps the session's summary and prompt cache."""
    history, messages = change.history, messages_of(turn)
    continues = (
        not change.memory.floor
        and 0 < len(history) <= len(messages)
        and all(new.get("id") and dumps(new) == old.body for old, (new, _) in zip(history, messages, strict=False))
    )
    if not continues:
        change.clear_history()
    _append(change, turn, already_stored=len(change.history))


def _edit(change: Change, turn: Fields) -> None:
    old, [(fields, format)] = _find_message(change, turn, "message_id"), messages_of(turn)
    new = stored_message(fields, format, old.position, old.id, old.at, opens=old.kind == "head")
    change.row.edit = replace(new, id=old.id, pinned=old.pinned if fields.get("pinned") is None else new.pinned)
    _revise(change, old, new)


def _delete(change: Change, turn: Fields) -> None:
    old = _find_message(change, turn, "message_id")
    change.row.delete = old.position
    _revise(change, old)


def _forget(change: Change, turn: Fields) -> None:
    change.clear_history()
    change.settings, change.masks, change.aborted, change.memory = NO_SETTINGS, None, (), BLANK_MEMORY
    change.row.ended, change.row.owner, change.row.resends = "forgotten", None, False


OPS: dict[str, Op] = {"append": _append, "replace": _replace, "edit": _edit, "delete": _delete, "forget": _forget}


def _resends(change: Change, turn: Fields) -> bool:
    """Tell whether the sender of this `sync` could start the session again with nothing lost, its masking included."""
    if (turn.get("omitted") or {}).get("settings"):
        return True
    stored, repeated = loads(change.settings), turn.get("settings") or ()
    return all(name in repeated for name in OUTLAST_EXPIRY if name in stored)


def _follow_parent(change: Change, turn: Fields) -> None:
    """The parent must be the latest message, except that the results of one set of calls may share a parent."""
    if (last := change.history.last) and last.id == turn["parent_id"]:
        return
    parent = _find_message(change, turn, "parent_id").position
    if turn.get("rewind"):
        change.rewind(parent, [fields.get("role") for fields, _ in messages_of(turn)])
        return
    later = takewhile(lambda message: message.position > parent, reversed(change.history))
    has_result = [any(one.role == "tool" for one in read_new(*message)) for message in messages_of(turn)]
    if not (has_result and all(has_result) and all(map(_only_answers, later))):
        raise Refusal("conflict", "parent_id: later messages exist; set rewind to drop them")


def _set_snippets(change: Change, turn: Fields) -> None:
    is_question = any(message.kind == "user" and not _only_answers(message) for message in change.row.append)
    knowledge, memories = NO_SNIPPETS if is_question else change.snippets
    change.snippets = Snippets(
        knowledge if turn.get("knowledge") is None else snippets(turn["knowledge"]),
        memories if turn.get("memories") is None else snippets(turn["memories"]),
    )


def _find_message(change: Change, turn: Fields, field: str) -> StoredMessage:
    position = _position_of(change, turn[field])
    if position is None:
        raise Refusal("history_gap", f"{field}: the session has no such message; send its history with op replace")
    return next(message for message in reversed(change.history) if message.position == position)


def _position_of(change: Change, message_id: str) -> int | None:
    position, rewind_to = change.session.positions.get(message_id), change.row.rewind_to
    is_gone = position is None or position < change.first or (rewind_to is not None and position > rewind_to)
    return None if is_gone else position


def _revise(change: Change, *versions: StoredMessage) -> None:
    change.history = revised(change.history, change.row)
    memory, position = change.memory, versions[0].position
    # Changing a system message that is in no summary costs the session nothing else.
    is_shown = position >= memory.notes_cut or position in memory.kept
    unsummarized = ("head", *SYSTEM_ROLES) if is_shown and not memory.pending else ("head",)
    is_free = all(version.kind in unsummarized for version in versions)
    change.memory = memory.after_change(change.next_position if is_free else position)


def _only_answers(stored: StoredMessage) -> bool:
    return all(message.role == "tool" or RESTATED in message.native for message in read(stored))


def _is_mostly_waste(session: Session) -> bool:
    """Edits, rewinds and refused turns add rows but no messages, so trimming alone would never collect them."""
    useful = session.history.size + _ROW_OVERHEAD * len(session.history) + session.base_bytes
    return session.stored_bytes > 2 * useful + _TOLERATED_WASTE


def _record_memory(row: Row, memory: Memory, earlier: Memory) -> None:
    row.calibration = None if memory.calibration == earlier.calibration else memory.calibration
    if row.base or memory[:-1] != earlier[:-1]:  # Most requests change only the last field, the calibration.
        fields = zip(Memory._fields, memory[:-1], earlier, strict=False)
        row.memory = {name: value for name, value, before in fields if value != before}


def _as_sent(message: StoredMessage) -> dict[str, Any]:
    """An edit keeps a message's id and its pin, which its new body need not repeat."""
    return {**message.fields(), "id": message.id, **({"pinned": True} if message.pinned else {})}
