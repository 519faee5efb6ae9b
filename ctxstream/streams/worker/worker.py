"""This is the process around the agents. It starts, follows assignments, reloads, reports its health and stops."""

import asyncio
import gc
import logging
import os
import signal
import threading
import time
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from aiokafka import TopicPartition
from aiokafka.errors import KafkaError

from ctxstream.processors.errors import CtxstreamError
from ctxstream.processors.tokens import load_vocabulary
from ctxstream.streams.config import Configuration, ServiceConfig
from ctxstream.streams.config.pipelines import names_plugins
from ctxstream.streams.config.reload import watch_config
from ctxstream.streams.kafka.connection import RETRY_SECONDS, client_options
from ctxstream.streams.kafka.errors import BrokerUnreachable
from ctxstream.streams.kafka.failover import with_failover
from ctxstream.streams.kafka.patches import AIOKafkaClient, is_not_an_abandoned_request, share_compressor
from ctxstream.streams.kafka.topics import ensure_topics, survey_topics
from ctxstream.streams.observability.http import Pulse, serve_http
from ctxstream.streams.observability.metrics import StreamMetrics
from ctxstream.streams.system.tasks import first_of, stop_all
from ctxstream.streams.worker.agents import ingest_batch
from ctxstream.streams.worker.assignment import Assignment
from ctxstream.streams.worker.cache import SessionCache
from ctxstream.streams.worker.errors import StartOver
from ctxstream.streams.worker.faust_adapter.app import App
from ctxstream.streams.worker.faust_adapter.group import METADATA_MAX_AGE_MS, Group
from ctxstream.streams.worker.lanes import queue_batch
from ctxstream.streams.worker.poison.guard import Guard
from ctxstream.streams.worker.poison.watchdog import Watchdog
from ctxstream.streams.worker.services import Services
from ctxstream.streams.worker.store import HistoryStore, claim_data_dir
from ctxstream.streams.worker.topology import Topology

log = logging.getLogger(__name__)

_SURVEY_SECONDS = 60
_SILENCE_SECONDS = 3
_FETCH_TIMEOUT_MS = 30_000  # Event Hubs asks for more than 20 s.
_EXIT_SECONDS = 28
_LARGE_BLOCK_BYTES = 30 * 2**20
GC_THRESHOLDS = (4000, 5, 1000)
"""Young objects are collected in pauses of a few milliseconds, and the hot sessions seldom."""


def run_worker(config: Configuration) -> None:
    """Serve until SIGTERM or SIGINT, then drain and leave the group."""
    service = config.service
    logging.getLogger("asyncio").addFilter(is_not_an_abandoned_request)
    share_compressor()
    with claim_data_dir(service.data_dir, service.prefix) as data_dir:
        asyncio.run(_ProcessWorker(config, data_dir).run())


