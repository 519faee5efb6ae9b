"""`ctxstream dead-letters`."""

from collections.abc import AsyncIterator
from typing import Any

import click
import orjson
from pydantic import ValidationError

from ctxstream.processors.errors import CtxstreamError
from ctxstream.processors.messages.json_text import dumps, loads
from ctxstream.streams.cli.options import KAFKA, command
from ctxstream.streams.config import Configuration, ServiceConfig
from ctxstream.streams.kafka.names import Names
from ctxstream.streams.kafka.reading import read_topic
from ctxstream.streams.kafka.writing import open_writer
from ctxstream.streams.records.dead_letter import DeadLetter
from ctxstream.streams.records.framing import unframed
from ctxstream.streams.replay.sources.bounds import parse_time
from ctxstream.streams.system.terminal import counted, iso_time, note, print_json_line, printable, warn


@command(*KAFKA)
@click.argument("action", type=click.Choice(["list", "export", "resend"]), default="list")
@click.option("--json", is_flag=True, help="list whole dead letters, one a line")
@click.option("--session", metavar="ID", help="only this session's")
@click.option("--code", metavar="CODE", help="such as invalid_turn or processor_failed")
@click.option("--position", metavar="PARTITION:OFFSET", multiple=True, help="as listed; repeatable")
@click.option("--since", metavar="TIME", help="such as 24h or 2026-03-01T09:30; UTC unless it says")
@click.option("--all", is_flag=True, help="lets `resend` run with no other choice")
async def dead_letters(config: Configuration, action: str, json: bool, all: bool, **choice: Any) -> int:
    """List rejected records, export their turns to be corrected and given to `send`, or resend them unchanged."""
    if action == "resend" and not (all or any(choice.values())):
        raise CtxstreamError("say which to resend: --session, --code, --position, --since or --all")
    letters, topic = _chosen(config.service, **choice), Names.of(config.service).turns
    if action == "list":
        await _list(letters, json)
        return 0
    turns, left_out = await _turns(letters, topic)
    if action == "export":
        for letter in turns:
            print_json_line(_as_line(letter))
    else:
        async with open_writer(config.service, topic) as writer:
            for record in map(DeadLetter.original, turns):
                await (await writer.write(record.key, record.value or b"", record.headers, record.partition))
        note(f"resent {counted(len(turns), 'turn')} to {topic}")
    return 1 if left_out else 0


async def _list(letters: AsyncIterator[DeadLetter], json: bool) -> None:
    letter = None
    async for letter in letters:
        if json:
            print_json_line(letter.encode())
        else:
            time = iso_time(letter.at)
            print(printable(f"{time}  {_place(letter)}  {letter.session_id or '-'}  {letter.code}  {letter.reason}"))
    if letter is None:
        note("no dead letters found")


async def _turns(letters: AsyncIterator[DeadLetter], topic: str) -> tuple[list[DeadLetter], int]:
    """The letters that hold a whole turn, in the order they were first sent, and how many others there are."""
    turns, left_out = [], 0
    async for letter in letters:
        if letter.topic == topic and not letter.truncated:
            turns.append(letter)
        else:
            left_out += 1
            warn(f"{_place(letter)} is left out: {'too large to have been kept' if letter.truncated else 'not a turn'}")
    return sorted(turns, key=lambda letter: (letter.at, letter.partition, letter.offset)), left_out


async def _chosen(
    service: ServiceConfig, session: str | None, code: str | None, position: tuple[str, ...], since: str | None
) -> AsyncIterator[DeadLetter]:
    """Each once, although a crash may have written it twice."""
    seen, earliest = set(), parse_time("--since", since)
    async for record in read_topic(service, Names.of(service).dead_letters):
        try:
            letter = DeadLetter.model_validate_json(record.value or b"")
        except ValidationError:
            warn(f"record {record.partition}:{record.offset} is not a dead letter")
            continue
        if (
            (place := (_place(letter), letter.at)) not in seen
            and session in (None, letter.session_id)
            and code in (None, letter.code)
            and (not position or f"{letter.partition}:{letter.offset}" in position)
            and (earliest is None or letter.at >= earliest)
        ):
            seen.add(place)
            yield letter


def _place(letter: DeadLetter) -> str:
    return f"{letter.topic} {letter.partition}:{letter.offset}"


def _as_line(letter: DeadLetter) -> bytes:
    """A file has no keys, so a session that only the key named is written into the turn."""
    value = unframed(letter.original()).value or b""
    try:
        fields = loads(value)
        if isinstance(fields, dict) and letter.session_id and fields.get("session_id") is None:
            return dumps(fields | {"session_id": letter.session_id})
    except (orjson.JSONDecodeError, orjson.JSONEncodeError):
        pass
    return b" ".join(value.splitlines())
