"""What a model's name tells about it. Settings override all of it."""

import re
from functools import lru_cache
from typing import NamedTuple

from ctxstream.processors.settings.session import SessionConfig

FOREIGN_SAFETY_FACTOR = 1.25  # Anthropic puts tiktoken 15 to 20% below Claude's count.

_OPENAI = re.compile(r"(ft:)?(gpt-|chatgpt-|o\d)")
_OLD_VOCABULARY = re.compile(r"(ft:)?gpt-(3\.5|35|4(-|:|$))")
_WITHOUT_VISION = re.compile(r"gpt-3\.?5|gpt-4(-0\d+|-32k.*)?$|o[13]-mini|o1-preview|deepseek-(chat|reasoner)")
_WITHOUT_TOOLS = re.compile(r"o1-(mini|preview)")


class ModelFacts(NamedTuple):
    """What is known about one model."""

    name: str
    """In lower case, without a gateway's `vendor/` prefix."""
    is_openai: bool
    vocabulary: str
    sees_images: bool
    calls_tools: bool


@lru_cache(maxsize=256)
def facts_about(model: str) -> ModelFacts:
    """Look up a model by the name that its API takes."""
    name = model.rpartition("/")[2].lower()
    vocabulary = "cl100k_base" if _OLD_VOCABULARY.match(name) else "o200k_base"
    return ModelFacts(
        name, bool(_OPENAI.match(name)), vocabulary, not _WITHOUT_VISION.match(name), not _WITHOUT_TOOLS.match(name)
    )


def supports_tools(settings: SessionConfig) -> bool:
    """Whether the session's model can call tools."""
    return facts_about(settings.model).calls_tools if settings.supports_tools is None else settings.supports_tools


def supports_vision(settings: SessionConfig) -> bool:
    """Whether the session's model can see images."""
    return facts_about(settings.model).sees_images if settings.supports_vision is None else settings.supports_vision


def safety_factor(settings: SessionConfig, is_openai_api: bool) -> float:
    """What counts are multiplied by, to allow for a model whose tokenizer we do not have."""
    own_tokenizer = facts_about(settings.model).is_openai and is_openai_api
    return settings.token_safety_factor or (1.0 if own_tokenizer else FOREIGN_SAFETY_FACTOR)
