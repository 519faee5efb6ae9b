"""The order of writes is the whole argument that no turn is lost.

The agents add to an open write batch. Write batches then pass through these steps, one after another:

1. Outputs are acknowledged by Kafka. A crash here repeats them, unchanged.
2. Rows are acknowledged by the changelog. From here on the event is skipped if it comes again, which is safe
   because its outputs are out.
3. Rows go to RocksDB, in one write with the changelog's position. So the disk is never ahead of Kafka.
4. The input's position may be committed.

Nothing waits before step 1: a write batch holds whatever was added while the last one was being sent.
"""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count, zip_longest
from typing import Any, NamedTuple, Self

from aiokafka import TopicPartition, errors

from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.kafka.connection import RETRY_SECONDS, explanation, new_producer
from ctxstream.streams.kafka.errors import AccessRefused, BrokerUnreachable, RecordTooLarge, TopicError
from ctxstream.streams.kafka.layout import partition_of
from ctxstream.streams.kafka.patches import BatchBuilder, Outgoing, close_without_flushing, pack
from ctxstream.streams.records.wire import Headers
from ctxstream.streams.session.settings import Variant
from ctxstream.streams.storage.rows import Checkpoint
from ctxstream.streams.worker.services import Services, StartOver
from ctxstream.streams.worker.topology import Topology

Destination = tuple[str, int]
_Records = dict[Destination, list[Outgoing]]

_ROWS_LINGER_SECONDS = 0.025
"""No reply waits for its row, so rows are batched for this long, unless something else waits for them."""
_RECORD_OVERHEAD = 200
"""This is more than the framing of a record or a header, in memory or in Kafka."""
_BATCH_BYTES = 2**22
"""This counts bytes before compression. A codec can use the repeats in a session's replies only within a batch."""
_WORTH_COMPRESSING = 2048
_batch_numbers = count(1)


class Receipt(NamedTuple):
    """Kafka has stored one batch at this offset. `at` is the time that its records have in the topic."""

    offset: int
    records: int
    at: int


class _WriteBatch:
    def __init__(self) -> None:
        self.number = next(_batch_numbers)
        self.outputs: _Records = defaultdict(list)
        self.rows: _Records = defaultdict(list)
        self.log_offsets: dict[int, int] = {}
        """For each partition, this is the newest offset of the session log that has a row here."""
        self.snapshots: defaultdict[int, list[tuple[str, bytes]]] = defaultdict(list)
        self.positions: dict[TopicPartition, int] = {}
        self.turn_times: list[tuple[int, Variant]] = []
        """Each reply's latency is counted from its turn's time, once Kafka has acknowledged it."""
        self.output_bytes = self.row_bytes = 0


