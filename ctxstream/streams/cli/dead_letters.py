"""`ctxstream dead-letters`."""

import asyncio
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import AsyncIterator
from datetime import UTC, datetime

import orjson
from pydantic import ValidationError

from ctxstream.processors.errors import CtxstreamError
from ctxstream.streams.cli.options import add_kafka_options
from ctxstream.streams.config import Configuration, ServiceConfig
from ctxstream.streams.kafka.names import Names
from ctxstream.streams.kafka.reading import read_topic
from ctxstream.streams.kafka.writing import open_writer
from ctxstream.streams.records.dead_letter import DeadLetter
from ctxstream.streams.system.terminal import print_json_line, printable


def configure(parser: ArgumentParser) -> None:
    add_kafka_options(parser)
    parser.add_argument(
        "action",
        nargs="?",
        choices=("list", "export", "resend"),
        default="list",
        help="list them (the default); print the turns, to be corrected and given to `send`; or resend them unchanged",
    )
    parser.add_argument("--json", action="store_true", help="list whole dead letters, one a line")
    choice = parser.add_argument_group("which ones")
    choice.add_argument("--session", metavar="ID")
    choice.add_argument("--code", help="such as invalid_turn or processor_failed")
    choice.add_argument("--position", metavar="PARTITION:OFFSET", action="append", help="as listed; repeatable")
    choice.add_argument("--since", metavar="TIME", type=datetime.fromisoformat, help="ISO 8601; UTC unless it says")
    choice.add_argument("--all", action="store_true", help="lets `resend` run with no other choice")


def run(arguments: Namespace, config: Configuration) -> int:
    chose = arguments.all or arguments.session or arguments.code or arguments.position or arguments.since
    if arguments.action == "resend" and not chose:
        raise CtxstreamError("say which to resend: --session, --code, --position, --since or --all")
    action = {"list": _list, "export": _export, "resend": _resend}[arguments.action]
    return asyncio.run(action(arguments, config.service))


async def _list(arguments: Namespace, service: ServiceConfig) -> int:
    found = False
    async for letter in _chosen(arguments, service):
        found = True
        if arguments.json:
            print_json_line(letter.encode())
        else:
            time = f"{datetime.fromtimestamp(letter.at / 1000, UTC):%Y-%m-%dT%H:%M:%SZ}"
            print(printable(f"{time}  {_place(letter)}  {letter.session_id or '-'}  {letter.code}  {letter.reason}"))
    if not found:
        print("no dead letters found", file=sys.stderr)
    return 0


async def _export(arguments: Namespace, service: ServiceConfig) -> int:
    turns, left_out = await _turns(arguments, service)
    for letter in turns:
        print_json_line(_as_line(letter))
    return 1 if left_out else 0


async def _resend(arguments: Namespace, service: ServiceConfig) -> int:
    turns, left_out = await _turns(arguments, service)
    topic = Names.of(service).turns
    async with open_writer(service, topic) as writer:
        for letter in turns:
            record = letter.original()
            await (await writer.write(record.key, record.value or b"", record.headers, record.partition))
    print(f"resent {len(turns):,} turn{'s' * (len(turns) != 1)} to {topic}", file=sys.stderr)
    return 1 if left_out else 0


async def _turns(arguments: Namespace, service: ServiceConfig) -> tuple[list[DeadLetter], int]:
    """The chosen letters that hold a whole turn, in the order they were first sent, and how many others there are."""
    turns, left_out = [], 0
    async for letter in _chosen(arguments, service):
        if letter.topic == Names.of(service).turns and not letter.truncated:
            turns.append(letter)
        else:
            left_out += 1
            cause = "too large to have been kept" if letter.truncated else "not a turn"
            print(printable(f"ctxstream: {_place(letter)} is left out: {cause}"), file=sys.stderr)
    return sorted(turns, key=lambda letter: (letter.at, letter.partition, letter.offset)), left_out


async def _chosen(arguments: Namespace, service: ServiceConfig) -> AsyncIterator[DeadLetter]:
    """Each once, although a crash may have written it twice."""
    seen = set()
    async for record in read_topic(service, Names.of(service).dead_letters):
        try:
            letter = DeadLetter.model_validate_json(record.value or b"")
        except ValidationError:
            print(f"ctxstream: record {record.partition}:{record.offset} is not a dead letter", file=sys.stderr)
            continue
        if (place := (_place(letter), letter.at)) not in seen and _matches(letter, arguments):
            seen.add(place)
            yield letter


def _matches(letter: DeadLetter, arguments: Namespace) -> bool:
    since = arguments.since
    return (
        arguments.session in (None, letter.session_id)
        and arguments.code in (None, letter.code)
        and (arguments.position is None or f"{letter.partition}:{letter.offset}" in arguments.position)
        and (since is None or letter.at >= since.replace(tzinfo=since.tzinfo or UTC).timestamp() * 1000)
    )


def _place(letter: DeadLetter) -> str:
    return f"{letter.topic} {letter.partition}:{letter.offset}"


def _as_line(letter: DeadLetter) -> bytes:
    """A file has no keys, so a session that only the key named is written into the turn."""
    value = letter.original().value or b""
    try:
        fields = orjson.loads(value)
        if isinstance(fields, dict) and letter.session_id and fields.get("session_id") is None:
            return orjson.dumps(fields | {"session_id": letter.session_id})
    except (orjson.JSONDecodeError, orjson.JSONEncodeError):
        pass
    return b" ".join(value.splitlines())
