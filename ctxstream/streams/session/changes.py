"""Say what the engine did to a message as changes to the JSON that it was read from, so that all else in it stays.

A change is `[path, value]`, or `[path]` to remove what is there. The empty path is the whole stored message.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ctxstream.processors import Message
from ctxstream.processors.formats.reading.fields import lookup
from ctxstream.processors.messages.json_text import JsonError, loads
from ctxstream.processors.messages.message import CALL_SLOT, Part, kind_of, server_tool_ids, text_part
from ctxstream.processors.messages.stored import StoredMessage

Changes = dict[int, list[list[Any]]]
"""The changes to each stored message, by its position."""

_RESULT_KEYS, _CALL_KEYS = ("functionResponse", "function_response"), ("functionCall", "function_call")
_ARGUMENTS = (
    *("arguments", "input", "function.arguments", "custom.input"),
    *("function_call.arguments", "function_call.args", "functionCall.args"),
)


class NoChangesSuffice(Exception):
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


class ChangeFinder:
    """It collects `changes` for the messages that it is shown. Its methods raise `NoChangesSuffice`."""

    def __init__(self, stored: Mapping[int, StoredMessage], target: str) -> None:
        self._stored, self._target = stored, target
        self.changes: Changes = defaultdict(list)

    def compare(self, before: Sequence[Message], after: Sequence[Message]) -> "ChangeFinder":
        """`before` is an exchange as it was read, and `after` what the request is to show of it."""
        try:
            for old, new in zip(before, after, strict=True):
                if old != new:
                    self._compare(old, new, before)
        except (LookupError, TypeError, ValueError, JsonError):
            raise NoChangesSuffice from None
        return self

    def remove(self, message: Message, exchange: Sequence[Message]) -> None:
        """Take a message out of a stored one that also holds others, such as results beside a user's words."""
        holders = self._holders(message, exchange)
        for place in holders if message.role == "tool" else [*self._parts(holders), *_calls(holders)]:
            self._set(place)

    def remove_server_tools(self, message: Message, ids: set[str]) -> None:
        """Take the calls and the results of Anthropic's server tools that have these ids out of a model's message."""
        for place in self._parts(self._holders(message, [message])):
            if isinstance(place.value, dict) and not ids.isdisjoint(set().union(*server_tool_ids([place.value]))):
                self._set(place)

    def _compare(self, old: Message, new: Message, exchange: Sequence[Message]) -> None:
        if (old.role, old.origin, old.tool_call_id, old.native) != (new.role, new.origin, new.tool_call_id, new.native):
            raise NoChangesSuffice
        holders = self._holders(old, exchange)
        self._set_leaves(holders[0], {"name": old.name, **old.extra}, {"name": new.name, **new.extra})
        if old.content != new.content:
            places = _result_parts(holders[0]) if old.role == "tool" else self._parts(holders)
            self._compare_parts(
                places, *([one for one in each.parts if one["type"] != CALL_SLOT] for each in (old, new))
            )
        if old.tool_calls != new.tool_calls:
            for place, was, call in zip(_calls(holders), old.tool_calls, new.tool_calls, strict=True):
                if was.replace(arguments=call.arguments) != call:
                    raise NoChangesSuffice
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
            raise NoChangesSuffice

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
            raise NoChangesSuffice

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
