"""The whole histories in a file, for `apply`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ctxstream.streams.files.conversations import session_id_of, settings_of, tidy_roles
from ctxstream.streams.files.entries import Entry, read_entries


class History(NamedTuple):
    """An entry of a file that `apply` reads."""

    line: int
    session_id: str | None
    """Its `session_id`, or else its `id`."""
    messages: list[Any]
    """Not yet validated."""
    settings: dict[str, Any]
    """Its `settings`, with its `tools` among them. Not yet validated."""
    problem: str | None = None
    """Why this entry is no history, starting with its line. The other fields then hold what could be read."""


def read_histories(path: str | Path) -> Iterator[History]:
    """One result for each entry, bad ones included. Raises `CtxstreamError` if the file cannot be read further."""
    return map(_history, read_entries(path))


def _history(entry: Entry) -> History:
    fields = {"messages": entry.value} if isinstance(entry.value, list) else entry.value
    if not isinstance(fields, dict):
        return History(entry.line, None, [], {}, f"line {entry.line}: {entry.problem or 'not a JSON object'}")
    messages, settings = fields.get("messages"), settings_of(fields)
    if problem := entry.problem or _problem(messages, settings):
        return History(entry.line, session_id_of(fields), [], {}, f"line {entry.line}: {problem}")
    tidy_roles(messages)
    return History(entry.line, session_id_of(fields), fields["messages"], settings or {})


def _problem(messages: Any, settings: Any) -> str | None:
    if not isinstance(messages, list):
        return "messages: missing" if messages is None else "messages: must be a list"
    return None if isinstance(settings, dict | None) else "settings: must be an object"
