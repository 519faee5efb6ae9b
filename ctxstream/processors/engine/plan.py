"""A pipeline under one set of settings: what runs, in which way, and for which target."""

import zlib

import orjson

from ctxstream.processors.formats import format_for
from ctxstream.processors.plugin.base import BaseProcessor, BaseProvider, Compactor, Transform
from ctxstream.processors.settings.session import SessionConfig

_ONLY_IN_THE_ENVELOPE = {"request_params", "max_output_tokens", "include_context_trace", "cache_breakpoints"}
COMPACTION_POLICY = {
    "context_compression_threshold",
    "tool_response_retention_strategy",
    "max_turns",
    "history_count",
    "enable_history_count",
    "redact",
    "redact_patterns",
}
"""A change to one of these undoes earlier compaction, as a larger budget does."""


class Plan:
    def __init__(self, pipeline: tuple[BaseProcessor, ...], settings: SessionConfig) -> None:
        self.pipeline = pipeline
        self.target = format_for(settings)
        self.active = [processor for processor in pipeline if applies(processor, settings)]
        self.skipped = tuple(processor.name for processor in pipeline if processor not in self.active)
        self.providers = [processor for processor in self.active if isinstance(processor, BaseProvider)]
        self.transforms = [processor for processor in self.active if isinstance(processor, Transform)]
        self.compactors = tuple(processor for processor in self.active if isinstance(processor, Compactor))
        self.is_incremental = all(map(_is_incremental, self.active))
        policy = settings.model_dump(mode="json", include=COMPACTION_POLICY, exclude_defaults=True)
        self.policy = f"{zlib.crc32(orjson.dumps(policy, option=orjson.OPT_SORT_KEYS)):08x}" if policy else ""


def plan_key(settings: SessionConfig) -> str:
    """Equal for settings under which every message renders the same."""
    return settings.model_dump_json(exclude=_ONLY_IN_THE_ENVELOPE, exclude_defaults=True)


def applies(processor: BaseProcessor, settings: SessionConfig) -> bool:
    try:
        return processor.applies(settings)
    except Exception as error:
        raise processor.failure(error) from error


def _is_incremental(processor: BaseProcessor) -> bool:
    if isinstance(processor, Compactor):
        return True
    if processor.on_error == "skip":
        return False  # Skipping must undo the processor's work on every message, not only on the new ones.
    if isinstance(processor, BaseProvider):
        overrides_process = type(processor).process is not BaseProvider.process
        return not (
            processor.reads_messages or processor.joins_any_system_message or processor.is_async or overrides_process
        )
    return isinstance(processor, Transform)
