"""From a request back to a framework's messages.

The model gets what the request says and nothing more. Where that is just what one of the framework's own messages says,
that message is used, since it may carry ids and marks that only the framework knows.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import compress, count, groupby
from operator import ne
from typing import Any, TypedDict

from msgspec import Raw

from ctxstream.processors.formats import FORMATS
from ctxstream.processors.formats.convert import with_prefix
from ctxstream.processors.formats.reading import openai_responses, read_new
from ctxstream.processors.formats.reading.fields import Fields
from ctxstream.processors.formats.reading.pieces import reasoning
from ctxstream.processors.messages.json_text import JsonError, canonical, decoder, dumps, loads
from ctxstream.processors.messages.message import SYSTEM_ROLES, Message, ToolCall
from ctxstream.processors.messages.parts import BLOCK, NATIVE, Media, Part
from ctxstream.processors.settings.texts import Texts
from ctxstream.streams.records.reply import Reply
from ctxstream.streams.session.sync import digest

_FAILED = Texts().failed_result + "\n"
_FILE_MARKER = "[Stored file "


class _Request(TypedDict, total=False):
    system: Any
    tools: Any
    messages: list[Raw]
    input: list[Raw]


_Reply = TypedDict("_Reply", dict.fromkeys(Reply.model_fields, Any) | {"request": _Request}, total=False)  # type: ignore[misc]
_REPLY = decoder(_Reply)


def parse_all_but_messages(reply: bytes) -> Any:
    """Parse a reply, and leave each message of its request as text, since a `RequestReader` knows most of them."""
    return loads(reply, _REPLY)


def sections(request: Mapping[str, Any], target: str) -> tuple[str, list[Any], list[dict[str, Any]]]:
    """Return a request's system prompt, its other messages, and its tools."""
    tools, head, messages = FORMATS[target].sections(request)
    texts = [block["text"] for block in head]
    for fields in map(_parsed, messages):
        if fields.get("role") not in SYSTEM_ROLES or "content" not in fields:
            break
        texts.append(read_new(fields, target)[0].text)
    return "\n\n".join(texts), messages[len(texts) - len(head) :], [tool.get("function", tool) for tool in tools]


class RequestReader:
    """It reads the requests of one conversation. Each mostly repeats the last, and that part is not read again."""

    def __init__(self, target: str) -> None:
        self._target = target
        self._meanings: list[str] = []
        """Each is a hash of what one of the framework's messages says."""
        self._unused: defaultdict[str, list[int]] = defaultdict(list)
        """It has the indexes of those that the last request does not show, in order, by their meaning."""
        self._items: list[Any] = []
        self._shown: list[int | Message] = []
        self._sources: list[int] = []
        """Each of `_shown` starts at the request's item with this index."""

    def add_original(self, message: Message) -> None:
        is_marked_in_text = message.failed and self._target != "anthropic"
        meaning = _meaning(with_prefix(message, _FAILED) if is_marked_in_text else message)
        self._unused[meaning].append(len(self._meanings))
        self._meanings.append(meaning)

    def drop_last_original(self) -> None:
        """Forget the framework's last message, and as much of the last request as depends on it."""
        unused = self._unused[self._meanings[-1]]
        while unused[-1:] != [len(self._meanings) - 1]:
            self._forget_from(self._sources[-1])
        unused.pop()
        meaning = self._meanings.pop()
        if not unused:
            del self._unused[meaning]

    def restored(self, items: list[Any]) -> list[int | Message]:
        """For each message, return the index of the original that says the same, or else the message."""
        same = next(compress(count(), map(ne, self._items, items)), min(len(self._items), len(items)))
        # The last item that is the same may be joined by the next, so its message is read again.
        known = bisect_left(self._sources, same)
        self._forget_from(start := self._sources[known - 1] if known else 0)
        new = list(_messages_from(start, items, self._target))
        newest_first = [(source, one) for source, message in reversed(new) for one in self._matched(message)]
        for source, one in reversed(newest_first):
            self._sources.append(source)
            self._shown.append(one)
        self._items = items
        return self._shown

    def _forget_from(self, start: int) -> None:
        del self._items[start:]
        while self._sources and self._sources[-1] >= start:
            self._sources.pop()
            if isinstance(index := self._shown.pop(), int):
                insort(self._unused[self._meanings[index]], index)

    def _matched(self, message: Message) -> Sequence[int | Message]:
        """Take the newest unused originals that say what the message does. The result is newest first."""
        if found := self._unused.get(_meaning(message)):
            return [found.pop()]
        whole = _portable(message)
        # Anthropic's format joins a user's neighbouring messages.
        may_be_joined = whole.role == "user" and len(whole.parts) > 1
        singles = [whole.replace(content=[part]) for part in reversed(whole.parts)] if may_be_joined else []
        matches = [self._unused.get(_meaning(single)) for single in singles]
        if not any(matches):
            return [whole]
        return [found.pop() if found else one for one, found in zip(singles, matches, strict=True)]


