"""A session's own settings under today's configuration, which may have lost the profile or pipeline that they name."""

import hashlib
from collections.abc import Mapping

from msgspec import Struct

from ctxstream.processors.engine.plan import policy_checksum
from ctxstream.processors.errors import ConfigError
from ctxstream.processors.messages.json_text import dumps, loads
from ctxstream.processors.plugin.base import applies
from ctxstream.processors.plugin.composition import flattened
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.state.memory import Memory
from ctxstream.processors.transforms.redact import RedactionProcessor
from ctxstream.streams.config import Configuration

Masks = tuple[str, ...]
"""What is redacted: `secrets`, a checksum for each pattern, and the class of each plugin that redacts."""


class Resolved(Struct, frozen=True):
    """The settings in force for a session, and how they came about."""

    settings: SessionConfig
    usable: bytes
    """The session's own settings, less those that are `removed`."""
    removed: Mapping[str, str]
    """`profile` or `pipeline`, with the name that the configuration no longer has."""
    masks: Masks | None
    """None if the session names no profile or pipeline, and so can lose none."""


def resolve(session_id: str, stored: bytes, config: Configuration) -> Resolved:
    """What was removed stays stored, so the session returns to it if the operator restores it."""
    chosen = loads(stored)
    removed = config.unknown_choices(chosen)
    usable = dumps({name: value for name, value in chosen.items() if name not in removed}) if removed else stored
    settings = config.settings(usable, session_id=session_id)
    has_chosen = "profile" in chosen or "pipeline" in chosen
    return Resolved(settings, usable, removed, _masks(settings, config) if has_chosen else None)


def require_no_weaker_redaction(fallback: Resolved, earlier: Masks | None, memory: Memory) -> None:
    """Raises `ConfigError` unless the fallback masks all that was masked `earlier`, before the removal."""
    if earlier is None and ("profile" not in fallback.removed or _asked_for_no_more(memory, fallback.settings)):
        earlier = _asked_for(fallback.settings)
    if earlier is None or not set(earlier) <= set(fallback.masks or ()):
        setting, name = next(iter(fallback.removed.items()))
        raise ConfigError(
            f"{setting}: {name} was removed from the configuration, and the default "
            f"{'may' if earlier is None else 'would'} redact less; restore it, or choose another in settings"
        )


def _masks(settings: SessionConfig, config: Configuration) -> Masks:
    found = set[str]()
    for processor in flattened(config.engines[settings.pipeline].processors):
        if processor.redacts and applies(processor, settings):
            if isinstance(processor, RedactionProcessor):
                found.update(_asked_for(settings))
            if type(processor) is not RedactionProcessor:
                found.add(type(processor).__name__)
    return tuple(sorted(found))


def _asked_for(settings: SessionConfig) -> Masks:
    patterns = tuple(hashlib.sha256(pattern.encode()).hexdigest()[:12] for pattern in settings.redact_patterns)
    return ("secrets", *patterns) if settings.redact else patterns


def _asked_for_no_more(memory: Memory, fallback: SessionConfig) -> bool:
    """0.1.0 stored no masks. But the checksum that it stored with a request is blank if nothing was to be redacted."""
    return bool(memory.budget) and memory.policy in ("", policy_checksum(fallback))
