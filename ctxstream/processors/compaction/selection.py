"""Select what a compacted request must hold, word for word and in place, however old it is."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from ctxstream.processors.ledger import purposes
from ctxstream.processors.ledger.entry import Entry, Shortening
from ctxstream.processors.ledger.ledger import Ledger
from ctxstream.processors.ledger.purposes import Reading, instructions_in
from ctxstream.processors.ledger.summary import PASTE_TOKENS, PROSE_SHARE, essential_sizes
from ctxstream.processors.messages.json_text import dumps
from ctxstream.processors.pausing import may_pause
from ctxstream.processors.settings.session import DEFAULT_THRESHOLD

Part = tuple[Entry, Reading]
"""An exchange, with its first message or with one of its calls."""

# Shares of the room.
_WORDS_SHARE, _OVERFLOWING_WORDS_SHARE = 0.5, 0.2
_SUMMARY_SHARE, _ESSENTIAL_SHARE = 0.56, 0.85
_REQUEST_SHARE, _REPORTS_SHARE, _NOTES_SHARE = 0.4, 0.15, 0.15
_RECORD_SHARE, _SMALL_RECORD_SHARE, SMALL_RECORD_TOKENS = 0.05, 0.18, 900
_RECORD_SHARE_WITH_PROSE = 0.15
_SHARE_WORTH_CUTTING = 0.1
_HISTORY_SHARE, _LEAST_HISTORY_TOKENS = 0.1, 200

_MOST_AMENDED_REQUESTS = 4
_CHARACTERS_PER_TOKEN_OF_PATH, _CHARACTERS_PER_MEDIUM, _CHARACTERS_WORTH_CLEARING = 2, 4000, 120


class Selection:
    """The exchanges that a request would show, each with the calls whose results are whole, and what they all take."""

    def __init__(self, ledger: Ledger, entries: Iterable[Entry]) -> None:
        self.ledger, settings = ledger, ledger.state.settings
        self.entries = {entry: entry.readings or readings(ledger, entry) for entry in entries}
        self.staying: dict[Entry, set[int]] = {}
        self.tokens = 0
        self.cut = ledger.memory.cut
        """Exchanges that end below this are shown only if they are in `staying`."""
        self.room = max(ledger.room - min(ledger.tail.tokens, ledger.room // 2), 0)
        self.usable = max(self.room - headroom(ledger), min(self.room, settings.compact_from_tokens or self.room) // 4)
        """This is the room without what is kept free for recall, or for an LLM to work."""
        record = max(self.usable * _RECORD_SHARE, min(self.usable * _SMALL_RECORD_SHARE, SMALL_RECORD_TOKENS))
        for_prose = 0.0
        if has_llm(ledger):
            record = max(record, self.usable * _RECORD_SHARE_WITH_PROSE)
            for_prose = record * PROSE_SHARE  # An LLM is asked for this much, whatever people's words need.
        self.words = _room_for_words(ledger, self.usable)
        """The summary gets these tokens for what people said and the changed files, and `record` for the rest."""
        self.record = int(max(min(record, _SUMMARY_SHARE * self.usable - self.words), for_prose))
        if settings.summary_max_tokens:
            self.limit_summary(settings.summary_max_tokens)
        strategy, self.since = settings.tool_response_retention_strategy, ledger.memory.cleared
        """Below this position the retention strategy, or a plugin, has all results cleared."""
        if strategy.type == "remove_after_turns":
            questions = [entry.position for entry in ledger.entries if entry.is_question]
            self.since = max(questions[-strategy.turns] if len(questions) >= strategy.turns else 0, self.since)
        self._spared_from = {"keep_all": 0, "progressive": math.inf}.get(strategy.type, self.since)

    def limit_summary(self, tokens: int) -> None:
        """Keep the summary within that many tokens. Its words and its record can each count on half."""
        self.words = min(self.words, max(tokens - self.record, tokens // 2))
        self.record = min(self.record, tokens - self.words)

    def require(self, entries: Iterable[Entry]) -> None:
        """Take these whatever their size. One that will have to be cut counts as half of the room."""
        for entry in entries:
            size = self.ledger.size(entry)
            self.staying[entry] = set(self.clearable(entry))
            self.tokens += size if size <= self.room else self.room // 2

    def take(self, limit: float, entry: Entry, calls: Iterable[int] = (), others: Iterable[Entry] = ()) -> bool:
        """Take the entry with the results of these calls, and the others without theirs, if all fits in the limit."""
        clearable, entries = self.clearable(entry), {entry, *others}.difference(self.staying)
        results = (clearable.keys() & calls).difference(self.staying.get(entry, set()))
        price = sum(map(self.price_when_cleared, entries)) + sum(map(clearable.__getitem__, results))
        if price and self.tokens + price > limit:
            return False
        self.staying |= {one: set() for one in entries}
        self.staying[entry] |= results
        self.tokens += price
        return True

    def keep_from(self, cut: int) -> None:
        """Move the cut, and leave all that follows it as it is shown now."""
        self.cut = max(cut, self.cut)
        for entry in self.ledger.shown:
            if entry.end >= self.cut:
                self.staying[entry] = self.clearable(entry).keys() - self.ledger.cleared_calls(entry)

    def price_when_cleared(self, entry: Entry) -> int:
        return self.ledger.size(entry) - sum(self.clearable(entry).values())

    def clearable(self, entry: Entry) -> dict[int, int]:
        """Return the `savings` of those results that the retention strategy lets go."""
        return {} if entry.end >= self._spared_from or entry.permanent else self.savings(entry)

    def savings(self, entry: Entry) -> dict[int, int]:
        """Estimate the tokens that a placeholder saves for each result that may have one, by the index of its call."""
        if entry.clearable is not None:
            return entry.clearable
        ledger, settings, sizes = self.ledger, self.ledger.state.settings, {}
        for reading in readings(ledger, entry)[1:]:
            text = "\n".join([result.text for result in reading.messages])
            media = [part for result in reading.messages for part in result.parts if part["type"] != "text"]
            size = len(text) + _CHARACTERS_PER_MEDIUM * len(media)
            is_exempt = reading.call.name in settings.tool_response_retention_strategy.exempt_tools
            stays = reading.purpose in ("words", "instructions") and not instructions_in(text, settings.conventions)
            if size > _CHARACTERS_WORTH_CLEARING and not stays and not is_exempt:
                sizes[reading.index] = size
        saved = ledger.whole(entry).tokens - ledger.rendered(entry, Shortening(frozenset(sizes))).tokens if sizes else 0
        total = sum(sizes.values())
        entry.clearable = {index: saved * size // total for index, size in sizes.items() if saved > 0}
        return entry.clearable


def essentials(ledger: Ledger, entries: Iterable[Entry], with_answer: bool = True) -> Selection:
    """Select what stays however old it is. Each kind has a share of the room, which its newest fill first."""
    chosen = Selection(ledger, entries)
    room, by_purpose = chosen.room, defaultdict[str, list[Part]](list)
    for entry, own in chosen.entries.items():
        for reading in own:
            by_purpose[reading.purpose].append((entry, reading))
    opening = [(entry, readings(ledger, entry)[0]) for entry in reversed(ledger.first_entries)]
    instructions = [(entry, chosen.entries[entry][0]) for entry, _ in _distinct(by_purpose["instructions"])]
    # New results are counted last, because they are cut before instructions are given up for them.
    new_results = {entry for entry in unseen(ledger) if entry.is_tool_use}
    chosen.require(_requests(chosen, opening[::-1]) - new_results)
    limit = chosen.tokens + _ESSENTIAL_SHARE * (room - chosen.tokens - min(chosen.words, room // 4))
    for parts, share in (
        (_replied_to(chosen) if with_answer else (), _REQUEST_SHARE),
        (_open_plan(by_purpose["plan"]), _REQUEST_SHARE),
        (opening + instructions, 1),
        (pointed_to(ledger, list(chosen.entries), ledger.memory.cut), 1),
        (_exempt(chosen), _REQUEST_SHARE),
        (reversed(by_purpose["delegation"]), _REPORTS_SHARE),
        (_distinct([part for part in by_purpose["notice"] if part[0].is_note]), _NOTES_SHARE),
    ):
        own_limit = min(chosen.tokens + share * room, limit)
        for entry, reading in parts:
            if entry not in new_results:
                chosen.take(own_limit, entry, [reading.index])
    chosen.words = min(chosen.words, max(int(limit) + room // 4 - chosen.tokens, 0))
    chosen.require(new_results)
    return chosen


def readings(ledger: Ledger, entry: Entry) -> tuple[Reading, ...]:
    if entry.readings is None:
        may_pause()
        entry.readings = purposes.readings(entry.exchange, ledger.state.settings.conventions)
    return entry.readings


def has_llm(ledger: Ledger) -> bool:
    return ledger.state.summary_wait_ms is not None and ledger.state.settings.enable_ai_summary


def headroom(ledger: Ledger) -> int:
    """Return the tokens under the limit that are kept free: for requests to grow while an LLM works, and for recall.

    With neither, there are none, unless the threshold was lowered on purpose. Files in hand come before recall.
    """
    settings = ledger.state.settings
    calls = (one for entry in ledger.shown if entry.is_tool_use for one in readings(ledger, entry))
    may_quote = settings.recall and not (ledger.tool_uses and any(one.purpose in ("view", "change") for one in calls))
    is_lowered = settings.context_compression_threshold < DEFAULT_THRESHOLD or settings.compact_from_tokens
    return ledger.limit - ledger.threshold if has_llm(ledger) or may_quote or is_lowered else 0


def history_share(room: int) -> int:
    """Return the tokens that earlier messages or their summary keep, however large the newest are."""
    return max(int(room * _HISTORY_SHARE), min(_LEAST_HISTORY_TOKENS, room // 3), 0)


def required(ledger: Ledger) -> set[Entry]:
    """Find what is cut rather than left out: pinned messages, the current request, and what the model has not seen."""
    return {*unseen(ledger), *filter(None, [ledger.question]), *(entry for entry in ledger.shown if entry.permanent)}


def unseen(ledger: Ledger) -> list[Entry]:
    """Find the newest exchange, and any other with a result that came after the model last spoke."""
    last, spoke = max([entry.end for entry in ledger.shown], default=-1), ledger.answer_position
    return [entry for entry in ledger.shown if entry.end == last or (entry.end > spoke and entry.is_tool_use)]


def unanswered(ledger: Ledger) -> list[Entry]:
    """Find the user's messages since the model last spoke. A run of them that was compacted before is history."""
    spoke = ledger.answer_position
    is_new = ledger.memory.cut <= spoke + 1
    return [entry for entry in ledger.shown if entry.is_question and entry.position > spoke] if is_new else []


