"""The formats that requests are written in. A new one is a file and a line here, and one in `reading`."""

from functools import lru_cache

from ctxstream.processors.formats.anthropic import Anthropic
from ctxstream.processors.formats.base import Format
from ctxstream.processors.formats.bedrock import Bedrock
from ctxstream.processors.formats.gemini import Gemini
from ctxstream.processors.formats.openai import OpenAIChat
from ctxstream.processors.formats.openai_responses import OpenAIResponses
from ctxstream.processors.formats.reading import read
from ctxstream.processors.settings.session import SessionConfig

__all__ = ["FORMATS", "format_for", "plain_format", "read"]

FORMATS: dict[str, type[Format]] = {one.name: one for one in (OpenAIChat, OpenAIResponses, Anthropic, Gemini, Bedrock)}


def format_for(settings: SessionConfig) -> Format:
    return FORMATS[settings.target](settings)


@lru_cache
def plain_format(target: str) -> Format:
    """Return the target's format for its default model, with no safety factor."""
    return format_for(SessionConfig.parse({"target": target, "token_safety_factor": 1}))
