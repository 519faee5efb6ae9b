"""A feed takes a source topic to its agent, with one Faust event for each partition's share of a fetch.

Most of Faust's cost is per event. A partition's next fetch starts where the agent finished its last batch, and not
before, so there is no queue to bound and no way to skip a record.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Generic, Protocol, TypeVar

from aiokafka import TopicPartition

from ctxstream.streams.kafka.connection import RETRY_SECONDS
from ctxstream.streams.records.wire import Record
from ctxstream.streams.worker.errors import StartOver
from ctxstream.streams.worker.fetcher import Fetched, Fetcher
from ctxstream.streams.worker.offsets import require_length
from ctxstream.streams.worker.pacer import FIRST_SLICE_SECONDS, next_slice
from ctxstream.streams.worker.services import Services

_WAIT_MS = 250
_DELIVERY_SECONDS = 1


class Sink(Protocol):
    """An agent adds to a sink, which is the writer or the lanes that lead to it."""

    @property
    def full(self) -> bool: ...

    def advance(self, source: TopicPartition, position: int) -> None: ...

    async def make_room(self) -> None: ...


S = TypeVar("S", bound=Sink)


class Batch(Generic[S]):
    """A batch is the value of a Faust event. An agent iterates over it, and adds its results to `sink`."""

    def __init__(self, fetched: Fetched, sink: S) -> None:
        self._fetched = fetched
        self.sink = sink
        self.taken = False
        self.withdrawn = False
        self.finished: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def __aiter__(self) -> AsyncIterator[Record]:
        if self.taken or self.withdrawn:
            return
        self.taken = True
        source, sink, clock = self._fetched.tp, self.sink, time.monotonic
        seconds = FIRST_SLICE_SECONDS
        pause_at = clock() + seconds
        for record in self._fetched:
            yield record
            if sink.full or clock() > pause_at:
                sink.advance(source, record.offset + 1)
                await sink.make_room()
                if self.withdrawn:
                    break
                seconds = next_slice(seconds)
                pause_at = clock() + seconds
        else:
            sink.advance(source, self._fetched.end)
        self.finished.set_result(None)

    async def run(self, handle: "Callable[[Batch[S]], Awaitable[None]]") -> None:
        """A failure ends the assignment with nothing committed, where Faust would acknowledge the event."""
        try:
            await handle(self)
        except Exception as error:
            self.finished.set_exception(error)


class Feed:
    """This fetches one topic's assigned partitions, and delivers them to its agent."""

    def __init__(self, services: Services, topic: str, sink: Sink) -> None:
        self._services = services
        self._sink = sink
        self._fetcher = Fetcher(services.client, topic)
        self._positions: dict[int, int] = {}
        self._leaders: dict[int, int | None] = {}
        self._claimed: set[int] = set()
        self._added = asyncio.Event()
        self.high_waters: dict[TopicPartition, int] = {}

    def lasting_failure(self) -> str | None:
        """Say why one of the partitions cannot be read, if that has lasted."""
        return self._fetcher.failures.lasting()

    def add(self, partition: int, position: int) -> None:
        """Start reading a partition at this offset."""
        self._positions[partition] = position
        self._added.set()

    async def run(self) -> None:
        """Keep one task fetching from each broker that leads a partition. Once cancelled, the agent is idle."""
        readers: dict[int, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._added.clear()
                self._leaders = {partition: self._fetcher.leader(partition) for partition in self._positions}
                for node in set(self._leaders.values()):
                    if node is not None and (node not in readers or readers[node].done()):
                        readers[node] = tasks.create_task(self._read_from(node))
                with suppress(TimeoutError):
                    async with asyncio.timeout(RETRY_SECONDS):
                        await self._added.wait()

    async def _read_from(self, node: int) -> None:
        while offsets := self._offsets_at(node):
            self._claimed.update(offsets)
            for fetched in await self._fetcher.fetch(node, offsets, _WAIT_MS):
                await self._take(fetched)
            self._claimed.difference_update(offsets)

    def _offsets_at(self, node: int) -> dict[int, int]:
        # A partition whose leader has just moved may still be in another reader's hands.
        leader, claimed = self._leaders.get, self._claimed
        return {
            number: at for number, at in self._positions.items() if leader(number) == node and number not in claimed
        }

    async def _take(self, fetched: Fetched) -> None:
        partition = fetched.tp.partition
        if fetched.out_of_range:
            await self._explain_missing_offset(fetched)
            return
        self.high_waters[fetched.tp] = fetched.high_water
        if fetched.data:
            await self._deliver(Batch(fetched, self._sink), fetched.tp, fetched.start)
            # To the back of the line: a broker fills its response in the order asked.
            del self._positions[partition]
            self._positions[partition] = fetched.end

    async def _deliver(self, batch: Batch[Sink], tp: TopicPartition, offset: int) -> None:
        group = self._services.group
        if self._sink.full:
            await self._sink.make_room()
        try:
            await group.deliver(tp, offset, batch)
            await asyncio.sleep(0)  # By then the agent has finished most batches, which spares them a timer.
            while not batch.finished.done():
                await asyncio.wait([batch.finished], timeout=_DELIVERY_SECONDS)
                # Faust empties its queues, and drops events, whenever its flow is suspended or resumed.
                if not batch.taken and not group.has_queued(tp.topic):
                    self._services.metrics.repaired_holes.value += 1
                    await group.deliver(tp, offset, batch)
        finally:
            batch.withdrawn = True
            if batch.taken:
                await asyncio.shield(batch.finished)

    async def _explain_missing_offset(self, fetched: Fetched) -> None:
        """This returns only if the offset is there after all, as when a new leader did not yet know its end."""
        tp = fetched.tp
        if (await self._services.group.beginnings([tp]))[tp] > fetched.start:
            # The next assignment waits for the operator.
            raise StartOver(f"Kafka deleted unread records of {tp.topic}")
        await require_length(self._services, tp, fetched.start)
        await asyncio.sleep(RETRY_SECONDS)
