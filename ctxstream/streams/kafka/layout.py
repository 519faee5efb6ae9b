"""The topics that ctxstream needs, and how each is configured."""

from dataclasses import dataclass
from typing import Any

from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.kafka.connection import MAX_BATCH_BYTES
from ctxstream.streams.kafka.names import Names
from ctxstream.streams.records.turn import MAX_TURN_BYTES

HOUR_MS = 3_600_000
DAY_MS = 24 * HOUR_MS
TOMBSTONE_RETENTION_MS = 7 * DAY_MS
"""`delete.retention.ms` of `history`. A worker's disk that is older may have missed a deletion."""
MAX_TURN_BATCH_BYTES = MAX_TURN_BYTES + 4 * 2**20
"""Above the limit on a turn, so that ctxstream gets to refuse an oversized one, with a reply."""
PREFERRED_REPLICAS = 3


@dataclass(frozen=True)
class TopicSpec:
    """A topic as it should be created."""

    name: str
    partitions: int
    replication_factor: int
    configs: dict[str, str]


def topic_specs(service: ServiceConfig, brokers: int = PREFERRED_REPLICAS) -> list[TopicSpec]:
    """The topics as they should be created. `brokers` is the size of the cluster."""
    kafka, names, hours = service.kafka, Names.of(service), service.kafka.retention_hours
    replicas = kafka.replication_factor or min(brokers, PREFERRED_REPLICAS)
    # Idle time is measured by the broker's clock, whatever a backend's says.
    arrival = {"message.timestamp.type": "LogAppendTime", "max.message.bytes": MAX_TURN_BATCH_BYTES}
    own_configs = {
        names.turns: _expiring(hours.turns) | arrival,
        names.session_log: _expiring(hours.session_log),
        names.contexts: _expiring(hours.contexts),
        names.summary_requests: _expiring(hours.summary_requests),
        names.dead_letters: _expiring(hours.dead_letters),
        names.history: _compacted(hours.history),
    }
    shared = {"max.message.bytes": MAX_BATCH_BYTES, "min.insync.replicas": 2 if replicas >= 3 else 1}
    specs = []
    for name, own in own_configs.items():
        configs: dict[str, Any] = shared | own
        configs["max.message.bytes"] = min(configs["max.message.bytes"], kafka.max_message_bytes or MAX_BATCH_BYTES)
        configs |= chosen_settings(service, name)
        partitions = (kafka.reply_partitions if name == names.contexts else None) or kafka.partitions
        asked = {key: str(value) for key, value in sorted(configs.items()) if value is not False}
        specs.append(TopicSpec(name, partitions, replicas, asked))
    return specs


def chosen_settings(service: ServiceConfig, topic: str) -> dict[str, Any]:
    """What `kafka.topic_settings` says about a topic."""
    tables, names = service.kafka.topic_settings, vars(Names.of(service))
    return tables.all | next((table for role, table in tables if names.get(role) == topic), {})


def _expiring(hours: float) -> dict[str, object]:
    # Kafka deletes whole segments, so a record lives for up to retention.ms + segment.ms.
    retention = _milliseconds(hours)
    return {"cleanup.policy": "delete", "retention.ms": retention, "segment.ms": min(retention, DAY_MS)}


def _compacted(hours: float) -> dict[str, object]:
    lag = _milliseconds(hours)
    return {
        "cleanup.policy": "compact",
        "max.compaction.lag.ms": lag,
        "segment.ms": min(lag, DAY_MS),
        "delete.retention.ms": TOMBSTONE_RETENTION_MS,
    }


def _milliseconds(hours: float) -> int:
    return max(round(hours * HOUR_MS), 1000)
