"""An assignment is a worker's time with one set of partitions: it restores them, serves them and hands them over.

It commits the session log's offsets with a mark by which a successor can tell that this worker died. Their metadata
also says how far the other topics had come, so that a worker can tell when one has been truncated or created again.
"""

import asyncio
import logging
import time
from collections.abc import Collection, Mapping
from functools import partial

from aiokafka import TopicPartition
from aiokafka.structs import OffsetAndMetadata

from ctxstream.streams.admin.cluster import gaps
from ctxstream.streams.config.pipelines import names_plugins
from ctxstream.streams.kafka.connection import RETRY_SECONDS
from ctxstream.streams.kafka.errors import TopicError
from ctxstream.streams.storage.codec import decode_note, encode_note
from ctxstream.streams.storage.rows import CommitNote, row_key
from ctxstream.streams.system.tasks import first_of, stop_all
from ctxstream.streams.worker.agents import Sessions, ingest_record
from ctxstream.streams.worker.expiry import Sweep
from ctxstream.streams.worker.feed import Feed
from ctxstream.streams.worker.lanes import Lanes, most_records
from ctxstream.streams.worker.pacer import Pacer
from ctxstream.streams.worker.restore import restore
from ctxstream.streams.worker.services import Services, StartOver
from ctxstream.streams.worker.writer import Writer

log = logging.getLogger(__name__)

_COMMIT_SECONDS = 1
_LOSS_CHECK_SECONDS = 5
_MAINTENANCE_SECONDS = 3600
_DRAIN_SECONDS = 15
_FINISHING_SECONDS = 0.5
"""A rebalance holds up every session, so an event that needs longer than this is left to the next owner."""
_STALL_SECONDS = 10


