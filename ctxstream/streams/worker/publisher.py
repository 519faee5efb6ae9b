"""The publisher packs records into batches, sends them with an idempotent producer, and waits for every one."""

import asyncio
import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple, Self

from aiokafka import errors

from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.kafka.connection import RETRY_SECONDS, explanation, new_producer
from ctxstream.streams.kafka.errors import AccessRefused, BrokerUnreachable, RecordTooLarge
from ctxstream.streams.kafka.patches import BatchBuilder, Outgoing, close_without_flushing, pack
from ctxstream.streams.worker.topology import Topology

Destination = tuple[str, int]

_BATCH_BYTES = 2**22
"""This counts bytes before compression. A codec can use the repeats in a session's replies only within a batch."""
_WORTH_COMPRESSING = 2048


class Receipt(NamedTuple):
    """Kafka has stored one batch at this offset. `at` is the time that its records have in the topic."""

    offset: int
    records: int
    at: int


class Publisher:
    """This serves one assignment. A failed batch leaves a gap in the producer's sequence, so it is not used again."""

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
                for place, count, acknowledgement in sent:
                    stored = await acknowledgement
                    at = stored.timestamp if stored.timestamp >= 0 else now
                    receipts[place].append(Receipt(stored.offset, count, at))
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
