"""Fill the room that the essentials leave: with the newest exchanges, and the results likeliest to be needed again."""

import heapq
import math
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from operator import countOf

from ctxstream.processors.compaction.selection import SMALL_RECORD_TOKENS, Part, Selection, essentials, history_share
from ctxstream.processors.ledger.entry import Entry
from ctxstream.processors.ledger.ledger import Ledger
from ctxstream.processors.ledger.purposes import Reading, argument_values
from ctxstream.processors.pausing import may_pause, with_pauses

# Shares of the room that is free to choose.
_SMALL_ROOM, _LARGE_ROOM = 2000, 100_000
_KEPT_IN_SMALL_ROOM, _KEPT_IN_LARGE_ROOM = 0.28, 0.78
"""Every compaction forfeits the prompt cache. In a larger room that happens more rarely, so it can free less."""
_LEAST_KEPT = 0.04

# A pause keeps 60% to 90% of the exchanges that need not stay: as near as it can to 78% of what a full budget would.
_LEAST_KEPT_WHEN_IDLE, _MOST_KEPT_WHEN_IDLE, _AIM_WHEN_IDLE = 0.6, 0.9, 0.78

# Shares of what is kept.
_NEWEST_SHARE, _CALLS_SHARE = 0.07, 0.02

_FILES_IN_HAND, _SHARE_WITH_BEST, _MOST_MISSES = 2, 0.85, 50
_HALF_LIFE = 9
"""After this many messages, the naming of a file counts half as much."""
_OTHER_OUTPUT_ATTENTION = 0.02
_DAMPING, _AGING = 0.5, 0.16
"""These are the exponents of the attention that a file gets, and of a result's own age."""
_PATCH_WORTH, _EDIT_WORTH = 0.2, 0.4
"""A view is worth 1. A change is safely on disk, and the lines of a patch cannot be quoted as they stand."""
_LINE = re.compile(r"\n[ \t0-9:|→+-]*+(.{11,}\S)")
"""It finds the lines of 12 characters or more, without line numbers, indentation and the signs of a diff."""


def select(ledger: Ledger, cut: int | None = None, is_idle: bool = False) -> Selection:
    """Select what to show after a compaction. Unless `cut` is given, it moves as little as will free enough.

    Anything in the window may be chosen, so a view that was given up comes back when the work returns to its file.
    """
    settings = ledger.state.settings
    has_history_limit = settings.max_turns is not None or settings.message_limit is not None
    chosen = essentials(ledger, ledger.shown if has_history_limit else ledger.entries)
    chosen.cut = max(cut or 0, chosen.cut)
    allowance = _allowance(chosen)
    if is_idle:
        shown = ledger.tokens - ledger.fixed_tokens - ledger.summary.tokens - chosen.tokens
        allowance = max(_LEAST_KEPT_WHEN_IDLE * shown, min(_MOST_KEPT_WHEN_IDLE * shown, _AIM_WHEN_IDLE * allowance))
    goal, for_newest = chosen.tokens + allowance, chosen.tokens + _NEWEST_SHARE * allowance
    newest = sorted([entry for entry in ledger.shown if entry.end >= chosen.cut], key=lambda entry: -entry.end)
    for entry in newest:
        if not chosen.take(for_newest, entry, chosen.clearable(entry) if entry.end >= chosen.since else ()):
            break
    for entry in newest if cut is not None else ():
        chosen.take(math.inf, entry)
    for_calls = sum(chosen.price_when_cleared(entry) for entry in newest if entry not in chosen.staying)
    _WorkingSet(chosen).fill(goal - min(for_calls, _CALLS_SHARE * allowance))
    for entry in newest:
        if not chosen.take(goal, entry):
            chosen.cut = entry.end + 1
            break
    return chosen


def _allowance(chosen: Selection) -> float:
    """Return the tokens for exchanges that need not stay."""
    size = math.log(max(chosen.room, _SMALL_ROOM) / _SMALL_ROOM, _LARGE_ROOM / _SMALL_ROOM)
    kept = _KEPT_IN_SMALL_ROOM + min(size, 1) * (_KEPT_IN_LARGE_ROOM - _KEPT_IN_SMALL_ROOM)
    free = chosen.usable - chosen.tokens
    least = _LEAST_KEPT * chosen.usable
    if 2 * free < chosen.usable:
        least = min(history_share(chosen.usable), free - max(chosen.words, chosen.ledger.summary.tokens))
    return max(kept * free - (chosen.words + chosen.record), least)


