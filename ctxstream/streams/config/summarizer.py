"""The `[summarizer]` section: one LLM endpoint and its limits."""

from typing import Literal

from pydantic import Field

from ctxstream.processors.validation import StrictModel


class SummarizerConfig(StrictModel):
    api: Literal["openai", "anthropic"] = "openai"
    base_url: str | None = None
    model: str
    api_key_env: str | None = None
    """The name of the environment variable that holds the key."""
    deadline_seconds: float = Field(120, gt=0)
    """How long after a request its session stops waiting, and the worker stops trying."""
