"""Cut a summary to a size, and write it out."""

import math
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter

from ctxstream.processors.formats.base import Format
from ctxstream.processors.messages.message import Message, Origin
from ctxstream.processors.pausing import may_pause
from ctxstream.processors.settings.texts import Texts, element, fill, quoted
from ctxstream.processors.state.memory import Item, Memory, Summary

PROSE_SHARE = 0.6
PASTE_TOKENS = 800
"""A message that is longer is mostly pasted text. It loses its middle before any other is given up."""
ROUTINE = 1.0
"""This is the weight of a message that says little that others do not."""
_CALLS_SHARE, _INDEX_SHARE = 0.25, 0.2
_SMALL_INDEX_TOKENS, _SMALL_INDEX_SHARE = 400, 0.75
"""In a small summary the index gets more, since it holds the most facts for its size."""
_SMALL_CALLS_TOKENS, _SMALL_CALLS_SHARE = 450, 0.85
_CHARACTERS_PER_TOKEN = 3
_WORTH_CUTTING = 24
_MOST_MISSES, _MOST_LOST = 8, 8
_HALF_LIFE = 10
"""After this many messages, a call or an identifier is worth half of what it was."""

_Index = Callable[[Summary], Iterable[Item]]
"""It gives the identifiers that a summary's other sections lack once they are cut, the best first."""


def summary_message(memory: Memory, target: Format) -> Message | None:
    """Write the message that stands for what was removed. There is one, if only a mark, whenever anything is."""
    summary, texts = memory.summary, target.settings.texts
    if (room := memory.summary_room) is not None:
        for_words = min(sum(essential_sizes(summary, target)), room)
        summary = fitted(summary, for_words, room - for_words, target)
    body = summary_body(summary, texts)
    if not body and not memory.source:
        return None
    tool = target.history_tool_name
    heading = f"{texts.summary} {fill(texts.summary_read_back, tool=tool)}" if tool else texts.summary
    message = Message("user", element("summary", f"{heading}\n{quoted(body)}".rstrip()), origin=Origin("summary"))
    if summary.lost:
        last = summary.lost[-1].position
        return message.warn(f"left out: some instructions or users' words up to message #{last}, beyond the budget")
    return message


def summary_body(summary: Summary, texts: Texts) -> str:
    """Write the LLM's prose, what was said and done in the order of events, the changed files and the index."""
    notes = [note for note in summary.notes if note.position >= summary.prose_through]
    lines = [summary.prose] if summary.prose else []
    for heading, items, separator in (
        (texts.summary_said, _in_order([*summary.said, *notes, *summary.calls, *summary.results]), "\n"),
        (texts.summary_files, summary.files, "\n"),
        (texts.summary_index, summary.identifiers, " "),
    ):
        if items:
            lines.append(separator.join([heading, *(item.text for item in items)]))
    return "\n".join(lines)


def essential_sizes(summary: Summary, target: Format) -> list[int]:
    """Count the tokens of each item that should stay word for word."""
    return [target.counter.scaled(_price(item, target)) for item in (*summary.said, *summary.files)]


