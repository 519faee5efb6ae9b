"""Read a table with one message a row, as CSV, JSON Lines or a JSON array."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any
from unicodedata import normalize

from ctxstream.processors import CtxstreamError
from ctxstream.processors.formats.reading.fields import as_text
from ctxstream.processors.messages.json_text import loads
from ctxstream.processors.messages.schema import MessageShape
from ctxstream.replay.files.entries import CsvRow
from ctxstream.replay.files.own_format import misreading, to_json
from ctxstream.replay.files.readers.base import Chat, FileReader, JsonObject, Malformed
from ctxstream.replay.files.readers.shapes import ROLES, cells_of, dated, milliseconds, parsed
from ctxstream.replay.scratch import ScratchDatabase

_KEPT_IN_JSON = sorted({*MessageShape.__annotations__, "parts", "is_error"} - {"id", "role", "created_at"})
_EARLIEST_TIME = 10**11  # A smaller number is a spreadsheet's count of days, or no time at all.


class Table(FileReader):
    """The rows of conversations may be mixed, so they wait in a temporary file until the last has been read."""

    name, label, owns_file = "table", "a table of messages", True
    batches = ("messages",)

    def start(self) -> None:
        self._rows = ScratchDatabase("rows (conversation, line, position, time, message, source)")
        self._names_conversations = False

    def read(self, value: JsonObject) -> Iterable[Chat]:
        cells = cells_of(value)
        name = str(cells.get("conversation", "")).strip()
        self._names_conversations |= bool(name)
        if "role" not in cells or (self._names_conversations and not name):
            raise Malformed(f"the row has no {'conversation id' if 'role' in cells else 'role'}")
        message = _message(value, cells)
        if message.keys().isdisjoint({"content", "parts", "tool_calls", "tool_call_id", "function_call"}):
            self.skipped["row without content"] += 1
            return ()
        at, position = self._time(cells.get("time")), str(cells.get("position")).strip()
        source = None if name else to_json(value | {"role": message["role"]})
        row = name, int(self.line), int(position) if position.isdecimal() else None, at, to_json(dated(message, at))
        self._rows.execute("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?)", (*row, source))
        return ()

    def rest(self) -> Iterator[Chat]:
        """Rows are put in order by position and time, where all of a conversation's rows have them."""
        query = "SELECT * FROM rows ORDER BY min(rowid) OVER (PARTITION BY conversation), rowid"
        for name, group in groupby(self._rows.execute(query), lambda row: row[0]):
            _, lines, positions, times, messages, sources = zip(*group, strict=True)
            if not name and (problem := misreading(list(map(loads, sources)))):
                raise CtxstreamError(f"line {lines[0]}: {problem}")
            keys = [column for column in (positions, times) if None not in column]
            rows = sorted(zip(*keys, range(len(messages)), messages, strict=True))
            yield Chat(name, [loads(row[-1]) for row in rows], line=lines[0])

    def _time(self, cell: Any) -> int | None:
        if cell is None:
            return None
        text = re.sub(r"^(\d{4})/(\d\d)/", r"\1-\2-", str(cell).strip().removesuffix(" UTC"))
        at = milliseconds(float(text) if re.fullmatch(r"\d+\.\d+", text) else text)
        if at is None or at < _EARLIEST_TIME:
            raise CtxstreamError(
                f"line {self.line}: the time `{text[:40]}` is ambiguous or no date; write it as 2026-03-01T09:30:00Z"
            )
        return at


def _message(row: JsonObject, cells: JsonObject) -> JsonObject:
    speaker = normalize("NFKC", cells["role"]).strip().removesuffix(".").lower()
    message: JsonObject = {"role": ROLES.get(speaker, speaker)}
    if not isinstance(row, CsvRow):
        message |= {name: row[name] for name in _KEPT_IN_JSON if row.get(name)}
    if (content := cells.get("content")) is not None:
        message["content"] = content if isinstance(content, list) else as_text(content)
    match parts := parsed(content):  # A database writes a list of content parts into the cell as JSON.
        case [{"type": "text", "text": str()} | {"type": "image_url" | "thinking" | "tool_use" | "tool_result"}, *_]:
            message["content"] = parts
    if calls := parsed(cells.get("tool_calls")):
        message["tool_calls"] = calls
    return message | ({"tool_call_id": str(cells["tool_call_id"]).strip()} if "tool_call_id" in cells else {})
