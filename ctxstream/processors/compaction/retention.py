"""Clear old tool results. The calls stay, and so do the results' identifiers, in the summary's index."""

import math

from ctxstream.processors.compaction.digest import indexed
from ctxstream.processors.compaction.summaries import Rewrite, summary_cap
from ctxstream.processors.ledger.entry import Entry
from ctxstream.processors.ledger.ledger import Ledger
from ctxstream.processors.messages.message import Message

_INDEX_SHARE_OF_FREED = 0.25


def clear_results(ledger: Ledger, goal: int, candidates: list[Entry]) -> Rewrite | None:
    """Apply the retention strategy to `candidates`, which are sorted by age, going no further than `goal` needs.

    If anything was cleared, returns the summary that indexes it, for the caller to write.
    """
    before, tokens_before = ledger.memory, ledger.tokens
    answered = [entry for entry in candidates if entry.end >= before.cleared and _has_results(entry)]
    shown_before = [entry.shown.messages for entry in answered]
    for count in _counts_to_try(ledger, answered):
        if count:
            ledger.adopt(before._replace(cleared=answered[count - 1].end + 1))
        if ledger.tokens <= goal:
            break
    lost = [
        (entry.end, results)
        for entry, shown in zip(answered, shown_before, strict=True)
        if entry.shown.messages is not shown and (results := _lost_results(ledger, entry))
    ]
    if not lost:
        ledger.adopt(before)
        return None
    ledger.count("cleared", sum(len(results) for _, results in lost))
    tokens = min(
        summary_cap(ledger), ledger.summary.tokens + int((tokens_before - ledger.tokens) * _INDEX_SHARE_OF_FREED)
    )
    return Rewrite(indexed(before.summary, lost), tokens)


def _counts_to_try(ledger: Ledger, answered: list[Entry]) -> list[int]:
    strategy = ledger.state.settings.tool_response_retention_strategy
    if strategy.type == "progressive":
        return [math.ceil(stage * len(answered)) for stage in strategy.stages]
    if strategy.type == "keep_all":
        return []
    questions = [entry.position for entry in ledger.entries if entry.is_question]
    oldest_spared = questions[-strategy.turns] if len(questions) >= strategy.turns else 0
    return [sum(entry.end <= oldest_spared for entry in answered)]


def _has_results(entry: Entry) -> bool:
    return any(message.origin.kind == "tool" for message in entry.shown.messages)


def _lost_results(ledger: Ledger, entry: Entry) -> list[Message]:
    shown = entry.shown.messages
    return [message for message in ledger.messages(entry) if message.origin.kind == "tool" and message not in shown]