def fitted(summary: Summary, for_words: int, for_record: int, target: Format, index: _Index | None = None) -> Summary:
    """Keep what is worth most: in `for_words` tokens what was said and the changed files, in `for_record` the rest."""
    through, space = summary.prose_through, _Space(for_words, target)
    files = space.take(_in_order(summary.files)[::-1], leaving=_claim(summary.said, for_words / 2))
    said = space.take_said(summary.said)
    files = _in_order(files + space.take(_in_order(set(summary.files).difference(files))[::-1]))
    left_out = {*summary.said, *summary.files}.difference(said, files)
    lost = _in_order({*summary.lost, *(Item("", item.position, 0.0) for item in left_out)})[-_MOST_LOST:]

    space.left = for_record
    prose = summary.prose if for_record > 0 else ""
    # The room may have shrunk since the prose was asked for. A cut would spoil it, so it stays whole if it can.
    if target.counter.count_cached(prose) > max(for_record, 0):
        prose = space.cut(prose, max(int(for_record * PROSE_SHARE), 1))
    space.left -= target.counter.count_cached(prose)
    small_index = min(space.left * _SMALL_INDEX_SHARE, _SMALL_INDEX_TOKENS)
    for_index = _claim(summary.identifiers, max(space.left * _INDEX_SHARE, small_index))
    small_calls = min((space.left - for_index) * _SMALL_CALLS_SHARE, _SMALL_CALLS_TOKENS)
    for_calls = _claim(summary.calls, max(space.left * _CALLS_SHARE, small_calls))
    notes = space.take(by_worth(one for one in summary.notes if one.position >= through), for_index + for_calls)
    calls = space.take(by_worth(summary.calls, favours_short=True), leaving=for_index)
    # Notes that the prose covers are not shown. A few are kept in case an edit voids the prose.
    notes += _Space(for_record // 4, target).take(by_worth(one for one in summary.notes if one.position < through))
    sections = Summary(prose, through, _in_order(notes), calls, said=said, files=files, lost=lost)
    space.left = min(space.left, 2 * for_index)
    return sections._replace(identifiers=space.take(index(sections) if index else by_worth(summary.identifiers)))


def by_worth(items: Iterable[Item], favours_short: bool = False) -> list[Item]:
    """Sort the items by their weight and their age, the best first."""
    items = list(items)
    now = _HALF_LIFE + max(map(attrgetter("position"), items), default=0)
    if favours_short:
        return sorted(items, key=lambda item: (now - item.position) / item.weight * math.sqrt(len(item.text)))
    return sorted(items, key=lambda item: (now - item.position) / item.weight)


class _Space:
    """The tokens that are left of a summary."""

    def __init__(self, tokens: int, target: Format) -> None:
        self.left, self._target = tokens, target

    def cut(self, text: str, tokens: int) -> str:
        return self._target.counter.clip(text, tokens, self._target.settings.texts.cut_mark)

    def take(self, items: Iterable[Item], leaving: int = 0) -> tuple[Item, ...]:
        """Try the items in the order given, and return those that fit whole in the order of events."""
        chosen, misses = [], 0
        for item in items:
            if (price := _price(item, self._target)) <= self.left - leaving:
                chosen.append(item)
                self.left -= price
            elif (misses := misses + 1) > _MOST_MISSES:
                break
        return _in_order(chosen)

    def take_said(self, items: Sequence[Item]) -> tuple[Item, ...]:
        """Take all if they fit. If not, pastes lose their middle, then routine messages go, and then the oldest."""
        longest = max(min(PASTE_TOKENS, self.left // 2), _WORTH_CUTTING)
        prices = {item: _price(item, self._target) for item in items}
        # The newest messages stay even if they are routine, since "yes" or "the second one" may still matter.
        newest_first = _in_order(items)[::-1]
        ranked = [*newest_first[:2], *sorted(newest_first[2:], key=lambda item: item.weight <= ROUTINE)]
        chosen = []
        for item in ranked:
            if (price := min(prices[item], longest)) > self.left:
                break
            chosen.append(item)
            self.left -= price
        for place, item in enumerate(chosen):
            if (excess := prices[item] - longest) > self.left:
                tokens = longest + self.left - _WORTH_CUTTING // 2
                chosen[place], self.left = item._replace(text=self.cut(item.text, tokens)), 0
            elif excess > 0:
                self.left -= excess
        return _in_order(chosen)


def _price(item: Item, target: Format) -> int:
    may_pause()
    return target.counter.count_cached(f" {item.text}") + (" " in item.text)


def _claim(items: Iterable[Item], share: float) -> int:
    """Return the share, or less if the items seem not to need it."""
    return int(min(share, sum([len(item.text) + 4 for item in items]) / _CHARACTERS_PER_TOKEN))


def _in_order(items: Iterable[Item]) -> tuple[Item, ...]:
    return tuple(sorted(items, key=attrgetter("position", "text")))
