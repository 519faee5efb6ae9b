"""What a processor is given."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from ctxstream.processors.formats.base import Format
from ctxstream.processors.messages.message import Message
from ctxstream.processors.plugin.view import independent_copy
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.state.agent import AgentState


class Metadata(dict[str, Any]):
    """Three facts as attributes, and open keys through which processors talk."""

    __slots__ = ("budget", "count_tokens", "model")

    def __init__(self, count_tokens: Callable[[], int], budget: int, model: str) -> None:
        self.count_tokens, self.budget, self.model = count_tokens, budget, model

    @property
    def token_count(self) -> int:
        """Of all messages as the earlier processors left them, before compaction."""
        return self.count_tokens()

    @token_count.setter
    def token_count(self, tokens: int) -> None:
        self.count_tokens = lambda: tokens

    def clone(self) -> "Metadata":
        clone = Metadata(self.count_tokens, self.budget, self.model)
        clone.update(self)
        return clone


class Scope:
    """What a transform may know besides its exchange: nothing that changes from turn to turn."""

    __slots__ = ("counters", "session_id", "settings", "target")

    def __init__(self, settings: SessionConfig, session_id: str, target: Format) -> None:
        self.settings = settings
        self.session_id = session_id
        self.target = target
        self.counters: dict[str, int] = {}

    def count(self, what: str, times: int = 1) -> None:
        """Note something for the trace."""
        if times:
            self.counters[what] = self.counters.get(what, 0) + times


@dataclass(slots=True)
class PipelineContext:
    """What `BaseProcessor.process` and a provider's hooks are given: the run's input, and the request so far."""

    state: AgentState
    messages: list[Message]
    metadata: Metadata
    scope: Scope
    abort_reason: str | None = None
    compactors: tuple[Any, ...] = field(default=(), repr=False)
    """Those met so far. They run when all other processors have, so that the budget holds for the final text."""
    repairs_ends: bool = field(default=False, repr=False)
    """Whether the finished request is made to start and end on the user's side."""

    @property
    def settings(self) -> SessionConfig:
        """The session's settings, with the turn's overrides."""
        return self.state.settings

    @property
    def is_aborted(self) -> bool:
        """Whether a processor has called `abort`."""
        return self.abort_reason is not None

    def abort(self, reason: str) -> "PipelineContext":
        """Skip the remaining processors, and compaction."""
        self.abort_reason = reason
        return self

    def count(self, what: str, times: int = 1) -> None:
        """Note something for the trace."""
        self.scope.count(what, times)

    def clone(self) -> "PipelineContext":
        """A copy that may be changed freely, down to the parts of its messages."""
        return replace(self, messages=independent_copy(self.messages), metadata=self.metadata.clone())
