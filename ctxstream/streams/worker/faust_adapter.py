"""This is the only module that imports Faust. docs/runtime.md lists what each override corrects.

Faust's consumer keeps the worker in its group, and fetches nothing. It runs on Faust's thread, so heartbeats go on
while the event loop works on a huge turn. Records never cross to that thread: that would cost more than a whole turn.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Collection, Coroutine, Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeVar, cast

import faust
import mode
from aiokafka import TopicPartition, errors
from aiokafka.structs import OffsetAndMetadata
from faust.stores import rocksdb
from faust.tables import TableManager
from faust.transport.drivers import aiokafka as driver
from faust.types import TP, Message

from ctxstream.processors import CtxstreamError
from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.kafka.client import with_failover
from ctxstream.streams.kafka.connection import RETRY_SECONDS, client_options
from ctxstream.streams.kafka.patches import GroupMember

log = logging.getLogger(__name__)
T = TypeVar("T")

METADATA_MAX_AGE_MS = 5000
"""A broker that has just restarted may report no topics. Nothing is then assigned until metadata is read again."""
_FAUST_LOG = logging.getLogger("faust.subclasses")
"""Faust logs under the module of a subclass, where its lines would pass for ours."""
_REBALANCE_TIMEOUT_MS = 30_000
_REFUSALS = {
    errors.GroupAuthorizationFailedError: "this client is not authorized to use it",
    errors.TopicAuthorizationFailedError: "this client is not authorized to read its topics",
    errors.InvalidSessionTimeoutError: "the brokers do not allow this worker.session_timeout_seconds",
    errors.InconsistentGroupProtocolError: "another kind of consumer is using that name",
}


class _GroupThread(driver.AIOKafkaConsumerThread):
    logger = _FAUST_LOG
    app: "App"

    def _create_worker_consumer(self, transport: Any) -> GroupMember:
        service = self.app.service_config
        session_timeout_ms = int(service.worker.session_timeout_seconds * 1000)
        member = GroupMember(
            **client_options(service, metadata_max_age_ms=METADATA_MAX_AGE_MS),
            group_id=self.app.names.process_group,
            partition_assignment_strategy=[self.app.assignor],
            enable_auto_commit=False,
            session_timeout_ms=session_timeout_ms,
            heartbeat_interval_ms=500,
            rebalance_timeout_ms=_REBALANCE_TIMEOUT_MS,
            request_timeout_ms=max(_REBALANCE_TIMEOUT_MS, session_timeout_ms) + 10_000,
        )
        return with_failover(member)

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
    """The event loop reaches the group through this. Look-ups wait for as long as the brokers are away."""

    logger = _FAUST_LOG
    app: "App"

    @property
    def member(self) -> GroupMember:
        return cast(GroupMember, self._thread._ensure_consumer())

    async def until_membership_is(self, wanted: bool) -> None:
        while self.member.is_member != wanted:
            await asyncio.sleep(0.1)

    async def poll(self) -> float:
        """Return the time of the coordinator's last answer. After five minutes with no call, the worker leaves."""
        member: GroupMember | None = self._thread._consumer
        if member is None or not member.started:
            return -math.inf
        has_coordinator = await self._on_thread(member.poll(_REFUSALS))
        # There are no heartbeats while the group is forming.
        return time.monotonic() if self.app.rebalancing and has_coordinator else member.confirmed_at

    async def deliver(self, tp: TopicPartition, offset: int, batch: object) -> None:
        """Queue an event for the topic's agent, which runs the batch. It is in a list since Faust asks its length."""
        place, generation = TP(*tp), self.app.consumer_generation_id
        message = Message(*place, offset, 0, 0, None, None, [batch], None, tp=place, generation_id=generation)  # type: ignore[arg-type]
        event = self.app.create_event(None, [batch], None, message)  # Faust's conductor would try to decode it.
        await self.app.queues[tp.topic].put(event)

    async def committed(self, partitions: Collection[TopicPartition]) -> dict[TopicPartition, OffsetAndMetadata]:
        """Return the group's offsets, for those of the partitions that have one."""
        return await self._retry(self.member.committed_offsets, partitions)

    async def beginnings(self, partitions: Collection[TopicPartition]) -> dict[TopicPartition, int]:
        return await self._retry(self.member.beginning_offsets, partitions)

    async def ends(self, partitions: Collection[TopicPartition]) -> dict[TopicPartition, int]:
        """Return the high water marks, which lie past any open transaction."""
        return await self._retry(self.member.end_offsets, partitions)

    async def try_commit(self, offsets: Mapping[TopicPartition, OffsetAndMetadata]) -> bool:
        """Return whether the commit worked. A failed one costs only repeated work, but Faust would crash."""
        try:
            await self._on_thread(self.member.commit(offsets))
        except errors.KafkaError as error:
            log.debug("a commit failed", extra={"error": type(error).__name__})
            return False
        return True

    async def on_partitions_assigned(self, assigned: Any, generation_id: int = 0) -> None:
        self.member.confirmed_at = time.monotonic()
        await super().on_partitions_assigned(assigned, generation_id)

    def verify_event_path(self, now: float, tp: Any) -> None:
        """Faust would complain that its consumer never fetches."""

    def _new_consumer_thread(self) -> _GroupThread:
        return _GroupThread(self, loop=self.loop, beacon=self.beacon)

    async def _retry(self, look_up: Any, partitions: Collection[TopicPartition]) -> dict[TopicPartition, Any]:
        while True:
            with suppress(errors.KafkaError):
                return dict(await self._on_thread(look_up(list(partitions))))
            await asyncio.sleep(RETRY_SECONDS)

    async def _on_thread(self, work: Coroutine[Any, Any, T]) -> T:
        # Faust's `call_thread` cannot be cancelled, and two calls that wait for a broker block all others.
        try:
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._thread.thread_loop))
        except tuple(_REFUSALS) as error:
            group = self.app.names.process_group
            raise CtxstreamError(f"cannot work in the group {group}: {_REFUSALS[type(error)]}") from None


