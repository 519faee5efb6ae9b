"""Create the topics that are missing, and check that those which exist are fit for their job."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from aiokafka import TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.kafka.connection import RETRY_SECONDS, admin_client, listed_brokers, open_consumer
from ctxstream.streams.kafka.errors import BrokerUnreachable, TopicError
from ctxstream.streams.kafka.layout import DAY_MS, PREFERRED_REPLICAS, TopicSpec, chosen_settings, topic_specs
from ctxstream.streams.system.terminal import counted

log = logging.getLogger(__name__)

_Partitions = dict[str, list[dict[str, Any]]]
"""This maps each topic to Kafka's descriptions of its partitions."""

WHY_PARTITIONS_ARE_FIXED = (
    "a session's state lives in the partition that its id hashes to, so with another count sessions would lose their "
    "history. Stop the workers and run `ctxstream repartition --partitions N`; then any kafka.partitions must be N"
)
_USUAL_CAPS = (32 * 2**20, 20 * 2**20, 10 * 2**20, 8 * 2**20, 4 * 2**20, 2 * 2**20, 2**20, 10**6)
_CREATION_TIMEOUT_SECONDS = 60
_REFUSED_SETTINGS = (errors.PolicyViolationError, errors.InvalidConfigurationError, errors.InvalidRequestError)


@dataclass
class TopicReport:
    partitions: dict[str, int]
    configs: dict[str, dict[str, str]]
    """These are the cluster's settings. One that it does not show is missing, unless the configuration states it."""
    created: list[str]
    problems: list[str] = field(default_factory=list)
    """These would lose data, so workers refuse to start."""
    warnings: list[str] = field(default_factory=list)
    """With these everything works, but a documented limit or period does not hold."""
    risks: list[str] = field(default_factory=list)
    """These keep fewer copies than the cluster allows. Workers warn, and `ctxstream topics verify` fails."""


async def ensure_topics(service: ServiceConfig, wait: bool = False, only: Collection[str] | None = None) -> TopicReport:
    """Create (unless switched off) and verify the topics, or `only` those named.

    With `wait`, an unreachable cluster is logged once and waited for. A refused login or an unfit topic always raises.
    """
    for attempt in count():
        try:
            report = await survey_topics(service, create=service.kafka.create_topics, only=only)
            break
        except BrokerUnreachable as error:
            if not wait:
                raise
            if attempt == 0:
                log.warning("%s; waiting for it", error)
            await asyncio.sleep(RETRY_SECONDS)
    if report.problems:
        raise TopicError("; ".join(report.problems))
    for warning in (*report.warnings, *report.risks):
        log.warning("%s", warning)
    return report


async def survey_topics(
    service: ServiceConfig, create: bool = False, only: Collection[str] | None = None
) -> TopicReport:
    """Report what the cluster holds and what is wrong with it. With `create`, first make the missing topics."""
    async with admin_client(service) as admin:
        brokers = len((await admin.describe_cluster())["brokers"])
        specs = [spec for spec in topic_specs(service, max(brokers, 1)) if only is None or spec.name in only]
        existing, created = await _partitions(admin), list[str]()
        if create and (missing := [spec for spec in specs if spec.name not in existing]):
            created, existing = await create_topics(service, admin, missing)
        partitions = {spec.name: len(existing[spec.name]) for spec in specs if spec.name in existing}
        report = TopicReport(partitions, await _configs(service, admin, partitions), created)
    _examine(service, specs, report)
    report.risks += _too_few_copies(specs, report.configs, existing)
    report.warnings += _fewer_brokers(service, brokers, created)
    return report


async def partition_counts(service: ServiceConfig, *topics: str) -> dict[str, int]:
    """Count each topic's partitions. It raises `TopicError` if one of the topics does not exist."""
    async with admin_client(service) as admin:
        existing = await _partitions(admin)
    for topic in topics:
        if topic not in existing:
            raise TopicError(
                f"there is no topic {topic} on {service.brokers}, or this user may not see it: "
                "check the prefix, and start `ctxstream process` or run `ctxstream topics create`"
            )
    return {topic: len(existing[topic]) for topic in topics}