class Writer:
    """This takes outputs and rows from the agents, and writes them in order while `run` is running."""

    def __init__(self, services: Services) -> None:
        self._services, self._topology = services, services.topology
        self._publisher = Publisher(services.config.service, services.topology)
        self._answered: list[_WriteBatch] = []
        self._opened_work, self._answered_work, self._progress = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._is_awaited = asyncio.Event()
        self._waiting_since: dict[str, float] = {}
        self.stopped = False
        self.room = services.config.service.worker.in_flight_bytes
        """This many more bytes may await Kafka. Whoever adds them must wait while it is negative."""
        self.open = _WriteBatch()
        self.stored_batch = self.open.number - 1
        """The write batches up to this number have passed step 3."""
        self.written: dict[TopicPartition, int] = {}
        """For each input, every write is complete below this position."""

    @property
    def stalled_seconds(self) -> float:
        return time.monotonic() - min(self._waiting_since.copy().values(), default=math.inf)

    def offer(
        self, topic: str, key: bytes | None, value: bytes, headers: Headers = (), partition: int | None = None
    ) -> bool:
        """Add an output, or return False if the topic would not take it. Without a valid partition, the key decides."""
        topology, size = self._topology, len(key or b"") + len(value) + _RECORD_OVERHEAD
        for name, header in headers:
            size += 4 * len(name) + len(header or b"") + _RECORD_OVERHEAD
        if size > topology.batch_bytes[topic] and not topology.fits(topic, key, value, headers):
            return False
        if partition is None or partition not in range(topology.partitions[topic]):
            partition = partition_of(key, topology.partitions[topic])
        self.open.outputs[topic, partition].append((key, value, headers))
        self.open.output_bytes += size
        self.room -= size
        return True

    def send_first(
        self, topic: str, key: bytes | None, choices: Iterable[tuple[bytes, Headers]], partition: int | None = None
    ) -> None:
        """Add the first value, with its headers, that the topic will take. The last must be small enough for any."""
        if not any(self.offer(topic, key, value, headers, partition) for value, headers in choices):
            raise TopicError(f"{topic} does not take even the shortest form of a record: raise its max.message.bytes")

    def put_row(self, partition: int, key: bytes, value: bytes | None, log_offset: int = -1) -> None:
        """Add the row of the session log's event at `log_offset`, or a tombstone if `value` is None."""
        batch, size = self.open, len(key) + len(value or b"") + _RECORD_OVERHEAD
        batch.rows[self._topology.names.history, partition].append((key, value, ()))
        if log_offset > batch.log_offsets.get(partition, -1):
            batch.log_offsets[partition] = log_offset
        batch.row_bytes += size
        self.room -= size

    def put_snapshot(self, partition: int, session_id: str, value: bytes) -> None:
        """Add a snapshot, just after the newest row that it holds. It goes to RocksDB only."""
        self.open.snapshots[partition].append((session_id, value))
        self.open.row_bytes += len(value)
        self.room -= len(value)

    def advance(self, source: TopicPartition, position: int) -> None:
        """Note that everything which the records below `position` call for has been added."""
        self.open.positions[source] = position
        self._opened_work.set()

    def send_soon(self) -> None:
        """Start writing what has been added, without waiting for it."""
        if self.open.outputs or self.open.rows:
            self._opened_work.set()

    async def make_room(self) -> None:
        """Start writing, let other tasks run, and wait while too much is in flight."""
        self.send_soon()
        await asyncio.sleep(0)
        while self.room < 0 and not self.stopped:
            await self._next_progress()

    async def flush(self) -> None:
        """Wait until all that has been added is stored, or this writer has stopped."""
        target = self.open.number
        self._opened_work.set()
        while self.stored_batch < target and not self.stopped:
            await self._next_progress()

    async def run(self) -> None:
        """Write until this fails or is cancelled. What is still unwritten is then dropped."""
        try:
            async with self._publisher, asyncio.TaskGroup() as stages:
                stages.create_task(self._write_outputs())
                stages.create_task(self._write_rows())
        finally:
            self.stopped = True
            self._progress.set()

    async def _write_outputs(self) -> None:
        while await self._opened_work.wait():
            self._opened_work.clear()
            batch, self.open = self.open, _WriteBatch()
            await self._publish("outputs", batch.outputs)
            batch.outputs.clear()
            self._services.metrics.replied(batch.turn_times)
            self._answered.append(batch)
            self._answered_work.set()
            self.room += batch.output_bytes
            self._progress.set()

    async def _write_rows(self) -> None:
        while await self._answered_work.wait():
            with suppress(TimeoutError):
                async with asyncio.timeout(_ROWS_LINGER_SECONDS):
                    await self._is_awaited.wait()
            self._answered_work.clear()
            batches, self._answered = self._answered, []
            rows: _Records = defaultdict(list)
            for batch in batches:
                for place, changes in batch.rows.items():
                    rows[place] += changes
            for (topic, partition), receipts in (await self._publish("rows", rows)).items():
                self._store(partition, rows[topic, partition], receipts, batches)
            for batch in batches:
                self.written |= batch.positions
                self.room += batch.row_bytes
            self.stored_batch = batches[-1].number
            self._is_awaited.clear()
            self._progress.set()

    async def _publish(self, stage: str, records: _Records) -> dict[Destination, list[Receipt]]:
        if not records:
            return {}
        self._waiting_since[stage] = time.monotonic()
        # A worker that was frozen or cut off may have been replaced. It must hear from the group before it writes.
        await self._services.group.until_membership_is(True)
        receipts = await self._publisher.publish(records)
        del self._waiting_since[stage]
        return receipts

    def _store(self, partition: int, rows: list[Outgoing], receipts: list[Receipt], batches: list[_WriteBatch]) -> None:
        before = self._services.store.checkpoints[partition]
        position = before.position
        for receipt in receipts:
            if receipt.offset != position:
                raise StartOver(f"another writer added to partition {partition} of the changelog")
            position += receipt.records
        last_record = (position - 1, receipts[-1].at, (rows[-1][0] or b"").hex())
        log_offset = max(before.log_offset, *(batch.log_offsets.get(partition, -1) for batch in batches))
        checkpoint = Checkpoint(position, last_record, log_offset, time.time())
        snapshots = [one for batch in batches for one in batch.snapshots.get(partition, ())]
        self._services.store.write(partition, [(key or b"", value) for key, value, _ in rows], checkpoint, snapshots)

    async def _next_progress(self) -> None:
        self._is_awaited.set()
        self._progress.clear()
        await self._progress.wait()


