"""Apply the workers' edits to the caller's own request. What no edit names is copied as it came, unparsed."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any

from ctxstream.gateway.resent import Resent, as_list
from ctxstream.processors.formats.claude import without_thinking
from ctxstream.processors.messages.json_text import dumps, loads
from ctxstream.streams.records.reply import Edits

_CACHE_MARK = re.compile(rb'"cache_control"\s*:')


def edited(resent: Resent, edits: Edits) -> bytes:
    """Return the request to forward, which is the caller's own body if nothing is to change."""
    api, fields = resent.api, dict[str, Any](resent.fields)
    marks_cache = resent.policy.marks_cache and api.target == "anthropic" and not _CACHE_MARK.search(resent.body)
    if not (edits.digest or marks_cache):
        return resent.body
    opening = resent.opening if edits.system is None else api.put_system(fields, edits.system)
    messages = resent.own if edits.messages is None else _in_place(resent, _with_roles(resent, edits))
    fields[api.history_field] = [*opening, *messages]
    if edits.stops_thinking:
        given = {name: loads(bytes(value)) for name, value in fields.items() if name == "context_management"}
        fields |= without_thinking(given)
    if marks_cache:
        fields["cache_control"] = {"type": "ephemeral"}
    return dumps(resent.outer | {api.wrapper: fields} if resent.outer else fields)


def _with_roles(resent: Resent, edits: Edits) -> Iterator[tuple[str | None, Any]]:
    ids, roles = resent.history.ids, resent.history.roles
    indexes = {one: index for index, one in enumerate(ids)}
    for item in edits.messages or ():
        if isinstance(item, dict):
            yield item.get("role"), item
            continue
        first, last = item
        for index in range(indexes[first] if first else 0, indexes[last] + 1 if last else len(ids)):
            if changes := edits.changes.get(ids[index]):
                yield from ((roles[index], one) for one in _changed(loads(bytes(resent.own[index])), changes))
            else:
                yield roles[index], resent.own[index]


def _in_place(resent: Resent, messages: Iterable[tuple[str | None, Any]]) -> list[Any]:
    """Restore the order of roles that the API needs, if the caller's own messages had it."""
    target, neighbours = resent.api.target, pairwise(resent.history.roles)
    if target == "anthropic" and ("system", "user") not in neighbours:
        return _with_system_placed(messages)
    if target == "gemini" and ("assistant", "assistant") not in neighbours:
        return list(_with_answers_joined(messages))
    return [message for _, message in messages]


def _with_answers_joined(messages: Iterable[tuple[str | None, Any]]) -> Iterator[Any]:
    """Gemini takes calls only after a user's turn, and compaction may have taken the one between two of the model's."""
    for is_answer, group in groupby(messages, lambda one: one[0] in ("assistant", "model")):
        if len(run := [message for _, message in group]) > 1 and is_answer:
            answers = loads(dumps(run))
            run = [answers[-1] | {"parts": [part for one in answers for part in as_list(one.get("parts"))]}]
        yield from run


def _with_system_placed(messages: Iterable[tuple[str | None, Any]]) -> list[Any]:
    """Anthropic takes a system message only between a user's and the model's, and compaction may have taken either."""
    placed, waiting, previous = list[Any](), list[Any](), None
    for role, message in messages:
        if role == "system":
            waiting.append(message)
            continue
        if (previous, role) == ("user", "assistant"):
            placed += waiting
            waiting.clear()
        placed.append(message)
        previous = role
    return placed + waiting


def _changed(message: dict[str, Any], changes: list[list[Any]]) -> list[dict[str, Any]]:
    """Return the message, unless nothing is left of it. Removals come last, and from the end, so indexes hold."""
    for path, value in (one for one in changes if len(one) == 2):
        _put(message, path, value)
    removals = sorted({tuple(one[0]) for one in changes if len(one) == 1}, reverse=True)
    for path in removals:
        if not path:
            return []
        holder, key = _holder(message, path)
        del holder[key]
    is_empty = "role" in message and not any(map(message.get, ("content", "parts", "tool_calls", "function_call")))
    return [] if removals and is_empty else [message]


def _put(message: dict[str, Any], path: list[Any], value: Any) -> None:
    holder, key = _holder(message, path)
    match holder[key], value:
        case [{"text": _} as block], str():  # The same text was a string when the workers saw it.
            block["text"] = value
        case {"cache_control": mark}, {"type": "text"}:
            holder[key] = value | {"cache_control": mark}
        case _:
            holder[key] = value


def _holder(message: dict[str, Any], path: Sequence[Any]) -> tuple[Any, Any]:
    """A path ends early at a string, which was one block when the workers saw it."""
    holder: Any = message
    for key in path[:-1]:
        if isinstance(holder[key], str):
            return holder, key
        holder = holder[key]
    return holder, path[-1]
