"""`ctxstream sessions`."""

from collections.abc import Iterator
from functools import partial

import click
import orjson

from ctxstream.streams.admin.cluster import open_cluster
from ctxstream.streams.admin.listing import stored_sessions
from ctxstream.streams.cli.options import KAFKA, command
from ctxstream.streams.config import Configuration
from ctxstream.streams.replay.sources.bounds import Bounds
from ctxstream.streams.storage.rows import Status
from ctxstream.streams.system.terminal import counted, iso_time, note, print_json_line, progress, table, warn


@command(*KAFKA)
@click.option("--owner", metavar="ID", help="only this owner's")
@click.option("--since", metavar="TIME", help="last active since then: such as 24h or 2026-03-01T09:30, in UTC")
@click.option("--until", metavar="TIME", help="last active before then: 3d lists those idle for three days")
@click.option("--all", is_flag=True, help="also those that have expired or were forgotten")
@click.option("--json", is_flag=True, help="one JSON object a line")
async def sessions(
    config: Configuration, owner: str | None, since: str | None, until: str | None, all: bool, json: bool
) -> int:
    """List the stored sessions, the most recently active first. No worker need be running."""
    bounds = Bounds.parse(since, until, ())
    found, unreadable = [], []
    async with open_cluster(config.service) as cluster:
        async for session_id, status in stored_sessions(cluster, partial(progress, "records")):
            if status is None:
                unreadable.append(session_id)
            elif (all or not status.ended) and owner in (None, status.owner) and bounds.includes(status.active_at):
                found.append((session_id, status))
    found.sort(key=lambda listed: (-listed[1].active_at, listed[0]))
    if json:
        for session_id, status in found:
            fields = {"session_id": session_id, "owner": status.owner, "state": status.ended or "active"}
            print_json_line(orjson.dumps({**fields, "seq": status.seq, "active_at": status.active_at}))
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