def pointed_to(ledger: Ledger, entries: Sequence[Entry], since: int) -> Iterator[Part]:
    """Yield the results that those from the position `since` on refer to, by saying that nothing has changed."""
    sought: set[object] = set()
    for entry in reversed(entries):
        if entry.end < since and not sought:
            return
        for reading in readings(ledger, entry)[1:]:
            subject = reading.call.name, reading.names or reading.call.arguments
            if reading.points_back and entry.end >= since:
                sought.add(subject)
            elif subject in sought and not reading.points_back:
                sought.remove(subject)
                yield entry, reading


def _requests(chosen: Selection, opening: Sequence[Part]) -> set[Entry]:
    """Add to `required` a person's first and last messages, and as many of the unanswered ones as fit."""
    ledger = chosen.ledger
    first = [entry for entry, reading in opening if reading.is_typed] or [entry for entry, _ in opening]
    last = (entry for entry, own in reversed(chosen.entries.items()) if own[0].is_typed)
    staying = {*required(ledger), *first[:1], *islice(last, 1)}
    room = ledger.room - ledger.tail.tokens - sum(map(ledger.size, staying))
    for entry in reversed(unanswered(ledger)):
        if entry not in staying:
            # One more stays if a fair part of it would fit.
            if entry.shown.tokens > room and room < ledger.room * _SHARE_WORTH_CUTTING:
                break
            staying.add(entry)
            room -= entry.shown.tokens
    return staying


