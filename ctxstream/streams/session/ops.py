"""What one event does to a session: a function for each op, and the row that records the result."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, dropwhile, islice, starmap, takewhile
from typing import Any

from msgspec.structs import replace

from ctxstream.processors.engine.engine import snippets
from ctxstream.processors.formats.reading import opens_with, read, read_new, stored_message
from ctxstream.processors.messages.json_text import dumps, json_to_keep, loads
from ctxstream.processors.messages.message import RESTATED, SYSTEM_ROLES, Message
from ctxstream.processors.messages.stored import StoredMessage
from ctxstream.processors.pausing import may_pause
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.state.history import History
from ctxstream.processors.state.memory import Memory
from ctxstream.streams.config import Configuration
from ctxstream.streams.records.events import messages_of
from ctxstream.streams.records.wire import Refusal
from ctxstream.streams.session.state import BLANK_MEMORY, NO_SETTINGS, NO_SNIPPETS, Session, revised
from ctxstream.streams.session.window import OUTLAST_EXPIRY, settings_after_expiry
from ctxstream.streams.storage.rows import Base, Row, Snippets

MAX_SETTINGS_BYTES = 2 * 2**20
REMEMBERED_TURNS = 100
"""This many turn ids outlive the rows that hold them, so that a late retry is still recognised."""
_ROW_OVERHEAD, _TOLERATED_WASTE = 256, 2**19

Fields = Mapping[str, Any]
PAGE_BYTES = 2**19
"""A page fits the smallest record that a managed Kafka allows, and keeps a worker for a few milliseconds."""
_ID_AND_PUNCTUATION = 32


class Change:
    """A session as it would be after an event. The session is not touched, so a refused turn leaves no mark."""

    def __init__(self, session: Session, offset: int) -> None:
        self.session = session
        self.row = Row(session.active_at, session.seq, session.ended, session.owner, offset=offset)
        self.row.resends, self.row.erased_at = session.resends, session.erased_at
        self.history, self.next_position = session.history, session.next_position
        self.settings, self.snippets, self.memory = session.settings, session.snippets, session.memory
        self.masks, self.aborted = session.masks, session.aborted
        self.in_force: SessionConfig | None = None
        """These are the turn's settings, once they are known."""
        self.base_from: int | None = None
        """If set, the row is a base row, and the rows below this offset become obsolete."""
        self.first = 0
        """With a base row, the remaining rows hold the messages from this position on."""

    @property
    def shown_history(self) -> History:
        """The engine is given this history, which lacks the aborted messages."""
        if not self.aborted:
            return self.history
        hidden = {one.position for one in self.aborted}
        return History(message for message in self.history if message.position not in hidden)


Op = Callable[[Change, Fields], None]


def apply_turn(change: Change, turn: Fields, config: Configuration, ops: Mapping[str, Op]) -> None:
    """Apply the turn's settings, op and snippets, or raise `Refusal`. The row already has the turn's id."""
    op = turn.get("op", "append")
    if op == "forget":
        _forget(change)
        return
    if change.row.ended == "forgotten":
        change.row.erased_at = change.session.active_at
    change.row.ended, change.row.owner = None, turn.get("owner") or change.row.owner
    if turn.get("settings"):
        _merge_settings(change, turn["settings"], config)
    if turn.get("parent_id") is not None:
        _follow_parent(change, turn)
    ops[op](change, turn)
    _set_snippets(change, turn)
    if change.row.append or turn.get("settings"):
        change.row.resends = _resends(change, turn)


def check_owner(change: Change, turn: Fields) -> None:
    """Refuse a turn that does not name the session's owner, if it has one."""
    if change.row.owner is not None and turn.get("owner") != change.row.owner:
        problem = "another owner" if turn.get("owner") else "an owner, and the turn names none"
        raise Refusal("conflict", f"owner: the session has {problem}")


