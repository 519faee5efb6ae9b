"""Give the session log and the history more partitions, and move each session to the one that its id then hashes to.

1. Each committed offset of the session log gets a note that a move is under way. Workers refuse to start on it.
2. The topics grow.
3. One partition after another: its leaving sessions' rows are copied, and the events that no worker has finished are
   written again to where they now belong. Its offset is committed past those, and only then are the old rows deleted.
4. The notes get the new count.

A second run repeats whatever the notes do not show as done, which is harmless: a row's copy always has the same key and
value, and a session drops an event that it has seen.
"""

import sqlite3
from collections.abc import Callable
from contextlib import closing
from itertools import groupby

from aiokafka.structs import OffsetAndMetadata
from msgspec.structs import replace

from ctxstream.processors import CtxstreamError
from ctxstream.streams.admin.cluster import Cluster, open_cluster
from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.kafka.layout import partition_of
from ctxstream.streams.kafka.producer import TopicWriter, open_writer
from ctxstream.streams.kafka.reader import read_topic
from ctxstream.streams.records.events import ExpireEvent
from ctxstream.streams.records.wire import MalformedRecord, Record
from ctxstream.streams.storage.codec import decode_event, decode_note, encode_event, encode_note, renumbered
from ctxstream.streams.storage.rows import CommitNote, Move, parse_row_key, row_key
from ctxstream.streams.system import terminal


async def repartition(service: ServiceConfig, count: int) -> bool:
    """Return False if the state already has this many partitions. It raises `CtxstreamError` if a worker runs."""
    async with open_cluster(service) as cluster:
        names = cluster.names
        await cluster.require_stopped("process", "summarize")
        if await cluster.lost(names.session_log):
            raise CtxstreamError(f"Kafka deleted unread records of {names.session_log}: run `ctxstream accept-loss`")
        if not (moving := await _begin(cluster, count)):
            return False
        await cluster.grow([names.session_log, names.history, names.summary_requests], count)
        history = await cluster.extent(names.history)
        async with open_writer(service, names.history) as rows, open_writer(service, names.session_log) as events:
            with terminal.progress("records", sum(len(history[partition]) for partition in moving)) as advance:
                for partition in moving:
                    await _PartitionMove(cluster, rows, events, partition, count).run(advance)
        await cluster.require_stopped("process", "summarize")
        await _finish(cluster, count)
    return True


async def _notes(cluster: Cluster) -> dict[int, tuple[int, CommitNote | None]]:
    committed = await cluster.committed(cluster.names.session_log)
    return {partition: (commit.offset, decode_note(commit.metadata)) for partition, commit in committed.items()}


async def _begin(cluster: Cluster, count: int) -> list[int]:
    """Return the partitions that sessions are to leave."""
    log, history = await cluster.extent(cluster.names.session_log), await cluster.extent(cluster.names.history)
    notes = await _notes(cluster)
    if moving := {partition: note for partition, (_, note) in notes.items() if note and note.move}:
        if (begun := next(iter(moving.values())).partitions) != count:
            raise CtxstreamError(f"a move to {begun} partitions is unfinished: run it again with --partitions {begun}")
        return sorted(moving)
    if count < (present := max(len(log), len(history))):
        raise CtxstreamError(f"there are {present} partitions, and Kafka cannot remove any: {count} is too few")
    if {len(log), len(history), *(note.partitions for _, note in notes.values() if note)} == {count}:
        return []
    marked = {}
    for partition, held in log.items():
        position, note = notes.get(partition, (held.start, None))
        note = note or CommitNote(count, changelog=0, turns=None)
        if note.changelog > (end := history.get(partition, range(0)).stop):
            lost = f"ends at {end}, but {note.changelog} records were written to it"
            raise CtxstreamError(f"partition {partition} of {cluster.names.history} {lost}; see what `process` says")
        marked[partition] = _commit(position, replace(note, partitions=count, move=Move(held.stop, copied=False)))
    await cluster.commit(cluster.names.session_log, marked)
    return sorted(marked)


async def _finish(cluster: Cluster, count: int) -> None:
    notes, history = await _notes(cluster), await cluster.extent(cluster.names.history)
    finished = {}
    for partition in range(count):
        position, note = notes.get(partition, (0, None))
        turns = note.turns if note else None
        finished[partition] = _commit(position, CommitNote(count, history[partition].stop, turns))
    await cluster.commit(cluster.names.session_log, finished)


