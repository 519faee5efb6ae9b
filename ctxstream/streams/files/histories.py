"""The whole histories in a file, for `apply`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ctxstream.streams.files.conversations import messages_in, session_id_of, settings_of, tidy_roles
from ctxstream.streams.files.entries import Entry
from ctxstream.streams.files.inputs import Paths
from ctxstream.streams.files.readers.base import Chat
from ctxstream.streams.files.reading import Reading, Tell
from ctxstream.streams.system import terminal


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


def read_histories(
    paths: Paths, warn: Tell = terminal.warn, *, format: str | None = None, tell: Tell = lambda _: None
) -> Iterator[History]:
    """One result for each entry, bad ones included. Raises `CtxstreamError` if the file cannot be read further."""
    reading = Reading(paths, format, warn, tell, as_histories=True)
    for item in reading:
        if isinstance(item, Chat):
            yield _history(Entry(item.line, {"id": item.name, "messages": item.messages, "tools": item.tools}))
        else:
            reading.found.conversations += 1
            yield _history(item.entry)


def _history(entry: Entry) -> History:
    fields = {"messages": entry.value} if isinstance(entry.value, list) else entry.value
    if not isinstance(fields, dict):
        return History(entry.line, None, [], {}, f"line {entry.line}: {entry.problem or 'not a JSON object'}")
    messages, settings = messages_in(fields), settings_of(fields)
    if problem := entry.problem or _problem(messages, settings):
        return History(entry.line, session_id_of(fields), [], {}, f"line {entry.line}: {problem}")
    tidy_roles(messages)
    return History(entry.line, session_id_of(fields), messages, settings or {})


def _problem(messages: Any, settings: Any) -> str | None:
    if not isinstance(messages, list):
        return "messages: missing" if messages is None else "messages: must be a list"
    return None if isinstance(settings, dict | None) else "settings: must be an object"
