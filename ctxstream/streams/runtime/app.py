"""The Faust app: two agents and the history table."""

from collections.abc import AsyncIterable, Awaitable, Callable
from pathlib import Path
from typing import Any

import faust
import faust.app
import mode
from aiokafka.client import AIOKafkaClient
from faust.tables import TableManager

from ctxstream.streams.config import Configuration, ServiceConfig
from ctxstream.streams.observability.stream_metrics import StreamMetrics
from ctxstream.streams.runtime.cache import SessionCache
from ctxstream.streams.runtime.feed import Batch
from ctxstream.streams.runtime.group import Group
from ctxstream.streams.runtime.intake import take_in
from ctxstream.streams.runtime.parts import Parts
from ctxstream.streams.runtime.sessions import answer
from ctxstream.streams.runtime.store import HistoryStore
from ctxstream.streams.runtime.topology import Topology
from ctxstream.streams.runtime.workarounds import FAUST_LOG


def build_app(
    config: Configuration, topology: Topology, metrics: StreamMetrics, client: AIOKafkaClient, data_dir: Path
) -> tuple["App", Parts]:
    names = topology.names
    app = App(config.service, names.process_group)
    turns = app.sources[names.turns] = app.topic(names.turns, acks=False)
    session_log = app.sources[names.session_log] = app.topic(names.session_log, acks=False)
    history = app.Table("history", changelog_topic=app.topic(names.history, acks=False))
    store = history._data = HistoryStore(  # type: ignore[attr-defined]
        "rocksdb://",
        app,
        history,
        directory=data_dir,
        memory_bytes=config.service.worker.store_bytes,
        partitions=topology.session_partitions,
    )
    parts = Parts(config, topology, metrics, client, app.group, store, SessionCache())

    @app.agent(turns)
    async def ingest(stream: AsyncIterable[list[Batch]]) -> None:
        await _each_batch(stream, parts, take_in)

    @app.agent(session_log)
    async def session(stream: AsyncIterable[list[Batch]]) -> None:
        await _each_batch(stream, parts, answer)

    return app, parts


async def _each_batch(
    stream: AsyncIterable[list[Batch]], parts: Parts, handle: Callable[[Parts, Batch], Awaitable[None]]
) -> None:
    async for [batch] in stream:
        try:
            await handle(parts, batch)
        except Exception as error:
            # Faust would acknowledge the event and restart the agent. This ends the tenure, with nothing committed.
            batch.fail(error)


class _Tables(TableManager):
    """Leaves recovery to `restore`, which the tenure runs for each partition."""

    logger = FAUST_LOG

    async def on_start(self) -> None:
        await self._update_channels()

    async def on_rebalance(self, *args: Any, **kwargs: Any) -> None:
        self.app.flow_control.resume()
        self.app.on_rebalance_end()

    def on_partitions_revoked(self, revoked: Any) -> None:
        pass

    async def wait_until_recovery_completed(self) -> bool:
        return False


class App(faust.App):
    """Faust runs the group, the assignor, the channels and the agents. Every write and commit is the writer's."""

    logger = FAUST_LOG

    class BootStrategy(faust.app.BootStrategy):
        enable_kafka_producer = False
        enable_sensors = False

    def __init__(self, service: ServiceConfig, name: str) -> None:
        self._service = service
        self.sources: dict[str, faust.TopicT] = {}
        super().__init__(
            name,
            TableManager=_Tables,
            agent_supervisor=mode.CrashingSupervisor,
            key_serializer="raw",
            value_serializer="raw",
            stream_wait_empty=False,  # It would stall each rebalance for ten seconds. The tenure drains instead.
            table_standby_replicas=0,
            topic_allow_declare=False,
            topic_disable_leader=True,
            web_enabled=False,
        )

    @property
    def group(self) -> Group:
        assert isinstance(self.consumer, Group)
        return self.consumer

    async def on_first_start(self) -> None:
        """Faust would create directories of its own under the working directory."""

    def _new_consumer(self) -> Group:
        group = Group(
            self.transport,
            callback=self.topics.on_message,
            on_partitions_revoked=self._on_partitions_revoked,
            on_partitions_assigned=self._on_partitions_assigned,
            loop=self.loop,
            beacon=self.beacon,
        )
        group.service = self._service
        return group
