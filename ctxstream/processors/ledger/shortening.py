"""The ways in which a shown exchange can be smaller than the stored one. Each leaves a visible mark."""

from collections.abc import Callable, Sequence

import orjson

from ctxstream.processors.formats.base import Format, omitted
from ctxstream.processors.ledger.entry import Shortening
from ctxstream.processors.messages.json_text import dumps, loads
from ctxstream.processors.messages.message import THINKING_TYPES, Message, Part, text_part
from ctxstream.processors.settings.texts import fill

_MEDIA_TYPES = ("image_url", "image", "file", "input_audio", "video_url")
_WORTH_A_NOTE = 32


def shortened(messages: Sequence[Message], shortening: Shortening, target: Format) -> Sequence[Message]:
    if shortening.drops_thinking:
        messages = tuple(map(_without_thinking, messages))
    if shortening.cleared:
        messages = _cleared(messages, target)
    return messages if shortening.clip is None else clipped(messages, shortening.clip, target)


def has_thinking(message: Message) -> bool:
    return isinstance(message.content, list) and any(part["type"] in THINKING_TYPES for part in message.content)


def clipped(messages: Sequence[Message], tokens: int, target: Format) -> Sequence[Message]:
    """Cut the middle out of every text longer than `tokens`, and leave out any larger part that cannot be cut."""

    def clip(text: str) -> str:
        return target.counter.clip(text, tokens, target.settings.texts.cut_mark)

    def clip_message(message: Message) -> Message:
        if message.origin.pinned or message.role not in ("user", "assistant", "tool"):
            return message
        if isinstance(reasoning := message.extra.get("reasoning_content"), str):
            message = message.replace(extra={**message.extra, "reasoning_content": clip(reasoning)})
        cut = message.map_all_text(clip, lambda arguments: _clipped_arguments(arguments, clip))
        return _without_large_parts(cut, tokens, target) if isinstance(cut.content, list) else cut

    return tuple(map(clip_message, messages))


def _without_large_parts(message: Message, tokens: int, target: Format) -> Message:
    """An image, file or recording gives way to a note. Signed reasoning just goes, since it is not for the reader."""
    parts = []
    for part in message.parts:
        is_thinking = part["type"] in THINKING_TYPES
        is_whole = is_thinking or part["type"] in _MEDIA_TYPES or _is_binary_document(part)
        if not is_whole or _cost(part, message.role, target) <= target.counter.scaled(max(tokens, _WORTH_A_NOTE)):
            parts.append(part)
        elif not is_thinking:
            parts.append(omitted(part, target.settings))
    return message if parts == message.parts else message.replace(content=parts or None)


def _is_binary_document(part: Part) -> bool:
    source = part.get("source")
    return part["type"] == "document" and isinstance(source, dict) and source.get("type") not in ("text", "content")


def _cost(part: Part, role: str, target: Format) -> int:
    # Beside some text, since a format may drop a message that holds only reasoning.
    alone = Message("assistant" if role == "assistant" else "user", [part, text_part(".")])
    return target.rendered(target.repair([alone])).tokens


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
