"""Work out from a session's messages what its requests should hold, by what each message is for."""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import repeat
from operator import contains

from ctxstream.processors import Exchange, Message, ToolCall
from ctxstream.processors.formats.base import PER_MESSAGE
from ctxstream.processors.ledger import purposes
from ctxstream.processors.messages.exchanges import Grouping
from ctxstream.processors.messages.json_text import JsonError, loads
from ctxstream.processors.settings.session import Conventions
from ctxstream.processors.tokens.counter import TokenCounter
from ctxstream.replay.scores.request import index_of, strings_in, text_of

Need = tuple[str, Sequence[str]]
"""A need has the name of its score and some texts. It is lost if any of them is missing."""

_MAX_CHARACTERS, _MAX_UNREAD = 4 * 2**20, 2000
_LONGEST_REQUEST = 4000
_MIN_LINE_LENGTH = 20
_VALUE_LENGTHS = range(3, 81)
_RUN, _LETTER, _MARK = re.compile(r"[A-Za-z0-9_./-]{5,}"), re.compile("[A-Za-z]"), re.compile("[0-9_/]")
"""An identifier is such a run that has a letter and a mark."""
_OPEN_STATE = re.compile("pending|in.progress|not.started|todo")
_HUNK_START = re.compile(r"(?m)^(?:@@|\*\*\* |--- |\+\+\+ ).*\n")
_NOT_OLD_TEXT = re.compile("new|description|dir")
"""An argument with such a name may repeat the history too, as the new name does in a renaming."""
_PLACEHOLDER = re.compile(r"\{\{[^{}]*\}\}")