class Publisher:
    """This packs records into Kafka's batches. A failed one leaves a gap in its sequence, so it is not used again."""

    def __init__(self, service: ServiceConfig, topology: Topology) -> None:
        self._service, self._topology = service, topology

    async def __aenter__(self) -> Self:
        while True:
            self._producer = new_producer(self._service)
            try:
                await self._producer.start()
                # Once aiokafka has had to ask for one topic by name, it forgets those that were not named.
                await self._producer.client.set_topics(list(self._topology.limits))
                return self
            except BaseException as error:
                await close_without_flushing(self._producer)
                if isinstance(error, errors.ClusterAuthorizationFailedError):
                    raise AccessRefused("Kafka's ACLs do not allow this client an idempotent producer") from None
                if not isinstance(error, errors.KafkaError):
                    raise
            await asyncio.sleep(RETRY_SECONDS)

    async def __aexit__(self, *_: object) -> None:
        await close_without_flushing(self._producer)

    async def publish(self, records: Mapping[Destination, Sequence[Outgoing]]) -> dict[Destination, list[Receipt]]:
        """Write the records, and return when Kafka has acknowledged all. Each partition's records keep their order.

        After `BrokerUnreachable` or `RecordTooLarge`, a new publisher may succeed.
        """
        now, limits = int(time.time() * 1000), self._topology.limits
        receipts: dict[Destination, list[Receipt]] = {place: [] for place in records}
        # Each wave has one batch of each partition, so a batch is never sent behind one that has failed.
        for wave in zip_longest(*(self._batches(topic, queued, now) for (topic, _), queued in records.items())):
            sent = []
            try:
                for place, batch in zip(records, wave, strict=True):
                    if batch is not None:
                        sent.append((place, batch.record_count(), await self._send(*place, batch)))
                for place, length, acknowledgement in sent:
                    stored = await acknowledgement
                    at = stored.timestamp if stored.timestamp >= 0 else now
                    receipts[place].append(Receipt(stored.offset, length, at))
            except errors.KafkaError as error:
                raise await self._explain(error, place[0], limits[place[0]]) from None
        return receipts

    def _batches(self, topic: str, records: Sequence[Outgoing], now: int) -> Iterator[BatchBuilder]:
        # Starting a codec costs more than a whole small turn.
        is_small = len(records) == 1 and not records[0][2] and len(records[0][1] or b"") < _WORTH_COMPRESSING
        size = min(_BATCH_BYTES, self._topology.batch_bytes[topic])
        return pack(records, now, 0 if is_small else self._topology.codec, size)

    async def _send(self, topic: str, partition: int, batch: BatchBuilder) -> Any:
        """Queue the batch, and return the future of its acknowledgement."""
        if partition not in await self._producer.partitions_for(topic):  # It may have just been added.
            await self._producer.client.force_metadata_update()
            if partition not in await self._producer.partitions_for(topic):
                raise errors.StaleMetadata(topic)
        return await self._producer.send_batch(batch, topic, partition=partition)

    async def _explain(self, error: errors.KafkaError, topic: str, limit: int) -> Exception:
        cause = explanation(self._service, error, f"a write to {topic}")
        if isinstance(cause, RecordTooLarge):
            await self._topology.note_refusal(topic, limit)
            return RecordTooLarge(f"{topic} now takes records of only {self._topology.limits[topic]} bytes")
        if isinstance(cause, BrokerUnreachable):
            return BrokerUnreachable(f"a write to {topic} failed with {type(error).__name__}")
        return cause
