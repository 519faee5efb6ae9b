"""The words and identifiers in a message, in whichever format it is."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import orjson

_RUN = re.compile(r"[A-Za-z0-9_./-]{5,}")
_LETTER, _MARK = re.compile("[A-Za-z]"), re.compile("[0-9_/]")
_HOLDS_TEXT = ("content", "text", "tool_calls", "tools", "function", "name")


def identifiers(text: str) -> set[str]:
    """Runs of five or more of `A-Za-z0-9_./-`, with a letter and with a digit, `_` or `/`."""
    return {run for run in set(_RUN.findall(text)) if _MARK.search(run) and _LETTER.search(run)}


def text_of(value: Any) -> str:
    """Everything that a model reads in a message or a list of them, arguments of calls included."""
    return "\n".join(_texts(value))


def content_texts(message: Any) -> list[str]:
    """The texts of a message's content, stripped, and none empty."""
    content = message.get("content") if isinstance(message, dict) else None
    return [text.strip() for text in _texts(content) if text.strip()]


def own_texts(message: Mapping[str, Any]) -> list[str]:
    """As `content_texts`, without the tool results that a user message may carry."""
    parts = [part for part in _parts(message) if part.get("type") != "tool_result"]
    return content_texts({"content": parts} if _parts(message) else message)


def result_text(message: Mapping[str, Any]) -> str:
    """The text of the tool results among a message's parts."""
    return text_of([part for part in _parts(message) if part.get("type") == "tool_result"])


def argument_values(message: Mapping[str, Any]) -> list[str]:
    """The strings that a message passes to tools, at any depth."""
    calls = [
        *(call["function"] for call in message.get("tool_calls") or ()),
        *(message.get("tools") or ()),
        *(part for part in _parts(message) if part.get("type") == "tool_use"),
    ]
    return [text for call in calls for text in _arguments(call)]


def _parts(message: Mapping[str, Any]) -> list[dict[str, Any]]:
    content = message.get("content")
    return content if isinstance(content, list) else []


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, dict):
        for name in _HOLDS_TEXT:
            if name in value:
                yield from _texts(value[name])
        if "arguments" in value or "input" in value:
            yield from _arguments(value)


def _arguments(call: dict[str, Any]) -> Iterator[str]:
    # Parsed, so that an escaped line end does not join the identifier after it.
    arguments = call.get("arguments", call.get("input"))
    try:
        unvisited = [orjson.loads(arguments) if isinstance(arguments, str) else arguments]
    except orjson.JSONDecodeError:
        unvisited = [arguments]
    while unvisited:
        value = unvisited.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict | list):
            unvisited.extend(value.values() if isinstance(value, dict) else value)
