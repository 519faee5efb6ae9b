"""Fetching from a stated offset.

aiokafka's consumer keeps positions of its own, fetches ahead of them and decompresses all it has at once. Faust then
drops some of that at each rebalance. Here the caller names the offset each time, so nothing can be skipped, and
records are decompressed only as they are taken, so memory is bounded by bytes.
"""

import asyncio
import time
from collections.abc import Iterator, Mapping
from typing import Any

from aiokafka import TopicPartition
from aiokafka.client import AIOKafkaClient
from aiokafka.consumer.fetcher import READ_COMMITTED, PartitionRecords
from aiokafka.errors import KafkaError, OffsetOutOfRangeError, TopicAuthorizationFailedError, for_code
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.record.memory_records import MemoryRecords

from ctxstream.processors.errors import CtxstreamError
from ctxstream.streams.kafka.connection import RETRY_SECONDS
from ctxstream.streams.records.wire import Record
from ctxstream.streams.runtime.workarounds import LenientRecords

_PARTITION_BYTES = 2**19
_RESPONSE_BYTES = 2**22
"""Compressed. A broker sends a larger batch all the same if it is the first of the response."""


class Fetched:
    """One partition's share of a response. Iterating gives its committed records, once."""

    __slots__ = ("_aborted", "_data", "end", "high_water", "out_of_range", "start", "tp")

    def __init__(self, tp: TopicPartition, start: int, high_water: int, aborted: Any, data: bytes) -> None:
        self.tp = tp
        self.start = start
        self.end = start
        """Where the next fetch starts, once this one is exhausted. It passes transaction markers too."""
        self.high_water = high_water
        self.out_of_range = False
        self._aborted = aborted
        self._data = data

    @property
    def empty(self) -> bool:
        return not self._data

    def __iter__(self) -> Iterator[Record]:
        records = self._unpack(MemoryRecords(self._data), self.start)
        try:
            yield from records._records_iterator
        except UnicodeDecodeError:
            records = self._unpack(LenientRecords(self._data), records.next_fetch_offset)
            yield from records._records_iterator
        self.end = records.next_fetch_offset

    def _unpack(self, batches: Any, start: int) -> "_Records":
        return _Records(self.tp, batches, self._aborted, start, None, None, True, READ_COMMITTED)


class _Records(PartitionRecords):  # type: ignore[misc]
    def _consumer_record(self, tp: TopicPartition, record: Any) -> Record:
        at = record.timestamp
        if at is None or at < 0:
            at = int(time.time() * 1000)
        return Record(tp.partition, record.offset, at, record.key, record.value, record.headers)


class Fetcher:
    """Reads one topic, over connections of its own: a broker answers each connection's requests in turn."""

    def __init__(self, client: AIOKafkaClient, topic: str) -> None:
        self._client = client
        self.topic = topic

    def leader(self, partition: int) -> int | None:
        node: int | None = self._client.cluster.leader_for_partition(TopicPartition(self.topic, partition))
        if node is None or node < 0:
            self._client.force_metadata_update()
            return None
        return node

    async def fetch(self, node: int, offsets: Mapping[int, int], wait_ms: int = 0) -> list[Fetched]:
        """One attempt. Partitions that failed in a way that may pass are left out."""
        wanted = [(partition, offset, _PARTITION_BYTES) for partition, offset in offsets.items()]
        request = FetchRequest(wait_ms, 1, _RESPONSE_BYTES, READ_COMMITTED, [(self.topic, wanted)])
        try:
            response = await self._client.send(node, request, group=self.topic)
        except KafkaError:
            shares = []
        else:
            shares = [share for _, partitions in response.topics for share in partitions]
        results = [fetched for share in shares if (fetched := self._read(share, offsets))]
        if len(results) < len(offsets):
            self._client.force_metadata_update()
            if all(fetched.empty for fetched in results):
                await asyncio.sleep(RETRY_SECONDS)
        return results

    async def fetch_one(self, partition: int, offset: int) -> Fetched:
        """Tries until the partition's leader answers."""
        while True:
            if (node := self.leader(partition)) is None:
                await asyncio.sleep(RETRY_SECONDS)
            elif results := await self.fetch(node, {partition: offset}):
                return results[0]

    def _read(self, share: tuple[Any, ...], offsets: Mapping[int, int]) -> Fetched | None:
        partition, code, high_water, *details, data = share
        aborted = next((detail for detail in details if isinstance(detail, list)), None)
        fetched = Fetched(TopicPartition(self.topic, partition), offsets[partition], high_water, aborted, data or b"")
        if code:
            error = for_code(code)
            if error is TopicAuthorizationFailedError:
                raise CtxstreamError(f"not authorized to read {self.topic}")
            if error is not OffsetOutOfRangeError:
                return None
            fetched.out_of_range = True
        return fetched
