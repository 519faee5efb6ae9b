"""Describe the request that the engine has just built as edits of the sender's own messages, for the proxy.

What the engine did to a message is told as changes to the JSON that it was read from, so that all else in it stays.
A change is `[path, value]`, or `[path]` to remove what is there. The empty path is the whole stored message.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

from ctxstream.processors import BaseProcessor, BaseProvider, Message, TokenBudget
from ctxstream.processors.compaction.selection import headroom
from ctxstream.processors.engine.plan import is_built_in
from ctxstream.processors.formats.base import Rendered, from_body
from ctxstream.processors.formats.claude import THINKING_IS_OFF, attachments_in
from ctxstream.processors.formats.reading.fields import lookup
from ctxstream.processors.ledger.entry import WHOLE, Entry
from ctxstream.processors.ledger.shorten import shortened
from ctxstream.processors.messages.json_text import JsonError, dumps, loads
from ctxstream.processors.messages.message import SYSTEM_ROLES, StoredMessage, server_tool_ids
from ctxstream.processors.messages.parts import Part, kind_of, text_part
from ctxstream.processors.state.memory import DIVERGED
from ctxstream.streams.config.service import WindowConfig
from ctxstream.streams.session.ops import Change, Fields
from ctxstream.streams.session.sync import digest

Changes = dict[int, list[list[Any]]]
"""The changes to each stored message, by its position."""

_RESULT_KEYS, _CALL_KEYS = ("functionResponse", "function_response"), ("functionCall", "function_call")
_ARGUMENTS = (
    *("arguments", "input", "function.arguments", "custom.input"),
    *("function_call.arguments", "function_call.args", "functionCall.args"),
)
_SHORTEST_MESSAGE_BYTES = 16


def passes_new_messages(running: Iterable[BaseProcessor]) -> bool:
    """Tell whether these processors leave a new message as it is, unseen, for as long as the request fits."""
    return all(is_built_in(one) and isinstance(one, TokenBudget | BaseProvider) for one in running)


def edits_for(change: Change, held: Fields, warnings: Sequence[str], window: WindowConfig) -> dict[str, Any]:
    """Return the reply's `edits`, in the shape of `records.reply.Edits`. `held` is the turn's field of that name."""
    editor = _Editor(change)
    edits = editor.edits()
    ending = (edits.get("messages") or [[None, None]])[-1]
    # Later messages can be added only to a run of the sender's that is open and comes last.
    room = editor.room(window) if isinstance(ending, list) and ending[1] is None else 0
    if editor.drops_thinking and THINKING_IS_OFF in warnings:
        edits["stops_thinking"], room = True, 0  # The next question turns it on again.
    if (checksum := digest(dumps(edits)) if edits else "") == held["digest"]:
        edits = {}
    elif held["forwarded"]:
        # The model was sent another request than this one, so the thinking in its answer will not fit the next.
        change.memory, room = change.memory._replace(sent=change.memory.sent and DIVERGED), 0
    return {"digest": checksum, "room": room, "fixed_tokens": editor.fixed_tokens, **edits}


class _Editor:
    def __init__(self, change: Change) -> None:
        cache, memory = change.session.cache, change.memory
        assert cache.ledger is not None and cache.plan is not None
        self._history, self._memory, self._ledger = change.history, memory, cache.ledger
        self._exchanges = cache.grouping(change.shown_history).exchanges
        self._is_passive = passes_new_messages(cache.plan.active)
        limited = self._ledger.target.within_limits(self._ledger.pieces) if self._ledger.has_attachments else {}
        self._limited = {self._ledger.shown[index]: piece.messages for index, piece in limited.items()}
        self._shortens = bool(memory.compacted_below or memory.clips or limited or not self._is_passive)
        """If not, thinking can be stale only through the sender's own changes, which are the sender's business."""
        self.drops_thinking = False
        # Codex has its prompt and tools in the first messages of the history.
        opening = takewhile(lambda entry: entry.exchange.messages[0].role in SYSTEM_ROLES, self._ledger.shown)
        self.fixed_tokens = self._ledger.fixed_tokens + sum(map(self._ledger.size, opening))

    def room(self, window: WindowConfig) -> int:
        """Count the bytes that may be added before a decision is due. A byte of text is a token at most."""
        ledger, history = self._ledger, self._history
        if not self._is_passive or self._memory.pending:
            return 0
        tokens = ledger.limit - max(headroom(ledger), 0) - ledger.tokens
        in_window = window.max_bytes - history.size, (window.max_messages - len(history)) * _SHORTEST_MESSAGE_BYTES
        return max(min(int(tokens / ledger.target.counter.safety_factor), *in_window), 0)

    def edits(self) -> dict[str, Any]:
        """Return no field that says only what the sender has."""
        ledger, edits = self._ledger, dict[str, Any]()
        head = ledger.surroundings.head
        own_head = [exchange.messages[0] for exchange in self._exchanges if exchange.messages[0].origin.kind == "head"]
        if list(head.messages) not in (own_head, list(ledger.target.ready(own_head))):
            edits["system"] = _items(head)
        if not (
            self._shortens or ledger.insertions or self._memory.floor or len(self._history) > len(ledger.state.history)
        ):
            return edits
        added = {at: list[Any]() for at in range(len(ledger.shown) + 1)}
        roles = (entry.exchange.messages[0].role for entry in ledger.shown)
        lacks_opening = next((role for role in roles if role not in SYSTEM_ROLES), None) == "assistant"
        for index, piece in ledger.insertions:
            # Once the window has let the first question go, the summary is the user's turn that a request opens with.
            added[0 if piece is ledger.summary and lacks_opening and self._memory.floor else index] += _items(piece)
        own, changes, written = self._own_messages()
        ours, reached = list[tuple[int, list[Any]]](), -1
        for entry, items in zip([*ledger.shown, None], added.values(), strict=True):
            if items := items + written.get(entry, []):
                ours.append((reached, items))
            reached = max(reached, entry.end) if entry else reached
        messages = list(self._in_order(own, ours))
        if changes or messages != [[None, None]]:
            edits["messages"] = messages
            edits["changes"] = {self._stored[position].id: changes[position] for position in sorted(changes)}
        return edits

    @cached_property
    def _stored(self) -> dict[int, StoredMessage]:
        return {one.position: one for one in self._history if one.kind != "head"}

    def _own_messages(self) -> tuple[set[int], Changes, dict[Entry | None, list[Any]]]:
        """Return the positions that stay, their changes, and the exchanges that the target must write itself."""
        ledger, own, kept = self._ledger, set[int](), set[int]()
        finder = _ChangeFinder(self._stored, ledger.target.name)
        written: dict[Entry | None, list[Any]] = {}
        earlier, known = ledger.derived.get("changes", {}), dict[Any, Changes | None]()
        for entry in filter(ledger.shows, ledger.entries):
            key = entry, entry.shortening
            if entry in self._limited:
                found = self._changes(entry)
            else:
                found = known[key] = earlier[key] if key in earlier else self._changes(entry)
            self.drops_thinking |= bool(found and entry.shortening and entry.shortening.drops_thinking)
            if found is None:
                written[entry] = _items(entry.shown)
                continue
            kept.add(id(entry.exchange))
            for message in entry.exchange.messages:
                own.update(message.origin.positions)
            for position, its_changes in found.items():
                finder.changes[position] += its_changes
        ledger.derived["changes"] = known
        for exchange in (one for one in self._exchanges if id(one) not in kept):
            for message in (one for one in exchange.messages if one.origin.position in own):
                # Blocks of unknown types may belong to the results that they came with, so they stay with them.
                if message.role == "tool" or message.text or not self._is_passive or any(attachments_in([message])):
                    finder.remove(message, exchange.messages)
        if ledger.target.name == "anthropic" and self._shortens:
            self._remove_halves(finder)
        return own, finder.changes, written

    def _remove_halves(self, finder: "_ChangeFinder") -> None:
        """A server tool's result may come in the model's next message, and the API refuses either without the other."""
        answers = [entry.exchange.messages[0] for entry in self._ledger.shown if entry.kind == "assistant"]
        unpaired, calls = set[str](), set[str]()
        for answer in answers:
            calls, results = server_tool_ids(answer.parts)
            unpaired ^= calls ^ results
        if broken := unpaired - calls:  # The last answer's calls may still be running.
            for answer in answers:
                finder.remove_server_tools(answer, broken)

    def _changes(self, entry: Entry) -> Changes | None:
        target, shortening = self._ledger.target, entry.shortening or WHOLE
        messages = shortened(self._ledger.messages(entry), entry.exchange, shortening, target, {})
        shown = self._limited.get(entry, messages)
        return _ChangeFinder(self._stored, target.name).compare(entry.exchange.messages, shown)

    def _in_order(self, own: set[int], ours: list[tuple[int, list[Any]]]) -> Iterator[Any]:
        """Yield runs of the sender's messages, and between them ours, each of which follows the position given."""
        run: list[str | None] = []
        previous, floor = None, self._memory.floor
        for position, stored in self._stored.items():
            may_follow_gap = position <= floor and previous != position - 1  # The window has let messages go.
            if run and (position not in own or may_follow_gap or (ours and ours[0][0] < position)):
                yield run
                run = []
            while ours and ours[0][0] < position:
                yield from ours.pop(0)[1]
            if position in own:
                run = [run[0] if run else stored.id if floor or previous is not None else None, stored.id]
            previous = position
        yield from [[run[0], None]] if run else ()
        for _, items in ours:
            yield from items


