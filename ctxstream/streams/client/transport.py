"""Write a turn to `turns`, and pick its reply out of `contexts`. `streams.in_process` does the same without Kafka."""

import asyncio
import os
import secrets
import time
import uuid
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import Any, Protocol

from cachetools import LRUCache

from ctxstream.processors.messages.json_text import JsonError, checked_dumps, dumps, loads
from ctxstream.processors.messages.schema import MAX_ID_LENGTH
from ctxstream.processors.messages.sdk_objects import for_sdk
from ctxstream.streams.client.errors import ClientClosed, InvalidTurn, ReplyTimeout, TooLarge, raise_for_error
from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.kafka.connection import RETRY_SECONDS
from ctxstream.streams.kafka.errors import BrokerUnreachable, RecordTooLarge
from ctxstream.streams.kafka.producer import open_writer
from ctxstream.streams.kafka.reader import TopicReader, open_reader
from ctxstream.streams.kafka.topics import partition_counts
from ctxstream.streams.observability.tracing import may_trace, sending, with_trace
from ctxstream.streams.records.reply import HOLDS_HEADER, REQUEST_KEY, HeldRequest, Reply
from ctxstream.streams.records.turn import MAX_TURN_BYTES
from ctxstream.streams.records.wire import Headers

CALL_HEADER = "ctxstream-call"
_WORTH_HOLDING = 16 * 2**10


class Transport(Protocol):
    """This is all that the adapters and the gateway know of where the sessions are."""

    async def connect(self) -> object:
        """Wait until turns can be sent. Raises `ClusterError`."""

    async def ask(self, turn: Mapping[str, Any], timeout: float | None = None, spent: float = 0) -> Reply:
        """Send a turn, which needs no `id`. `spent` is how many seconds of the time-out have already passed.

        Raises `TurnError` for an error reply, and `ReplyTimeout`, `ClusterError` or `ClientClosed` if there is none.
        """

    async def close(self) -> None: ...


class KafkaTransport:
    """Each event loop that uses it gets a link of its own, since a connection cannot move between loops.

    Callers share one attempt to connect, and each may stop waiting for it without disturbing the others.
    Replies come on `reply_partition`, by default one at random.
    """

    def __init__(self, service: ServiceConfig, reply_partition: int | None, delta_bytes: int, timeout: float) -> None:
        self.service, self.timeout = service, timeout
        self._reply_partition, self._delta_bytes = reply_partition, delta_bytes
        # A forked child keeps its parent's entries and never touches them: their sockets are the parent's.
        self._links: dict[tuple[int, asyncio.AbstractEventLoop], _Link] = {}
        self._closed = False

    async def ask(
        self, turn: Mapping[str, Any], timeout: float | None = None, spent: float = 0, headers: Headers = ()
    ) -> Reply:
        timeout, started = self.timeout if timeout is None else timeout, time.monotonic() - spent
        link = await self.connect(timeout, spent)
        turn = with_id({**turn, "reply_partition": link.reply_partition})
        value, session_id, topic = encode_turn(turn), turn["session_id"], link.writer.topic
        if turn.get("op") == "forget":
            link.held.pop(session_id, None)
        with sending(topic, session_id, str(turn["id"]), headers) if may_trace(headers) else nullcontext():
            (call_headers, reply), named = link.inbox.expect(), link.held.get(session_id)
            headers = [*with_trace(headers), *call_headers, *([(HOLDS_HEADER, named.header)] if named else ())]
            writing = asyncio.create_task(link.write(session_id.encode(), value, headers, reply))
            try:
                async with asyncio.timeout(timeout and started + timeout - time.monotonic()):
                    fields = link.held.read(await reply, named)
            except TimeoutError:
                cause = f"Kafka at {self.service.brokers} has not acknowledged it"
                cause = f"it is on {topic}; is `ctxstream process` running?" if writing.done() else cause
                message = f"no reply to turn {turn['id']} in {timeout:g} s: {cause}"
                raise ReplyTimeout(message, session_id, turn["id"]) from None
            finally:
                writing.cancel()
            for_sdk(fields.get("request") or {})
            return raise_for_error(Reply.model_validate(fields))

    async def connect(self, timeout: float | None = None, spent: float = 0) -> "_Link":
        """Return the running loop's link. If the last attempt to connect failed, this makes a new one."""
        if self._closed:
            raise ClientClosed("the client is closed")
        link = self._links.get(key := (os.getpid(), asyncio.get_running_loop()))
        if link is None or link.task.done():
            for pid, loop in self._links.copy():
                if pid == os.getpid() and loop.is_closed():
                    self._links.pop((pid, loop), None)
            link = self._links[key] = _Link(self.service, self._reply_partition, self._delta_bytes)
        if link.opened.done():
            return link.opened.result()
        try:
            async with asyncio.timeout(timeout and timeout - spent):
                return await asyncio.shield(link.opened)
        except TimeoutError:
            cause = f"no answer in {timeout or 0:g} s, and nothing was sent"
            raise BrokerUnreachable(f"cannot reach Kafka at {self.service.brokers}: {cause}") from None

    async def disconnect(self) -> None:
        """Close the running loop's link, or give up its attempt to connect. A later call connects again."""
        if link := self._links.get((os.getpid(), asyncio.get_running_loop())):
            link.stop()
            await asyncio.wait([link.task])

    async def close(self) -> None:
        """Wait for the running loop's link to close, and tell those of other threads' loops to."""
        self._closed = True
        for (pid, loop), link in self._links.copy().items():
            if pid == os.getpid():
                with suppress(RuntimeError):  # That loop has closed.
                    loop.call_soon_threadsafe(link.stop)
        await self.disconnect()


