"""The compactors decide when a request is compacted, and by which steps it is brought within its limit."""

import math
from collections.abc import Callable
from itertools import takewhile

from ctxstream.processors.compaction import selection, summaries
from ctxstream.processors.compaction.working_set import select
from ctxstream.processors.ledger.entry import Entry
from ctxstream.processors.ledger.ledger import Ledger
from ctxstream.processors.ledger.purposes import may_point_back
from ctxstream.processors.ledger.summary import essential_sizes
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
"""This is the size of the summary under a limit on turns or messages, unless `summary_max_tokens` gives one."""
_SHORTEST_CLIP, _WORTHWHILE_CLIP = 8, 64
_MOST_SEARCH_STEPS, _MOST_GUESSES = 24, 8
_SEARCH_PRECISION = 1 / 2000
_NEGLIGIBLE_SIZE, _NEGLIGIBLE_SHARE = 3, 0.05
_FRAMING_TOKENS = 8
_MOST_SHARE_OF_WORDS = 0.25

_Candidate = Callable[[int], Memory]
"""It gives the memory in which something is cut to that many tokens."""


class TokenBudget(Compactor):
    """Keeps the request within `max_context_tokens`.

    1. Below the threshold, do nothing, so that each request starts with the previous one. If nothing needs the room
       above it, wait for the limit.
    2. From there, select what stays. Other results are cleared, and the oldest exchanges are summarized.
    3. If there is an LLM, ask it for that summary, and carry on until the limit while it works.
    4. If the newest messages alone are too much, cut them to the room that is left. The user's own words go last.

    Step 2 also runs when the provider's cache has expired, and when a new result points to one that is not shown.
    """

    def compact(self, ledger: Ledger) -> Memory:
        now = ledger.state.now or 0
        if ledger.memory.pending:
            summaries.take_answer(ledger, select)
        if ledger.memory.held != ledger.question_position and 0 <= ledger.question_position < ledger.memory.cut:
            ledger.adopt(ledger.memory._replace(held=ledger.question_position))
        if ledger.tokens > ledger.limit or _is_due(ledger) or _lacks_what_is_pointed_to(ledger):
            _bring_down(ledger)
        elif 0 < ledger.memory.active_at < now - CACHE_LIFE_MS - _CLOCK_STEP_MS and _may_compact_when_idle(ledger):
            summaries.apply(select(ledger, ledger.memory.cut, is_idle=True))
            _squeeze(ledger)
        # The time is stored only if the next request could be compacted for coming late.
        memory, now = ledger.memory, now if now and ledger.tool_uses and _may_compact_when_idle(ledger) else 0
        return memory if 0 <= now - memory.active_at < _CLOCK_STEP_MS else memory._replace(active_at=now)


class HistoryLimit(Compactor):
    """Summarizes what is older than the last `max_turns` user turns or `history_count` messages."""

    def applies(self, settings: SessionConfig) -> bool:
        return settings.message_limit is not None or settings.max_turns is not None

    def compact(self, ledger: Ledger) -> Memory:
        summaries.take_answer(ledger, _within_limit)
        if (cut := _first_kept(ledger)) <= ledger.memory.cut:
            return ledger.memory
        summaries.apply(chosen := _within_limit(ledger, cut))
        # The cut moves with every turn. An LLM is worth paying only once a good stretch has gathered.
        if summaries.can_ask(ledger):
            unasked = takewhile(lambda entry: entry.end >= ledger.memory.asked_through, reversed(ledger.entries))
            gathered = sum(ledger.whole(one).tokens for one in unasked if one.end < chosen.cut and not one.permanent)
            if gathered > 2 * (chosen.words + chosen.record):
                summaries.ask(chosen)
        return ledger.memory


def _within_limit(ledger: Ledger, cut: int) -> selection.Selection:
    chosen = selection.essentials(ledger, ledger.shown, with_answer=False)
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


def _is_due(ledger: Ledger) -> bool:
    """Say whether to compact before the limit. With no budget or threshold set, a history goes whole while it fits."""
    memory, settings = ledger.memory, ledger.state.settings
    if ledger.tokens < ledger.threshold or memory.pending or selection.headroom(ledger) <= 0:
        return False
    is_asked_for = settings.has_budget or settings.context_compression_threshold != DEFAULT_THRESHOLD
    if not (is_asked_for or settings.compact_from_tokens or memory.compacted_below):
        return False
    staying = selection.essentials(ledger, ledger.shown).tokens + ledger.summary.tokens + ledger.tail.tokens
    return ledger.tokens - ledger.fixed_tokens - staying >= ledger.threshold * _LEAST_GAIN


def _lacks_what_is_pointed_to(ledger: Ledger) -> bool:
    if not (ledger.shown and ledger.shown[-1].is_tool_use and ledger.memory.compacted_below):
        return False
    newest = ledger.shown[-1]
    return any(may_point_back(result.text) for result in newest.exchange.messages[1:]) and any(
        not ledger.shows(entry) or reading.index in ledger.cleared_calls(entry)
        for entry, reading in selection.pointed_to(ledger, ledger.entries, newest.end)
    )


