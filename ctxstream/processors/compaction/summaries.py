"""Carry out a selection: with a local summary at once, or by asking an LLM and swapping its answer in later."""

import hashlib
from collections.abc import Callable

from ctxstream.processors.compaction.local_summary import SummaryWriter
from ctxstream.processors.compaction.selection import Selection, essentials, has_llm, readings, required
from ctxstream.processors.compaction.words import plain_text, without_middle
from ctxstream.processors.ledger.ledger import Ledger
from ctxstream.processors.ledger.summary import PROSE_SHARE, summary_body
from ctxstream.processors.messages.json_text import dumps
from ctxstream.processors.state.memory import Pending, Summary, SummaryTask

_LONGEST_LINE = 24_000
_SHORTEST_TRANSCRIPT, _LONGEST_TRANSCRIPT = 200_000, 2_000_000
_MOST_PROSE_TOKENS = 4000
_MOST_SHARE_OF_REMOVED = 0.4
"""A summary that is not much smaller than what it replaces would be no gain."""


def apply(chosen: Selection, prose: Summary | None = None) -> None:
    """Show what was chosen, and add the rest to the summary. `prose` is an LLM's account of what is below the cut."""
    ledger = chosen.ledger
    before, tokens_before, factor = ledger.memory, ledger.tokens, ledger.target.counter.safety_factor
    summary_tokens = int(ledger.summary.tokens / factor)
    was_shown = {entry: ledger.cleared_calls(entry) for entry in ledger.shown}
    _move_cut(chosen)
    if ledger.memory.view == before.view and prose is None:
        return
    leaving = [entry for entry in was_shown if not ledger.shows(entry)]
    earlier = before.summary._replace(prose=prose.prose, prose_through=prose.prose_through) if prose else before.summary
    words, record = int(chosen.words / factor), int(chosen.record / factor)
    if prose is None:
        record = min(record, summary_tokens + int(max(tokens_before - ledger.tokens, 0) * _MOST_SHARE_OF_REMOVED))
    writer = SummaryWriter(ledger, earlier, words, record)
    for entry in leaving:
        writer.add_exchange(entry, was_shown[entry])
    for entry in ledger.shown:
        if entry in was_shown and (newly_cleared := ledger.cleared_calls(entry) - was_shown[entry]):
            writer.add_results(entry, newly_cleared)
            ledger.count("cleared", len(newly_cleared))
    for entry in was_shown:
        if entry.end < ledger.memory.compacted_below:
            writer.add_changed_files(entry)
    ledger.count("summarized", sum(len(entry.exchange.messages) for entry in leaving))
    returning = [entry for entry in ledger.shown if entry not in was_shown]
    covered = sum(ledger.whole(one).tokens for one in leaving) - sum(ledger.whole(one).tokens for one in returning)
    memory = ledger.memory._replace(
        summary=writer.summary(),
        summary_room=None,
        covered_tokens=max(before.covered_tokens + covered, 0),
        source="llm" if prose else "local" if leaving else before.source,
        reason=None if prose else before.reason,
    )
    ledger.adopt(memory)


def release_before(ledger: Ledger, boundary: int, keeps_more: bool, summarizes: bool) -> None:
    """Stop showing what ends below `boundary`, except what is required and, if `keeps_more`, what is essential."""
    if keeps_more:
        chosen = essentials(ledger, ledger.shown)
    else:
        chosen = Selection(ledger, ledger.shown)
        chosen.require(required(ledger))
    chosen.keep_from(boundary)
    if summarizes:
        apply(chosen)
    else:
        _move_cut(chosen)


