"""Quote the compacted messages that match the current question, in whatever room compaction left."""

import math
import re
import weakref
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple
from zoneinfo import ZoneInfo

import Stemmer

from ctxstream.processors.compaction.words import identifiers, plain_text, sentences, words
from ctxstream.processors.formats.base import Rendered
from ctxstream.processors.ledger.ledger import Ledger
from ctxstream.processors.messages.message import SYSTEM_ROLES, Message
from ctxstream.processors.pausing import may_pause
from ctxstream.processors.plugin.base import Compactor
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.settings.texts import element, quoted
from ctxstream.processors.state.memory import Memory

_K1, _B = 1.2, 0.5
_MOST_TERMS, _MOST_POSTINGS, _MOST_MATCHES, _MOST_SEEDS = 32, 1500, 120, 40
_LONGEST_QUERY, _LONGEST_PASSAGE = 4000, 1000
_NEAR = {-2: 0.15, -1: 0.3, 1: 0.5, 2: 0.3}
_SPEAKER_BOOST, _DATE_BOOST = 2.0, 3.0
_BYTES_PER_TERM_OR_PASSAGE, _BYTES_PER_POSTING = 200, 12

# Quoted text is never cached, so it must earn its place: least readily where the user is not asking anything.
_COVERAGE_OF_QUESTION, _COVERAGE_OF_STATEMENT, _COVERAGE_OF_ASIDE = 0.25, 0.5, 0.7
_LEAST_STRENGTH, _STRENGTH_OF_ASIDE = 0.4, 0.9
_SHORT_MESSAGE_BYTES, _COVERAGE_PER_FURTHER_BYTE = 90, 0.006
"""A longer message brings its own context, and shares some words with anything on the same subject.

Bytes measure how much it says about equally in all scripts, which characters and terms do not.
"""
_LEAST_SHARE_OF_BEST, _SHARE_OF_BEST_PER_TOKEN = 0.1, 1 / 3500
"""The longer the quotation would grow with a passage, the closer to the best match that passage must come."""
_MOST_BYTES_BESIDE_ASIDE = 200
"""Beside more than this, a question such as "Can you review that?" is about the message itself."""
_MOSTLY = 0.6
_MOST_CANDIDATES, _MOST_MISSES = 200, 3
_FRAME_TOKENS = 40

_MONTHS = "january|february|march|april|may|june|july|august|september|october|november|december"
_WRITTEN_DATE = re.compile(
    rf"\b(?:(?P<day>\d\d?)(?:st|nd|rd|th)? )?(?P<month>(?a:{_MONTHS}))\b"  # In ASCII, or a dotless i matches.
    r"(?: (?P<day_after>\d\d?)(?:st|nd|rd|th)?\b)?(?:,? ?(?P<year>\d{4}))?",
    re.IGNORECASE,
)
_NUMERIC_DATE = re.compile(r"(?:(?P<year>\d{4})[-/年])?(?P<month>\d\d?)(?:月|(?<=[-/]\d\d)[-/])(?P<day>\d\d?)?")

_Date = tuple[int, int, int]
"""A year, a month and a day. A part that is not known is 0."""


class _Passage(NamedTuple):
    """Recall searches and quotes passages: whole messages, or parts of long ones."""

    entry: int
    """The index of its exchange in the ledger."""
    message: Message
    text: str
    speaker: str
    dates: tuple[_Date, ...]


