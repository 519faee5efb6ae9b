"""A snapshot lets a worker load a long session without folding every row and rendering every message.

It is only a cache on the worker's disk. One that other code wrote, or that cannot be read, is passed over.
"""

from contextlib import suppress
from itertools import starmap

from msgspec import DecodeError, Struct, msgpack
from msgspec.structs import astuple, replace

from ctxstream.processors.ledger.frozen import Stretches, Thaw
from ctxstream.processors.messages.json_text import hold_text
from ctxstream.processors.messages.message import StoredMessage
from ctxstream.processors.tokens.known import source_hash
from ctxstream.streams.records.wire import MalformedRecord
from ctxstream.streams.session.outputs import Outputs
from ctxstream.streams.session.state import RowMark, Session
from ctxstream.streams.storage.codec import decode_row, encode_row
from ctxstream.streams.storage.rows import Base, Row

_INTERVAL, _INTERVAL_IF_OUTDATED = 128, 32
"""A snapshot is taken after this many new messages, or sooner once a compaction or a trim has outdated the last."""
_LEAST_MESSAGES, _MOST_BYTES = 256, 4 * 2**20
"""A shorter history is quick to load from its rows, and a larger one would be copied too often."""
_CODE = source_hash("processors/**/*.py", "processors/**/*.csv", "streams/session/*.py", "streams/storage/*.py")
"""This hashes all that decides what a session holds and shows. It is taken at the start, before any upgrade."""


class _Snapshot(Struct, frozen=True):
    code: bytes
    offset: int
    row: bytes
    """This base row holds the whole session but for its messages, which are much quicker to read as they follow."""
    messages: list[tuple[int, str, int | None, str, bool, bytes, str | None]]
    marks: list[tuple[int, int, int]]
    stored_bytes: int
    base_bytes: int
    frozen: Stretches | None


def is_due(session: Session, outputs: Outputs) -> bool:
    """Only a request that was just built can be frozen, and rows that are being deleted would take the snapshot too."""
    if outputs.result is None or outputs.obsolete:
        return False
    position, shape = session.snapshot_mark
    added = session.next_position - position
    if added < _INTERVAL_IF_OUTDATED or len(session.history) < _LEAST_MESSAGES or session.history.size > _MOST_BYTES:
        return False
    # The session has no ledger if the sandbox built the request.
    return session.cache.ledger is not None and (added >= _INTERVAL or shape != _shape(session))


def take(session: Session) -> bytes:
    session.snapshot_mark = (session.next_position, _shape(session))
    sources, turns = tuple(session.sources.items()), tuple(session.turns.items())
    row = Row(session.active_at, session.seq, session.ended, session.owner, session.resends, session.erased_at)
    row.base = Base(session.floor, session.next_position, (), session.next_position, sources, turns)
    row.settings, row.snippets, row.memory = session.settings, session.snippets, session.memory._asdict()
    row.masks, row.aborted, row.counts = session.masks, session.aborted, session.cache.known.all_saved()
    frozen = None
    with suppress(Thaw):
        frozen = session.cache.freeze(session.history, session.memory.view)
    sizes = session.stored_bytes, session.base_bytes
    messages = [(one.position, one.id, one.at, one.kind, one.pinned, one.body, one.format) for one in session.history]
    marks = list(map(astuple, session.rows))
    return msgpack.encode(_Snapshot(_CODE, session.offset, encode_row(row), messages, marks, *sizes, frozen))


def restore(session_id: str, value: bytes | None) -> Session:
    """Return the session as the snapshot has it, or else an empty one. Either needs the rows after its `offset`."""
    session = Session(session_id)
    try:
        if not value or (snapshot := msgpack.decode(value, type=_Snapshot)).code != _CODE:
            return session
        row = decode_row(snapshot.offset, snapshot.row)
    except (DecodeError, MalformedRecord):
        return session
    assert row.base is not None
    messages = [
        StoredMessage(position, name, at, kind, pinned, hold_text(json), format)
        for position, name, at, kind, pinned, json, format in snapshot.messages
    ]
    row.base = replace(row.base, kept=tuple(messages))
    session.apply(row)
    session.rows = list(starmap(RowMark, snapshot.marks))
    session.stored_bytes, session.base_bytes = snapshot.stored_bytes, snapshot.base_bytes
    session.snapshot_mark = (session.next_position, _shape(session))
    try:
        if snapshot.frozen:
            session.cache.start_from(snapshot.frozen, session.history, session.memory.view)
    except Thaw:
        session.thaw()
    return session


def _shape(session: Session) -> object:
    return session.floor, session.memory.view