def _replied_to(chosen: Selection) -> Iterator[Part]:
    """Yield the current request and the answer before it. After an interruption or a command, go further back."""
    conventions = chosen.ledger.state.settings.conventions
    amended, awaits_answer, is_last = 0, False, False
    for entry, own in reversed(chosen.entries.items()):
        if entry.kind == "assistant" and (awaits_answer or is_last) and chosen.ledger.whole(entry).json:
            if awaits_answer and not entry.is_tool_use:
                yield entry, own[0]
            if is_last:
                return
            awaits_answer = False
        elif own[0].is_typed and not is_last:
            message, awaits_answer, amended = entry.exchange.messages[0], True, amended + 1
            is_plain = message.text.strip() == purposes.typed_text(message, conventions).strip()
            is_last = is_plain or amended == _MOST_AMENDED_REQUESTS
            yield entry, own[0]


def _open_plan(plans: Sequence[Part]) -> Iterator[Part]:
    """Yield the newest whole plan if any of it is open, and the calls that added or updated each open step."""
    is_open: dict[str, bool] = {}
    for entry, reading in reversed(plans):
        is_replaced = not reading.step and "" in is_open
        if is_open.setdefault(reading.step, reading.is_open) and not is_replaced:
            yield entry, reading


def _exempt(chosen: Selection) -> Iterable[Part]:
    """Find the newest result of each call to an exempt tool."""
    names, newest = chosen.ledger.state.settings.tool_response_retention_strategy.exempt_tools, dict[object, Part]()
    for entry, own in reversed(chosen.entries.items()) if names else ():
        for reading in own[1:]:
            if reading.call.name in names:
                newest.setdefault((reading.call.name, reading.call.arguments), (entry, reading))
    return newest.values()


