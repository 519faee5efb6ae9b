"""A worker keeps its services from one assignment of partitions to the next."""

import asyncio
from dataclasses import dataclass

from aiokafka import TopicPartition

from ctxstream.streams.config import Configuration
from ctxstream.streams.kafka.client import Client
from ctxstream.streams.kafka.errors import TopicError
from ctxstream.streams.observability.metrics import StreamMetrics
from ctxstream.streams.worker.cache import SessionCache
from ctxstream.streams.worker.faust_adapter import Group
from ctxstream.streams.worker.poison.sandbox import Guard
from ctxstream.streams.worker.store import HistoryStore
from ctxstream.streams.worker.topology import Topology

_LENGTH_ATTEMPTS = 5  # A new leader can take a moment to know its end.


class StartOver(Exception):
    """What is in memory can no longer be trusted to match Kafka. Drop it, and go on from the committed offsets."""


@dataclass
class Services:
    config: Configuration
    """A reload replaces this, so read it afresh for each turn."""
    topology: Topology
    metrics: StreamMetrics
    client: Client
    group: Group
    store: HistoryStore
    cache: SessionCache
    guard: Guard

    async def require_length(self, tp: TopicPartition, length: int) -> None:
        """Sessions skip the offsets that they have passed, so on a topic that began again they would ignore turns."""
        for _ in range(_LENGTH_ATTEMPTS):
            if tp.partition < self.topology.partitions[tp.topic] and (await self.group.ends([tp]))[tp] >= length:
                return
            await asyncio.sleep(1)
        raise TopicError(
            f"partition {tp.partition} of {tp.topic} no longer holds the {length} records that were read from it: it "
            "was truncated or created again, and sessions would skip new turns. Move to a new prefix and let backends "
            "backfill"
        )
