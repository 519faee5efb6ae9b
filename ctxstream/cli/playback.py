"""Send a file's turns as they are, many at a time, for `send` and `demo`."""

import asyncio
import sys
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Iterable
from contextlib import AsyncExitStack, suppress
from typing import NamedTuple

from ctxstream.processors.errors import CtxstreamError
from ctxstream.replay.files import FileTurn
from ctxstream.streams.client.errors import ReplyTimeout
from ctxstream.streams.client.transport import Inbox, open_inbox
from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.kafka.errors import BrokerUnreachable, ClusterError
from ctxstream.streams.kafka.names import Names
from ctxstream.streams.kafka.producer import TopicWriter, open_writer
from ctxstream.streams.records.ingest import ingest
from ctxstream.streams.records.wire import Record

READ_AHEAD = 64


class Played(NamedTuple):
    turn: FileTurn
    reply: bytes | None
    """The reply is None if replies were not asked for, or if the turn names no session."""
    seconds: float


class _Sent(NamedTuple):
    turn: FileTurn
    started: float
    acknowledgement: Awaitable[None]
    reply: asyncio.Future[bytes] | None


async def play(
    service: ServiceConfig,
    turns: Iterable[FileTurn],
    *,
    replies: bool = True,
    in_flight: int = 256,
    partition: int | None = None,
    timeout: float = 60,
) -> AsyncGenerator[Played, None]:
    """Yields each turn, in order, once it is answered. If reading fails midway, the turns before that come first."""
    async with AsyncExitStack() as stack:
        writer = await stack.enter_async_context(open_writer(service, Names.of(service).turns))
        inbox = await stack.enter_async_context(open_inbox(service)) if replies else None
        unanswered: asyncio.Queue[_Sent | None] = asyncio.Queue()
        room = asyncio.Semaphore(in_flight)

        async def send_all() -> None:
            try:
                async for turn in _read_ahead(turns):
                    await room.acquire()
                    unanswered.put_nowait(await _send(turn, writer, inbox, partition))
            finally:
                unanswered.put_nowait(None)

        sending = asyncio.create_task(send_all())
        stack.callback(sending.cancel)
        while sent := await unanswered.get():
            yield await _await_reply(sent, timeout)
            room.release()
        await sending


async def _send(turn: FileTurn, writer: TopicWriter, inbox: Inbox | None, partition: int | None) -> _Sent:
    if inbox and ingest(Record(0, 0, 0, turn.key, turn.value)).event:
        headers, reply = inbox.expect()
    else:
        headers, reply = (), None
    try:
        return _Sent(turn, time.perf_counter(), await writer.write(turn.key, turn.value, headers, partition), reply)
    except ClusterError as error:
        raise _not_sent(turn, error) from None


async def _await_reply(sent: _Sent, timeout: float) -> Played:
    try:
        async with asyncio.timeout(timeout):  # Not `wait_for`, which in Python 3.11 can swallow a Ctrl-C.
            await sent.acknowledgement
    except TimeoutError:
        raise BrokerUnreachable(f"Kafka has not acknowledged line {sent.turn.line} in {timeout:g} s") from None
    except ClusterError as error:
        raise _not_sent(sent.turn, error) from None
    try:
        async with asyncio.timeout(timeout):
            reply = await sent.reply if sent.reply else None
    except TimeoutError:
        cause = "is `ctxstream process` running?"
        raise ReplyTimeout(f"no reply to line {sent.turn.line} in {timeout:g} s: {cause}") from None
    return Played(sent.turn, reply, time.perf_counter() - sent.started)


def _not_sent(turn: FileTurn, error: ClusterError) -> CtxstreamError:
    return type(error)(f"a turn on line {turn.line} was not sent: {error}")


async def _read_ahead(turns: Iterable[FileTurn]) -> AsyncIterator[FileTurn]:
    """Read on a daemon thread, since a pipe or a keyboard may keep the reader waiting for ever."""
    loop = asyncio.get_running_loop()
    arrivals: asyncio.Queue[FileTurn | Exception | None] = asyncio.Queue()
    room = threading.Semaphore(READ_AHEAD)

    def read(_kept_open: object) -> None:
        last = None
        try:
            for turn in turns:
                room.acquire()
                loop.call_soon_threadsafe(arrivals.put_nowait, turn)
        except Exception as error:
            last = error
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(arrivals.put_nowait, last)

    # Python aborts if it closes standard input at exit while a thread reads it. The thread's reference prevents that.
    threading.Thread(target=read, args=(sys.stdin,), daemon=True).start()
    while (arrival := await arrivals.get()) is not None:
        if isinstance(arrival, Exception):
            raise arrival
        room.release()
        yield arrival
