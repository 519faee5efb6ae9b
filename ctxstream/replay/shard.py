"""A shard plays one process's share of the sessions."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import nullcontext
from itertools import groupby
from pathlib import Path
from typing import BinaryIO, NamedTuple

from msgspec.structs import replace

from ctxstream.processors.messages.json_text import loads
from ctxstream.processors.tokens.counter import remembering_counts
from ctxstream.replay.plan import Plan, Purpose, ReplayItem, Sink, Split
from ctxstream.replay.player import Player, SummaryAnswers
from ctxstream.replay.probe.cases import Case, Sample, Sampler
from ctxstream.replay.report.details import DetailStore, PlayedSide, SessionDetails
from ctxstream.replay.scores import Scorer
from ctxstream.replay.scores.turn import ScoredTurn
from ctxstream.replay.scratch import SpillingCache
from ctxstream.replay.totals import SideTotals, Totals, merge_sides
from ctxstream.streams.records.events import Event, RejectedEvent, TurnEvent
from ctxstream.streams.records.ingest import ingest
from ctxstream.streams.records.wire import DeadLetter, Headers, MalformedRecord, Record, caller_of
from ctxstream.streams.session import Session
from ctxstream.streams.session.outputs import OutgoingReply, Outputs
from ctxstream.streams.storage.codec import decode_event

Numbered = tuple[int, ReplayItem]

_SESSIONS_AT_ONCE = 16  # Only live summaries wait, so only they overlap.
_EMPTY_SESSION_BYTES = 2048
_NO_GROUP = "(none)"


class Written(NamedTuple):
    """This says where the reply to an item lies in a shard's file of replies."""

    number: int
    start: int
    length: int
    headers: Headers


class _SessionRun:
    def __init__(self, session_id: str, plan: Plan) -> None:
        self.players = [Player(session_id) for _ in plan.sides]
        self.scorers = [Scorer() for _ in plan.sides] if plan.scored else []
        self.details = SessionDetails(plan.unmasked) if plan.detailed else None
        self.waiting_case: Case | None = None
        self.groups = [_NO_GROUP for _ in plan.sides]
        """With `Plan.by`, this names the session's group on each side."""
        self.counted = self.changed = False

    @property
    def weight(self) -> int:
        sessions = sum(player.session.weight + _EMPTY_SESSION_BYTES for player in self.players)
        return sessions + sum(scorer.weight for scorer in self.scorers) + (self.details.weight if self.details else 0)