class Recall(Compactor):
    """The choice depends only on the question and what came before it, so it holds for a whole tool loop."""

    def applies(self, settings: SessionConfig) -> bool:
        return settings.recall

    def compact(self, ledger: Ledger) -> Memory:
        entries = ledger.entries
        if ledger.question is None or not ledger.memory.compacted_below:
            return ledger.memory
        end = next(index for index in reversed(range(len(entries))) if entries[index] is ledger.question)
        earlier = [entry.prepared or ledger.messages(entry) for entry in entries[:end]]
        index = ledger.derived.get("recall")
        if index is None or earlier[: len(index.exchanges)] != index.exchanges:
            index = ledger.derived["recall"] = _Index()
        for messages in earlier[len(index.exchanges) :]:
            index.add(messages)
        question = "\n".join(message.text for message in ledger.messages(ledger.question))
        allowance = int(ledger.state.settings.recall_share * ledger.budget)
        shown = ledger.memory.view, ledger.bodies[: ledger.turn_start]  # A late result may bring its call back.
        if (asked := (weakref.ref(ledger), end, question, shown, allowance)) != index.asked:
            index.asked, index.chosen, index.quotation = asked, _choose(ledger, index, question, allowance), None
        chosen = index.chosen
        piece = index.quotation = index.quotation or _quotation(ledger, index.passages, chosen)
        while chosen and piece.tokens > min(allowance, ledger.limit - ledger.tokens):
            chosen = chosen[: len(chosen) * 9 // 10]
            piece = _quotation(ledger, index.passages, chosen)
        ledger.quotation, ledger.quoted = piece, {index.passages[one].message.origin.position for one in chosen}
        ledger.count("recalled", len(ledger.quoted))
        return ledger.memory


class _Index:
    """BM25 over a session's messages. It grows by one exchange at a time, which the BM25 libraries' indexes cannot."""

    def __init__(self) -> None:
        self.exchanges: list[Sequence[Message]] = []
        self.passages: list[_Passage] = []
        self.asked: object = None
        """The last search depended on this. `chosen` and `quotation` are its outcome."""
        self.chosen: list[int] = []
        self.quotation: Rendered | None = None
        self._postings: dict[str, array[int]] = defaultdict(partial(array, "I"))
        """Each term maps to the passage of each of its occurrences."""
        self._lengths: list[int] = []
        self._total_length = 0
        self._speakers: dict[str, str] = {}
        self._stamp: _Date | None = None
        """This is the last date that the dialogue wrote out, as transcripts do."""

    @property
    def weight(self) -> int:
        """Estimate the bytes that the index takes in memory."""
        fixed = _BYTES_PER_TERM_OR_PASSAGE * (len(self._postings) + len(self.passages))
        return fixed + _BYTES_PER_POSTING * self._total_length

    def add(self, messages: Sequence[Message]) -> None:
        for message in messages:
            origin = message.origin
            if message.role in SYSTEM_ROLES or origin.position < 0:
                continue
            speaker = "tool" if origin.kind == "tool" else message.name or message.role
            if message.name and message.role != "tool":
                self._speakers |= dict.fromkeys(terms(speaker), speaker)
            if origin.kind != "tool" and (written := _date_in(message.text[:64])) and all(written):
                self._stamp = written
            stored = None if origin.at is None else datetime.fromtimestamp(origin.at // 1000, UTC).timetuple()[:3]
            dates = tuple(filter(None, (stored, self._stamp)))
            for text in _split(plain_text(message)):
                may_pause()
                if found := terms(text):
                    for term in found:
                        self._postings[term].append(len(self.passages))
                    self.passages.append(_Passage(len(self.exchanges), message, text, speaker, dates))
                    self._lengths.append(len(found))
                    self._total_length += len(found)
        self.exchanges.append(messages)

    def search(self, question: str, coverage: float, strength: float) -> list[tuple[float, int]]:
        """Return the passages' scores and indexes, best first, or none if the best is not good enough.

        It must hold the share `coverage` of what the question says, and score `strength` times as much as a match on
        one word that no other passage has.
        """
        question = question[: _LONGEST_QUERY // 2] + " " + question[_LONGEST_QUERY // 2 :][-_LONGEST_QUERY // 2 :]
        asked = dict.fromkeys(terms(question))
        scores, possible = self._bm25([term for term in asked if term not in self._speakers])
        best = max(scores.values(), default=0)
        if not best or best / possible < coverage or best / math.log(1 + len(self.passages)) < strength:
            return []
        matches = sorted(scores, key=scores.__getitem__, reverse=True)[:_MOST_MATCHES]
        # In a dialogue the words of a question are often in one message, and its answer in the next.
        spread = {index: scores[index] for index in matches}
        for seed in matches[:_MOST_SEEDS]:
            for distance, share in _NEAR.items():
                if 0 <= (near := seed + distance) < len(self.passages):
                    spread[near] = (spread.get(near) or scores.get(near, 0)) + share * scores[seed]
        speakers, date = set(map(self._speakers.get, asked)), _date_in(question)
        for index in spread:
            if self.passages[index].speaker in speakers:
                spread[index] *= _SPEAKER_BOOST
            if date and any(_agree(date, other) for other in self.passages[index].dates):
                spread[index] *= _DATE_BOOST
        return sorted(zip(spread.values(), spread, strict=True), reverse=True)

    def _bm25(self, asked: list[str]) -> tuple[dict[int, float], float]:
        """Return each passage's score, and that of a passage of average length with every term once."""
        count, lengths = len(self.passages), self._lengths
        known = sorted(filter(None, map(self._postings.get, asked)), key=len)[:_MOST_TERMS]
        scores: dict[int, float] = defaultdict(float)
        possible, effort = (len(asked) - len(known)) * math.log(1 + count) / 2, 0
        for postings in known:
            if (effort := effort + len(postings)) > _MOST_POSTINGS and scores:
                break  # The rest are common words, which cost the most and say the least.
            frequencies = Counter(postings)
            rarity = math.log(1 + (count - len(frequencies) + 0.5) / (len(frequencies) + 0.5))
            possible += rarity
            top, flat, per_term = rarity * (_K1 + 1), _K1 * (1 - _B), _K1 * _B * count / self._total_length
            for index, frequency in frequencies.items():
                scores[index] += top * frequency / (frequency + flat + per_term * lengths[index])
        return scores, possible


def terms(text: str) -> list[str]:
    """Return the text's words as stems, and its identifiers whole."""
    # A shared stemmer is not safe between threads, and its cache would keep the words of erased sessions.
    stemmer = Stemmer.Stemmer("english", maxCacheSize=0)
    return [*stemmer.stemWords(words(text)), *(f"={name.lower()}" for name in identifiers(text))]


def _choose(ledger: Ledger, index: _Index, message: str, allowance: int) -> list[int]:
    """Return the indexes of the passages to quote, best first."""
    asking = " ".join(sentence for sentence in sentences(message) if sentence.endswith(("?", "？")))
    size, counter = len(message.encode()), ledger.target.counter
    coverage = _COVERAGE_OF_QUESTION if len(asking) > _MOSTLY * len(message) else _COVERAGE_OF_STATEMENT
    coverage += _COVERAGE_PER_FURTHER_BYTE * max(size - _SHORT_MESSAGE_BYTES, 0)
    ranked = index.search(message, coverage, _LEAST_STRENGTH)
    if not ranked and asking and 0 < size - len(asking.encode()) <= _MOST_BYTES_BESIDE_ASIDE:
        ranked = index.search(asking, _COVERAGE_OF_ASIDE, _STRENGTH_OF_ASIDE)  # It may ask about something else.
    room = allowance / counter.safety_factor - _FRAME_TOKENS
    chosen, misses, used = [], 0, 0
    for score, number in ranked[:_MOST_CANDIDATES]:
        worth = (score / ranked[0][0] - _LEAST_SHARE_OF_BEST) / _SHARE_OF_BEST_PER_TOKEN
        if (left := min(room, worth) - used) < 10:
            break
        passage = index.passages[number]
        entry = ledger.entries[passage.entry]
        shown = entry.shown.messages if ledger.shows(entry) else ()
        if any(one is passage.message or passage.text in plain_text(one) for one in shown):
            continue
        if (tokens := counter.count_cached(f"{passage.speaker}: {passage.text}")) <= left:
            chosen.append(number)
            used += tokens
        elif (misses := misses + 1) > _MOST_MISSES:
            break
    return chosen


def _quotation(ledger: Ledger, passages: Sequence[_Passage], chosen: list[int]) -> Rendered:
    settings, shown_at, lines = ledger.state.settings, None, list[str]()
    for index in sorted(chosen):
        passage, at = passages[index], passages[index].message.origin.at
        # One time stands for all the messages of the next hour.
        if at is not None and (shown_at is None or not 0 <= at - shown_at < 3_600_000):
            lines.append(f"({datetime.fromtimestamp(at // 1000, ZoneInfo(settings.timezone)):%Y-%m-%d %H:%M})")
            shown_at = at
        if index - 1 in chosen and passages[index - 1].message is passage.message:
            lines[-1] += passage.text  # The message's text stays unbroken.
        else:
            lines.append(f"{passage.speaker}: {passage.text}")
    text = element("recalled", f"{settings.texts.recall}\n" + quoted("\n".join(lines))) if lines else None
    return ledger.note(text, "recall")


def _split(text: str) -> Iterator[str]:
    start = 0
    while len(text) - start > _LONGEST_PASSAGE:
        breaks = (text.rfind(mark, start + _LONGEST_PASSAGE // 2, start + _LONGEST_PASSAGE) for mark in "\n。.; ")
        end = next((found + 1 for found in breaks if found >= 0), start + _LONGEST_PASSAGE)
        yield text[start:end]
        start = end
    yield text[start:]


def _date_in(text: str) -> _Date | None:
    for found in _WRITTEN_DATE.finditer(text):
        day, year, month = found["day"] or found["day_after"], found["year"], found["month"]
        if day or year or (month.istitle() and found.start()):  # Not "may" or "march" as verbs.
            return int(year or 0), _MONTHS.split("|").index(month.lower()) + 1, int(day or 0)
    numeric = _NUMERIC_DATE.search(text)
    return (int(numeric["year"] or 0), int(numeric["month"]), int(numeric["day"] or 0)) if numeric else None


def _agree(one: _Date, other: _Date) -> bool:
    return one[1] == other[1] and one[0] in (0, other[0]) and one[2] in (0, other[2])
