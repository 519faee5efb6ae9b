"""The last stage of a run: compact, drop stale reasoning, and join the rendered messages into the request."""

import math
from collections.abc import Iterable
from operator import attrgetter
from time import perf_counter

from ctxstream.processors.engine.cache import RenderCache
from ctxstream.processors.engine.masking import Masking
from ctxstream.processors.engine.plan import is_built_in
from ctxstream.processors.engine.request import Checksums, Draft
from ctxstream.processors.engine.result import ContextResult, Step, SummarySource, TokenCounts
from ctxstream.processors.engine.runner import Runner
from ctxstream.processors.errors import CannotFit, InvalidMessage, ProcessorError
from ctxstream.processors.ledger.ledger import Ledger
from ctxstream.processors.ledger.shorten import has_thinking
from ctxstream.processors.plugin.base import Compactor
from ctxstream.processors.plugin.context import common_prefix
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.state.memory import REWOUND, Memory
from ctxstream.processors.tokens.calibration import Room

_TOKENS = attrgetter("tokens")


async def assemble(runner: Runner, stored: Memory) -> ContextResult:
    """Run the pipeline, and make the request of its output."""
    ledger, surroundings = await runner.run()
    plan, cache, context = runner.plan, runner.cache, runner.context
    state, target, settings = runner.state, plan.target, plan.settings
    compactors = context.compactors if context.abort_reason is None else ()
    # A pipeline without a compactor shows everything, whatever an earlier pipeline decided.
    shown = stored if compactors else Memory(reasoning_floor=stored.reasoning_floor, sent=stored.sent)
    room = plan.budget.room(stored.calibration)
    if compactors and ledger.entries and target.asks_for_compaction(settings, ledger.entries[-1].exchange):
        # The provider's summary will replace the history, so it must be made from all of it if that is possible.
        ledger.begin(state, surroundings, stored.reopened(), room, plan.schema_tokens)
        needed = ledger.tokens + target.reserve
        if (wider := plan.budget.widened(stored.calibration, needed)).limit >= needed:
            compactors, shown, room = (), ledger.memory, wider
    ledger.begin(state, surroundings, shown, room, plan.schema_tokens)
    # The proxy forwards what cannot fit as it came, so a request above the budget serves it better than none.
    if is_stretched := not settings.repair and ledger.room <= room.limit // 10:
        room = plan.budget.widened(stored.calibration, ledger.fixed_tokens + room.limit // 2)
        ledger.begin(state, surroundings, shown, room, plan.schema_tokens)
    actions = await _compact(ledger, compactors, runner.steps, plan.masking)
    ledger.scratch.clear()  # It may hold megabytes.
    if ledger.memory is not shown:
        ledger.memory = plan.stamped(ledger.memory)
    draft = _draft(ledger)
    if target.refuses_stale_reasoning(settings):
        is_as_sent = ledger.memory.view == shown.view and not settings.recall
        draft = _without_stale_thinking(ledger, draft, is_as_sent, cache.checksums)
    tokens = ledger.tokens + ledger.quotation.tokens - draft.tokens_saved
    if context.abort_reason is None:
        if tokens > ledger.limit:
            raise _cannot_fit(tokens + target.reserve, room, settings)
        if not draft.head.json and not (draft.bodies and state.history):
            raise InvalidMessage("messages: there is nothing to send")
    reused = _reused_tokens(ledger, draft, tokens, cache)
    memory = ledger.memory
    history_tokens = ledger.fixed_tokens + surroundings.tail.tokens + memory.covered_tokens + ledger.whole_tokens
    token_count = history_tokens - target.overhead - plan.schema_tokens
    context.metadata.count_tokens = lambda: token_count  # The result must not keep the runner alive.
    history_tokens += ledger.opening.tokens + ledger.closing.tokens
    kept = memory if compactors else stored._replace(reasoning_floor=memory.reasoning_floor, sent=memory.sent)
    layout = cache.joiner.join(draft, target)
    if is_stretched:
        layout.warnings.append("changed: the budget is raised, since the tools and the system prompt fill it")
    return ContextResult(
        target.request(layout, settings),
        TokenCounts(room.corrected(tokens), room.corrected(history_tokens), room.budget),
        settings,
        kept.calibrated(plan.budget.after_request(stored.calibration, tokens)),
        SummarySource(memory.source, memory.reason) if memory.source else None,
        ledger.summary_task,
        actions,
        room.corrected(reused),
        runner.steps,
        plan.skipped,
        context.metadata,
        context.abort_reason,
        warnings=layout.warnings and list(dict.fromkeys(layout.warnings)),
    )


def _cannot_fit(needed: int, room: Room, settings: SessionConfig) -> CannotFit:
    set_by = "the model's limit"
    if room.budget == settings.max_context_tokens:
        set_by = "max_context_tokens" if settings.has_budget else "the default budget"
    return CannotFit(math.ceil(needed * room.budget / max(room.limit, 1)), room.budget, set_by)


async def _compact(
    ledger: Ledger, compactors: Iterable[Compactor], steps: list[Step], masking: Masking | None
) -> dict[str, int]:
    """Run the compactors, and return what they counted."""
    actions: dict[str, int] = {}
    tokens = ledger.tokens
    for compactor in compactors:
        started, before = perf_counter(), ledger.memory
        steps.append(step := Step(compactor.name, tokens_before=(steps and steps[-1].tokens_after) or tokens))
        ledger.actions = step.counters
        try:
            memory = compactor.compact(ledger)
            if not isinstance(memory, Memory):
                raise ProcessorError(compactor.name, f"returned {type(memory).__name__}, not a Memory")
        except Exception as error:
            if compactor.on_error != "skip":
                raise compactor.failure(error) from error
            memory, step.error = before, compactor.failure(error).reason
        if masking and memory.summary is not before.summary and not is_built_in(compactor):
            memory = await masking.memory(memory, ledger.state.session_id, with_summary=True)
        if memory is not ledger.memory:
            ledger.adopt(memory)
        for action in step.counters:
            actions[action] = actions.get(action, 0) + step.counters[action]
        step.tokens_after = after = ledger.tokens + ledger.quotation.tokens
        step.seconds, step.token_change, tokens = perf_counter() - started, after - tokens, after
    return actions


def _draft(ledger: Ledger) -> Draft:
    pieces, bodies, turn_start = ledger.pieces.copy(), ledger.bodies.copy(), ledger.turn_start
    for index, inserted in reversed(ledger.insertions):
        pieces.insert(index, inserted)
        bodies.insert(index, inserted.json)
        turn_start += index <= ledger.turn_start and inserted is not ledger.quotation and inserted is not ledger.tail
    saved = 0
    for index, piece in ledger.target.within_limits(pieces).items() if ledger.has_attachments else ():
        saved += max(pieces[index].tokens - piece.tokens, 0)
        pieces[index], bodies[index] = piece, piece.json
    head = ledger.surroundings.head
    return Draft(head, pieces, bodies, turn_start, [*ledger.target.warnings, *head.warnings, *ledger.unsent], saved)


def _without_stale_thinking(ledger: Ledger, draft: Draft, is_as_sent: bool, checksums: Checksums) -> Draft:
    """If this request does not start with the last one, all thinking blocks so far go, and stay gone.

    Comparing bytes catches every cause alike: compaction, edits, settings, plugins, and a tail that moved.
    """
    memory, before = ledger.memory, [ledger.target.tools_json, draft.head.json]
    if memory.sent is None:
        intact = not (memory.compacted_below or memory.clips or ledger.quotation.json)
    elif memory.sent == REWOUND:
        intact = is_as_sent
    else:
        intact = checksums.starts_with(before + draft.bodies, memory.sent)
    if not intact and any(has_thinking(message) for entry in ledger.shown for message in entry.shown.messages):
        memory = memory._replace(reasoning_floor=max(entry.end for entry in ledger.shown) + 1)
        ledger.adopt(memory)
        draft = _draft(ledger)
    ledger.memory = memory._replace(sent=checksums.stamp(before + draft.bodies))
    return draft


def _reused_tokens(ledger: Ledger, draft: Draft, tokens: int, cache: RenderCache) -> int:
    last, cache.sent = cache.sent, (ledger.target.tools_json, draft.head.json, draft.bodies, tokens)
    if last is None or last[:2] != cache.sent[:2]:
        return 0
    if (same := common_prefix(last[2], draft.bodies)) == len(last[2]):
        return min(last[3], tokens)
    return ledger.target.overhead + ledger.surroundings.head.tokens + sum(map(_TOKENS, draft.pieces[:same]))
