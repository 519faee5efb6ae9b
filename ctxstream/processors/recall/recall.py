"""Quote the compacted messages that match the current question, in whatever room compaction left."""

import weakref
from collections.abc import Sequence
from datetime import datetime
from zoneinfo import ZoneInfo

from ctxstream.processors.compaction.words import plain_text, sentences
from ctxstream.processors.formats.base import Rendered
from ctxstream.processors.ledger.ledger import Ledger
from ctxstream.processors.messages.message import element, quoted
from ctxstream.processors.plugin.base import Compactor
from ctxstream.processors.recall.index import Index, Passage, Ranking
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.state.memory import Memory

# Quoted text is never cached, so it must earn its place: least readily where the user is not asking anything.
_COVERAGE_OF_QUESTION = 0.25
_COVERAGE_OF_STATEMENT = 0.5
_SHORT_MESSAGE_BYTES, _COVERAGE_PER_FURTHER_BYTE = 90, 0.006
"""A longer message brings its own context, and shares some words with anything on the same subject.

Bytes measure how much it says about equally in all scripts, which characters and terms do not.
"""
_COVERAGE_OF_ASIDE = 0.7
_LEAST_STRENGTH = 0.4
_STRENGTH_OF_ASIDE = 0.9
_LEAST_SHARE_OF_BEST, _SHARE_OF_BEST_PER_TOKEN = 0.1, 1 / 3500
"""The longer the quotation would grow with a passage, the closer to the best match that passage must come."""
_MOST_BYTES_BESIDE_ASIDE = 200
"""Beside more than this, a question such as "Can you review that?" is about the message itself."""
_MOSTLY = 0.6
_MOST_CANDIDATES, _MOST_MISSES = 200, 3
_FRAME_TOKENS = 40


class Recall(Compactor):
    """The choice depends only on the question and what came before it, so it holds for a whole tool loop."""

    def applies(self, settings: SessionConfig) -> bool:
        return settings.recall

    def compact(self, ledger: Ledger) -> Memory:
        memory, settings = ledger.memory, ledger.state.settings
        if ledger.question is None or not memory.compacted_below:
            return memory
        search = ledger.derived.setdefault(Recall.__name__, _Search())
        allowance = int(settings.recall_share * ledger.budget)
        chosen = search.choose(ledger, allowance)
        piece = search.quote(ledger, chosen)
        while chosen and piece.tokens > min(allowance, ledger.limit - ledger.tokens):
            chosen = chosen[: len(chosen) * 9 // 10]
            piece = search.quote(ledger, chosen)
        ledger.quotation = piece
        ledger.quoted = {search.index.passages[index].message.origin.position for index in chosen}
        ledger.count("recalled", len(ledger.quoted))
        return memory


class _Search:
    """A session's index, and the outcome for its current question."""

    def __init__(self) -> None:
        self.index = Index()
        self._asked: object = None
        self._chosen: list[int] = []
        self._quoted: tuple[list[int], Rendered] = ([], Rendered())

    @property
    def weight(self) -> int:
        return self.index.weight

    def choose(self, ledger: Ledger, allowance: int) -> list[int]:
        """Return the indexes of the passages to quote, best first."""
        assert ledger.question is not None
        self._catch_up(ledger)
        question = "\n".join(message.text for message in ledger.messages(ledger.question))
        asked = (weakref.ref(ledger), self.index, len(self.index.exchanges), question, ledger.memory.view, allowance)
        if asked != self._asked:
            self._asked, self._chosen, self._quoted = asked, self._search(ledger, question, allowance), ([], Rendered())
        return self._chosen

    def quote(self, ledger: Ledger, chosen: list[int]) -> Rendered:
        if chosen != self._quoted[0]:
            passages = _joined(self.index.passages, chosen)
            self._quoted = (chosen, ledger.note(_quotation(passages, ledger.state.settings), "recall"))
        return self._quoted[1]

    def _catch_up(self, ledger: Ledger) -> None:
        entries = ledger.entries
        end = next(index for index in reversed(range(len(entries))) if entries[index] is ledger.question)
        earlier = [entry.prepared or ledger.messages(entry) for entry in entries[:end]]
        if earlier[: len(self.index.exchanges)] != self.index.exchanges:
            self.index = Index()
        for messages in earlier[len(self.index.exchanges) :]:
            self.index.add(messages)

    def _search(self, ledger: Ledger, question: str, allowance: int) -> list[int]:
        ranking = _good_ranking(self.index, question)
        if ranking is None:
            return []
        counter = ledger.target.counter
        room = allowance / counter.safety_factor - _FRAME_TOKENS
        chosen, misses, used = [], 0, 0
        for score, index in ranking.passages[:_MOST_CANDIDATES]:
            passage = self.index.passages[index]
            worth = (score / ranking.passages[0][0] - _LEAST_SHARE_OF_BEST) / _SHARE_OF_BEST_PER_TOKEN
            if (left := min(room, worth) - used) < 10:
                break
            if not _is_visible(ledger, passage):
                size = counter.count_cached(f"{passage.speaker}: {passage.text}")
                if size <= left:
                    chosen.append(index)
                    used += size
                elif (misses := misses + 1) > _MOST_MISSES:
                    break
        return chosen


def _good_ranking(index: Index, message: str) -> Ranking | None:
    asking = " ".join(sentence for sentence in sentences(message) if sentence.endswith(("?", "？")))
    is_question = len(asking) > _MOSTLY * len(message)
    ranking, size = index.search(message), len(message.encode())
    wanted = _COVERAGE_OF_QUESTION if is_question else _COVERAGE_OF_STATEMENT
    wanted += _COVERAGE_PER_FURTHER_BYTE * max(size - _SHORT_MESSAGE_BYTES, 0)
    if ranking.coverage >= wanted and ranking.strength >= _LEAST_STRENGTH:
        return ranking
    if asking and 0 < size - len(asking.encode()) <= _MOST_BYTES_BESIDE_ASIDE:
        # A message may end on a question about something else.
        ranking = index.search(asking)
        if ranking.coverage >= _COVERAGE_OF_ASIDE and ranking.strength >= _STRENGTH_OF_ASIDE:
            return ranking
    return None


def _is_visible(ledger: Ledger, passage: Passage) -> bool:
    entry = ledger.entries[passage.entry]
    if not ledger.shows(entry):
        return False
    return any(one is passage.message or passage.text in plain_text(one) for one in entry.shown.messages)


def _joined(passages: Sequence[Passage], chosen: list[int]) -> list[Passage]:
    """Return the chosen passages in order. Neighbours within one message become one, so that its text is unbroken."""
    joined: list[Passage] = []
    for index in sorted(chosen):
        passage = passages[index]
        if index - 1 in chosen and joined[-1].message is passage.message:
            passage = passage._replace(text=joined.pop().text + passage.text)
        joined.append(passage)
    return joined


def _quotation(passages: Sequence[Passage], settings: SessionConfig) -> str | None:
    lines, shown_at = [], None
    for passage in passages:
        at = passage.message.origin.at
        # One time stands for all the messages of the next hour.
        if at is not None and (shown_at is None or not 0 <= at - shown_at < 3_600_000):
            lines.append(f"({datetime.fromtimestamp(at // 1000, ZoneInfo(settings.timezone)):%Y-%m-%d %H:%M})")
            shown_at = at
        lines.append(f"{passage.speaker}: {passage.text}")
    return element("recalled", f"{settings.texts.recall}\n" + quoted("\n".join(lines))) if lines else None
