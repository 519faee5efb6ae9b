"""Works on the records of `summary-requests`. Each ends when Kafka acknowledges its answer or its dead letter."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.kafka.names import Names
from ctxstream.streams.kafka.producer import TopicWriter
from ctxstream.streams.observability.tracing import fail, processing, with_trace
from ctxstream.streams.records.events import ForgetRequest, SummaryRequest, decode_summary_record
from ctxstream.streams.records.wire import MALFORMED, DeadLetter, MalformedRecord, Record
from ctxstream.streams.storage.codec import encode_event
from ctxstream.streams.summarizer.checkpoint import PartitionProgress
from ctxstream.streams.summarizer.summaries import Summaries
from ctxstream.streams.system.tasks import stop_all

_MAX_JOBS = 2000
_MAX_JOB_BYTES = 128 * 2**20
DRAIN_SECONDS = 20


class Jobs:
    """Runs one task for each record."""

    def __init__(
        self, service: ServiceConfig, summaries: Summaries, session_log: TopicWriter, dead_letters: TopicWriter
    ) -> None:
        self._summaries, self._session_log, self._dead_letters = summaries, session_log, dead_letters
        self._names = Names.of(service)
        self._sizes: dict[asyncio.Task[None], int] = {}
        self._under_way: set[asyncio.Task[Any] | None] = set()
        self._failure: BaseException | None = None

    @property
    def full(self) -> bool:
        """Fetching should pause while this is true."""
        return len(self._sizes) >= _MAX_JOBS or sum(self._sizes.values()) >= _MAX_JOB_BYTES

    def take(self, records: Sequence[Record], progress: PartitionProgress) -> None:
        """Start on a batch from one partition. Raises `NewerFormat` before starting on any of it."""
        decoded = [(record, _decode(record)) for record in records]
        # First, so that a request which is followed by the order to forget it is never sent.
        self._summaries.forget([content for _, content in decoded if isinstance(content, ForgetRequest)])
        for record, content in decoded:
            if not progress.begin(record.offset):
                continue
            finish = partial(progress.finish, record.offset)
            if isinstance(content, ForgetRequest):
                finish()
                continue
            task = asyncio.create_task(
                self._answer(record, content)
                if isinstance(content, SummaryRequest)
                else self._dead_letter(record, content)
            )
            self._sizes[task] = len(record.value or b"")
            task.add_done_callback(partial(self._on_done, finish))

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    async def drain(self) -> None:
        """Give calls in progress time to finish. Queued requests stay uncommitted, for the next owner."""
        for task in self._sizes.keys() - self._under_way:
            task.cancel()
        if self._sizes:
            await asyncio.wait(self._sizes, timeout=DRAIN_SECONDS)
        await self.cancel()

    async def cancel(self) -> None:
        """End every task now."""
        await stop_all(*self._sizes)

    def _on_done(self, finish: Callable[[], None], task: asyncio.Task[None]) -> None:
        del self._sizes[task]
        self._under_way.discard(task)
        if task.cancelled():
            return
        if error := task.exception():
            self._failure = self._failure or error
        else:
            finish()

    def _mark_under_way(self) -> None:
        self._under_way.add(asyncio.current_task())

    async def _answer(self, record: Record, request: SummaryRequest) -> None:
        with processing(self._names.summary_requests, self._names.summarize_group, record, request.session_id):
            event = await self._summaries.answer(request, on_start=self._mark_under_way)
            if event.reason:
                fail(event.reason)
            self._mark_under_way()
            await self._session_log.deliver(request.session_id.encode(), encode_event(event), with_trace())

    async def _dead_letter(self, record: Record, error: MalformedRecord) -> None:
        letter = DeadLetter.of(self._names.summary_requests, record, MALFORMED, str(error))
        self._mark_under_way()
        await self._dead_letters.deliver(None, letter.encode())
        self._summaries.metrics.dead_letters.add(MALFORMED)


def _decode(record: Record) -> SummaryRequest | ForgetRequest | MalformedRecord:
    try:
        content = decode_summary_record(record.value)
    except MalformedRecord as error:
        # Pydantic quotes an unknown `kind`, which can be of any length.
        return MalformedRecord(str(error)[:500])
    return content if content.session_id else MalformedRecord("session_id: empty")
