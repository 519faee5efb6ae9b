import asyncio
from collections import defaultdict
from types import SimpleNamespace

from ctxstream.streams.config.service import WorkerConfig
from ctxstream.streams.records.wire import Record
from ctxstream.streams.system.tasks import stop_all
from ctxstream.streams.worker.lanes import Lanes
from ctxstream.streams.worker.pacer import Pacer


class CrowdedSessions:
    """Two waiting sessions overfill the cache. One finishes during a shrink, so only the next shrink can drop it."""

    def __init__(self):
        self.started, self._released = defaultdict(asyncio.Event), defaultdict(asyncio.Event)
        self.overfill_cache, self._shrinks = False, 0

    async def apply(self, record):
        self.started[record.key].set()
        self.overfill_cache = record.key == b"brief"
        await self._released[record.key].wait()

    def release(self, key):
        pass

    async def shrink_cache(self):
        self._shrinks += 1
        self._released[b"brief"].set()
        for _ in range(20):
            await asyncio.sleep(0)
        self.overfill_cache = self._shrinks < 2


async def test_a_turn_that_finishes_while_the_cache_shrinks_leaves_no_session_waiting_for_a_slow_one():
    sessions = CrowdedSessions()
    lanes = Lanes(WorkerConfig(), sessions, Pacer(), SimpleNamespace(room=1, send_soon=lambda: None))
    for offset, name in enumerate((b"slow", b"brief", b"next")):
        await lanes.add(Record(0, offset, 0, name, b"{}"))
    running = asyncio.create_task(lanes.run())
    try:
        assert await asyncio.wait_for(sessions.started[b"next"].wait(), 5)
    finally:
        await stop_all(running)
