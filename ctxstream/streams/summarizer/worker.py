"""Run `ctxstream summarize` from start to stop.

A cache keeps summaries from partitions that have since moved on, so following the group's assignment is not enough to
erase them. Each worker also reads the whole topic by itself for `ForgetRequest`s, and keeps its offsets in the cache's
own file: one that was stopped catches up when it starts.
"""

import asyncio
import logging
import math
import sqlite3
from collections.abc import Sequence

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import OffsetOutOfRangeError

from ctxstream.processors import CtxstreamError
from ctxstream.streams.config import Configuration
from ctxstream.streams.config.reload import watch_config
from ctxstream.streams.kafka.fetcher import watch_fetches
from ctxstream.streams.kafka.producer import open_writer
from ctxstream.streams.kafka.topics import ensure_topics
from ctxstream.streams.observability.http import Probe, serve_http
from ctxstream.streams.records.events import ForgetRequest
from ctxstream.streams.summarizer.cache import cache_directory
from ctxstream.streams.summarizer.member import Member, decoded, outlasting_outage, read_checkpoints, summary_consumer
from ctxstream.streams.summarizer.summaries import Summaries
from ctxstream.streams.system.tasks import first_of, stop_signal

log = logging.getLogger(__name__)

_SWEEP_SECONDS = 30
_LARGEST_FORGET_BYTES = 8192


async def run_worker(config: Configuration) -> None:
    """Returns after SIGTERM or SIGINT, once the calls under way are answered and committed."""
    directory = cache_directory(config.service)
    try:
        async with Summaries(config, directory) as summaries:
            await _LlmWorker(config, summaries).run()
    except sqlite3.Error as error:  # Carrying on would leave a forgotten session on the disk.
        raise CtxstreamError(f"cannot update the summary cache in {directory}: {error}") from None


class _LlmWorker:
    def __init__(self, config: Configuration, summaries: Summaries) -> None:
        self._config, self._service, self._summaries = config, config.service, summaries
        self._topic = config.service.names.summary_requests
        self._member: Member | None = None
        self._follower_problem: Probe = lambda: None
        self._stop = stop_signal()

    async def run(self) -> None:
        summaries = self._summaries
        with serve_http(self._service, summaries.metrics, self._why_not_ready) as port:
            log.info("LLM worker started", extra={"summarizers": list(summaries.summarizers), "http_port": port})
            if not summaries.summarizers:
                log.info("no summarizer is configured, so summaries are local and this worker is idle")
            reloading = watch_config(self._config, summaries.configure, summaries.metrics.configured)
            await first_of(self._wait_for_stop(), self._serve(), reloading, self._sweep())
        log.info("LLM worker stopped")

    def _why_not_ready(self) -> str | None:
        if self._stop.is_set():
            return "stopping"
        return self._member.why_not_ready() or self._follower_problem() if self._member else "waiting for Kafka"

    async def _wait_for_stop(self) -> None:
        await self._stop.wait()
        if self._member is not None:
            await self._member.retire()

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            self._summaries.cache.drop_expired()

    async def _serve(self) -> None:
        service, names = self._service, self._service.names
        while True:
            async with outlasting_outage(service):  # Each attempt has new connections.
                topics = (self._topic, names.session_log, names.dead_letters)
                counts = (await ensure_topics(service, wait=True, only=topics)).partitions
                partitions = [TopicPartition(self._topic, number) for number in range(counts[self._topic])]
                async with (
                    open_writer(service, names.session_log) as session_log,
                    open_writer(service, names.dead_letters) as dead_letters,
                    summary_consumer(service, auto_offset_reset="none") as follower,
                ):
                    self._follower_problem = watch_fetches(follower, self._topic).lasting
                    await self._resume(follower, partitions)
                    self._member = Member(service, self._summaries, session_log, dead_letters)
                    await first_of(self._member.run(partitions), self._follow_forgets(follower))

    async def _resume(self, follower: AIOKafkaConsumer, partitions: Sequence[TopicPartition]) -> None:
        """This comes before any request. A new cache starts at the group's commits, as it will hold nothing older."""
        positions = self._summaries.cache.positions(self._topic)
        if new := [each for each in partitions if each not in positions]:
            committed, beginnings = await read_checkpoints(self._service, new), await follower.beginning_offsets(new)
            positions |= {each: max(committed[each].offset, beginnings[each]) for each in new}
            self._summaries.cache.save_positions(positions)
        follower.assign(partitions)
        for partition in partitions:
            follower.seek(partition, positions[partition])

    async def _follow_forgets(self, follower: AIOKafkaConsumer) -> None:
        while True:
            async with outlasting_outage(self._service):
                self._summaries.cache.save_positions(await self._apply_forgets(follower))

    async def _apply_forgets(self, follower: AIOKafkaConsumer) -> dict[tuple[str, int], int]:
        """Read once, and return the positions that have moved."""
        try:
            fetched = await follower.getmany(timeout_ms=1000)
        except OffsetOutOfRangeError as error:
            log.warning("records that this worker had not read are gone; emptying the summary cache")
            self._summaries.cache.drop_expired(until=math.inf)
            beginnings = await follower.beginning_offsets(list(error.args[0]))
            for partition, offset in beginnings.items():
                follower.seek(partition, offset)
            return dict(beginnings)
        values = (record.value or b"" for batch in fetched.values() for record in batch)
        contents = (decoded(value) for value in values if len(value) <= _LARGEST_FORGET_BYTES)
        self._summaries.forget([content for content in contents if isinstance(content, ForgetRequest)])
        return {partition: batch[-1].offset + 1 for partition, batch in fetched.items() if batch}
