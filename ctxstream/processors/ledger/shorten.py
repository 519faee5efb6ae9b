"""Show an exchange smaller than it is stored, with a visible mark for what is missing."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby

from msgspec import Struct

from ctxstream.processors.formats.base import Format
from ctxstream.processors.formats.convert import left_out, names_of, omitted, readable_text, with_only
from ctxstream.processors.ledger.entry import Shortening
from ctxstream.processors.ledger.purposes import instructions_in
from ctxstream.processors.messages.exchanges import Exchange
from ctxstream.processors.messages.failures import failure_in
from ctxstream.processors.messages.json_text import JsonError, dumps, loads
from ctxstream.processors.messages.message import Message, ToolCall
from ctxstream.processors.messages.parts import MEDIA_KINDS, THINKING_TYPES, Part, kind_of, text_part
from ctxstream.processors.settings.texts import fill

Prices = dict[object, tuple[Part, int]]
"""It keeps each part's price by the part's identity, since the search for a clip would price it many times."""

_WORTH_A_NOTE = 32


class Result(Struct):
    """A tool's result. `call` is None where the call is not sent as one, as for a model without tools."""

    id: str
    place: int
    """The place of its call among those of the exchange."""
    call: ToolCall | None
    message: Message
    is_flagged: bool

    def failure(self) -> str | None:
        return failure_in(self.message.text, self.is_flagged)


def results_in(messages: Sequence[Message], stored: Exchange) -> list[Result]:
    """List the results in `messages`. They were made from `stored`, which has error flags that some formats drop."""
    answers = [message for message in messages if message.origin.kind == "tool"]
    calls = {call.id: (index, call) for message in messages for index, call in enumerate(message.tool_calls)}
    originals = stored.results_by_call() if any(message.failed for message in stored.messages) else []
    totals: dict[int, int] = defaultdict(int)
    for answer in answers:
        totals[answer.origin.position] += 1
    results, seen = [], defaultdict[int, int](int)
    for number, answer in enumerate(answers):
        position = answer.origin.position
        seen[position] += 1
        index, call = calls.get(answer.tool_call_id or "", (number, None))
        is_flagged = answer.failed or any(one.failed for group in originals[index : index + 1] for one in group)
        id = f"#{position}.{seen[position]}" if totals[position] > 1 else f"#{position}"
        results.append(Result(id, index, call, answer, is_flagged))
    return results


def shortened(
    messages: Sequence[Message], stored: Exchange, shortening: Shortening, target: Format, prices: Prices
) -> Sequence[Message]:
    if shortening.drops_thinking:
        messages = tuple(map(_without_thinking, messages))
    if shortening.cleared:
        results = [result for result in results_in(messages, stored) if result.place in shortening.cleared]
        placeholders = {id(result.message): _placeholder(result, target) for result in results}
        clears_all = len(results) == sum(message.origin.kind == "tool" for message in messages)
        kept = [one for one in messages if not (clears_all and _holds_result_images(one))]
        messages = tuple([placeholders.get(id(one), one) for one in kept])
    return messages if shortening.clip is None else clipped(messages, shortening.clip, target, prices)


def has_thinking(message: Message) -> bool:
    return isinstance(message.content, list) and any(part["type"] in THINKING_TYPES for part in message.content)


def clipped(messages: Sequence[Message], tokens: int, target: Format, prices: Prices) -> Sequence[Message]:
    """Cut the middle out of every text longer than `tokens`. The images, files and recordings share as many tokens."""
    texts, surplus = target.settings.texts, _surplus_media(messages, target.counter.scaled(tokens), target, prices)
    result, cut = list(messages), []
    for index, message in enumerate(messages):
        if message.origin.pinned:
            continue
        mark, position = texts.cut_mark, message.origin.position
        if target.history_tool_name and position >= 0:
            mark += fill(texts.read_back, tool=target.history_tool_name, id=f"#{position}") + "\n"
        clip = partial(target.counter.clip, tokens=tokens, mark=mark)
        if index in surplus:
            message = _without_media(message, surplus[index], target)
        shorter = message.map_all_text(clip, partial(_clipped_arguments, clip=clip))
        if isinstance(reasoning := message.extra.get("reasoning_content"), str):
            shorter = shorter.replace(extra={**shorter.extra, "reasoning_content": clip(reasoning)})
        if shorter != message:
            cut.append(index)
        result[index] = _without_long_reasoning(shorter, tokens, target, prices)
    if cut:
        positions = [messages[index].origin.position for index in cut]
        what = numbered(positions) if min(positions) >= 0 else "added text, such as knowledge or memories"
        result[cut[0]] = result[cut[0]].warn(f"cut: the middle of {what}, beyond the budget")
    return tuple(result)


