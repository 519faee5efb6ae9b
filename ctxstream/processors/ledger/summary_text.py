"""Fit a summary to a size, and write it out."""

from collections.abc import Iterable

from ctxstream.processors.messages.markup import element, quoted
from ctxstream.processors.settings.texts import Texts
from ctxstream.processors.state.memory import Item, Memory, Summary
from ctxstream.processors.tokens import TokenCounter

PROSE_SHARE = 0.7
INDEX_SHARE = 0.6
_CALLS_SHARE = 0.25
_KEYWORDS_SHARE = 0.1
_LABEL_TOKENS = 3
# After this many messages an item is worth half of what it was.
_INDEX_HALF_LIFE = 10
_NOTES_HALF_LIFE = 200


def fitted(summary: Summary, tokens: int, counter: TokenCounter, cut_mark: str) -> Summary:
    """Keep what is worth most. Each list takes a share of what those before it left; the index gets the rest."""
    prose = summary.prose and counter.clip(summary.prose, max(int(tokens * PROSE_SHARE), 1), cut_mark)
    room = tokens - counter.count(prose)
    through = summary.prose_through

    def take(items: Iterable[Item], allowance: float, half_life: int) -> tuple[Item, ...]:
        nonlocal room
        chosen, cost = _best(items, int(allowance), half_life, counter)
        room -= cost
        return chosen

    index = take(summary.identifiers, room * INDEX_SHARE, _INDEX_HALF_LIFE)
    room_after_index = room
    calls = take((call for call in summary.calls if call.position >= through), room * _CALLS_SHARE, _INDEX_HALF_LIFE)
    repeated = (word for word in summary.keywords if word.weight > 1 and word.position >= through)
    keywords = take(repeated, room * _KEYWORDS_SHARE, _NOTES_HALF_LIFE)
    notes = take((note for note in summary.notes if note.position >= through), room, _NOTES_HALF_LIFE)
    if room > 0 and len(index) < len(summary.identifiers):
        index_cost = tokens - counter.count(prose) - room_after_index
        index = take(summary.identifiers, room + index_cost, _INDEX_HALF_LIFE)
    # Notes that the prose covers are not shown. A few are kept in case an edit voids the prose.
    spare, _ = _best(
        (note for note in summary.notes if note.position < through), tokens // 2, _NOTES_HALF_LIFE, counter
    )
    return Summary(prose, through, spare + notes, calls, keywords, index)


def summary_text(memory: Memory, texts: Texts, counter: TokenCounter) -> str | None:
    """The message that stands for what was removed. It is there, if only as a mark, whenever anything is covered."""
    summary = memory.summary
    if memory.summary_room is not None:
        summary = fitted(summary, memory.summary_room, counter, texts.cut_mark) if memory.summary_room else Summary()
    body = summary_body(summary, texts)
    if not body and not memory.source:
        return None
    return element("summary", f"{texts.summary}\n{quoted(body)}".rstrip())


def summary_body(summary: Summary, texts: Texts) -> str:
    def uncovered(items: Iterable[Item]) -> list[str]:
        return [item.text for item in items if item.position >= summary.prose_through]

    lines = [summary.prose, *uncovered(summary.notes)]
    for label, items, separator in (
        (texts.summary_calls, uncovered(summary.calls), "; "),
        (texts.summary_keywords, uncovered(summary.keywords), " "),
        (texts.summary_index, [item.text for item in summary.identifiers], " "),
    ):
        lines.append(f"{label} {separator.join(items)}" if items else "")
    return "\n".join(filter(None, lines))


def _best(items: Iterable[Item], tokens: int, half_life: int, counter: TokenCounter) -> tuple[tuple[Item, ...], int]:
    """The items worth most that fit, in the order they came, and their cost."""
    items = list(items)
    newest = max((item.position for item in items), default=0)
    worth = [item.weight / (half_life + newest - item.position) for item in items]
    chosen, cost, misses = [], _LABEL_TOKENS, 0
    for index in sorted(range(len(items)), key=worth.__getitem__, reverse=True):
        text = items[index].text
        price = counter.count_cached(f" {text}") + (" " in text)
        if cost + price <= tokens:
            chosen.append(index)
            cost += price
        elif (misses := misses + 1) > 8:
            break
    return tuple(items[index] for index in sorted(chosen)), cost if chosen else 0
