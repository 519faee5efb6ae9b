"""This module states what ctxstream needs of a cluster: its topics, the limits that follow from them, and ACLs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from aiokafka.partitioner import murmur2

from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.config.kafka import Names
from ctxstream.streams.kafka.connection import MAX_BATCH_BYTES
from ctxstream.streams.records.turn import MAX_TURN_BYTES
from ctxstream.streams.records.wire import MAX_RECORD_BYTES

HOUR_MS = 3_600_000
DAY_MS = 24 * HOUR_MS
TOMBSTONE_RETENTION_MS = 7 * DAY_MS
"""A worker's disk that is older than this may have missed a deletion."""
MAX_TURN_BATCH_BYTES = MAX_TURN_BYTES + 4 * 2**20
"""This is above the limit on a turn, so that ctxstream gets to refuse an oversized one with a reply."""
PREFERRED_REPLICAS = 3
_NEVER = 2**62
_PERIODS = {"delete": "retention.ms", "compact": "max.compaction.lag.ms"}
ROLES = {
    "backend": "A chat backend, `send` and `tail`",
    "process": "`ctxstream process`",
    "summarize": "`ctxstream summarize`",
    "operator": "`topics`, `check`, `inspect`, `replay --topic`, `dead-letters`, `sessions` and `forget`",
    "console": "`ctxstream console`",
    "repartition": "`ctxstream repartition`",
}


@dataclass(frozen=True)
class TopicSpec:
    name: str
    partitions: int
    replication_factor: int
    configs: dict[str, str]


def topic_specs(service: ServiceConfig, brokers: int = PREFERRED_REPLICAS) -> list[TopicSpec]:
    """Describe the topics as they should be created on a cluster of this many brokers."""
    kafka, names, hours = service.kafka, service.names, service.kafka.retention_hours
    replicas = kafka.replication_factor or min(brokers, PREFERRED_REPLICAS)
    # Idle time is measured by the broker's clock, whatever a backend's says.
    arrival = {"message.timestamp.type": "LogAppendTime", "max.message.bytes": MAX_TURN_BATCH_BYTES}
    own_configs = {
        names.turns: _cleanup("delete", hours.turns) | arrival,
        names.session_log: _cleanup("delete", hours.session_log),
        names.contexts: _cleanup("delete", hours.contexts),
        names.summary_requests: _cleanup("delete", hours.summary_requests),
        names.dead_letters: _cleanup("delete", hours.dead_letters),
        names.history: _cleanup("compact", hours.history) | {"delete.retention.ms": TOMBSTONE_RETENTION_MS},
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
    tables, names = service.kafka.topic_settings, vars(service.names)
    return tables.all | next((table for role, table in tables if names.get(role) == topic), {})


@lru_cache(maxsize=2**15)
def partition_of(key: bytes, partitions: int) -> int:
    """Return the partition in which Java's default partitioner puts the key."""
    return (int(murmur2(key)) & 0x7FFFFFFF) % partitions


def describe_limits(names: Names, configs: Mapping[str, Mapping[str, str]]) -> Iterator[str]:
    """Tell an operator the largest turn and the deadlines for erasure, given the cluster's topic settings."""
    for what, topics, most in (
        ("turn", (names.turns, names.session_log, names.history), MAX_TURN_BYTES),
        ("reply", (names.contexts,), MAX_RECORD_BYTES),
    ):
        caps = [int(cap) for topic in topics if (cap := configs.get(topic, {}).get("max.message.bytes"))]
        if caps and min(caps) <= most:
            yield f"A {what} may take a little under {min(caps):,} bytes once compressed; a larger one gets too_large."
    by_deadline: dict[str, list[str]] = {}
    for topic, config in configs.items():
        by_deadline.setdefault(_erasure(config), []).append(topic)
    for deadline, named in by_deadline.items():
        yield f"A forgotten session's text leaves {', '.join(named)} {deadline}."


class Grant(NamedTuple):
    kind: Literal["topic", "group"]
    name: str
    operations: tuple[str, ...]
    """`Read` and `Write` each imply `Describe`."""


def grants(service: ServiceConfig, role: str) -> list[Grant]:
    """List the least that one of `ROLES` must be allowed to do on a cluster with ACLs."""
    names = service.names
    everything = [topic for kind, topic in vars(names).items() if not kind.endswith("_group")]
    if role == "repartition":
        return [
            *(Grant("topic", topic, ("Read", "Write", "Alter")) for topic in (names.session_log, names.history)),
            Grant("topic", names.summary_requests, ("Alter",)),
            Grant("group", names.process_group, ("Read",)),
            Grant("group", names.summarize_group, ("Describe",)),
        ]
    reads, writes, groups = {
        "backend": ([names.contexts], [names.turns], []),
        "process": ([names.turns, names.session_log, names.history], everything[1:], [names.process_group]),
        "summarize": ([names.summary_requests], [names.session_log, names.dead_letters], [names.summarize_group]),
        "console": ([topic for topic in everything if topic != names.dead_letters], [], []),
        "operator": (everything, [names.turns], []),
    }[role]
    manages = role not in ("backend", "console")
    creates = role == "operator" or (manages and service.kafka.create_topics)
    found = []
    for topic in everything:
        if topic in reads or topic in writes:
            needs = {"Read": topic in reads, "Write": topic in writes, "DescribeConfigs": manages, "Create": creates}
            found.append(Grant("topic", topic, tuple(name for name, needed in needs.items() if needed)))
    if role in ("operator", "console"):  # The workers' commits tell which turns are still waiting.
        found.append(Grant("group", names.process_group, ("Describe",)))
    return found + [Grant("group", group, ("Read",)) for group in groups]


def _cleanup(policy: str, hours: float) -> dict[str, object]:
    # Kafka cleans only whole segments, so a record lives for up to this period + segment.ms.
    period = max(round(hours * HOUR_MS), 1000)
    return {"cleanup.policy": policy, _PERIODS[policy]: period, "segment.ms": min(period, DAY_MS)}


def _erasure(config: Mapping[str, str]) -> str:
    """Kafka removes records only from a closed segment, so its length comes on top."""
    total = 0
    for key in (_PERIODS.get(config.get("cleanup.policy", ""), "retention.ms"), "segment.ms"):
        if key not in config:
            return f"at a time that the service decides, since it shows no {key}"
        if not 0 <= int(config[key]) < _NEVER:
            return f"by no deadline, since {key} is unlimited"
        total += int(config[key])
    hours = total / HOUR_MS
    return f"within {hours / 24:.3g} days" if hours >= 48 else f"within {hours:.3g} h"
