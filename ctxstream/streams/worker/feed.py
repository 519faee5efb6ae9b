"""A feed takes a source topic to its agent, with one Faust event for each partition's share of a fetch.

Most of Faust's cost is per event. A partition's next fetch starts where the agent finished its last batch, and not
before, so there is no queue to bound and no way to skip a record.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from ctxstream.streams.kafka.connection import RETRY_SECONDS
from ctxstream.streams.kafka.fetcher import Fetched, Fetcher
from ctxstream.streams.records.wire import Record
from ctxstream.streams.worker.lanes import Lanes
from ctxstream.streams.worker.pacer import FIRST_SLICE_SECONDS, next_slice
from ctxstream.streams.worker.services import Services, StartOver
from ctxstream.streams.worker.writer import Writer

_Handler = Callable[[Record], Awaitable[None]]

_DELIVERY_SECONDS = 1


class _Batch:
    """A batch is the value of a Faust event. The agent runs it, unless it has done so before or it was withdrawn."""

    def __init__(self, fetched: Fetched, handle: _Handler, sink: Writer | Lanes) -> None:
        self._fetched, self._handle, self._sink = fetched, handle, sink
        self.taken = self.withdrawn = False
        self.finished: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def run(self) -> None:
        """A failure ends the assignment with nothing committed, where Faust would acknowledge the event."""
        if self.taken or self.withdrawn:
            return
        self.taken = True
        source, handle, sink, seconds = self._fetched.tp, self._handle, self._sink, FIRST_SLICE_SECONDS
        pause_at = time.monotonic() + seconds
        try:
            for record in self._fetched:
                await handle(record)
                if sink.room < 0 or time.monotonic() > pause_at:
                    sink.advance(source, record.offset + 1)
                    await sink.make_room()
                    if self.withdrawn:
                        break
                    seconds = next_slice(seconds)
                    pause_at = time.monotonic() + seconds
            else:
                sink.advance(source, self._fetched.end)
            self.finished.set_result(None)
        except Exception as error:
            self.finished.set_exception(error)


class Feed:
    """This fetches a topic's assigned partitions, and has its agent `handle` each record, which adds to the `sink`."""

    def __init__(self, services: Services, topic: str, handle: _Handler, sink: Writer | Lanes) -> None:
        self._services, self._handle, self._sink = services, handle, sink
        self._positions: dict[int, int] = {}
        self._leaders: dict[int, int | None] = {}
        self._claimed: set[int] = set()
        """These partitions are in a reader's hands, where they stay for a moment after their leader has moved."""
        self._added = asyncio.Event()
        self.fetcher = Fetcher(services.client, topic)
        self.high_waters: dict[int, int] = {}

    def add(self, partition: int, position: int) -> None:
        self._positions[partition] = position
        self._added.set()

    async def run(self) -> None:
        """Keep one task fetching from each broker that leads a partition. Once cancelled, the agent is idle."""
        readers: dict[int, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._added.clear()
                self._leaders = {partition: self.fetcher.leader(partition) for partition in self._positions}
                for node in set(self._leaders.values()):
                    if node is not None and (node not in readers or readers[node].done()):
                        readers[node] = tasks.create_task(self._read_from(node))
                with suppress(TimeoutError):
                    async with asyncio.timeout(RETRY_SECONDS):
                        await self._added.wait()

    async def _read_from(self, node: int) -> None:
        positions, claimed = self._positions, self._claimed
        while offsets := {n: at for n, at in positions.items() if self._leaders.get(n) == node and n not in claimed}:
            claimed.update(offsets)
            for fetched in await self.fetcher.fetch(node, offsets, wait_ms=250):
                if fetched.out_of_range:
                    await self._explain_missing_offset(fetched)
                    continue
                self.high_waters[partition := fetched.tp.partition] = fetched.high_water
                if fetched.data:
                    await self._deliver(fetched)
                    del positions[partition]  # To the back of the line: a broker fills its response in the order asked.
                    positions[partition] = fetched.end
            claimed.difference_update(offsets)

    async def _deliver(self, fetched: Fetched) -> None:
        group, tp, batch = self._services.group, fetched.tp, _Batch(fetched, self._handle, self._sink)
        if self._sink.room < 0:
            await self._sink.make_room()
        try:
            await group.deliver(tp, fetched.start, batch)
            await asyncio.sleep(0)  # By then the agent has finished most batches, which spares them a timer.
            while not batch.finished.done():
                await asyncio.wait([batch.finished], timeout=_DELIVERY_SECONDS)
                # Faust empties its queues, and drops events, whenever its flow is suspended or resumed.
                if not batch.taken and group.app.queues[tp.topic].empty():
                    self._services.metrics.repaired_holes.value += 1
                    await group.deliver(tp, fetched.start, batch)
        finally:
            batch.withdrawn = True
            if batch.taken:
                await asyncio.shield(batch.finished)

    async def _explain_missing_offset(self, fetched: Fetched) -> None:
        """This returns only if the offset is there after all, as when a new leader did not yet know its end."""
        tp = fetched.tp
        if (await self._services.group.beginnings([tp]))[tp] > fetched.start:
            raise StartOver(f"Kafka deleted unread records of {tp.topic}")  # The next assignment awaits the operator.
        await self._services.require_length(tp, fetched.start)
        await asyncio.sleep(RETRY_SECONDS)
