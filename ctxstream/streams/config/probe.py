"""The `[probe]` section: the model that `replay --probe` asks, and what it may spend."""

from typing import Literal

from pydantic import Field, JsonValue, field_validator

from ctxstream.streams.config.endpoint import EndpointConfig

_BUILT_BY_PROBE = {
    *("model", "messages", "system", "input", "instructions", "tools", "stream", "n"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens"),
}


class ProbeConfig(EndpointConfig):
    request_params: dict[str, JsonValue] = Field(default_factory=dict)
    """Added to each call, such as `temperature`. They win over the request's own."""
    max_output_tokens: int = Field(2048, gt=0)
    """The cap on an answer, reasoning included. It replaces the request's own."""
    max_tokens_field: Literal["max_completion_tokens", "max_tokens"] = "max_completion_tokens"
    """What the `openai` API calls that cap. Older compatible servers know only `max_tokens`."""
    context_window: int | None = Field(None, gt=0)
    """Decides which whole histories are sent. Unset: the model's, from the table of models."""
    question_suffix: str = "Answer in a few words."
    """Follows a question from `qa`, since a long answer scores low even if it is right."""

    max_total_tokens: int = Field(1_000_000, ge=0)
    """The most that one run may spend, input and output together."""
    concurrency: int = Field(4, ge=1)
    timeout_seconds: float = Field(120, gt=0)
    max_attempts: int = Field(4, ge=1, le=100)

    @field_validator("request_params")
    @classmethod
    def _check_request_params(cls, params: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if taken := sorted(_BUILT_BY_PROBE & params.keys()):
            raise ValueError(f"{', '.join(taken)} cannot be passed through, since the probe builds that part")
        return params
