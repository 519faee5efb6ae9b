"""`ctxstream tail`."""

import asyncio
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import AsyncIterator

from pydantic import ValidationError

from ctxstream.processors.errors import ConfigError
from ctxstream.streams.cli.options import add_kafka_options
from ctxstream.streams.config import Configuration, ServiceConfig
from ctxstream.streams.kafka.errors import TopicError
from ctxstream.streams.kafka.names import Names
from ctxstream.streams.kafka.reading import TopicReader, open_reader
from ctxstream.streams.kafka.topics import partition_counts
from ctxstream.streams.records.reply import Reply
from ctxstream.streams.records.wire import Record
from ctxstream.streams.system.terminal import print_json_line, printable


def configure(parser: ArgumentParser) -> None:
    add_kafka_options(parser)
    parser.add_argument("--from-beginning", action="store_true", help="start with the replies already on the topic")
    parser.add_argument("--no-follow", action="store_true", help="print what is on the topic now, and exit")
    parser.add_argument("--session", metavar="ID", help="only this session's replies")
    parser.add_argument("--count", "-n", metavar="N", type=int, help="exit after this many")
    parser.add_argument("--brief", action="store_true", help="a short line for each reply, in place of its JSON")


def run(arguments: Namespace, config: Configuration) -> int:
    if arguments.count is not None and arguments.count < 1:
        raise ConfigError("--count: must be 1 or more")
    asyncio.run(_tail(arguments, config.service))
    return 0


async def _tail(arguments: Namespace, service: ServiceConfig) -> None:
    topic = Names.of(service).contexts
    is_new = not arguments.no_follow and await _await_topic(service, topic)
    key = None if arguments.session is None else arguments.session.encode(errors="surrogateescape")
    shown = 0
    async with open_reader(service, topic) as reader:
        if not (arguments.from_beginning or arguments.no_follow or is_new):
            await reader.seek_to_end()
            print(f"following {topic}; --from-beginning shows earlier replies too", file=sys.stderr)
        async for record in reader.read_to_end() if arguments.no_follow else _follow(reader):
            if key in (None, record.key):
                _show(record, arguments.brief)
                shown += 1
            if shown == arguments.count:
                return


async def _await_topic(service: ServiceConfig, topic: str) -> bool:
    """A worker that was started at the same moment may not have made it yet. Returns whether it had to wait."""
    waited = False
    while True:
        try:
            await partition_counts(service, topic)
            return waited
        except TopicError:
            if not waited:
                print(f"waiting for the topic {topic}, which `ctxstream process` creates", file=sys.stderr)
            waited = True
            await asyncio.sleep(0.5)


async def _follow(reader: TopicReader) -> AsyncIterator[Record]:
    while True:
        for record in await reader.poll():
            yield record


def _show(record: Record, brief: bool) -> None:
    if not brief:
        print_json_line(record.value or b"null")
        return
    try:
        line = _describe(Reply.model_validate_json(record.value or b""))
    except ValidationError:
        line = f"partition {record.partition}, offset {record.offset}: not a reply"
    print(printable(line), flush=True)


def _describe(reply: Reply) -> str:
    detail = ""
    if reply.error:
        detail = f"{reply.error.code}: {reply.error.message}"
    elif tokens := reply.tokens:
        detail = f"{tokens.context:,} of {tokens.budget:,} tokens, history {tokens.history:,}"
        detail += f", {reply.summary.source} summary" if reply.summary else ""
    elif reply.pending_tool_call_ids:
        detail = "awaiting " + ", ".join(reply.pending_tool_call_ids)
    return f"{reply.session_id}  {reply.turn_id}  {reply.status}  {detail}".rstrip()
