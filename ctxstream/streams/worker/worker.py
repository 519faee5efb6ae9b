"""This is the process around the agents. It starts, follows assignments, reloads, reports its health and stops."""

import asyncio
import gc
import logging
import os
import threading
import time
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

from aiokafka import TopicPartition
from aiokafka.cluster import ClusterMetadata
from aiokafka.errors import KafkaError

from ctxstream.processors.tokens import load_tokenizer
from ctxstream.streams.config import Configuration, ServiceConfig
from ctxstream.streams.config.pipelines import names_plugins
from ctxstream.streams.config.reload import watch_config
from ctxstream.streams.kafka.client import Client, with_failover
from ctxstream.streams.kafka.connection import RETRY_SECONDS, client_options
from ctxstream.streams.kafka.errors import BrokerUnreachable, RecordTooLarge
from ctxstream.streams.kafka.patches import is_not_an_abandoned_request, share_compressor
from ctxstream.streams.kafka.topics import ensure_topics
from ctxstream.streams.observability.http import serve_http
from ctxstream.streams.observability.metrics import StreamMetrics
from ctxstream.streams.system.tasks import first_of, stop_all, stop_signal
from ctxstream.streams.worker.assignment import Assignment
from ctxstream.streams.worker.cache import SessionCache
from ctxstream.streams.worker.faust_adapter import METADATA_MAX_AGE_MS, App, Group
from ctxstream.streams.worker.poison.sandbox import Guard
from ctxstream.streams.worker.poison.watchdog import Watchdog
from ctxstream.streams.worker.services import Services, StartOver
from ctxstream.streams.worker.store import HistoryStore, claim_data_dir
from ctxstream.streams.worker.topology import Topology

log = logging.getLogger(__name__)

_SURVEY_SECONDS = 60
_SILENCE_SECONDS = 3
_EXIT_SECONDS = 28
GC_THRESHOLDS = (4000, -1, 6000)
"""New objects are examined once, in short pauses, and then count as old. So the hot sessions are seldom examined."""


def run_worker(config: Configuration) -> None:
    """Serve until SIGTERM or SIGINT, then drain and leave the group."""
    logging.getLogger("asyncio").addFilter(is_not_an_abandoned_request)
    share_compressor()
    with claim_data_dir(config.service.data_dir, config.service.prefix) as data_dir:
        asyncio.run(_ProcessWorker(config, data_dir).run())


