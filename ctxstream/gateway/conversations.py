"""Take each call to its session, and know when it can be forwarded before the workers have answered.

A session is named by its family and one message's id: the first message's, or the one at which it forked from another.
`client.sync` is safe with any choice of session, and a decision holds only for histories that start with the one that
it was made for. So all that is remembered here saves time, and none of it can mix up two conversations.
"""

import asyncio
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cachetools import LRUCache, TTLCache

from ctxstream.gateway.access import Problem
from ctxstream.gateway.memory import Share
from ctxstream.gateway.resent import Resent
from ctxstream.gateway.workers import StandIn, Workers, as_problems
from ctxstream.processors.ledger.purposes import may_point_back
from ctxstream.processors.tokens.calibration import confirms
from ctxstream.streams.client.sync import Held, WholeHistory, sync
from ctxstream.streams.client.transport import Transport
from ctxstream.streams.records.reply import Edits, Outline, Reply, Tokens
from ctxstream.streams.records.wire import proxied_id
from ctxstream.streams.session.sync import digest, same_message

_TAIL = 4
"""So many messages may always be replaced: by a regenerated answer, an edit, a reminder's end or a side request."""
_MOST_REMEMBERED, _MOST_VISIT_BYTES, _BYTES_PER_VISIT = 50_000, 32 * 2**20, 4096
_NO_EDITS, _BYTES_PER_TOKEN = Edits(digest="", room=0), 4
_DECISION_SECONDS = 240
"""After a longer pause the provider's cache may have expired, and the workers may take that chance to compact."""
_LEAST_SECONDS, _USAGE_SECONDS = 0.5, 30
_NEEDS_A_DECISION = re.compile(
    rb'"(?:(?:input_)?(?:image|file|document|audio|video)(?:_url|_id)?|(?:file|inline)_?[dD]ata'
    rb'|(?:computer|browser)_\w+|tool_(?:reference|addition|search_output)|compaction\w*)"'
)
"""Media and tools can cost more tokens than they have bytes here, and a provider's compaction changes what is sent."""


class Decision(NamedTuple):
    """These are the workers' edits for a history of `length` messages."""

    edits: Edits
    length: int
    tokens: Tokens | None = None
    configs: tuple[str | None, ...] = ()
    """The decision holds only while the gateway's and the workers' configurations have these digests."""


@dataclass(slots=True)
class Visit:
    """A visit is one call to a session. It holds none of the caller's text, apart from what the edits quote."""

    session_id: str
    """It is a guess until the reply has come."""
    hashes: Held
    labels: dict[str, Any]
    decision: Decision | None
    """It is this call's own once the reply has come, and until then an earlier call's."""
    previous: "Visit | None"
    """That visit's turn must go first."""
    estimate: Tokens
    """These sizes are reported if `tokens` has not come in time."""
    turn: asyncio.Task[None] | None = None
    tokens: Tokens | None = None
    had_old_edits: bool = False
    """If so, the model got another request than the session's, so its usage or overflow would mislead the session."""
    why_decided_here: str = ""
    warnings: Sequence[str] = ()
    unreported_usage: dict[str, Any] | None = None

    def when_answered(self, then: Callable[[], None]) -> None:
        """Call `then` once the turn has its reply or has failed, which may be now."""
        if self.turn and not self.turn.done():
            self.turn.add_done_callback(lambda _: then())
        else:
            then()

    async def has_ended(self, seconds: float | None = None) -> bool:
        """Wait for the turn, if one is under way."""
        if self.turn and not self.turn.done():
            await asyncio.wait([self.turn], timeout=seconds)
        return not self.turn or self.turn.done()

    def take_usage(self) -> dict[str, Any] | None:
        usage, self.unreported_usage = self.unreported_usage, None
        return None if self.had_old_edits else usage


