"""An idempotent producer for a caller that has whole batches, and waits for them.

aiokafka's producer queues each batch for a task that starts another task. When batches hold a turn or two, that takes
much of a worker's CPU. This one sends from the caller's task, over aiokafka's client.
"""

import asyncio
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from aiokafka import TopicPartition, errors

from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.kafka.connection import RETRY_SECONDS, client_options, sure_to_fit
from ctxstream.streams.kafka.failover import with_failover
from ctxstream.streams.kafka.patches import AIOKafkaClient, InitProducerIdRequest, ProduceRequest, RecordBatch

_ALL_REPLICAS = -1
_TIMEOUT_MS = 40_000
_SEQUENCE_NUMBERS = 2**31


class Stored(NamedTuple):
    """Where a batch is. `at` is negative unless the broker has given its records a time of its own."""

    offset: int
    at: int


class BatchRefused(Exception):
    """Sending it again would not help. The sequence numbers now have a gap, so the producer is of no more use."""

    def __init__(self, topic: str, error: errors.KafkaError) -> None:
        super().__init__(topic, error)
        self.topic, self.error = topic, error


class BatchProducer:
    """Two calls to `send` may run at once only if they share no partition."""

    def __init__(self, service: ServiceConfig) -> None:
        self._client = with_failover(AIOKafkaClient(**client_options(service), request_timeout_ms=_TIMEOUT_MS))
        cap = service.kafka.max_message_bytes
        self._request_bytes = sure_to_fit(cap) if cap else math.inf
        """A service may hang up on a larger request."""
        self._sequences: Counter[TopicPartition] = Counter()

    async def start(self) -> None:
        """Connect, and get a producer id. Raises `KafkaError`."""
        await self._client.bootstrap()
        request = InitProducerIdRequest(None, _TIMEOUT_MS)
        while (granted := await self._client.send(self._client.get_random_node(), request)).error_code:
            if not (error := errors.for_code(granted.error_code)).retriable:
                raise error
            await asyncio.sleep(RETRY_SECONDS)  # A broker that has just started has no ids yet.
        self._identity = granted.producer_id, granted.producer_epoch

    async def close(self) -> None:
        """Does not wait for a broker that hangs."""
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                await self._client.close()

    async def send(self, batches: Mapping[TopicPartition, RecordBatch]) -> dict[TopicPartition, Stored]:
        """Tries until all replicas have each batch. The broker knows a repeat by its number. Raises `BatchRefused`."""
        unsent = {tp: self._numbered(tp, batch) for tp, batch in batches.items()}
        stored: dict[TopicPartition, Stored] = {}
        began = time.monotonic()
        while True:
            requests = [self._request(node, share) for node, share in self._by_request(unsent, began)]
            for answer in [await requests[0]] if len(requests) == 1 else await _all(requests):
                stored |= answer
            if not (unsent := {tp: data for tp, data in unsent.items() if tp not in stored}):
                return stored
            self._client.force_metadata_update()
            await asyncio.sleep(RETRY_SECONDS)

    def _numbered(self, tp: TopicPartition, batch: RecordBatch) -> bytes:
        first = self._sequences[tp]
        self._sequences[tp] = (first + batch.records) % _SEQUENCE_NUMBERS
        return batch.build(*self._identity, first)

    def _by_request(
        self, unsent: Mapping[TopicPartition, bytes], began: float
    ) -> Iterator[tuple[int, dict[TopicPartition, bytes]]]:
        shares: defaultdict[int, dict[TopicPartition, bytes]] = defaultdict(dict)
        for tp, node in [(tp, self._leader(tp, began)) for tp in unsent]:
            if node is not None:
                if node in shares and sum(map(len, shares[node].values())) + len(unsent[tp]) > self._request_bytes:
                    yield node, shares.pop(node)
                shares[node][tp] = unsent[tp]
        yield from shares.items()

    def _leader(self, tp: TopicPartition, began: float) -> int | None:
        cluster = self._client.cluster
        node: int | None = cluster.leader_for_partition(tp)
        if node is not None and node >= 0:
            return node
        if tp.topic in cluster.unauthorized_topics:
            raise BatchRefused(tp.topic, errors.TopicAuthorizationFailedError(tp.topic))
        if time.monotonic() - began > _TIMEOUT_MS / 1000:
            raise BatchRefused(tp.topic, errors.LeaderNotAvailableError())
        if cluster.partitions_for_topic(tp.topic) is None:
            self._client.add_topic(tp.topic)  # Only when asked by name does a broker say why it lists no such topic.
        return None

    async def _request(self, node: int, share: Mapping[TopicPartition, bytes]) -> dict[TopicPartition, Stored]:
        """One attempt. Batches that failed in a way that may pass are left out."""
        topics = defaultdict(list)
        for tp, data in share.items():
            topics[tp.topic].append((tp.partition, data))
        request = ProduceRequest(None, _ALL_REPLICAS, _TIMEOUT_MS, list(topics.items()))
        try:
            response = await self._client.send(node, request)
        except errors.KafkaError as error:
            _refuse_unless_passing(next(iter(topics)), error)
            return {}
        stored = {}
        for topic, partitions in response.topics:
            for partition, code, offset, at, *_ in partitions:
                if code in (errors.NoError.errno, errors.DuplicateSequenceNumber.errno):
                    stored[TopicPartition(topic, partition)] = Stored(offset, at)
                else:
                    _refuse_unless_passing(topic, errors.for_code(code)())
        return stored


async def _all(requests: list[Any]) -> list[Any]:
    """Unlike `gather`, it leaves none running if one fails."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = list(map(group.create_task, requests))
    except* BatchRefused as refusals:
        raise refusals.exceptions[0] from None
    return [task.result() for task in tasks]


def _refuse_unless_passing(topic: str, error: errors.KafkaError) -> None:
    if not error.retriable:
        raise BatchRefused(topic, error)
