"""What stays in the request, word for word and in place, however old it is."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, takewhile

from ctxstream.processors.ledger import purposes
from ctxstream.processors.ledger.entry import Entry, Shortening
from ctxstream.processors.ledger.ledger import Ledger
from ctxstream.processors.ledger.purposes import Reading, base_name, calls_of, instructions_in, typed_text
from ctxstream.processors.pausing import may_pause
from ctxstream.processors.settings.conventions import Purpose

Part = tuple[Entry, int | None]
"""An exchange, with the index of a call whose result is wanted too, if any is."""

_CHARACTERS_PER_MEDIUM, _WORTH_CLEARING = 4000, 120
_MOST_AMENDED_REQUESTS = 4
_WORTH_CUTTING_SHARE_OF_ROOM = 0.1


def readings(ledger: Ledger, entry: Entry) -> tuple[Reading, ...]:
    """What the entry's first message is for, and then each of its calls."""
    may_pause()  # Compaction walks the history several times, and asks for these each time.
    if entry.readings is None:
        entry.readings = purposes.readings(entry.exchange, ledger.state.settings.conventions)
    return entry.readings


def is_typed(ledger: Ledger, entry: Entry) -> bool:
    """Whether the entry holds a person's words, which may follow instructions that a harness has added."""
    purpose = entry.is_question and readings(ledger, entry)[0].purpose
    if purpose == "instructions":
        return bool(typed_text(entry.exchange.messages[0], ledger.state.settings.conventions))
    return purpose == "words"


