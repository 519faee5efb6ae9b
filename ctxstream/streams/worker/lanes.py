"""Sessions run side by side: each has a lane, in which its events run one after another.

Most events never wait for anything, and a task apiece would cost a tenth of their work. So one task takes lane after
lane for a slice of time. If an event does wait, that task stays with it, and the next one goes on with the other lanes.

Events therefore finish out of order, and a partition's position is that of its oldest unfinished one. The finished
events above it are read again after a restart, and skipped, as is any event that its session has passed.
"""

import asyncio
import time
from collections import OrderedDict, defaultdict, deque

from aiokafka import TopicPartition

from ctxstream.streams.config.service import WorkerConfig
from ctxstream.streams.records.wire import Record
from ctxstream.streams.worker.agents import Sessions
from ctxstream.streams.worker.pacer import FIRST_SLICE_SECONDS, Pacer, next_slice, rest
from ctxstream.streams.worker.writer import Writer

_EVENTS_IN_A_ROW = 32
_MOST_PAUSED = 8
"""With this much long work under way the core is busy, and starting more would only take memory."""
_RECORD_OVERHEAD = 400


class Lanes:
    """This takes the session log's records from the agent, and has `sessions` apply them while `run` is running."""

    def __init__(self, limits: WorkerConfig, sessions: Sessions, pacer: Pacer, writer: Writer) -> None:
        self._limits, self._sessions, self._pacer, self._writer = limits, sessions, pacer, writer
        self._lanes: dict[bytes, deque[Record]] = {}
        self._ready: deque[deque[Record]] = deque()
        """No task is working on these lanes."""
        self._unfinished: defaultdict[int, OrderedDict[int, int]] = defaultdict(OrderedDict)
        """For each partition, this maps the offsets of its records that are in the lanes to their sizes."""
        self._read: dict[TopicPartition, int] = {}
        self._reported: dict[TopicPartition, int] = {}
        self._finished = 0
        self._closed = False
        self._changed = asyncio.Event()
        self.room = limits.in_flight_bytes

    @property
    def running(self) -> int:
        """Count the sessions that are in the middle of an event."""
        return len(self._lanes) - len(self._ready)

    async def add(self, record: Record) -> None:
        """Queue a record behind those of its session, which is all that the session agent does."""
        if (lane := self._lanes.get(key := record.key or b"")) is None:
            lane = self._lanes[key] = deque()
            self._ready.append(lane)
        lane.append(record)
        size = len(key) + len(record.value or b"") + _RECORD_OVERHEAD
        for name, value in record.headers:
            size += len(name) + len(value or b"") + _RECORD_OVERHEAD
        self._unfinished[record.partition][record.offset] = size
        self.room -= size

    def advance(self, source: TopicPartition, position: int) -> None:
        """Note that all records below `position` have been added."""
        self._read[source] = position
        self._report()

    async def make_room(self) -> None:
        """Let other tasks run, and wait while the lanes are full."""
        await asyncio.sleep(0)
        while self.room < 0 and not self._closed:
            await self._next_change()

    def close(self) -> None:
        """Start no more events."""
        self._closed = True
        self._changed.set()

    async def until_idle(self) -> None:
        while self.running:
            await self._next_change()

    async def run(self) -> None:
        """Work until this fails or is cancelled. The events that are running then stay unfinished."""
        pacer = self._pacer
        async with asyncio.TaskGroup() as tasks:
            while True:
                await self._until_one_may_start()
                stop_at = time.monotonic() + pacer.slice_seconds
                tasks.create_task(pacer.run(self._work, stop_at))
                await asyncio.sleep(0)
                # Several sessions that are behind make a backlog. One is only that session's long work.
                pacer.slice_seconds = next_slice(pacer.slice_seconds) if len(self._ready) > 1 else FIRST_SLICE_SECONDS
                if len(self._ready) == 1 and time.monotonic() > stop_at:
                    await rest()

    async def _until_one_may_start(self) -> None:
        while True:
            is_busy = self.running >= self._limits.concurrent_sessions or self._pacer.paused >= _MOST_PAUSED
            if is_busy or self._closed or not self._ready:
                await self._next_change()
            elif self._writer.room < 0:
                await self._writer.make_room()
            elif not self._sessions.overfill_cache:
                return
            else:
                finished = self._finished
                await self._sessions.shrink_cache()
                # A run that finished meanwhile has left more to drop, and may have been the last change to come.
                if self.running and self._sessions.overfill_cache and self._finished == finished:
                    await self._next_change()

    async def _work(self, stop_at: float) -> None:
        """Apply at least one event, and more until `stop_at`."""
        try:
            while self._ready and not self._closed and await self._serve(self._ready.popleft(), stop_at):
                pass
        finally:
            self._report()

    async def _serve(self, lane: deque[Record], stop_at: float) -> bool:
        """Apply a run of the lane's events, and return whether the task may go on to another lane."""
        key = lane[0].key or b""
        try:
            for _ in range(_EVENTS_IN_A_ROW):
                await self._sessions.apply(lane[0])
                record = lane.popleft()
                self.room += self._unfinished[record.partition].pop(record.offset)
                goes_on = not self._closed and self._writer.room >= 0 and time.monotonic() < stop_at
                if not (lane and goes_on):
                    break
        finally:
            self._sessions.release(key)
        self._finished += 1
        if lane:
            self._ready.append(lane)
        else:
            del self._lanes[key]
        return goes_on and not self._sessions.overfill_cache

    def _report(self) -> None:
        for source, read in self._read.items():
            if (position := next(iter(self._unfinished[source.partition]), read)) > self._reported.get(source, -1):
                self._reported[source] = position
                self._writer.advance(source, position)
        self._writer.send_soon()
        self._changed.set()

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()


def most_records(limits: WorkerConfig) -> int:
    return limits.in_flight_bytes // _RECORD_OVERHEAD + 1
