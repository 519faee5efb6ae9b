from ctxstream.streams.session import Session
from ctxstream.streams.worker.cache import SessionCache


def test_small_sessions_take_only_part_of_the_budget_and_the_latest_stay():
    cache = SessionCache(budget=640 * 2**10)
    for number in range(100):
        cache.add(b"%d" % number, Session(str(number)), partition=0)
        cache.release(b"%d" % number, write_batch=0)
        cache.shrink(stored_batch=0)
    assert [number for number in range(100) if cache.use(b"%d" % number)] == list(range(90, 100))
    assert cache.bytes < cache.budget / 4


def test_a_session_stays_while_it_is_in_use_or_the_disk_is_behind_it():
    cache, keys = SessionCache(budget=0), (b"in use", b"stored", b"unstored", b"newest")
    for key in keys:
        cache.add(key, Session(key.decode()), partition=0)
    for write_batch, key in enumerate(keys):
        cache.release(key, write_batch)
    cache.use(b"in use")
    cache.shrink(stored_batch=1)
    assert [key for key in keys if cache.use(key)] == [b"in use", b"unstored", b"newest"]
