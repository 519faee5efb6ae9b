"""Move the cut: with a local summary at once, or by asking an LLM and swapping its answer in later."""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

import orjson

from ctxstream.processors.compaction.digest import Span, digested, identifiers_in, indexed
from ctxstream.processors.compaction.words import plain_text
from ctxstream.processors.ledger.entry import Entry
from ctxstream.processors.ledger.ledger import Ledger
from ctxstream.processors.ledger.summary_text import PROSE_SHARE, fitted, summary_body
from ctxstream.processors.settings.texts import fill
from ctxstream.processors.state.memory import Memory, Pending, Summary, SummaryTask

_USEFUL_TOKENS = 96
_LONGEST_LINE = 24_000
_SHORTEST_TRANSCRIPT, _LONGEST_TRANSCRIPT = 200_000, 2_000_000


class Rewrite(NamedTuple):
    """A summary that is not yet cut to size, and the tokens that it may take."""

    summary: Summary
    tokens: int


def summary_cap(ledger: Ledger) -> int:
    """In the vocabulary's tokens: a fifth of the room for history, or a third where that is very little."""
    room = int(max(ledger.limit - ledger.fixed_tokens, 0) / ledger.target.counter.safety_factor)
    return min(ledger.state.settings.summary_max_tokens, max(room // 5, min(_USEFUL_TOKENS, room // 3)))


def leaves_at(ledger: Ledger, cut: int) -> list[Entry]:
    """The shown entries that a cut here would remove."""
    return [entry for entry in ledger.shown if entry.end < cut and not entry.permanent and entry is not ledger.question]


def summarize_before(ledger: Ledger, cut: int, prose: str | None = None, unwritten: Rewrite | None = None) -> None:
    """Summarize everything below `cut` locally. `prose`, if given, is an LLM's account of the same span.

    It adds to `unwritten`, or else to the summary that is shown.
    """
    before, through = ledger.memory, cut
    cut = max(cut, before.cut)
    leaving = leaves_at(ledger, cut)
    if not leaving and prose is None:
        return
    summary, tokens = unwritten or (before.summary, ledger.summary.tokens)
    summary = digested(summary, _span(ledger, leaving), opens_session=before.source is None)
    # The identifiers of cleared results went into the index when they were cleared.
    unindexed = [(one.end, one.shown.messages if one.end < before.cleared else ledger.messages(one)) for one in leaving]
    summary = indexed(summary, unindexed)
    # A summary that is not much smaller than what it replaces would be no gain.
    covered = sum(ledger.whole(entry).tokens for entry in leaving)
    tokens = min(summary_cap(ledger), tokens + covered // 2)
    if prose is not None:
        summary, tokens = summary._replace(prose=prose, prose_through=through), summary_cap(ledger)
    gone, gone_positions = set(map(id, leaving)), {entry.position for entry in leaving}
    memory = before._replace(
        cut=cut,
        held=ledger.question_position if ledger.question_position < cut else -1,
        clips=tuple(clip for clip in before.clips if clip[0] not in gone_positions),
        covered_tokens=before.covered_tokens + covered,
        source="local" if prose is None else "llm",
        reason=before.reason if prose is None else None,
    )
    ledger.count("summarized", sum(len(entry.exchange.messages) for entry in leaving))
    rewrite_summary(
        ledger, memory, Rewrite(summary, tokens), [entry for entry in ledger.shown if id(entry) not in gone]
    )


def rewrite_summary(ledger: Ledger, memory: Memory, rewrite: Rewrite, shown: Iterable[Entry]) -> None:
    """Adopt `memory` with the summary cut to size. Identifiers that the model can still see need no place in it."""
    summary, tokens = rewrite
    visible = identifiers_in(message for entry in shown for message in entry.shown.messages)
    summary = summary._replace(identifiers=tuple(item for item in summary.identifiers if item.text not in visible))
    summary = fitted(summary, tokens, ledger.target.counter, ledger.state.settings.texts.cut_mark)
    ledger.adopt(memory._replace(summary=summary, summary_room=None))


def can_ask(ledger: Ledger) -> bool:
    state = ledger.state
    return state.summary_wait_ms is not None and state.settings.enable_ai_summary and ledger.memory.pending is None


def ask(ledger: Ledger, through: int) -> None:
    """Request prose for everything below `through`, rolling the present prose forward."""
    memory, state = ledger.memory, ledger.state
    lines, start = _transcript(ledger, through)
    if not lines:
        return
    # Local notes stand in for messages that have left the window, or that the transcript has no room for.
    previous = summary_body(memory.summary.before(start)._replace(identifiers=(), keywords=()), state.settings.texts)
    max_tokens = max(int(summary_cap(ledger) * PROSE_SHARE), 1)
    request_id = hashlib.sha256(orjson.dumps([previous, lines, max_tokens])).hexdigest()[:32]
    ledger.summary_task = SummaryTask(request_id, previous, tuple(lines), max_tokens)
    now = state.now or 0
    pending = Pending(request_id, through, now, now + (state.summary_wait_ms or 0))
    ledger.adopt(memory._replace(pending=pending, asked_through=through))
    ledger.count("summary_requested")


def take_answer(ledger: Ledger) -> None:
    """Swap in the awaited prose. If there will be none, the local summary takes over its span."""
    memory = ledger.memory
    pending = memory.pending
    if pending is None:
        return
    if pending.text is not None:
        ledger.adopt(memory._replace(pending=None))
        summarize_before(ledger, pending.through, pending.text)
        ledger.count("summary_applied")
    elif pending.failure or (ledger.state.now or 0) > pending.deadline:
        ledger.adopt(memory._replace(pending=None, reason=pending.failure or "no_answer"))
        summarize_before(ledger, pending.through)


def _span(ledger: Ledger, entries: Iterable[Entry]) -> Span:
    return [(entry.end, ledger.messages(entry)) for entry in entries]


def _transcript(ledger: Ledger, through: int) -> tuple[list[tuple[str, str]], int]:
    """The newest messages below `through` that no prose covers, and the position at which they start."""
    mark = ledger.state.settings.texts.cut_mark
    room = min(max(8 * ledger.limit, _SHORTEST_TRANSCRIPT), _LONGEST_TRANSCRIPT)
    first, start = max(ledger.memory.summary.prose_through, ledger.memory.floor), through
    lines: list[tuple[str, str]] = []
    for entry in reversed(ledger.entries):
        if first <= entry.end < through and not entry.permanent and room > 0:
            for message in reversed(ledger.messages(entry)):
                text = plain_text(message)
                if (excess := len(text) - _LONGEST_LINE) > 0:
                    text = text[: _LONGEST_LINE // 2] + fill(mark, characters=excess) + text[-_LONGEST_LINE // 2 :]
                if text.strip():
                    speaker = f"{message.name}: " if message.name and message.role != "tool" else ""
                    lines.append(("tool" if message.origin.kind == "tool" else message.role, speaker + text))
                    room -= len(text) + 32
                    start = min(start, entry.end)
    return lines[::-1], start
