"""`max_turns` and `history_count`, with a summary of what falls outside them."""

from ctxstream.processors.compaction.local_summary import summary_cap
from ctxstream.processors.compaction.summaries import ask, can_ask, summarize_before, take_answer
from ctxstream.processors.ledger.ledger import Ledger
from ctxstream.processors.plugin.base import Compactor
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.state.memory import Memory


class HistoryLimit(Compactor):
    """Summarizes what is older than the last `max_turns` user turns or `history_count` messages."""

    def applies(self, settings: SessionConfig) -> bool:
        return settings.message_limit is not None or settings.max_turns is not None

    def compact(self, ledger: Ledger) -> Memory:
        take_answer(ledger)
        summarize_before(ledger, _first_kept(ledger))
        # The cut moves with every turn. An LLM is worth paying only once a good stretch has gathered.
        if can_ask(ledger) and _tokens_not_asked_about(ledger) > 2 * summary_cap(ledger):
            ask(ledger, ledger.memory.cut)
        return ledger.memory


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