class Shard:
    """Plays, scores and adds up the sessions that it is given. Its methods are async for `ShardHost.call`."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._totals = Totals([SideTotals() for _ in plan.sides], Sample(plan.probe))
        self._sampler = Sampler(plan, self._totals.sample) if plan.probe else None
        self._sessions = SpillingCache(plan.cache_bytes)
        self._details = DetailStore()
        self._summaries = [SummaryAnswers(side) for side in plan.sides]

    async def play(self, items: list[Numbered], replies: Path | None) -> list[Written]:
        """Play items a session at a time, so that each is loaded once. The first side's replies go to the file."""
        sessions: dict[str, list[Numbered]] = {}
        for numbered in items:
            sessions.setdefault(numbered[1].session_id, []).append(numbered)
        waiting = iter(sessions.items())
        written: list[Written] = []

        async def play_sessions(file: BinaryIO | None) -> None:
            for session_id, share in waiting:
                async for number, reply in self._play_session(session_id, share):
                    if file:
                        start = written[-1].start + written[-1].length if written else 0
                        written.append(Written(number, start, file.write(reply.value), reply.headers))

        with replies.open("wb", buffering=2**18) if replies else nullcontext() as file:
            await asyncio.gather(*map(play_sessions, [file] * (_SESSIONS_AT_ONCE if self._plan.calls_llm else 1)))
        return written

    async def play_in_order(self, items: list[ReplayItem], sinks: Sequence[Sink]) -> None:
        """Hand each reply on as it is made. Only a shard that has all the sessions can do that."""
        for session_id, run in groupby(enumerate(items), lambda numbered: numbered[1].session_id):
            async for _, reply in self._play_session(session_id, run):
                for sink in sinks:
                    await sink(session_id, reply.value, reply.headers)

    async def finish(self) -> Totals:
        """Call this once, after the last item."""
        for sides in self._totals.by_session.values():
            merge_sides(self._totals.sides, sides)
        self._totals.details = list(self._details.most_changed())
        return self._totals

    async def close(self) -> None:
        self._sessions.close()
        self._details.close()
        for summaries in self._summaries:
            await summaries.close()

    async def _play_session(
        self, session_id: str, items: Iterable[Numbered]
    ) -> AsyncIterator[tuple[int, OutgoingReply]]:
        state = self._sessions.take(session_id) or _SessionRun(session_id, self._plan)
        for number, item in items:
            with remembering_counts():  # The scorer counts the texts that the engine has just counted.
                outputs = await self._play_item(state, item)
            if outputs and outputs.reply and item.purpose == Purpose.TRAFFIC:
                yield number, outputs.reply
        if state.details:
            self._details.save(session_id, state.details)
        self._sessions[session_id] = state

    async def _play_item(self, state: _SessionRun, item: ReplayItem) -> Outputs | None:
        event, letter = event_of(item)
        self._note_refusal(item, letter)
        if event is None:
            self._totals.counts["unanswerable"] += item.purpose == Purpose.TRAFFIC
            return None
        if item.purpose == Purpose.PROBE:
            if self._sampler and isinstance(event, TurnEvent):
                await self._sampler.ask(event, item.answer, state.players)
            return None
        if isinstance(event, TurnEvent) and not self._plan.learns:
            event = _without_reports(event)
        sums = self._sums_for(item)
        histories = [player.session.history for player in state.players]
        results = await self._play_sides(state, event, item.record, sums)
        self._note_refusal(item, results[0].dead_letter)
        if self._sampler and isinstance(event, TurnEvent) and item.purpose == Purpose.TRAFFIC:
            state.waiting_case = self._sampler.follow(state.waiting_case, event, state.players[0].session, results)
        if isinstance(event, TurnEvent | RejectedEvent) and results[0].reply:
            played = []
            for side, scorer in enumerate(state.scorers):
                player, config = state.players[side], self._plan.sides[side].config
                sums[side].add_request(results[side])
                sums[side].add_costs(player.costs)
                turn = ScoredTurn(event, histories[side], player.session, config, results[side])
                sent = await turn.score(scorer, item.evidence, sums[side].counts)
                played.append(PlayedSide(player.session, config, results[side], sent))
            if item.purpose != Purpose.WARM_UP:
                changed = self._count(state, item, results, sums)
                if state.details:
                    await state.details.add(event, played, changed)
        if self._plan.by and item.purpose != Purpose.WARM_UP:
            for side, (player, outputs) in enumerate(zip(state.players, results, strict=True)):
                state.groups[side] = _group_of(self._plan.by, player.session, outputs) or state.groups[side]
                self._totals.group(state.groups[side])[side].merge(sums[side])
                self._whole_of(item)[side].merge(sums[side])
        return results[0]

    def _sums_for(self, item: ReplayItem) -> list[SideTotals]:
        """Nothing reads a warm-up's totals, and an item's group is known only after it has been played."""
        is_apart = item.purpose == Purpose.WARM_UP or self._plan.by
        return [SideTotals() for _ in self._plan.sides] if is_apart else self._whole_of(item)

    def _whole_of(self, item: ReplayItem) -> list[SideTotals]:
        if self._plan.by_session and item.session_id not in self._totals.by_session:
            self._totals.by_session[item.session_id] = [SideTotals() for _ in self._plan.sides]
        return self._totals.by_session.get(item.session_id, self._totals.sides)

    async def _play_sides(
        self, state: _SessionRun, event: Event, record: Record, sums: list[SideTotals]
    ) -> list[Outputs]:
        # Whichever side goes second finds the CPU's caches warm, and its processors look faster. So they take turns.
        order = -1 if self._totals.counts["compared"] % 2 else 1
        sides = list(zip(state.players, self._summaries, sums, strict=True))
        return [
            await player.play(event, record, summaries, totals.summaries)
            for player, summaries, totals in sides[::order]
        ][::order]

    def _note_refusal(self, item: ReplayItem, letter: DeadLetter | None) -> None:
        if letter and item.line:
            self._totals.add_refusals((item.line, letter.reason))

    def _count(self, state: _SessionRun, item: ReplayItem, results: list[Outputs], sums: list[SideTotals]) -> bool:
        """Returns whether the two sides differ."""
        counts = self._totals.counts
        counts["turns"] += item.purpose == Purpose.TRAFFIC
        counts["sessions"] += not state.counted
        state.counted = True
        for outputs, totals in zip(results, sums, strict=True):
            if outputs.result:
                totals.counts["requests"] += 1
            elif outputs.reply and outputs.reply.error_code:
                totals.errors[outputs.reply.error_code] += 1
        if len(results) == 1:
            return False
        changed = _differ(*results[:2])
        counts["compared"] += changed or results[0].result is not None
        counts["changed"] += changed
        counts["sessions_changed"] += changed and not state.changed
        state.changed |= changed
        return changed


def _group_of(split: Split, session: Session, outputs: Outputs) -> str | None:
    """An owner is named with its caller, since two callers may use one id for different people."""
    if split == "profile":
        return outputs.variant.profile if outputs.reply else None
    caller = caller_of(session.id)
    if split == "caller":
        return caller
    return session.owner and (f"{caller}: {session.owner}" if caller else session.owner)


def _without_reports(event: TurnEvent) -> TurnEvent:
    forced = {"emit": True} if event.fields.get("overflow") else {}
    return replace(event, fields=event.fields | {"usage": None, "overflow": None} | forced)


def event_of(item: ReplayItem) -> tuple[Event | None, DeadLetter | None]:
    """There is no event for a record that the worker would dead-letter without a reply."""
    if not item.from_log:
        return ingest(item.record)
    try:
        return decode_event(item.record), None
    except MalformedRecord:
        return None, None


def _differ(new: Outputs, old: Outputs) -> bool:
    if new.result and old.result:
        first, second = new.result.request_json, old.result.request_json
        # Two files may give the same request parameters in another order.
        return first != second and (len(first) != len(second) or loads(first) != loads(second))
    outcomes = [outputs.reply and (outputs.reply.status, outputs.reply.error_code) for outputs in (new, old)]
    return outcomes[0] != outcomes[1]
