"""Choose what a compacted request holds: first what must stay, then the newest exchanges and the files in hand."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from ctxstream.processors.compaction import protection
from ctxstream.processors.compaction.protection import Part
from ctxstream.processors.compaction.working_set import WorkingSet
from ctxstream.processors.ledger.entry import Entry
from ctxstream.processors.ledger.ledger import Ledger
from ctxstream.processors.ledger.summary import PASTE_TOKENS, PROSE_SHARE, essential_sizes
from ctxstream.processors.settings.session import DEFAULT_THRESHOLD

# Shares of the room.
_WORDS_SHARE, _OVERFLOWING_WORDS_SHARE = 0.5, 0.2
_SUMMARY_SHARE, _ESSENTIAL_SHARE = 0.56, 0.85
_REQUEST_SHARE, _REPORTS_SHARE, _NOTES_SHARE = 0.4, 0.15, 0.15
_RECORD_SHARE, _SMALL_RECORD_SHARE, _SMALL_RECORD_TOKENS = 0.05, 0.18, 900
_RECORD_SHARE_WITH_PROSE = 0.15
_SHARE_WITH_BEST = 0.85
_HISTORY_SHARE, _LEAST_HISTORY_TOKENS = 0.1, 200

# Shares of the room that is free to choose.
_SMALL_ROOM, _LARGE_ROOM = 2000, 100_000
_KEPT_IN_SMALL_ROOM, _KEPT_IN_LARGE_ROOM = 0.28, 0.78
"""Every compaction forfeits the prompt cache. In a larger room that happens more rarely, so it can free less."""
_LEAST_KEPT = 0.04

# A pause keeps 60% to 90% of the exchanges that need not stay: as near as it can to 78% of what a full budget would.
_LEAST_KEPT_WHEN_IDLE, _MOST_KEPT_WHEN_IDLE, _AIM_WHEN_IDLE = 0.6, 0.9, 0.78

# Shares of what is kept.
_NEWEST_SHARE, _CALLS_SHARE = 0.07, 0.02
_FILES_IN_HAND, _MOST_MISSES = 2, 50
_CHARACTERS_PER_TOKEN_OF_PATH = 2


class SummarySize(NamedTuple):
    """The most tokens for what people said and the changed files, and for the rest of the summary."""

    words: int
    record: int


class Selection:
    """The exchanges that a request would show, each with the calls whose results are whole, and what they all take."""

    def __init__(self, ledger: Ledger, entries: Iterable[Entry]) -> None:
        self.ledger, self.entries = ledger, list(entries)
        self.staying: dict[Entry, set[int]] = {}
        self.tokens = 0
        self.cut = ledger.memory.cut
        """Exchanges that end below this are shown only if they are in `staying`."""
        self.room = max(ledger.room - min(ledger.tail.tokens, ledger.room // 2), 0)
        earliest = ledger.state.settings.compact_from_tokens or self.room
        self.usable = max(self.room - headroom(ledger), min(self.room, earliest) // 4)
        """The room without what is kept free for recall, or for an LLM to work."""
        record = max(self.usable * _RECORD_SHARE, min(self.usable * _SMALL_RECORD_SHARE, _SMALL_RECORD_TOKENS))
        for_prose = 0.0
        if ledger.state.summary_wait_ms is not None and ledger.state.settings.enable_ai_summary:
            record = max(record, self.usable * _RECORD_SHARE_WITH_PROSE)
            for_prose = record * PROSE_SHARE  # The most that an LLM is asked for. People's words leave it that.
        words = _room_for_words(ledger, self.usable)
        self.summary = SummarySize(words, int(max(min(record, _SUMMARY_SHARE * self.usable - words), for_prose)))
        if most := ledger.state.settings.summary_max_tokens:
            self.limit_summary(most)
        strategy = ledger.state.settings.tool_response_retention_strategy.type
        self._spared_from = {"keep_all": 0, "progressive": math.inf}.get(strategy, _first_uncleared(ledger))

    def limit_summary(self, tokens: int) -> None:
        """Keep the summary within that many tokens. Its words and its record can each count on half."""
        words, record = self.summary
        words = min(words, max(tokens - record, tokens // 2))
        self.summary = SummarySize(words, min(record, tokens - words))

    def require(self, entries: Iterable[Entry]) -> None:
        """Take these whatever their size. One that will have to be cut counts as half of the room."""
        for entry in entries:
            size = self.ledger.size(entry)
            self.staying[entry] = set(self.clearable(entry))
            self.tokens += size if size <= self.room else self.room // 2

    def take(self, parts: Iterable[Part], limit: float) -> bool:
        """Take all of these if `tokens` then stays within the limit, and otherwise none."""
        wanted: dict[Entry, set[int]] = {}
        for entry, index in parts:
            calls = wanted.setdefault(entry, set())
            if index is not None and index in self.clearable(entry) and index not in self.staying.get(entry, ()):
                calls.add(index)
        price = sum(self.price_of_call(entry) for entry in wanted)
        price += sum(self.clearable(entry)[index] for entry, calls in wanted.items() for index in calls)
        if price and self.tokens + price > limit:
            return False
        for entry, calls in wanted.items():
            self.staying.setdefault(entry, set()).update(calls)
        self.tokens += price
        return True

    def keep_from(self, cut: int) -> None:
        """Move the cut, and leave all that follows it as it is shown now."""
        self.cut = max(cut, self.cut)
        for entry in self.ledger.shown:
            if entry.end >= self.cut:
                self.staying[entry] = self.clearable(entry).keys() - self.ledger.cleared_calls(entry)

    def price_of_call(self, entry: Entry) -> int:
        """Return what the entry adds with placeholders for its results."""
        return 0 if entry in self.staying else self.ledger.size(entry) - sum(self.clearable(entry).values())

    def clearable(self, entry: Entry) -> dict[int, int]:
        """Return the tokens that clearing each result would free, by the index of its call."""
        return {} if entry.end >= self._spared_from or entry.permanent else protection.clearable(self.ledger, entry)


def essentials(ledger: Ledger, entries: Iterable[Entry], with_answer: bool = True) -> Selection:
    """Select what stays however old it is. Each kind has a share of the room, which its newest fill first."""
    chosen = Selection(ledger, entries)
    entries, room = chosen.entries, chosen.room
    # New results are counted last, because they are cut before instructions are given up for them.
    new_results = {entry for entry in protection.unseen(ledger) if entry.is_tool_use}
    chosen.require(protection.requests(ledger, entries) - new_results)
    limit = chosen.tokens + _ESSENTIAL_SHARE * (room - chosen.tokens - min(chosen.summary.words, room // 4))
    for parts, share in (
        (protection.replied_to(ledger, entries) if with_answer else (), _REQUEST_SHARE),
        (protection.open_plan(ledger, entries), _REQUEST_SHARE),
        (protection.instructions(ledger, entries), 1),
        (protection.pointed_to(ledger, entries, ledger.memory.cut), 1),
        (protection.exempt(ledger, entries), _REQUEST_SHARE),
        (protection.with_purpose(ledger, entries, "delegation"), _REPORTS_SHARE),
        (protection.notes(ledger, entries), _NOTES_SHARE),
    ):
        own_limit = min(chosen.tokens + share * room, limit)
        for part in parts:
            if part[0] not in new_results:
                chosen.take([part], own_limit)
    words = min(chosen.summary.words, max(int(limit) + room // 4 - chosen.tokens, 0))
    chosen.summary = chosen.summary._replace(words=words)
    chosen.require(new_results)
    return chosen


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
    goal, since = chosen.tokens + allowance, _first_uncleared(ledger)
    newest = sorted((entry for entry in ledger.shown if entry.end >= chosen.cut), key=lambda entry: -entry.end)

    limit = chosen.tokens + _NEWEST_SHARE * allowance
    for entry in newest:
        calls = chosen.clearable(entry) if entry.end >= since else ()
        if not chosen.take([(entry, None), *((entry, index) for index in calls)], limit):
            break
    if cut is not None:
        chosen.take([(entry, None) for entry in newest], math.inf)
    for_calls = min(sum(map(chosen.price_of_call, newest)), _CALLS_SHARE * allowance)
    _take_working_set(chosen, since, goal - for_calls)
    for entry in newest:
        if not chosen.take([(entry, None)], goal):
            chosen.cut = entry.end + 1
            break
    return chosen


def headroom(ledger: Ledger) -> int:
    """The tokens under the limit that are kept free: for requests to grow while an LLM works, and for recall.

    With neither, there are none, unless the threshold was lowered on purpose. Files in hand come before recall.
    """
    settings = ledger.state.settings
    has_llm = ledger.state.summary_wait_ms is not None and settings.enable_ai_summary
    calls = [entry for entry in ledger.shown if entry.is_tool_use]
    purposes = (one.purpose for entry in calls for one in protection.readings(ledger, entry))
    may_quote = settings.recall and not (ledger.tool_uses and any(one in ("view", "change") for one in purposes))
    is_needed = has_llm or may_quote or settings.context_compression_threshold < DEFAULT_THRESHOLD
    return ledger.limit - ledger.threshold if is_needed or settings.compact_from_tokens else 0


def history_share(room: int) -> int:
    """Return the tokens that earlier messages or their summary keep, however large the newest are."""
    return max(int(room * _HISTORY_SHARE), min(_LEAST_HISTORY_TOKENS, room // 3), 0)


def _allowance(chosen: Selection) -> float:
    """The tokens for exchanges that need not stay."""
    size = math.log(max(chosen.room, _SMALL_ROOM) / _SMALL_ROOM, _LARGE_ROOM / _SMALL_ROOM)
    kept = _KEPT_IN_SMALL_ROOM + min(size, 1) * (_KEPT_IN_LARGE_ROOM - _KEPT_IN_SMALL_ROOM)
    free = chosen.usable - chosen.tokens
    least = _LEAST_KEPT * chosen.usable
    if 2 * free < chosen.usable:
        least = min(history_share(chosen.usable), free - max(chosen.summary.words, chosen.ledger.summary.tokens))
    return max(kept * free - sum(chosen.summary), least)


def _take_working_set(chosen: Selection, since: int, limit: float) -> None:
    """Take the results that are worth most, each with the later changes to what it shows."""
    working_set, misses = WorkingSet(chosen.ledger, [one for one in chosen.entries if one.end >= since]), 0
    for entry, calls in chosen.staying.items():
        for index in calls if entry.end >= since else ():
            working_set.note_shown(entry, index)
    # The file in hand may be larger than what a compaction keeps. It stays all the same, if it leaves room to work.
    limit_of_best = max(limit, _SHARE_WITH_BEST * chosen.usable - sum(chosen.summary))
    # It may have been read in pages. They get back half of the summary's record, and in a small room all of it.
    for_pages = max(chosen.summary.record / 2, min(chosen.summary.record, _SMALL_RECORD_TOKENS))
    limit_of_pages, in_hand = min(limit + for_pages, limit_of_best), set[tuple[str, ...]]()
    for rank, (entry, index) in enumerate(working_set.best_first()):
        reading, own_limit = protection.readings(chosen.ledger, entry)[index + 1], limit
        if reading.purpose == "view" and (reading.files in in_hand or len(in_hand) < _FILES_IN_HAND):
            in_hand.add(reading.files)
            own_limit = limit_of_best if rank < _FILES_IN_HAND else limit_of_pages
        if chosen.take([(entry, index), *working_set.later_changes(entry, index)], own_limit):
            working_set.note_shown(entry, index)
        elif (misses := misses + 1) > _MOST_MISSES:
            break


def _room_for_words(ledger: Ledger, room: int) -> int:
    """What people typed and the names of changed files get all that they need, if that leaves room for the work.

    Long pastes, and a conversation that has outgrown its share, get less, since nothing could keep them whole.
    """
    sizes, files = essential_sizes(ledger.memory.summary, ledger.target), set[str]()
    in_place = {ledger.question, *ledger.first_entries[:1]}
    for entry in ledger.shown:
        readings = protection.readings(ledger, entry)
        if entry not in in_place and (
            protection.is_typed(ledger, entry) or any(one.purpose == "words" for one in readings)
        ):
            sizes.append(ledger.whole(entry).tokens + 4)
        files.update(file for one in readings if one.purpose == "change" for file in one.files)
    sizes += [len(file) // _CHARACTERS_PER_TOKEN_OF_PATH + 2 for file in files]
    without_pastes = sum(min(size, PASTE_TOKENS) for size in sizes)
    is_outgrown = without_pastes > room * _WORDS_SHARE
    return int(max(0 if is_outgrown else without_pastes, min(sum(sizes), room * _OVERFLOWING_WORDS_SHARE)))


def _first_uncleared(ledger: Ledger) -> int:
    """The position below which the retention strategy, or a plugin, has all results cleared."""
    strategy = ledger.state.settings.tool_response_retention_strategy
    questions = [entry.position for entry in ledger.entries if entry.is_question]
    is_due = strategy.type == "remove_after_turns" and len(questions) >= strategy.turns
    return max(questions[-strategy.turns] if is_due else 0, ledger.memory.cleared)
