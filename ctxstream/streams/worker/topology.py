"""The topology is the topics as the cluster has them: their partitions, and how large a record each will take."""

import asyncio
import time

from aiokafka import TopicPartition

from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.kafka.connection import sure_to_fit
from ctxstream.streams.kafka.errors import TopicError
from ctxstream.streams.kafka.patches import CODECS, compressed_size
from ctxstream.streams.kafka.topics import WHY_PARTITIONS_ARE_FIXED, TopicReport, survey_topics
from ctxstream.streams.records.wire import MAX_RECORD_BYTES, Headers

_MIN_RECORD_BYTES = 2**14
"""Every topic must take this much, so that a refusal always fits where its record did not."""
_KAFKA_DEFAULTS = {"max.message.bytes": "1048588", "delete.retention.ms": "86400000", "compression.type": "unknown"}
_FRAMING_BYTES = 128


class Topology:
    """This raises `TopicError` if the topics are unfit, at first or at a refresh."""

    def __init__(self, service: ServiceConfig, report: TopicReport) -> None:
        self._service, self.names = service, service.names
        self.inputs = [self.names.turns, self.names.session_log, self.names.history]
        self.session_partitions = report.partitions.get(self.names.session_log, 0)
        self.codec = CODECS[service.kafka.compression]
        self._caps: dict[str, int] = {}
        self._asking, self._asked_at = asyncio.Lock(), 0.0
        self._adopt(report)

    async def refresh(self) -> None:
        report = await survey_topics(self._service)
        if len(report.partitions) == len(self.partitions):  # A broker that is starting may not know them all yet.
            self._adopt(report)

    async def has_reply_partition(self, partition: int) -> bool:
        """A client may learn of new partitions of `contexts` first, so this asks again, at most once a second."""
        if partition >= self.partitions[self.names.contexts]:
            async with self._asking:
                if time.monotonic() - self._asked_at > 1:
                    await self.refresh()
                    self._asked_at = time.monotonic()
        return partition < self.partitions[self.names.contexts]

    def require_session_partitions(self, count: int) -> None:
        if count != self.session_partitions:
            fewer, more = sorted((count, self.session_partitions))
            raise TopicError(
                f"the partition count of {self.names.session_log} or {self.names.history} changed from {fewer} to "
                f"{more}: {WHY_PARTITIONS_ARE_FIXED}"
            )

    def partitions_of(self, *topics: str) -> list[TopicPartition]:
        return [TopicPartition(topic, number) for topic in topics for number in range(self.partitions[topic])]

    def fits(self, topic: str, key: bytes | None, value: bytes, headers: Headers = ()) -> bool:
        size = len(value) + len(key or b"") + _FRAMING_BYTES
        for name, header in headers:
            size += 4 * len(name) + len(header or b"") + 10
        if size <= self.batch_bytes[topic]:
            return True
        if len(value) > MAX_RECORD_BYTES:
            return False
        # The limit applies to the batch as the broker stores it, which is as we compressed it unless it recodes.
        stored = compressed_size(self.codec, (key, value, headers)) if topic in self._kept_compressed else size
        return stored + _FRAMING_BYTES <= self.limits[topic]

    def too_large(self, topic: str, what: str, value: bytes) -> str:
        return f"{what} has {len(value)} bytes, more than {topic} takes (its max.message.bytes is {self.limits[topic]})"

    async def note_refusal(self, topic: str, limit: int) -> None:
        """A batch within `limit` was too large. If a fresh survey does not explain that, guess lower from now on."""
        await self.refresh()
        if self.limits[topic] >= limit:
            self._caps[topic] = limit // 2
            self._set_limit(topic, limit // 2)

    def _adopt(self, report: TopicReport) -> None:
        if report.problems:
            raise TopicError("; ".join(report.problems))
        self.require_session_partitions(report.partitions[self.names.session_log])
        configs = {topic: _KAFKA_DEFAULTS | report.configs.get(topic, {}) for topic in report.partitions}
        self.partitions = report.partitions
        self.tombstone_seconds = int(configs[self.names.history]["delete.retention.ms"]) / 1000
        unchanged = ("producer", self._service.kafka.compression)
        self._kept_compressed = {name for name in configs if configs[name]["compression.type"] in unchanged}
        self.limits: dict[str, int] = {}
        self.batch_bytes: dict[str, int] = {}
        """A batch of this size before compression is sure to fit."""
        for topic in configs.keys() - {self.names.turns}:
            self._set_limit(topic, int(configs[topic]["max.message.bytes"]))

    def _set_limit(self, topic: str, limit: int) -> None:
        limit = min(limit, self._caps.get(topic, limit))
        if limit < _MIN_RECORD_BYTES:
            raise TopicError(f"{topic} takes records of only {limit} bytes; max.message.bytes must be 16384 or more")
        self.limits[topic] = limit
        self.batch_bytes[topic] = min(sure_to_fit(limit), MAX_RECORD_BYTES)
