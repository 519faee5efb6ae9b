"""The formats that messages are read from and requests are written in. A new one is a file and a line here."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from ctxstream.processors.formats.anthropic import Anthropic
from ctxstream.processors.formats.base import Format, InputFormat, JsonObject
from ctxstream.processors.formats.openai import OpenAIChat
from ctxstream.processors.messages.json_text import loads
from ctxstream.processors.messages.message import Message
from ctxstream.processors.messages.stored import StoredMessage
from ctxstream.processors.settings.session import SessionConfig

__all__ = ["FORMATS", "count_request", "format_for", "format_of", "read"]

FORMATS: dict[str, type[Format]] = {"anthropic": Anthropic, "openai": OpenAIChat}
"""By name, in the order in which they are recognized."""


def format_of(fields: JsonObject) -> type[InputFormat]:
    """The format that a message is in."""
    return next((one for one in FORMATS.values() if one.recognizes(fields)), OpenAIChat)


def read(stored: StoredMessage) -> list[Message]:
    """A stored message as processors see it. One that holds several tool results gives several messages."""
    fields = loads(stored.body)
    return format_of(fields).read(fields, stored.origin(fields))


def format_for(settings: SessionConfig) -> Format:
    """The format that these settings ask requests to be in."""
    return FORMATS[settings.target](settings)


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
