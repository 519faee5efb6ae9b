"""Follow a session's requests by their bytes alone, and find what a model reads in them, in any format."""

import re
from bisect import bisect
from collections.abc import Iterable, Iterator
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple

from msgspec import Raw

from ctxstream.processors import ContextResult
from ctxstream.processors.formats import plain_format
from ctxstream.processors.messages.json_text import JsonError, decoder, loads

_RAW_FIELDS, _RAW_ITEMS = decoder(dict[str, Raw]), decoder(list[Raw])
_TEXT = attrgetter("text")
_LINE_NUMBER = re.compile(r"(?m)^ *\d+[→\t]")
_HOLDS_TEXT = (
    *("content", "parts", "text", "output", "toolResult", "toolUse", "functionCall"),
    *("tool_calls", "function", "custom", "name"),
)
_HOLDS_VALUES = ("arguments", "input", "args", "json")


class Section(NamedTuple):
    """A section is one message of a request, its tool definitions, or its separate system prompt."""

    field: str
    value: Any
    tokens: int
    text: str


class SentRequest:
    """This is a session's latest request. Taking in the next parses and counts only what is new in it."""

    def __init__(self) -> None:
        self.fields: dict[str, Any] = {}
        self.tools: list[Any] = []
        self.messages: list[Any] = []
        self.sections: list[Section] = []
        self.shared = 0
        """This many sections lead both this request and the previous one."""
        self.extends_previous = False
        self.tokens = self.shared_tokens = 0
        self.json = self.removed_json = self.added_json = b""
        """The removed bytes ended the previous request, and the added ones took their place."""
        self._ends: list[int] = []
        """Each message ends at this offset of the JSON."""

    @property
    def weight(self) -> int:
        return 4 * len(self.json) + 700 * len(self.sections)

    def update(self, result: ContextResult) -> None:
        unchanged, format = self._parse(result.request_json), plain_format(result.settings.target)
        self.tools, head, self.messages = format.sections(self.fields)
        leading = [(field, value) for field, value in (("tools", self.tools), ("system", head)) if value]
        start = shared = unchanged and len(leading) + unchanged
        rest = leading[start:] + [("messages", message) for message in self.messages[unchanged:]]
        for (_, value), earlier in zip(rest, self.sections[start:], strict=False):
            if _unmarked(value) != earlier.value:
                break
            shared += 1
        gone = self.sections[shared:]
        del self.sections[shared:]
        self.shared, self.extends_previous = shared, shared > 0 and not gone
        self.tokens = self.shared_tokens = self.tokens - sum(section.tokens for section in gone)
        moved = {section.text: section for section in gone}
        for field, marked in rest[shared - start :]:
            value = _unmarked(marked)
            if field == "tools":
                section = Section(field, value, format.count_tools(value), "")
            elif (known := moved.get(text := text_of(value))) and known.value == value:
                section = known
            else:
                section = Section(field, value, sum(map(format.count, value if field == "system" else [value])), text)
            self.sections.append(section)
            self.tokens += section.tokens

    def find(self, passage: str, start: int = 0) -> int:
        """Return the index of the last section from `start` on that has the passage, or -1."""
        found = index_of(passage, map(_TEXT, islice(reversed(self.sections), len(self.sections) - start)))
        return -1 if found is None else len(self.sections) - 1 - found

    def _parse(self, text: bytes) -> int:
        """Parse from the first message whose bytes have changed, and return its index.

        Every format writes the list of messages last, so all other fields are unchanged if the first message is.
        """
        earlier, ends = memoryview(self.json), self._ends

        def differs(end: int) -> bool:
            return not text.startswith(earlier[:end])

        unchanged = bisect(ends, False, key=differs) if ends and differs(ends[-1]) else len(ends)
        del ends[unchanged:], self.messages[unchanged:]
        end = ends[-1] if ends else 0
        self.removed_json, self.added_json, self.json = self.json[end:], text[end:], text
        if unchanged:
            listed = b"[0" + self.added_json[:-1]  # The number stands in for the unchanged messages.
            self.messages += loads(listed)[1:]
            bodies = loads(listed, _RAW_ITEMS)[1:]
        else:
            self.fields, (*_, last_field) = loads(text), loads(text, _RAW_FIELDS).values()
            end, bodies = text.rindex(last_field), loads(last_field, _RAW_ITEMS)
        for body in bodies:
            ends.append(end := text.index(body, end) + len(body))
        return unchanged


def index_of(passage: str, texts: Iterable[str]) -> int | None:
    """Find the first of the texts that has the passage word for word, apart from the line numbers of a file's view."""
    first_line, is_several, _ = passage.partition("\n")
    for index, text in enumerate(texts):
        if first_line in text and (not is_several or passage in text or passage in _LINE_NUMBER.sub("", text)):
            return index
    return None


def text_of(value: Any) -> str:
    """Join all that a model reads in a message or a list of them, including the arguments of calls."""
    return "\n".join(_texts(value))


def strings_in(arguments: Any) -> Iterator[str]:
    """Yield the strings at any depth. JSON is parsed, so that an escaped line end does not join the word after it."""
    try:
        unvisited = [loads(arguments) if isinstance(arguments, str) else arguments]
    except JsonError:
        unvisited = [arguments]
    while unvisited:
        value = unvisited.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict | list):
            unvisited.extend(value.values() if isinstance(value, dict) else value)


def _texts(value: Any) -> list[str]:
    if isinstance(value, list):
        return [text for item in value for text in _texts(item)]
    if not isinstance(value, dict):
        return [value] if isinstance(value, str) else []
    texts = []
    for name in filter(value.__contains__, _HOLDS_TEXT):
        texts += _texts(value[name])
    if "functionResponse" in value:
        texts += strings_in(value["functionResponse"].get("response"))
    for name in filter(value.__contains__, _HOLDS_VALUES):
        texts += strings_in(value[name])
    return texts


def _unmarked(value: Any) -> Any:
    """Drop cache breakpoints, which move with each request and are no part of what the provider matches."""
    if isinstance(value, list):
        return [_unmarked(item) for item in value if not (isinstance(item, dict) and "cachePoint" in item)]
    if isinstance(value, dict):
        kept = {name: item for name, item in value.items() if name != "cache_control"}
        return kept | {"content": _unmarked(kept["content"])} if "content" in kept else kept
    return value
