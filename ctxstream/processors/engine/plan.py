"""A pipeline under one set of settings: what runs, and for which target."""

import hashlib
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from ctxstream.processors.engine.masking import Masking
from ctxstream.processors.formats import FORMATS, format_for
from ctxstream.processors.formats.base import Format
from ctxstream.processors.messages.json_text import canonical
from ctxstream.processors.plugin.base import (
    BaseProcessor,
    BaseProvider,
    Compactor,
    Sequential,
    Transform,
    applies,
    flattened,
)
from ctxstream.processors.plugin.context import Placeholders, Scope
from ctxstream.processors.settings.session import SessionConfig, read_only
from ctxstream.processors.state.memory import Memory
from ctxstream.processors.tokens.calibration import Budget

COMPACTION_POLICY = {
    "context_compression_threshold",
    "compact_from_tokens",
    "tool_response_retention_strategy",
    "max_turns",
    "history_count",
    "enable_history_count",
    "redact",
    "redact_patterns",
    "redact_personal",
}
"""A change to one of these undoes earlier compaction, as a larger budget does."""
_ENVELOPE = {"request_params", "max_output_tokens", "include_context_trace"}
"""Settings that change no rendered message."""
_ENVELOPE_DEFAULTS = {name: SessionConfig.model_fields[name].default for name in _ENVELOPE}
_BY_EXCHANGE = (BaseProvider, Transform, Compactor)
"""A processor of these kinds does not take the whole conversation."""
_targets: WeakValueDictionary[bytes, Format] = WeakValueDictionary()
"""Sessions share a target. It is freed with the last of them, since it holds the system prompt."""


class Batch(NamedTuple):
    """Neighbouring processors of one kind, which run as one."""

    kind: type[BaseProcessor]
    """The base class whose contract they keep. The narrower that is, the more of their work can be cached."""
    processors: tuple[Any, ...]
    is_alone: bool
    """A processor runs alone if it takes the whole context, may be skipped, or is being traced or explained."""


class RunPlan:
    def __init__(
        self,
        pipeline: tuple[BaseProcessor, ...],
        incremental: bool,
        settings: SessionConfig,
        placeholders: Placeholders | None = None,
    ) -> None:
        self.pipeline, self.incremental, self.settings = pipeline, incremental, settings
        self.placeholders = placeholders
        """A plan that has them serves one session. Any other is shared by all that have its settings."""
        self.target = _shared_target(settings)
        self.budget = Budget(settings)
        self.schema_tokens = self.target.counter.scaled(self.target.costs.response_schema(settings.request_params))
        """The tokens of a response schema in `request_params`, which the shared target does not see."""
        self.masking = Masking(pipeline, settings, placeholders) or None
        self._masked: RunPlan | None = None
        applying = [one for one in pipeline if applies(one, settings)]
        self.skipped = tuple(processor.name for processor in pipeline if processor not in applying)
        self.active = self.running(applying)
        self.batches = batches(self.active, incremental, is_observed=False)
        has_plugin = any(not is_built_in(one) and isinstance(one, Transform) for one in flattened(applying))
        envelope = settings.model_dump_json(include=_ENVELOPE) if has_plugin else None
        self.key = (pipeline, self.target, envelope, placeholders)
        """Two plans have equal keys if every transform gives the same output under both."""
        self.policy = policy_checksum(settings)
        if self.masking:  # When this changes, the stored summary is masked again.
            self.policy += "+" + ",".join(type(plugin).__name__ for plugin in self.masking.plugins)

    def running(self, processors: Iterable[BaseProcessor]) -> list[BaseProcessor]:
        """Return what runs in the place of these processors under the plan's settings."""
        steps = [one for one in processors if applies(one, self.settings)]
        return [step for one in steps for step in self.masking.steps_for(one)] if self.masking else steps

    def stamped(self, memory: Memory) -> Memory:
        """Note in the memory that its decisions were made under this plan."""
        return memory._replace(budget=self.budget.tokens, policy=self.policy)

    def scope(self, session_id: str) -> Scope:
        return Scope(self.settings, session_id, self.target, self.placeholders)

    def digest(self) -> bytes | None:
        """Identify what the plan makes of an exchange, in any process. With a plugin, that cannot be known."""
        is_known = all(is_built_in(one) and _kind(one, self.incremental) in _BY_EXCHANGE for one in self.pipeline)
        if not is_known or self.placeholders:
            return None
        described = canonical([(type(one).__name__, vars(one)) for one in self.pipeline])
        return self.target.count_keys.key(self.target.settings.model_dump_json().encode() + described)

    async def masked(self, masking: Masking) -> "RunPlan":
        """Return the plan that really runs, whose settings have their text masked."""
        if self._masked is None:
            settings = read_only(await masking.settings())
            self._masked = RunPlan(self.pipeline, self.incremental, settings, self.placeholders)
        return self._masked


def policy_checksum(settings: SessionConfig) -> str:
    """Return a checksum of the settings in `COMPACTION_POLICY`. It is blank while all have their defaults."""
    policy = settings.model_dump(mode="json", include=COMPACTION_POLICY, exclude_defaults=True)
    return f"{zlib.crc32(canonical(policy)):08x}" if policy else ""


def is_built_in(processor: BaseProcessor) -> bool:
    """Say whether the processor is ours. Nothing is known about which settings any other reads."""
    return type(processor).__module__.startswith("ctxstream.processors.")


def batches(processors: Iterable[BaseProcessor], incremental: bool, is_observed: bool) -> list[Batch]:
    found: list[Batch] = []
    for processor in processors:
        kind = _kind(processor, incremental)
        is_alone = is_observed or kind not in _BY_EXCHANGE or processor.on_error == "skip"
        joins = found and found[-1].kind is kind and not (is_alone or found[-1].is_alone)
        # A batch is redone whole when one member reads the time, which must not make a slow one run on every turn.
        if joins and kind is Transform:
            joins = all(is_built_in(one) and not one.redacts for one in (found[-1].processors[-1], processor))
        found.append(Batch(kind, (*found.pop().processors, processor) if joins else (processor,), is_alone))
    return found


def _kind(processor: Any, incremental: bool) -> type[BaseProcessor]:
    process = type(processor).process
    if isinstance(processor, Compactor):
        return Compactor
    if process is Sequential.process:
        return Sequential
    if incremental and isinstance(processor, Transform):
        return Transform
    only_builds = process is BaseProvider.process and not processor.joins_any_system_message
    return BaseProvider if incremental and only_builds else BaseProcessor


def _shared_target(settings: SessionConfig) -> Format:
    read = FORMATS[settings.target].reads_params
    params = {name: value for name, value in settings.request_params.items() if name in read}
    seen = settings.model_copy(update=_ENVELOPE_DEFAULTS | {"request_params": params})
    key = hashlib.sha256(seen.model_dump_json(exclude_defaults=True).encode()).digest()
    return _targets.get(key) or _targets.setdefault(key, format_for(seen))
