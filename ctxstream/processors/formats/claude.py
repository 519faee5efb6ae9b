"""What Claude asks of a request, at Anthropic or Bedrock: of cache marks, tools, system messages and thinking."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby, islice
from typing import Any, NamedTuple

from ctxstream.processors.formats.base import Attachment, Format, Layout, Rendered, from_body, marked_blocks
from ctxstream.processors.formats.convert import left_out, names_of, omitted
from ctxstream.processors.formats.reading.fields import lookup, objects_in
from ctxstream.processors.messages.json_text import JsonObject
from ctxstream.processors.messages.media import Media
from ctxstream.processors.messages.message import THINKING_TYPES, Message, Part, kind_of
from ctxstream.processors.settings.known_models import ModelFacts
from ctxstream.processors.tokens.media import image_size

TOOLS, HEAD = -2, -1
THINKING_IS_OFF = "changed: thinking is off until the next question, since this turn has no thinking block"
_MOST_MARKS = 4
# From Anthropic's price list, in Claude's own tokens. In each table the first pattern that matches applies.
_TOOL_PROMPT_BY_MODEL = {r"claude-opus-4-7": 675, r"claude-[a-z]+-4-[56]": 497, r".*claude": 354}
_DEFINITION_BY_TYPE = {
    r"browser_toolset": 6600,
    r"computer_toolset": 4500,
    r"computer_\d": 735 + 499,
    r"text_editor_": 700,
    r"bash_": 245,
}
_THINKS_UNBOUND = re.compile(r"claude-(\d|[a-z]+-4|(fable|mythos)-(5|preview)$|(opus|sonnet|haiku)-5(-[0-4])?$)")


def added_tool_tokens(model: ModelFacts, tools: list[JsonObject]) -> int:
    """Count what the API adds to a request: its prompt for tool use, and the definitions of its own tools."""
    if not tools:
        return 0
    definitions = sum(_first_match(_DEFINITION_BY_TYPE, str(tool.get("type"))) for tool in tools)
    return _first_match(_TOOL_PROMPT_BY_MODEL, model.name) + definitions


def _first_match(table: Mapping[str, int], name: str) -> int:
    return next((tokens for pattern, tokens in table.items() if re.match(pattern, name)), 0)


def with_marks(
    layout: Layout,
    key: str,
    tools: bytes,
    mark_end: Callable[[list[JsonObject]], bool] | None,
    at_end: Mapping[str, Any] | None = None,
) -> dict[int, list[JsonObject]]:
    """Return the objects of each piece that has a cache mark, by its index, `TOOLS` or `HEAD`.

    The caller's marks come first. With `mark_end`, which marks the end of some objects unless it is marked, ours take
    what room is left. `at_end` is a mark that the API itself puts on the last block.
    """
    marked = {TOOLS: tools if key.encode() in tools else b"", HEAD: layout.head.marked}
    marked |= {index: layout.pieces[index].marked for index in layout.marked[-_MOST_MARKS:]}
    items = {index: from_body(body) for index, body in marked.items() if body}
    # Marks in the conversation are the first to go, the oldest first.
    given = [block for index in sorted(items, key=lambda one: one < 0) for block in marked_blocks(items[index], key)]
    room = _MOST_MARKS - bool(at_end) - len(given)
    if room < 0 or len(layout.marked) > _MOST_MARKS:
        layout.warnings.append(left_out(f"the oldest cache marks, beyond {_MOST_MARKS}"))
    for block in given[: max(-room, 0)]:
        del block[key]
    # The end of the previous turn is as far as the next turn's request is sure to match this one.
    places = [len(layout.bodies) - 1] if layout.bodies and not at_end else []
    places += [HEAD] * bool(layout.head.json) + [layout.turn_start - 1] * bool(layout.turn_start)
    for index in places:
        if mark_end and room > 0:
            if index not in items:
                items[index] = from_body(layout.head.body if index == HEAD else layout.bodies[index])
            room -= mark_end(items[index])
    if given or at_end:
        blocks = [block for index in sorted(items) for block in marked_blocks(items[index], key)]
        _order_lifetimes([*blocks, {key: at_end or {}}], key)
    return items


def markable_blocks(items: list[JsonObject]) -> list[JsonObject]:
    """Return the system prompt's blocks, or those of the last message. A directive gets no mark."""
    return next((item.get("content", items) for item in reversed(items) if item.get("role") != "system"), [])


def joins_directive(earlier: Message, later: Message) -> bool:
    """Say whether two neighbours must be rendered together, so that `with_directives_placed` sees both."""
    return later.is_directive or (earlier.is_directive and later.role != "assistant")


def with_directives_placed(messages: Sequence[Message], filler: str) -> list[Message]:
    """A system message must follow a user's turn, and precede the model's or the end. Compaction may take either."""
    others = [message for message in messages if not message.is_directive]
    # One that lasts for a turn has expired if a user's message follows it, and moving it would bring it back.
    last = max((index for index, message in enumerate(messages) if not message.is_directive), default=-1)
    directives = [one for at, one in enumerate(messages) if one.is_directive and (at > last or not _expires(one))]
    needs_turn = directives and others and others[-1].role == "assistant" and not others[-1].is_paused
    return [*others, *([Message("user", filler)] if needs_turn else []), *directives]


def _expires(directive: Message) -> bool:
    return bool(directive.native.get("anthropic", {}).get("clear_at") == "next_user_message")


def binds_thinking(model: ModelFacts) -> bool:
    """Say whether a thinking block is valid only after the bytes that it first followed. Unknown models may bind."""
    return not _THINKS_UNBOUND.search(model.name)


