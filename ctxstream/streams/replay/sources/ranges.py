"""Read ranges of a topic's partitions as one stream in order of time, with no consumer group.

A session's turns may lie on several partitions of `turns`, and only their times say which came first.
"""

import heapq
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiokafka import AIOKafkaConsumer, TopicPartition

from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.kafka.connection import check_connection, explained, new_consumer
from ctxstream.streams.kafka.errors import TopicError
from ctxstream.streams.kafka.patches import stop_consumer
from ctxstream.streams.kafka.topics import partition_counts
from ctxstream.streams.records.wire import Record
from ctxstream.streams.replay.sources.bounds import Bounds

Ranges = dict[TopicPartition, range]

_PATIENCE_MS = 2000
_RECORDS_AT_ONCE = 200


class RangeReader:
    """Reads chosen offsets of one topic."""

    def __init__(self, service: ServiceConfig, consumer: AIOKafkaConsumer, partitions: list[TopicPartition]) -> None:
        self._service, self._consumer, self._partitions = service, consumer, partitions

    async def extent(self) -> Ranges:
        """The offsets that each partition holds now."""
        starts = await self._consumer.beginning_offsets(self._partitions)
        ends = await self._consumer.end_offsets(self._partitions)
        return {partition: range(starts[partition], ends[partition]) for partition in self._partitions}

    async def narrow(self, extent: Ranges, bounds: Bounds) -> Ranges:
        """The part of `extent` that lies within the bounds."""
        for wanted in bounds.offsets:
            if wanted.partition is not None and wanted.partition >= len(extent):
                topic = self._partitions[0].topic
                raise TopicError(f"{topic} has no partition {wanted.partition}: it has 0 to {len(extent) - 1}")
        since, until = await self._offsets_at(bounds.since, extent), await self._offsets_at(bounds.until, extent)
        ranges = {}
        for partition, stored in extent.items():
            if offsets := bounds.offsets_in(partition.partition):
                start = max(stored.start, offsets.start, since.get(partition, 0))
                end = min(stored.stop, offsets.end or stored.stop, until.get(partition, stored.stop))
                ranges[partition] = range(min(start, end), end)
        return ranges

    async def read(self, ranges: Ranges) -> AsyncIterator[Record]:
        """The records, oldest first, and in order within each partition."""
        self._consumer.pause(*self._partitions)
        wanted = [partition for partition, offsets in ranges.items() if offsets]
        for partition in wanted:
            self._consumer.seek(partition, ranges[partition].start)
            self._consumer.resume(partition)
        heads: list[tuple[int, TopicPartition, deque[Record]]] = []
        for partition in wanted:
            if records := await self._fetch(partition, ranges[partition].stop):
                heapq.heappush(heads, (records[0].at, partition, records))
        while heads:
            _, partition, records = heapq.heappop(heads)
            yield records.popleft()
            if records := records or await self._fetch(partition, ranges[partition].stop):
                heapq.heappush(heads, (records[0].at, partition, records))

    async def _fetch(self, partition: TopicPartition, end: int) -> deque[Record]:
        """Empty only at the end of the range."""
        while (position := await self._consumer.position(partition)) < end:
            fetched = await self._consumer.getmany(partition, timeout_ms=_PATIENCE_MS, max_records=_RECORDS_AT_ONCE)
            if records := fetched.get(partition):
                return deque(Record.of(record) for record in records if record.offset < end)
            if await self._consumer.position(partition) == position:
                await check_connection(self._service)  # The consumer would retry for ever.
        self._consumer.pause(partition)
        return deque()

    async def _offsets_at(self, at: int | None, extent: Ranges) -> dict[TopicPartition, int]:
        if at is None:
            return {}
        found = await self._consumer.offsets_for_times(dict.fromkeys(self._partitions, at))
        return {partition: hit.offset if hit else extent[partition].stop for partition, hit in found.items()}


@asynccontextmanager
async def open_ranges(service: ServiceConfig, topic: str) -> AsyncIterator[RangeReader]:
    """Connect to all partitions of a topic."""
    partitions = [TopicPartition(topic, number) for number in range((await partition_counts(service, topic))[topic])]
    # With no reset policy, records that retention removes during the replay are an error and not a silent gap.
    consumer = new_consumer(service, auto_offset_reset="none", isolation_level="read_committed", fetch_max_wait_ms=20)
    try:
        with explained(service):
            await consumer.start()
            consumer.assign(partitions)
            consumer.pause(*partitions)
            for partition in partitions:
                consumer.seek(partition, 0)
            yield RangeReader(service, consumer, partitions)
    finally:
        await stop_consumer(consumer)
