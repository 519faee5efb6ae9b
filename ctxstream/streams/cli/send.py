"""`ctxstream send FILE`."""

import asyncio
import sys
from argparse import ArgumentParser, Namespace
from contextlib import aclosing

import orjson

from ctxstream.streams.cli.options import add_kafka_options
from ctxstream.streams.client.playing import play
from ctxstream.streams.config import Configuration, ServiceConfig
from ctxstream.streams.files import read_turns
from ctxstream.streams.kafka.names import Names
from ctxstream.streams.kafka.topics import ensure_topics
from ctxstream.streams.system.terminal import print_json_line


def configure(parser: ArgumentParser) -> None:
    add_kafka_options(parser)
    parser.add_argument("file", metavar="FILE", help="turns or conversations; - is standard input")
    parser.add_argument(
        "--wait", action="store_true", help="print each reply, in order; exit with 1 if any is an error"
    )
    parser.add_argument("--timeout", metavar="SECONDS", type=float, default=60, help="for each turn (default 60)")


def run(arguments: Namespace, config: Configuration) -> int:
    return asyncio.run(_send(arguments, config.service))


async def _send(arguments: Namespace, service: ServiceConfig) -> int:
    names = Names.of(service)
    await ensure_topics(service, only=[names.turns, names.contexts] if arguments.wait else [names.turns])
    sent = rejected = 0
    playing = play(service, read_turns(arguments.file), replies=arguments.wait, timeout=arguments.timeout)
    try:
        async with aclosing(playing):
            async for played in playing:
                sent += 1
                if played.reply:
                    print_json_line(played.reply)
                if arguments.wait:
                    rejected += played.reply is None or orjson.loads(played.reply)["status"] == "error"
    finally:
        if sent:
            refused = f", {rejected:,} with errors" if rejected else ""
            print(f"sent {sent:,} turn{'s' * (sent != 1)} to {names.turns}{refused}", file=sys.stderr)
    return 1 if rejected else 0
