"""Cut the newest messages when they alone are too much. The user's own words are the last to be cut."""

import math
from collections.abc import Callable

from ctxstream.processors.compaction.selection import history_share, unanswered, unseen
from ctxstream.processors.compaction.summaries import release_before
from ctxstream.processors.ledger.entry import Entry
from ctxstream.processors.ledger.ledger import Ledger
from ctxstream.processors.ledger.summary import essential_sizes
from ctxstream.processors.state.memory import Memory

_Candidate = Callable[[int], Memory]
"""It gives the memory in which something is cut to that many tokens."""

_SHORTEST_CLIP = 8
_WORTHWHILE_CLIP = 64
_MOST_SEARCH_STEPS, _MOST_GUESSES = 24, 8
_SEARCH_PRECISION = 1 / 2000
_NEGLIGIBLE_SIZE, _NEGLIGIBLE_SHARE = 3, 0.05
_FRAMING_TOKENS = 8
_MOST_SHARE_OF_WORDS = 0.25


def cut_hopeless(ledger: Ledger) -> None:
    """Cut what could not fit whole even in an empty history, so that the summary is written for what will be shown."""
    room = ledger.room - sum(ledger.size(entry) for entry in {ledger.question, *ledger.first_entries[:1]} if entry)
    if ledger.tail.tokens > room:
        _cut_tail(ledger, ledger.tokens - ledger.tail.tokens + room // 2, _WORTHWHILE_CLIP)
    room -= ledger.tail.tokens
    newest = _cuttable(unseen(ledger))
    if (size := sum(entry.shown.tokens for entry in newest)) > room:
        goal = ledger.tokens - size + room - _history_share(ledger, room)
        _cut_entries(ledger, newest, goal, _WORTHWHILE_CLIP)


def restore_cut_text(ledger: Ledger) -> None:
    """Undo all cuts, so that each is decided anew. An answered opening message may take only a third of the budget."""
    ledger.adopt(ledger.memory._replace(clips=()))
    third, spared = ledger.budget // 3, {ledger.question, *unanswered(ledger)}
    longest = max(ledger.target.counter.scaled(third + _FRAMING_TOKENS), ledger.room // 2)
    for entry in ledger.first_entries:
        if entry.shown.tokens > longest and entry not in spared and not entry.permanent and ledger.shows(entry):
            _cut_entries(ledger, [entry], ledger.tokens - entry.shown.tokens + third, _WORTHWHILE_CLIP)


def squeeze(ledger: Ledger) -> None:
    """Get under the limit, if anything can, once all that may be summarized has been."""
    if ledger.tokens <= ledger.limit:
        return
    newest = _cuttable(unseen(ledger))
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
        release_before(ledger, max((entry.end for entry in ledger.shown), default=0), keeps_more=False, summarizes=True)
        _shrink_summary(ledger)


def use_free_room(ledger: Ledger) -> None:
    """Give the room that later steps have freed back to the newest results and knowledge, if they were cut."""
    newest, clips = _cuttable(unseen(ledger)), dict(ledger.memory.clips)
    if _is_cut(newest):
        present = min(clips.get(entry.position, ledger.limit) for entry in newest)
        _grow(ledger, _with_clip(ledger, newest), ledger.limit, present, ledger.limit)
    if ledger.memory.tail_clip and ledger.tail.tokens < ledger.surroundings.tail.tokens:
        _grow(ledger, _with_tail_clip(ledger), ledger.limit, ledger.memory.tail_clip[1], ledger.limit)


def _cut_longest(ledger: Ledger, requests: list[Entry]) -> None:
    """The others give way only where they do not fit themselves, so a short opening request stays word for word."""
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
    return max(history_share(room), words)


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
