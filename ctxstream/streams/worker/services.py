"""A worker keeps its services from one assignment of partitions to the next."""

from dataclasses import dataclass

from ctxstream.streams.config import Configuration
from ctxstream.streams.kafka.client import Client
from ctxstream.streams.observability.metrics import StreamMetrics
from ctxstream.streams.worker.cache import SessionCache
from ctxstream.streams.worker.faust_adapter import Group
from ctxstream.streams.worker.poison.guard import Guard
from ctxstream.streams.worker.store import HistoryStore
from ctxstream.streams.worker.topology import Topology


class StartOver(Exception):
    """What is in memory can no longer be trusted to match Kafka. Drop it, and go on from the committed offsets."""


@dataclass
class Services:
    """The agents, the writer and the expiry sweep share these."""

    config: Configuration
    """A reload replaces this, so read it afresh for each turn."""
    topology: Topology
    metrics: StreamMetrics
    client: Client
    group: Group
    store: HistoryStore
    cache: SessionCache
    guard: Guard
