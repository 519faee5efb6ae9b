"""Answer the requests in the partitions that the consumer group assigns to this worker.

Requests finish in any order, but Kafka stores one offset. So the metadata of a commit also lists the later requests
that are finished, and today's spending. Both then follow the partition, whatever becomes of the worker's disk.
"""

import asyncio
import logging
import zlib
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from statistics import fmean
from typing import Any
from weakref import WeakSet

from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition
from aiokafka.errors import CommitFailedError, IllegalStateError
from aiokafka.structs import OffsetAndMetadata
from pydantic import BaseModel, ValidationError

from ctxstream.streams.admin.cluster import committed_offsets
from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.kafka.connection import RETRY_SECONDS, admin_client, explained, open_consumer
from ctxstream.streams.kafka.errors import BrokerUnreachable
from ctxstream.streams.kafka.fetcher import watch_fetches
from ctxstream.streams.kafka.producer import TopicWriter
from ctxstream.streams.observability.tracing import fail, processing, with_trace
from ctxstream.streams.records.events import ForgetRequest, SummaryRequest, decode_summary_record
from ctxstream.streams.records.wire import MALFORMED, DeadLetter, MalformedRecord, Record
from ctxstream.streams.storage.codec import encode_event
from ctxstream.streams.summarizer.limits import today
from ctxstream.streams.summarizer.summaries import Summaries
from ctxstream.streams.system.tasks import first_of, stop_all

log = logging.getLogger(__name__)

DRAIN_SECONDS = 20
_MAX_JOBS, _MAX_JOB_BYTES = 2000, 128 * 2**20
_MAX_FINISHED, _MAX_SUMMARIZERS = 250, 80  # Brokers take 4,096 bytes of metadata by default.
_POLL_MS = 200
_TIMEOUT_SECONDS = 5


class _Handover(BaseModel):
    """A commit carries this metadata, which the partition's next owner needs beside the offset."""

    finished: list[int] = []
    """Each is a distance from the committed offset."""
    day: int = 0
    spent: dict[str, int] = {}
    """Each key is a checksum of a summarizer's name."""


class _Progress:
    def __init__(self, start: int, metadata: str | None) -> None:
        try:
            handover = _Handover.model_validate_json(metadata or "{}")
        except ValidationError:  # Another tool has set the offset.
            handover = _Handover()
        self.next = start
        self.open: set[int] = set()
        self.finished = {start + distance for distance in handover.finished}
        self.spent_before = handover.spent if handover.day == today() else {}

    def finish(self, offset: int) -> None:
        self.open.discard(offset)
        self.finished.add(offset)

    def checkpoint(self, spent: dict[str, int]) -> OffsetAndMetadata:
        offset = min(self.open, default=self.next)
        self.finished = {each for each in self.finished if each >= offset}
        finished = sorted(each - offset for each in self.finished)[:_MAX_FINISHED]
        return OffsetAndMetadata(offset, _Handover(finished=finished, day=today(), spent=spent).model_dump_json())