class _ProcessWorker:
    def __init__(self, config: Configuration, data_dir: Path) -> None:
        self._config, self._data_dir = config, data_dir
        self._metrics = StreamMetrics()
        self._watchdog = Watchdog(config.service.worker.stuck_seconds, self._runs_plugins)
        self._kafka_answers = True
        self._services: Services | None = None
        self._phase = "starting"
        self._assignment: Assignment | None = None
        self._serving: asyncio.Task[None] | None = None
        self._assignment_over = asyncio.Event()
        self._failure: Exception | None = None

    async def run(self) -> None:
        self._stopping = stop_signal()
        with serve_http(self._config.service, self._metrics, self._unready) as port, self._watchdog.watching():
            log.info("starting", extra={"data_dir": self._data_dir, "http_port": port})
            async with AsyncExitStack() as cleanup:
                reloads = watch_config(self._config, self._adopt, self._metrics.configured)
                await first_of(reloads, self._work(cleanup), self._stopping.wait())
        if self._failure is not None:
            raise self._failure
        log.info("stopped")

    def _runs_plugins(self) -> bool:
        return self._assignment is not None and names_plugins(self._config.service.pipelines)

    def _unready(self) -> str | None:
        if stuck := self._watchdog.problem:
            return stuck
        if not self._kafka_answers:
            return "Kafka does not answer"
        assignment = self._assignment  # This runs on the HTTP server's thread.
        return self._phase if assignment is None or self._assignment_over.is_set() else assignment.unready()

    def _adopt(self, config: Configuration) -> None:
        """This also runs before joining the group, so that a wrong plugin disturbs nobody and no turn has to wait."""
        with self._watchdog.excusing():
            _ = config.engines
            load_tokenizer("o200k_base")
        self._config = config
        if self._services is not None:
            self._services.config = config

    async def _work(self, cleanup: AsyncExitStack) -> None:
        service = self._config.service
        self._adopt(self._config)
        self._phase = "waiting for Kafka"
        topology = Topology(service, await ensure_topics(service, wait=True))
        client = await _connect(service, topology)
        cleanup.push_async_callback(client.close)
        app = App(service)
        store = HistoryStore(app, self._data_dir, service.worker.store_bytes, topology.session_partitions)
        guard = Guard(service.worker, self._data_dir)
        cleanup.push_async_callback(guard.close)
        cache = SessionCache(service.worker.cache_bytes)
        self._services = Services(self._config, topology, self._metrics, client, app.group, store, cache, guard)
        app.on_partitions_assigned.connect(self._assigned)
        app.on_partitions_revoked.connect(self._release)
        _tune_memory()
        self._phase = "joining the group"
        starting = asyncio.create_task(app.serve())
        cleanup.push_async_callback(self._leave, app, starting)
        await first_of(starting, self._watch_kafka(app.group), _watch_topics(topology, client.cluster))

    async def _watch_kafka(self, group: Group) -> None:
        heard_at = time.monotonic()
        while True:
            await asyncio.sleep(0.5)
            heard_at = max(heard_at, await group.poll())
            if (answers := time.monotonic() - heard_at < _SILENCE_SECONDS) != self._kafka_answers:
                self._kafka_answers = answers
                log.info("Kafka answers again") if answers else log.warning("Kafka does not answer; waiting for it")

    async def _assigned(self, _: App, partitions: Any = (), /, *__: Any, **___: Any) -> None:
        if self._services is not None and not self._stopping.is_set():
            self._metrics.rebalances.value += 1
            self._assignment_over = asyncio.Event()
            self._serving = asyncio.create_task(self._serve(self._services, [TopicPartition(*tp) for tp in partitions]))

    async def _serve(self, services: Services, partitions: list[TopicPartition]) -> None:
        try:
            while not self._assignment_over.is_set():
                self._assignment = Assignment(services, partitions)
                try:
                    await self._assignment.serve(self._assignment_over)
                except (StartOver, BrokerUnreachable, RecordTooLarge) as cause:
                    log.warning("going back to the committed offsets", extra={"cause": str(cause)})
                    self._assignment, self._phase = None, "going back to the committed offsets"
                    await asyncio.sleep(RETRY_SECONDS)
        except Exception as error:
            self._failure = error
            self._stopping.set()
        finally:
            self._assignment = None

    async def _release(self, *_: Any, **__: Any) -> None:
        self._phase = "stopping" if self._stopping.is_set() else "rebalancing"
        self._assignment_over.set()
        if self._serving is not None:
            await asyncio.shield(self._serving)

    async def _leave(self, app: App, running: asyncio.Task[None]) -> None:
        self._stopping.set()
        # Faust waits for its thread without a limit, and the thread may be waiting for a broker that hangs.
        last_resort = threading.Timer(_EXIT_SECONDS, os._exit, [1])
        last_resort.daemon = True
        last_resort.start()
        await self._release()
        await app.stop()
        await stop_all(running)


def _tune_memory() -> None:
    # The tokenizer alone would make each full collection stall the loop.
    gc.collect()
    gc.freeze()
    gc.set_threshold(*GC_THRESHOLDS)
    # glibc keeps twice the largest block that was ever freed (see mallopt). Below that, each batch of replies would
    # give its pages back to the kernel and fault them in again.
    bytes(30 * 2**20)


async def _connect(service: ServiceConfig, topology: Topology) -> Client:
    # Event Hubs asks for a time-out of more than 20 s.
    options = client_options(service, metadata_max_age_ms=METADATA_MAX_AGE_MS, request_timeout_ms=30_000)
    client = with_failover(Client(**options))
    while True:
        with suppress(KafkaError):
            await client.bootstrap()
            await client.set_topics(topology.inputs)
            return client
        await asyncio.sleep(RETRY_SECONDS)


async def _watch_topics(topology: Topology, cluster: ClusterMetadata) -> None:
    """Follow what operators do to the topics: new partitions are seen in seconds, new limits within a minute."""
    while True:
        for _ in range(_SURVEY_SECONDS):
            await asyncio.sleep(1)
            if any(len(cluster.partitions_for_topic(one) or ()) > topology.partitions[one] for one in topology.inputs):
                break
        with suppress(BrokerUnreachable):
            await topology.refresh()