class PartitionStore(rocksdb.Store):
    """The app's table is stored in one RocksDB for each partition, which a subclass opens, reads and writes."""

    logger = _FAUST_LOG

    def __init__(self, app: "App", opener: Callable[[int], Any]) -> None:
        table = app.Table("history", changelog_topic=app.topic(app.names.history, acks=False))
        super().__init__("rocksdb://", app, table)
        table._data = self  # type: ignore[attr-defined]
        self._open_for_partition = opener  # type: ignore[assignment]
        self.databases: Any = self._dbs
        self.database: Callable[[int], Any] = self._db_for_partition


class _Tables(TableManager):
    """This leaves recovery to `restore`, which the assignment runs for each partition."""

    logger = _FAUST_LOG

    async def on_start(self) -> None:
        await self._update_channels()

    async def on_rebalance(self, *args: Any, **kwargs: Any) -> None:
        """Faust would also close databases by running the garbage collector, which takes long over a full cache."""
        self.app.flow_control.resume()
        self.app.on_rebalance_end()

    def on_partitions_revoked(self, revoked: Any) -> None:
        """There is no recovery to stop."""

    async def wait_until_recovery_completed(self) -> bool:
        return False


class App(faust.App):
    """Faust runs the group, the assignor, the channels and the agents. Every write and commit is the writer's."""

    logger = _FAUST_LOG

    def __init__(self, service: ServiceConfig) -> None:
        self.service_config, self.names = service, service.names
        self.queues: dict[str, asyncio.Queue[Any]] = {}
        """Each topic's agent reads one of these. Faust starts the agents before it joins the group."""
        super().__init__(
            self.names.process_group,
            TableManager=_Tables,
            agent_supervisor=mode.CrashingSupervisor,
            key_serializer="raw",
            value_serializer="raw",
            stream_wait_empty=False,  # It would stall each rebalance for ten seconds. The assignment drains instead.
            table_standby_replicas=0,
            topic_allow_declare=False,
            topic_disable_leader=True,
        )
        self._add_agent("ingest", self.names.turns)
        self._add_agent("session", self.names.session_log)

    def _add_agent(self, name: str, topic: str) -> None:
        @self.agent(self.topic(topic, acks=False), name=name)
        async def agent(stream: Any) -> None:
            self.queues[topic] = stream.channel.queue  # The channel is a copy of the topic's, with a queue of its own.
            async for [batch] in stream:
                await batch.run()

    async def serve(self) -> None:
        """Run until cancelled, and raise if Faust stops before that."""
        await self.start()
        await self.wait_until_stopped()
        if isinstance(self.crash_reason, Exception):
            raise self.crash_reason
        raise CtxstreamError("Faust stopped unexpectedly; log_level=debug shows its own log")

    @property
    def group(self) -> Group:
        return cast(Group, self.consumer)

    def on_init_dependencies(self) -> Iterable[mode.ServiceT]:
        """Faust would also start a producer and a web server, and time every event for statistics that nobody reads."""
        return [self.consumer, self.agents, self.topics, self.tables]

    async def on_first_start(self) -> None:
        """Faust would create directories of its own under the working directory."""

    def _new_consumer(self) -> Any:
        self.transport.Consumer = Group  # type: ignore[misc]
        return super()._new_consumer()
