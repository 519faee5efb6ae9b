"""The command `send` writes turns, as `demo` does, and `tail` follows replies."""

import asyncio
import sys
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, aclosing, suppress
from typing import NamedTuple

import click

from ctxstream.cli.options import FORMAT, KAFKA, command
from ctxstream.processors import CtxstreamError
from ctxstream.processors.messages.json_text import loads
from ctxstream.replay.files import FileTurn, read_turns
from ctxstream.streams.admin.erased import erased_replies, reply_in
from ctxstream.streams.client.errors import ReplyTimeout
from ctxstream.streams.client.transport import Inbox, open_inbox
from ctxstream.streams.config import Configuration, ServiceConfig
from ctxstream.streams.kafka.errors import BrokerUnreachable, ClusterError, TopicError
from ctxstream.streams.kafka.producer import TopicWriter, open_writer
from ctxstream.streams.kafka.reader import TopicReader, open_reader
from ctxstream.streams.kafka.topics import ensure_topics, partition_counts
from ctxstream.streams.records.ingest import ingest
from ctxstream.streams.records.wire import Record
from ctxstream.streams.system.terminal import counted, note, print_json_line, printable

_Answer = Callable[[float], Awaitable["Played"]]
_READ_AHEAD = 64


class Played(NamedTuple):
    turn: FileTurn
    reply: bytes | None
    """The reply is None if replies were not asked for, or if the turn names no session."""
    seconds: float


@command(*KAFKA)
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@FORMAT
@click.option("--wait", is_flag=True, help="print each reply, in order; exit with 1 if any is an error")
@click.option("--timeout", metavar="SECONDS", default=60.0, help="for each turn (default 60)")
async def send(config: Configuration, files: tuple[str, ...], format: str | None, wait: bool, timeout: float) -> int:
    """Produce the turns or conversations in the files or folders; - is standard input."""
    service, names = config.service, config.service.names
    await ensure_topics(service, only=[names.turns, names.contexts] if wait else [names.turns])
    sent = rejected = 0
    playing = play(service, read_turns(files, format=format), replies=wait, timeout=timeout)
    try:
        async with aclosing(playing):
            async for played in playing:
                sent += 1
                if played.reply:
                    print_json_line(played.reply)
                if wait:
                    rejected += played.reply is None or loads(played.reply)["status"] == "error"
    finally:
        if sent:
            refused = f", {rejected:,} with errors" if rejected else ""
            note(f"sent {counted(sent, 'turn')} to {names.turns}{refused}")
    return 1 if rejected else 0


@command(*KAFKA)
@click.option("--from-beginning", is_flag=True, help="start with the replies already on the topic")
@click.option("--no-follow", is_flag=True, help="print what is on the topic now, and exit")
@click.option("--session", metavar="ID", help="only this session's replies")
@click.option("--count", "-n", metavar="N", type=click.IntRange(1), help="exit after this many")
@click.option("--brief", is_flag=True, help="a short line for each reply, in place of its JSON")
async def tail(
    config: Configuration, from_beginning: bool, no_follow: bool, session: str | None, count: int | None, brief: bool
) -> None:
    """Follow replies."""
    service, topic = config.service, config.service.names.contexts
    is_new = not no_follow and await _await_topic(service, topic)
    key = None if session is None else session.encode(errors="surrogateescape")
    shown, is_erased = 0, await erased_replies(service) if from_beginning or no_follow else None
    async with open_reader(service, topic) as reader:
        if not (from_beginning or no_follow or is_new):
            await reader.seek_to_end()
            note(f"following {topic}; --from-beginning shows earlier replies too")
        async for record in reader.read(await reader.extent()) if no_follow else _follow(reader):
            if key in (None, record.key) and not (is_erased and is_erased(record)):
                if brief:
                    print(printable(_brief(record)), flush=True)
                else:
                    print_json_line(record.value or b"null")
                shown += 1
            if shown == count:
                return