async def _partitions(admin: AIOKafkaAdminClient) -> _Partitions:
    # Asking for a topic by name would make some clusters create it, with their own defaults.
    return {topic["topic"]: topic["partitions"] for topic in await admin.describe_topics() if topic["partitions"]}


async def create_topics(
    service: ServiceConfig, admin: AIOKafkaAdminClient, specs: list[TopicSpec]
) -> tuple[list[str], _Partitions]:
    """Create topics and wait until they take writes. Return those that nobody else made first, and all that exist.

    Settings that the cluster refuses are lowered or left out, apart from `cleanup.policy` and the user's own.
    """
    created = []
    for spec in specs:
        name, code, *detail = await _request_creation(admin, spec)
        if errors.for_code(code) in _REFUSED_SETTINGS:
            allowed = await _allowed_spec(admin, spec, required={"cleanup.policy", *chosen_settings(service, name)})
            name, code, *detail = await _request_creation(admin, allowed)
        error = errors.for_code(code)
        if error is errors.NoError:
            created.append(name)
        elif error.retriable:
            raise error(name)
        elif error is not errors.TopicAlreadyExistsError:  # Another worker was quicker.
            reason = str(detail[0] if detail and detail[0] else error.message).rstrip(".")
            raise TopicError(f"cannot create topic {name}: {reason}; `ctxstream topics print` shows what to create")
    names = [spec.name for spec in specs]
    for _ in range(_CREATION_TIMEOUT_SECONDS * 20):  # Brokers learn of a new topic a moment after the controller.
        if (existing := await _partitions(admin)).keys() >= set(names):
            await await_leaders(service, {name: len(existing[name]) for name in names})
            return created, existing
        await asyncio.sleep(0.05)
    raise BrokerUnreachable(f"new topics did not appear within {_CREATION_TIMEOUT_SECONDS} s: {', '.join(names)}")


async def _allowed_spec(admin: AIOKafkaAdminClient, spec: TopicSpec, required: Collection[str]) -> TopicSpec:
    """Find the settings that a cluster accepts. Managed services refuse some, and each says so in its own words."""

    async def is_accepted(configs: dict[str, str]) -> bool:
        _, code, *_ = await _request_creation(admin, replace(spec, configs=configs), validate_only=True)
        return errors.for_code(code) not in _REFUSED_SETTINGS

    kept = {key: value for key, value in spec.configs.items() if key in required}
    if await is_accepted(kept):
        for key in sorted(spec.configs.keys() - kept.keys()):
            for value in _values_to_try(key, spec.configs[key]):
                if await is_accepted(kept | {key: value}):
                    kept[key] = value
                    break
    return replace(spec, configs=kept)


def _values_to_try(key: str, wanted: str) -> Iterator[str]:
    yield wanted
    if key == "max.message.bytes":
        yield from (str(cap) for cap in _USUAL_CAPS if cap < int(wanted))
    elif key in ("segment.ms", "max.compaction.lag.ms"):
        # These have floors, and left out they are a week and for ever.
        yield from (str(days * DAY_MS) for days in (1, 7) if days * DAY_MS > int(wanted))


async def _request_creation(admin: AIOKafkaAdminClient, spec: TopicSpec, validate_only: bool = False) -> Any:
    """The answer holds the topic's name, an error code and perhaps a message."""
    topic = NewTopic(spec.name, spec.partitions, spec.replication_factor, topic_configs=spec.configs)
    return (await admin.create_topics([topic], validate_only=validate_only)).topic_errors[0]


async def await_leaders(service: ServiceConfig, counts: dict[str, int]) -> None:
    """A partition is listed before its leader takes writes, and a refused first batch is overtaken (KAFKA-15591)."""
    async with open_consumer(service, retry_backoff_ms=20) as consumer:
        await consumer.end_offsets([TopicPartition(topic, n) for topic in counts for n in range(counts[topic])])


async def _configs(
    service: ServiceConfig, admin: AIOKafkaAdminClient, topics: Collection[str]
) -> dict[str, dict[str, str]]:
    configs = {
        topic: {key: str(value) for key, value in chosen_settings(service, topic).items() if value is not False}
        for topic in topics
    }
    with suppress(errors.IncompatibleBrokerVersion):  # The service does not offer the request.
        for response in await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, one) for one in topics]):
            for _code, _message, _type, name, entries in response.resources:
                configs[name] |= {entry[0]: entry[1] for entry in entries if entry[1] is not None}
    if cap := service.kafka.max_message_bytes:
        for config in configs.values():
            config["max.message.bytes"] = str(min(cap, int(config.get("max.message.bytes", cap))))
    return configs