class Member(ConsumerRebalanceListener):  # type: ignore[misc]
    """A member runs one job for each record. It is finished when Kafka acknowledges its answer or its dead letter."""

    def __init__(
        self, service: ServiceConfig, summaries: Summaries, session_log: TopicWriter, dead_letters: TopicWriter
    ) -> None:
        self._service, self._names, self._summaries = service, service.names, summaries
        self._session_log, self._dead_letters = session_log, dead_letters
        self._owned: dict[TopicPartition, _Progress] = {}
        self._committed: dict[TopicPartition, OffsetAndMetadata] = {}
        self._assigned: Collection[TopicPartition] | None = None
        self._job_sizes: dict[asyncio.Task[None], int] = {}
        self._under_way: WeakSet[Any] = WeakSet()
        self._working = self._retiring = False
        self._connected = True

    def why_not_ready(self) -> str | None:
        if not self._connected:
            return "Kafka does not answer"
        return self._fetch_failures.lasting() if self._working else "waiting for partitions"

    async def run(self, partitions: Sequence[TopicPartition]) -> None:
        """Work in the group until cancelled, or until the topic has more than these partitions."""
        async with summary_consumer(
            self._service,
            group_id=self._names.summarize_group,
            auto_offset_reset="earliest",
            fetch_max_wait_ms=_POLL_MS,
            max_poll_records=200,
            session_timeout_ms=int(1000 * max(10, self._service.worker.session_timeout_seconds)),
            heartbeat_interval_ms=500,
            rebalance_timeout_ms=(DRAIN_SECONDS + 3 * _TIMEOUT_SECONDS) * 1000,
        ) as self._consumer:
            self._fetch_failures = watch_fetches(self._consumer, self._names.summary_requests)
            self._consumer.subscribe([self._names.summary_requests], listener=self)
            await first_of(self._fetch(len(partitions)), self._commit_regularly(), self._watch_topic(partitions))

    async def retire(self) -> None:
        """Hand the partitions over, and accept no more."""
        self._retiring = True
        await self.on_partitions_revoked(self._owned)

    async def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:
        """1. Take no more records. 2. Give the calls under way time to finish. 3. Commit only what is finished."""
        self._working, self._assigned = False, None
        for queued in self._job_sizes.keys() - self._under_way:
            queued.cancel()
        if self._job_sizes:
            await asyncio.wait(self._job_sizes, timeout=DRAIN_SECONDS)
        await stop_all(*self._job_sizes)
        await self._commit()
        self._owned = {}

    def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        """aiokafka would swallow an error raised here, so `_fetch` does the work."""
        self._assigned = None if self._retiring else list(assigned)

    async def _fetch(self, partition_count: int) -> None:
        async with asyncio.TaskGroup() as jobs:
            while True:
                async with outlasting_outage(self._service):
                    if self._assigned is not None:
                        await self._take_over(self._assigned, partition_count)
                    self._pause_if_full()
                    fetched = await self._consumer.getmany(timeout_ms=_POLL_MS)
                    if self._working:  # Otherwise nothing is lost: a newly assigned partition starts from its commit.
                        for partition, batch in fetched.items():
                            self._start(jobs, list(map(Record.of, batch)), self._owned[partition])

    async def _take_over(self, assigned: Collection[TopicPartition], partition_count: int) -> None:
        stored = await read_checkpoints(self._service, assigned)
        beginnings = await self._consumer.beginning_offsets(assigned) if assigned else {}
        if assigned is not self._assigned:
            return
        for partition, (offset, metadata) in stored.items():
            self._owned[partition] = _Progress(offset if offset >= 0 else beginnings[partition], metadata)
            self._consumer.seek(partition, self._owned[partition].next)
        if assigned:
            before, names = [progress.spent_before for progress in self._owned.values()], self._summaries.summarizers
            spent = {name: fmean(each.get(_checksum(name), 0) for each in before) for name in names}
            self._summaries.set_share(len(assigned) / partition_count, spent)
        self._fetch_failures.clear()
        self._committed, self._assigned, self._working = stored, None, True
        self._summaries.metrics.rebalances.value += 1
        log.info("partitions assigned", extra={"partitions": sorted(each.partition for each in assigned)})

    def _pause_if_full(self) -> None:
        if self._working and (len(self._job_sizes) >= _MAX_JOBS or sum(self._job_sizes.values()) >= _MAX_JOB_BYTES):
            self._consumer.pause(*self._owned)
            self._fetch_failures.clear()
        elif self._working:
            self._consumer.resume(*self._owned)

    def _start(self, jobs: asyncio.TaskGroup, records: Sequence[Record], progress: _Progress) -> None:
        """Start on a batch from one partition. Raises `NewerFormat` before starting on any of it."""
        contents = [decoded(record.value) for record in records]
        # First, so that a request which is followed by the order to forget it is never sent.
        self._summaries.forget([content for content in contents if isinstance(content, ForgetRequest)])
        for record, content in zip(records, contents, strict=True):
            progress.next = record.offset + 1
            if isinstance(content, ForgetRequest):
                progress.finish(record.offset)
            elif record.offset not in progress.finished:
                progress.open.add(record.offset)
                job = jobs.create_task(self._job(record, content, progress))
                self._job_sizes[job] = len(record.value or b"")
                job.add_done_callback(self._job_sizes.pop)

    async def _job(self, record: Record, content: SummaryRequest | MalformedRecord, progress: _Progress) -> None:
        topic, job = self._names.summary_requests, asyncio.current_task()
        if isinstance(content, MalformedRecord):
            self._under_way.add(job)
            await self._dead_letters.deliver(None, DeadLetter.of(topic, record, MALFORMED, str(content)).encode())
            self._summaries.metrics.dead_letters.add(MALFORMED)
        else:
            with processing(topic, self._names.summarize_group, record, content.session_id):
                event = await self._summaries.answer(content, on_start=lambda: self._under_way.add(job))
                if event.reason:
                    fail(event.reason)
                self._under_way.add(job)
                await self._session_log.deliver(content.session_id.encode(), encode_event(event), with_trace())
        progress.finish(record.offset)

    async def _commit_regularly(self) -> None:
        while True:
            await asyncio.sleep(_POLL_MS / 1000)
            if self._working:
                await self._commit()

    async def _commit(self) -> None:
        """A commit that fails is made again, or else the next owner repeats some work, which harms nothing."""
        largest = sorted(self._summaries.spent_today().items(), key=lambda item: -item[1])[:_MAX_SUMMARIZERS]
        spent = {_checksum(name): round(tokens) for name, tokens in largest}
        checkpoints = {partition: progress.checkpoint(spent) for partition, progress in self._owned.items()}
        if changed := {at: new for at, new in checkpoints.items() if new != self._committed.get(at)}:
            out_of_group = suppress(CommitFailedError, IllegalStateError)
            with suppress(TimeoutError, BrokerUnreachable), explained(self._service), out_of_group:
                async with asyncio.timeout(_TIMEOUT_SECONDS):
                    await self._consumer.commit(changed)
                self._committed |= changed

    async def _watch_topic(self, partitions: Sequence[TopicPartition]) -> None:
        """Measure the lag each second, and so whether Kafka answers."""
        while len(self._consumer.partitions_for_topic(self._names.summary_requests) or ()) <= len(partitions):
            answers = False
            with suppress(TimeoutError, BrokerUnreachable), explained(self._service):
                async with asyncio.timeout(_TIMEOUT_SECONDS):
                    ends, answers = await self._consumer.end_offsets(partitions), True
                lag = {at: max(ends.get(at, 0) - each.next, 0) + len(each.open) for at, each in self._owned.items()}
                self._summaries.metrics.set_lag(lag)
            if answers and not self._connected:
                log.info("Kafka answers again")
            elif self._connected and not answers:
                log.warning("Kafka does not answer; waiting for it")
            self._connected = answers
            await asyncio.sleep(1)
        log.info("the topic has new partitions; joining again")
        await self.retire()