class Assignment:
    """This serves a set of partitions once. After a failed write or a rebalance, the worker makes a new one."""

    def __init__(self, services: Services, assigned: Collection[TopicPartition]) -> None:
        names, writer, pacer = services.topology.names, Writer(services), Pacer()
        self._services, self._names, self._writer = services, names, writer
        self._lanes = Lanes(services.config.service.worker, Sessions(services, writer, pacer), pacer, writer)
        self._feeds = {
            names.turns: Feed(services, names.turns, partial(ingest_record, services, writer), writer),
            names.session_log: Feed(services, names.session_log, self._lanes.add, self._lanes),
        }
        self._assigned = [tp for tp in assigned if tp.topic in self._feeds]
        self._partitions = sorted(tp.partition for tp in assigned if tp.topic == names.session_log)
        self._sweep, self._offsets = Sweep(services, writer, self._partitions), _Offsets(services, writer)
        self._restoring = dict.fromkeys(self._partitions, 0)
        self._loss: str | None = None

    def unready(self) -> str | None:
        """Say why turns are not being answered, or return None if they are."""
        if self._loss:
            return self._loss
        if self._restoring:
            return "restoring sessions"
        if self._writer.stalled_seconds > _STALL_SECONDS:
            return "Kafka is not acknowledging writes"
        return next(filter(None, (feed.fetcher.failures.lasting() for feed in self._feeds.values())), None)

    async def serve(self, over: asyncio.Event) -> None:
        """Work until `over` is set, then drain. A failure drops the cache, and commits nothing more."""
        services = self._services
        services.cache.drop_partitions(*services.store.checkpoints.keys() - self._partitions)
        services.store.keep_only(self._partitions)
        writing, reading = asyncio.create_task(self._writer.run()), asyncio.create_task(self._read())
        answering = asyncio.create_task(self._lanes.run())
        drained = False
        try:
            await first_of(writing, reading, answering, over.wait())
            # Once the group may have moved on, whatever is in flight is the next owner's to write.
            replaced = services.group.until_membership_is(False)
            draining = self._drain(reading, answering)
            drained = bool(await first_of(writing, draining, replaced, asyncio.sleep(_DRAIN_SECONDS)))
        finally:
            self._lanes.close()
            await stop_all(writing, reading, answering)
            if not drained:
                services.cache.drop_partitions(*self._partitions)
            services.metrics.set_lag({})

    async def _drain(self, reading: asyncio.Task[None], answering: asyncio.Task[None]) -> bool:
        self._lanes.close()
        await _cancel(reading)
        await first_of(answering, self._lanes.until_idle(), asyncio.sleep(_FINISHING_SECONDS))
        await _cancel(answering)
        await self._writer.flush()
        await self._offsets.commit(handing_over=True)
        return not self._writer.stopped

    async def _read(self) -> None:
        await self._wait_while_records_are_lost()
        ends = await self._services.group.ends(self._assigned)
        notes = await self._offsets.take_over(ends)
        for tp, position in self._offsets.positions.items():
            self._feeds[tp.topic].high_waters[tp.partition] = ends[tp]
            if tp.topic == self._names.turns:
                self._feeds[tp.topic].add(tp.partition, position)
        async with asyncio.TaskGroup() as tasks:
            for feed in self._feeds.values():
                tasks.create_task(feed.run())
            tasks.create_task(self._commit_and_report())
            tasks.create_task(self._watch_for_others_losses())
            began, own = time.monotonic(), [tp for tp in self._assigned if tp.topic == self._names.session_log]
            await asyncio.gather(*(tasks.create_task(self._restore_then_feed(tp, notes[tp].changelog)) for tp in own))
            seconds = round(time.monotonic() - began, 3)
            log.info("serving", extra={"partitions": self._partitions, "restore_seconds": seconds})
            tasks.create_task(self._sweep.run())
            tasks.create_task(self._maintain())

    async def _lost(self, skipping: Collection[TopicPartition] = ()) -> dict[TopicPartition, range]:
        """Find what Kafka has deleted unread of `turns` and the session log, whichever workers own the partitions."""
        group, partitions = self._services.group, set(self._services.topology.partitions_of(*self._feeds))
        if not (partitions := partitions.difference(skipping)):
            return {}
        beginnings = await group.beginnings(partitions)  # Asked first, so that no commit seems to lag behind them.
        return gaps(await group.committed(partitions), beginnings)

    async def _wait_while_records_are_lost(self) -> None:
        """Any session may have had a turn among them, so no partition is served until the operator accepts that."""
        while lost := await self._lost():
            count, topics = sum(map(len, lost.values())), " and ".join(sorted({tp.topic for tp in lost}))
            self._services.metrics.lost.value = count
            if self._loss is None:
                remedy = "stop the `process` workers and run `ctxstream accept-loss`"
                self._loss = f"Kafka deleted unread records of {topics}: {remedy}"
                log.error(self._loss, extra={"records": count})
            await asyncio.sleep(_LOSS_CHECK_SECONDS)
        self._services.metrics.lost.value, self._loss = 0, None

    async def _watch_for_others_losses(self) -> None:
        """A feed notices a loss in its own partitions. Another worker's commit lags, so that takes two looks."""
        earlier: dict[TopicPartition, range] = {}
        while True:
            await asyncio.sleep(_LOSS_CHECK_SECONDS)
            lost = await self._lost(skipping=self._assigned)
            if any(tp in earlier and earlier[tp].start == gap.start for tp, gap in lost.items()):
                raise StartOver("Kafka deleted records that another worker had not read")
            earlier = lost

    async def _restore_then_feed(self, tp: TopicPartition, changelog: int) -> None:
        def report(remaining: int) -> None:
            self._restoring[tp.partition] = remaining
            self._services.metrics.restore_remaining.value = sum(self._restoring.values())

        await restore(self._services, tp.partition, changelog, report)
        report(0)
        await self._offsets.serve(tp)
        self._feeds[tp.topic].add(tp.partition, self._offsets.positions[tp])
        del self._restoring[tp.partition]

    async def _commit_and_report(self) -> None:
        metrics, cache = self._services.metrics, self._services.cache
        while True:
            done = self._offsets.positions.items()
            metrics.set_lag({tp: max(0, self._feeds[tp.topic].high_waters[tp.partition] - at) for tp, at in done})
            metrics.live_sessions.value = self._sweep.live_sessions
            metrics.cached_sessions.value, metrics.cached_bytes.value = len(cache), cache.bytes
            await asyncio.sleep(_COMMIT_SECONDS)
            await self._offsets.commit()

    async def _maintain(self) -> None:
        lag_seconds = 3600 * self._services.config.service.kafka.retention_hours.history
        while True:
            if self._services.group.member.is_member:
                self._services.store.maintain(self._partitions)
            await asyncio.sleep(min(_MAINTENANCE_SECONDS, max(lag_seconds, 1)))
            # Kafka compacts only closed segments, and closes one only at a write. Erased text must not wait for a turn.
            for partition in self._partitions:
                self._writer.put_row(partition, row_key("", 0), None)  # No session has this id.
            self._writer.send_soon()


