"""The ways in which a shown exchange can be smaller than the stored one. Each leaves a visible mark."""

from collections.abc import Callable, Sequence

import orjson

from ctxstream.processors.formats.base import Format
from ctxstream.processors.ledger.entry import Shortening
from ctxstream.processors.messages.json_text import dumps, loads
from ctxstream.processors.messages.message import THINKING_TYPES, Message
from ctxstream.processors.settings.texts import fill


def shortened(messages: Sequence[Message], shortening: Shortening, target: Format) -> Sequence[Message]:
    if shortening.drops_thinking:
        messages = tuple(map(_without_thinking, messages))
    if shortening.cleared:
        messages = _cleared(messages, target)
    return messages if shortening.clip is None else clipped(messages, shortening.clip, target)


def has_thinking(message: Message) -> bool:
    return isinstance(message.content, list) and any(part["type"] in THINKING_TYPES for part in message.content)


def clipped(messages: Sequence[Message], tokens: int, target: Format) -> Sequence[Message]:
    """Cut the middle out of every text longer than `tokens`."""

    def clip(text: str) -> str:
        return target.counter.clip(text, tokens, target.settings.texts.cut_mark)

    def clip_message(message: Message) -> Message:
        if message.origin.pinned or message.role not in ("user", "assistant", "tool"):
            return message
        return message.map_all_text(clip, lambda arguments: _clipped_arguments(arguments, clip))

    return tuple(map(clip_message, messages))


def _without_thinking(message: Message) -> Message:
    if not has_thinking(message):
        return message
    return message.replace(content=[part for part in message.parts if part["type"] not in THINKING_TYPES])


def _cleared(messages: Sequence[Message], target: Format) -> Sequence[Message]:
    exempt = target.settings.tool_response_retention_strategy.exempt_tools
    spared = {call.id for message in messages for call in message.tool_calls if call.name in exempt}
    shown = []
    for message in messages:
        if message.origin.kind == "tool" and message.tool_call_id not in spared:
            shown.append(_placeholder(message, target))
        elif spared or not _holds_result_images(message):
            shown.append(message)
    return tuple(shown)


def _placeholder(result: Message, target: Format) -> Message:
    texts, text = target.settings.texts, result.text
    placeholder = fill(texts.cleared_result, characters=len(text))
    has_media = any(part["type"] != "text" or part["text"] == texts.image_follows for part in result.parts)
    count = target.counter.count_cached
    is_longer = len(text) > 8 * len(placeholder) or count(text) > count(placeholder)  # Only short text is counted.
    return result.replace(content=placeholder) if has_media or is_longer else result


def _holds_result_images(message: Message) -> bool:
    return message.role == "user" and message.origin.kind == "added" and message.origin.position >= 0


def _clipped_arguments(arguments: str, clip: Callable[[str], str]) -> str:
    """The arguments stay a JSON object, with their names if only single values are too long."""
    as_a_whole = clip(arguments)
    if as_a_whole == arguments:
        return arguments
    try:
        by_value = dumps({name: clip(one) if isinstance(one, str) else one for name, one in loads(arguments).items()})
    except (orjson.JSONDecodeError, orjson.JSONEncodeError, AttributeError):
        by_value = b""
    fits = by_value and len(by_value) < 3 * len(as_a_whole.encode())
    return (by_value if fits else dumps({"raw_arguments": as_a_whole})).decode()
