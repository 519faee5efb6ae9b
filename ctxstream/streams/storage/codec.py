"""Write and read rows, events of the session log, checkpoints and commit notes.

Every reader raises `NewerFormat` for a later release's record, and `MalformedRecord` for a damaged one.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypedDict, TypeVar, get_type_hints

from msgspec import UNSET, Raw, Struct, UnsetType, convert
from msgspec.structs import asdict, replace

from ctxstream.processors import Memory
from ctxstream.processors.messages.json_text import decoder, dumps, hold_text, loads
from ctxstream.processors.messages.message import StoredMessage
from ctxstream.processors.pausing import may_pause
from ctxstream.streams.records.events import Event, ExpireEvent, RejectedEvent, SummaryEvent, TurnEvent
from ctxstream.streams.records.wire import FORMAT, MalformedRecord, Record, Refusal, load_versioned
from ctxstream.streams.storage.rows import Checkpoint, CommitNote, Row, Status

T = TypeVar("T")

_OPENING = b'{"v":%d,' % FORMAT
_KNOWN_OPENINGS = tuple(b'{"v":%d,' % number for number in range(FORMAT, 0, -1))
_RETIRED_SETTINGS = {
    "texts": ("summary_keywords", "repeated_line", "summary_calls", "summary_results"),
    "tool_response_retention_strategy": ("stages",),
}
_MEMORY_TYPES = {name: kind | int | float | str | bool | None for name, kind in get_type_hints(Memory).items()}
"""Any plain value is kept as it is, because plugins have stored floats where `Memory` says `int`."""
_MemoryChanges = TypedDict("_MemoryChanges", _MEMORY_TYPES, total=False)  # type: ignore[misc]
_COUNTS_FRAME = len(',"counts":""')
_TURN_KEY = b',"turn":'
_TURN_EVENT = _OPENING + b'"kind":"turn","partition":%d,"offset":%d,"at":%d%b' + _TURN_KEY + b"%b}"
_EVENT_TYPES: dict[str, type[Event]] = {"rejected": RejectedEvent, "summary": SummaryEvent, "expire": ExpireEvent}
_EVENT_KINDS = {event_type: kind for kind, event_type in _EVENT_TYPES.items()}


class _MessageArray(Struct, array_like=True, gc=False):
    position: int
    id: str
    at: int | None
    kind: str
    pinned: bool
    body: Raw
    format: str | None = None


class _Logged(Struct):
    """An event of the session log names its record on `turns`, if it has one. The key is left out if it is the id."""

    kind: str
    at: int
    partition: int | None = None
    offset: int | None = None
    key: bytes | UnsetType | None = UNSET
    turn: dict[str, Any] | None = None


_ROW, _MEMORY, _LOGGED = decoder(Row[_MessageArray, Raw, _MemoryChanges]), decoder(_MemoryChanges), decoder(_Logged)
_STATUS, _CHECKPOINT, _NOTE = decoder(Status), decoder(Checkpoint), decoder(CommitNote)


def encode_row(row: Row) -> bytes:
    """Return the row's value on the history topic. It is kept with the row, which must not change afterwards."""
    if row.encoded is None:
        stored: Row[Any, Any, Any] = replace(row, offset=0, size=0)
        _convert_json(stored, _as_array, Raw)
        try:
            if row.memory:
                # A live session must write the bytes that a restored one would, such as 1.0 for a weight of 1.
                stored.memory = _MEMORY(dumps(row.memory))
            value = _write(stored)
            may_pause()
            _ROW(value)  # A row that could not be read back would cost the whole session.
        except ValueError as error:
            raise Refusal("internal_error", f"the session's state cannot be stored: {error}") from None
        row.encoded, row.size = value, len(value) - (len(row.counts) + _COUNTS_FRAME if row.counts else 0)
    return row.encoded


def decode_row(offset: int, value: bytes) -> Row:
    row: Row[Any, Any, Any] = _read(value, _ROW)
    try:
        _convert_json(row, _from_array, _current_settings)
    except ValueError as error:
        raise MalformedRecord(f"not a row: {error}") from None
    row.offset, row.encoded = offset, value
    row.size = len(value) - (len(row.counts) + _COUNTS_FRAME if row.counts else 0)
    return row


def peek(value: bytes) -> Status:
    """Read only a row's status, and skip the rest, which may be megabytes."""
    return _read(value, _STATUS)