class _Link:
    """A task keeps one loop's connections open. `asyncio.run` cancels it as it ends, which closes them in order."""

    def __init__(self, service: ServiceConfig, reply_partition: int | None, delta_bytes: int) -> None:
        self.reply_partition, self.held = reply_partition, HeldRequests(delta_bytes)
        self.opened: asyncio.Future[_Link] = asyncio.get_running_loop().create_future()
        self.task = asyncio.create_task(self._keep_open(service))
        self.task.add_done_callback(self._fail_callers)

    async def write(self, key: bytes, value: bytes, headers: Headers, reply: asyncio.Future[bytes]) -> None:
        """Write a turn until Kafka has it, which its id makes safe. A failure takes the place of the reply."""
        try:
            await self.writer.deliver(key, value, headers)
        except Exception as error:
            if not reply.done():
                reply.set_exception(TooLarge(str(error)) if isinstance(error, RecordTooLarge) else error)

    def stop(self) -> None:
        if not self.task.cancelling():  # A second cancellation would interrupt the closing.
            self.task.cancel()

    async def _keep_open(self, service: ServiceConfig) -> None:
        names = service.names
        counts = await partition_counts(service, names.turns, names.contexts)
        if self.reply_partition is None:
            # With `random`, forked or seeded backends would all choose alike.
            self.reply_partition = secrets.randbelow(counts[names.contexts])
        async with open_writer(service, names.turns) as writer, open_inbox(service, [self.reply_partition]) as inbox:
            self.writer, self.inbox = writer, inbox
            self.opened.set_result(self)
            await asyncio.Event().wait()

    def _fail_callers(self, task: asyncio.Task[None]) -> None:
        error = None if task.cancelled() else task.exception()
        if not self.opened.done():
            self.opened.set_exception(error or ClientClosed("the client was closed before it had connected"))
            self.opened.exception()  # Every caller may have timed out; asyncio need not log this one.


def with_id(turn: Mapping[str, Any]) -> Mapping[str, Any]:
    """Give the turn an id if it has none, so that it is applied once however often it is written."""
    return {**turn, "id": uuid.uuid4().hex} if turn.get("id") is None else turn


def encode_turn(turn: Mapping[str, Any]) -> bytes:
    """Write the turn as JSON. Raises `TurnError` for one that a worker could not answer, or Kafka not carry."""
    session_id = turn["session_id"]
    if not isinstance(session_id, str) or not 0 < len(session_id) <= MAX_ID_LENGTH:
        raise InvalidTurn(f"session_id: must be a string of 1 to {MAX_ID_LENGTH} characters")
    try:
        value = checked_dumps(turn)
    except JsonError as error:
        raise InvalidTurn(f"the turn cannot be written as JSON: {error}") from None
    if len(value) > MAX_TURN_BYTES:
        raise TooLarge(f"the turn has {len(value)} bytes; the limit is {MAX_TURN_BYTES}")
    return value


class Inbox:
    """Each reply goes to the call that waits for it, which is found by a header that the worker passes on.

    So other backends' replies are never parsed, and a late copy of an earlier answer to the same turn id (such as the
    `history_gap` before a backfill) cannot be taken for this one.
    """

    def __init__(self) -> None:
        self._waiting: dict[bytes | None, asyncio.Future[bytes]] = {}

    def expect(self) -> tuple[Headers, asyncio.Future[bytes]]:
        """Return the headers to send a turn with, and its reply to come. Cancel that to stop waiting."""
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
    async with open_reader(service, service.names.contexts, partitions) as reader:
        await reader.seek_to_end()
        inbox = Inbox()
        delivery = asyncio.create_task(inbox.deliver(reader))
        try:
            yield inbox
        finally:
            delivery.cancel()
            inbox.fail_all(ClientClosed("the client was closed before the reply came"))
            await asyncio.wait([delivery])


class HeldRequests(LRUCache[str, HeldRequest]):
    """The last request of each recent session is kept, up to `most_bytes` in all, so the next can come as a delta."""

    def __init__(self, most_bytes: int) -> None:
        super().__init__(most_bytes, lambda held: len(held.json))

    def read(self, reply: bytes, named: HeldRequest | None) -> dict[str, Any]:
        """Return the reply's fields, with its whole request. `named` is the request that its turn named."""
        fields: dict[str, Any] = loads(reply)
        if fields["status"] == "ok":
            self.pop(fields["session_id"], None)
        if named and "delta" in fields:
            held = named.updated(fields.pop("delta"))
            fields["request"] = loads(held.json)
            if len(held.json) <= self.maxsize:
                self[fields["session_id"]] = held
        elif "request" in fields and _WORTH_HOLDING <= len(reply) <= self.maxsize:
            # The sender's own `metadata` comes first, and may have keys of the same name.
            keys = dumps(fields | {"request": None}).count(REQUEST_KEY)
            self[fields["session_id"]] = HeldRequest.of(reply.split(REQUEST_KEY, keys)[-1][:-1])
        return fields
