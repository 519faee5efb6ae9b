"""List the stored sessions by reading the history topic, and erase some of them.

Each is erased by sending it a `forget`, so that the workers stay the only writers of its state.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Set

from ctxstream.processors import CtxstreamError
from ctxstream.streams.admin.cluster import Cluster, gaps, open_cluster
from ctxstream.streams.admin.erased import read_letters, turn_in
from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.kafka.connection import RETRY_SECONDS
from ctxstream.streams.kafka.reader import read_topic
from ctxstream.streams.records.wire import MalformedRecord, Record, caller_of
from ctxstream.streams.storage.codec import peek
from ctxstream.streams.storage.rows import Status, parse_row_key
from ctxstream.streams.system.terminal import progress

_AT_ONCE = 200
NO_CALLER = "-"
"""This stands for the caller of sessions that came with no token."""


def is_of_caller(session_id: str, caller: str | None) -> bool:
    """Tell whether the session is this caller's. None stands for any caller."""
    return caller in (None, caller_of(session_id) or NO_CALLER)


async def stored_sessions(
    service: ServiceConfig, caller: str | None = None, show_progress: bool = False
) -> tuple[dict[str, Status], list[str]]:
    """Return the caller's sessions, the most recently active first, and the ids of those that cannot be read.

    A repartition may move a session from a partition that is still to be read into one that has been read. It writes
    the copy before it deletes the original, so a second pass over the rows that were added meanwhile finds the copy.
    A session that is in two partitions is listed as the more recent copy has it.
    """
    topic = service.names.history
    newest: defaultdict[int, dict[str, tuple[int, Status | None]]] = defaultdict(dict)
    async with open_cluster(service) as cluster:
        before = await cluster.extent(topic)
    with progress("records", sum(map(len, before.values())), shown=show_progress) as advance:
        async for record in read_topic(service, topic):
            advance()
            _note_row(newest[record.partition], record)
    async for record in read_topic(service, topic, starts={number: held.stop for number, held in before.items()}):
        if record.value is not None:  # A deletion may belong to a later move, whose copy this pass has missed.
            _note_row(newest[record.partition], record)
    found: dict[str, Status | None] = {}
    for rows in newest.values():
        for session_id, (_, status) in rows.items():
            if is_of_caller(session_id, caller):
                copies = filter(None, (status, found.get(session_id)))
                found[session_id] = max(copies, key=lambda copy: (copy.active_at, copy.seq), default=None)
    begun = [(session_id, status) for session_id, status in found.items() if status and status.seq]
    begun.sort(key=lambda listed: (-listed[1].active_at, listed[0]))
    return dict(begun), [session_id for session_id, status in found.items() if status is None]


def _note_row(newest: dict[str, tuple[int, Status | None]], record: Record) -> None:
    """Keep the offset and the status of each session's newest row."""
    if key := parse_row_key(record.key):
        session_id, offset = key
        if offset < newest.get(session_id, (-1, None))[0]:
            return
        if record.value is None:  # The newest row is deleted only with all the others.
            newest.pop(session_id, None)
            return
        try:
            newest[session_id] = offset, peek(record.value)
        except MalformedRecord:
            newest[session_id] = offset, None


async def choose(
    service: ServiceConfig,
    named: Set[str],
    owner: str | None,
    caller: str | None,
    timeout: float,
    show_progress: bool = False,
) -> tuple[dict[str, str | None], list[str]]:
    """Return the sessions to erase, each with its owner, and the reasons why the list may be incomplete."""
    async with open_cluster(service) as cluster:
        await _await_workers(cluster, timeout)
    stored, unreadable = await stored_sessions(service, caller, show_progress)
    owners = dict.fromkeys(unreadable) | {name: status.owner for name, status in stored.items()}
    chosen = {name: its_owner for name, its_owner in owners.items() if name in named or (owner and its_owner == owner)}
    doubts = [
        f"the owner of session {name} cannot be read; `ctxstream forget` takes it by name"
        for name in unreadable
        if owner and name not in named
    ]
    # A session whose turns were all refused is not stored, but its text is among the dead letters.
    async for letter in read_letters(service):
        name = letter.session_id
        is_wanted = name in named or (owner and turn_in(letter).get("owner") == owner)
        if is_wanted and name and not owners.get(name) and is_of_caller(name, caller):
            chosen.setdefault(name, owner)
    if owner and len(callers := sorted({caller_of(session_id) or NO_CALLER for session_id in chosen})) > 1:
        cause = f"several callers have an owner {owner}, who may be different people"
        raise CtxstreamError(f"nothing was erased: {cause}. Name the caller, one of: {' '.join(callers)}")
    return chosen, doubts + [f"there is no session {name}" for name in sorted(named - chosen.keys())]


async def _await_workers(cluster: Cluster, timeout: float) -> None:
    """Wait until every turn that Kafka holds now is stored: a session whose first turn still waits has no row."""
    give_up_at = time.monotonic() + timeout
    for topic in (cluster.names.turns, cluster.names.session_log):
        ends = {partition: held.stop for partition, held in (await cluster.extent(topic)).items() if held}
        while gaps(await cluster.committed(topic), ends):
            if time.monotonic() > give_up_at:
                cause = f"the workers have not finished {topic} in {timeout:g} s, so sessions could be missed"
                raise CtxstreamError(f"nothing was erased: {cause}. Is `ctxstream process` running?")
            await asyncio.sleep(RETRY_SECONDS)


async def erase(
    ask: Callable[..., Awaitable[object]], owners: Mapping[str, str | None], timeout: float
) -> AsyncIterator[tuple[str, str | None]]:
    """Have `ask` send each `forget`. Yield each session with its problem, or None once a worker has confirmed.

    A session that no longer has its owner in `owners` is left alone.
    """

    async def forget(session_id: str) -> tuple[str, str | None]:
        try:
            await ask({"session_id": session_id, "op": "forget", "owner": owners[session_id]}, timeout=timeout)
        except CtxstreamError as error:
            return session_id, f"the erasure of {session_id} is not confirmed: {error}"
        return session_id, None

    session_ids = sorted(owners)
    for start in range(0, len(session_ids), _AT_ONCE):
        for outcome in await asyncio.gather(*map(forget, session_ids[start : start + _AT_ONCE])):
            yield outcome
