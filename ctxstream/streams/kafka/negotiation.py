"""Find the topic settings that a cluster allows. Managed services refuse some, and each says so in its own words."""

from collections.abc import Awaitable, Callable, Collection, Iterator
from dataclasses import replace

from ctxstream.streams.kafka.layout import TopicSpec

_USUAL_CAPS = (32 * 2**20, 20 * 2**20, 10 * 2**20, 8 * 2**20, 4 * 2**20, 2 * 2**20, 2**20, 10**6)


async def allowed_spec(
    spec: TopicSpec, required: Collection[str], accepts: Callable[[TopicSpec], Awaitable[bool]]
) -> TopicSpec:
    """`spec` with the settings that `accepts` lets through, or only the `required` if even those are refused."""
    kept = {key: value for key, value in spec.configs.items() if key in required}
    if not await accepts(replace(spec, configs=kept)):
        return replace(spec, configs=kept)
    for key in sorted(spec.configs.keys() - kept.keys()):
        for value in _values_to_try(key, spec.configs[key]):
            if await accepts(replace(spec, configs={**kept, key: value})):
                kept = {**kept, key: value}
                break
    return replace(spec, configs=kept)


def _values_to_try(key: str, wanted: str) -> Iterator[str]:
    yield wanted
    if key == "max.message.bytes":
        yield from (str(cap) for cap in _USUAL_CAPS if cap < int(wanted))
    elif key in ("segment.ms", "max.compaction.lag.ms"):
        # These have floors, and left out they are a week and for ever.
        yield from (str(days * 86_400_000) for days in (1, 7) if days * 86_400_000 > int(wanted))
