"""What a processor is given."""

import copy
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ctxstream.processors.formats.base import Format
from ctxstream.processors.messages.message import Message
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.state.agent import AgentState

if TYPE_CHECKING:
    from ctxstream.processors.plugin.base import Compactor


class Metadata(dict[str, Any]):
    """Three facts as attributes, and open keys through which processors talk."""

    __slots__ = ("budget", "model", "token_count")

    def __init__(self, token_count: int, budget: int, model: str) -> None:
        self.token_count = token_count
        """Of the messages as they stand, before compaction."""
        self.budget = budget
        self.model = model

    def clone(self) -> "Metadata":
        clone = Metadata(self.token_count, self.budget, self.model)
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
    state: AgentState
    messages: list[Message]
    metadata: Metadata
    scope: Scope
    abort_reason: str | None = None
    compactors: tuple["Compactor", ...] = field(default=(), repr=False)
    """Those met so far. They run when all other processors have, so that the budget holds for the final text."""
    repairs_ends: bool = field(default=False, repr=False)
    """Whether the finished request is made to start and end on the user's side."""

    @property
    def settings(self) -> SessionConfig:
        return self.state.settings

    @property
    def is_aborted(self) -> bool:
        return self.abort_reason is not None

    def abort(self, reason: str) -> "PipelineContext":
        """Skip the remaining processors."""
        self.abort_reason = reason
        return self

    def count(self, what: str, times: int = 1) -> None:
        """Note something for the trace."""
        self.scope.count(what, times)

    def clone(self) -> "PipelineContext":
        """A copy that may be changed freely, down to the parts of its messages."""
        clone = copy.copy(self)
        clone.messages = [_own_copy(message) for message in self.messages]
        clone.metadata = self.metadata.clone()
        return clone


def _own_copy(message: Message) -> Message:
    if not message.extra and not isinstance(message.content, list):
        return message
    return message.replace(content=copy.deepcopy(message.content), extra=copy.deepcopy(message.extra))