def finish(change: Change) -> Row:
    """Complete the row with which `Session.apply` brings the session to where the change is."""
    row, session = change.row, change.session
    row.counts, turns_to_keep = session.cache.known.take_unsaved(), REMEMBERED_TURNS
    # An ended session stays one row however many turns it refuses, so that the sweep has only that to read.
    if change.base_from is None and (row.ended or _is_mostly_waste(session)):
        change.base_from, change.first = row.offset, change.next_position
        turns_to_keep += len(change.history)
    if change.base_from is None:
        row.settings = None if change.settings == session.settings else change.settings
        row.masks = None if change.masks == session.masks else change.masks
        row.aborted = None if change.aborted == session.aborted else change.aborted
        row.snippets = None if change.snippets == session.snippets else change.snippets
        if change.memory is not session.memory:
            _record_memory(row, change.memory, session.memory)
        return row
    floor, first = change.base_from, change.first
    kept = tuple(message for message in change.history if message.position < first)
    sources = sorted((session.sources | dict([row.source] if row.source else [])).items())
    turns = [(turn, offset) for turn, offset in session.turns.items() if offset < floor][-turns_to_keep:]
    row.base = Base(floor, first, kept, change.next_position, tuple(sources), tuple(turns))
    row.append = tuple(message for message in row.append if message.position >= first)
    row.settings, row.masks, row.snippets = change.settings, change.masks, change.snippets
    row.aborted = change.aborted or None
    _record_memory(row, change.memory, BLANK_MEMORY)
    return row


def history_page(change: Change, turn: Fields) -> dict[str, Any]:
    """Answer the op `read` with the newest messages, or those that precede `before`, as a `StoredHistory`.

    A read stores nothing, so it neither creates a session nor keeps one from expiring.
    """
    row, before = change.row, turn.get("before")
    end = change.next_position if before is None else _find_message(change, turn, "before").position
    newest_first = dropwhile(lambda message: message.position >= end, reversed(change.history))
    settings = change.settings if before is None else b"{}"
    page, room = list[StoredMessage](), PAGE_BYTES - len(settings)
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


def expire(change: Change, at: int, config: Configuration) -> None:
    """Drop all text. The session keeps its owner, its profile and its masking for a backfill."""
    clear_history(change)
    change.settings, change.memory = settings_after_expiry(change.settings, config), BLANK_MEMORY
    change.row.ended, change.row.active_at = "expired", at


def rewind(change: Change, position: int) -> None:
    """Drop the messages after this one, and whatever compaction took from them."""
    change.row.rewind_to = position
    change.history = History(revised(change.history, change.row))
    change.memory = change.memory.after_change(position + 1)


def add_messages(change: Change, messages: Sequence[StoredMessage]) -> None:
    """Append messages whose positions count up from `change.next_position`."""
    change.row.append += tuple(messages)
    change.history = change.history.extend(messages)
    change.next_position += len(messages)


def clear_history(change: Change) -> None:
    """Drop all messages. The settings stay."""
    change.base_from, change.first = change.row.offset, change.next_position
    change.session.cache.known.start_over()  # The rows that hold its counts are about to go.
    # Whether thinking blocks are stale is judged by the bytes last sent, so that much carries over.
    change.history, change.snippets = History(), NO_SNIPPETS
    change.memory = Memory(
        sent=change.memory.sent, numbered=change.memory.numbered, calibration=change.memory.calibration
    )


def _append(change: Change, turn: Fields, already_stored: int = 0) -> None:
    messages, row, ids = messages_of(turn), change.row, set()
    added: list[StoredMessage] = []
    last = change.history.last
    for index in range(already_stored, len(messages)):
        may_pause()
        default_id = str(row.turn_id) if len(messages) == 1 else f"{row.turn_id}.{index}"
        position = change.next_position + len(added)
        last = stored_message(*messages[index], position, default_id, row.active_at, opens_with(last))
        if last.id in ids:
            raise Refusal("invalid_turn", f"messages.{index}.id: an earlier message of this turn has the same id")
        if _position_of(change, last.id) is not None:
            raise Refusal("conflict", f"messages.{index}.id: the session already has a message with this id")
        ids.add(last.id)
        added.append(last)
    add_messages(change, added)


def _replace(change: Change, turn: Fields) -> None:
    """A `replace` that only adds to the history keeps the session's summary and prompt cache."""
    history, messages = change.history, messages_of(turn)
    continues = (
        not change.memory.floor
        and 0 < len(history) <= len(messages)
        and all(new.get("id") and dumps(new) == old.body for old, (new, _) in zip(history, messages, strict=False))
    )
    if not continues:
        clear_history(change)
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


