"""Split long text for the tokenizer, before a word where possible: no token spans such a place, so counts add up."""

import re
from collections.abc import Iterator
from itertools import cycle
from typing import Literal

from ctxstream.processors.pausing import may_pause

Side = Literal["start", "end"]

CHUNK = 8192
"""The most characters in one. tiktoken panics on very long runs of one kind of character."""
_FIRST_WORD_BREAK, _LAST_WORD_BREAK = re.compile(r"\S(?= \w)"), re.compile(r".*\S(?= \w)", re.DOTALL)


def chunks(text: str, *sides: Side) -> Iterator[str]:
    """Each is taken off what is left of the text, from these sides in turn.

    So texts that start or end alike have the same chunks there, whatever lies between.
    """
    start, end, turns = 0, len(text), cycle(sides)
    while end - start > CHUNK:
        may_pause()
        if next(turns) == "end":
            word_break = _FIRST_WORD_BREAK.search(text, end - CHUNK, end - CHUNK // 2)
            cut = word_break.end() if word_break else end - CHUNK
            yield text[cut:end]
            end = cut
        else:
            word_break = _LAST_WORD_BREAK.match(text, start + CHUNK // 2, start + CHUNK)
            cut = word_break.end() if word_break else start + CHUNK
            yield text[start:cut]
            start = cut
    yield text[start:end]