def decoded(value: bytes | None) -> SummaryRequest | ForgetRequest | MalformedRecord:
    try:
        content = decode_summary_record(value)
    except MalformedRecord as error:
        return MalformedRecord(str(error)[:500])  # Pydantic quotes an unknown `kind`, which can be of any length.
    return content if content.session_id else MalformedRecord("session_id: empty")


def summary_consumer(service: ServiceConfig, **options: Any) -> AbstractAsyncContextManager[AIOKafkaConsumer]:
    """After a broker's restart nothing is assigned until the next refresh of the metadata, so that comes often."""
    return open_consumer(service, isolation_level="read_committed", metadata_max_age_ms=5000, **options)


@asynccontextmanager
async def outlasting_outage(service: ServiceConfig) -> AsyncIterator[None]:
    """If Kafka cannot be reached, end the block and pause, so that the loop around it tries again."""
    try:
        with explained(service):
            yield
    except BrokerUnreachable:
        await asyncio.sleep(RETRY_SECONDS)


async def read_checkpoints(
    service: ServiceConfig, partitions: Collection[TopicPartition]
) -> dict[TopicPartition, OffsetAndMetadata]:
    """Wait until Kafka answers, and return the group's commits, with offset -1 where there is none."""
    while partitions:
        async with outlasting_outage(service), admin_client(service) as admin:
            return await committed_offsets(admin, service.names.summarize_group, partitions)
    return {}


def _checksum(name: str) -> str:
    return f"{zlib.crc32(name.encode()):x}"
