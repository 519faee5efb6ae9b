"""A fetcher reads from offsets that its caller states, and notices a partition that stays unreadable.

aiokafka's consumer keeps positions of its own, fetches ahead of them and decompresses all it has at once. Faust then
drops some of that at each rebalance. Here nothing can be skipped, and records are decompressed only as they are taken,
so memory is bounded by bytes. This uses aiokafka's private parts.
"""

import asyncio
import logging
import time
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition, errors
from aiokafka.consumer.fetcher import READ_COMMITTED, PartitionRecords
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.record.default_records import _DefaultRecordBatchPy
from aiokafka.record.memory_records import MemoryRecords, _MemoryRecordsPy
from msgspec import Struct

from ctxstream.streams.kafka.client import Client
from ctxstream.streams.kafka.connection import RETRY_SECONDS
from ctxstream.streams.kafka.errors import AccessRefused
from ctxstream.streams.records.wire import Record

log = logging.getLogger(__name__)

_PARTITION_BYTES = 2**19
_RESPONSE_BYTES = 2**22
"""This counts compressed bytes. A broker sends a larger batch all the same if it is the first of the response."""
_READABLE = (errors.NoError.errno, errors.OffsetOutOfRangeError.errno)
_LASTING_SECONDS = 10


class Fetched(Struct):
    """This is one partition's share of a response. Iterating over it gives the committed records."""

    tp: TopicPartition
    start: int
    end: int
    """The next fetch starts here, once this one is exhausted. It passes transaction markers too."""
    high_water: int
    stable: int
    """Records from this offset on are hidden for now, because they are behind an open transaction."""
    out_of_range: bool
    aborted: Any
    data: bytes

    def __iter__(self) -> Iterator[Record]:
        records = _Records(self, MemoryRecords(self.data), self.start)
        try:
            yield from records._records_iterator
        except UnicodeDecodeError:
            records = _Records(self, _LenientBatches(self.data), records.next_fetch_offset)
            yield from records._records_iterator
        self.end = records.next_fetch_offset


class Fetcher:
    """This reads one topic over connections of its own, because a broker answers a connection's requests in turn."""

    def __init__(self, client: Client, topic: str) -> None:
        self._client, self.topic, self.failures = client, topic, FetchFailures(client, topic)

    def leader(self, partition: int) -> int | None:
        node: int | None = self._client.cluster.leader_for_partition(TopicPartition(self.topic, partition))
        if node is None or node < 0:
            self._client.force_metadata_update()
            self.failures.note(partition, "it has no leader")
            return None
        return node

    async def fetch(self, node: int, offsets: Mapping[int, int], wait_ms: int) -> list[Fetched]:
        """Ask a broker once. Partitions that failed are left out."""
        wanted = [(partition, offset, _PARTITION_BYTES) for partition, offset in offsets.items()]
        request = FetchRequest(wait_ms, 1, _RESPONSE_BYTES, READ_COMMITTED, [(self.topic, wanted)])
        try:
            shares = _shares(await self.failures.watch(self._client.send, node, request, group=self.topic))
        except errors.KafkaError:
            shares = []
        results = []
        for partition, code, high_water, *details, data in shares:
            if code == errors.TopicAuthorizationFailedError.errno:
                raise AccessRefused(f"not authorized to read {self.topic}")
            if code in _READABLE:
                tp, start = TopicPartition(self.topic, partition), offsets[partition]
                stable = details[0] if details else high_water  # The details differ between versions of the protocol.
                aborted = next((detail for detail in details if isinstance(detail, list)), None)
                results.append(Fetched(tp, start, start, high_water, stable, bool(code), aborted, data or b""))
        return results

    async def fetch_one(self, partition: int, offset: int) -> Fetched:
        """Ask until the partition's leader answers."""
        while True:
            if (node := self.leader(partition)) is None:
                await asyncio.sleep(RETRY_SECONDS)
            elif results := await self.fetch(node, {partition: offset}, wait_ms=0):
                return results[0]


