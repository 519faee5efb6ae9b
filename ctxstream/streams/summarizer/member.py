"""Takes part in the consumer group: it fetches, commits what is finished, and hands partitions over."""

import asyncio
import logging
from collections.abc import Collection
from contextlib import suppress
from statistics import fmean

from aiokafka import ConsumerRebalanceListener, TopicPartition
from aiokafka import errors as kafka_errors
from aiokafka.structs import OffsetAndMetadata

from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.kafka.connection import RETRY_SECONDS, explained, new_consumer
from ctxstream.streams.kafka.errors import BrokerUnreachable
from ctxstream.streams.kafka.fetch_failures import watch_fetches
from ctxstream.streams.kafka.names import Names
from ctxstream.streams.records.wire import Record
from ctxstream.streams.summarizer.checkpoint import Handover, PartitionProgress, read_checkpoints
from ctxstream.streams.summarizer.jobs import DRAIN_SECONDS, Jobs
from ctxstream.streams.summarizer.summaries import Summaries

log = logging.getLogger(__name__)

_POLL_MS = 200
_TIMEOUT_SECONDS = 5
_WATCH_SECONDS = 1
_TRANSIENT_ERRORS = (TimeoutError, BrokerUnreachable)


class Member(ConsumerRebalanceListener):  # type: ignore[misc]
    """Start `consumer`, then run `fetch`, `commit_regularly` and `watch_topic` side by side."""

    def __init__(self, service: ServiceConfig, summaries: Summaries, jobs: Jobs, partition_count: int) -> None:
        self._service, self._summaries, self._jobs = service, summaries, jobs
        self._names = Names.of(service)
        self._all = [TopicPartition(self._names.summary_requests, number) for number in range(partition_count)]
        self._owned: dict[TopicPartition, PartitionProgress] = {}
        self._committed: dict[TopicPartition, OffsetAndMetadata] = {}
        self._assigned: Collection[TopicPartition] | None = None
        self._working = self._retiring = False
        self._connected = True
        self.consumer = new_consumer(
            service,
            group_id=self._names.summarize_group,
            enable_auto_commit=False,
            auto_offset_reset="earliest",
            isolation_level="read_committed",
            fetch_max_wait_ms=_POLL_MS,
            max_poll_records=200,
            session_timeout_ms=int(1000 * max(10, service.worker.session_timeout_seconds)),
            heartbeat_interval_ms=500,
            rebalance_timeout_ms=(DRAIN_SECONDS + 3 * _TIMEOUT_SECONDS) * 1000,
            metadata_max_age_ms=5000,  # After a broker's restart, nothing is assigned until the next refresh.
        )
        self._fetch_failures = watch_fetches(self.consumer, self._names.summary_requests)

    def why_not_ready(self) -> str | None:
        if not self._connected:
            return "Kafka does not answer"
        return self._fetch_failures.lasting() if self._working else "waiting for partitions"

    async def fetch(self) -> None:
        """Join the group, and pass records to the jobs until cancelled."""
        self.consumer.subscribe([self._names.summary_requests], listener=self)
        while True:
            self._jobs.raise_failure()
            try:
                with explained(self._service):
                    await self._take_assignment()
                    await self._fetch_once()
            except BrokerUnreachable:
                await asyncio.sleep(RETRY_SECONDS)

    async def commit_regularly(self) -> None:
        """Commit finished records until cancelled."""
        while True:
            await asyncio.sleep(_POLL_MS / 1000)
            if self._working:
                await self._commit()

    async def watch_topic(self) -> None:
        """Measure the lag, and so whether Kafka answers. Calls `retire` and returns if the topic has grown."""
        while len(self.consumer.partitions_for_topic(self._names.summary_requests) or ()) <= len(self._all):
            try:
                with explained(self._service):
                    async with asyncio.timeout(_TIMEOUT_SECONDS):
                        ends = await self.consumer.end_offsets(self._all)
            except _TRANSIENT_ERRORS:
                if self._connected:
                    log.warning("Kafka does not answer; waiting for it")
                self._connected = False
            else:
                if not self._connected:
                    log.info("Kafka answers again")
                self._connected = True
                self._summaries.metrics.set_lag({at: each.lag(ends.get(at, 0)) for at, each in self._owned.items()})
            await asyncio.sleep(_WATCH_SECONDS)
        log.info("the topic has new partitions; joining again")
        await self.retire()

    async def retire(self) -> None:
        """Hand the partitions over, and accept no more."""
        self._retiring = True
        await self._hand_over()

    async def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:
        await self._hand_over()

    def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        """aiokafka would swallow an error raised here, so `fetch` does the work."""
        self._assigned = None if self._retiring else list(assigned)

    async def _hand_over(self) -> None:
        """1. Take no more records. 2. Finish the calls under way. 3. Commit what is finished, and only that."""
        self._working, self._assigned = False, None
        await self._jobs.drain()
        await self._commit()
        self._owned = {}

    async def _take_assignment(self) -> None:
        if (assigned := self._assigned) is None:
            return
        stored = await read_checkpoints(self._service, assigned)
        beginnings = await self.consumer.beginning_offsets(assigned) if assigned else {}
        if assigned is not self._assigned:
            return
        handovers = {partition: Handover.read(stored[partition].metadata) for partition in assigned}
        for partition, handover in handovers.items():
            start = stored[partition].offset if stored[partition].offset >= 0 else beginnings[partition]
            self.consumer.seek(partition, start)
            self._owned[partition] = PartitionProgress(start, handover)
        if assigned:
            names = self._summaries.names
            spent = {name: fmean(each.spent_today(name) for each in handovers.values()) for name in names}
            self._summaries.set_share(len(assigned) / len(self._all), spent)
        self._fetch_failures.clear()
        self._committed, self._assigned, self._working = stored, None, True
        self._summaries.metrics.rebalances.value += 1
        log.info("partitions assigned", extra={"partitions": sorted(each.partition for each in assigned)})

    async def _fetch_once(self) -> None:
        if self._working and self._jobs.full:
            self.consumer.pause(*self._owned)
            self._fetch_failures.clear()
        elif self._working:
            self.consumer.resume(*self._owned)
        fetched = await self.consumer.getmany(timeout_ms=_POLL_MS)
        if not self._working:
            return  # Nothing is lost: a newly assigned partition starts from its commit.
        for partition, batch in fetched.items():
            self._jobs.take(list(map(Record.of, batch)), self._owned[partition])

    async def _commit(self) -> None:
        spent = self._summaries.spent_today()
        checkpoints = {partition: progress.checkpoint(spent) for partition, progress in self._owned.items()}
        changed = {partition: new for partition, new in checkpoints.items() if new != self._committed.get(partition)}
        # A commit that fails is made again, or else the next owner repeats some work, which harms nothing.
        with (
            suppress(*_TRANSIENT_ERRORS),
            explained(self._service),
            suppress(kafka_errors.CommitFailedError, kafka_errors.IllegalStateError),
        ):
            if changed:
                async with asyncio.timeout(_TIMEOUT_SECONDS):
                    await self.consumer.commit(changed)
                self._committed |= changed