def numbered(positions: Sequence[int]) -> str:
    """Name messages for a warning, by the numbers that summaries and `read_history` use."""
    first, last = min(positions), max(positions)
    return f"message #{first}" if first == last else f"{len(positions)} messages from #{first} to #{last}"


def _surplus_media(messages: Sequence[Message], room: int, target: Format, prices: Prices) -> dict[int, set[int]]:
    """Find, by message, the media that do not fit in `room` together. The cheapest stay, so that most do."""
    media = [
        (_price(part, message.role, target, prices), index, number)
        for index, message in enumerate(messages)
        for number, part in enumerate(message.parts)
        if not message.origin.pinned and (kind_of(part) in MEDIA_KINDS or _is_binary_document(part))
    ]
    surplus: dict[int, set[int]] = defaultdict(set)
    for price, index, number in sorted(media):
        room -= price
        if room < 0 and price > _WORTH_A_NOTE:
            surplus[index].add(number)
    return surplus


def _without_media(message: Message, surplus: set[int], target: Format) -> Message:
    """A text file becomes text, which can be cut. Each run of other media gives way to one note."""
    parts, gone = message.parts, []
    for number in sorted(surplus):
        if kind_of(parts[number]) != "image" and (text := readable_text(parts[number])):
            parts[number] = text_part(text)
        else:
            gone.append(number)
    if gone:
        message = message.warn(left_out(f"{names_of([parts[number] for number in gone])} beyond the budget"))
    content: list[Part] = []
    for is_gone, numbers in groupby(range(len(parts)), set(gone).__contains__):
        run = [parts[number] for number in numbers]
        content += [omitted(run, target.settings)] if is_gone else run
    return message.replace(content=content)


def _without_long_reasoning(message: Message, tokens: int, target: Format, prices: Prices) -> Message:
    """Signed reasoning cannot be cut. If any is too long then all of it goes, since APIs refuse a gap."""
    most = target.counter.scaled(max(tokens, _WORTH_A_NOTE))
    if all(_price(one, message.role, target, prices) <= most for one in message.parts if kind_of(one) == "reasoning"):
        return message
    kept = [part for part in message.parts if kind_of(part) != "reasoning"]
    return with_only(message, kept, "reasoning beyond the budget")


def _is_binary_document(part: Part) -> bool:
    source = part.get("source")
    return part["type"] == "document" and isinstance(source, dict) and source.get("type") not in ("text", "content")


def _price(part: Part, role: str, target: Format, prices: Prices) -> int:
    if (key := (id(part), role)) not in prices:
        # It is counted beside some text, since a format may drop a message that holds only reasoning.
        bare = Message("assistant" if role == "assistant" else "user", [text_part(".")])
        with_part = bare.replace(content=[part, *bare.parts])
        prices[key] = part, target.rendered(target.repair([with_part])).tokens - target.rendered([bare]).tokens
    return prices[key][1]


def _without_thinking(message: Message) -> Message:
    kept = [part for part in message.parts if part["type"] not in THINKING_TYPES]
    return with_only(message, kept, "reasoning that no longer fits what precedes it")


def _placeholder(result: Result, target: Format) -> Message:
    message, texts, text = result.message, target.settings.texts, result.message.text
    placeholder = fill(texts.cleared_result, id=result.id, characters=len(text))
    if (failure := result.failure()) is not None:
        placeholder += " " + fill(texts.failed, error=failure)
    if target.history_tool_name:
        placeholder += " " + fill(texts.read_back, tool=target.history_tool_name, id=result.id)
    if (start := instructions_in(text, target.settings.conventions)) is not None:
        placeholder += "\n" + text[start:]  # A client adds a rule file to a result only once.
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
    except (JsonError, AttributeError):
        by_value = b""
    fits = by_value and len(by_value) < 3 * len(as_a_whole.encode())
    return (by_value if fits else dumps({"raw_arguments": as_a_whole})).decode()
