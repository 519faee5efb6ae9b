"""Find, while sessions play, the compacted requests whose right answer is known."""

from collections.abc import Sequence
from itertools import takewhile

from ctxstream.processors.formats import read
from ctxstream.processors.state.history import History
from ctxstream.streams.records.events import TurnEvent
from ctxstream.streams.replay.plan import Plan
from ctxstream.streams.replay.player import Player
from ctxstream.streams.replay.probe.cases import Call, Case, Request, Sample, is_compacted
from ctxstream.streams.session import Session
from ctxstream.streams.session.answering import agent_state
from ctxstream.streams.session.change import Change
from ctxstream.streams.session.outputs import Outputs


class Sampler:
    """Fills one shard's sample."""

    def __init__(self, plan: Plan, sample: Sample) -> None:
        self._sides, self._sample = plan.sides, sample
        self._api = probe.api if (probe := plan.sides[0].config.service.probe) else None

    def follow(
        self, waiting: Case | None, event: TurnEvent, session: Session, results: Sequence[Outputs]
    ) -> Case | None:
        """Take in a turn that was played. Returns the case that waits for its recorded answer: pass it in next time."""
        if results[0].ended == "forgotten":
            self._sample.forget(session.id)
            return None
        if waiting and not self._find_calls(waiting, session.history):
            waiting = None
        if any(outputs.result for outputs in results):
            return self._case(event, session, results) if self._sample.admits(session.id, event.turn_id) else None
        return waiting

    async def ask(self, event: TurnEvent, answer: str, players: Sequence[Player]) -> None:
        """Put a question to copies of the session, so that no request holds another question."""
        if not self._sample.admits(event.session_id, event.turn_id):
            return
        played = [await player.try_out(event, side.config) for player, side in zip(players, self._sides, strict=True)]
        if case := self._case(event, played[0][0], [outputs for _, outputs in played]):
            self._sample.add(case._replace(question=event.fields["message"]["content"], answer=answer))

    def _case(self, event: TurnEvent, session: Session, outputs: Sequence[Outputs]) -> Case | None:
        results = [one.result for one in outputs if one.result]
        if not any(map(is_compacted, results)):
            return None
        if len(results) < len(outputs):
            self._sample.left_out.add("turns that only one side answered with a request")
            return None
        if others := {result.settings.target for result in results} - {self._api}:
            self._sample.left_out.update(
                f"requests for the target {name}, as probe.api is {self._api}" for name in others
            )
            return None
        state = agent_state(Change(session, session.offset), results[0].settings, None)
        return Case(session.id, event.turn_id, tuple(map(Request.of, results)), state, results[0].tokens.history)

    def _find_calls(self, case: Case, history: History) -> bool:
        """Returns whether the recorded answer may go on: in some formats it is several messages."""
        if (added := history.added_since(case.state.history)) is None:
            return False
        messages = [message for stored in added for message in read(stored)]
        answer = list(takewhile(lambda message: message.role == "assistant", messages))
        calls = tuple(Call(call.name, call.arguments) for message in answer for call in message.tool_calls)
        if calls and case.state.settings.tools:
            self._sample.add(case._replace(calls=calls))
        elif calls:
            self._sample.left_out.add("requests that define no tools, though a call was recorded after them")
        return len(answer) == len(messages)
