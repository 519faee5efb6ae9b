"""A `TopicWriter` is a producer that outlasts its failures and can always be closed."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from aiokafka import AIOKafkaProducer

from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.kafka.connection import RETRY_SECONDS, check_connection, explained, new_producer
from ctxstream.streams.kafka.errors import BrokerUnreachable, RecordTooLarge
from ctxstream.streams.kafka.patches import CODECS, compressed_size, stop_producer
from ctxstream.streams.records.wire import Headers
from ctxstream.streams.system.tasks import first_of

_MOST_UNFLUSHED = 1000
_PATIENCE_SECONDS = 5


class TopicWriter:
    """This writes to one topic, and replaces its producer after a failed write."""

    def __init__(self, service: ServiceConfig, topic: str) -> None:
        self._service, self.topic = service, topic
        self._producer: AIOKafkaProducer | None = None
        self._spoiled = False
        self._starting = asyncio.Lock()
        self._unflushed: list[Awaitable[None]] = []

    async def write(
        self, key: bytes | None, value: bytes | None, headers: Headers = (), partition: int | None = None
    ) -> Awaitable[None]:
        """Queue a record behind those before it. Await the result for the broker's acknowledgement."""
        self._check_size(key, value or b"", headers)
        with explained(self._service):
            producer = await self.connect()
            sent = await producer.send(self.topic, value, key, partition, headers=list(headers))
        sent.add_done_callback(lambda _: self._note_failure(producer, sent))
        return _Acknowledgement(self._service, sent)

    async def deliver(self, key: bytes | None, value: bytes, headers: Headers = ()) -> None:
        """Write until the broker acknowledges, however long it is away. The record may arrive more than once."""
        while True:
            try:
                return await (await self.write(key, value, headers))
            except BrokerUnreachable:
                await asyncio.sleep(RETRY_SECONDS)

    async def add(
        self, key: bytes | None, value: bytes | None, headers: Headers = (), partition: int | None = None
    ) -> None:
        """Write one of many records, and call `flush` after the last. If one fails, later ones may still arrive."""
        if len(self._unflushed) >= _MOST_UNFLUSHED:
            await self.flush()
        self._unflushed.append(await self.write(key, value, headers, partition))

    async def flush(self) -> None:
        """Wait until all that was added is acknowledged. This raises if a write fails or the cluster is away."""

        async def acknowledged() -> None:
            while self._unflushed:
                await self._unflushed.pop(0)

        async def watch_cluster() -> None:
            while True:
                await asyncio.sleep(_PATIENCE_SECONDS)
                await check_connection(self._service)  # The producer would retry for ever.

        await first_of(acknowledged(), watch_cluster())

    async def connect(self) -> AIOKafkaProducer:
        """Return the started producer, which is made anew if a write has failed."""
        async with self._starting:
            if self._producer is None or self._spoiled:
                await self.close()
                self._producer, self._spoiled = new_producer(self._service), True
                await self._producer.start()
                self._spoiled = False
            return self._producer

    async def close(self) -> None:
        """Flush briefly, and fail what is still unsent. A later write connects again."""
        producer, self._producer = self._producer, None
        if producer:
            await stop_producer(producer)

    def _check_size(self, key: bytes | None, value: bytes, headers: Headers) -> None:
        """A service may hang up on a request that is too large, and the producer would send it again for ever."""
        kafka = self._service.kafka
        whole = len(key or b"") + len(value) + sum(len(name) + len(header or b"") for name, header in headers)
        if (cap := kafka.max_message_bytes) and whole > cap // 2:
            size = compressed_size(CODECS[kafka.compression], (key, value, headers))
            if size > cap:
                raise RecordTooLarge(f"the record has {size} bytes once compressed; kafka.max_message_bytes is {cap}")

    def _note_failure(self, producer: AIOKafkaProducer, sent: asyncio.Future[Any]) -> None:
        # A failed batch leaves a hole in the producer's sequence numbers, and the broker refuses all that follow.
        if not sent.cancelled() and sent.exception() and producer is self._producer:
            self._spoiled = True


@dataclass(eq=False)
class _Acknowledgement:
    """Unlike a coroutine, this need not be awaited."""

    service: ServiceConfig
    sent: asyncio.Future[Any]

    def __await__(self) -> Any:
        with explained(self.service):
            yield from self.sent.__await__()


@asynccontextmanager
async def open_writer(service: ServiceConfig, topic: str) -> AsyncIterator[TopicWriter]:
    writer = TopicWriter(service, topic)
    try:
        with explained(service):
            await writer.connect()
        yield writer
    finally:
        await writer.close()
