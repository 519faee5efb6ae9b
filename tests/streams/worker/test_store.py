import os
import time

import pytest

from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.storage.rows import Checkpoint, row_key
from ctxstream.streams.worker.faust_adapter import App
from ctxstream.streams.worker.store import HistoryStore


@pytest.fixture
async def store(tmp_path):
    store = HistoryStore(App(ServiceConfig()), tmp_path, memory_bytes=2**23, partitions=2)
    yield store
    await store.stop()


async def test_the_store_keeps_to_its_memory(store):
    store.open(0)
    for number in range(500):
        store.write(0, [(row_key(f"s{number}", 0), os.urandom(2**16))], Checkpoint())
    assert all(len(list(store.rows(0, f"s{number}"))) == 1 for number in range(500))
    used = sum(map(store.database(0).property_int_value, ["rocksdb.size-all-mem-tables", "rocksdb.block-cache-usage"]))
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
    store.maintain([0])
    assert [store.partition_path(partition).exists() for partition in range(3)] == [True, False, True]


async def test_a_snapshot_is_no_row_and_goes_with_any_row_of_its_own_session(store):
    ids = ["a", "a/", "a/0"]
    store.open(0)
    rows = [(row_key(id, offset), b"row") for id in ids for offset in (1, 2, 3)]
    store.write(0, rows, Checkpoint(), [(id, id.encode()) for id in ids])
    assert [offset for offset, _ in store.rows(0, "a", after=2)] == [3]
    assert [row.session_id for row in store.newest_rows(0, None, 2**20)] == ids
    store.write(0, [(row_key("a/", 1), None)], Checkpoint(), [("a/", b"taken just before")])
    assert [store.snapshot(0, id) for id in ids] == [b"a", None, b"a/0"]
