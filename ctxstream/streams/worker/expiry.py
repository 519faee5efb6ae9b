"""The sweep finds idle sessions on disk, and writes an expiry event for each into the session log.

It keeps nothing for each session, so restarts and idle partitions make no difference to it. The step decides: an event
is ignored if its session has moved on.
"""

import asyncio
import time
from collections.abc import Collection

from aiokafka import TopicPartition

from ctxstream.streams.admin.cluster import gaps
from ctxstream.streams.records.events import ExpireEvent
from ctxstream.streams.records.wire import NewerFormat
from ctxstream.streams.session.window import seconds_allowed
from ctxstream.streams.storage.codec import encode_event, peek
from ctxstream.streams.worker.services import Services
from ctxstream.streams.worker.store import Newest, StoreError
from ctxstream.streams.worker.writer import Writer

_BYTES_AT_A_TIME = 2**18  # This is a millisecond or two of work.
_USUAL_PAUSE_SECONDS = 5
_SHARE_OF_A_CORE = 0.01


class Sweep:
    """This expires the idle sessions of some partitions. `live_sessions` is the count from its last pass."""

    def __init__(self, services: Services, writer: Writer, partitions: Collection[int]) -> None:
        self._services, self._writer, self._partitions = services, writer, partitions
        self._scan_seconds = 0.0
        self.live_sessions = 0

    async def run(self) -> None:
        while True:
            self._scan_seconds = 0
            await self._sweep(int(time.time() * 1000))
            finished_at = time.monotonic()
            while time.monotonic() - finished_at < self._pause():  # A reload may shorten it.
                await asyncio.sleep(0.25)

    def _pause(self) -> float:
        window = self._services.config.service.window
        usual = max(_USUAL_PAUSE_SECONDS, self._scan_seconds / _SHARE_OF_A_CORE)
        return max(0.25, 5 * self._scan_seconds, min(usual, window.idle_seconds / 4, window.ended_seconds / 4))

    async def _sweep(self, now: int) -> None:
        session_log = self._services.topology.names.session_log
        live = 0
        settled: dict[int, int] | None = None
        for partition in self._partitions:
            after, started = None, time.thread_time()
            while rows := self._services.store.newest_rows(partition, after, _BYTES_AT_A_TIME):
                statuses = [self._status_of(partition, newest, now) for newest in rows]
                self._scan_seconds += time.thread_time() - started
                live += sum(is_live for is_live, _ in statuses)
                for expiry in (expiry for _, expiry in statuses if expiry is not None):
                    settled = settled or await self._catch_up()
                    if expiry.newest_offset < settled[partition]:
                        self._writer.offer(session_log, expiry.session_id.encode(), encode_event(expiry), (), partition)
                await self._writer.make_room()
                after, started = rows[-1].session_id, time.thread_time()
        self.live_sessions = live
        if settled:
            await self._writer.flush()

    def _status_of(self, partition: int, newest: Newest, now: int) -> tuple[bool, ExpireEvent | None]:
        """Tell whether a session is live, and return its expiry event if one is due."""
        try:
            ended = (status := peek(newest.value)).ended
            older = self._services.store.rows(partition, newest.session_id) if ended and not newest.alone else ()
            has_leftovers = not all(peek(value).ended for _, value in older)
        except (NewerFormat, StoreError):
            raise
        except Exception:
            return False, None  # Not a row. A turn for this session is set aside with the reason.
        if now - status.active_at >= 1000 * seconds_allowed(ended, status.resends, self._services.config.service):
            return not ended, ExpireEvent(newest.session_id, newest.offset, now)
        if has_leftovers:
            # A former owner wrote rows back after they were deleted. Any event makes the step collect them.
            return False, ExpireEvent(newest.session_id, newest_offset=-1, at=now)
        return not ended, None

    async def _catch_up(self) -> dict[int, int]:
        """Once every turn that has reached Kafka is in the session log, no expiry can overtake one that was in time.

        This returns, for each partition, the offset below which no turn will be ingested again. A session with a later
        row must wait: a purge erases its memory of which turns it has seen.
        """
        topology, group = self._services.topology, self._services.group
        own = [TopicPartition(topology.names.session_log, number) for number in self._partitions]
        settled = await group.ends(own)
        for partitions in (topology.partitions_of(topology.names.turns), own):
            ends, beginnings = await group.ends(partitions), await group.beginnings(partitions)
            held = {tp: end for tp, end in ends.items() if end > beginnings[tp]}
            while gaps(await group.committed(held), held):
                await asyncio.sleep(0.25)
        return {tp.partition: end for tp, end in settled.items()}
