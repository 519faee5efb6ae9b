"""Take JSON values from a stream of text, keeping count of lines and holding little more than one value."""

import json
import re
from typing import Any, TextIO

import orjson

from ctxstream.processors.messages.json_text import loads

_CHUNK = 2**20
MAX_VALUE_CHARACTERS = 2**28
_MAX_BLANKS = 2**20  # A small compressed file can hold billions.
_NOT_BLANK = re.compile("[^ \t\n\ufeff\x1a\xa0]")  # Joined files keep their byte order marks; DOS ends one with 0x1a.
_DECODER = json.JSONDecoder()


class NotJson(Exception):
    """The text is not JSON at this line."""

    def __init__(self, line: int, cause: str) -> None:
        self.line, self.cause = line, cause


class TooLong(NotJson):
    """A value is too long to hold, so nothing after it can be read."""


class Scanner:
    """A position in the text. `line` is its line, from 1."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._text, self._at = "", 0
        self.line = 1

    def peek(self) -> str:
        """Skip blanks and return the next character, which is empty at the end."""
        blanks = 0
        while self._at < len(self._text) or self._read():
            if found := _NOT_BLANK.search(self._text, self._at):
                self.skip(found.start() - self._at)
                return found[0]
            if (blanks := blanks + len(self.skip(len(self._text)))) > _MAX_BLANKS:
                raise TooLong(self.line, f"over {_MAX_BLANKS >> 20} MiB of nothing but blanks")
        return ""

    def skip(self, count: int) -> str:
        """Take this many characters, and return them."""
        taken = self._text[self._at : self._at + count]
        self._at += len(taken)
        self.line += taken.count("\n")
        return taken

    def skip_trailing_comma(self) -> None:
        """Take the next character if it is a comma."""
        if self._text.startswith(",", self._at):
            self._at += 1

    def holds_line_end(self) -> bool:
        """False within a line too long to be worth holding whole."""
        return self._text.find("\n", self._at) >= 0

    def lines_ahead(self, count: int = 1) -> str:
        """The rest of this line and `count - 1` more, without taking them."""
        length = 0
        for _ in range(count):
            while (end := self._text.find("\n", self._at + length)) < 0:
                if not self._read(len(self._text) - self._at - length):
                    return self._text[self._at :]
            length = end + 1 - self._at
        return self._text[self._at : self._at + length]

    def take_whole_line(self) -> tuple[Any, str] | None:
        """The quick way, for a value that fills the rest of a line of moderate length."""
        end = self._text.find("\n", self._at)
        if end < 0:
            return None
        text = self._text[self._at : end]
        try:
            value = loads(text)
        except orjson.JSONDecodeError:
            return None
        self._at, self.line = end + 1, self.line + 1
        return value, text

    def take_value(self, *, across_lines: bool = True) -> tuple[Any, str]:
        """The next value and its text. On `NotJson`, nothing is taken."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                ran_out = not self._text[error.pos :].strip()
                mid_line = self._text.find("\n", error.pos) < 0 and not self._text.endswith("\n")
                if not (mid_line or (ran_out and across_lines)) or not self._read(len(self._text) - self._at):
                    raise self._explain(error, ran_out) from None
            except (RecursionError, ValueError):
                raise NotJson(self.line, "not valid JSON: nested too deeply, or a number is too long") from None
            else:
                return value, self.skip(end - self._at)

    def _explain(self, error: json.JSONDecodeError, ran_out: bool) -> NotJson:
        position = len(self._text.rstrip()) if ran_out else error.pos
        line = self.line + self._text.count("\n", self._at, position)
        if ran_out or error.msg.startswith("Unterminated"):
            return NotJson(line, "not valid JSON: it ends too early")
        column = position - self._text.rfind("\n", 0, position)
        cause = error.msg.removesuffix(" at")
        return NotJson(line, f"not valid JSON: {cause[0].lower()}{cause[1:]} at column {column}")

    def _read(self, at_least: int = 0) -> bool:
        """Callers ask for as much again as they hold, so that a long value is parsed only a few times."""
        room = MAX_VALUE_CHARACTERS - (len(self._text) - self._at)
        if room < 0:
            raise TooLong(
                self.line, f"one value is over {MAX_VALUE_CHARACTERS >> 20} MiB; write its entries one a line"
            )
        chunks, size = [], 0
        while size <= min(at_least, room) and (chunk := self._stream.readline(_CHUNK)):
            chunks.append(chunk)
            size += len(chunk)
            if chunk.endswith("\n") and not self._text.endswith("\n"):
                break  # A very long line has ended, and a pipe may have nothing more to give yet.
        if chunks:
            self._text, self._at = "".join([self._text[self._at :], *chunks]), 0
        return bool(chunks)