def _distinct(parts: Sequence[Part]) -> Iterable[Part]:
    """Put the newest first, and leave out those that a newer one repeats."""
    newest: dict[bytes, Part] = {}
    for entry, reading in reversed(parts):
        newest.setdefault(dumps([message.content for message in reading.messages]), (entry, reading))
    return newest.values()


def _room_for_words(ledger: Ledger, room: int) -> int:
    """What people typed and the names of changed files get all that they need, if that leaves room for the work.

    Long pastes, and a conversation that has outgrown its share, get less, since nothing could keep them whole.
    """
    shown = [(entry, reading) for entry in ledger.shown for reading in readings(ledger, entry)]
    with_words = {entry for entry, reading in shown if reading.is_typed or reading.purpose == "words"}
    files = {file for _, reading in shown if reading.purpose == "change" for file in reading.files}
    sizes = essential_sizes(ledger.memory.summary, ledger.target)
    sizes += [ledger.whole(entry).tokens + 4 for entry in with_words - {ledger.question, *ledger.first_entries[:1]}]
    sizes += [len(file) // _CHARACTERS_PER_TOKEN_OF_PATH + 2 for file in files]
    without_pastes = sum(min(size, PASTE_TOKENS) for size in sizes)
    is_outgrown = without_pastes > room * _WORDS_SHARE
    return int(max(0 if is_outgrown else without_pastes, min(sum(sizes), room * _OVERFLOWING_WORDS_SHARE)))
