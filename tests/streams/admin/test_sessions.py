import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

from ctxstream.streams.admin.cluster import open_cluster
from ctxstream.streams.admin.sessions import stored_sessions
from ctxstream.streams.kafka.topics import ensure_topics
from ctxstream.streams.storage.codec import encode_row
from ctxstream.streams.storage.rows import Row, row_key
from tests.support.topics import produce


@pytest.mark.kafka
@pytest.mark.parametrize(("old", "new"), [(0, 1), (1, 0)])
async def test_a_session_that_is_half_copied_to_another_partition_is_listed_once_and_whole(service, old, new):
    history = service.names.history
    await ensure_topics(service, only=[history])
    rows = [{"key": row_key("s", n), "value": encode_row(Row(active_at=1000, seq=n + 1))} for n in range(2)]
    await produce(service, history, [*(row | {"partition": old} for row in rows), rows[0] | {"partition": new}])
    listed, unreadable = await stored_sessions(service)
    assert [(session_id, status.seq) for session_id, status in listed.items()] == [("s", 2)] and not unreadable


@pytest.mark.kafka
@pytest.mark.parametrize("goes_to", [0, 2], ids=["a partition that has been read", "a new partition"])
async def test_a_session_that_moves_while_the_list_is_read_is_listed_once(service, goes_to, monkeypatch):
    history = service.names.history
    await ensure_topics(service, only=[history])

    def row(session, partition):
        return {"key": row_key(session, 0), "value": encode_row(Row(active_at=1000, seq=1)), "partition": partition}

    async def move():
        async with open_cluster(service) as cluster:
            await cluster.grow([history], 3)
        await produce(service, history, [row("moves", goes_to), row("moves", 1) | {"value": None}])

    moves = [move]

    def move_at_the_first_record():
        if moves:
            with ThreadPoolExecutor() as thread:
                thread.submit(asyncio.run, moves.pop()()).result()

    await produce(service, history, [row("stays", 0), row("moves", 1)])
    bar = nullcontext(move_at_the_first_record)
    monkeypatch.setattr("ctxstream.streams.admin.sessions.progress", lambda *_, shown: bar)
    listed, _ = await stored_sessions(service)
    assert not moves and sorted(listed) == ["moves", "stays"]
