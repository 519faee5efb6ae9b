"""Read entries in ctxstream's own format, and tell it from the files of other tools that only resemble it."""

import base64
import json
import re
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from ctxstream.processors import CtxstreamError, InvalidMessage
from ctxstream.processors.formats.reading import check, read_new, recognized
from ctxstream.processors.messages.json_text import JsonError, dumps
from ctxstream.replay.files.entries import FileEntry
from ctxstream.streams.records.ingest import ingest
from ctxstream.streams.records.wire import Record

TURNS, SESSION_LOG = "turns", "session-log"
_MAX_ID_LENGTH = 500
_CHANGES_WITHIN_ONE = re.compile(r"(?i)content|text|time|date|created|updated|model|turn|round|step|^ts$")


class Recorded(NamedTuple):
    """A line of an export is a Kafka record with its position and time, so that the file replays as its topic would."""

    topic: str
    record: Record
    line: int = 0
    warm_up: bool = False
    """Such a record lay before the exported range, and only brings its session up to date."""

    def encode(self) -> bytes:
        """Write one line of JSON. Bytes that are not UTF-8 are written in base64."""
        record = self.record
        headers = [(name, _written(value)) for name, value in record.headers]
        position = {"recorded": self.topic, "partition": record.partition, "offset": record.offset, "at": record.at}
        if self.warm_up:
            position["warm_up"] = True
        return dumps(position | {"key": _written(record.key), "value": _written(record.value), "headers": headers})

    @classmethod
    def parse(cls, entry: FileEntry) -> "Recorded":
        fields = entry.fields
        try:
            headers = [(str(name), _as_bytes(value)) for name, value in fields.get("headers", ())]
            partition, offset, at = (int(fields[name]) for name in ("partition", "offset", "at"))
            record = Record(partition, offset, at, _as_bytes(fields["key"]), _as_bytes(fields["value"]), headers)
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise CtxstreamError(f"{entry.place}: not an exported record: {type(error).__name__}: {error}") from None
        return cls(fields["recorded"], record, entry.line, fields.get("warm_up") is True)


def is_recorded(fields: dict[str, Any]) -> bool:
    return fields.get("recorded") in (TURNS, SESSION_LOG) and "messages" not in fields


def is_conversation(fields: dict[str, Any]) -> bool:
    is_whole = fields.get("session_id") is None or "tools" in fields or "qa" in fields
    return is_whole and "messages" in fields and "op" not in fields


def session_id_of(fields: dict[str, Any]) -> str | None:
    """Return an entry's `session_id`, or else its `id`, if either can name a session."""
    for value in fields.get("session_id"), fields.get("id"):
        if type(value) in (str, int) and 0 < len(text := str(value)) <= _MAX_ID_LENGTH:
            return text.encode(errors="replace").decode()
    return None


def tidied(entry: FileEntry) -> FileEntry:
    """Turn a role such as `User` into `user`, in place. The entry then loses its text, which is out of date."""
    messages = entry.fields.get("messages")
    for message in (entry.fields.get("message"), *(messages if isinstance(messages, list) else ())):
        if isinstance(message, dict) and isinstance(role := message.get("role"), str) and role != role.strip().lower():
            message["role"] = role.strip().lower()
            entry = entry if entry.problem else entry._replace(text="")
    return entry


def to_json(value: Any) -> bytes:
    """Write compact JSON, even for a value that ingest will refuse."""
    try:
        return dumps(value, mend=False)
    except JsonError:  # A lone surrogate travels on, and ingest deals with it.
        return json.dumps(value).encode()


def entry_misfit(entry: FileEntry, as_history: bool) -> str | None:
    """Say why an entry does not show that its file is in ctxstream's own format."""
    if entry.fault or is_recorded(entry.fields):
        return entry.fault
    if isinstance(messages := entry.fields.get("messages"), list):
        problem = misreading(entry.value) or messages_misfit(messages)
        if problem or as_history or is_conversation(entry.fields):
            return problem
    letter = ingest(Record(0, 0, 0, None, to_json(entry.fields))).dead_letter
    return letter.reason if letter else None


def messages_misfit(messages: list[Any]) -> str | None:
    """Name the first fault, unless the conversation has a valid question and a valid answer."""
    roles, fault = set[str](), None
    for index, message in enumerate(messages):
        [(fields, format)] = recognized([message])
        try:
            check(fields, format, f"messages.{index}")
        except InvalidMessage as error:
            fault = fault or str(error)
            continue
        roles.update(one.role for one in read_new(fields, format))
        if roles >= {"user", "assistant"}:
            return None
    return fault


def misreading(value: Any) -> str | None:
    """Say why an entry's messages, though they may be valid, would not be read as what they are."""
    messages = value.get("messages") if isinstance(value, dict) else value
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        return None
    if messages is value and (name := _conversation_field(messages)):
        return f"`{name[:100]}` shows that these messages are of several conversations; name it `conversation_id`"
    return None if all("role" in message for message in messages) else _guessed_role(messages)


def _guessed_role(messages: list[dict[str, Any]]) -> str | None:
    """The Responses API takes any `type` with an `id` for an item, and Gemini takes `parts` alone for the user's."""
    formats = [format for _, format in recognized(messages)]
    has_no_speaker = all(format == "openai_responses" for format in formats) and not any(
        message.keys() & {"role", "call_id", "output"} for message in messages
    )
    for index, (message, format) in enumerate(zip(messages, formats, strict=True)):
        is_item = format == "openai_responses" and (has_no_speaker or isinstance(message.get("content"), str))
        is_parts = format == "gemini" and "parts" in message and len(message) > 1 and len(messages) > 1
        if "role" not in message and (is_item or is_parts):
            return f"messages.{index}.role: missing"
    return None


def _conversation_field(messages: list[dict[str, Any]]) -> str | None:
    """Find a field that tells conversations apart by changing only where one could begin."""
    for name in messages[0] if messages else ():
        if _CHANGES_WITHIN_ONE.search(name):
            continue
        marked = [message for message in messages if type(message.get(name)) in (str, int)]
        runs = [[one.get("role") for one in run] for _, run in groupby(marked, itemgetter(name))]
        is_dialogue = any("assistant" in run for run in runs) and all(run[0] in ("user", "system") for run in runs)
        if len(runs) > 1 and is_dialogue:
            return name
    return None


def _written(data: bytes | None) -> Any:
    try:
        return None if data is None else data.decode()
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(data or b"").decode()}


def _as_bytes(value: Any) -> bytes | None:
    if value is None:
        return None
    return value.encode() if isinstance(value, str) else base64.b64decode(value["base64"])