def _items(piece: Rendered) -> list[Any]:
    return from_body(piece.marked or piece.body)


class _NoChangesSuffice(ValueError):
    """The message has become another one, as when a plugin adds a part or changes its role."""


class _Place(NamedTuple):
    position: int
    path: tuple[str | int, ...]
    value: Any

    def at(self, *keys: str | int) -> "_Place":
        value = self.value
        for key in keys:
            value = value[key]
        return _Place(self.position, (*self.path, *keys), value)

    def items(self, *names: str) -> list["_Place"]:
        """Return what the first of these fields holds: the items of a list, or else its one value."""
        name = next((name for name in names if self.value.get(name)), None)
        if name is None or not isinstance(self.value[name], list):
            return [self.at(name)] if name else []
        return [self.at(name, index) for index in range(len(self.value[name]))]


class _ChangeFinder:
    def __init__(self, stored: Mapping[int, StoredMessage], target: str) -> None:
        self._stored, self._target = stored, target
        self.changes: Changes = defaultdict(list)

    def compare(self, before: Sequence[Message], after: Sequence[Message]) -> Changes | None:
        """Return what turns an exchange as it was read into what the request shows of it, or None if nothing can."""
        with suppress(LookupError, TypeError, ValueError, JsonError):
            for old, new in zip(before, after, strict=True):
                if old != new:
                    self._compare(old, new, before)
            return self.changes
        return None

    def remove(self, message: Message, exchange: Sequence[Message]) -> None:
        """Take a message out of a stored one that also holds others, such as results beside a user's words."""
        holders = self._holders(message, exchange)
        for place in holders if message.role == "tool" else [*self._parts(holders), *_calls(holders)]:
            self._set(place)

    def remove_server_tools(self, message: Message, ids: set[str]) -> None:
        """Take the calls and the results of Anthropic's server tools that have these ids out of a model's message."""
        for place in self._parts(self._holders(message, [message])):
            is_block = isinstance(lookup(place.value, "type"), str)
            if is_block and not ids.isdisjoint(set().union(*server_tool_ids([place.value]))):
                self._set(place)

    def _compare(self, old: Message, new: Message, exchange: Sequence[Message]) -> None:
        if (old.role, old.origin, old.tool_call_id, old.native) != (new.role, new.origin, new.tool_call_id, new.native):
            raise _NoChangesSuffice
        holders = self._holders(old, exchange)
        self._set_leaves(holders[0], {"name": old.name, **old.extra}, {"name": new.name, **new.extra})
        if old.content != new.content:
            places = _result_parts(holders[0]) if old.role == "tool" else self._parts(holders)
            self._compare_parts(places, old.parts_without_slots, new.parts_without_slots)
        if old.tool_calls != new.tool_calls:
            for place, was, call in zip(_calls(holders), old.tool_calls, new.tool_calls, strict=True):
                if was.replace(arguments=call.arguments) != call:
                    raise _NoChangesSuffice
                if was != call:
                    path = next((path for path in _ARGUMENTS if lookup(place.value, path)), "")
                    place = place.at(*path.split("."))
                    self._set(place, call.arguments if isinstance(place.value, str) else loads(call.arguments))

    def _compare_parts(self, places: list[_Place], before: list[Part], after: list[Part]) -> None:
        """Parts stay in order. Reasoning may go, and one text may stand for several parts."""
        for index, (place, old) in enumerate(zip(places, before, strict=True)):
            new, has_too_many = after[0] if after else {}, len(before) - index > len(after)
            joins_note = index and kind_of(old) != "text" and kind_of(before[index - 1]) != "text"
            if new != old and has_too_many and (not new or joins_note or kind_of(old) == "reasoning" or new in before):
                self._set(place)
                continue
            del after[0]
            if new["type"] == "text" and new != old:
                self._set_text(place, old, new)
            else:
                self._set_leaves(place, old.get("block", old), new.get("block", new))
        if after:
            raise _NoChangesSuffice

    def _set_text(self, place: _Place, old: Part, new: Part) -> None:
        text = new["text"]
        if isinstance(place.value, str):
            self._set(place, text)
        elif place.path[-1] == "response":  # Gemini takes a result only as an object.
            self._set(place, {"error" if place.value.keys() == {"error"} else "output": text})
        elif old["type"] == "text":
            self._set(place.at("text"), text)
        elif place.path[-3:-2] and place.path[-3] in _RESULT_KEYS:  # These parts can only be media.
            self._set(place)
        else:
            notes = {"gemini": {"text": text}, "openai_responses": {"type": "input_text", "text": text}}
            self._set(place, notes.get(self._target, text_part(text)))

    def _set_leaves(self, place: _Place, old: Any, new: Any) -> None:
        if old == new:
            return
        if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
            for name in (name for name in old if old[name] != new[name]):
                self._set_leaves(place.at(name), old[name], new[name])
        elif place.value == old:
            self._set(place, new)
        else:
            raise _NoChangesSuffice

    def _set(self, place: _Place, *value: Any) -> None:
        self.changes[place.position].append([place.path, *value])

    def _holders(self, message: Message, exchange: Sequence[Message]) -> list[_Place]:
        """Return the stored messages that the message was read from, or the block of a result within one."""
        positions = [one for one in message.origin.positions if one in self._stored]
        stored = [_Place(one, (), self._stored[one].fields()) for one in positions]
        if message.role != "tool":
            return stored
        blocks = [one for one in stored[0].items("parts", "content") if _is_result(one.value)]
        named = [one for one in blocks if message.tool_call_id in _ids_in(one.value)] or blocks
        # Results that have no id, or share one, are told apart by their order.
        rivals = [one for one in exchange if one.role == "tool" and one.origin.position == positions[0]]
        rivals = [one for one in rivals if named is blocks or one.tool_call_id == message.tool_call_id]
        return [named[list(map(id, rivals)).index(id(message))]] if blocks else stored

    def _parts(self, holders: list[_Place]) -> list[_Place]:
        is_item = self._target == "openai_responses"
        parts = [
            part
            for holder in holders
            for part in ([holder] if is_item and "role" not in holder.value else holder.items("parts", "content"))
        ]
        return [part for part in parts if not (_is_result(part.value) or _is_call(part.value))]


def _calls(holders: list[_Place]) -> Iterator[_Place]:
    for holder in holders:
        blocks = [one for one in (holder, *holder.items("parts", "content")) if _is_call(one.value)]
        yield from holder.items("tool_calls") or blocks


def _result_parts(result: _Place) -> list[_Place]:
    if name := next((name for name in _RESULT_KEYS if name in result.value), None):
        return [result.at(name, "response"), *result.at(name).items("parts")]
    return result.items("content", "output")


def _is_result(block: Any) -> bool:
    return isinstance(block, dict) and (block.get("type") == "tool_result" or any(map(block.get, _RESULT_KEYS)))


def _is_call(block: Any) -> bool:
    if not isinstance(block, dict):
        return False
    return block.get("type") == "tool_use" or "call_id" in block or any(map(block.get, _CALL_KEYS))


def _ids_in(result: Any) -> list[Any]:
    return [result.get("tool_use_id"), *(lookup(result, f"{name}.id") for name in _RESULT_KEYS)]
