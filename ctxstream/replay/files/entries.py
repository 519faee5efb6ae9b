"""Split a file into entries: JSON Lines, a JSON array, pretty-printed values one after another, or CSV.

Little more than one value is held at a time, and every entry and error has its line.
"""

import csv
import json
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple, TextIO

from ctxstream.processors import CtxstreamError
from ctxstream.processors.formats import reading
from ctxstream.processors.messages.json_text import JsonError, loads
from ctxstream.streams.system.textfile import DAMAGED, DamagedFile, open_text, plain_name

STANDARD_INPUT = "standard input"
MAX_VALUE_CHARACTERS = 2**28
_CHUNK = 2**20
_MAX_BLANKS = 2**20  # A small compressed file can hold billions.
_NOT_BLANK = re.compile("[^ \t\n\ufeff\x1a\xa0]")  # Joined files keep their byte order marks; DOS ends one with 0x1a.
_DECODER = json.JSONDecoder()
_EMPTY_CELLS = ("", "null", "\\N")
_NOT_TEXT, _CUT_SHORT = "not UTF-8 or UTF-16 text", "not valid JSON: it ends too early"


class FileEntry(NamedTuple):
    """An entry is a top-level value, or an element of a top-level array. A list of messages is one, with no `text`."""

    file: str
    line: int
    value: Any = None
    text: str = ""
    problem: str | None = None
    turn_fields: Mapping[int, dict[str, Any]] = {}
    """For a conversation, these fields go into a message's turn as well, by the message's index."""

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line:d}"

    @property
    def fields(self) -> dict[str, Any]:
        if isinstance(self.value, list):
            return {"messages": self.value}
        return self.value if isinstance(self.value, dict) else {}

    @property
    def fault(self) -> str | None:
        """Say why the entry cannot be read in any format."""
        return self.problem or (None if isinstance(self.value, dict | list) else "not a JSON object")


class CsvRow(dict[str, Any]):
    """A row holds its cells that are not empty. `names` lists all the columns."""

    names: tuple[str, ...]


def read_entries(path: str | Path, opened: Callable[[], IO[bytes]] | None = None) -> Iterator[FileEntry]:
    """A bad line of JSON Lines is an entry with a problem. Damage with no line to resume at raises."""
    with open_text(path, opened) as stream:
        scanner = _Scanner(STANDARD_INPUT if str(path) == "-" else str(path), stream)
        try:
            yield from scanner.rows() if plain_name(path).endswith((".csv", ".tsv")) else scanner.values()
        except csv.Error as error:
            raise scanner.error(f"not valid CSV: {error}", scanner.line - 1) from None
        except UnicodeError:
            raise CtxstreamError(f"{scanner.file}, line {scanner.line} or later: {_NOT_TEXT}") from None
        except DAMAGED as error:
            raise DamagedFile(str(scanner.error(f"cannot read further: {error}"))) from None


def joined(messages: list[FileEntry], line: int = 0) -> FileEntry:
    """Make one entry of bare messages. By default it has the line of the first that has a problem, if any has."""
    first = next((entry for entry in messages if entry.problem), messages[0])
    return FileEntry(first.file, line or first.line, [entry.value for entry in messages], "", first.problem)


def is_message(value: Any) -> bool:
    """Tell a bare message from a turn or a conversation."""
    is_bare = isinstance(value, dict) and {"messages", "message", "session_id"}.isdisjoint(value)
    return is_bare and reading.is_message(value)


def _value_in(text: str) -> Any:
    """Parse text with the quick decoder, which cannot say where a fault is. Text that it refuses gives None."""
    try:
        return loads(text)
    except JsonError:
        return None