class Conversations:
    """Call `arrive`, and then either `send_later`, if `sure_edits` has any, or `decide`."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._held = LRUCache[tuple[str, str], Held](_MOST_REMEMBERED)
        self._visits: TTLCache[tuple[str, str], Visit]
        self._visits = TTLCache(_MOST_VISIT_BYTES, _DECISION_SECONDS, getsizeof=_weight)
        self.workers_config: str | None = None
        """It is a digest. While it is None, the workers' configuration is taken to be the gateway's own."""

    def arrive(self, resent: Resent) -> Visit:
        """Return a visit that follows the latest call whose history this one starts with."""
        family, history, hashes = resent.family, resent.history, resent.history.hashes
        previous = next(filter(None, (self._visits.get((family, one)) for one in reversed(history.ids))), None)
        decision = previous.decision if previous else None
        if previous and decision and previous.hashes[1:] != hashes[1:]:  # The prompt or the settings have changed.
            decision = _expired(decision) if decision.edits.digest else None
        session_id = previous.session_id if previous else _session_id(resent, self._fork(resent))
        return Visit(session_id, hashes, resent.labels, decision, previous, _estimate(resent, decision))

    def sure_edits(self, resent: Resent, visit: Visit) -> Edits | None:
        """Return the edits that the workers would answer with, if the call surely needs no new decision."""
        if not (policy := resent.policy).passes_new_messages:
            return None
        new: Sequence[Any]
        if visit.decision and visit.decision.configs == (policy.digest, self.workers_config):
            edits, new = visit.decision.edits, resent.own[visit.decision.length :]
        elif not visit.decision and self.workers_config in (None, policy.digest):
            edits, new = Edits(digest="", room=policy.first_room(resent.history.settings)), [resent.body]
        else:
            return None
        if sum(map(len, new)) >= edits.room or _NEEDS_A_DECISION.search(text := b"".join(new)):
            return None
        # A result that only refers to an earlier one makes the workers bring that one back.
        return None if edits.digest and any(map(may_point_back, text.decode(errors="replace").split('"'))) else edits

    def send_later(self, resent: Resent, visit: Visit, edits: Edits | None, seconds: float, share: Share) -> None:
        """Send the turn of a call that is forwarded at once: with these edits, or if it is only observed with none."""
        batch, called_at = self._workers.next_batch(), time.time_ns() // 10**6

        async def send() -> None:
            await batch.wait()
            due = time.monotonic() + seconds
            try:
                if visit.previous:
                    await visit.previous.has_ended()
                # If the workers are away, each turn of a backlog still gets the time to reach Kafka.
                left = max(due - time.monotonic(), min(seconds, _LEAST_SECONDS))
                await self._sync(self._workers.transport, resent, visit, left, {}, edits, called_at)
            except Problem as problem:
                self._workers.note_failure(problem)

        visit.turn = self._workers.in_background(send())
        visit.turn.add_done_callback(share.__exit__)
        self._remember(resent, visit)

    async def decide(
        self, resent: Resent, visit: Visit, stand_in: StandIn | None, seconds: float, **fields: Any
    ) -> Edits:
        """Wait for the workers' edits, or failing that the stand-in's. `fields` go into the turn. Raises `Problem`."""
        due, previous = time.monotonic() + seconds, visit.previous
        self._workers.start_batch()
        try:
            if previous and not await previous.has_ended(seconds):
                visit.turn = previous.turn  # Later turns must not overtake it either.
                raise Problem("timeout", f"an earlier call's turn had no reply in {seconds:g} s")
            if previous and previous.had_old_edits:
                fields.pop("overflow", None)
            return await self._sync(self._workers.transport, resent, visit, due - time.monotonic(), fields)
        except Problem as problem:
            if problem.code not in ("timeout", "unavailable") or stand_in is None:
                raise
            visit.why_decided_here = problem.code
            self._workers.note_failure(problem)
        async with stand_in.sessions(len(resent.body)) as sessions:
            return await self._sync(sessions, resent, visit, seconds, fields)

    def report_overflow(self, visit: Visit, error: str, seconds: float) -> None:
        """Tell the session that the model API refused the call as too long, so that the caller's retry is smaller."""
        visit.decision = _expired(visit.decision)
        earlier = replace(visit)

        async def send() -> None:
            await earlier.has_ended()
            if not visit.had_old_edits:
                await self._report(visit, seconds, overflow=error, emit=True, edits={"digest": "", "forwarded": False})

        visit.turn = self._workers.in_background(send())

    def report_usage(self, visit: Visit, usage: dict[str, Any], counted: int, seconds: float) -> None:
        """Usage that only confirms our count waits a while for the next call's turn, which saves one of its own."""
        visit.unreported_usage = usage

        def send() -> None:
            if usage := visit.take_usage():
                self._workers.in_background(self._report(visit, seconds, usage=usage, emit=False))

        def compare() -> None:
            expected = visit.tokens.context if visit.tokens else counted
            visit.decision = _expired(visit.decision) if counted > expected else visit.decision
            self._workers.after(_USAGE_SECONDS, send) if confirms(expected, counted) else send()

        visit.when_answered(compare)

    async def _report(self, visit: Visit, seconds: float, **fields: Any) -> None:
        """Send a turn that only reports on the visit's request. The session ignores it if it has moved on."""
        turn = {"session_id": visit.session_id, "op": "sync", "messages": [], "omitted": visit.hashes._asdict()}
        with suppress(Problem):
            await self._workers.ask(turn | visit.labels | fields, seconds)

    async def _sync(
        self,
        transport: Transport,
        resent: Resent,
        visit: Visit,
        seconds: float,
        fields: dict[str, Any],
        forwarded: Edits | None = None,
        called_at: int | None = None,
    ) -> Edits:
        family, history, ids, started = resent.family, resent.history, resent.history.ids, time.monotonic()
        previous, visit.previous, is_dry = visit.previous, None, fields.get("dry_run")
        known = forwarded or (visit.decision.edits if visit.decision else _NO_EDITS)
        held_edits = {"digest": known.digest, "forwarded": forwarded is not None, "called_at": called_at}
        fields = visit.labels | fields | {"edits": held_edits}

        async def ask(turn: dict[str, Any]) -> Reply:
            return await transport.ask(turn, seconds, time.monotonic() - started)

        def may_rewind(outline: Outline) -> bool:
            return fork >= len(ids) or _is_revision(history, outline)

        fork = self._fork(resent)
        while True:
            session_id = _session_id(resent, fork)
            held = _guess(history, self._held.get((family, _name(resent, fork))))
            is_next = previous and (previous.session_id, previous.hashes.through) == (session_id, held.through)
            usage = previous.take_usage() if previous and is_next and not is_dry else None
            with as_problems():
                reply = await sync(ask, history, held, fields | {"session_id": session_id, "usage": usage}, may_rewind)
            if reply.outline is None:
                break
            fork = max(history.compare(reply.outline)[0], fork + 1)
            fields["aborted"] = [*(fields.get("aborted") or ()), *reply.outline.aborted] or None
        assert reply.edits is not None
        is_known = reply.edits.digest == known.digest
        edits = known.model_copy(update={"room": reply.edits.room}) if is_known else reply.edits
        if transport is self._workers.transport:
            self.workers_config = reply.config
        visit.decision = Decision(edits, len(ids), reply.tokens, (resent.policy.digest, self.workers_config))
        visit.session_id, visit.tokens, visit.warnings = session_id, reply.tokens, reply.warnings
        visit.had_old_edits = forwarded is not None and not is_known
        if not is_dry:
            self._held[family, _name(resent, fork)] = history.hashes
            self._remember(resent, visit)
        return edits

    def _fork(self, resent: Resent) -> int:
        ids = resent.history.ids
        return next((at for at in reversed(range(len(ids))) if (resent.family, ids[at]) in self._held), 0)

    def _remember(self, resent: Resent, visit: Visit) -> None:
        with suppress(ValueError):  # Its edits alone are more than all may weigh.
            self._visits[resent.family, resent.history.ids[-1]] = visit