def without_thinking(params: Mapping[str, Any]) -> JsonObject:
    """Turn thinking off, and remove the edit that clears it, which the API would then refuse."""
    changed = {**params, "thinking": {"type": "disabled"}}
    if edits := lookup(changed, "context_management.edits"):
        kept = [edit for edit in objects_in(edits) if not str(edit.get("type")).startswith("clear_thinking")]
        changed["context_management"] = params["context_management"] | {"edits": kept}
    return changed


def thinking_in(params: Any) -> JsonObject:
    thinking = params.get("thinking") if isinstance(params, Mapping) else None
    return thinking if isinstance(thinking, dict) else {}


def drops_stale_blocks(thinking: JsonObject) -> bool:
    """Say whether the API is told to drop the thinking blocks that no longer fit what precedes them."""
    binding = thinking.get("block_binding")
    return isinstance(binding, dict) and binding.get("prefix_mismatch_behavior") == "drop_block"


def must_stop_thinking(thinking: JsonObject, layout: Layout) -> bool:
    """Manual thinking refuses a running turn that lacks its block, which compaction may have made stale."""
    if thinking.get("type") != "enabled":
        return False
    pieces = (piece.messages for piece in islice(layout.pieces, layout.turn_start, None))
    step = next((one[0] for one in pieces if one[0].role == "assistant" and one[-1].role != "user"), None)
    if step is None or any(part["type"] in THINKING_TYPES for part in step.parts[:1]):
        return False
    layout.warnings.append(THINKING_IS_OFF)
    return True


def _order_lifetimes(blocks: list[JsonObject], key: str) -> None:
    """A mark for an hour may not follow a shorter one."""
    last = max((index for index, block in enumerate(blocks) if block[key].get("ttl") == "1h"), default=0)
    for block in blocks[:last]:
        block[key] = block[key] | {"ttl": "1h"}


LONGEST_SIDE = 8000
_LARGE_SIDE, _MOST_WITH_A_LARGE_IMAGE = 2000, 20


class AttachmentLimits(NamedTuple):
    """The most that one request may hold."""

    images: int
    documents: int
    size: int
    """The length of all attachments together, in base64."""


def longest_side(media: Media) -> int:
    """Return the image's longest side in pixels, or 0 if that cannot be told."""
    return max(image_size(media.data) or (0,))


def attachments_in(messages: Sequence[Message]) -> Iterator[Attachment]:
    for index, message in enumerate(messages):
        for number, part in enumerate(message.content if isinstance(message.content, list) else ()):
            if (kind := kind_of(part)) in ("image", "file", "document"):
                media = Media.of(part) or Media("")
                is_large = kind == "image" and longest_side(media) > _LARGE_SIDE
                yield Attachment((index, number), part, kind == "image", len(media.data), is_large)


def excess(attachments: Sequence[Attachment], limits: AttachmentLimits, older: int) -> set[int]:
    """Choose the attachments to drop. The first `older` go in batches, since each change costs the prompt cache."""

    def oldest(indexes: list[int], most: int) -> list[int]:
        needed, batch = max(len(indexes) - most, 0), max(most // 4, 1)
        batched = indexes[: math.ceil(needed / batch) * batch]
        return indexes[:needed] + [index for index in batched[needed:] if index < older]

    images = [index for index, one in enumerate(attachments) if one.is_image]
    documents = [index for index, one in enumerate(attachments) if not one.is_image]
    last_large = max((index for index in images if attachments[index].is_large), default=-1)
    gone = {*oldest(images, limits.images), *oldest(documents, limits.documents)}
    gone.update(index for index in oldest(images, _MOST_WITH_A_LARGE_IMAGE) if index <= last_large)
    room = limits.size
    for index in reversed(range(len(attachments))):
        if attachments[index].size > room:
            gone.add(index)
        elif index not in gone:
            room -= attachments[index].size
    return gone


class ClaudeFormat(Format):
    """What Anthropic's API and Bedrock's have in common."""

    limits: AttachmentLimits

    def attachments(self, messages: Sequence[Message]) -> tuple[Attachment, ...]:
        return tuple(attachments_in(messages))

    def in_agreement(self, documents: list[Part]) -> list[Part]:
        """Return all of a request's documents, changed where they conflict with one another."""
        return documents

    def within_limits(self, pieces: Sequence[Rendered]) -> dict[int, Rendered]:
        """Return the pieces that must be replaced, by index, for the API to accept a request's attachments."""
        found = [(index, one) for index, piece in enumerate(pieces) if piece.attachments for one in piece.attachments]
        if not found:
            return {}
        answers = (at for at in reversed(range(len(pieces))) if pieces[at].messages[0].role == "assistant")
        newest = next(answers, 0)
        older = sum(index < min(newest, found[-1][0]) for index, _ in found)
        gone = excess([one for _, one in found], self.limits, older)
        parts = {number: omitted(found[number][1].part, self.settings) for number in gone}
        documents = [number for number, (_, one) in enumerate(found) if not one.is_image and number not in gone]
        parts |= zip(documents, self.in_agreement([found[number][1].part for number in documents]), strict=True)
        new = [found[number][1].part for number in sorted(gone) if found[number][0] >= newest]
        warning = left_out(f"{names_of(new) or 'the oldest attachments'}, beyond what one request may hold")
        changed: dict[int, list[Message]] = {}
        for (index, at), numbers in groupby(range(len(found)), lambda one: (found[one][0], found[one][1].place[0])):
            message = pieces[index].messages[at]
            content = message.parts
            for number in numbers:
                attachment = found[number][1]
                content[attachment.place[1]] = parts.get(number, attachment.part)
                message = message.warn(warning) if number in gone else message
            if content != message.content:
                changed.setdefault(index, list(pieces[index].messages))[at] = message.replace(content=content)
        return {index: self.rendered(messages) for index, messages in changed.items()}
