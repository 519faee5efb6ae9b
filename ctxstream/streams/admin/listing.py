"""List the stored sessions by reading the history topic, with no help from a worker."""

from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import nullcontext

from ctxstream.streams.admin.cluster import Cluster, Progress
from ctxstream.streams.kafka.reader import read_topic
from ctxstream.streams.records.wire import MalformedRecord, Record, caller_of
from ctxstream.streams.storage.codec import peek
from ctxstream.streams.storage.rows import Status, parse_row_key

NO_CALLER = "-"
"""This stands for the caller of sessions that came with no token."""
Listed = tuple[str, Status | None]
"""This is a session's id with the status in its newest row, or with None if that row cannot be read."""


def is_of_caller(session_id: str, caller: str | None) -> bool:
    """Tell whether the session is this caller's. None stands for any caller."""
    return caller in (None, caller_of(session_id) or NO_CALLER)


async def stored_sessions(cluster: Cluster, progress: Progress | None = None) -> AsyncIterator[Listed]:
    """Yield each session that has had a turn applied and is still remembered, once.

    A repartition may move a session from a partition that is still to be read into one that has been read. It writes
    the copy before it deletes the original, so a second pass over the rows that were added meanwhile finds the copy.
    A session that is in two partitions is listed as the more recent copy has it.
    """
    service, topic = cluster.service, cluster.names.history
    newest: defaultdict[int, dict[str, tuple[int, Status | None]]] = defaultdict(dict)
    before = await cluster.extent(topic)
    with progress(sum(map(len, before.values()))) if progress else nullcontext(lambda: None) as advance:
        async for record in read_topic(service, topic):
            advance()
            _note_row(newest[record.partition], record)
    async for record in read_topic(service, topic, starts={number: held.stop for number, held in before.items()}):
        if record.value is not None:  # A deletion may belong to a later move, whose copy this pass has missed.
            _note_row(newest[record.partition], record)
    found: dict[str, Status | None] = {}
    for rows in newest.values():
        for session_id, (_, status) in rows.items():
            copies = filter(None, (status, found.get(session_id)))
            found[session_id] = max(copies, key=lambda copy: (copy.active_at, copy.seq), default=None)
    for session_id, status in found.items():
        if status is None or status.seq:
            yield session_id, status


def _note_row(newest: dict[str, tuple[int, Status | None]], record: Record) -> None:
    """Keep the offset and the status of each session's newest row."""
    if key := parse_row_key(record.key):
        session_id, offset = key
        if offset < newest.get(session_id, (-1, None))[0]:
            return
        if record.value is None:  # The newest row is deleted only with all the others.
            newest.pop(session_id, None)
            return
        try:
            newest[session_id] = offset, peek(record.value)
        except MalformedRecord:
            newest[session_id] = offset, None