class _Scanner:
    def __init__(self, file: str, stream: TextIO) -> None:
        self.file, self.line, self._column = file, 1, 0
        self._stream, self._text, self._at = stream, "", 0

    def error(self, cause: str | None, line: int | None = None) -> CtxstreamError:
        return CtxstreamError(f"{self.file}, line {line or self.line}: {cause}")

    def rows(self) -> Iterator[FileEntry]:
        """The header is the first line with several cells that is no comment. It shows how cells are separated."""
        csv.field_size_limit(MAX_VALUE_CHARACTERS)
        lines = iter(lambda: self._take(len(self._lines_ahead())), "")
        for header in lines:
            separator = max(",;\t|", key=header.count)
            dialect: dict[str, Any] = {"delimiter": separator, "skipinitialspace": f"{separator} " in header}
            names = tuple(name.strip() for name in next(csv.reader([header], **dialect)))
            if sum(map(bool, names)) > 1 and not header.startswith("# "):
                break
        else:
            return
        line = self.line
        for row in csv.reader(lines, strict=True, **dialect):
            if "".join(row[len(names) :]).strip():
                problem = "the row has more cells than the header; put its text in quotes"
                yield FileEntry(self.file, line, None, ",".join(row), problem)
            elif "".join(row).strip(" \t\x1a") and tuple(row) != names:
                cells = CsvRow((name, cell) for name, cell in zip(names, row, strict=False) if cell not in _EMPTY_CELLS)
                cells.names = names
                yield self._entry(line, cells, ",".join(row))
            line = self.line

    def values(self) -> Iterator[FileEntry]:
        """Once a value has filled a line, an array is one entry, and a bad value costs only its own line."""
        one_a_line = False
        while first := self._peek():
            if first == "[" and not one_a_line and not self._is_one_of_several_lines():
                yield from self._array()
            elif (value := _value_in(text := self._held_line())) is not None:
                one_a_line = True
                yield self._entry(self.line, value, self._take(len(text)))
            elif first in "{[":
                yield self._value_or_bad_line(not one_a_line or self._lines_ahead().strip() in ("{", "["))
            else:
                yield self._bad_line("not a JSON object")

    def _array(self) -> Iterator[FileEntry]:
        line, elements = self.line, self._elements()
        if first := next(elements, None):
            yield from [joined([first, *elements], line)] if is_message(first.value) else chain([first], elements)

    def _elements(self) -> Iterator[FileEntry]:
        self._take(1)
        while self._peek() != "]":
            if not (entry := self._value(across_lines=True)).text:
                raise self.error(entry.problem, entry.line)
            yield entry
            if (following := self._peek()) not in (",", "]"):
                raise self.error("not valid JSON: expecting ',' or ']'" if following else _CUT_SHORT)
            self._take(1 if following == "," else 0)
        self._take(1)

    def _value_or_bad_line(self, across_lines: bool) -> FileEntry:
        if (entry := self._value(across_lines)).text:
            self._take(1 if self._text.startswith(",", self._at) else 0)
            return entry
        if across_lines and self._opens_document():
            raise self.error(entry.problem, entry.line)
        return self._bad_line(entry.problem if entry.line == self.line else _CUT_SHORT)

    def _bad_line(self, problem: str | None) -> FileEntry:
        return FileEntry(self.file, self.line, None, self._take(len(self._lines_ahead())).rstrip("\n"), problem)

    def _value(self, across_lines: bool) -> FileEntry:
        """Take the next value. If that is not JSON, take nothing, and return an entry with no text that says why."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                ran_out = not self._text[error.pos :].strip()
                mid_line = self._text.find("\n", error.pos) < 0 and not self._text.endswith("\n")
                if (mid_line or (ran_out and across_lines)) and self._read(len(self._text) - self._at):
                    continue
                position = len(self._text.rstrip()) if ran_out else error.pos
                line, cause = self.line + self._text.count("\n", self._at, position), error.msg.removesuffix(" at")
                column = error.colno if line > self.line else self._column + error.pos - self._at + 1
                problem = f"not valid JSON: {cause[0].lower()}{cause[1:]} at column {column}"
                is_cut = ran_out or cause.startswith("Unterminated")
                return FileEntry(self.file, line, problem=_CUT_SHORT if is_cut else problem)
            except (RecursionError, ValueError):
                problem = "not valid JSON: nested too deeply, or a number is too long"
                return FileEntry(self.file, self.line, problem=problem)
            return self._entry(self.line, value, self._take(end - self._at))

    def _opens_document(self) -> bool:
        """Tell whether a value that failed to parse was meant to go on for several lines."""
        first, _, second = self._lines_ahead(2).partition("\n")
        is_own_line = isinstance(following := _value_in(second), dict) and not is_message(following)
        return first.rstrip().endswith(("{", "[", ",")) and bool(second.strip()) and not is_own_line

    def _is_one_of_several_lines(self) -> bool:
        """Tell whether an array is one line of JSON Lines, and not the whole file."""
        ends_here = self._held_line().rstrip().endswith("]")
        return ends_here and self._lines_ahead(2).partition("\n")[2][:1] in ("{", "[")

    def _held_line(self) -> str:
        """Return the rest of this line, or nothing within a line that is too long to be worth holding whole."""
        return self._text[self._at : max(self._text.find("\n", self._at), 0)]

    def _entry(self, line: int, value: Any, text: str) -> FileEntry:
        try:
            text.encode()  # Bytes that could not be decoded are lone surrogates here.
        except UnicodeEncodeError as error:
            return FileEntry(self.file, line + text.count("\n", 0, error.start), value, text, _NOT_TEXT)
        return FileEntry(self.file, line, value, text)

    def _peek(self) -> str:
        """Skip blanks and return the next character, which is empty at the end."""
        blanks = 0
        while self._at < len(self._text) or self._read():
            if found := _NOT_BLANK.search(self._text, self._at):
                self._take(found.start() - self._at)
                return found[0]
            if (blanks := blanks + len(self._take(len(self._text)))) > _MAX_BLANKS:
                raise self.error(f"over {_MAX_BLANKS >> 20} MiB of nothing but blanks")
        return ""

    def _take(self, count: int) -> str:
        taken = self._text[self._at : self._at + count]
        self._at += len(taken)
        self.line += (line_ends := taken.count("\n"))
        self._column = len(taken) - taken.rfind("\n") - 1 + (0 if line_ends else self._column)
        return taken

    def _lines_ahead(self, count: int = 1) -> str:
        """Return the rest of this line and `count - 1` more, without taking them."""
        length = 0
        for _ in range(count):
            while (end := self._text.find("\n", self._at + length)) < 0:
                if not self._read(len(self._text) - self._at - length):
                    return self._text[self._at :]
            length = end + 1 - self._at
        return self._text[self._at : self._at + length]

    def _read(self, at_least: int = 0) -> bool:
        """Callers ask for as much again as they hold, so that a long value is parsed only a few times."""
        room = MAX_VALUE_CHARACTERS - (len(self._text) - self._at)
        if room < 0:
            raise self.error(f"one value is over {MAX_VALUE_CHARACTERS >> 20} MiB; write its entries one a line")
        chunks, size = [], 0
        while size <= min(at_least, room) and (chunk := self._stream.readline(_CHUNK)):
            chunks.append(chunk)
            size += len(chunk)
            if chunk.endswith("\n") and not self._text.endswith("\n"):
                break  # A very long line has ended, and a pipe may have nothing more to give yet.
        if chunks:
            self._text, self._at = "".join([self._text[self._at :], *chunks]), 0
        return bool(chunks)
