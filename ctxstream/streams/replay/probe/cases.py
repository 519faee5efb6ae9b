"""The requests that a probe asks about, and the sample that holds them."""

import hashlib
from typing import NamedTuple

import orjson

from ctxstream.processors.engine.result import ContextResult
from ctxstream.processors.state.agent import AgentState


class Request(NamedTuple):
    """A request as JSON, and its size in tokens."""

    body: bytes
    tokens: int

    @classmethod
    def of(cls, result: ContextResult) -> "Request":
        """The request that the engine built."""
        return cls(result.request_json, result.tokens.context)


class Call(NamedTuple):
    """A tool call. `arguments` is text, usually a JSON object."""

    name: str
    arguments: str


class Case(NamedTuple):
    """One turn's request under each side, and what should answer it: the recorded `calls`, or a question's `answer`."""

    session_id: str
    turn_id: str
    requests: tuple[Request, ...]
    state: AgentState
    """What the first side's request was built from."""
    history_tokens: int
    calls: tuple[Call, ...] = ()
    question: str = ""
    answer: str = ""


class Sample:
    """The `size` cases whose ids hash lowest.

    So the choice does not depend on order or on how sessions were dealt out, and a larger sample holds a smaller one.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.left_out: set[str] = set()
        """The kinds of request that could not be used."""
        self._cases: dict[bytes, Case] = {}
        self._highest: bytes | None = None

    @property
    def cases(self) -> list[Case]:
        """By session, so that a provider's prompt cache can serve one after another."""
        return sorted(self._cases.values(), key=lambda case: (case.session_id, len(case.state.history), case.turn_id))

    def admits(self, session_id: str, turn_id: str) -> bool:
        """Whether a case for this turn would be kept, for now."""
        return self._highest is None or _rank(session_id, turn_id) <= self._highest

    def add(self, case: Case) -> None:
        """Offer a case. It replaces an earlier one for the same turn."""
        self._cases[_rank(case.session_id, case.turn_id)] = case
        if len(self._cases) > self.size:
            del self._cases[max(self._cases)]
        self._highest = max(self._cases) if len(self._cases) == self.size else None

    def forget(self, session_id: str) -> None:
        """Drop a session's cases."""
        self._cases = {rank: case for rank, case in self._cases.items() if case.session_id != session_id}
        if len(self._cases) < self.size:
            self._highest = None

    def merge(self, other: "Sample") -> None:
        """Take in another shard's sample."""
        self.left_out |= other.left_out
        for case in other.cases:
            self.add(case)


def is_compacted(result: ContextResult) -> bool:
    """Whether the request lacks any of its history."""
    return result.summary is not None or result.tokens.context < result.tokens.history


def _rank(session_id: str, turn_id: str) -> bytes:
    return hashlib.blake2b(orjson.dumps([session_id, turn_id]), digest_size=16).digest()