def _examine(service: ServiceConfig, specs: list[TopicSpec], report: TopicReport) -> None:
    names, partitions = service.names, report.partitions
    if missing := [spec.name for spec in specs if spec.name not in partitions]:
        report.problems.append(
            f"missing, or hidden from this user: {', '.join(missing)} (`ctxstream topics print` shows what to create)"
        )
    counts = {name: partitions[name] for name in (names.session_log, names.history) if name in partitions}
    if counts and "partitions" in service.kafka.model_fields_set:
        counts["kafka.partitions"] = service.kafka.partitions
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{name}: {number}" for name, number in counts.items())
        report.problems.append(f"the partition counts differ ({listed}): {WHY_PARTITIONS_ARE_FIXED}")
    for spec in specs:
        actual = report.configs.get(spec.name, {})
        wanted, policy = spec.configs["cleanup.policy"], actual.get("cleanup.policy")
        if policy is not None and policy != wanted:
            report.problems.append(f"{spec.name} has cleanup.policy={policy}, which loses records; it needs {wanted}")
        elif policy is None and wanted == "compact" and spec.name in partitions:
            report.warnings.append(
                f"cannot see the cleanup.policy of {spec.name}: unless it is compact, sessions will be lost"
            )
        for key, wanted in spec.configs.items():
            if consequence := _consequence(key, value := actual.get(key, wanted), wanted):
                report.warnings.append(f"{spec.name} has {key}={value}, not {wanted}: {consequence}")


def _consequence(key: str, value: str, wanted: str) -> str | None:
    match key:
        case "max.message.bytes" if int(value) < int(wanted):
            return "a record that is larger once compressed gets too_large"
        case "message.timestamp.type" if value != wanted:
            return "idle time will follow the backends' clocks"
        case "retention.ms" | "segment.ms" | "max.compaction.lag.ms" if not 0 <= int(value) <= int(wanted):
            return "forgotten sessions stay on it for longer"
        case "delete.retention.ms" if int(value) < int(wanted):
            return "a worker that was away for longer may miss deletions"
    return None


def _too_few_copies(specs: list[TopicSpec], configs: Mapping[str, dict[str, str]], existing: _Partitions) -> list[str]:
    topics = defaultdict[str, list[str]](list)
    for spec in specs:
        # A service that hides the replicas lists none.
        replicas = min((len(partition["replicas"]) for partition in existing.get(spec.name, ())), default=0)
        if 0 < replicas < spec.replication_factor:
            remedy = "add replicas with kafka-reassign-partitions.sh, or set kafka.replication_factor to accept it"
            topics[f"{counted(replicas, 'replica')}, not {spec.replication_factor}; {remedy}"].append(spec.name)
        wanted = spec.configs.get("min.insync.replicas", "1")
        if int(in_sync := configs.get(spec.name, {}).get("min.insync.replicas", wanted)) < int(wanted):
            remedy = "raise it with kafka-configs.sh, or state it in kafka.topic_settings to accept it"
            topics[f"min.insync.replicas={in_sync}, not {wanted}; {remedy}"].append(spec.name)
    return [f"losing a broker may lose turns on {', '.join(names)}: {lack}" for lack, names in topics.items()]


def _fewer_brokers(service: ServiceConfig, brokers: int, created: Collection[str]) -> list[str]:
    """A broker that is away is not listed, so a cluster of three looks like a smaller one."""
    listed = len(listed_brokers(service))
    if not created or service.kafka.replication_factor or brokers >= PREFERRED_REPLICAS or max(brokers, listed) == 1:
        return []
    return [
        f"the cluster shows only {counted(brokers, 'broker')}, so {', '.join(created)} got "
        f"{counted(brokers, 'replica')} and min.insync.replicas=1, for good. If a broker is away, create them again "
        "when it is back; otherwise set kafka.replication_factor"
    ]