class _WorkingSet:
    """The calls in a window, with the lines that each shows or changes. Lines tell a repeat whatever tool made it."""

    def __init__(self, chosen: Selection) -> None:
        window = [entry for entry in chosen.entries if entry.end >= chosen.since]
        self._chosen, self._newest = chosen, max([entry.end for entry in window], default=0)
        self._calls: list[Part] = []
        """The newest comes first."""
        self._attention: dict[str, float] = defaultdict(float)
        """It tells how often and how lately each file was named. The names in the current request do not age."""
        self._changes: dict[str, list[Part]] = defaultdict(list)
        self._shown: dict[int, int] = {}
        """Each line of the views that stay maps to the position of the newest that has it."""
        is_current = True
        for entry in with_pauses(reversed(window)):
            age, readings = _HALF_LIFE + self._newest - entry.end, chosen.entries[entry]
            if is_current and readings[0].is_typed:
                age, is_current = min(age, 2 * _HALF_LIFE), False
            for reading in readings:
                for name in reading.names:
                    self._attention[name] += 1 / age / len(reading.names) ** 0.5
                    if reading.purpose == "change" and reading.index >= 0:
                        self._changes[name].append((entry, reading))
            for reading in readings[:0:-1]:
                self._calls.append((entry, reading))
                if reading.index in chosen.staying.get(entry, ()):
                    self._note_shown(entry, reading)

    def fill(self, limit: float) -> None:
        """Take the results that are worth most, each with the later changes to what it shows."""
        chosen, misses = self._chosen, 0
        # The file in hand may be larger than what a compaction keeps. It stays all the same, if it leaves room to work.
        limit_of_best = max(limit, _SHARE_WITH_BEST * chosen.usable - (chosen.words + chosen.record))
        # It may have been read in pages. They get back half of the summary's record, and in a small room all of it.
        for_pages = max(chosen.record / 2, min(chosen.record, SMALL_RECORD_TOKENS))
        limit_of_pages, in_hand = min(limit + for_pages, limit_of_best), set[tuple[str, ...]]()
        for rank, (entry, reading) in enumerate(self._best_first()):
            own_limit = limit
            if reading.purpose == "view" and (reading.files in in_hand or len(in_hand) < _FILES_IN_HAND):
                in_hand.add(reading.files)
                own_limit = limit_of_best if rank < _FILES_IN_HAND else limit_of_pages
            if chosen.take(own_limit, entry, [reading.index], self._later_changes(entry, reading)):
                self._note_shown(entry, reading)
            elif (misses := misses + 1) > _MOST_MISSES:
                break

    def _best_first(self) -> Iterator[Part]:
        """Yield the calls by their worth, which falls as newer views with the same lines are taken."""
        queue = sorted(self._ranked())
        while queue:
            may_pause()
            rank, number, worth = heapq.heappop(queue)
            entry, reading = self._calls[number]
            if reading.purpose != "change" and reading.index not in self._chosen.savings(entry):
                continue
            repeated = len(self._repeated(entry, reading)) / max(len(_lines(reading)), 1)
            if (lowered := -worth * (1 - repeated) ** 2) == rank:
                yield entry, reading
            elif lowered:
                heapq.heappush(queue, (lowered, number, worth))

    def _note_shown(self, entry: Entry, reading: Reading) -> None:
        if reading.purpose == "view":
            self._shown |= dict.fromkeys(set(_lines(reading)).difference(self._repeated(entry, reading)), entry.end)

    def _later_changes(self, entry: Entry, reading: Reading) -> list[Entry]:
        """Find the later changes to what this call shows. Without them it would mislead."""
        later = [part for name in reading.names for part in self._changes[name] if part[0].end > entry.end]
        # A line that recurs, such as the end of a block, does not tell where a change was made.
        unique = set(_lines(reading)[: reading.unique_lines] if later else ())
        return [entry for entry, change in later if not unique.isdisjoint(_lines(change))]

    def _repeated(self, entry: Entry, reading: Reading) -> list[int]:
        return [line for line in self._shown.keys() & _lines(reading) if self._shown[line] >= entry.end]

    def _ranked(self) -> Iterator[tuple[float, int, float]]:
        """A result is worth the attention that its files get. One that a later run of its call replaces has none."""
        made_again = set()
        for number, (entry, reading) in enumerate(self._calls):
            call, age = reading.call, _HALF_LIFE + self._newest - entry.end
            if (call.name, call.arguments) in made_again:
                continue
            if not reading.points_back:
                made_again.add((call.name, call.arguments))
            worth = _OTHER_OUTPUT_ATTENTION / age
            if reading.names and reading.purpose != "output":
                worth = sum(map(self._attention.__getitem__, reading.names)) / len(reading.names)
            if reading.purpose == "change":
                worth *= _PATCH_WORTH if "\\n+" in call.arguments or "\n+" in call.arguments else _EDIT_WORTH
            worth = worth**_DAMPING / age**_AGING
            yield -worth, number, worth


def _lines(reading: Reading) -> Sequence[int]:
    """Hash the lines of a change, or else of a result, except those that only name one of its files."""
    if reading.lines is None:
        may_pause()
        is_change = reading.purpose == "change"
        texts = [text for _, text in argument_values(reading.call)] if is_change else [m.text for m in reading.messages]
        counts = Counter(_LINE.findall("\n".join(["", *texts])))
        for file in reading.files:
            counts.pop(file, None)
        reading.lines = array("q", map(hash, sorted(counts, key=counts.__getitem__)))
        reading.unique_lines = countOf(counts.values(), 1)
    return reading.lines
