"""What recall searches and quotes: messages, split if they are long, with the terms that find them."""

import re
import threading
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import NamedTuple

import Stemmer

from ctxstream.processors.compaction.words import identifiers, plain_text, words
from ctxstream.processors.messages.message import Message

_LONGEST_PASSAGE = 1000
_MONTHS = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
]
_MONTH = "|".join(_MONTHS)
_WRITTEN_DATE = re.compile(
    rf"\b(?:(?P<day>\d\d?)(?:st|nd|rd|th)? )?(?P<month>{_MONTH})\b(?: (?P<day_after>\d\d?)(?:st|nd|rd|th)?\b)?"
    r"(?:,? ?(?P<year>\d{4}))?",
    re.IGNORECASE,
)
_NUMERIC_DATE = re.compile(r"(?:(?P<year>\d{4})[-/年])?(?P<month>\d\d?)(?:月|(?<=[-/]\d\d)[-/])(?P<day>\d\d?)?")
_local = threading.local()  # A stemmer is not safe to share between threads.


class Date(NamedTuple):
    """Any part but the month may be unknown."""

    year: int | None
    month: int
    day: int | None

    def includes(self, other: "Date") -> bool:
        return all(mine is None or theirs is None or mine == theirs for mine, theirs in zip(self, other, strict=True))


class Passage(NamedTuple):
    entry: int
    """The index of its exchange in the ledger."""
    message: Message
    text: str
    speaker: str
    dates: tuple[Date, ...]


def split(message: Message) -> Iterator[str]:
    text, start = plain_text(message), 0
    while len(text) - start > _LONGEST_PASSAGE:
        breaks = (text.rfind(mark, start + _LONGEST_PASSAGE // 2, start + _LONGEST_PASSAGE) for mark in "\n。.; ")
        end = next((found + 1 for found in breaks if found >= 0), start + _LONGEST_PASSAGE)
        yield text[start:end]
        start = end
    yield text[start:]


def speaker_of(message: Message) -> str:
    return "tool" if message.origin.kind == "tool" else message.name or message.role


def terms(text: str) -> list[str]:
    """Stemmed words, and identifiers whole."""
    if not hasattr(_local, "stemmer"):
        _local.stemmer = Stemmer.Stemmer("english")
    return [*_local.stemmer.stemWords(words(text)), *(f"={name.lower()}" for name in identifiers(text))]


def date_in(text: str) -> Date | None:
    for found in _WRITTEN_DATE.finditer(text):
        day, year, month = found["day"] or found["day_after"], found["year"], found["month"]
        if day or year or (month.istitle() and found.start()):  # Not "may" or "march" as verbs.
            return Date(_number(year), _MONTHS.index(month.lower()) + 1, _number(day))
    numeric = _NUMERIC_DATE.search(text)
    return Date(_number(numeric["year"]), int(numeric["month"]), _number(numeric["day"])) if numeric else None


def date_at(at: int) -> Date:
    moment = datetime.fromtimestamp(at // 1000, UTC)
    return Date(moment.year, moment.month, moment.day)


def _number(digits: str | None) -> int | None:
    return int(digits) if digits else None
