"""The commands `sessions` and `forget` list and erase stored sessions."""

from collections.abc import Iterator

import click

from ctxstream.cli.options import KAFKA, command
from ctxstream.processors import CtxstreamError
from ctxstream.processors.messages.json_text import dumps
from ctxstream.replay.sources import Bounds
from ctxstream.streams.admin.sessions import NO_CALLER, choose, erase, is_of_caller, stored_sessions
from ctxstream.streams.client.transport import KafkaTransport
from ctxstream.streams.config import Configuration
from ctxstream.streams.records.wire import caller_of, scope_of
from ctxstream.streams.storage.rows import Status
from ctxstream.streams.system.terminal import counted, iso_time, note, print_json_line, printable, table, warn

_CALLER = click.option(
    "--caller", metavar="NAME", help=f"only this gateway caller's; {NO_CALLER} stands for sessions that have none"
)


@command(*KAFKA)
@click.option("--owner", metavar="ID", help="only this owner's")
@_CALLER
@click.option("--since", metavar="TIME", help="last active since then: such as 24h or 2026-03-01T09:30, in UTC")
@click.option("--until", metavar="TIME", help="last active before then: 3d lists those idle for three days")
@click.option("--all", is_flag=True, help="also those that have expired or were forgotten")
@click.option("--json", is_flag=True, help="one JSON object a line")
async def sessions(
    config: Configuration,
    owner: str | None,
    caller: str | None,
    since: str | None,
    until: str | None,
    all: bool,
    json: bool,
) -> int:
    """List the stored sessions, the most recently active first. No worker need be running."""
    bounds = Bounds.parse(since, until, ())
    stored, unreadable = await stored_sessions(config.service, caller, show_progress=True)
    found = [
        (session_id, status)
        for session_id, status in stored.items()
        if (all or not status.ended) and owner in (None, status.owner) and bounds.includes(status.active_at)
    ]
    if json:
        for session_id, status in found:
            about = {"session_id": session_id, "owner": status.owner, "state": status.ended or "active"}
            activity = {"seq": status.seq, "active_at": status.active_at}
            print_json_line(dumps({**about, **activity, "caller": caller_of(session_id)}))
    elif found:
        print(*table(_rows(found), right=[3]), sep="\n")
    note(counted(len(found), "session"))
    for session_id in unreadable:
        warn(f"session {session_id} is left out: its newest row cannot be read")
    return 1 if unreadable else 0


def _rows(found: list[tuple[str, Status]]) -> Iterator[tuple[str, ...]]:
    yield "session", "owner", "state", "turns", "last active"
    for session_id, status in found:
        yield session_id, status.owner or "-", status.ended or "active", f"{status.seq:,}", iso_time(status.active_at)


@command(*KAFKA)
@click.argument("sessions", metavar="[SESSION]...", nargs=-1)
@click.option("--owner", metavar="ID", help="erase every session of this owner")
@_CALLER
@click.option("--dry-run", is_flag=True, help="only say which sessions would be erased")
@click.option(
    "--timeout",
    metavar="SECONDS",
    type=click.FloatRange(0, min_open=True),
    default=60.0,
    help="how long to wait for the workers (default 60)",
)
async def forget(
    config: Configuration,
    sessions: tuple[str, ...],
    owner: str | None,
    caller: str | None,
    dry_run: bool,
    timeout: float,
) -> int:
    """Erase the named sessions, or all of one owner's. The workers must be running."""
    if bool(sessions) == bool(owner):
        raise CtxstreamError("say what to erase: either sessions or --owner ID")
    scope = scope_of(None if caller == NO_CALLER else caller)
    named = {name if is_of_caller(name, caller) else scope + name for name in sessions}
    chosen, doubts = await choose(config.service, named, owner, caller, timeout, show_progress=True)
    done, verb = 0, "would erase" if dry_run else "erased"
    transport = KafkaTransport(config.service, reply_partition=None, delta_bytes=0, timeout=timeout)
    try:
        await transport.connect()
        async for session_id, problem in erase(_pretend if dry_run else transport.ask, chosen, timeout):
            if problem:
                doubts.append(problem)
            else:
                print(printable(f"{verb} {session_id}"), flush=True)
                done += 1
    finally:
        await transport.close()
    whose = f" of owner {owner}" if owner else ""
    print(printable(f"{verb.capitalize()} {counted(done, 'session')}{whose}."), flush=True)
    if done and not dry_run:
        note("Kafka keeps older copies of their text until the topics' retention and compaction remove them.")
    for doubt in doubts:
        warn(doubt)
    return 1 if doubts else 0


async def _pretend(turn: object, timeout: float) -> None:
    """Send nothing."""
