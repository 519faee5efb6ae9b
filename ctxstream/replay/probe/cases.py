"""Find, while sessions play, the compacted requests whose right answer is known, and keep a sample of them."""

import hashlib
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from ctxstream.processors import AgentState, ContextResult, History
from ctxstream.processors.formats import read
from ctxstream.processors.messages.json_text import dumps
from ctxstream.replay.plan import Plan
from ctxstream.replay.player import Player
from ctxstream.streams.records.events import TurnEvent
from ctxstream.streams.session import Session
from ctxstream.streams.session.ops import Change
from ctxstream.streams.session.outputs import Outputs

SCORES = {"next_call_agreement": "Same next call", "next_tool_agreement": "Same next tool", "answer_f1": "Answer F1"}
SIDES = ("new", "against", "whole")
Marks = Mapping[str, Mapping[str, float]]
"""Each side that answered a case has its scores, by name."""


class BuiltRequest(NamedTuple):
    body: bytes
    tokens: int


class ToolUse(NamedTuple):
    name: str
    arguments: str


class ProbeAnswer(NamedTuple):
    text: str
    calls: tuple[ToolUse, ...] = ()
    cut_off: bool = False


class Case(NamedTuple):
    """A case holds one turn's request under each side, and the recorded `calls` or the `answer` that it should get."""

    session_id: str
    turn_id: str
    requests: tuple[BuiltRequest, ...]
    state: AgentState
    """The first side's request was built from this."""
    history_tokens: int
    calls: tuple[ToolUse, ...] = ()
    question: str = ""
    answer: str = ""


class Judged(NamedTuple):
    case: Case
    answers: Mapping[str, ProbeAnswer]
    marks: Marks


class Sample:
    """A sample finds cases in the turns that are played, and keeps the `size` of them whose ids hash lowest.

    So the choice does not depend on order or on how sessions were dealt out, and a larger sample holds a smaller one.
    """

    def __init__(self, plan: Plan) -> None:
        self.size, self._api = plan.probe, probe.api if (probe := plan.sides[0].config.service.probe) else None
        self.left_out: set[str] = set()
        """These kinds of request could not be used."""
        self._cases: dict[bytes, Case] = {}
        self._highest = b""

    @property
    def cases(self) -> list[Case]:
        """Cases are sorted by session, so that a provider's prompt cache can serve one after another."""
        return sorted(self._cases.values(), key=lambda case: (case.session_id, len(case.state.history), case.turn_id))

    def follow(
        self, waiting: Case | None, event: TurnEvent, session: Session, results: Sequence[Outputs]
    ) -> Case | None:
        """Take in a turn that was played. Returns the case that waits for its recorded answer: pass it in next time."""
        if results[0].ended == "forgotten":
            self._cases = {rank: case for rank, case in self._cases.items() if case.session_id != session.id}
            return None
        if waiting and not self._find_calls(waiting, session.history):
            waiting = None
        if any(outputs.result for outputs in results):
            return self._case(event, session, results) if self._admits(session.id, event.turn_id) else None
        return waiting

    async def ask(self, event: TurnEvent, answer: str, players: Sequence[Player]) -> None:
        """Put a question to copies of the session, so that no request holds another question."""
        if not self._admits(event.session_id, event.turn_id):
            return
        played = [await player.try_out(event) for player in players]
        if case := self._case(event, played[0][0], [outputs for _, outputs in played]):
            self._add(case._replace(question=event.fields["message"]["content"], answer=answer))

    def merge(self, other: "Sample") -> None:
        self.left_out |= other.left_out
        for case in other.cases:
            self._add(case)

    def _admits(self, session_id: str, turn_id: str) -> bool:
        return len(self._cases) < self.size or _rank(session_id, turn_id) <= self._highest

    def _add(self, case: Case) -> None:
        self._cases[_rank(case.session_id, case.turn_id)] = case
        if len(self._cases) > self.size:
            del self._cases[max(self._cases)]
        self._highest = max(self._cases)

    def _case(self, event: TurnEvent, session: Session, outputs: Sequence[Outputs]) -> Case | None:
        results = [one.result for one in outputs if one.result]
        if not any(map(is_compacted, results)):
            return None
        if len(results) < len(outputs):
            self.left_out.add("turns that only one side answered with a request")
            return None
        if others := {result.settings.target for result in results} - {self._api}:
            self.left_out |= {f"requests for the target {name}, as probe.api is {self._api}" for name in others}
            return None
        state = Change(session, session.offset).agent_state(results[0].settings)
        requests = tuple(BuiltRequest(result.request_json, result.tokens.context) for result in results)
        return Case(session.id, event.turn_id, requests, state, results[0].tokens.history)

    def _find_calls(self, case: Case, history: History) -> bool:
        """Returns whether the recorded answer may go on: in some formats it is several messages."""
        if (added := history.added_since(case.state.history)) is None:
            return False
        messages = [message for stored in added for message in read(stored)]
        answer = list(takewhile(lambda message: message.role == "assistant", messages))
        calls = tuple(ToolUse(call.name, call.arguments) for message in answer for call in message.tool_calls)
        if calls and case.state.settings.tools:
            self._add(case._replace(calls=calls))
        elif calls:
            self.left_out.add("requests that define no tools, though a call was recorded after them")
        return len(answer) == len(messages)


def is_compacted(result: ContextResult) -> bool:
    return result.summary is not None or result.tokens.context < result.tokens.history


def _rank(session_id: str, turn_id: str) -> bytes:
    return hashlib.blake2b(dumps([session_id, turn_id]), digest_size=16).digest()
