"""Hand each reply on `contexts` to the call that waits for it."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager

from ctxstream.streams.client.errors import ClientClosed
from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.kafka.connection import RETRY_SECONDS
from ctxstream.streams.kafka.errors import BrokerUnreachable
from ctxstream.streams.kafka.names import Names
from ctxstream.streams.kafka.reading import TopicReader, open_reader
from ctxstream.streams.records.wire import Headers

CALL_HEADER = "ctxstream-call"


class Inbox:
    """Replies are matched by a header that the worker passes on.

    So other backends' replies are never parsed, and a late copy of an earlier answer to the same turn id (such as the
    `history_gap` before a backfill) cannot be taken for this one.
    """

    def __init__(self) -> None:
        self._waiting: dict[bytes | None, asyncio.Future[bytes]] = {}

    def expect(self) -> tuple[Headers, asyncio.Future[bytes]]:
        """The headers to send a turn with, and its reply to come. Cancel that to stop waiting."""
        call = uuid.uuid4().hex.encode()
        reply = self._waiting[call] = asyncio.get_running_loop().create_future()
        reply.add_done_callback(lambda _: self._forget(call))
        return [(CALL_HEADER, call)], reply

    async def deliver(self, reader: TopicReader) -> None:
        """Read replies until cancelled. A failure other than an outage goes to the waiting calls."""
        while True:
            try:
                records = await reader.poll(timeout_ms=60_000)
            except Exception as error:
                if not isinstance(error, BrokerUnreachable):
                    self.fail_all(error)
                await asyncio.sleep(RETRY_SECONDS)
                continue
            for record in records:
                reply = self._waiting.get(dict(record.headers).get(CALL_HEADER))
                if reply and not reply.done():
                    reply.set_result(record.value or b"")

    def fail_all(self, error: Exception) -> None:
        """Raise this in every waiting call."""
        for reply in self._waiting.values():
            if not reply.done():
                reply.set_exception(error)

    def _forget(self, call: bytes) -> None:
        reply = self._waiting.pop(call)
        if not reply.cancelled():
            reply.exception()  # Its caller may have left with an error of its own; asyncio need not log this one.


@asynccontextmanager
async def open_inbox(service: ServiceConfig, partitions: Collection[int] | None = None) -> AsyncIterator[Inbox]:
    """Receive the replies written from now on to these partitions, by default all."""
    async with open_reader(service, Names.of(service).contexts, partitions) as reader:
        await reader.seek_to_end()
        inbox = Inbox()
        delivery = asyncio.create_task(inbox.deliver(reader))
        try:
            yield inbox
        finally:
            delivery.cancel()
            inbox.fail_all(ClientClosed("the client was closed before the reply came"))
            await asyncio.wait([delivery])
