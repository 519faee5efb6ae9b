"""What is left of a session that has expired or was forgotten, and how long it is left."""

import math

from ctxstream.processors.messages.json_text import json_to_keep, loads
from ctxstream.processors.plugin.base import flattened
from ctxstream.processors.transforms.redact import RedactionProcessor
from ctxstream.streams.config import Configuration, ServiceConfig
from ctxstream.streams.config.service import DAY_SECONDS

OUTLAST_EXPIRY = ("pipeline", "profile", "redact", "redact_personal")
"""An expired session keeps these settings, so that a backfill is masked and limited as the session was."""


def settings_after_expiry(settings: bytes, config: Configuration) -> bytes:
    """`plugin_options` are kept only where a plugin masks, since they may tell it what to mask."""
    processors = (one for engine in config.engines.values() for one in flattened(engine.processors))
    has_masking_plugin = any(one.redacts and type(one) is not RedactionProcessor for one in processors)
    kept = (*OUTLAST_EXPIRY, "plugin_options") if has_masking_plugin else OUTLAST_EXPIRY
    return json_to_keep({name: value for name, value in loads(settings).items() if name in kept})


def seconds_allowed(ended: str | None, resends: bool, service: ServiceConfig) -> float:
    """Return how long a live session may be idle before it expires, or an ended one is kept before it is purged."""
    window, hours = service.window, service.kafka.retention_hours
    if not ended:
        return window.idle_seconds
    if ended == "expired":
        return window.ended_seconds if resends else window.expired_seconds or math.inf
    # Erased text is hidden by this mark or by the record on `summary-requests`, so one of them must outlast the text.
    text_hours = max(hours.turns, hours.session_log, hours.dead_letters)
    needed = text_hours * 3600 + DAY_SECONDS if text_hours > hours.summary_requests else 0
    return max(window.ended_seconds, needed)