class Needs:
    """This takes a session's messages in order, and reads them only once a request has to be judged."""

    def __init__(self) -> None:
        self.conventions = Conventions()
        self.characters = 0
        self._unread: list[Message] = []
        self._texts: deque[str] = deque()
        self._results: deque[str] = deque()
        """This runs beside `_texts`, and is empty for a message that is no tool result."""
        self._is_opening = True
        self._instructions: dict[object, list[str]] = {}
        self._task: list[str] = []
        self._request: list[str] = []
        self._plan: dict[str, list[str]] = {}
        """This holds the open items of a whole plan under the empty string, and single steps under their numbers."""

    def add(self, message: Message) -> None:
        self._unread.append(message)
        self.characters += len(message.text)
        if len(self._unread) > _MAX_UNREAD and message.role != "tool" and not message.tool_calls:
            self._read()

    def standing(self, budget: int) -> Iterator[Need]:
        """Yield what every request should hold now, unless it would take more than a third of the budget."""
        self._read()
        room, count = budget // 3, TokenCounter.shared().count_cached
        candidates = [("instructions", texts, room) for texts in self._instructions.values()]
        candidates += [("task", self._task, room), ("request", self._request, min(room, _LONGEST_REQUEST))]
        candidates.append(("plan", [item for items in self._plan.values() for item in items], room))
        for name, texts, most in candidates:
            if texts and PER_MESSAGE + sum(map(count, texts)) <= most:
                yield name, texts

    def of_calls(self, message: Message) -> Iterator[Need]:
        """Yield the `identifiers`, `lines`, `values` and `edits` that this message's calls take from the history."""
        values = {value for call in message.tool_calls for value in strings_in(call.arguments)}
        for run in set(_RUN.findall("\n".join(values))):
            if _MARK.search(run) and _LETTER.search(run) and _is_in(self._texts, run):
                yield "identifiers", [run]
        for line in {line.strip() for value in values if "\n" in value for line in value.split("\n")}:
            if len(line) >= _MIN_LINE_LENGTH and _is_in(self._results, line):
                yield "lines", [line]
        for value in values:
            if "\n" not in value and len(value) in _VALUE_LENGTHS and _is_in(self._texts, value):
                yield "values", [value]
        _, *readings = purposes.readings(Exchange((message.replace(content=""),)), self.conventions)
        for call, reading in zip(message.tool_calls, readings, strict=True):
            if reading.purpose == "change" and (passages := self._replaced_by(call, reading.files)):
                yield "edits", passages

    def _replaced_by(self, call: ToolCall, files: Sequence[str]) -> list[str]:
        """An edit must quote a patch's hunks, or else the first of its arguments that the history holds."""
        quoted: dict[str, list[str]] = {}
        for name, value in purposes.argument_values(call):
            _, *hunks = _HUNK_START.split(value)
            for passage in map(str.strip, map(_old_text, hunks) if hunks else [value]):
                is_text = len(passage) >= _MIN_LINE_LENGTH and passage not in files and not _NOT_OLD_TEXT.search(name)
                if is_text and index_of(passage, reversed(self._texts)) is not None:
                    quoted.setdefault(name, []).append(passage)
        return next(iter(quoted.values()), [])

    def _read(self) -> None:
        unread, self._unread = self._unread, []
        for message in unread:
            self._texts.append(text := text_of(message.to_dict()))
            self._results.append(text if message.role == "tool" else "")
            self.characters += len(text) - len(message.text)
        while self.characters > _MAX_CHARACTERS and len(self._texts) > 1:
            self.characters -= len(self._texts.popleft())
            self._results.popleft()
        for exchange in Grouping(unread).exchanges:
            own, *of_calls = purposes.readings(exchange, self.conventions)
            self._read_message(exchange.messages[0], own.purpose)
            for (call, results), reading in zip(purposes.calls_of(exchange), of_calls, strict=True):
                if reading.purpose == "instructions":
                    self._add_instructions([text for one in results for text in content_texts(one)], reading.files)
                elif reading.purpose == "plan":
                    self._read_plan(call, reading)

    def _read_message(self, message: Message, purpose: str) -> None:
        self._is_opening &= message.role != "assistant"
        if purpose == "instructions" or (self._is_opening and purpose == "notice"):
            self._add_instructions(content_texts(message))
        if message.role == "user":
            parts = (message.replace(content=text) for text in content_texts(message))
            if typed := [text for part in parts if (text := purposes.typed_text(part, self.conventions).strip())]:
                self._task, self._request, self._plan = self._task or typed, typed, {}

    def _add_instructions(self, texts: list[str], files: tuple[str, ...] = ()) -> None:
        """A rule file that is read again replaces its older text. What a placeholder becomes is not judged."""
        texts = [text[purposes.instructions_in(text, self.conventions) or 0 :] for text in texts]
        pieces = [piece for text in texts for piece in map(str.strip, _PLACEHOLDER.split(text)) if piece]
        self._instructions[files or tuple(pieces)] = pieces

    def _read_plan(self, call: ToolCall, reading: purposes.Reading) -> None:
        if not reading.step:
            self._plan[""] = _open_items(call)
        elif not reading.is_open:
            self._plan.pop(reading.step, None)
        elif reading.step not in self._plan:
            self._plan[reading.step] = _wording([value for _, value in purposes.argument_values(call)])


def content_texts(message: Message) -> list[str]:
    return [text.strip() for text in message.all_text if text.strip()]


def _is_in(texts: deque[str], wanted: str) -> bool:
    return any(map(contains, reversed(texts), repeat(wanted)))


def _old_text(hunk: str) -> str:
    return "\n".join(line[1:] for line in hunk.split("\n") if line[:1] in (" ", "-"))


def _open_items(call: ToolCall) -> list[str]:
    try:
        unvisited, items = [loads(call.arguments)], []
    except JsonError:
        return []
    for value in unvisited:
        inner = [*value.values()] if isinstance(value, dict) else value if isinstance(value, list) else []
        texts = [one for one in inner if isinstance(one, str)]
        items += _wording(texts) if any(map(_OPEN_STATE.fullmatch, texts)) else []
        unvisited += inner
    return items


def _wording(values: list[str]) -> list[str]:
    """An item's wording is its first value of several words, or else its longest. Its state is no part of it."""
    values = [value for value in values if not _OPEN_STATE.fullmatch(value) and not value.isdecimal()]
    return [value for value in values if " " in value][:1] or sorted(values, key=len)[-1:]
