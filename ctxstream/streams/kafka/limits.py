"""What follows from the topics' settings, in an operator's terms: the largest turn, and the deadlines for erasure."""

from collections.abc import Iterator, Mapping

from ctxstream.streams.kafka.layout import HOUR_MS
from ctxstream.streams.kafka.names import Names
from ctxstream.streams.records.turn import MAX_TURN_BYTES
from ctxstream.streams.records.wire import MAX_RECORD_BYTES

Configs = Mapping[str, Mapping[str, str]]
_NEVER = 2**62


def describe_limits(names: Names, configs: Configs) -> Iterator[str]:
    """Sentences about the topics in `configs`, which are as the cluster has them."""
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


def _erasure(config: Mapping[str, str]) -> str:
    """Kafka removes records only from a closed segment, so its length comes on top."""
    period = "max.compaction.lag.ms" if config.get("cleanup.policy") == "compact" else "retention.ms"
    total = 0
    for key in (period, "segment.ms"):
        if key not in config:
            return f"at a time that the service decides, since it shows no {key}"
        if not 0 <= int(config[key]) < _NEVER:
            return f"by no deadline, since {key} is unlimited"
        total += int(config[key])
    hours = total / HOUR_MS
    return f"within {hours / 24:.3g} days" if hours >= 48 else f"within {hours:.3g} h"
