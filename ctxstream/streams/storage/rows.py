"""These are stored: the rows of the history table, their keys, and a worker's notes on how far it has come.

Each event gives one immutable row, keyed by session and log offset. A row is one record, so it is never half stored,
and a worker that has lost the partition can only repeat a row.

A struct's field names are its stored keys, and a named tuple is stored as an array. See docs/contributing.md before
you change either.
"""

from collections.abc import Mapping
from typing import Any, Generic, NamedTuple

from msgspec import Struct
from typing_extensions import TypeVar

from ctxstream.processors.messages.message import StoredMessage
from ctxstream.processors.state.agent import Excerpt
from ctxstream.processors.tokens.calibration import Calibrations

_OFFSET_DIGITS = 16
NOWHERE = -1
"""An aborted message has this position if it is known only by its hash."""

# The codec fills in other types for these: to pass on JSON unparsed, and to parse each field of the memory as its type.
MessageT = TypeVar("MessageT", default=StoredMessage)
SettingsT = TypeVar("SettingsT", default=bytes | None)
MemoryT = TypeVar("MemoryT", default=Mapping[str, Any])


class Snippets(NamedTuple):
    """This knowledge and these memories are shown until the next user message."""

    knowledge: tuple[Excerpt, ...] = ()
    memories: tuple[Excerpt, ...] = ()


class Aborted(NamedTuple):
    """A message that a guard plugin aborted is known by its position, its hash and the `seq` of its turn."""

    position: int
    digest: str
    seq: int


class Base(Struct, Generic[MessageT], frozen=True):
    """A base makes the rows below `floor` obsolete, by repeating whatever of them is still needed."""

    floor: int
    first: int
    """Messages below this position are gone, except for `kept`."""
    kept: tuple[MessageT, ...]
    next_position: int
    sources: tuple[tuple[int, int], ...]
    turns: tuple[tuple[str, int], ...]
    """These are the latest turn ids from below the floor, with their offsets."""


class Status(Struct, omit_defaults=True, gc=False):
    """Every row repeats these fields, so that the newest row alone tells the state of its session."""

    active_at: int
    """This is when the session was last active, or when it ended."""
    seq: int
    ended: str | None = None
    owner: str | None = None
    resends: bool = False
    """This is true if the sender repeats the history and the settings with each turn."""
    erased_at: int | None = None
    """This is when an earlier session of this id was forgotten."""


class Row(Status, Generic[MessageT, SettingsT, MemoryT]):
    """A row holds what one event changed. With a base, `settings`, `snippets` and `memory` are whole."""

    offset: int = 0
    """The event's offset in the session log is stored in the row's key, not in its value."""
    source: tuple[int, int] | None = None
    """This is the turn's partition and offset on `turns`."""
    turn_id: str | None = None
    """It is set only if the turn was applied."""
    rewind_to: int | None = None
    delete: int | None = None
    memory: MemoryT | None = None
    """These are the fields of `Memory` that changed, with their new values."""
    append: tuple[MessageT, ...] = ()
    edit: MessageT | None = None
    base: Base[MessageT] | None = None
    settings: SettingsT = None  # type: ignore[assignment]
    snippets: Snippets | None = None
    aborted: tuple[Aborted, ...] | None = None
    """These are all the session's aborted messages, if they changed."""
    calibration: Calibrations | None = None
    """This is `Memory.calibration`. It is apart from `memory` because every request changes it."""
    masks: tuple[str, ...] | None = None
    """This says what the session's profile and pipeline redact, which is needed once they are removed."""
    counts: str | None = None
    """New token counts only save work. Which ones are new depends on what the worker had in memory."""

    encoded: bytes | None = None
    """The codec keeps the stored value here."""
    size: int = 0
    """The codec notes that value's length without `counts`, so that it is the same on every worker."""


class Checkpoint(Struct, frozen=True):
    """A checkpoint says how much of the changelog is on this disk. It is stored in the same write as the rows."""

    position: int = 0
    """This is the next offset to read from the changelog."""
    last_record: tuple[int, int, str] | None = None
    """The offset, time and key (in hex) of the last record applied tell whether the topic is still the same one."""
    log_offset: int = -1
    """This is the newest offset of the session log that has a row."""
    current_at: float = 0
    """At this time the disk was last known to have missed no tombstone."""


class Move(Struct, frozen=True):
    """A move says how far `ctxstream repartition` has come with one partition."""

    log_end: int
    """Its session log ended here when the move began."""
    copied: bool
    """This is true once all that must leave the partition is in its new place."""


class CommitNote(Struct, frozen=True, omit_defaults=True):
    """A note says how far the other topics had come when an offset of the session log was committed."""

    partitions: int
    """The session log had this many partitions."""
    changelog: int
    turns: tuple[int, int] | None
    """This names a partition of `turns`, and how far it had been read."""
    move: Move | None = None
    """It is set while the sessions are being moved to `partitions`."""
    worker: str | None = None
    """It is set while a worker with plugins serves the partition, so a successor finds it only if that one died."""


def row_prefix(session_id: str) -> bytes:
    """The id's length comes first, so that no session's prefix starts another's."""
    encoded = session_id.encode()
    return b"%d:%b/" % (len(encoded), encoded)


def row_key(session_id: str, offset: int) -> bytes:
    """A session's keys sort by offset."""
    return b"%b%016d" % (row_prefix(session_id), offset)


def split_row_key(key: bytes) -> tuple[str, int]:
    return key[key.index(b":") + 1 : -_OFFSET_DIGITS - 1].decode(), int(key[-_OFFSET_DIGITS:])


def parse_row_key(key: bytes | None) -> tuple[str, int] | None:
    """Split a key that someone else may have written. Returns None if it is not a row's."""
    try:
        parts = split_row_key(key or b"")
    except ValueError:
        return None
    return parts if row_key(*parts) == key else None
