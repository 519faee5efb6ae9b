"""The compactors decide when a request is compacted, and by which steps."""

from ctxstream.processors.compaction.oversized import cut_hopeless, restore_cut_text, squeeze, use_free_room
from ctxstream.processors.compaction.selection import Selection, essentials, headroom, pointed_to
from ctxstream.processors.compaction.summaries import apply, ask, can_ask, take_answer
from ctxstream.processors.compaction.working_set import select
from ctxstream.processors.ledger.ledger import Ledger
from ctxstream.processors.ledger.purposes import may_point_back
from ctxstream.processors.plugin.base import Compactor
from ctxstream.processors.settings.models import CACHE_LIFE_MS
from ctxstream.processors.settings.session import DEFAULT_THRESHOLD, SessionConfig
from ctxstream.processors.state.memory import Memory
from ctxstream.processors.tokens.counter import remembering_counts

_LEAST_GAIN = 0.15
"""Where less than this share of the threshold could be freed, compaction waits for the limit."""
_CLOCK_STEP_MS = 20_000
"""The time of the last request is stored only this precisely, so that most turns leave the memory as it is."""
_LIMITED_SUMMARY_TOKENS = 4000
"""The size of the summary under a limit on turns or messages, unless `summary_max_tokens` gives one."""


class TokenBudget(Compactor):
    """Keeps the request within `max_context_tokens`.

    1. Below the threshold, do nothing, so that each request starts with the previous one. If nothing needs the room
       above it, wait for the limit.
    2. From there, select what stays. Other results are cleared, and the oldest exchanges are summarized.
    3. If there is an LLM, ask it for that summary, and carry on until the limit while it works.
    4. If the newest messages alone are too much, cut them to the room that is left.

    Step 2 also runs when the provider's cache has expired, and when a new result points to one that is not shown.
    """

    def compact(self, ledger: Ledger) -> Memory:
        if ledger.memory.pending:
            take_answer(ledger, select)
        if ledger.memory.held != ledger.question_position and 0 <= ledger.question_position < ledger.memory.cut:
            ledger.adopt(ledger.memory._replace(held=ledger.question_position))
        if ledger.tokens > ledger.limit or _is_due(ledger) or _lacks_what_is_pointed_to(ledger):
            _bring_down(ledger)
        elif _is_idle(ledger):
            apply(select(ledger, ledger.memory.cut, is_idle=True))
            squeeze(ledger)
        # The time is stored only if the next request could be compacted for coming late.
        memory, now = ledger.memory, ledger.state.now or 0
        now = now if now and ledger.tool_uses and _may_compact_when_idle(ledger) else 0
        return memory if 0 <= now - memory.active_at < _CLOCK_STEP_MS else memory._replace(active_at=now)


def _is_due(ledger: Ledger) -> bool:
    """Say whether to compact before the limit. With no budget or threshold set, a history goes whole while it fits."""
    memory, settings = ledger.memory, ledger.state.settings
    if ledger.tokens < ledger.threshold or memory.pending or headroom(ledger) <= 0:
        return False
    is_asked_for = settings.has_budget or settings.context_compression_threshold != DEFAULT_THRESHOLD
    if not (is_asked_for or settings.compact_from_tokens or memory.compacted_below):
        return False
    staying = essentials(ledger, ledger.shown).tokens + ledger.summary.tokens + ledger.tail.tokens
    return ledger.tokens - ledger.fixed_tokens - staying >= ledger.threshold * _LEAST_GAIN


def _lacks_what_is_pointed_to(ledger: Ledger) -> bool:
    if not (ledger.shown and ledger.shown[-1].is_tool_use and ledger.memory.compacted_below):
        return False
    newest = ledger.shown[-1]
    return any(may_point_back(result.text) for result in newest.exchange.messages[1:]) and any(
        not ledger.shows(entry) or reading.index in ledger.cleared_calls(entry)
        for entry, reading in pointed_to(ledger, ledger.entries, newest.end)
    )


def _may_compact_when_idle(ledger: Ledger) -> bool:
    settings = ledger.state.settings
    return 2 * ledger.tokens >= ledger.budget and settings.compact_when_idle and settings.has_budget


def _is_idle(ledger: Ledger) -> bool:
    last, now = ledger.memory.active_at, ledger.state.now or 0
    return 0 < last < now - CACHE_LIFE_MS - _CLOCK_STEP_MS and _may_compact_when_idle(ledger)


@remembering_counts()
def _bring_down(ledger: Ledger) -> None:
    before, was_over, lacks_result = ledger.memory, ledger.tokens > ledger.limit, _lacks_what_is_pointed_to(ledger)
    restore_cut_text(ledger)
    needs_selection = True
    if ledger.tokens > ledger.limit:
        cut_hopeless(ledger)
        needs_selection = not was_over or ledger.tokens > ledger.limit or lacks_result or _is_due(ledger)
    if needs_selection:
        chosen = select(ledger)
        asks = can_ask(ledger) and any(entry not in chosen.staying for entry in ledger.shown if entry.end < chosen.cut)
        if was_over or lacks_result or not asks:
            apply(chosen)
        else:
            ledger.adopt(before)
        if asks:
            ask(chosen)
    squeeze(ledger)
    if was_over:
        use_free_room(ledger)


class HistoryLimit(Compactor):
    """Summarizes what is older than the last `max_turns` user turns or `history_count` messages."""

    def applies(self, settings: SessionConfig) -> bool:
        return settings.message_limit is not None or settings.max_turns is not None

    def compact(self, ledger: Ledger) -> Memory:
        take_answer(ledger, _within_limit)
        if (cut := _first_kept(ledger)) <= ledger.memory.cut:
            return ledger.memory
        apply(chosen := _within_limit(ledger, cut))
        # The cut moves with every turn. An LLM is worth paying only once a good stretch has gathered.
        if can_ask(ledger) and _tokens_not_asked_about(ledger) > 2 * (chosen.words + chosen.record):
            ask(chosen)
        return ledger.memory


def _within_limit(ledger: Ledger, cut: int) -> Selection:
    chosen = essentials(ledger, ledger.shown, with_answer=False)
    chosen.keep_from(cut)
    chosen.limit_summary(ledger.state.settings.summary_max_tokens or _LIMITED_SUMMARY_TOKENS)
    return chosen


def _first_kept(ledger: Ledger) -> int:
    settings = ledger.state.settings
    start, messages, questions = None, 0, 0
    for entry in reversed(ledger.shown):
        messages += 0 if entry.permanent or entry.is_note else len(entry.exchange.messages)
        too_many = settings.message_limit is not None and messages > settings.message_limit
        if start is not None and (too_many or questions == settings.max_turns):
            return start
        start = entry.position
        questions += entry.is_question
    return 0


def _tokens_not_asked_about(ledger: Ledger) -> int:
    memory, tokens = ledger.memory, 0
    for entry in reversed(ledger.entries):
        if entry.end < memory.asked_through:
            break
        if entry.end < memory.cut and not entry.permanent:
            tokens += ledger.whole(entry).tokens
    return tokens
