"""What to do when the newest messages alone are too much. The user's own words are the last to be cut."""

from collections.abc import Callable

from ctxstream.processors.ledger.entry import Entry
from ctxstream.processors.ledger.ledger import Ledger
from ctxstream.processors.state.memory import Memory

_SHORTEST_CLIP = 8
_WORTHWHILE_CLIP = 64
_SEARCH_STEPS = 7


def cut_hopeless(ledger: Ledger, newest: list[Entry]) -> None:
    """Cut what could not fit whole even in an empty history, before it costs the session everything else."""
    room = ledger.limit - ledger.fixed_tokens - (ledger.question.shown.tokens if ledger.question else 0)
    if ledger.tail.tokens > room:
        _cut_tail(ledger, ledger.tokens - ledger.tail.tokens + room // 2, _WORTHWHILE_CLIP)
    size = sum(entry.shown.tokens for entry in newest)
    if size > room - ledger.tail.tokens:
        _cut_entries(ledger, newest, ledger.tokens - size + (room - ledger.tail.tokens) // 2, _WORTHWHILE_CLIP)


def squeeze(ledger: Ledger) -> None:
    """Get under the limit, if anything can, once all that may be summarized has been."""
    question = [entry for entry in ledger.shown if entry is ledger.question and not entry.permanent]
    others = [entry for entry in ledger.shown if entry is not ledger.question and not entry.permanent]
    for shortest in (_WORTHWHILE_CLIP, _SHORTEST_CLIP):
        if ledger.tokens > ledger.limit:
            _cut_entries(ledger, others, ledger.limit, shortest)
        if ledger.tokens > ledger.limit:
            _cut_tail(ledger, ledger.limit, shortest)
        if ledger.tokens > ledger.limit:
            _shrink_summary(ledger)
    if ledger.tokens > ledger.limit and question:
        # The question is lost as a whole either way, so the summary comes back, and the model's tools get room too.
        ledger.adopt(ledger.memory._replace(summary_room=None))
        _cut_entries(ledger, question, ledger.threshold, _WORTHWHILE_CLIP)
        if ledger.tokens > ledger.limit:
            _shrink_summary(ledger)
        if ledger.tokens > ledger.limit:
            _cut_entries(ledger, question, ledger.limit, _SHORTEST_CLIP)


def _cut_entries(ledger: Ledger, entries: list[Entry], goal: int, shortest: int) -> None:
    before = ledger.memory
    sizes = [entry.shown.tokens for entry in entries]

    def with_clip(tokens: int) -> Memory:
        clips = dict(before.clips) | {entry.position: tokens for entry in entries}
        return before._replace(clips=tuple(sorted(clips.items())))

    if entries:
        _search(ledger, with_clip, goal, shortest, max(sizes))
        ledger.count("cut", sum(entry.shown.tokens < size for entry, size in zip(entries, sizes, strict=True)))


def _cut_tail(ledger: Ledger, goal: int, shortest: int) -> None:
    before, size, question = ledger.memory, ledger.tail.tokens, ledger.question_position
    if size:
        _search(ledger, lambda tokens: before._replace(tail_clip=(question, tokens)), goal, shortest, size)
        ledger.count("cut", ledger.tail.tokens < size)


def _shrink_summary(ledger: Ledger) -> None:
    before = ledger.memory
    if ledger.summary.tokens:
        _search(ledger, lambda tokens: before._replace(summary_room=tokens), ledger.limit, 0, ledger.summary.tokens)


def _search(ledger: Ledger, candidate: Callable[[int], Memory], goal: int, low: int, high: int) -> None:
    """Adopt about the largest size from `low` to `high` that meets `goal`, or else `low`, if that is any gain."""
    before, tokens_before = ledger.memory, ledger.tokens
    high = min(high, ledger.limit)
    for _ in range(_SEARCH_STEPS):
        if low >= high:
            break
        middle = (low + high + 1) // 2
        ledger.adopt(candidate(middle))
        low, high = (middle, high) if ledger.tokens <= goal else (low, middle - 1)
    ledger.adopt(candidate(low))
    if ledger.tokens >= tokens_before:
        ledger.adopt(before)