async def play(
    service: ServiceConfig,
    turns: Iterable[FileTurn],
    *,
    replies: bool = True,
    in_flight: int = 256,
    partition: int | None = None,
    timeout: float = 60,
) -> AsyncGenerator[Played, None]:
    """Send many turns at a time, and yield each in order once it is answered, also if reading fails after it."""
    async with AsyncExitStack() as stack:
        writer = await stack.enter_async_context(open_writer(service, service.names.turns))
        inbox = await stack.enter_async_context(open_inbox(service)) if replies else None
        unanswered, room = asyncio.Queue[_Answer | None](), asyncio.Semaphore(in_flight)

        async def send_all() -> None:
            try:
                async for turn in _read_ahead(turns):
                    await room.acquire()
                    unanswered.put_nowait(await _send(turn, writer, inbox, partition))
            finally:
                unanswered.put_nowait(None)

        sending = asyncio.create_task(send_all())
        stack.callback(sending.cancel)
        while answer := await unanswered.get():
            yield await answer(timeout)
            room.release()
        await sending


async def _send(turn: FileTurn, writer: TopicWriter, inbox: Inbox | None, partition: int | None) -> _Answer:
    """Return a function that takes a time-out, and waits for the turn's acknowledgement and then for its reply."""
    is_answerable = inbox and ingest(Record(0, 0, 0, turn.key, turn.value)).event
    headers, reply = inbox.expect() if inbox and is_answerable else ((), None)
    try:
        started, acknowledgement = time.perf_counter(), await writer.write(turn.key, turn.value, headers, partition)
    except ClusterError as error:
        raise _not_sent(turn, error) from None

    async def answer(timeout: float) -> Played:
        try:
            async with asyncio.timeout(timeout):  # Not `wait_for`, which in Python 3.11 can swallow a Ctrl-C.
                await acknowledgement
        except TimeoutError:
            raise BrokerUnreachable(f"Kafka has not acknowledged line {turn.line} in {timeout:g} s") from None
        except ClusterError as error:
            raise _not_sent(turn, error) from None
        try:
            async with asyncio.timeout(timeout):
                return Played(turn, await reply if reply else None, time.perf_counter() - started)
        except TimeoutError:
            cause = "is `ctxstream process` running?"
            raise ReplyTimeout(f"no reply to line {turn.line} in {timeout:g} s: {cause}") from None

    return answer


def _not_sent(turn: FileTurn, error: ClusterError) -> CtxstreamError:
    return type(error)(f"a turn on line {turn.line} was not sent: {error}")


async def _read_ahead(turns: Iterable[FileTurn]) -> AsyncIterator[FileTurn]:
    """Read on a daemon thread, since a pipe or a keyboard may keep the reader waiting for ever."""
    loop, room = asyncio.get_running_loop(), threading.Semaphore(_READ_AHEAD)
    arrivals = asyncio.Queue[FileTurn | Exception | None]()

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


async def _await_topic(service: ServiceConfig, topic: str) -> bool:
    """Return whether the topic was missing at first, as it is if a worker was started at the same moment."""
    waited = False
    while True:
        with suppress(TopicError):
            await partition_counts(service, topic)
            return waited
        if not waited:
            note(f"waiting for the topic {topic}, which `ctxstream process` creates")
        waited = True
        await asyncio.sleep(0.5)


async def _follow(reader: TopicReader) -> AsyncIterator[Record]:
    while True:
        for record in await reader.poll():
            yield record


def _brief(record: Record) -> str:
    reply, detail = reply_in(record), ""
    if reply is None:
        return f"partition {record.partition}, offset {record.offset}: not a reply"
    if reply.error:
        detail = f"{reply.error.code}: {reply.error.message}"
    elif tokens := reply.tokens:
        detail = f"{tokens.context:,} of {tokens.budget:,} tokens, history {tokens.history:,}"
        detail += f", {reply.summary.source} summary" if reply.summary else ""
    elif reply.pending_tool_call_ids:
        detail = "awaiting " + ", ".join(reply.pending_tool_call_ids)
    return f"{reply.session_id}  {reply.turn_id}  {reply.status}  {detail}".rstrip()
