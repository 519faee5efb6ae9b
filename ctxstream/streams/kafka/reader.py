"""This reader joins no consumer group, so it commits nothing and disturbs no worker."""

import asyncio
import heapq
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager

from aiokafka import AIOKafkaConsumer, TopicPartition

from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.kafka.connection import RETRY_SECONDS, check_connection, explained, open_consumer
from ctxstream.streams.kafka.errors import TopicError
from ctxstream.streams.kafka.fetcher import fetch_leniently
from ctxstream.streams.kafka.topics import partition_counts
from ctxstream.streams.records.wire import Record

Ranges = dict[int, range]
"""This maps each partition's number to a range of its offsets."""

_POLL_MS = 200
_PATIENCE_MS = 2000
_RECORDS_AT_ONCE = 200
_TRANSACTION_PATIENCE_SECONDS = 10


class TopicReader:
    """This reads committed records: either chosen ranges with `read`, or all that come with `poll`."""

    def __init__(self, service: ServiceConfig, consumer: AIOKafkaConsumer, partitions: list[TopicPartition]) -> None:
        self._service, self._consumer, self._partitions = service, consumer, partitions

    async def seek_to_end(self) -> None:
        """Make `poll` return only what is written from now on. Otherwise it starts at the beginning."""
        for tp, offset in (await self._consumer.end_offsets(self._partitions)).items():
            self._consumer.seek(tp, offset)

    async def poll(self, timeout_ms: int = _POLL_MS) -> list[Record]:
        self._consumer.resume(*self._consumer.paused())
        with explained(self._service):
            fetched = await self._consumer.getmany(timeout_ms=timeout_ms)
        return [Record.of(record) for records in fetched.values() for record in records]

    async def extent(self, since: int | None = None, until: int | None = None) -> Ranges:
        """Return the offsets held now, from `since` up to but not including `until`, both in epoch milliseconds."""
        consumer, partitions = self._consumer, self._partitions
        ends = await consumer.end_offsets(partitions)
        starts = await (consumer.beginning_offsets(partitions) if since is None else self._offsets_at(since, ends))
        stops = ends if until is None else await self._offsets_at(until, ends)
        return {tp.partition: range(min(starts[tp], stops[tp]), stops[tp]) for tp in partitions}

    async def read(self, ranges: Ranges) -> AsyncIterator[Record]:
        """Yield the records in order within each partition, and otherwise oldest first.

        A session's turns may lie on several partitions of `turns`, and only their times say which came first.
        """
        self._consumer.pause(*self._partitions)
        wanted = [tp for tp in self._partitions if ranges.get(tp.partition)]
        for tp in wanted:
            self._consumer.seek(tp, ranges[tp.partition].start)
            self._consumer.resume(tp)
        heads: list[tuple[int, TopicPartition, deque[Record]]] = [(-1, tp, deque()) for tp in sorted(wanted)]
        while heads:
            _, tp, records = heapq.heappop(heads)
            if records:
                yield records.popleft()
            if records := records or await self._fetch(tp, ranges[tp.partition].stop):
                heapq.heappush(heads, (max(records[0].at, 0), tp, records))

    async def _fetch(self, tp: TopicPartition, end: int) -> deque[Record]:
        """The result is empty only at the end. The consumer's position also passes compacted and aborted records."""
        records: deque[Record] = deque()
        position = await self._consumer.position(tp)
        while position < end and not records:
            try:
                fetched = await self._consumer.getmany(tp, timeout_ms=_PATIENCE_MS, max_records=_RECORDS_AT_ONCE)
                records.extend(Record.of(record) for record in fetched.get(tp, ()) if record.offset < end)
            except UnicodeDecodeError:
                records.extend(record for record in await fetch_leniently(self._consumer, tp) if record.offset < end)
            before, position = position, await self._consumer.position(tp)
            if position == before:
                await check_connection(self._service)  # The consumer would retry for ever.
        if position >= end:
            self._consumer.pause(tp)  # A fetch that waits for more would hold up the other partitions.
        return records

    async def _offsets_at(self, at: int, ends: dict[TopicPartition, int]) -> dict[TopicPartition, int]:
        found = await self._consumer.offsets_for_times(dict.fromkeys(self._partitions, max(at, 0)))
        return {tp: min(found[tp].offset, end) if found[tp] else end for tp, end in ends.items()}


@asynccontextmanager
async def open_reader(
    service: ServiceConfig, topic: str, partitions: Collection[int] | None = None, *, allow_gaps: bool = True
) -> AsyncIterator[TopicReader]:
    """Open a reader for the block. Without `allow_gaps`, it fails if retention removes records before they are read."""
    count = (await partition_counts(service, topic))[topic]
    require_partitions(topic, partitions or (), count)
    assigned = [TopicPartition(topic, number) for number in (range(count) if partitions is None else partitions)]
    options = {"auto_offset_reset": "earliest" if allow_gaps else "none", "isolation_level": "read_committed"}
    async with open_consumer(service, fetch_max_wait_ms=_POLL_MS, **options) as consumer:
        consumer.assign(assigned)
        consumer.pause(*assigned)
        for tp in assigned:
            consumer.seek(tp, 0)
        yield TopicReader(service, consumer, assigned)


async def read_topic(
    service: ServiceConfig,
    topic: str,
    *,
    since: int | None = None,
    starts: Mapping[int, int] = {},
    partitions: Collection[int] | None = None,
) -> AsyncGenerator[Record, None]:
    """Yield what the topic holds now, from the time `since` (in epoch milliseconds) and the offsets in `starts` on.

    To stop early, wrap it in `contextlib.aclosing`.
    """
    async with open_reader(service, topic, partitions) as reader:
        if topic in (service.names.history, service.names.session_log):
            await _await_transactions(service, topic, reader)
        extent = await reader.extent(since)
        ranges = {number: range(max(held.start, starts.get(number, 0)), held.stop) for number, held in extent.items()}
        async for record in reader.read(ranges):
            yield record


def require_partitions(topic: str, wanted: Collection[int], count: int) -> None:
    for number in wanted:
        if not 0 <= number < count:
            raise TopicError(f"{topic} has no partition {number}: it has 0 to {count - 1}")


async def _await_transactions(service: ServiceConfig, topic: str, reader: TopicReader) -> None:
    """An open transaction hides all that follows it, and whoever reads the sessions' state needs the whole of it."""
    async with open_consumer(service) as uncommitted:
        ends = await uncommitted.end_offsets([TopicPartition(topic, number) for number in await reader.extent()])
    give_up_at = time.monotonic() + _TRANSACTION_PATIENCE_SECONDS
    while hidden := [n for n, stable in (await reader.extent()).items() if stable.stop < ends[topic, n]]:
        if time.monotonic() > give_up_at:
            place = f"partition {hidden[0]} of {topic}"
            raise TopicError(f"an open transaction hides the end of {place}: try again once it has ended")
        await asyncio.sleep(RETRY_SECONDS)
