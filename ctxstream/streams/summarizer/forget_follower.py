"""Applies every `ForgetRequest` to this worker's cache, whoever owns its partition.

A cache keeps summaries from partitions that have since moved on, so following the group's assignment is not enough.
Each worker also reads the whole topic by itself, and keeps its offsets in the cache's own file: one that was stopped
catches up when it starts.
"""

import asyncio
import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress

from aiokafka import TopicPartition
from aiokafka.errors import OffsetOutOfRangeError

from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.kafka.connection import RETRY_SECONDS, explained, new_consumer
from ctxstream.streams.kafka.errors import BrokerUnreachable
from ctxstream.streams.kafka.fetch_failures import watch_fetches
from ctxstream.streams.kafka.names import Names
from ctxstream.streams.records.events import ForgetRequest, decode_summary_record
from ctxstream.streams.records.wire import MalformedRecord
from ctxstream.streams.summarizer.checkpoint import read_checkpoints
from ctxstream.streams.summarizer.summaries import Summaries

log = logging.getLogger(__name__)

_LARGEST_FORGET_BYTES = 8192
_POLL_MS = 1000


class ForgetFollower:
    """Reads every partition, outside the group. Start `consumer`, then call `restore_positions` and `follow`."""

    def __init__(self, service: ServiceConfig, summaries: Summaries, partition_count: int) -> None:
        self._service, self._summaries = service, summaries
        self._topic = Names.of(service).summary_requests
        self._partitions = [TopicPartition(self._topic, number) for number in range(partition_count)]
        self.consumer = new_consumer(
            service,
            enable_auto_commit=False,
            auto_offset_reset="none",
            isolation_level="read_committed",
            metadata_max_age_ms=5000,
        )
        self.fetch_failures = watch_fetches(self.consumer, self._topic)

    async def restore_positions(self) -> None:
        """Call before any request is taken. A new cache starts at the group's commits: it will hold nothing older."""
        saved = self._summaries.cache.positions(self._topic)
        if new := [partition for partition in self._partitions if partition.partition not in saved]:
            committed = await read_checkpoints(self._service, new)
            beginnings = await self.consumer.beginning_offsets(new)
            saved |= {each.partition: max(committed[each].offset, beginnings[each]) for each in new}
            self._summaries.cache.save_positions(self._topic, saved)
        self.consumer.assign(self._partitions)
        for partition in self._partitions:
            self.consumer.seek(partition, saved[partition.partition])

    async def follow(self) -> None:
        """Apply each `ForgetRequest` as it arrives, until cancelled."""
        while True:
            try:
                with explained(self._service):
                    await self._read_once()
            except BrokerUnreachable:
                await asyncio.sleep(RETRY_SECONDS)

    async def _read_once(self) -> None:
        try:
            fetched = await self.consumer.getmany(timeout_ms=_POLL_MS)
        except OffsetOutOfRangeError as error:
            log.warning("records that this worker had not read are gone; emptying the summary cache")
            self._summaries.cache.clear()
            positions = await self.consumer.beginning_offsets(list(error.args[0]))
            for partition, offset in positions.items():
                self.consumer.seek(partition, offset)
        else:
            self._summaries.forget(list(_forgets(record.value for batch in fetched.values() for record in batch)))
            positions = {partition: batch[-1].offset + 1 for partition, batch in fetched.items() if batch}
        self._summaries.cache.save_positions(self._topic, {each.partition: at for each, at in positions.items()})


def _forgets(values: Iterable[bytes | None]) -> Iterator[ForgetRequest]:
    for value in values:
        with suppress(MalformedRecord):  # The partition's owner sends it to the dead letters.
            content = decode_summary_record(value) if len(value or b"") <= _LARGEST_FORGET_BYTES else None
            if isinstance(content, ForgetRequest):
                yield content