def _name(resent: Resent, fork: int) -> str:
    """A history that only stops short of a session's has no message of its own to be named by."""
    ids = resent.history.ids
    return ids[fork] if fork < len(ids) else f"{ids[-1]}."


def _session_id(resent: Resent, fork: int) -> str:
    return proxied_id(resent.caller, digest((resent.family + _name(resent, fork)).encode()))


def _expired(decision: Decision | None) -> Decision:
    decision = decision or Decision(_NO_EDITS, 0)
    return decision._replace(edits=decision.edits.model_copy(update={"room": 0}))


def _estimate(resent: Resent, decision: Decision | None) -> Tokens:
    if decision is None or (known := decision.tokens) is None:
        return Tokens(context=(whole := len(resent.body) // _BYTES_PER_TOKEN), history=whole, budget=0)
    added = sum(map(len, resent.own[decision.length :])) // _BYTES_PER_TOKEN
    return Tokens(context=known.context + added, history=known.history + added, budget=known.budget)


def _weight(visit: Visit) -> int:
    return _BYTES_PER_VISIT + (2 * visit.decision.edits.size if visit.decision else 0)


def _guess(history: WholeHistory, known: Held | None) -> Held:
    guess = history.previous_call()
    if known is None:
        return guess
    return known if known.through in history.ids[history.last_answer :] else known._replace(through=guess.through)


def _is_revision(history: WholeHistory, outline: Outline) -> bool:
    """Tell whether the history is the session's own, changed. If not, it gets its own session and both carry on."""
    ids, (kept, dropped) = history.ids, history.compare(outline)
    if len(dropped) <= _TAIL or 2 * sum(map(same_message, ids[kept:], dropped)) >= len(dropped):
        return True
    undoes_compaction = len(outline.ids) - len(dropped) < outline.compacted
    return len(ids) - kept <= _TAIL and len(dropped) <= kept and not undoes_compaction
