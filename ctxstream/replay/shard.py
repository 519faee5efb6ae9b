"""A shard plays, scores and adds up one process's share of the sessions."""

import asyncio
import logging
import pickle
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AsyncExitStack, nullcontext
from functools import partial
from itertools import groupby
from pathlib import Path

from msgspec.structs import replace

from ctxstream.processors.messages.json_text import loads
from ctxstream.processors.tokens.counter import remembering_counts
from ctxstream.replay.plan import Plan, Purpose, ReplayItem, Side, Sink
from ctxstream.replay.player import Llm, Player
from ctxstream.replay.probe.cases import Case, Sample
from ctxstream.replay.report.details import DetailStore, SessionDetails
from ctxstream.replay.scores.scorer import Scorer
from ctxstream.replay.scratch import SpillingCache
from ctxstream.replay.totals import SideTotals, Totals
from ctxstream.streams.records.events import Event, RejectedEvent, TurnEvent
from ctxstream.streams.records.wire import Headers, caller_of
from ctxstream.streams.session import Outputs, charge

Numbered = tuple[int, ReplayItem]

MEMORY_BYTES = 128 * 2**20  # A shard keeps its other sessions on disk.
_SESSIONS_AT_ONCE = 16  # Only live summaries wait, so only they overlap.
_EMPTY_SESSION_BYTES = 2048


class _SessionRun:
    def __init__(self, session_id: str, plan: Plan) -> None:
        self.players = [Player(session_id, side) for side in plan.sides]
        self.scorers = [Scorer() for _ in plan.sides]
        self.groups = ["(none)" for _ in plan.sides]
        self.details = SessionDetails(plan.unmasked) if plan.detailed else None
        self.waiting_case: Case | None = None
        self.counted = self.changed = False

    @property
    def weight(self) -> int:
        sessions = sum(player.session.weight + _EMPTY_SESSION_BYTES for player in self.players)
        return sessions + sum(scorer.weight for scorer in self.scorers) + (self.details.weight if self.details else 0)


