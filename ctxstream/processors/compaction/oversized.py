"""What to do when the newest messages alone are too much. The user's own words are the last to be cut."""

from collections.abc import Callable

from ctxstream.processors.compaction.protection import required, unseen
from ctxstream.processors.compaction.summaries import summarize_before
from ctxstream.processors.ledger.entry import Entry
from ctxstream.processors.ledger.ledger import Ledger
from ctxstream.processors.state.memory import Memory
from ctxstream.processors.tokens.counter import remembering_counts

_SHORTEST_CLIP = 8
_WORTHWHILE_CLIP = 64
_SEARCH_STEPS = 7
_FRAMING_TOKENS = 8
_NEARLY = 0.8


def cut_hopeless(ledger: Ledger) -> None:
    """Cut what could not fit whole even in an empty history, before it costs the session everything else."""
    question = ledger.question
    room = ledger.room - (question.shown.tokens if question and question is not ledger.first_request else 0)
    if ledger.tail.tokens > room:
        _cut_tail(ledger, ledger.tokens - ledger.tail.tokens + room // 2, _WORTHWHILE_CLIP)
    newest = [entry for entry in unseen(ledger) if not entry.permanent and not _instructs(entry)]
    size = sum(entry.shown.tokens for entry in newest)
    if size > room - ledger.tail.tokens:
        _cut_entries(ledger, newest, ledger.tokens - size + (room - ledger.tail.tokens) // 2, _WORTHWHILE_CLIP)


def cut_opening_request(ledger: Ledger) -> None:
    """Once later requests follow it, it may take a third of the budget. If it was squeezed, it gets that back."""
    opening, third = ledger.first_request, ledger.budget // 3
    if opening is None or opening is ledger.question or opening.permanent:
        return
    if opening.shown is not ledger.whole(opening):
        if _NEARLY * third <= opening.shown.tokens <= third:
            return
        clips = tuple(clip for clip in ledger.memory.clips if clip[0] != opening.position)
        ledger.adopt(ledger.memory._replace(clips=clips))
    if opening.shown.tokens > ledger.target.counter.scaled(third + _FRAMING_TOKENS):
        _cut_entries(ledger, [opening], ledger.tokens - opening.shown.tokens + third, _WORTHWHILE_CLIP)


def squeeze(ledger: Ledger) -> None:
    """Get under the limit, if anything can, once all that may be summarized has been."""
    for shortest in (_WORTHWHILE_CLIP, _SHORTEST_CLIP):
        if ledger.tokens > ledger.limit:
            _cut_entries(ledger, _cuttable(ledger, instructing=False), ledger.limit, shortest)
        if ledger.tokens > ledger.limit:
            _cut_tail(ledger, ledger.limit, shortest)
        if ledger.tokens > ledger.limit:
            _shrink_summary(ledger)
    if ledger.tokens > ledger.limit and (requests := _cuttable(ledger, instructing=True)):
        # The longest is lost as a whole either way, so the summary comes back, and the model's tools get room too.
        ledger.adopt(ledger.memory._replace(summary_room=None))
        _cut_longest(ledger, requests)
    if ledger.tokens > ledger.limit:
        summarize_before(ledger, max((entry.end for entry in ledger.shown), default=0), staying=required(ledger))
        _shrink_summary(ledger)


def _cut_longest(ledger: Ledger, requests: list[Entry]) -> None:
    """The others give way only where they do not fit themselves, so a short opening request stays word for word."""
    *others, longest = sorted(requests, key=lambda entry: entry.shown.tokens)
    for entries, goal, shortest in (
        ([longest], ledger.threshold, max([_WORTHWHILE_CLIP, *(entry.shown.tokens // 2 for entry in others)])),
        (requests, ledger.limit, _SHORTEST_CLIP),
    ):
        if ledger.tokens > ledger.limit:
            _cut_entries(ledger, entries, goal, shortest)
        if ledger.tokens > ledger.limit:
            _shrink_summary(ledger)


def _instructs(entry: Entry) -> bool:
    return entry.is_question or entry.is_note


def _cuttable(ledger: Ledger, instructing: bool) -> list[Entry]:
    return [entry for entry in ledger.shown if not entry.permanent and _instructs(entry) == instructing]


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


@remembering_counts()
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
