"""What Claude asks of a request, at Anthropic or Bedrock: of cache marks, attachments, system messages and thinking."""

import math
import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, islice
from typing import Any, ClassVar

from ctxstream.processors.formats.base import Attachment, Format, Layout, Rendered, from_body, to_body
from ctxstream.processors.formats.convert import left_out, names_of, omitted
from ctxstream.processors.formats.reading.fields import lookup, objects_in
from ctxstream.processors.messages.exchanges import Exchange
from ctxstream.processors.messages.json_text import JsonObject, dumps
from ctxstream.processors.messages.message import Message
from ctxstream.processors.messages.parts import THINKING_TYPES, Media, Part, kind_of
from ctxstream.processors.settings.known_models import ModelFacts
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.tokens.media import image_size

THINKING_IS_OFF = "changed: thinking is off until the next question, since this turn has no thinking block"

_LARGE_SIDE, _MOST_WITH_A_LARGE_IMAGE = 2000, 20
_MOST_MARKS = 4
_TOOLS, _HEAD = -2, -1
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


class ClaudeFormat(Format):
    head_at = "system"
    params_at: ClassVar[str] = ""
    """The start of the path to Claude's own parameters, such as `thinking`, within `request_params`."""
    mark_key: ClassVar[str]
    """The key under which a rendered block has a cache mark."""
    own_mark: ClassVar[bytes]
    """Our own mark, as the JSON that goes before a block's closing brace."""
    most_images: int
    most_documents: int
    most_base64: int
    """These limit the attachments of one request: their numbers, and their length together."""

    def __init__(self, settings: SessionConfig) -> None:
        super().__init__(settings)
        self.overhead += added_tool_tokens(self.model, self.tools)
        self.binds_reasoning = not _THINKS_UNBOUND.search(self.model.name)  # A model that is not known may bind.
        self.sets_marks = settings.cache_breakpoints
        self._room_for_marks = _MOST_MARKS - len(list(self._marked_blocks(self.tools)))

    @abstractmethod
    def takes_mark(self, block: JsonObject) -> bool:
        """Say whether a cache mark may be set on a rendered block."""

    def refuses_stale_reasoning(self, settings: SessionConfig) -> bool:
        params, path = settings.request_params, self.params_at + "thinking.block_binding.prefix_mismatch_behavior"
        return self.binds_reasoning and not (params and lookup(params, path) == "drop_block")

    def asks_for_compaction(self, settings: SessionConfig, last: Exchange) -> bool:
        return bool(settings.request_params and lookup(settings.request_params, self.params_at + "compaction"))

    def joins(self, run: Sequence[Rendered], later: Rendered) -> bool:
        """Join a directive to the piece before it and to the rest of the user's turn, so that `mend` can place it."""
        first = later.messages[0]
        return first.is_directive or (first.role != "assistant" and any(one.messages[-1].is_directive for one in run))

    def mend(self, run: Sequence[Rendered]) -> list[Message]:
        return self.with_directives_placed(super().mend(run))

    def with_directives_placed(self, messages: list[Message]) -> list[Message]:
        """Put directives after a user's turn, and before the model's or the end. Compaction may have taken either."""
        others = [message for message in messages if not message.is_directive]
        # One that lasts for a turn has expired if a user's message follows it, and moving it would bring it back.
        last = max((index for index, message in enumerate(messages) if not message.is_directive), default=-1)
        directives = [one for at, one in enumerate(messages) if one.is_directive and (at > last or not _expires(one))]
        if directives and others and others[-1].role == "assistant":
            others.append(Message("user", self.settings.texts.closing))
        return others + directives

    def count(self, item: JsonObject) -> int:
        """Allow for the user's turn that `mend` may put before a directive."""
        turn = {"role": "user", "content": self.settings.texts.closing}
        return super().count(item) + (super().count(turn) if item.get("role") == "system" else 0)

    def write(self, messages: Sequence[Message], head: bool) -> tuple[list[JsonObject], bytes, Rendered]:
        items, body, piece = super().write(messages, head)
        mark_at = self._mark_at(items, head) if self.sets_marks else 0
        piece = piece.replace(mark_at=mark_at, attachments=attachments_in(piece.messages))
        if self.mark_key.encode() not in body or not any(self._marked_blocks(items)):
            return items, body, piece
        items = from_body(body)  # The blocks may be the messages' own, which must not change.
        marks = [block.pop(self.mark_key) for block in list(self._marked_blocks(items))]
        return items, to_body(items), piece.replace(marked=body, marks=len(marks))

    def set_marks(self, layout: Layout, at_end: JsonObject | None = None) -> tuple[bytes, bytes]:
        """Put cache marks into the layout's bodies, and return the bodies of the tools and the head with theirs.

        The caller's marks come first, and ours take what room is left. `at_end` is one that the API itself sets.
        """
        bodies, pieces, head = layout.bodies, layout.pieces, layout.head
        # The end of the previous turn is as far as the next turn's request is sure to match this one.
        places = [len(bodies) - 1, _HEAD] if bodies and not at_end else [_HEAD]
        if layout.turn_start:
            places.append(layout.turn_start - 1)
        bodies += self.tools_body, head.marked or head.body
        room = self._room_for_marks - head.marks - bool(at_end)
        for index in (marked := layout.marked[-_MOST_MARKS:]):
            bodies[index], room = pieces[index].marked, room - pieces[index].marks
        has_others = room < _MOST_MARKS
        for index in places:
            if room > 0 and (at := (head if index == _HEAD else pieces[index]).mark_at):
                bodies[index], room = b"".join((bodies[index][:at], self.own_mark, bodies[index][at:])), room - 1
        if has_others:
            self._settle_marks(layout, {_TOOLS, *places, *marked}, max(-room, 0), at_end or {})
        head_body = bodies.pop()
        return bodies.pop(), head_body

    def marks_written(self, items: list[JsonObject]) -> list[JsonObject]:
        """Return objects whose blocks have their marks under `mark_key`, in the form that the API takes."""
        return items

    @abstractmethod
    def in_agreement(self, documents: list[Part]) -> list[Part]:
        """Return all of a request's documents, changed where they conflict with one another."""

    def within_limits(self, pieces: Sequence[Rendered]) -> dict[int, Rendered]:
        found = [(index, one) for index, piece in enumerate(pieces) if piece.attachments for one in piece.attachments]
        if not found:
            return {}
        answers = (at for at in reversed(range(len(pieces))) if pieces[at].messages[0].role == "assistant")
        newest = next(answers, 0)
        older = sum(index < min(newest, found[-1][0]) for index, _ in found)
        gone = self._excess([one for _, one in found], older)
        parts = {number: omitted([found[number][1].part], self.settings) for number in gone}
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

    def _excess(self, attachments: Sequence[Attachment], older: int) -> set[int]:
        """Choose what to drop. The first `older` go in batches, since each change costs the prompt cache."""

        def oldest(indexes: list[int], most: int) -> list[int]:
            needed, batch = max(len(indexes) - most, 0), max(most // 4, 1)
            batched = indexes[: math.ceil(needed / batch) * batch]
            return indexes[:needed] + [index for index in batched[needed:] if index < older]

        images = [index for index, one in enumerate(attachments) if one.is_image]
        documents = [index for index, one in enumerate(attachments) if not one.is_image]
        last_large = max((index for index in images if attachments[index].is_large), default=-1)
        gone = {*oldest(images, self.most_images), *oldest(documents, self.most_documents)}
        gone.update(index for index in oldest(images, _MOST_WITH_A_LARGE_IMAGE) if index <= last_large)
        room = self.most_base64
        for index in reversed(range(len(attachments))):
            if attachments[index].size > room:
                gone.add(index)
            elif index not in gone:
                room -= attachments[index].size
        return gone

    def _mark_at(self, items: list[JsonObject], head: bool) -> int:
        """Find the closing brace of the last block that takes a mark, unless it has one. A directive gets none."""
        at = -1
        for item in reversed(items):
            if head or item["role"] != "system":
                blocks, at = (items, at) if head else (item["content"], at - len(b"]}"))
                for block in reversed(blocks):
                    if self.takes_mark(block):
                        return 0 if self.mark_key in block else at
                    at -= len(dumps(block)) + 1
                break
            at -= len(dumps(item)) + 1
        return 0

    def _settle_marks(self, layout: Layout, indexes: set[int], excess: int, at_end: JsonObject) -> None:
        """Remove the marks in these bodies that are too many, and let no mark for an hour follow a shorter one."""
        key, bodies = self.mark_key, layout.bodies
        items = {index: from_body(bodies[index]) for index in sorted(indexes) if key.encode() in bodies[index]}
        if excess or len(layout.marked) > _MOST_MARKS:
            layout.warnings.append(left_out(f"the oldest cache marks, beyond {_MOST_MARKS}"))
            conversation_first = sorted(items, key=lambda index: index < 0)
            for block in [one for index in conversation_first for one in self._marked_blocks(items[index])][:excess]:
                del block[key]
        blocks = [*(block for one in items.values() for block in self._marked_blocks(one)), {key: at_end}]
        last = max((index for index, block in enumerate(blocks) if block[key].get("ttl") == "1h"), default=0)
        for block in blocks[:last]:
            block[key]["ttl"] = "1h"
        for index, changed in items.items():
            bodies[index] = to_body(self.marks_written(changed))

    def _marked_blocks(self, items: Any) -> Iterator[JsonObject]:
        """Yield the objects that have a cache mark, in the order in which a model reads them."""
        for item in objects_in(items):
            yield from self._marked_blocks(item.get("content"))
            if isinstance(item.get(self.mark_key), dict):
                yield item


def added_tool_tokens(model: ModelFacts, tools: list[JsonObject]) -> int:
    """Count what the API adds to a request: its prompt for tool use, and the definitions of its own tools."""
    if not tools:
        return 0
    definitions = sum(_first_match(_DEFINITION_BY_TYPE, str(tool.get("type"))) for tool in tools)
    return _first_match(_TOOL_PROMPT_BY_MODEL, model.name) + definitions


def with_possible_thinking(params: JsonObject, layout: Layout) -> JsonObject:
    """Turn manual thinking off if it would refuse the running turn, whose block compaction may have made stale."""
    if lookup(params, "thinking.type") != "enabled":
        return params
    pieces = (piece.messages for piece in islice(layout.pieces, layout.turn_start, None))
    step = next((one[0] for one in pieces if one[0].role == "assistant" and one[-1].role != "user"), None)
    if step is None or any(part["type"] in THINKING_TYPES for part in step.parts[:1]):
        return params
    layout.warnings.append(THINKING_IS_OFF)
    return without_thinking(params)


def without_thinking(params: Mapping[str, Any]) -> JsonObject:
    """Turn thinking off, and remove the edit that clears it, which the API would then refuse."""
    changed = {**params, "thinking": {"type": "disabled"}}
    if edits := lookup(changed, "context_management.edits"):
        kept = [edit for edit in objects_in(edits) if not str(edit.get("type")).startswith("clear_thinking")]
        changed["context_management"] = params["context_management"] | {"edits": kept}
    return changed


def is_oversized(media: Media, longest_side: int = 8000) -> bool:
    """Say whether an image is known to have a side of more pixels than this. The default is the most Claude takes."""
    return max(image_size(media.data) or (0,)) > longest_side


def attachments_in(messages: Sequence[Message]) -> tuple[Attachment, ...]:
    found = []
    for index, message in enumerate(messages):
        for number, part in enumerate(message.content) if type(message.content) is list else ():
            if (kind := kind_of(part)) in ("image", "file", "document"):
                media = Media.of(part) or Media("")
                is_large = kind == "image" and is_oversized(media, _LARGE_SIDE)
                found.append(Attachment((index, number), part, kind == "image", len(media.data), is_large))
    return tuple(found)


def _first_match(table: Mapping[str, int], name: str) -> int:
    return next((tokens for pattern, tokens in table.items() if re.match(pattern, name)), 0)


def _expires(directive: Message) -> bool:
    return bool(directive.native.get("anthropic", {}).get("clear_at") == "next_user_message")
