"""What a session's model can do and take, given the session's settings."""

import re
from datetime import date
from typing import Any

from ctxstream.processors.settings.known_models import ModelFacts, look_up
from ctxstream.processors.settings.session import SessionConfig

CACHE_LIFE_MS = 300_000
"""Providers drop a cached prompt that has not been used for this long."""
DEFAULT_OUTPUT_TOKENS = 4096
_SHUTDOWN_NOTICE_DAYS = 90

_HOLD_A_CAP = ("config", "generationConfig", "generation_config", "inferenceConfig")


def model_facts(settings: SessionConfig) -> ModelFacts:
    chosen = settings.supports_tools, settings.supports_vision, settings.token_safety_factor
    return look_up(settings.model, settings.models, settings.tokenizer, chosen)


def input_budget(settings: SessionConfig, context_window: int | None = None) -> int:
    """Lower `max_context_tokens` to what the model accepts. `context_window` replaces the known one."""
    model = model_facts(settings)
    budget = min(settings.max_context_tokens, model.max_input_tokens or settings.max_context_tokens)
    if window := context_window or model.context_window:
        output = output_cap(settings)
        budget = min(budget, max(window - (output or min(DEFAULT_OUTPUT_TOKENS, window // 8)), 1))
    return budget


def output_cap(settings: SessionConfig) -> int | None:
    """Return the most output that the request asks for. Claude's thinking budget must be below it, so may add to it."""
    if not (params := settings.request_params):
        return settings.max_output_tokens
    if (cap := _requested_output(params)) == 0:
        return 0  # Such a request only warms the prompt cache.
    cap = cap or settings.max_output_tokens
    match params.get("additionalModelRequestFields", params):
        case {"thinking": {"budget_tokens": int(thinking)}} if thinking >= (cap or DEFAULT_OUTPUT_TOKENS):
            return thinking + (cap or DEFAULT_OUTPUT_TOKENS)
    return cap


def shutdown_warning(settings: SessionConfig, today: date) -> str | None:
    model = model_facts(settings)
    if (day := model.shutdown_date) is None or (day - today).days > _SHUTDOWN_NOTICE_DAYS:
        return None
    return f"the model {model.name} {'shuts down' if day > today else 'was due to shut down'} on {day}"


def _requested_output(params: dict[str, Any]) -> int | None:
    """Find the output cap in `request_params`, under any target's name for it."""
    for name, value in params.items():
        if isinstance(value, dict) and name in _HOLD_A_CAP and (cap := _requested_output(value)) is not None:
            return cap
        if type(value) is int and re.fullmatch(r"max_?(completion|output)?_?tokens", name.lower()):
            return value
    return None
