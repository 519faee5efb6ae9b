"""`ctxstream dead-letters` lists, exports and resends rejected records."""

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import click

from ctxstream.cli.options import KAFKA, command
from ctxstream.processors import CtxstreamError
from ctxstream.processors.messages.json_text import JsonError, dumps
from ctxstream.replay.sources import parse_time
from ctxstream.streams.admin.erased import read_letters, turn_in
from ctxstream.streams.admin.sessions import stored_sessions
from ctxstream.streams.config import Configuration, ServiceConfig
from ctxstream.streams.kafka.errors import TopicError
from ctxstream.streams.kafka.producer import open_writer
from ctxstream.streams.records.events import default_turn_id
from ctxstream.streams.records.ingest import unframed
from ctxstream.streams.records.wire import DeadLetter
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
    """List rejected records, export their turns to be corrected and given to `send`, or resend them."""
    if action == "resend" and not (all or any(choice.values())):
        raise CtxstreamError("say which to resend: --session, --code, --position, --since or --all")
    letters, topic = _chosen(config.service, **choice), config.service.names.turns
    if action == "list":
        await _list(letters, json)
        return 0
    turns, left_out = await _turns(letters, topic)
    owners = await _owners(config.service, turns)
    if action == "export":
        for letter in turns:
            print_json_line(_as_line(letter, owners.get(letter.session_id)))
    else:
        async with open_writer(config.service, topic) as writer:
            for letter in turns:
                record = letter.original()
                # With the id that it had at first, a turn that is resent twice is applied once.
                value = _completed(letter, id=default_turn_id(record), owner=owners.get(letter.session_id))
                await (await writer.write(record.key, value or record.value or b"", record.headers, record.partition))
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
    """Return the letters that hold a whole turn, in the order first sent, and the number of the others."""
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
    earliest = parse_time("--since", since)
    async for letter in read_letters(service):
        if (
            session in (None, letter.session_id)
            and code in (None, letter.code)
            and (not position or f"{letter.partition}:{letter.offset}" in position)
            and (earliest is None or letter.at >= earliest)
        ):
            yield letter


def _place(letter: DeadLetter) -> str:
    return f"{letter.topic} {letter.partition}:{letter.offset}"


async def _owners(service: ServiceConfig, letters: list[DeadLetter]) -> dict[str | None, str]:
    """Look up the owners of sessions whose letters name none. Without its owner, such a turn would be refused."""
    wanted = {letter.session_id for letter in letters if (turn := turn_in(letter)) and not turn.get("owner")}
    if wanted:
        with suppress(TopicError):  # No worker has run under this prefix, so nothing has an owner.
            stored, _ = await stored_sessions(service, show_progress=True)
            return {name: status.owner for name, status in stored.items() if name in wanted and status.owner}
    return {}


def _completed(letter: DeadLetter, **known: str | None) -> bytes | None:
    """Add to the turn those `known` fields that it lacks. Return None if there is nothing to add."""
    fields = turn_in(letter)
    missing = {name: value for name, value in known.items() if value and fields.get(name) is None}
    with suppress(JsonError):
        return dumps(fields | missing) if fields and missing else None
    return None


def _as_line(letter: DeadLetter, owner: str | None) -> bytes:
    """A file has no keys, so a session that only the key named is written into the turn."""
    value = _completed(letter, session_id=letter.session_id, owner=owner) or unframed(letter.original()).value
    return b" ".join((value or b"").splitlines())