def thought_signature(call: ToolCall) -> str | None:
    """Return the signature that Gemini needs back with a call."""
    return Fields(call.extra).optional("extra_content.google.thought_signature", str)


def file_marker(file_id: object) -> str:
    """Return the text that stands for a file at a provider, since only the framework can refer to that file."""
    return f"{_FILE_MARKER}{file_id}]"


def stored_file(part: Part, files: Iterable[tuple[str | None, Any]]) -> Any:
    """Return the file that this part stands for, or None. Each of the framework's files comes with its marker."""
    if not (text := part.get("text", "")).startswith(_FILE_MARKER):
        return None
    return next((file for marker, file in files if marker == text), None)


def _parsed(item: Raw | dict[str, Any]) -> Any:
    return loads(dumps(item))


def _messages_from(start: int, items: Sequence[Any], target: str) -> Iterator[tuple[int, Message]]:
    """Yield each message with its item's index. The Responses API's items for the parts of an answer are joined."""
    each = ((at, message) for at in range(start, len(items)) for message in read_new(_parsed(items[at]), target))
    for is_answer, group in groupby(each, lambda one: one[1].role == "assistant" and target == "openai_responses"):
        run = list(group)
        if is_answer:
            calls = tuple(call for _, item in run for call in item.tool_calls)
            yield run[0][0], Message("assistant", [part for _, item in run for part in item.parts], calls)
        else:
            yield from ((at, _with_reasoning_as_part(message)) for at, message in run)


def _with_reasoning_as_part(message: Message) -> Message:
    thought = message.extra.get("reasoning_content")
    return message.replace(content=[reasoning(thought), *message.parts]) if thought else message


def _portable(message: Message) -> Message:
    """OpenAI takes its reasoning back only beside the ids of the items that followed it, which a new message lacks."""
    parts = [
        {name: value for name, value in part.items() if name != NATIVE}
        for part in message.parts_without_slots
        if part.get("format") != openai_responses.NAME
    ]
    return message.replace(content=parts)


def _meaning(message: Message) -> str:
    parts = message.parts_without_slots
    others = [_part_meaning(part) for part in parts if part["type"] != "text" or part.get("citations")]
    role, calls = "system" if message.role in SYSTEM_ROLES else message.role, map(_call_meaning, message.tool_calls)
    return digest(canonical([role, message.text, others, list(calls), message.tool_call_id]))


def _part_meaning(part: Part) -> object:
    if media := Media.of(part):
        return media.data or media.link
    fields = part["block"] if part["type"] == BLOCK else part
    return {name: value for name, value in fields.items() if name not in (NATIVE, "cache_control")}


def _call_meaning(call: ToolCall) -> object:
    arguments: object = call.arguments
    with suppress(JsonError):
        arguments = [loads(call.arguments or "{}")]
    return call.id, call.name, arguments, dict(call.extra)
