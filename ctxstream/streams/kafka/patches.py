"""These corrections use aiokafka's private parts. docs/runtime.md lists each, with the test that needs it."""

import asyncio
import logging
import math
import sys
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition, errors
from aiokafka.conn import AIOKafkaConnection
from aiokafka.conn import collect_hosts as collect_hosts
from aiokafka.producer.message_accumulator import BatchBuilder as BatchBuilder
from aiokafka.protocol.commit import OffsetFetchRequest
from aiokafka.protocol.group import HeartbeatRequest
from aiokafka.protocol.metadata import MetadataRequest as MetadataRequest
from aiokafka.record.default_records import DefaultRecordBatchBuilder

from ctxstream.streams.records.wire import Headers
from ctxstream.streams.system.tasks import stop_all
from ctxstream.streams.system.textfile import zstd

Outgoing = tuple[bytes | None, bytes | None, Headers]
"""An outgoing record is a key, a value and headers."""

CODECS = {"none": 0, "gzip": 1, "snappy": 2, "lz4": 3, "zstd": 4}
"""A record batch names its codec by these numbers."""
_FLUSH_SECONDS = 2
_ZSTD_LEVEL = 2
"""Compared with aiokafka's 3, this level takes about a fifth less CPU for a twentieth more bytes."""


class GroupMember(AIOKafkaConsumer):  # type: ignore[misc]
    """This consumer joins, heartbeats, commits and looks up offsets, but never fetches."""

    started = False
    confirmed_at = -math.inf
    """The coordinator last accepted this member at this time, by the monotonic clock."""

    async def start(self) -> None:
        await super().start()
        self._fetcher._fetch_task.cancel()
        self._coordinator._send_req = partial(self._ask_coordinator, self._coordinator._send_req)
        self.started = True

    async def stop(self) -> None:
        """aiokafka waits out a whole request time-out to tell a hung broker that it is leaving."""
        stopping = asyncio.create_task(super().stop())
        if (await asyncio.wait([stopping], timeout=self._session_timeout_ms / 1000))[1]:  # The group has dropped it.
            await stop_all(stopping)
            await self._client.close()

    @property
    def is_member(self) -> bool:
        """This is false once the group may have given this member's partitions to another."""
        silence_ms = 1000 * (time.monotonic() - self.confirmed_at)
        return bool(silence_ms < self._session_timeout_ms and self._coordinator.generation > 0)

    async def poll(self, fatal: Collection[type]) -> bool:
        """Count as active, and tell whether a broker is known to coordinate the group.

        If an error has stopped aiokafka's coordination, this rejoins, or raises the error if it is `fatal`.
        """
        with self._subscription.fetch_context():
            try:
                self._coordinator.check_errors()
            except errors.KafkaError as error:
                if type(error) in fatal or self._coordinator._coordination_task.done():
                    raise
                self._coordinator.request_rejoin()
        return self._coordinator.coordinator_id is not None

    async def committed_offsets(self, partitions: Collection[TopicPartition]) -> Any:
        """Return the offsets with their metadata, for any partitions of the group."""
        return await self._coordinator.fetch_committed_offsets(partitions)

    async def _ask_coordinator(self, send: Any, request: Any) -> Any:
        sent_at, response = time.monotonic(), await send(request)
        error = errors.for_code(getattr(response, "error_code", 0))
        if isinstance(request, HeartbeatRequest) and error in (errors.NoError, errors.RebalanceInProgressError):
            self.confirmed_at = sent_at
        # aiokafka ignores an OffsetFetch reply's top-level error. So after a broker's restart "the group is loading"
        # reads as "nothing is committed", and the group rewinds. Raised, the error is retried by aiokafka itself.
        if isinstance(request, OffsetFetchRequest) and error is not errors.NoError:
            if error in (errors.NotCoordinatorForGroupError, errors.GroupCoordinatorNotAvailableError):
                self._coordinator.coordinator_dead()
            raise error(self._coordinator.group_id)
        return response