class _ProcessWorker:
    def __init__(self, config: Configuration, data_dir: Path) -> None:
        self._config = config
        self._data_dir = data_dir
        self._metrics = StreamMetrics()
        self._watchdog = Watchdog(config.service.worker.stuck_seconds, self._runs_plugins)
        self._kafka_answers = True
        self._services: Services | None = None
        self._phase = "starting"
        self._assignment: Assignment | None = None
        self._serving: asyncio.Task[None] | None = None
        self._assignment_over = asyncio.Event()
        self._stopping = asyncio.Event()
        self._failure: Exception | None = None

    async def run(self) -> None:
        service, pulse = self._config.service, Pulse()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stopping.set)
        with (
            serve_http(service.http_host, service.http_port, self._metrics, pulse, self._unready) as port,
            self._watchdog.watching(),
        ):
            log.info("starting", extra={"data_dir": self._data_dir, "http_port": port})
            async with AsyncExitStack() as cleanup:
                reloads = watch_config(self._config, self._reload, self._metrics)
                await first_of(reloads, pulse.beat(), self._work(cleanup), self._stopping.wait())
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
        assignment = self._assignment
        return self._phase if assignment is None or self._assignment_over.is_set() else assignment.unready()

    def _reload(self, config: Configuration) -> None:
        with self._watchdog.excusing():
            _load_engines(config)
        self._config = config
        if self._services is not None:
            self._services.config = config

    async def _work(self, cleanup: AsyncExitStack) -> None:
        service = self._config.service
        with self._watchdog.excusing():
            _load_engines(self._config)
        self._phase = "waiting for Kafka"
        topology = await _await_topics(service)
        client = await _connect(service, topology)
        cleanup.push_async_callback(client.close)
        app = App(service)
        app.add_agent("ingest", app.names.turns, lambda batch: batch.run(partial(ingest_batch, services)))
        app.add_agent("session", app.names.session_log, lambda batch: batch.run(queue_batch))
        store = HistoryStore(app, self._data_dir, service.worker.store_bytes, topology.session_partitions)
        guard = Guard(service.worker, self._data_dir)
        cleanup.push_async_callback(guard.close)
        services = Services(self._config, topology, self._metrics, client, app.group, store, SessionCache(), guard)
        self._services = services
        self._follow_assignments(app, services)
        _tune_memory()
        self._phase = "joining the group"
        starting = asyncio.create_task(_run_app(app))
        cleanup.push_async_callback(self._leave, app, starting)
        await first_of(starting, self._watch_kafka(services.group), _watch_topics(services))

    async def _watch_kafka(self, group: Group) -> None:
        heard_at = time.monotonic()
        while True:
            await asyncio.sleep(0.5)
            heard_at = max(heard_at, await group.poll())
            if (answers := time.monotonic() - heard_at < _SILENCE_SECONDS) != self._kafka_answers:
                self._kafka_answers = answers
                log.info("Kafka answers again") if answers else log.warning("Kafka does not answer; waiting for it")

    def _follow_assignments(self, app: App, services: Services) -> None:
        async def assigned(_: App, partitions: Any = (), /, *__: Any, **___: Any) -> None:
            if not self._stopping.is_set():
                self._metrics.rebalances.value += 1
                self._assignment_over = asyncio.Event()
                self._serving = asyncio.create_task(self._serve(services, [TopicPartition(*tp) for tp in partitions]))

        async def revoked(*_: Any, **__: Any) -> None:
            await self._release("rebalancing")

        app.on_partitions_assigned.connect(assigned)
        app.on_partitions_revoked.connect(revoked)

    async def _serve(self, services: Services, partitions: list[TopicPartition]) -> None:
        try:
            while not self._assignment_over.is_set():
                self._assignment = Assignment(services, partitions)
                try:
                    await self._assignment.serve(self._assignment_over)
                except (StartOver, BrokerUnreachable) as cause:
                    log.warning("going back to the committed offsets", extra={"cause": str(cause)})
                    self._assignment, self._phase = None, "going back to the committed offsets"
                    await asyncio.sleep(RETRY_SECONDS)
        except Exception as error:
            self._failure = error
            self._stopping.set()
        finally:
            self._assignment = None

    async def _release(self, phase: str) -> None:
        self._phase = phase
        self._assignment_over.set()
        if self._serving is not None:
            await asyncio.shield(self._serving)

    async def _leave(self, app: App, running: asyncio.Task[None]) -> None:
        self._stopping.set()
        # Faust waits for its thread without a limit, and the thread may be waiting for a broker that hangs.
        last_resort = threading.Timer(_EXIT_SECONDS, os._exit, [1])
        last_resort.daemon = True
        last_resort.start()
        await self._release("stopping")
        await app.stop()
        await stop_all(running)


def _load_engines(config: Configuration) -> None:
    """This runs before joining the group, so that a wrong plugin disturbs nobody and the first turn is not slow."""
    _ = config.engines
    load_vocabulary("o200k_base")


def _tune_memory() -> None:
    # The tokenizer alone would make each full collection stall the loop.
    gc.collect()
    gc.freeze()
    gc.set_threshold(*GC_THRESHOLDS)
    # glibc keeps twice the largest block that was ever freed (see mallopt). Below that, each batch of replies would
    # give its pages back to the kernel and fault them in again.
    bytes(_LARGE_BLOCK_BYTES)


async def _await_topics(service: ServiceConfig) -> Topology:
    while True:
        await ensure_topics(service, wait=True)
        with suppress(BrokerUnreachable):
            return Topology(service, await survey_topics(service))


async def _connect(service: ServiceConfig, topology: Topology) -> AIOKafkaClient:
    timings = {"metadata_max_age_ms": METADATA_MAX_AGE_MS, "request_timeout_ms": _FETCH_TIMEOUT_MS}
    client = with_failover(AIOKafkaClient(**client_options(service) | timings))
    while True:
        with suppress(KafkaError):
            await client.bootstrap()
            await client.set_topics([topology.names.turns, topology.names.session_log, topology.names.history])
            return client
        await asyncio.sleep(RETRY_SECONDS)


async def _run_app(app: App) -> None:
    await app.start()
    await app.wait_until_stopped()
    if isinstance(app.crash_reason, Exception):
        raise app.crash_reason
    raise CtxstreamError("Faust stopped unexpectedly; log_level=debug shows its own log")


async def _watch_topics(services: Services) -> None:
    """Follow what operators do to the topics: new partitions are seen in seconds, new limits within a minute."""
    topology, cluster = services.topology, services.client.cluster
    read_here = (topology.names.turns, topology.names.session_log, topology.names.history)
    while True:
        for _ in range(_SURVEY_SECONDS):
            await asyncio.sleep(1)
            if any(len(cluster.partitions_for_topic(name) or ()) > topology.partitions[name] for name in read_here):
                break
        with suppress(BrokerUnreachable):
            await topology.refresh()