def _may_compact_when_idle(ledger: Ledger) -> bool:
    settings = ledger.state.settings
    return 2 * ledger.tokens >= ledger.budget and settings.compact_when_idle and settings.has_budget


@remembering_counts()
def _bring_down(ledger: Ledger) -> None:
    before, was_over, lacks_result = ledger.memory, ledger.tokens > ledger.limit, _lacks_what_is_pointed_to(ledger)
    _restore_cut_text(ledger)
    if is_over := ledger.tokens > ledger.limit:
        _cut_hopeless(ledger)
    is_settled_by_cuts = was_over and is_over and ledger.tokens <= ledger.limit
    if not is_settled_by_cuts or lacks_result or _is_due(ledger):
        chosen = select(ledger)
        leaving = (entry for entry in ledger.shown if entry.end < chosen.cut and entry not in chosen.staying)
        asks = summaries.can_ask(ledger) and any(leaving)
        if was_over or lacks_result or not asks:
            summaries.apply(chosen)
        else:
            ledger.adopt(before)
        if asks:
            summaries.ask(chosen)
    _squeeze(ledger)
    if was_over:
        _use_free_room(ledger)


def _cut_hopeless(ledger: Ledger) -> None:
    """Cut what could not fit whole even in an empty history, so that the summary is written for what will be shown."""
    room = ledger.room - sum(ledger.size(entry) for entry in {ledger.question, *ledger.first_entries[:1]} if entry)
    if ledger.tail.tokens > room:
        _cut_tail(ledger, ledger.tokens - ledger.tail.tokens + room // 2, _WORTHWHILE_CLIP)
    room -= ledger.tail.tokens
    newest = _cuttable(selection.unseen(ledger))
    if (size := sum(entry.shown.tokens for entry in newest)) > room:
        goal = ledger.tokens - size + room - _history_share(ledger, room)
        _cut_entries(ledger, newest, goal, _WORTHWHILE_CLIP)


def _restore_cut_text(ledger: Ledger) -> None:
    """Undo all cuts, so that each is decided anew. An answered opening message may take only a third of the budget."""
    ledger.adopt(ledger.memory._replace(clips=()))
    third, spared = ledger.budget // 3, {ledger.question, *selection.unanswered(ledger)}
    longest = max(ledger.target.counter.scaled(third + _FRAMING_TOKENS), ledger.room // 2)
    for entry in ledger.first_entries:
        if entry.shown.tokens > longest and entry not in spared and not entry.permanent and ledger.shows(entry):
            _cut_entries(ledger, [entry], ledger.tokens - entry.shown.tokens + third, _WORTHWHILE_CLIP)


def _squeeze(ledger: Ledger) -> None:
    """Get under the limit, if anything can, once all that may be summarized has been."""
    if ledger.tokens <= ledger.limit:
        return
    newest = _cuttable(selection.unseen(ledger))
    if _is_cut(newest) or ledger.tokens - ledger.limit > ledger.summary.tokens:
        _shrink_summary(ledger, _history_share(ledger, ledger.room))
    elif newest:
        _shrink_summary(ledger)
    _cut_entries(ledger, newest, ledger.limit, _WORTHWHILE_CLIP)
    requests = _cuttable(ledger.shown, instructing=True)
    if any(entry.shown.tokens > ledger.room for entry in requests):
        _cut_longest(ledger, requests)
    for shortest in (_WORTHWHILE_CLIP, _SHORTEST_CLIP):
        _cut_entries(ledger, _cuttable(ledger.shown), ledger.limit, shortest)
        _cut_tail(ledger, ledger.limit, shortest)
        _shrink_summary(ledger)
    if ledger.tokens > ledger.limit and requests:
        _cut_longest(ledger, requests)
    if ledger.tokens > ledger.limit:
        summaries.release_before(
            ledger, max((entry.end for entry in ledger.shown), default=0), keeps_more=False, summarizes=True
        )
        _shrink_summary(ledger)


def _use_free_room(ledger: Ledger) -> None:
    """Give the room that later steps have freed back to the newest results and knowledge, if they were cut."""
    newest, clips = _cuttable(selection.unseen(ledger)), dict(ledger.memory.clips)
    if _is_cut(newest):
        present = min(clips.get(entry.position, ledger.limit) for entry in newest)
        _grow(ledger, _with_clip(ledger, newest), ledger.limit, present, ledger.limit)
    if ledger.memory.tail_clip and ledger.tail.tokens < ledger.surroundings.tail.tokens:
        _grow(ledger, _with_tail_clip(ledger), ledger.limit, ledger.memory.tail_clip[1], ledger.limit)


def _cut_longest(ledger: Ledger, requests: list[Entry]) -> None:
    """Cut the longest request, and the others only if that is not enough, so that a short opening one stays whole."""
    # The longest cannot be sent whole either way, so the summary gets its share back.
    ledger.adopt(ledger.memory._replace(summary_room=_history_share(ledger, ledger.room) or None))
    *others, longest = sorted(requests, key=lambda entry: entry.shown.tokens)
    # Once the model has seen it, it leaves room for the tool results to come, so that it is not cut again each time.
    leaves_room = longest.position <= ledger.answer_position and ledger.tokens > ledger.limit
    shortest = max([_WORTHWHILE_CLIP, *(entry.shown.tokens // 2 for entry in others)])
    _cut_entries(ledger, [longest], ledger.threshold if leaves_room else ledger.limit, shortest)
    _shrink_summary(ledger)
    _cut_entries(ledger, requests, ledger.limit, _SHORTEST_CLIP)
    _shrink_summary(ledger)


def _history_share(ledger: Ledger, room: int) -> int:
    """Return the tokens that earlier messages or their summary keep when the newest would not fit even alone."""
    words = min(sum(essential_sizes(ledger.memory.summary, ledger.target)), int(room * _MOST_SHARE_OF_WORDS))
    return max(selection.history_share(room), words)


def _cuttable(entries: list[Entry], instructing: bool = False) -> list[Entry]:
    return [entry for entry in entries if not entry.permanent and (entry.is_question or entry.is_note) == instructing]


def _is_cut(entries: list[Entry]) -> bool:
    return any(entry.shortening and entry.shortening.clip is not None for entry in entries)


def _with_clip(ledger: Ledger, entries: list[Entry]) -> _Candidate:
    before, clips, positions = ledger.memory, dict(ledger.memory.clips), [entry.position for entry in entries]
    return lambda tokens: before._replace(clips=tuple(sorted((clips | dict.fromkeys(positions, tokens)).items())))


def _with_tail_clip(ledger: Ledger) -> _Candidate:
    before, question = ledger.memory, ledger.question_position
    return lambda tokens: before._replace(tail_clip=(question, tokens))


def _cut_entries(ledger: Ledger, entries: list[Entry], goal: int, shortest: int) -> None:
    if sizes := [entry.shown.tokens for entry in entries]:
        _search(ledger, _with_clip(ledger, entries), goal, shortest, max(sizes))
        ledger.count("cut", sum(entry.shown.tokens < size for entry, size in zip(entries, sizes, strict=True)))


def _cut_tail(ledger: Ledger, goal: int, shortest: int) -> None:
    if size := ledger.tail.tokens:
        _search(ledger, _with_tail_clip(ledger), goal, shortest, size)
        ledger.count("cut", ledger.tail.tokens < size)


def _shrink_summary(ledger: Ledger, least: int = 0) -> None:
    before, size = ledger.memory, ledger.summary.tokens
    if size > least:
        _search(ledger, lambda tokens: before._replace(summary_room=tokens), ledger.limit, least, size)


def _search(ledger: Ledger, candidate: _Candidate, goal: int, low: int, high: int) -> None:
    """Adopt about the largest size from `low` to `high` that meets `goal`, or else `low`, if that is any gain."""
    before, tokens_before = ledger.memory, ledger.tokens
    if tokens_before > goal:
        _grow(ledger, candidate, goal, low, min(high, ledger.limit))
        if ledger.tokens >= tokens_before:
            ledger.adopt(before)


def _grow(ledger: Ledger, candidate: _Candidate, goal: int, low: int, high: int) -> None:
    """Adopt `low`, or the largest size up to `high` that meets `goal`."""
    ledger.adopt(candidate(low))
    size, tokens, guess = low, ledger.tokens, 2 * low + 1
    first_size, first_tokens = size, tokens
    free, near = goal - tokens, goal * _SEARCH_PRECISION
    for step in range(_MOST_SEARCH_STEPS):
        if high - low <= low * _SEARCH_PRECISION or free <= near:
            break
        # Texts grow evenly with their size, so a line from the first try soon finds it. Media need bisection.
        if step >= _MOST_GUESSES or not low <= guess <= high + 1:
            guess = math.isqrt(low * high) or high // 2
        last_size, last_tokens, size = size, tokens, min(max(guess, low + 1), high)
        ledger.adopt(candidate(size))
        if (tokens := ledger.tokens) <= goal:
            low, free = size, goal - tokens
        else:
            high = size - 1
        if tokens != last_tokens and (slope := (tokens - first_tokens) / (size - first_size)) > 0:
            # Where many texts are cut alike, a few more tokens for each are not worth another try.
            if 0 <= goal - tokens <= min(_NEGLIGIBLE_SIZE * slope, _NEGLIGIBLE_SHARE * goal):
                break
            guess = int(size + (goal - near / 2 - tokens) / slope)
        else:
            guess = size + 4 * (size - last_size)
    ledger.adopt(candidate(low))
