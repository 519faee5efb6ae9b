"""The process around the agents: start, follow the group's assignments, reload, report health, and stop."""

import asyncio
import gc
import logging
import os
import signal
import threading
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

from aiokafka import TopicPartition
from aiokafka.client import AIOKafkaClient
from aiokafka.errors import KafkaError

from ctxstream.processors.errors import CtxstreamError
from ctxstream.processors.tokens import load_vocabulary
from ctxstream.streams.config import Configuration, ServiceConfig
from ctxstream.streams.config.reloading import watch_config
from ctxstream.streams.kafka.connection import RETRY_SECONDS, client_options
from ctxstream.streams.kafka.errors import BrokerUnreachable
from ctxstream.streams.kafka.topics import ensure_topics
from ctxstream.streams.observability.http import Pulse, serve_http
from ctxstream.streams.observability.stream_metrics import StreamMetrics
from ctxstream.streams.runtime.app import App, build_app
from ctxstream.streams.runtime.data_dir import claim_data_dir
from ctxstream.streams.runtime.errors import StartOver
from ctxstream.streams.runtime.group import METADATA_MAX_AGE_MS
from ctxstream.streams.runtime.health import BrokerWatch
from ctxstream.streams.runtime.parts import Parts
from ctxstream.streams.runtime.tenure import Tenure
from ctxstream.streams.runtime.topology import Topology
from ctxstream.streams.runtime.workarounds import is_not_an_abandoned_request
from ctxstream.streams.system.tasks import first_of, stop_all

log = logging.getLogger(__name__)

_SURVEY_SECONDS = 60
_FETCH_TIMEOUT_MS = 15_000
_EXIT_SECONDS = 28
_LARGE_BLOCK_BYTES = 30 * 2**20


def run_worker(config: Configuration) -> None:
    """Returns after SIGTERM or SIGINT, once the worker has drained and left the group."""
    service = config.service
    logging.getLogger("asyncio").addFilter(is_not_an_abandoned_request)
    with claim_data_dir(service.data_dir, service.prefix) as data_dir:
        asyncio.run(Worker(config, data_dir).run())


class Worker:
    def __init__(self, config: Configuration, data_dir: Path) -> None:
        self._config = config
        self._data_dir = data_dir
        self._metrics = StreamMetrics()
        self._brokers = BrokerWatch()
        self._parts: Parts | None = None
        self._phase = "starting"
        self._tenure: Tenure | None = None
        self._holding: asyncio.Task[None] | None = None
        self._assignment_over = asyncio.Event()
        self._stopping = asyncio.Event()
        self._failure: Exception | None = None

    async def run(self) -> None:
        service, pulse = self._config.service, Pulse()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stopping.set)
        with serve_http(service.http_host, service.http_port, self._metrics, pulse, self._unready) as port:
            log.info("starting", extra={"data_dir": self._data_dir, "http_port": port})
            async with AsyncExitStack() as cleanup:
                reloads = watch_config(self._config, self._reload, self._metrics)
                await first_of(reloads, pulse.beat(), self._work(cleanup), self._stopping.wait())
        if self._failure is not None:
            raise self._failure
        log.info("stopped")

    def _unready(self) -> str | None:
        if not self._brokers.reachable:
            return "Kafka does not answer"
        tenure = self._tenure
        return self._phase if tenure is None or self._assignment_over.is_set() else tenure.unready()

    def _reload(self, config: Configuration) -> None:
        _load_engines(config)
        self._config = config
        if self._parts is not None:
            self._parts.config = config

    async def _work(self, cleanup: AsyncExitStack) -> None:
        service = self._config.service
        _load_engines(self._config)
        self._phase = "waiting for Kafka"
        topology = await _await_topics(service)
        client = await _connect(service, topology)
        cleanup.push_async_callback(client.close)
        app, parts = build_app(self._config, topology, self._metrics, client, self._data_dir)
        self._parts = parts
        self._follow_assignments(app, parts)
        _settle_memory()
        self._phase = "joining the group"
        starting = asyncio.create_task(_run_app(app))
        cleanup.push_async_callback(self._leave, app, starting)
        await first_of(starting, self._brokers.run(parts.group), _watch_topics(parts))

    def _follow_assignments(self, app: App, parts: Parts) -> None:
        async def assigned(_: App, partitions: Any = (), /, *__: Any, **___: Any) -> None:
            if not self._stopping.is_set():
                self._metrics.rebalanced()
                self._assignment_over = asyncio.Event()
                self._holding = asyncio.create_task(self._hold(app, parts, [TopicPartition(*tp) for tp in partitions]))

        async def revoked(*_: Any, **__: Any) -> None:
            await self._release("rebalancing")

        app.on_partitions_assigned.connect(assigned)
        app.on_partitions_revoked.connect(revoked)

    async def _hold(self, app: App, parts: Parts, partitions: list[TopicPartition]) -> None:
        try:
            while not self._assignment_over.is_set():
                self._tenure = Tenure(parts, app.sources, partitions)
                try:
                    await self._tenure.serve(self._assignment_over)
                except (StartOver, BrokerUnreachable) as cause:
                    log.warning("going back to the committed offsets", extra={"cause": str(cause)})
                    self._tenure, self._phase = None, "recovering from a failed write"
                    await asyncio.sleep(RETRY_SECONDS)
        except Exception as error:
            self._failure = error
            self._stopping.set()
        finally:
            self._tenure = None

    async def _release(self, phase: str) -> None:
        self._phase = phase
        self._assignment_over.set()
        if self._holding is not None:
            await asyncio.shield(self._holding)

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
    """Before joining the group, so that a wrong plugin disturbs nobody and the first turn is not slow."""
    _ = config.engines
    load_vocabulary("o200k_base")


def _settle_memory() -> None:
    # The tokenizer alone would make each full collection stall the loop.
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000, 20, 50)
    # glibc keeps twice the largest block that was ever freed (see mallopt). Below that, each round of replies would
    # give its pages back to the kernel and fault them in again.
    bytes(_LARGE_BLOCK_BYTES)


async def _await_topics(service: ServiceConfig) -> Topology:
    while True:
        await ensure_topics(service, wait=True)
        with suppress(BrokerUnreachable):
            return await Topology.survey(service)


async def _connect(service: ServiceConfig, topology: Topology) -> AIOKafkaClient:
    timings = {"metadata_max_age_ms": METADATA_MAX_AGE_MS, "request_timeout_ms": _FETCH_TIMEOUT_MS}
    client = AIOKafkaClient(**client_options(service) | timings)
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


async def _watch_topics(parts: Parts) -> None:
    """Follow what operators do to the topics: new partitions are seen in seconds, new limits within a minute."""
    topology, cluster = parts.topology, parts.client.cluster
    read_here = (topology.names.turns, topology.names.session_log, topology.names.history)
    while True:
        for _ in range(_SURVEY_SECONDS):
            await asyncio.sleep(1)
            if any(len(cluster.partitions_for_topic(name) or ()) > topology.partitions[name] for name in read_here):
                break
        with suppress(BrokerUnreachable):
            await topology.refresh()
