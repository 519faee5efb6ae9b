"""Resolve a session's settings under today's configuration, which may have lost their profile or pipeline."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple, get_args

from msgspec import Struct

from ctxstream.processors import ConfigError, Memory, RedactionProcessor, SessionConfig
from ctxstream.processors.engine.masking import Masking
from ctxstream.processors.engine.plan import COMPACTION_POLICY, policy_checksum
from ctxstream.processors.messages.json_text import dumps, json_to_keep, loads
from ctxstream.processors.plugin.base import flattened
from ctxstream.processors.settings.models import input_budget
from ctxstream.processors.settings.session import PersonalKind
from ctxstream.streams.config import Configuration
from ctxstream.streams.records.wire import Refusal, caller_of

Masks = tuple[str, ...]
"""Masks list what is redacted: `secrets`, personal kinds, a checksum for each pattern, and each plugin's class."""
OUTLAST_EXPIRY = ("pipeline", "profile", "redact", "redact_personal")
"""An expired session keeps these settings, so that a backfill is masked and limited as the session was."""

_MAX_BYTES = 2 * 2**20
_SHAPES_COMPACTION = {*COMPACTION_POLICY, "pipeline"}
_MAY_MASK_LESS = {"pipeline", "redact", "redact_personal"}


class Variant(NamedTuple):
    """A variant names the profile and the pipeline under which a turn was answered."""

    profile: str
    pipeline: str

    @classmethod
    def of(cls, settings: SessionConfig) -> "Variant":
        return cls(settings.profile or "default", settings.pipeline)


class Resolved(Struct, frozen=True):
    """These are the settings in force for a session or a turn, with all that each turn needs to know about them."""

    settings: SessionConfig
    variant: Variant
    summary_wait_ms: int | None
    usable: bytes
    """These are the session's own settings, except any that are `removed` or mask less than the operator does."""
    removed: Mapping[str, str]
    """This maps `profile` or `pipeline` to the name that the configuration no longer has."""
    masks: Masks | None
    """It is None if the session names no profile or pipeline, and so can lose none."""
    overrides_compaction: bool = False
    """An override of the budget or the policy is for one reply alone, and so is the compaction that it causes."""


def resolve(session_id: str, stored: bytes, config: Configuration) -> Resolved:
    """What was removed stays stored, so the session returns to it if the operator restores it."""
    chosen = loads(stored)
    removed = config.unknown_choices(chosen)
    if config.assigned_profile(session_id):
        removed.pop("profile", None)
    elif caller_of(session_id) and chosen.get("profile") in config.service.gateway.profiles.values():
        removed["profile"] = chosen["profile"]  # It has since become another caller's.
    usable = dumps({name: one for name, one in chosen.items() if name not in removed}) if removed else stored
    settings = config.settings(usable, session_id=session_id)
    if chosen.keys() & _MAY_MASK_LESS and (needed := _operators_masking(session_id, settings, config)):
        usable = dumps(loads(usable) | needed)
        settings = config.settings(usable, session_id=session_id)
    masks = masks_of(settings, config) if "profile" in chosen or "pipeline" in chosen else None
    return Resolved(settings, Variant.of(settings), _summary_wait_ms(settings, config), usable, removed, masks)


def overridden(session_id: str, lasting: Resolved, overrides: Mapping[str, Any], config: Configuration) -> Resolved:
    """Return the settings for one reply. Raises `ConfigError` for overrides that a turn may not make."""
    profile = loads(lasting.usable).get("profile")
    config.check_change("overrides", overrides, profile, overrides.get("profile", profile), session_id)
    usual, settings = lasting.settings, config.settings(lasting.usable, overrides, session_id)
    require_no_weaker_change("overrides", masks_of(usual, config), settings, config)
    differs = input_budget(settings) != input_budget(usual) or any(
        getattr(settings, name) != getattr(usual, name) for name in _SHAPES_COMPACTION
    )
    wait_ms = None if differs else _summary_wait_ms(settings, config)
    return Resolved(settings, Variant.of(settings), wait_ms, lasting.usable, lasting.removed, lasting.masks, differs)