OPS: dict[str, Op] = {
    "append": _append,
    "replace": _replace,
    "edit": _edit,
    "delete": _delete,
}


def _forget(change: Change) -> None:
    clear_history(change)
    change.settings, change.masks, change.aborted, change.memory = NO_SETTINGS, None, (), BLANK_MEMORY
    change.row.ended, change.row.owner, change.row.resends = "forgotten", None, False


def _resends(change: Change, turn: Fields) -> bool:
    """Tell whether the sender of this turn could start the session again with nothing lost, its masking included."""
    if turn.get("op") != "sync":
        return False
    if (turn.get("omitted") or {}).get("settings"):
        return True
    stored, repeated = loads(change.settings), turn.get("settings") or ()
    return all(name in repeated for name in OUTLAST_EXPIRY if name in stored)


def _merge_settings(change: Change, update: Fields, config: Configuration) -> None:
    stored = loads(change.settings)
    merged = {name: value for name, value in (stored | update).items() if value is not None}
    config.check_change("settings", update, stored.get("profile"), merged.get("profile"), change.session.id)
    for setting, name in config.unknown_choices(update).items():
        if name != stored.get(setting):  # Many backends repeat their settings with every turn, even a removed one.
            config.require_choice(setting, name)
    encoded = json_to_keep(dict(sorted(merged.items())))
    if len(encoded) > MAX_SETTINGS_BYTES:
        raise Refusal("too_large", f"settings: {len(encoded)} bytes in all; the limit is {MAX_SETTINGS_BYTES}")
    change.settings = encoded


def _follow_parent(change: Change, turn: Fields) -> None:
    parent, messages = _find_message(change, turn, "parent_id").position, messages_of(turn)
    later = list(takewhile(lambda message: message.position > parent, reversed(change.history)))
    if later and turn.get("rewind"):
        rewind(change, parent)
    elif later and not (
        messages and all(starmap(_holds_a_result, messages)) and _only_answers(chain(*map(read, later)))
    ):
        raise Refusal("conflict", "parent_id: later messages exist; set rewind to drop them")


def _set_snippets(change: Change, turn: Fields) -> None:
    knowledge, memories = turn.get("knowledge"), turn.get("memories")
    if change.snippets != NO_SNIPPETS and any(map(_is_question, change.row.append)):
        change.snippets = NO_SNIPPETS
    if knowledge is not None or memories is not None:
        change.snippets = Snippets(
            change.snippets.knowledge if knowledge is None else snippets(knowledge),
            change.snippets.memories if memories is None else snippets(memories),
        )


def _find_message(change: Change, turn: Fields, field: str) -> StoredMessage:
    """Return the message whose id is in this field of the turn."""
    position = _position_of(change, turn[field])
    if position is None:
        raise Refusal("history_gap", f"{field}: the session has no such message; send its history with op replace")
    return next(message for message in reversed(change.history) if message.position == position)


def _position_of(change: Change, message_id: str) -> int | None:
    position, rewind_to = change.session.positions.get(message_id), change.row.rewind_to
    is_gone = position is None or position < change.first or (rewind_to is not None and position > rewind_to)
    return None if is_gone else position


def _revise(change: Change, *versions: StoredMessage) -> None:
    change.history = History(revised(change.history, change.row))
    memory, position = change.memory, versions[0].position
    # Changing a system message that is in no summary costs the session nothing else.
    is_shown = position >= memory.notes_cut or position in memory.kept
    unsummarized = ("head", *SYSTEM_ROLES) if is_shown and not memory.pending else ("head",)
    is_free = all(version.kind in unsummarized for version in versions)
    change.memory = memory.after_change(change.next_position if is_free else position)


def _only_answers(messages: Iterable[Message]) -> bool:
    return all(message.role == "tool" or RESTATED in message.native for message in messages)


def _is_question(message: StoredMessage) -> bool:
    return message.kind == "user" and not _only_answers(read(message))


def _holds_a_result(fields: Fields, format: str | None) -> bool:
    return any(message.role == "tool" for message in read_new(fields, format))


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