def _move_cut(chosen: Selection) -> None:
    ledger, cut = chosen.ledger, chosen.cut
    memory, question = ledger.memory, ledger.question
    below = (entry for entry in chosen.staying if entry.end < cut and not entry.permanent)
    kept = {entry.position for entry in below if ledger.whole(entry).json}
    shown = [entry for entry in chosen.entries if entry.end >= cut or entry.position in kept]
    positions = {entry.position for entry in shown} | {ledger.question_position}
    cleared = {entry: chosen.clearable(entry).keys() - chosen.staying.get(entry, set()) for entry in shown}
    memory = memory._replace(
        cut=cut,
        notes_cut=cut,
        held=question.position if question and question.position < cut else -1,
        kept=tuple(sorted(kept)),
        cleared_results=tuple(sorted((*entry.key, index) for entry, calls in cleared.items() for index in calls)),
        clips=tuple(clip for clip in memory.clips if clip[0] in positions),
    )
    ledger.adopt(memory)


def can_ask(ledger: Ledger) -> bool:
    return has_llm(ledger) and ledger.memory.pending is None


def ask(chosen: Selection) -> None:
    """Request prose for everything below the chosen cut, rolling the present prose forward."""
    ledger, through = chosen.ledger, chosen.cut
    memory, state = ledger.memory, ledger.state
    lines, start = _transcript(chosen)
    if not lines:
        return
    previous = summary_body(_known_before(memory.summary, start), state.settings.texts)
    max_tokens = min(int(chosen.record * PROSE_SHARE / ledger.target.counter.safety_factor) or 1, _MOST_PROSE_TOKENS)
    request_id = hashlib.sha256(dumps([previous, lines, max_tokens])).hexdigest()[:32]
    ledger.summary_task = SummaryTask(request_id, previous, tuple(lines), max_tokens)
    now = state.now or 0
    pending = Pending(request_id, through, now, now + (state.summary_wait_ms or 0))
    ledger.adopt(memory._replace(pending=pending, asked_through=through))
    ledger.count("summary_requested")


def take_answer(ledger: Ledger, choose: Callable[[Ledger, int], Selection]) -> None:
    """Swap in the awaited prose. If there will be none, the local summary takes over its span."""
    memory = ledger.memory
    if (pending := memory.pending) is None:
        return
    if pending.text is not None:
        ledger.adopt(memory._replace(pending=None))
        apply(choose(ledger, pending.through), Summary(pending.text, pending.through))
        ledger.count("summary_applied")
    elif pending.failure or (ledger.state.now or 0) > pending.deadline:
        ledger.adopt(memory._replace(pending=None, reason=pending.failure or "no_answer"))
        if pending.through > memory.cut:
            apply(choose(ledger, pending.through))


def _known_before(summary: Summary, start: int) -> Summary:
    """Keep the prose, and the items for messages that have left the window or that the transcript has no room for."""
    summary = summary.before(start)
    said = tuple(item for item in summary.said if item.position >= summary.prose_through)
    calls = tuple(item for item in summary.calls if item.position >= summary.prose_through)
    return summary._replace(said=said, calls=calls, results=(), identifiers=(), files=())


def _transcript(chosen: Selection) -> tuple[list[tuple[str, str]], int]:
    """Return the newest messages below the cut that no prose covers, and the position at which they start."""
    ledger, through = chosen.ledger, chosen.cut
    mark = ledger.state.settings.texts.cut_mark
    room = min(max(8 * ledger.limit, _SHORTEST_TRANSCRIPT), _LONGEST_TRANSCRIPT)
    first, start = max(ledger.memory.summary.prose_through, ledger.memory.floor), through
    lines: list[tuple[str, str]] = []
    standing = {one for one in chosen.staying if one.is_note or readings(ledger, one)[0].purpose == "instructions"}
    for entry in reversed(ledger.entries):
        if first <= entry.end < through and not entry.permanent and entry not in standing and room > 0:
            for message in reversed(ledger.messages(entry)):
                text = without_middle(plain_text(message), _LONGEST_LINE, mark)
                if text.strip() and message.origin.kind != "added":
                    speaker = f"{message.name}: " if message.name and message.role != "tool" else ""
                    lines.append(("tool" if message.origin.kind == "tool" else message.role, speaker + text))
                    room -= len(text) + 32
                    start = min(start, entry.end)
    return lines[::-1], start
