"""What a processor is given."""

import copy
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, SupportsIndex

from msgspec import Struct
from msgspec.structs import replace

from ctxstream.processors.formats.base import Format
from ctxstream.processors.messages.message import Message
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.state.agent import AgentState

_MOST_NUMBERED = 20_000


class Placeholders:
    """Numbers values in the order in which they are first masked, so a placeholder says nothing about its value."""

    def __init__(self, digests: tuple[str, ...] = ()) -> None:
        self._digests = digests
        self._numbers = {digest: number for number, digest in enumerate(digests, 1)}

    @property
    def digests(self) -> tuple[str, ...]:
        """Return a hash of each value so far, in order. The session's memory keeps them."""
        if len(self._digests) < len(self._numbers):
            self._digests = tuple(self._numbers)
        return self._digests

    def of(self, kind: str, value: str) -> str:
        """Return the value's placeholder. Once the session's table is full, new values get no number."""
        digest = hashlib.blake2b(f"{kind} {value}".encode(), digest_size=8).hexdigest()
        if len(self._numbers) < _MOST_NUMBERED:
            self._numbers.setdefault(digest, len(self._numbers) + 1)
        return f"[{kind} {self._numbers[digest]}]" if digest in self._numbers else f"[{kind}]"


class Metadata(dict[str, Any]):
    """Holds the budget, the model and the token count as attributes, and any keys that processors pass on."""

    __slots__ = ("budget", "count_tokens", "model")

    def __init__(self, count_tokens: Callable[[], int], budget: int, model: str) -> None:
        self.count_tokens, self.budget, self.model = count_tokens, budget, model

    @property
    def token_count(self) -> int:
        """Count all messages as the earlier processors left them, before compaction."""
        return self.count_tokens()


class Scope(Struct, eq=False):
    """What a transform may know besides its exchange: nothing that changes from turn to turn."""

    settings: SessionConfig
    session_id: str
    target: Format
    _placeholders: Placeholders | None = None
    counters: dict[str, int] = {}

    def placeholder(self, kind: str, value: str) -> str:
        """Return what stands for this value in the session, such as `[email 1]`. Without a table it has no number."""
        return self._placeholders.of(kind, value) if self._placeholders else f"[{kind}]"

    def count(self, what: str, times: int = 1) -> None:
        """Note something for the trace."""
        if times:
            self.counters[what] = self.counters.get(what, 0) + times


class PipelineContext(Struct):
    """What `BaseProcessor.process` and a provider's hooks are given: the run's input, and the request so far."""

    state: AgentState
    messages: list[Message]
    metadata: Metadata
    scope: Scope
    abort_reason: str | None = None
    compactors: tuple[Any, ...] = ()
    """The compactors met so far. They run after all other processors, so that the budget holds for the final text."""
    repairs_ends: bool = False
    """Whether the finished request is made to start and end on the user's side."""

    @property
    def settings(self) -> SessionConfig:
        """Return the session's settings, with the turn's overrides."""
        return self.state.settings

    @property
    def is_aborted(self) -> bool:
        """Say whether a processor has called `abort`."""
        return self.abort_reason is not None

    def abort(self, reason: str) -> "PipelineContext":
        """Skip the remaining processors, and compaction."""
        self.abort_reason = reason
        return self

    def count(self, what: str, times: int = 1) -> None:
        """Note something for the trace."""
        self.scope.count(what, times)

    def clone(self) -> "PipelineContext":
        """Return a copy that may be changed freely, down to the parts of its messages."""
        if isinstance(self.messages, MessageView) and not self.messages.copies:
            messages: list[Message] = MessageView(self.messages)
        else:
            messages = [_own_copy(one) if isinstance(one, Message) else one for one in raw(self.messages)]
        return replace(self, messages=messages, metadata=copy.copy(self.metadata))


class MessageView(list[Message]):
    """A list that a plugin may change freely. The engine's cache shares its messages, so each is copied when read."""

    def __init__(self, messages: list[Message]) -> None:
        super().__init__(raw(messages))
        self.copies: dict[int, Message] = {}

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        if isinstance(index, slice):
            return [self[one] for one in range(len(self))[index]]
        message = super().__getitem__(index)
        if isinstance(message, Message) and id(message) not in self.copies:
            self[index] = message = _own_copy(message)
            self.copies[id(message)] = message
        return message

    def __iter__(self) -> Iterator[Message]:
        return (self[index] for index, _ in enumerate(super().__iter__()))

    def __reversed__(self) -> Iterator[Message]:
        return map(self.__getitem__, reversed(range(len(self))))

    def __add__(self, other: list[Any]) -> list[Any]:
        return [*self, *other]

    def __radd__(self, other: list[Any]) -> list[Any]:
        return [*other, *self]

    def copy(self) -> list[Message]:
        return list(self)

    def pop(self, index: SupportsIndex = -1) -> Message:
        message: Message = self[index]
        del self[index]
        return message


def raw(messages: list[Message]) -> list[Message]:
    """Return the messages of a list or a view, without copying any of them."""
    return list.copy(messages)


def common_prefix(one: Sequence[object], other: Sequence[object]) -> int:
    """Count the leading items that are equal. Lists usually differ near their end, and slices compare quickly."""
    if one == other[: len(one)]:
        return len(one)
    length, step = min(len(one), len(other)), 4
    same = max(length - step, 0)
    while one[:same] != other[:same]:
        step *= 8
        same = max(length - step, 0)
    while same < length and one[same] == other[same]:
        same += 1
    return same


def _own_copy(message: Message) -> Message:
    calls = tuple([call.replace(extra=_copy(call.extra), native=_copy(call.native)) for call in message.tool_calls])
    content = copy.deepcopy(message.content) if type(message.content) is list else message.content
    return message.replace(content=content, tool_calls=calls, extra=_copy(message.extra), native=_copy(message.native))


def _copy(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    return copy.deepcopy(fields) if fields else {}
