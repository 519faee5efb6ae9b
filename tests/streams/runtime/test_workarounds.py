"""Corrections whose effect a whole worker would hide."""

import asyncio
import os
import time
from types import SimpleNamespace

import pytest
from aiokafka import TopicPartition
from aiokafka.coordinator.assignors.range import RangePartitionAssignor
from aiokafka.errors import GroupLoadInProgressError
from aiokafka.protocol.commit import OffsetFetchRequest

from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.kafka.topics import ensure_topics
from ctxstream.streams.runtime.app import App
from ctxstream.streams.runtime.group import Member
from ctxstream.streams.runtime.store import HistoryStore
from ctxstream.streams.storage.progress import Checkpoint
from ctxstream.streams.storage.rows import row_key


@pytest.mark.kafka
async def test_a_coordinator_that_is_still_loading_does_not_read_as_nothing_committed(service):
    await ensure_topics(service)
    tp = TopicPartition(f"{service.prefix}.turns", 0)
    async with Member(service, RangePartitionAssignor) as member:
        member.assign([tp])
        await member.commit({tp: 7})
        send, loading = member._client.send, [True, True]

        async def send_as_just_after_a_restart(node, request, **options):
            if isinstance(request, OffsetFetchRequest) and loading and loading.pop():
                return SimpleNamespace(topics=[], error_code=GroupLoadInProgressError.errno)
            return await send(node, request, **options)

        member._client.send = send_as_just_after_a_restart
        assert (await member.committed_offsets([tp]))[tp].offset == 7
        assert not loading


async def test_the_consumer_keeps_trying_a_broker_that_goes_away_just_before_it_starts():
    attempts = asyncio.Queue()

    def hang_up(_, connection):
        connection.close()
        attempts.put_nowait(None)

    async with await asyncio.start_server(hang_up, "127.0.0.1", 0) as server:
        app = App(ServiceConfig(brokers=f"127.0.0.1:{server.sockets[0].getsockname()[1]}"), "group")
        starting = asyncio.create_task(app.group.start())
        try:
            async with asyncio.timeout(30):
                for _ in range(3):
                    await attempts.get()
            assert not starting.done()
        finally:
            await app.group.stop()
            starting.cancel()


@pytest.fixture
async def store(tmp_path):
    app = App(ServiceConfig(), "group")
    store = HistoryStore("rocksdb://", app, app.Table("history"), directory=tmp_path, memory_bytes=2**23, partitions=2)
    yield store
    await store.stop()


async def test_the_store_keeps_to_its_memory(store):
    store.open(0)
    for number in range(500):
        store.write(0, [(row_key(f"s{number}", 0), os.urandom(2**16))], Checkpoint())
    assert all(len(list(store.rows(0, f"s{number}"))) == 1 for number in range(500))
    used = sum(map(store._db(0).property_int_value, ["rocksdb.size-all-mem-tables", "rocksdb.block-cache-usage"]))
    assert used <= 2**23


async def test_sessions_whose_ids_begin_alike_are_kept_apart(store):
    ids = ["a", "a\0", "a/", "a/0", "a0", "aa", "__faust", "\U0010ffff" * 512]
    store.open(0)
    store.write(0, [(row_key(id, offset), id.encode()) for id in ids for offset in (9, 10, 300)], Checkpoint())
    for id in ids:
        assert list(store.rows(0, id)) == [(offset, id.encode()) for offset in (9, 10, 300)]
    found = store.newest_rows(0, None, 1)
    assert len(found) == 1
    found += store.newest_rows(0, found[-1].session_id, 2**20)
    assert sorted((row.session_id, row.offset) for row in found) == [(id, 300) for id in sorted(ids)]


async def test_files_of_a_partition_that_went_elsewhere_are_removed_after_a_day(store):
    for partition in range(3):
        store.open(partition)
    store.keep_only([0])
    for partition in (0, 1):
        os.utime(store.partition_path(partition), (0, time.time() - 25 * 3600))
    store.tidy([0])
    assert [store.partition_path(partition).exists() for partition in range(3)] == [True, False, True]
