"""An assignment is a worker's time with one set of partitions: it restores them, serves them and hands them over."""

import asyncio
import logging
import time
from collections.abc import Collection, Mapping

from aiokafka import TopicPartition

from ctxstream.streams.kafka.groups import REMEDY
from ctxstream.streams.system.tasks import first_of, stop_all
from ctxstream.streams.worker import offsets
from ctxstream.streams.worker.agents import Sessions
from ctxstream.streams.worker.commits import Commits
from ctxstream.streams.worker.errors import StartOver
from ctxstream.streams.worker.expiry import Sweep
from ctxstream.streams.worker.feed import Feed, Sink
from ctxstream.streams.worker.lanes import Lanes
from ctxstream.streams.worker.pacer import Pacer
from ctxstream.streams.worker.restore import restore
from ctxstream.streams.worker.services import Services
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
        self._services = services
        sources = services.topology.names.turns, services.topology.names.session_log
        self._assigned = [tp for tp in assigned if tp.topic in sources]
        self._session_log = services.topology.names.session_log
        self._partitions = sorted(tp.partition for tp in assigned if tp.topic == self._session_log)
        self._writer = Writer(services)
        pacer = Pacer()
        sessions = Sessions(services, self._writer, pacer)
        self._lanes = Lanes(services.config.service.worker, sessions, pacer, self._writer)
        sinks: tuple[Sink, Sink] = self._writer, self._lanes
        self._feeds = {name: Feed(services, name, sink) for name, sink in zip(sources, sinks, strict=True)}
        self._sweep = Sweep(services, self._writer, self._partitions)
        self._commits = Commits(services, self._writer)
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
        return next(filter(None, (feed.lasting_failure() for feed in self._feeds.values())), None)

    async def serve(self, over: asyncio.Event) -> None:
        """Work until `over` is set, then drain. It raises `StartOver`, or whatever must stop the worker."""
        self._close_other_partitions()
        writing, reading = asyncio.create_task(self._writer.run()), asyncio.create_task(self._read())
        answering = asyncio.create_task(self._lanes.run())
        drained = False
        try:
            await first_of(writing, reading, answering, over.wait())
            # Once the group may have moved on, whatever is in flight is the next owner's to write.
            replaced = self._services.group.until_membership_is(False)
            draining = self._drain(reading, answering)
            drained = bool(await first_of(writing, draining, replaced, asyncio.sleep(_DRAIN_SECONDS)))
        finally:
            self._lanes.close()
            await stop_all(writing, reading, answering)
            if not drained:
                self._services.cache.clear()
            self._services.metrics.set_lag({})

    def _close_other_partitions(self) -> None:
        services = self._services
        for partition in services.store.checkpoints.keys() - set(self._partitions):
            services.cache.drop_partition(partition)
        services.store.keep_only(self._partitions)

    async def _drain(self, reading: asyncio.Task[None], answering: asyncio.Task[None]) -> bool:
        self._lanes.close()
        await _cancel(reading)
        await first_of(answering, self._lanes.until_idle(), asyncio.sleep(_FINISHING_SECONDS))
        await _cancel(answering)
        await self._writer.flush()
        await self._commits.commit(handing_over=True)
        return not self._writer.stopped

    async def _read(self) -> None:
        await self._wait_while_records_are_lost()
        starts = await offsets.starts(self._services, self._assigned)
        ends = await self._services.group.ends(self._assigned)
        self._commits.begin(starts, ends)
        async with asyncio.TaskGroup() as tasks:
            for tp, start in starts.items():
                self._feeds[tp.topic].high_waters[tp] = ends[tp]
                if tp.topic != self._session_log:
                    self._feeds[tp.topic].add(tp.partition, start.position)
            for feed in self._feeds.values():
                tasks.create_task(feed.run())
            tasks.create_task(self._commit_and_report())
            tasks.create_task(self._watch_for_others_losses())
            await self._restore_all({tp: start for tp, start in starts.items() if tp.topic == self._session_log})
            tasks.create_task(self._sweep.run())
            tasks.create_task(self._maintain())
            tasks.create_task(self._keep_changelog_compacting())

    async def _wait_while_records_are_lost(self) -> None:
        """Any session may have had a turn among them, so no partition is served until the operator accepts that."""
        while lost := await offsets.lost(self._services):
            count, topics = sum(map(len, lost.values())), " and ".join(sorted({tp.topic for tp in lost}))
            self._services.metrics.lost.value = count
            if self._loss is None:
                self._loss = f"Kafka deleted unread records of {topics}: {REMEDY}"
                log.error(self._loss, extra={"records": count})
            await asyncio.sleep(_LOSS_CHECK_SECONDS)
        self._services.metrics.lost.value = 0
        self._loss = None

    async def _watch_for_others_losses(self) -> None:
        """A feed notices a loss in its own partitions. Another worker's commit lags, so that takes two looks."""
        earlier: dict[TopicPartition, range] = {}
        while True:
            await asyncio.sleep(_LOSS_CHECK_SECONDS)
            lost = await offsets.lost(self._services, skipping=self._assigned)
            if any(tp in earlier and earlier[tp].start == gap.start for tp, gap in lost.items()):
                raise StartOver("Kafka deleted records that another worker had not read")
            earlier = lost

    async def _restore_all(self, starts: Mapping[TopicPartition, offsets.Start]) -> None:
        began = time.monotonic()
        async with asyncio.TaskGroup() as tasks:
            for tp, start in starts.items():
                tasks.create_task(self._restore_then_feed(tp, start))
        log.info(
            "serving", extra={"partitions": self._partitions, "restore_seconds": round(time.monotonic() - began, 3)}
        )

    async def _restore_then_feed(self, tp: TopicPartition, start: offsets.Start) -> None:
        def report(remaining: int) -> None:
            self._restoring[tp.partition] = remaining
            self._services.metrics.restore_remaining.value = sum(self._restoring.values())

        await restore(self._services, tp.partition, start.changelog, report)
        if (newest := self._services.store.checkpoints[tp.partition].log_offset) >= start.position:
            await offsets.require_length(self._services, tp, newest + 1)
        report(0)
        await self._commits.serve(tp)
        self._feeds[tp.topic].add(tp.partition, start.position)
        del self._restoring[tp.partition]

    async def _commit_and_report(self) -> None:
        while True:
            self._report()
            await asyncio.sleep(_COMMIT_SECONDS)
            await self._commits.commit()

    def _report(self) -> None:
        services, done = self._services, self._commits.positions
        ends = {tp: end for feed in self._feeds.values() for tp, end in feed.high_waters.items()}
        services.metrics.set_lag({(tp.topic, tp.partition): max(0, end - done[tp]) for tp, end in ends.items()})
        services.metrics.live_sessions.value = self._sweep.live_sessions
        services.metrics.cached_sessions.value = len(services.cache)
        services.metrics.cached_bytes.value = services.cache.bytes

    async def _maintain(self) -> None:
        while True:
            if self._services.group.is_member:
                self._services.store.maintain(self._partitions)
            await asyncio.sleep(_MAINTENANCE_SECONDS)

    async def _keep_changelog_compacting(self) -> None:
        """Kafka compacts only closed segments, and closes one only at a write. Erased text must not wait for a turn."""
        lag_seconds = 3600 * self._services.config.service.kafka.retention_hours.history
        while True:
            await asyncio.sleep(min(_MAINTENANCE_SECONDS, max(lag_seconds, 1)))
            for partition in self._partitions:
                self._writer.delete_row(partition, session_id="", log_offset=0)  # No session has this id.
            self._writer.send_soon()


async def _cancel(task: asyncio.Task[None]) -> None:
    """Cancel the task, and raise its failure if it had one."""
    task.cancel()
    await asyncio.wait([task])
    if not task.cancelled():
        await first_of(task)
