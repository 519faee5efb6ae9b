"""The compaction policy."""

from ctxstream.processors.compaction.oversized import cut_hopeless, squeeze
from ctxstream.processors.compaction.retention import clear_results
from ctxstream.processors.compaction.summaries import (
    ask,
    can_ask,
    rewrite_summary,
    summarize_before,
    summary_cap,
    take_answer,
)
from ctxstream.processors.ledger.entry import Entry
from ctxstream.processors.ledger.ledger import Ledger
from ctxstream.processors.plugin.base import Compactor
from ctxstream.processors.state.memory import Memory

_SHARE_KEPT = 0.4
"""Of the room under the threshold. Every compaction forfeits the prompt cache, so it should not come again soon."""
_LEAST_GAIN = 0.15
"""Of the threshold. Where less could be freed, compaction waits for the limit."""


class TokenBudget(Compactor):
    """Keeps the request within `max_context_tokens`.

    1. Below the threshold, do nothing, so that each request starts with the previous one.
    2. At the threshold, clear old tool results.
    3. If that is not enough, ask the LLM for a summary, and carry on until the limit while it works.
    4. At the limit, or with no LLM, summarize locally.
    5. If the newest messages alone are too much, cut them.
    """

    def compact(self, ledger: Ledger) -> Memory:
        if ledger.memory.pending:
            take_answer(ledger)
        if ledger.memory.held != ledger.question_position and 0 <= ledger.question_position < ledger.memory.cut:
            ledger.adopt(ledger.memory._replace(held=ledger.question_position))
        tokens = ledger.tokens
        if tokens > ledger.limit:
            cut_hopeless(ledger, _newest(ledger))
        if tokens > ledger.limit or (tokens >= ledger.threshold and ledger.memory.pending is None):
            _bring_down(ledger)
        return ledger.memory


def _bring_down(ledger: Ledger) -> None:
    old = _removable(ledger)
    freeable = sum(entry.shown.tokens for entry in old)
    if ledger.tokens <= ledger.limit and (
        ledger.tokens < ledger.threshold or freeable < _LEAST_GAIN * ledger.threshold
    ):
        return
    protected = ledger.tokens - freeable - ledger.summary.tokens
    goal = protected + int(_SHARE_KEPT * max(ledger.threshold - protected, 0))
    near_enough = min((3 * goal + ledger.threshold) // 4, ledger.limit)
    index = clear_results(ledger, goal, old)
    # Writing the summary is the dear part, so it is done once even if a local summary follows.
    if index and not (ledger.tokens > near_enough and _cannot_wait(ledger)):
        rewrite_summary(ledger, ledger.memory, index, ledger.shown)
        index = None
    if old and ledger.tokens > near_enough:
        cut = _choose_cut(ledger, old, goal)
        if _cannot_wait(ledger):
            summarize_before(ledger, cut, unwritten=index)
            if ledger.tokens > ledger.limit:
                summarize_before(ledger, old[-1].end + 1)
        if can_ask(ledger):
            ask(ledger, max(cut, ledger.memory.cut))
    if ledger.tokens > ledger.limit:
        squeeze(ledger)


def _cannot_wait(ledger: Ledger) -> bool:
    """Whether there is no room, or no LLM, to wait for."""
    return ledger.tokens > ledger.limit or not (can_ask(ledger) or ledger.memory.pending)


def _choose_cut(ledger: Ledger, old: list[Entry], goal: int) -> int:
    """The earliest cut that meets the goal, moved on to the start of a user turn if one is near."""
    growth = max(ledger.target.counter.scaled(summary_cap(ledger)) - ledger.summary.tokens, 0)
    excess = ledger.tokens + growth - goal
    count = 0
    while count < len(old) and (excess > 0 or not count):
        excess -= old[count].shown.tokens
        count += 1
    for later in range(count, len(old)):
        if old[later].is_question:
            return old[later - 1].end + 1
        excess -= old[later].shown.tokens
        if -excess > goal // 10:
            break
    return old[count - 1].end + 1


def _newest(ledger: Ledger) -> list[Entry]:
    """What the model has not seen yet, other than the question."""
    end = _last_position(ledger)
    return [
        entry for entry in ledger.shown if entry.end == end and entry is not ledger.question and not entry.permanent
    ]


def _removable(ledger: Ledger) -> list[Entry]:
    end = _last_position(ledger)
    old = [entry for entry in ledger.shown if entry.end < end and entry is not ledger.question and not entry.permanent]
    return sorted(old, key=lambda entry: entry.end)


def _last_position(ledger: Ledger) -> int:
    return max((entry.end for entry in ledger.shown), default=-1)