class FetchFailures:
    """This remembers, for each partition of one topic, since when its fetches have failed and why the latest did."""

    def __init__(self, client: Client, topic: str) -> None:
        self._client, self._topic = client, topic
        self._failures: dict[int, tuple[float, str]] = {}

    def lasting(self) -> str | None:
        """Say why a partition has been unreadable for longer than a change of leader takes. Any thread may call it."""
        for partition, (since, cause) in self._failures.copy().items():
            if time.monotonic() - since > _LASTING_SECONDS:
                return f"cannot read partition {partition} of {self._topic}: {cause}"
        return None

    def note(self, partition: int, cause: str) -> bool:
        """Note a failure, and return whether its cause is a new one."""
        since, last_cause = self._failures.get(partition, (time.monotonic(), None))
        self._failures[partition] = since, cause
        return cause != last_cause

    def clear(self) -> None:
        """Call this when fetching pauses or moves to other partitions, since no fetch would show a recovery."""
        self._failures.clear()

    async def watch(self, send: Any, node: int, request: Any, **options: Any) -> Any:
        """Send a request. If it is a fetch that fails, note why, and pause unless it has brought some records."""
        if not isinstance(request, FetchRequest):
            return await send(node, request, **options)
        try:
            response = await send(node, request, **options)
        except errors.KafkaError:
            await self._note_answer(request, [])
            raise
        await self._note_answer(request, _shares(response))
        return response

    async def _note_answer(self, request: FetchRequest, shares: list[Any]) -> None:
        for partition, *_ in [] if shares else _shares(request):
            self.note(partition, "its leader gives no answer")
        for partition, code, *_ in shares:
            if code in _READABLE:
                self._failures.pop(partition, None)
            elif self.note(partition, f"error {code} ({errors.for_code(code).message})"):
                log.warning("a fetch failed", extra={"topic": self._topic, "partition": partition, "code": code})
        if not shares or any(share[1] not in _READABLE for share in shares):
            self._client.force_metadata_update()  # This comes first, so that a new leader is known after the pause.
            if not any(share[-1] for share in shares):
                await asyncio.sleep(RETRY_SECONDS)


def watch_fetches(consumer: AIOKafkaConsumer, topic: str) -> FetchFailures:
    """Record the failed fetches of a consumer of one topic. aiokafka only logs them, and retries without a pause."""
    failures = FetchFailures(consumer._client, topic)
    consumer._client.send = partial(failures.watch, consumer._client.send)
    return failures


async def fetch_leniently(consumer: AIOKafkaConsumer, tp: TopicPartition) -> list[Record]:
    """Fetch once in the consumer's place, to take it past a header name that it cannot decode."""
    fetched = await Fetcher(consumer._client, tp.topic).fetch_one(tp.partition, await consumer.position(tp))
    records = list(fetched)
    consumer.seek(tp, fetched.end)
    return records


def _shares(message: Any) -> list[Any]:
    return [share for _, partitions in message.topics for share in partitions]


class _Records(PartitionRecords):  # type: ignore[misc]
    def __init__(self, fetched: Fetched, batches: Any, start: int) -> None:
        super().__init__(fetched.tp, batches, fetched.aborted, start, None, None, True, READ_COMMITTED)

    def _consumer_record(self, tp: TopicPartition, record: Any) -> Record:
        at = record.timestamp
        if at is None or at < 0:
            at = int(time.time() * 1000)
        return Record(tp.partition, record.offset, at, record.key, record.value, record.headers or ())


class _LenientBatches(_MemoryRecordsPy):  # type: ignore[misc]
    """This reads record batches whose header names are not UTF-8, and replaces the bad bytes.

    Brokers accept such a name. aiokafka raises on it at every attempt, which would stall the partition for good.
    """

    def next_batch(self) -> Any:
        batch = _LenientBatch(self._next_slice)
        self._cache_next()
        return batch


class _LenientBatch(_DefaultRecordBatchPy):  # type: ignore[misc]
    _buffer: bytearray

    def __iter__(self) -> Any:
        super().__iter__()  # Decompresses.
        self._buffer = _LenientBytes(self._buffer)
        return self


class _LenientBytes(bytearray):
    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return _LenientBytes(item) if isinstance(index, slice) else item

    def decode(self, encoding: str = "utf-8", errors: str = "replace") -> str:
        return super().decode(encoding, errors)