class _Offsets:
    """This knows where each input goes on, which is at its commit and never where some earlier fetch stopped."""

    def __init__(self, services: Services, writer: Writer) -> None:
        self._services, self._writer, self._names = services, writer, services.topology.names
        self._committed: dict[TopicPartition, tuple[int, str | None]] = {}
        """For each input, this holds the committed position and the worker that its note names."""
        self._served: set[TopicPartition] = set()
        self._one_at_a_time = asyncio.Lock()

    @property
    def positions(self) -> dict[TopicPartition, int]:
        """Return, for each input, the position below which every write is complete."""
        return {tp: position for tp, (position, _) in self._committed.items()} | self._writer.written

    async def take_over(self, ends: Mapping[TopicPartition, int]) -> dict[TopicPartition, CommitNote]:
        """Read the commits of the inputs that end at `ends`, and return their notes. Changed topics raise."""
        services, topology, guard = self._services, self._services.topology, self._services.guard
        partitions = {*ends, *topology.partitions_of(self._names.session_log)}
        commits = dict.fromkeys(partitions, OffsetAndMetadata(0, "")) | await services.group.committed(partitions)
        unknown = CommitNote(topology.session_partitions, changelog=0, turns=None)
        notes = {tp: decode_note(commit.metadata) or unknown for tp, commit in commits.items()}
        for note in notes.values():
            if note.move:
                command = f"ctxstream repartition --partitions {note.partitions}"
                raise TopicError(f"`{command}` is unfinished: let it run to its end")
            topology.require_session_partitions(note.partitions)
        for partition, position in {note.turns for note in notes.values() if note.turns}:
            await services.require_length(TopicPartition(self._names.turns, partition), position)
        self._committed = {tp: (commits[tp].offset, notes[tp].worker) for tp in ends}
        orphaned = [tp for tp in ends if notes[tp].worker not in (None, guard.worker_id)]
        guard.suspect_below = {tp.partition: ends[tp] for tp in orphaned if ends[tp] > commits[tp].offset}
        if guard.suspect_below:
            about = {"partitions": sorted(guard.suspect_below)}
            log.info("the last worker did not hand over, so the turns that it left run in a sandbox", extra=about)
        return notes

    async def serve(self, tp: TopicPartition) -> None:
        """Mark a restored partition of the session log as this worker's. Call it before the partition is read."""
        services, suspect_below = self._services, self._services.guard.suspect_below
        answered, position = services.store.checkpoints[tp.partition].log_offset + 1, self._committed[tp][0]
        if answered > position:
            await services.require_length(tp, answered)
        if tp.partition in suspect_below:
            # The dead worker cannot have read further than its lanes held. The rest of a backlog is spared the sandbox.
            reach = max(answered, position) + most_records(services.config.service.worker)
            suspect_below[tp.partition] = min(suspect_below[tp.partition], reach)
        self._served.add(tp)
        while not await self.commit():
            await asyncio.sleep(RETRY_SECONDS)

    async def commit(self, handing_over: bool = False) -> bool:
        """Commit what is finished, and return whether that worked."""
        services = self._services
        is_marked = not handing_over and names_plugins(services.config.service.pipelines)
        own = services.guard.worker_id if is_marked else None
        async with self._one_at_a_time:
            wanted = {tp: (position, self._worker_at(tp, position, own)) for tp, position in self.positions.items()}
            due = {tp: progress for tp, progress in wanted.items() if progress != self._committed[tp]}
            offsets = {tp: OffsetAndMetadata(at, self._note(tp, worker)) for tp, (at, worker) in due.items()}
            if due and not await services.group.try_commit(offsets):
                return False
            self._committed |= due
            return True

    def _note(self, tp: TopicPartition, worker: str | None) -> str:
        if tp.topic != self._names.session_log:
            return ""
        turns = [(each.partition, at) for each, at in self.positions.items() if each.topic == self._names.turns]
        furthest = max(turns, key=lambda place: place[1], default=None)
        changelog = self._services.store.checkpoints[tp.partition].position
        return encode_note(CommitNote(self._services.topology.session_partitions, changelog, furthest, worker=worker))

    def _worker_at(self, tp: TopicPartition, position: int, own: str | None) -> str | None:
        """A dead worker's mark stays until the turns that it left are answered, whoever answers them."""
        is_ours = tp in self._served and position >= self._services.guard.suspect_below.get(tp.partition, 0)
        return own if is_ours else self._committed[tp][1]


async def _cancel(task: asyncio.Task[None]) -> None:
    """Cancel the task, and raise its failure if it had one."""
    task.cancel()
    await asyncio.wait([task])
    if not task.cancelled():
        await first_of(task)
