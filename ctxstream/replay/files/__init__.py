"""Read files as people have them: as turns for `send`, `demo` and `replay`, or as whole histories for `apply`.

`inputs` finds the files, `entries` splits each, and `translation` has the `readers` bring other tools' entries into
ctxstream's own format.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ctxstream.replay.files.entries import FileEntry
from ctxstream.replay.files.inputs import Paths
from ctxstream.replay.files.own_format import TURNS, Recorded, is_conversation, is_recorded, session_id_of, to_json
from ctxstream.replay.files.translation import Translation
from ctxstream.replay.scratch import ScratchDatabase
from ctxstream.streams.records.events import TurnEvent
from ctxstream.streams.records.wire import MalformedRecord
from ctxstream.streams.storage.codec import decode_event
from ctxstream.streams.system.tasks import interruptible
from ctxstream.streams.system.terminal import warn

_SESSION_ID = re.compile(r'"session_id"\s*:\s*"([^"\\]{1,512})"')


class FileTurn(NamedTuple):
    """A file's turn is a record for `turns`, which ingest may yet refuse. `key` is None if it names no session."""

    key: bytes | None
    value: bytes
    line: int


class Conversation(NamedTuple):
    """A conversation is an entry with a list of messages, not yet validated. Its `times` may date each message."""

    session_id: str
    messages: list[Any]
    settings: Any
    qa: Any
    line: int
    turn_fields: Mapping[int, dict[str, Any]] = {}
    times: Any = None

    def turns(self) -> Iterator[FileTurn]:
        """Yield one turn for each message, named by its index. The settings go with the first."""
        key = self.session_id.encode()
        for index, message in enumerate(self.messages):
            turn = {"session_id": self.session_id, "id": str(index), "message": message}
            turn |= self.turn_fields.get(index, ())
            if index == 0 and self.settings:
                turn["settings"] = self.settings
            yield FileTurn(key, to_json(turn), self.line)


class FileHistory(NamedTuple):
    """`apply` builds one request from each of these. The messages and settings are not yet validated."""

    line: int
    session_id: str | None
    messages: list[Any]
    settings: dict[str, Any]
    problem: str | None = None
    """This says why the entry is no history, starting with its line. The other fields then hold what could be read."""


def read_turns(paths: Paths, *, format: str | None = None) -> Iterator[FileTurn]:
    """Yield every turn in files, folders or archives of any known format, in order. `-` is standard input.

    An invalid turn is yielded like any other, to get its error reply or dead letter. So is a line of our own format
    that is not JSON, after a warning with its number and fault. Input that is unreadable or of no known format
    raises `CtxstreamError`.
    """
    for item in read_traffic(paths, format=format):
        if isinstance(item, FileTurn):
            yield item
        elif isinstance(item, Conversation):
            yield from item.turns()
        elif item.topic == TURNS:
            yield FileTurn(item.record.key, item.record.value or b"", item.line)
        else:
            with suppress(MalformedRecord):
                if isinstance(event := decode_event(item.record), TurnEvent):
                    yield FileTurn(item.record.key, event.source.value or b"", item.line)


def read_traffic(paths: Paths, *, format: str | None = None) -> Iterator[FileTurn | Conversation | Recorded]:
    """Read as `read_turns` does, but yield conversations and exported records whole."""
    names = ScratchDatabase("names (name TEXT PRIMARY KEY, uses INTEGER) WITHOUT ROWID")
    for entry in Translation(paths, format):
        fields = entry.fields
        if entry.problem:
            warn(f"{entry.place}: {entry.problem}")
        if entry.fault:
            named = _SESSION_ID.search(entry.text)
            yield _turn(named and named[1], entry.text, entry.line)
        elif is_recorded(fields):
            yield Recorded.parse(entry)
        elif is_conversation(fields):
            yield _conversation(entry, names)
        else:
            is_compact = entry.text and "\n" not in entry.text
            yield _turn(fields.get("session_id"), entry.text if is_compact else to_json(fields), entry.line)


def read_histories(paths: Paths, *, format: str | None = None) -> Iterator[FileHistory]:
    """Yield a result for each entry, bad ones included. Raises `CtxstreamError` if the file cannot be read further."""
    for entry in interruptible(iter(Translation(paths, format, as_histories=True))):
        (messages, settings), problem = _messages_and_settings(entry.fields), entry.fault
        if not isinstance(messages, list):
            problem = problem or ("messages: missing" if messages is None else "messages: must be a list")
        if not isinstance(settings, dict | None):
            problem = problem or "settings: must be an object"
        if problem:
            messages, settings, problem = [], None, f"line {entry.line}: {problem}"
        yield FileHistory(entry.line, session_id_of(entry.fields), messages, settings or {}, problem)


def _turn(session_id: Any, text: str | bytes, line: int) -> FileTurn:
    key = str(session_id).encode(errors="surrogatepass") if type(session_id) in (str, int) else None
    return FileTurn(key or None, text.encode(errors="surrogatepass") if isinstance(text, str) else text, line)


def _conversation(entry: FileEntry, names: ScratchDatabase) -> Conversation | FileTurn:
    """Without an id, the name comes from the text, so that two such files sent to one topic stay apart."""
    fields = entry.fields
    (messages, settings), name = _messages_and_settings(fields), session_id_of(fields)
    name = name or "chat-" + hashlib.sha256(json.dumps(messages, sort_keys=True).encode()).hexdigest()[:10]
    while taken := names.execute("SELECT uses FROM names WHERE name = ?", (name,)).fetchone():
        names.execute("UPDATE names SET uses = uses + 1 WHERE name = ?", (name,))
        name = f"{name}~{taken[0] + 1}"
    names.execute("INSERT INTO names VALUES (?, 1)", (name,))
    if not isinstance(messages, list) or not messages:  # It is played as a turn, to get its error reply.
        return _turn(name, to_json({"session_id": name, "id": "0", "messages": messages}), entry.line)
    return Conversation(name, messages, settings, fields.get("qa"), entry.line, entry.turn_fields, fields.get("times"))


def _messages_and_settings(fields: dict[str, Any]) -> tuple[Any, Any]:
    """An entry's `system` leads its messages, and its `tools` are among its settings."""
    messages, settings = fields.get("messages"), fields.get("settings")
    if fields.get("system") and isinstance(messages, list):
        messages = [{"role": "system", "content": fields["system"]}, *messages]
    if fields.get("tools") and isinstance(settings, dict | None):
        settings = {**(settings or {}), "tools": fields["tools"]}
    return messages, settings
