"""The ways in which a shown exchange can be smaller than the stored one. Each leaves a visible mark."""

from collections.abc import Callable, Sequence
from functools import partial

import orjson

from ctxstream.processors.formats.base import Format
from ctxstream.processors.formats.crossing import left_out, omitted
from ctxstream.processors.ledger.condensing import with_dense_results, with_less_commentary
from ctxstream.processors.ledger.entry import Shortening
from ctxstream.processors.ledger.results import Result, results_in
from ctxstream.processors.messages.exchanges import Exchange
from ctxstream.processors.messages.json_text import dumps, loads
from ctxstream.processors.messages.message import MEDIA_KINDS, THINKING_TYPES, Message, Part, kind_of, text_part
from ctxstream.processors.settings.texts import fill

_WORTH_A_NOTE = 32


def shortened(
    messages: Sequence[Message], stored: Exchange, shortening: Shortening, target: Format
) -> Sequence[Message]:
    """All but the clip itself, which `clipped` makes. `messages` were made from `stored`.

    The results of exempt tools are neither cleared nor condensed.
    """
    settings = target.settings
    if shortening.drops_thinking:
        messages = tuple(map(_without_thinking, messages))
    if shortening.cleared or shortening.condensed:
        names, results = settings.tool_response_retention_strategy.exempt_tools, results_in(messages, stored)
        exempt = [result.message for result in results if result.call and result.call.name in names]
        if shortening.cleared:
            messages = _cleared([result for result in results if result.message not in exempt], messages, target)
        if shortening.condensed:
            messages = with_less_commentary(with_dense_results(messages, settings.texts, exempt), settings.texts)
    return messages if shortening.clip is None else with_dense_results(messages, settings.texts)


def has_thinking(message: Message) -> bool:
    return isinstance(message.content, list) and any(part["type"] in THINKING_TYPES for part in message.content)


def clipped(messages: Sequence[Message], tokens: int, target: Format) -> Sequence[Message]:
    """Cut the middle out of every text longer than `tokens`, and leave out any larger part that cannot be cut."""

    def clip_message(message: Message) -> Message:
        if message.origin.pinned:
            return message
        mark, position = target.settings.texts.cut_mark, message.origin.position
        if target.offers_history and position >= 0:
            mark += fill(target.settings.texts.read_back, id=f"#{position}") + "\n"
        clip = partial(target.counter.clip, tokens=tokens, mark=mark)
        if isinstance(reasoning := message.extra.get("reasoning_content"), str):
            message = message.replace(extra={**message.extra, "reasoning_content": clip(reasoning)})
        cut = message.map_all_text(clip, lambda arguments: _clipped_arguments(arguments, clip))
        return _without_large_parts(cut, tokens, target) if isinstance(cut.content, list) else cut

    return tuple(map(clip_message, messages))


def _without_large_parts(message: Message, tokens: int, target: Format) -> Message:
    """An image, file or recording gives way to a note. Reasoning just goes, and all of it, since APIs refuse a gap."""
    most = target.counter.scaled(max(tokens, _WORTH_A_NOTE))
    whole = (
        part for part in message.parts if kind_of(part) in ("reasoning", *MEDIA_KINDS) or _is_binary_document(part)
    )
    if not (large := [part for part in whole if _cost(part, message.role, target) > most]):
        return message
    drops_reasoning = any(kind_of(part) == "reasoning" for part in large)
    kept = [part for part in message.parts if not (drops_reasoning and kind_of(part) == "reasoning")]
    parts = [omitted(part, target.settings) if part in large else part for part in kept]
    return message.replace(content=parts or None).warn(
        *(left_out(f"{kind_of(one)} beyond the budget") for one in large)
    )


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
    parts = [part for part in message.parts if part["type"] not in THINKING_TYPES]
    return message.replace(content=parts or None).warn(left_out("reasoning that no longer fits what precedes it"))


def _cleared(results: Sequence[Result], messages: Sequence[Message], target: Format) -> Sequence[Message]:
    placeholders = {id(result.message): _placeholder(result, target) for result in results}
    clears_all = len(results) == sum(message.origin.kind == "tool" for message in messages)
    return tuple(placeholders.get(id(one), one) for one in messages if not (clears_all and _holds_result_images(one)))


def _placeholder(result: Result, target: Format) -> Message:
    message, texts, text = result.message, target.settings.texts, result.message.text
    placeholder = fill(texts.cleared_result, id=result.id, characters=len(text))
    if (failure := result.failure()) is not None:
        placeholder += " " + fill(texts.failed, error=failure)
    if target.offers_history:
        placeholder += " " + fill(texts.read_back, id=result.id)
    has_media = any(part["type"] != "text" or part["text"] == texts.image_follows for part in message.parts)
    count = target.counter.count_cached
    is_longer = len(text) > 8 * len(placeholder) or count(text) > count(placeholder)  # Only short text is counted.
    return message.replace(content=placeholder) if has_media or is_longer else message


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