def clearable(ledger: Ledger, entry: Entry) -> dict[int, int]:
    """By the index of its call, about how many tokens a placeholder saves for each result that may have one."""
    if entry.clearable is None:
        settings, sizes = ledger.state.settings, {}
        exempt = settings.tool_response_retention_strategy.exempt_tools
        calls = zip(calls_of(entry.exchange), readings(ledger, entry)[1:], strict=True)
        for index, ((call, results), reading) in enumerate(calls):
            text = "\n".join([result.text for result in results])
            size = len(text) + _CHARACTERS_PER_MEDIUM * sum(
                part["type"] != "text" for one in results for part in one.parts
            )
            stays = reading.purpose in ("words", "instructions") and not instructions_in(text, settings.conventions)
            if size > _WORTH_CLEARING and not stays and call.name not in exempt:
                sizes[index] = size
        whole = ledger.whole(entry).tokens
        saved = whole - ledger.rendered(entry, Shortening(frozenset(sizes))).tokens if sizes else 0
        total = sum(sizes.values())
        entry.clearable = {index: saved * size // total for index, size in sizes.items() if saved > 0}
    return entry.clearable


def required(ledger: Ledger) -> set[Entry]:
    """What is cut rather than left out: pinned messages, the last user message, and what the model has not seen."""
    return {*unseen(ledger), *filter(None, [ledger.question]), *(entry for entry in ledger.shown if entry.permanent)}


def unseen(ledger: Ledger) -> list[Entry]:
    """The newest exchange, and any other with a result that came after the model last spoke."""
    last = max((entry.end for entry in ledger.shown), default=-1)
    spoke = ledger.answer_position
    return [entry for entry in ledger.shown if entry.end == last or (entry.is_tool_use and entry.end > spoke)]


def unanswered(ledger: Ledger) -> list[Entry]:
    """The user's messages since the model last spoke. A run of them that was compacted before is history."""
    spoke = ledger.answer_position
    is_new = ledger.memory.cut <= spoke + 1
    return [entry for entry in ledger.shown if entry.is_question and entry.position > spoke] if is_new else []


def requests(ledger: Ledger, entries: Sequence[Entry]) -> set[Entry]:
    """`required`, a person's first and last messages, and as many of the unanswered ones as fit."""
    first = next(_typed(ledger, ledger.first_entries), None) or next(iter(ledger.first_entries), None)
    staying = {*required(ledger), *filter(None, [first]), *islice(_typed(ledger, reversed(entries)), 1)}
    room = ledger.room - ledger.tail.tokens - sum(ledger.size(entry) for entry in staying)
    for entry in reversed(unanswered(ledger)):
        if entry not in staying:
            # One more stays if a fair part of it would fit.
            if entry.shown.tokens > room and room < ledger.room * _WORTH_CUTTING_SHARE_OF_ROOM:
                break
            staying.add(entry)
            room -= entry.shown.tokens
    return staying


def replied_to(ledger: Ledger, entries: Sequence[Entry]) -> Iterator[Part]:
    """The answer before the current request. After an interruption or a command, the request before too."""
    conventions = ledger.state.settings.conventions
    amended, awaits_answer, is_last = 0, False, False
    for entry in reversed(entries):
        if entry.kind == "assistant" and ledger.whole(entry).json:
            if awaits_answer and not entry.is_tool_use:
                yield entry, None
            if is_last:
                return
            awaits_answer = False
        elif not is_last and any(_typed(ledger, [entry])):
            message, awaits_answer, amended = entry.exchange.messages[0], True, amended + 1
            is_plain = message.text.strip() == typed_text(message, conventions).strip()
            is_last = is_plain or amended == _MOST_AMENDED_REQUESTS
            yield entry, None


def open_plan(ledger: Ledger, entries: Sequence[Entry]) -> Iterator[Part]:
    """The newest whole plan if any of it is open, and the calls that added or updated each step that is still open."""
    is_open: dict[str, bool] = {}
    for entry, index in with_purpose(ledger, entries, "plan"):
        reading = readings(ledger, entry)[0 if index is None else index + 1]
        is_replaced = not reading.step and "" in is_open
        if is_open.setdefault(reading.step, reading.is_open) and not is_replaced:
            yield entry, index


def instructions(ledger: Ledger, entries: Sequence[Entry]) -> Iterator[Part]:
    """All that precedes the first answer, and then later instructions, the newest first."""
    yield from ((entry, None) for entry in reversed(ledger.first_entries))
    yield from ((entry, None) for entry, _ in _distinct(with_purpose(ledger, entries, "instructions")))


def notes(ledger: Ledger, entries: Sequence[Entry]) -> Iterable[Part]:
    """The short system messages."""
    return _distinct(part for part in with_purpose(ledger, entries, "notice") if part[0].is_note)


def exempt(ledger: Ledger, entries: Sequence[Entry]) -> Iterator[Part]:
    """The newest result of each call to an exempt tool."""
    names, called = ledger.state.settings.tool_response_retention_strategy.exempt_tools, set()
    for entry in reversed(entries) if names else ():
        for index, (call, _) in enumerate(calls_of(entry.exchange)):
            if call.name in names and (call.name, call.arguments) not in called:
                called.add((call.name, call.arguments))
                yield entry, index


def pointed_to(ledger: Ledger, entries: Sequence[Entry], since: int) -> Iterator[Part]:
    """The results that those from the position `since` on refer to, by saying that nothing has changed."""
    sought: set[object] = set()
    for entry in takewhile(lambda entry: entry.end >= since or sought, reversed(entries)):
        calls = zip(calls_of(entry.exchange), readings(ledger, entry)[1:], strict=True)
        for index, ((call, _), reading) in enumerate(calls):
            subject = call.name, tuple(map(base_name, reading.files)) or call.arguments
            if reading.points_back and entry.end >= since:
                sought.add(subject)
            elif subject in sought and not reading.points_back:
                sought.remove(subject)
                yield entry, index


def with_purpose(ledger: Ledger, entries: Sequence[Entry], purpose: Purpose) -> Iterator[Part]:
    """The messages and calls that have this purpose, the newest first."""
    for entry in reversed(entries):
        own = readings(ledger, entry)
        for index in reversed(range(len(own))):
            if own[index].purpose == purpose:
                yield entry, index - 1 if index else None


def _typed(ledger: Ledger, entries: Iterable[Entry]) -> Iterator[Entry]:
    return (entry for entry in entries if entry.is_question and is_typed(ledger, entry))


def _distinct(parts: Iterable[Part]) -> Iterator[Part]:
    """Without those that a newer one repeats."""
    seen, calls = set(), {}
    for entry, index in parts:
        if index is not None and entry not in calls:
            calls[entry] = calls_of(entry.exchange)
        messages = entry.exchange.messages if index is None else calls[entry][index][1]
        if (content := repr([message.content for message in messages])) not in seen:
            seen.add(content)
            yield entry, index