class Shard:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._totals = plan, Totals(len(plan.sides), Sample(plan))
        self._sessions, self._details = SpillingCache(MEMORY_BYTES), DetailStore()
        self.resources = AsyncExitStack()
        self._llms = [self._open_llm(side) if side.summaries == "live" else None for side in plan.sides]

    async def play(self, items: list[Numbered], replies: Path | None) -> list[tuple[int, int]]:
        """Play items a session at a time, so that each is loaded once.

        A sink's arguments for each reply are pickled to the file. Returns their items' numbers, and where they start.
        """
        sessions: dict[str, list[Numbered]] = {}
        for numbered in items:
            sessions.setdefault(numbered[1].session_id, []).append(numbered)
        waiting, starts = iter(sessions.items()), list[tuple[int, int]]()

        async def play_sessions() -> None:
            for session_id, share in waiting:
                async for number, reply in self._play_session(session_id, share):
                    if file:
                        starts.append((number, file.tell()))
                        pickle.dump(reply, file)

        with replies.open("wb", buffering=2**18) if replies else nullcontext() as file:
            await asyncio.gather(*(play_sessions() for _ in range(_SESSIONS_AT_ONCE if self._plan.calls_llm else 1)))
        return starts

    async def play_in_order(self, items: list[ReplayItem], sinks: Sequence[Sink]) -> None:
        """Hand each reply on as it is made. Only a shard that has all the sessions can do that."""
        for session_id, run in groupby(enumerate(items), lambda numbered: numbered[1].session_id):
            async for _, reply in self._play_session(session_id, run):
                for sink in sinks:
                    await sink(*reply)

    async def finish(self) -> Totals:
        self._totals.details = list(self._details.most_changed())
        return self._totals

    def _open_llm(self, side: Side) -> Llm:
        from ctxstream.streams import summarizer  # Other replays start without an HTTP client.

        # The notes give each failure with its reason. With no handler, Python would print a bare line as well.
        logging.getLogger(summarizer.__name__).addHandler(logging.NullHandler())
        llm = summarizer.Summaries(side.config, summarizer.cache_directory(side.config.service))
        return partial(self.resources.push_async_exit(llm).answer, from_now=True)

    async def _play_session(
        self, session_id: str, items: Iterable[Numbered]
    ) -> AsyncIterator[tuple[int, tuple[str, bytes, Headers]]]:
        state = self._sessions.take(session_id) or _SessionRun(session_id, self._plan)
        for player, side, llm in zip(state.players, self._plan.sides, self._llms, strict=True):
            player.side, player.llm = side, llm
        for number, item in items:
            event, letter = item.event()
            if event is None:
                self._totals.counts["unanswerable"] += item.purpose == Purpose.TRAFFIC
            elif item.purpose != Purpose.PROBE:
                with remembering_counts():  # The scorer counts the texts that the engine has just counted.
                    outputs = await self._play_event(state, item, event)
                letter = letter or outputs.dead_letter
                if outputs.reply and item.purpose == Purpose.TRAFFIC:
                    yield number, (session_id, outputs.reply.value, outputs.reply.headers)
            elif isinstance(event, TurnEvent):
                await self._totals.sample.ask(event, item.answer, state.players)
            if letter and item.line:
                self._totals.add_refusals((item.line, letter.reason))
        if state.details:
            self._details.save(session_id, state.details)
        self._sessions[session_id] = state

    async def _play_event(self, state: _SessionRun, item: ReplayItem, event: Event) -> Outputs:
        """Play the event on every side, and return the first side's outputs."""
        plan, is_warm_up, first = self._plan, item.purpose == Purpose.WARM_UP, state.players[0]
        if not plan.learns and isinstance(event, TurnEvent):
            forced = {"emit": True} if event.fields.get("overflow") else {}
            event = replace(event, fields=event.fields | {"usage": None, "overflow": None} | forced)
        # Whichever side goes second finds the CPU's caches warm, and its processors look faster. So they take turns.
        for player in state.players[:: -1 if self._totals.counts["compared"] % 2 else 1]:
            await player.play(event, item.record)
        for side, player in enumerate(state.players):
            if plan.by and not is_warm_up:
                state.groups[side] = _group_of(plan.by, player) or state.groups[side]
            totals = SideTotals() if is_warm_up else self._totals.group(state.groups[side])[side]
            totals.add_reply(player.outputs, player.summaries)
            if plan.scored and player.outputs.reply:
                costs = charge(player.session, player.outputs)
                totals.add_request(player.outputs.result, costs, player.session.resends)
                await state.scorers[side].add_turn(event, player, item.evidence, totals.counts)
        if plan.probe and isinstance(event, TurnEvent) and item.purpose == Purpose.TRAFFIC:
            results = [player.outputs for player in state.players]
            state.waiting_case = self._totals.sample.follow(state.waiting_case, event, first.session, results)
        if isinstance(event, TurnEvent | RejectedEvent) and first.outputs.reply and not is_warm_up:
            changed = self._count(state, item)
            if state.details:
                await state.details.add(event, state.players, changed)
        return first.outputs

    def _count(self, state: _SessionRun, item: ReplayItem) -> bool:
        """Count a turn and its session, and return whether the first two sides differ."""
        counts, (new, *others) = self._totals.counts, state.players
        counts["turns"] += item.purpose == Purpose.TRAFFIC
        counts["sessions"] += not state.counted
        state.counted = True
        if not others:
            return False
        changed = _differ(new.outputs, others[0].outputs)
        counts["compared"] += changed or new.outputs.result is not None
        counts["changed"] += changed
        counts["sessions_changed"] += changed and not state.changed
        state.changed |= changed
        return changed


def _group_of(split: str, player: Player) -> str | None:
    """An owner is named with its caller, since two callers may use one id for different people."""
    session, outputs, caller = player.session, player.outputs, caller_of(player.session.id)
    if split == "profile":
        return outputs.variant.profile if outputs.reply else None
    if split == "owner":
        return session.owner and (f"{caller}: {session.owner}" if caller else session.owner)
    return caller if split == "caller" else session.id


def _differ(new: Outputs, old: Outputs) -> bool:
    if new.result and old.result:
        first, second = new.result.request_json, old.result.request_json
        # Two files may give the same request parameters in another order.
        return first != second and (len(first) != len(second) or loads(first) != loads(second))
    outcomes = [outputs.reply and (outputs.reply.status, outputs.reply.error_code) for outputs in (new, old)]
    return outcomes[0] != outcomes[1]
