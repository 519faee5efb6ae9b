"""Request formats."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from ctxstream.processors.formats.anthropic import Anthropic
from ctxstream.processors.formats.base import Format
from ctxstream.processors.formats.openai import OpenAIChat
from ctxstream.processors.settings.session import SessionConfig

__all__ = ["count_request", "format_for"]

_FORMATS: dict[str, type[Format]] = {"openai": OpenAIChat, "anthropic": Anthropic}


def format_for(settings: SessionConfig) -> Format:
    return _FORMATS[settings.target](settings)


def count_request(request: Mapping[str, Any], target: str = "openai") -> int:
    """Count a finished request afresh in `o200k_base`, with no safety factor."""
    tools = request.get("tools")
    if tools and target == "anthropic":
        functions = [{"parameters": tool.get("input_schema"), **tool} for tool in tools]
        tools = [{"type": "function", "function": function} for function in functions]
    counter = format_for(_plain_settings(target).model_copy(update={"tools": tools}))
    system = request.get("system") or []
    head = [{"type": "text", "text": system}] if isinstance(system, str) else system
    return counter.overhead + sum(map(counter.count, [*head, *request["messages"]]))


@lru_cache
def _plain_settings(target: str) -> SessionConfig:
    return SessionConfig.parse({"target": target, "token_safety_factor": 1})
