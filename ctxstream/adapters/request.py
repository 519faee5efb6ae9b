"""From a request back to a framework's messages.

The model gets what the request says and nothing more. Where that is just what one of the framework's own messages says,
that message is used, since it may carry ids and marks that only the framework knows.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import compress, count, groupby, takewhile
from operator import itemgetter, ne
from typing import Any, NamedTuple

from ctxstream.processors.formats import FORMATS
from ctxstream.processors.formats.convert import with_prefix
from ctxstream.processors.formats.reading import openai_responses, read_new
from ctxstream.processors.formats.reading.fields import optional, reasoning
from ctxstream.processors.messages.json_text import JsonError, canonical, loads
from ctxstream.processors.messages.media import Media
from ctxstream.processors.messages.message import BLOCK, CALL_SLOT, NATIVE, SYSTEM_ROLES, Message, Part, ToolCall
from ctxstream.processors.settings.texts import Texts
from ctxstream.streams.session.sync import digest

_FAILED = Texts().failed_result + "\n"


class ManagedRequest(NamedTuple):
    """The parts of a request that an adapter uses."""

    system: str
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]

    @classmethod
    def of(cls, request: Mapping[str, Any], target: str) -> "ManagedRequest":
        """Opening system messages count as `system`."""
        tools, head, messages = FORMATS[target].sections(request)
        opening = list(takewhile(_is_system_text, messages))
        texts = [block["text"] for block in head] + [read_new(one, target)[0].text for one in opening]
        return cls("\n\n".join(texts), messages[len(opening) :], [tool.get("function", tool) for tool in tools])


class RequestReader:
    """It reads the requests of one conversation. Each mostly repeats the last, and that part is not read again."""

    def __init__(self, target: str) -> None:
        self._target = target
        # One value, so that threads replace it whole. Each message comes with its index in the request.
        self._last: tuple[Sequence[dict[str, Any]], list[tuple[int, str, Message]]] = (), []

    def restored(self, messages: Sequence[dict[str, Any]], meanings: Sequence[str]) -> list[int | Message]:
        """For each of the messages, return the index of the original that says the same, or else the message."""
        read, originals = self._read(messages), range(len(meanings))
        if meanings == [meaning for _, meaning, _ in read]:
            return list(originals)
        unused: defaultdict[str, list[int]] = defaultdict(list)
        for index in originals:
            unused[meanings[index]].append(index)
        newest_first: list[int | Message] = []
        for _, meaning, message in reversed(read):
            if found := unused.get(meaning):
                newest_first.append(found.pop())
                continue
            whole = _portable(message)
            # Anthropic's format joins a user's neighbouring messages.
            may_be_joined = whole.role == "user" and len(whole.parts) > 1
            singles = [whole._replace(content=[part]) for part in reversed(whole.parts)] if may_be_joined else []
            matches = [unused.get(_meaning(single)) for single in singles]
            if any(matches):
                newest_first += [found.pop() if found else one for one, found in zip(singles, matches, strict=True)]
            else:
                newest_first.append(whole)
        return newest_first[::-1]

    def _read(self, messages: Sequence[dict[str, Any]]) -> list[tuple[int, str, Message]]:
        earlier, read = self._last
        same = next(compress(count(), map(ne, earlier, messages)), min(len(earlier), len(messages)))
        # The last item that is the same may be joined by the next, so its message is read again.
        start = read[bisect_left(read, same, key=itemgetter(0)) - 1][0] if same else 0
        read = read[: bisect_left(read, start, key=itemgetter(0))]
        read += [(at, _meaning(message), message) for at, message in _messages_from(start, messages, self._target)]
        self._last = messages, read
        return read


def original_meaning(message: Message, target: str) -> str:
    """Hash what one of the framework's messages says, as it would appear in a request to this target."""
    is_marked_in_text = message.failed and target != "anthropic"
    return _meaning(with_prefix(message, _FAILED) if is_marked_in_text else message)


def thought_signature(call: ToolCall) -> str | None:
    """Return the signature that Gemini needs back with a call."""
    return optional(dict(call.extra), "extra_content.google.thought_signature", str)


def _is_system_text(fields: Mapping[str, Any]) -> bool:
    return fields.get("role") in SYSTEM_ROLES and "content" in fields


def _messages_from(start: int, items: Sequence[dict[str, Any]], target: str) -> Iterator[tuple[int, Message]]:
    """The Responses API has an item for each part of an answer, and those are joined."""
    each = ((at, message) for at in range(start, len(items)) for message in read_new(items[at], target))
    for is_answer, group in groupby(each, lambda one: one[1].role == "assistant" and target == "openai_responses"):
        run = list(group)
        if is_answer:
            calls = tuple(call for _, item in run for call in item.tool_calls)
            yield run[0][0], Message("assistant", [part for _, item in run for part in item.parts], calls)
        else:
            yield from ((at, _with_reasoning_as_part(message)) for at, message in run)


def _with_reasoning_as_part(message: Message) -> Message:
    thought = message.extra.get("reasoning_content")
    return message._replace(content=[reasoning(thought), *message.parts]) if thought else message


def _portable(message: Message) -> Message:
    """OpenAI takes its reasoning back only beside the ids of the items that followed it, which a new message lacks."""
    parts = [
        {name: value for name, value in part.items() if name != NATIVE}
        for part in message.parts
        if part["type"] != CALL_SLOT and part.get("format") != openai_responses.NAME
    ]
    return message._replace(content=parts)


def _meaning(message: Message) -> str:
    parts = [part for part in message.parts if part["type"] != CALL_SLOT]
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