class CheckedConnection(AIOKafkaConnection):  # type: ignore[misc]
    """This raises if its token is refused. aiokafka takes the broker's error for success, and is then hung up on."""

    def authenticator_oauth(self) -> Any:
        authenticator = super().authenticator_oauth()
        step = authenticator.step

        async def check_and_step(challenge: bytes | None) -> Any:
            if challenge:
                raise errors.SaslAuthenticationFailed(challenge.decode(errors="replace"))
            return await step(challenge)

        authenticator.step = check_and_step
        return authenticator


def limit_requests(producer: AIOKafkaProducer, max_bytes: int) -> None:
    """aiokafka puts a batch of every partition into one request, however large. This holds the newest ones back."""
    accumulator = producer._message_accumulator
    drain = accumulator.drain_by_nodes

    def drain_what_fits(ignore_nodes: Any, muted_partitions: Collection[TopicPartition] = ()) -> Any:
        held_back, sizes = set(muted_partitions), Counter[int]()
        ready = [queue[0] for tp, queue in accumulator._batches.items() if queue and tp not in held_back]
        for batch in sorted(ready, key=lambda batch: batch._ctime):
            leader, size = accumulator._cluster.leader_for_partition(batch.tp), batch._builder.size()
            if sizes[leader] and sizes[leader] + size > max_bytes:
                held_back.add(batch.tp)
            else:
                sizes[leader] += size
        return drain(ignore_nodes, held_back)

    accumulator.drain_by_nodes = drain_what_fits


async def stop_consumer(consumer: AIOKafkaConsumer) -> None:
    """With the broker away, its own `stop` raises the `CancelledError` of a fetch, and leaves the connections open."""
    [failure] = await asyncio.gather(consumer.stop(), return_exceptions=True)
    if failure:
        await consumer._client.close()


async def close_without_flushing(producer: AIOKafkaProducer) -> None:
    """`stop()` first delivers all that is queued: it hangs while brokers are down, and makes a former owner write."""
    producer._closed = True
    if sender := producer._sender.sender_task:
        sender.cancel()
    with suppress(TimeoutError):
        async with asyncio.timeout(1):
            await producer.client.close()
    if sender:
        await asyncio.sleep(0)
        sender.cancel()  # The first only made it wait for its requests, which may be waiting for metadata.


async def stop_producer(producer: AIOKafkaProducer) -> None:
    """Flush briefly. With the broker away, its own `stop` waits for ever, as does whoever awaits an unsent record."""
    stopping = asyncio.create_task(producer.stop())
    await asyncio.wait([stopping], timeout=_FLUSH_SECONDS)
    if not stopping.done():
        stopping.cancel()
        await close_without_flushing(producer)
    await asyncio.gather(stopping, return_exceptions=True)
    producer._message_accumulator.fail_all(errors.KafkaConnectionError("the producer was closed"))


def is_not_an_abandoned_request(record: logging.LogRecord) -> bool:
    """Filter asyncio's log. aiokafka shields its requests, so one that was given up on fails with nobody waiting."""
    return not (record.exc_info and isinstance(record.exc_info[1], errors.KafkaError))


def share_compressor() -> None:
    """aiokafka starts a zstd compressor for each batch. This affects the whole process, so only commands call it."""
    compress = partial(zstd.ZstdCompressor(_ZSTD_LEVEL).compress, mode=zstd.ZstdCompressor.FLUSH_FRAME)
    sys.modules[DefaultRecordBatchBuilder.__module__].zstd_encode = compress  # type: ignore[attr-defined]


def pack(records: Sequence[Outgoing], at: int, codec: int, max_bytes: int) -> Iterator[BatchBuilder]:
    """Yield the records in batches of at most `max_bytes` before compression. A larger record has one to itself."""
    while records:
        batch, count = BatchBuilder(max_bytes, codec), 0
        append = batch._builder.append  # The batch's own `append` takes longer than the work that it passes on.
        for key, value, headers in records:
            if append(count, at, key, value, list(headers)) is None:
                break
            count += 1
        batch._relative_offset, records = count, records[count:]
        yield batch


def compressed_size(codec: int, record: Outgoing) -> int:
    """Return the size in bytes of a batch that holds only this record."""
    return len(next(pack([record], 0, codec, 0))._build())
