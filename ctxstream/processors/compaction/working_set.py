"""Rank old tool results by how likely the agent is to need them again."""

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import filterfalse

from ctxstream.processors.compaction import protection
from ctxstream.processors.compaction.protection import Part
from ctxstream.processors.ledger.entry import Entry
from ctxstream.processors.ledger.ledger import Ledger
from ctxstream.processors.ledger.purposes import Reading, argument_values, base_name, calls_of
from ctxstream.processors.pausing import may_pause

_HALF_LIFE = 9
"""After this many messages, the naming of a file counts half as much."""
_OTHER_OUTPUT_ATTENTION = 0.02
_DAMPING, _AGING = 0.5, 0.16
"""Exponents of the attention that a file gets, and of a result's own age."""
_PATCH_WORTH, _EDIT_WORTH = 0.2, 0.4
"""Beside a view's. A change is safely on disk, and the lines of a patch cannot be quoted as they stand."""
_LINE = re.compile(r"\n[ \t0-9:|→+-]*+(.{11,}\S)")
"""It finds the lines of 12 characters or more, without line numbers, indentation and the signs of a diff."""


class WorkingSet:
    """The calls in a window, with the lines that each shows or changes. Lines tell a repeat whatever tool made it."""

    def __init__(self, ledger: Ledger, entries: Sequence[Entry]) -> None:
        self._ledger, self._entries = ledger, entries
        self._calls = {(entry, index): call for entry in entries for index, call in enumerate(calls_of(entry.exchange))}
        self._lines: dict[tuple[Entry, int], Counter[str]] = {}
        self._shown: dict[str, int] = {}
        """For each line of the views that stay, the position of the newest that has it."""
        self._changes: dict[str, list[tuple[Entry, int]]] = defaultdict(list)
        for call in self._calls:
            for file in self._reading(*call).files if self._reading(*call).purpose == "change" else ():
                self._changes[base_name(file)].append(call)

    def best_first(self) -> Iterator[tuple[Entry, int]]:
        """Yield the calls by their worth, which falls as `note_shown` learns of newer views with the same lines."""
        queue = [(-worth, number, worth, call) for number, (worth, call) in enumerate(self._worths())]
        heapq.heapify(queue)
        while queue:
            rank, number, worth, call = heapq.heappop(queue)
            lines = self._lines_of(*call)
            positions = map(self._shown.__getitem__, self._shown.keys() & lines.keys())
            repeated = sum(position >= call[0].end for position in positions) / max(len(lines), 1)
            if (lowered := -worth * (1 - repeated) ** 2) == rank:
                if self._reading(*call).purpose == "change" or call[1] in protection.clearable(self._ledger, call[0]):
                    yield call
            elif lowered:
                heapq.heappush(queue, (lowered, number, worth, call))

    def note_shown(self, entry: Entry, index: int) -> None:
        """Take note that this call's result stays whole."""
        if self._reading(entry, index).purpose == "view":
            self._shown |= {line: max(self._shown.get(line, 0), entry.end) for line in self._lines_of(entry, index)}

    def later_changes(self, entry: Entry, index: int) -> Iterator[Part]:
        """Yield the later changes to what this call shows. Without them it would mislead."""
        lines = self._lines_of(entry, index)
        for file in self._reading(entry, index).files:
            for later, place in self._changes[base_name(file)]:
                shared = lines.keys() & self._lines_of(later, place).keys() if later.end > entry.end else ()
                # A line that recurs, such as the end of a block, does not tell where a change was made.
                if any(lines[line] == 1 for line in shared):
                    yield later, None

    def _worths(self) -> Iterator[tuple[float, tuple[Entry, int]]]:
        """A result is worth the attention that its files get. One that a later run of its call replaces has none."""
        newest = max((entry.end for entry in self._entries), default=0)
        ages = {entry: _HALF_LIFE + newest - entry.end for entry in reversed(self._entries)}
        attention, made_again = self._attention(ages), set()
        for (entry, index), (call, _) in reversed(self._calls.items()):
            reading = self._reading(entry, index)
            if (call.name, call.arguments) in made_again:
                continue
            if not reading.points_back:
                made_again.add((call.name, call.arguments))
            worth = _OTHER_OUTPUT_ATTENTION / ages[entry]
            if reading.files and reading.purpose != "output":
                worth = sum(attention[base_name(file)] for file in reading.files) / len(reading.files)
            if reading.purpose == "change":
                worth *= _PATCH_WORTH if "\\n+" in call.arguments or "\n+" in call.arguments else _EDIT_WORTH
            yield worth**_DAMPING / ages[entry] ** _AGING, (entry, index)

    def _attention(self, ages: dict[Entry, int]) -> dict[str, float]:
        """How often and how lately each file was named. The names in the current request do not age."""
        attention: dict[str, float] = defaultdict(float)
        is_current = True
        for entry, age in ages.items():
            if is_current and protection.is_typed(self._ledger, entry):
                age, is_current = min(age, 2 * _HALF_LIFE), False
            for reading in protection.readings(self._ledger, entry):
                for file in reading.files:
                    attention[base_name(file)] += 1 / age / len(reading.files) ** 0.5
        return attention

    def _reading(self, entry: Entry, index: int) -> Reading:
        return protection.readings(self._ledger, entry)[index + 1]

    def _lines_of(self, entry: Entry, index: int) -> Counter[str]:
        """Count the lines of a change, or else of a result, except those that only name one of its files."""
        if (entry, index) not in self._lines:
            may_pause()
            call, results = self._calls[entry, index]
            is_change = self._reading(entry, index).purpose == "change"
            texts = [value for _, value in argument_values(call)] if is_change else [one.text for one in results]
            lines = _LINE.findall("\n".join(["", *texts]))
            self._lines[entry, index] = Counter(filterfalse(set(self._reading(entry, index).files).__contains__, lines))
        return self._lines[entry, index]
