"""The history table: one immutable row for each event, keyed by session and log offset.

Nothing tears, since an event is one record, and a stale owner can only write the same row again.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import orjson

from ctxstream.processors.messages.json_text import dumps, json_to_keep
from ctxstream.processors.messages.stored import StoredMessage
from ctxstream.processors.state.agent import Snippet
from ctxstream.streams.records.wire import FORMAT_VERSION, load_versioned

_OFFSET_DIGITS = 16


class Snippets(NamedTuple):
    knowledge: tuple[Snippet, ...] = ()
    memories: tuple[Snippet, ...] = ()


class Base(NamedTuple):
    """Makes the rows below `floor` obsolete, by repeating whatever of them is still live."""

    floor: int
    first: int
    """Messages below this position are gone, except for `kept`."""
    kept: Sequence[StoredMessage]
    next_position: int
    sources: Sequence[tuple[int, int]]
    turns: Sequence[tuple[str, int]]
    """The latest turn ids from below the floor, with their offsets."""


@dataclass(slots=True)
class Row:
    """The changes apply in the order of the fields. With a base, `settings`, `snippets` and `memory` are whole."""

    offset: int
    active_at: int
    seq: int
    ended: str | None = None
    source: tuple[int, int] | None = None
    """The partition and offset on `turns`."""
    turn_id: str | None = None
    """Set if the turn was applied."""
    rewind_to: int | None = None
    delete: int | None = None
    edit: StoredMessage | None = None
    append: Sequence[StoredMessage] = ()
    base: Base | None = None
    settings: bytes | None = None
    snippets: Snippets | None = None
    memory: Mapping[str, Any] | None = None
    _encoded: bytes | None = None

    def encode(self) -> bytes:
        if self._encoded is None:
            fields: dict[str, Any] = {"v": FORMAT_VERSION}
            for name in _PLAIN:
                if (value := getattr(self, name)) is not None:
                    fields[name] = value
            if self.append:
                fields["append"] = list(map(_write_message, self.append))
            if self.edit:
                fields["edit"] = _write_message(self.edit)
            if self.base:
                fields["base"] = self.base._replace(kept=[_write_message(one) for one in self.base.kept])._asdict()
            if self.settings is not None:
                fields["settings"] = orjson.Fragment(self.settings)
            if self.snippets is not None:
                fields["snippets"] = [[list(snippet) for snippet in group] for group in self.snippets]
            self._encoded = dumps(fields)
        return self._encoded


_PLAIN = ("active_at", "seq", "ended", "source", "turn_id", "rewind_to", "delete", "memory")


def decode_row(offset: int, value: bytes) -> Row:
    fields = load_versioned(value)
    row = Row(offset, **{name: fields[name] for name in _PLAIN if name in fields}, _encoded=value)
    row.append = [_read_message(message) for message in fields.get("append", ())]
    if "edit" in fields:
        row.edit = _read_message(fields["edit"])
    if "base" in fields:
        row.base = Base(**fields["base"] | {"kept": [_read_message(message) for message in fields["base"]["kept"]]})
    if "settings" in fields:
        row.settings = json_to_keep(fields["settings"])
    if "snippets" in fields:
        row.snippets = Snippets(*(tuple(Snippet(*snippet) for snippet in group) for group in fields["snippets"]))
    return row


def peek(value: bytes) -> tuple[int, bool]:
    """From a session's newest row: when it was last active, or ended, and whether it has ended."""
    fields = load_versioned(value)
    return fields["active_at"], "ended" in fields


def row_prefix(session_id: str) -> bytes:
    """The id's length comes first, so that no session's prefix starts another's."""
    encoded = session_id.encode()
    return b"%d:%b/" % (len(encoded), encoded)


def row_key(session_id: str, offset: int) -> bytes:
    return b"%b%016d" % (row_prefix(session_id), offset)


def split_row_key(key: bytes) -> tuple[str, int]:
    return key[key.index(b":") + 1 : -_OFFSET_DIGITS - 1].decode(), int(key[-_OFFSET_DIGITS:])


def _write_message(message: StoredMessage) -> Any:
    return [*message[:-1], orjson.Fragment(message.body)]


def _read_message(fields: list[Any]) -> StoredMessage:
    position, message_id, at, kind, pinned, body = fields
    return StoredMessage(position, message_id, at, kind, pinned, json_to_keep(body))
