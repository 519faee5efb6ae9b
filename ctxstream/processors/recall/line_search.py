"""Find the lines that hold a phrase, or enough of its words. Searches are rare, so there is no index to keep."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ctxstream.processors.recall.passages import terms
from ctxstream.processors.recall.sources import Source

_MOST_WORDS = 32
_MOST_MATCHES = 2000
_LEAST_SHARE_OF_WORDS = 0.4
_STARTS_LINE, _EXACT, _OTHER_SIGNS = 4.0, 3.0, 2.0
"""Scores of a phrase. Scattered words score 1 at most."""


class Line(NamedTuple):
    """The characters from `start` to `end` of the source at this index."""

    source: int
    start: int
    end: int


class Hit(NamedTuple):
    """A line, and the offset in its source at which it matched."""

    line: Line
    at: int


def search(sources: Sequence[Source], query: str) -> list[Hit]:
    """Best first, and of equal ones the newest. A line that occurs several times is found once."""
    scored = {line: (score, at) for line, score, at in _by_words(sources, query)}
    words = query.split()[:_MOST_WORDS]
    for line, at in _matches(sources, r"[\W_]{1,8}".join(re.findall(r"[^\W_]+", " ".join(words)))):
        scored[line] = _OTHER_SIGNS, at
    for line, at in _matches(sources, r"\s+".join(map(re.escape, words))):
        text = sources[line.source].text
        scored[line] = _EXACT if text[line.start : at].strip() else _STARTS_LINE, at
        if not text.startswith(words[0], at):  # It differs in case.
            scored[line] = scored[line][0] - 0.5, at
    distinct: dict[str, Hit] = {}
    for line in sorted(scored, key=lambda line: (-scored[line][0], -line.source, line.start)):
        distinct.setdefault(sources[line.source].text[line.start : line.end], Hit(line, scored[line][1]))
    return list(distinct.values())


def _by_words(sources: Sequence[Source], query: str) -> Iterator[tuple[Line, float, int]]:
    # A stem starts each form of its word, except that a final y has become i.
    stems = [term.removesuffix("i") or term for term in dict.fromkeys(terms(query)) if not term.startswith("=")]
    scores: dict[Line, float] = defaultdict(float)
    rarest: dict[Line, tuple[float, int]] = {}
    possible = 0.0
    for stem in stems[:_MOST_WORDS]:
        found = list(_matches(sources, re.escape(stem)))
        rarity = math.log(1 + _MOST_MATCHES / len(found)) if found else 1.0
        possible += rarity
        for line, at in found:
            scores[line] += rarity
            rarest[line] = max(rarest.get(line, (0.0, 0)), (rarity, at))
    for line, score in scores.items():
        if score >= _LEAST_SHARE_OF_WORDS * possible:
            yield line, score / possible, rarest[line][1]


def _matches(sources: Sequence[Source], pattern: str) -> Iterator[tuple[Line, int]]:
    """The first match in each line, from the newest source back."""
    find, left = re.compile(pattern, re.IGNORECASE).search, _MOST_MATCHES if pattern else 0
    for index in range(len(sources) - 1, -1, -1):
        text, start = sources[index].text, 0
        while left and (match := find(text, start)):
            start, left = line_end(text, match.end()), left - 1
            yield Line(index, line_start(text, match.start()), start), match.start()


def line_start(text: str, offset: int) -> int:
    return text.rfind("\n", 0, offset) + 1


def line_end(text: str, offset: int) -> int:
    end = text.find("\n", offset)
    return len(text) if end < 0 else end