def merged(session_id: str, settings: bytes, update: Mapping[str, Any], config: Configuration) -> bytes:
    """Return a session's own settings after a turn's update. Raises `ConfigError` or `Refusal`."""
    stored = loads(settings)
    chosen = {name: value for name, value in sorted((stored | update).items()) if value is not None}
    config.check_change("settings", update, stored.get("profile"), chosen.get("profile"), session_id)
    for setting, name in config.unknown_choices(update).items():
        if name != stored.get(setting):  # Many backends repeat their settings with every turn, even a removed one.
            config.require_choice(setting, name)
    if len(encoded := json_to_keep(chosen)) > _MAX_BYTES:
        raise Refusal("too_large", f"settings: {len(encoded)} bytes in all; the limit is {_MAX_BYTES}")
    return encoded


def after_expiry(settings: bytes, config: Configuration) -> bytes:
    """`plugin_options` are kept only where a plugin masks, since they may tell it what to mask."""
    processors = (one for engine in config.engines.values() for one in flattened(engine.processors))
    has_masking_plugin = any(one.redacts and type(one) is not RedactionProcessor for one in processors)
    kept = (*OUTLAST_EXPIRY, "plugin_options") if has_masking_plugin else OUTLAST_EXPIRY
    return json_to_keep({name: value for name, value in loads(settings).items() if name in kept})


def _summary_wait_ms(settings: SessionConfig, config: Configuration) -> int | None:
    summarizer = config.service.summarizer_for(settings.profile)
    return int(summarizer.deadline_seconds * 1000) if summarizer else None


def _operators_masking(session_id: str, settings: SessionConfig, config: Configuration) -> dict[str, object]:
    """Return the operator's settings that mask more than the session's own, which may be older than that masking."""
    operators = config.settings(dumps({"profile": settings.profile}), session_id=session_id)
    lost = set(masks_of(operators, config)) - set(masks_of(settings, config))
    needed: dict[str, object] = {"redact": True} if "secrets" in lost else {}
    if kinds := lost.intersection(operators.redact_personal):
        needed["redact_personal"] = [*settings.redact_personal, *sorted(kinds)]
    return needed | ({"pipeline": operators.pipeline} if lost - {"secrets", *kinds} else {})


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


def require_no_weaker_change(field: str, before: Masks, settings: SessionConfig, config: Configuration) -> None:
    """Raises `ConfigError` unless a turn's `settings` or `overrides` leave masked all that was masked `before`."""
    if lost := set(before) - set(masks_of(settings, config)):
        kind = "a kind in redact_personal" if lost & {*get_args(PersonalKind)} else None
        what = "redact" if "secrets" in lost else kind or "a masking plugin or one of redact_patterns"
        raise ConfigError(f"{field}: a turn may tighten masking but not weaken it, and this one would turn off {what}")


def masks_of(settings: SessionConfig, config: Configuration) -> Masks:
    plugins = {type(plugin).__name__ for plugin in masking_of(settings, config).plugins}
    return tuple(sorted({*_asked_for(settings), *plugins}))


def masking_of(settings: SessionConfig, config: Configuration) -> Masking:
    return Masking(config.engines[settings.pipeline].processors, settings)


def _asked_for(settings: SessionConfig) -> Masks:
    patterns = tuple(hashlib.sha256(pattern.encode()).hexdigest()[:12] for pattern in settings.redact_patterns)
    return (*["secrets"] * settings.redact, *settings.redact_personal, *patterns)


def _asked_for_no_more(memory: Memory, fallback: SessionConfig) -> bool:
    """0.1.0 stored no masks. But the checksum that it stored with a request is blank if nothing was to be redacted."""
    return bool(memory.budget) and memory.policy.partition("+")[0] in ("", policy_checksum(fallback))
