"""A worker's time with one set of partitions: restore, serve, and hand over cleanly if the group allows."""

import asyncio
import logging
import time
from collections.abc import Collection, Mapping

from aiokafka import TopicPartition
from faust.types import TopicT

from ctxstream.streams.runtime import offsets
from ctxstream.streams.runtime.expiry import Sweep
from ctxstream.streams.runtime.feed import Feed
from ctxstream.streams.runtime.parts import Parts
from ctxstream.streams.runtime.restore import restore
from ctxstream.streams.runtime.writer import Writer
from ctxstream.streams.system.tasks import first_of, stop_all

log = logging.getLogger(__name__)

_COMMIT_SECONDS = 1
_TIDY_SECONDS = 3600
_DRAIN_SECONDS = 15
_STALL_SECONDS = 10


class Tenure:
    def __init__(self, parts: Parts, sources: Mapping[str, TopicT], assigned: Collection[TopicPartition]) -> None:
        self._parts = parts
        self._assigned = [tp for tp in assigned if tp.topic in sources]
        self._session_log = parts.topology.names.session_log
        self._partitions = sorted(tp.partition for tp in assigned if tp.topic == self._session_log)
        self._writer = Writer(parts)
        self._feeds = {name: Feed(parts, topic, self._writer) for name, topic in sources.items()}
        self._sweep = Sweep(parts, self._writer, self._partitions)
        self._committed: dict[TopicPartition, int] = {}
        self._restoring = dict.fromkeys(self._partitions, 0)

    def unready(self) -> str | None:
        if self._restoring:
            return "restoring sessions"
        return "Kafka is not acknowledging writes" if self._writer.stalled_seconds > _STALL_SECONDS else None

    async def serve(self, over: asyncio.Event) -> None:
        """Work until `over` is set, then drain. Raises `StartOver`, or whatever must stop the worker."""
        self._let_go_of_others()
        writing, reading = asyncio.create_task(self._writer.run()), asyncio.create_task(self._read())
        drained = False
        try:
            await first_of(writing, reading, over.wait())
            reading.cancel()
            # Once the group may have moved on, whatever is in flight is the next owner's to write.
            replaced = self._parts.group.until_standing_is(False)
            drained = bool(await first_of(writing, self._drain(reading), replaced, asyncio.sleep(_DRAIN_SECONDS)))
        finally:
            await stop_all(writing, reading)
            if not drained:
                self._parts.cache.clear()
            self._parts.metrics.set_lag({})

    def _let_go_of_others(self) -> None:
        parts = self._parts
        for partition in parts.store.checkpoints.keys() - set(self._partitions):
            parts.cache.drop_partition(partition)
        parts.store.keep_only(self._partitions)

    async def _drain(self, reading: asyncio.Task[None]) -> bool:
        await asyncio.wait([reading])
        if not reading.cancelled():
            reading.result()
        await self._writer.flush()
        await self._commit()
        return not self._writer.stopped

    async def _read(self) -> None:
        starts = await offsets.starts(self._parts, self._assigned)
        self._committed = {tp: start.position for tp, start in starts.items()}
        ends = await self._parts.group.ends(self._assigned)
        async with asyncio.TaskGroup() as tasks:
            for tp, start in starts.items():
                self._feeds[tp.topic].high_waters[tp] = ends[tp]
                if tp.topic != self._session_log:
                    self._feeds[tp.topic].add(tp.partition, start.position)
            for feed in self._feeds.values():
                tasks.create_task(feed.run())
            tasks.create_task(self._commit_and_report())
            await self._restore_all({tp: start for tp, start in starts.items() if tp.topic == self._session_log})
            tasks.create_task(self._sweep.run())
            tasks.create_task(self._tidy())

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
            self._parts.metrics.set_restore(sum(self._restoring.values()))

        await restore(self._parts, tp.partition, start.changelog, report)
        if (newest := self._parts.store.checkpoints[tp.partition].log_offset) >= start.position:
            await offsets.require_length(self._parts, tp, newest + 1)
        report(0)
        self._feeds[tp.topic].add(tp.partition, start.position)
        del self._restoring[tp.partition]

    async def _commit_and_report(self) -> None:
        while True:
            self._report()
            await asyncio.sleep(_COMMIT_SECONDS)
            await self._commit()

    async def _commit(self) -> None:
        due = {tp: at for tp, at in self._writer.written.items() if at > self._committed[tp]}
        if due and await offsets.commit(self._parts, due, self._writer.written):
            self._committed |= due

    def _report(self) -> None:
        parts, done = self._parts, self._committed | self._writer.written
        ends = {tp: end for feed in self._feeds.values() for tp, end in feed.high_waters.items()}
        parts.metrics.set_lag({(tp.topic, tp.partition): max(0, end - done[tp]) for tp, end in ends.items()})
        parts.metrics.set_sessions(self._sweep.live_sessions, len(parts.cache), parts.cache.bytes)

    async def _tidy(self) -> None:
        while True:
            if self._parts.group.in_good_standing:
                self._parts.store.tidy(self._partitions)
            await asyncio.sleep(_TIDY_SECONDS)