def _commit(position: int, note: CommitNote) -> OffsetAndMetadata:
    return OffsetAndMetadata(position, encode_note(note))


class _PartitionMove:
    def __init__(self, cluster: Cluster, rows: TopicWriter, events: TopicWriter, partition: int, count: int) -> None:
        self._cluster, self._partition, self._count = cluster, partition, count
        self._history, self._log = rows, events
        self._rows = sqlite3.connect("")  # A nameless temporary file, since a partition need not fit in memory.
        self._rows.execute("CREATE TABLE rows (session BLOB, offset, value, PRIMARY KEY (session, offset))")

    async def run(self, advance: Callable[[], None]) -> None:
        with closing(self._rows):
            await self._read_leaving_rows(advance)
            # Read after the rows: unless it says `copied`, no other run has deleted any of them.
            position, note = (await _notes(self._cluster))[self._partition]
            if note is None or note.move is None:
                raise CtxstreamError("another `repartition` has finished meanwhile")
            sessions = events = 0
            if not note.move.copied:
                sessions = await self._copy_rows()
                events = await self._copy_events(range(position, note.move.log_end))
                copied = _commit(note.move.log_end, replace(note, move=replace(note.move, copied=True)))
                await self._cluster.commit(self._log.topic, {self._partition: copied})
            for session, offset in self._rows.execute("SELECT session, offset FROM rows"):
                await self._history.add(row_key(session.decode(), offset), None, partition=self._partition)
            await self._history.flush()
        queued = f", and queued {terminal.counted(events, 'waiting event')} again" if events else ""
        terminal.note(f"partition {self._partition}: moved {terminal.counted(sessions, 'session')}{queued}")

    async def _read_leaving_rows(self, advance: Callable[[], None]) -> None:
        async for record in read_topic(self._cluster.service, self._history.topic, partitions=[self._partition]):
            advance()
            key = parse_row_key(record.key)
            if key and partition_of(session := key[0].encode(), self._count) != self._partition:
                if record.value is None:
                    self._rows.execute("DELETE FROM rows WHERE session = ? AND offset = ?", (session, key[1]))
                else:
                    self._rows.execute("REPLACE INTO rows VALUES (?, ?, ?)", (session, key[1], record.value))

    async def _copy_rows(self) -> int:
        """A session ignores events at or below its newest row's offset, so its new log is padded to reach past that."""
        ends = {partition: held.stop for partition, held in (await self._cluster.extent(self._log.topic)).items()}
        sessions, ordered = 0, self._rows.execute("SELECT session, offset, value FROM rows ORDER BY session, offset")
        for session, found in groupby(ordered, key=lambda row: row[0]):
            home, session_id, sessions = partition_of(session, self._count), session.decode(), sessions + 1
            rows = {offset: value for _, offset, value in found}
            for offset, value in enumerate(renumbered(rows)):
                await self._history.add(row_key(session_id, offset), value, partition=home)
            padding = encode_event(ExpireEvent(session_id, newest_offset=-1, at=0))  # It expires nothing.
            while ends[home] < len(rows):
                await self._log.add(session, padding, partition=home)
                ends[home] += 1
        await self._history.flush()
        await self._log.flush()
        return sessions

    async def _copy_events(self, unfinished: range) -> int:
        """Two events of a session are never in flight together: if the first failed, the second could pass it."""
        events, starts = 0, {self._partition: unfinished.start}
        in_flight: set[bytes | None] = set()
        async for record in read_topic(self._cluster.service, self._log.topic, starts=starts, partitions=starts.keys()):
            if record.offset in unfinished:
                if record.key in in_flight:
                    await self._log.flush()
                    in_flight.clear()
                in_flight.add(record.key)
                home = partition_of(record.key, self._count) if record.key else self._partition
                await self._log.add(record.key, self._for_new_rows(record), record.headers, home)
                events += 1
        await self._log.flush()
        return events

    def _for_new_rows(self, record: Record) -> bytes | None:
        """An expiry tick names a row by its offset, which a move changes."""
        try:
            event = decode_event(record)
        except MalformedRecord:
            return record.value
        if isinstance(event, ExpireEvent):
            query = "SELECT count(*), max(offset) FROM rows WHERE session = ?"
            rows, newest = self._rows.execute(query, (record.key,)).fetchone()
            if rows:
                return encode_event(replace(event, newest_offset=rows - 1 if newest == event.newest_offset else -1))
        return record.value
