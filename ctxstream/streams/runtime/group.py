"""Membership of the consumer group: Faust's consumer, on Faust's thread, with its fetching taken away.

On a thread, heartbeats go on while the event loop works on a huge turn. Records never cross to that thread: the hop
would cost more than the rest of a turn.
"""

import asyncio
import logging
import math
import time
from collections.abc import Collection, Coroutine, Mapping
from typing import Any, TypeVar

from aiokafka import AIOKafkaConsumer, TopicPartition, errors
from aiokafka.structs import OffsetAndMetadata
from faust.transport.drivers import aiokafka as driver

from ctxstream.processors.errors import CtxstreamError
from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.kafka.connection import RETRY_SECONDS, client_options
from ctxstream.streams.kafka.names import Names
from ctxstream.streams.runtime.workarounds import FAUST_LOG, heed_offset_fetch_errors
from ctxstream.streams.system.tasks import stop_all

log = logging.getLogger(__name__)
T = TypeVar("T")

METADATA_MAX_AGE_MS = 5000
"""A broker that has just restarted may report no topics. Nothing is then assigned until metadata is read again."""
_HEARTBEAT_MS = 500
_REBALANCE_TIMEOUT_MS = 30_000
_REFUSALS = {
    errors.GroupAuthorizationFailedError: "this client is not authorized to use it",
    errors.TopicAuthorizationFailedError: "this client is not authorized to read its topics",
    errors.InvalidSessionTimeoutError: "the brokers do not allow this worker.session_timeout_seconds",
    errors.InconsistentGroupProtocolError: "another kind of consumer is using that name",
}


class Member(AIOKafkaConsumer):  # type: ignore[misc]
    """Joins, heartbeats, commits and looks up offsets. Lives on the consumer thread."""

    def __init__(self, service: ServiceConfig, assignor: Any) -> None:
        self._timeout = service.worker.session_timeout_seconds
        super().__init__(
            **client_options(service)
            | {
                "group_id": Names.of(service).process_group,
                "partition_assignment_strategy": [assignor],
                "enable_auto_commit": False,
                "session_timeout_ms": int(self._timeout * 1000),
                "heartbeat_interval_ms": _HEARTBEAT_MS,
                "rebalance_timeout_ms": _REBALANCE_TIMEOUT_MS,
                "request_timeout_ms": max(_REBALANCE_TIMEOUT_MS, int(self._timeout * 1000)) + 10_000,
                "metadata_max_age_ms": METADATA_MAX_AGE_MS,
            }
        )
        self.started = False
        self.confirmed_at = -math.inf
        """When the coordinator last vouched for this member, by the monotonic clock."""

    async def start(self) -> None:
        await super().start()
        self._fetcher._fetch_task.cancel()
        heed_offset_fetch_errors(self._coordinator)
        self._note_heartbeats()
        self.started = True

    async def stop(self) -> None:
        """aiokafka waits out a whole request time-out to tell a hung broker that it is leaving."""
        stopping = asyncio.create_task(super().stop())
        if (await asyncio.wait([stopping], timeout=self._timeout))[1]:  # By now the group has dropped it anyway.
            await stop_all(stopping)
            await self._client.close()

    @property
    def in_good_standing(self) -> bool:
        """False once the group may have given this member's partitions to another."""
        return time.monotonic() - self.confirmed_at < self._timeout and self._coordinator.generation > 0

    @property
    def has_coordinator(self) -> bool:
        return self._coordinator.coordinator_id is not None

    async def attend(self) -> None:
        """Show that the worker is alive, and take the error that aiokafka stops coordinating for until it is taken."""
        with self._subscription.fetch_context():
            try:
                self._coordinator.check_errors()
            except errors.KafkaError as error:
                if type(error) in _REFUSALS or self._coordinator._coordination_task.done():
                    raise
                self._coordinator.request_rejoin()

    async def committed_offsets(self, partitions: Collection[TopicPartition]) -> Any:
        return await self._coordinator.fetch_committed_offsets(partitions)

    def _note_heartbeats(self) -> None:
        beat = self._coordinator._do_heartbeat

        async def beat_and_note() -> bool:
            sent_at = time.monotonic()
            if accepted := bool(await beat()):
                self.confirmed_at = sent_at
            return accepted

        self._coordinator._do_heartbeat = beat_and_note


class _Thread(driver.AIOKafkaConsumerThread):
    logger = FAUST_LOG

    def _create_worker_consumer(self, transport: Any) -> Member:
        return Member(self.consumer.service, self.app.assignor)  # type: ignore[attr-defined]

    async def on_start(self) -> None:
        """Faust exits if no broker answers at this moment."""
        while not self.should_stop:
            try:
                await super().on_start()
                return
            except errors.KafkaConnectionError:
                await self._ensure_consumer().stop()
                await self.sleep(RETRY_SECONDS)


class Group(driver.Consumer):
    """What the event loop asks of the group. Look-ups wait for as long as the brokers are away."""

    logger = FAUST_LOG
    service: ServiceConfig

    @property
    def member(self) -> Member | None:
        member: Member | None = self._thread._consumer
        return member

    @property
    def in_good_standing(self) -> bool:
        return self._member.in_good_standing

    async def until_standing_is(self, good: bool) -> None:
        while self.in_good_standing != good:
            await asyncio.sleep(0.1)

    async def attend(self) -> None:
        """Call every second or so. A worker that stops calling leaves the group after five minutes."""
        await self._on_thread(self._member.attend())

    async def committed(self, partitions: Collection[TopicPartition]) -> dict[TopicPartition, OffsetAndMetadata]:
        return dict(await self._insist(self._member.committed_offsets, partitions))

    async def beginnings(self, partitions: Collection[TopicPartition]) -> dict[TopicPartition, int]:
        return dict(await self._insist(self._member.beginning_offsets, partitions))

    async def ends(self, partitions: Collection[TopicPartition]) -> dict[TopicPartition, int]:
        """High water marks, so past any open transaction."""
        return dict(await self._insist(self._member.end_offsets, partitions))

    async def try_commit(self, offsets: Mapping[TopicPartition, OffsetAndMetadata]) -> bool:
        """A commit that fails costs only repeated work. Faust would crash."""
        try:
            await self._on_thread(self._member.commit(offsets))
        except errors.KafkaError as error:
            log.debug("a commit failed", extra={"error": type(error).__name__})
            return False
        return True

    async def on_partitions_assigned(self, assigned: Any, generation_id: int = 0) -> None:
        self._member.confirmed_at = time.monotonic()
        await super().on_partitions_assigned(assigned, generation_id)

    def verify_event_path(self, now: float, tp: Any) -> None:
        """Faust would complain that its consumer never fetches."""

    def _new_consumer_thread(self) -> _Thread:
        return _Thread(self, loop=self.loop, beacon=self.beacon)

    @property
    def _member(self) -> Member:
        member: Member = self._thread._ensure_consumer()
        return member

    async def _insist(self, look_up: Any, partitions: Collection[TopicPartition]) -> Any:
        while True:
            try:
                return await self._on_thread(look_up(list(partitions)))
            except errors.KafkaError:
                await asyncio.sleep(RETRY_SECONDS)

    async def _on_thread(self, work: Coroutine[Any, Any, T]) -> T:
        # Faust's `call_thread` cannot be cancelled, and two calls that wait for a broker block all others.
        try:
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._thread.thread_loop))
        except tuple(_REFUSALS) as error:
            group = Names.of(self.service).process_group
            raise CtxstreamError(f"cannot work in the group {group}: {_REFUSALS[type(error)]}") from None