def renumbered(rows: Mapping[int, bytes]) -> Iterator[bytes]:
    """Yield a session's rows as they must be at the offsets 0, 1, 2 and so on, for a move to another partition."""
    offsets = sorted(rows)
    for offset in offsets:
        try:
            row = decode_row(offset, rows[offset])
        except MalformedRecord:
            yield rows[offset]  # A worker says so when the session is next used.
            continue
        if base := row.base:  # Only base rows name offsets, so the others keep their bytes.
            # A turn whose row is gone stays below the floor, at -1 if need be.
            turns = tuple((turn, bisect_right(offsets, at) - 1) for turn, at in base.turns)
            row.base, row.encoded = replace(base, floor=bisect_left(offsets, base.floor), turns=turns), None
        yield encode_row(row)


def encode_checkpoint(checkpoint: Checkpoint) -> bytes:
    return _write(checkpoint)


def decode_checkpoint(value: bytes) -> Checkpoint:
    return _read(value, _CHECKPOINT)


def encode_note(note: CommitNote) -> str:
    return _write(note).decode()


def decode_note(text: str | None) -> CommitNote | None:
    """Return None if the offset has no note, as after an operator has reset it."""
    try:
        return _read((text or "").encode(), _NOTE)
    except MalformedRecord:
        return None


def encode_event(event: Event) -> bytes:
    """Return the value of a session log record. Its key is the session's id, and its headers are the turn's."""
    if isinstance(event, TurnEvent):
        source = event.source
        key = b"" if source.key == event.session_id.encode() else b',"key":' + dumps(source.key)
        # The turn goes in last and byte for byte, so that a dead letter can still carry the original.
        return _TURN_EVENT % (source.partition, source.offset, source.at, key, source.value or b"{}")
    details = asdict(event)
    del details["session_id"]
    if source := details.pop("source", None):
        details = {"partition": source.partition, "offset": source.offset, "at": source.at} | details
    return _write({"kind": _EVENT_KINDS[type(event)]} | details)


def decode_event(record: Record) -> Event:
    value, source = record.value or b"", None
    logged = _read(value, _LOGGED)
    if not record.key:
        raise MalformedRecord("the record has no key")
    try:
        session_id = record.key.decode()
        if logged.partition is not None and logged.offset is not None:
            key = record.key if logged.key is UNSET else logged.key
            turn = None if logged.turn is None else value.partition(_TURN_KEY)[2][:-1]
            source = Record(logged.partition, logged.offset, logged.at, key, turn, record.headers)
            if logged.kind == "turn" and logged.turn is not None:
                return TurnEvent(session_id, source, logged.turn)
        return convert(loads(value) | {"session_id": session_id, "source": source}, _EVENT_TYPES[logged.kind])
    except (KeyError, ValueError) as error:
        raise MalformedRecord(f"not a session log event: {type(error).__name__}: {error}") from None


def _write(value: object) -> bytes:
    return _OPENING + dumps(value)[1:]


def _read(value: bytes, decode: Callable[[bytes | str], T]) -> T:
    if not value.startswith(_KNOWN_OPENINGS):
        load_versioned(value)
    try:
        record: T = loads(value, decode)
    except ValueError as error:
        raise MalformedRecord(str(error)) from None
    return record


def _convert_json(row: Row[Any, Any, Any], message: Callable[[Any], Any], settings: Callable[[Any], Any]) -> None:
    row.append = tuple(map(message, row.append))
    if row.edit:
        row.edit = message(row.edit)
    if row.base:
        row.base = replace(row.base, kept=tuple(map(message, row.base.kept)))
    if row.settings:
        row.settings = settings(row.settings)


def _as_array(one: StoredMessage) -> tuple[object, ...]:
    may_pause()
    array = (one.position, one.id, one.at, one.kind, one.pinned, Raw(bytes(one.json)))
    return array if one.format is None else (*array, one.format)


def _from_array(one: _MessageArray) -> StoredMessage:
    may_pause()
    return StoredMessage(one.position, one.id, one.at, one.kind, one.pinned, hold_text(bytes(one.body)), one.format)


def _current_settings(raw: Raw) -> bytes:
    """Drop the settings that earlier releases accepted, and for which the session would now be refused."""
    stored = bytes(raw)
    if not any(name.encode() in stored for names in _RETIRED_SETTINGS.values() for name in names):
        return stored
    settings = loads(stored)
    for group, names in _RETIRED_SETTINGS.items():
        if isinstance(values := settings.get(group), dict):
            settings[group] = {name: value for name, value in values.items() if name not in names}
    return dumps(settings)
