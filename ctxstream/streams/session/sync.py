"""The op `sync` makes the history equal to the turn's messages, and keeps all that the two have in common.

A message that is sent again is recognized by its content. The senders of `sync` use the same hashes.
"""

import hashlib
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from ctxstream.processors import History
from ctxstream.processors.formats.reading import opens_with, stored_message
from ctxstream.processors.messages.json_text import canonical, dumps
from ctxstream.processors.messages.message import StoredMessage
from ctxstream.processors.pausing import may_pause
from ctxstream.processors.state.memory import DIVERGED, REWOUND
from ctxstream.streams.records.events import messages_of
from ctxstream.streams.records.wire import Refusal
from ctxstream.streams.session.ops import Change, Fields
from ctxstream.streams.session.state import revised
from ctxstream.streams.storage.rows import NOWHERE, Aborted

Given = Sequence[tuple[dict[str, Any], str | None]]
"""These are valid messages, each with its format."""

_INCIDENTAL = {
    *("cache_control", "cachePoint", "prompt_cache_breakpoint"),
    *("annotations", "logprobs", "finish_reason", "index", "parsed", "parsed_arguments", "parsed_output"),
    *("provider_specific_fields", "providerOptions"),
}
_HOLD_PARTS = ("content", "output", "parts", "tool_calls")
"""Anything else, such as a call's arguments, is the sender's own and is compared as it is."""
_TEXT_TYPES = ("text", "input_text", "output_text")
_RESULTS = ("tool", "function", "tool_result", "mcp_tool_result", "function_call_output", "custom_tool_call_output")
"""Results with these roles or types hold either blocks of the format, or a tool's own data."""
_BLOCK_TYPES = (
    *(*_TEXT_TYPES, "image", "image_url", "input_image", "file", "input_file", "document", "search_result"),
    *("tool_reference", "tool_result", "tool-result", "tool_call_response"),
)
_DATA_RESULTS = ("tool-return", "builtin-tool-return", "retry-prompt", "tool_call_response")
_HOLD_DATA = ("content", "output", "response", "result")
_OWN_DIGITS = 8


class Mismatch(Exception):
    """The session does not hold what the turn left out, or holds more. The turn is answered with an outline."""


def sync(change: Change, turn: Fields) -> None:
    """The system prompt is set apart, since it often holds the time. Raises `Mismatch` only with `omitted`."""
    called_at = (turn.get("edits") or {}).get("called_at")
    if called_at and called_at <= (change.row.erased_at or 0):
        raise Refusal("superseded", "edits.called_at: the session was forgotten after this call")
    omitted, given = turn.get("omitted") or {}, messages_of(turn)
    old_system, stored = _split(change.history)
    if omitted.get("settings") not in (None, digest(change.settings)):
        raise Mismatch
    if omitted.get("system") is None:
        length = system_length(given)
        system, given = given[:length], given[length:]
    elif omitted["system"] == system_digest(one.body for one in old_system):
        system = None
    else:
        raise Mismatch
    ids = chained_ids((fields for fields, _ in given), omitted.get("through") or "")
    kept, matched = _in_common(stored, given, ids, omitted.get("through"), change.memory.floor)
    if kept < len(stored) and turn.get("omitted") is not None and not turn.get("rewind"):
        raise Mismatch
    if matched and omitted.get("through") and turn.get("usage"):
        raise Mismatch  # The call is being retried, so the usage is not that of the session's last request.
    if kept and len(system or ()) <= stored[0].position:  # The system messages need positions before the others'.
        added = _as_stored(change, given[matched:], ids[matched:])
        if kept < len(stored):
            change.rewind(stored[kept - 1].position, [one.kind for one in added])
            if _keeps_thinking_valid(change, turn, added):
                change.memory = change.memory._replace(sent=REWOUND)
        if system is not None:
            _set_system(change, old_system, system, before=stored[0].position)
    elif omitted.get("through"):
        raise Mismatch
    else:
        if change.history:
            change.clear_history()
        system = [(one.fields(), one.format) for one in old_system] if system is None else system
        change.add(_as_system(change, system, range(change.next_position, change.next_position + len(system))))
        added = _as_stored(change, given, ids)
    change.add(added)
    change.aborted += tuple(Aborted(NOWHERE, digest, change.row.seq) for digest in turn.get("aborted") or ())


def outline(change: Change) -> dict[str, Any]:
    """Describe what the session holds, in the shape of `records.reply.Outline`."""
    (system, stored), memory = _split(change.history), change.memory
    in_window = [one for one in stored if one.position >= memory.floor]
    return {
        "ids": [one.id for one in in_window],
        "compacted": sum(one.position < memory.compacted_below for one in in_window),
        "system": system_digest(one.body for one in system),
        "settings": digest(change.settings),
        "aborted": [one.digest for one in change.aborted if one.digest],
    }


def _split(history: History) -> tuple[list[StoredMessage], list[StoredMessage]]:
    messages = list(history)
    system = list(takewhile(opens_with, messages))
    return system, messages[len(system) :]


def _in_common(
    stored: list[StoredMessage], given: Given, ids: list[str], through: str | None, floor: int
) -> tuple[int, int]:
    """Count the stored messages that stay, and the given ones that they account for.

    What has left the window is known only by the id of the first message after it, and cannot be taken out of the
    summary again. So either all of that stays, or nothing does.
    """
    kept = matched = 0
    if through:
        kept = next((index + 1 for index in reversed(range(len(stored))) if stored[index].id == through), 0)
        if not kept or stored[kept - 1].position < floor:
            raise Mismatch
    elif floor:
        first = next((index for index, one in enumerate(stored) if one.position >= floor), None)
        if first is None or stored[first].id not in ids:
            return 0, 0
        kept, matched = first + 1, ids.index(stored[first].id) + 1
    # By content, not by id: the other ops add and change messages too.
    for old, (fields, _) in zip(stored[kept:], given[matched:], strict=False):
        may_pause()
        if old.body != dumps(fields) and message_digest(old.fields()) != message_digest(fields):
            break
        kept, matched = kept + 1, matched + 1
    return kept, matched


def _keeps_thinking_valid(change: Change, turn: Fields, added: Sequence[StoredMessage]) -> bool:
    """Tell whether the rewind only put one question in the place of another, so all before it is sent as it was.

    That can be known only of the gateway's sessions, which no other turn changes between two requests. Only the gateway
    omits its settings.
    """
    session, is_the_gateways = change.session, (turn.get("omitted") or {}).get("settings") and turn.get("emit")
    is_as_sent = (change.memory.view, change.settings) == (session.memory.view, session.settings)
    is_as_sent &= session.memory.sent != DIVERGED
    return bool(is_the_gateways) and is_as_sent and all(one.kind != "assistant" for one in added)


def _set_system(change: Change, old: list[StoredMessage], system: Given, before: int) -> None:
    positions = [one.position for one in old] if len(old) == len(system) else range(before - len(system), before)
    new = _as_system(change, system, positions)
    changed = [one for one, was in zip(new, old, strict=False) if one.body != was.body]
    if len(new) == len(old) and not changed:
        return
    if len(new) == len(old) and len(changed) == 1:
        change.row.edit = replace(changed[0], id=old[new.index(changed[0])].id)
        change.history = revised(change.history, change.row)
    else:  # Only a base row can change several messages.
        change.history = History([*new, *list(change.history)[len(old) :]])
        change.base_from, change.first = change.row.offset, change.next_position
    change.memory = change.memory._replace(sent=change.session.memory.sent).after_change(change.next_position)


def _as_system(change: Change, system: Given, positions: Sequence[int]) -> tuple[StoredMessage, ...]:
    return tuple(
        replace(stored_message(fields, format, position, "", change.row.active_at, True), id=f"system.{position}")
        for (fields, format), position in zip(system, positions, strict=True)
    )


def _as_stored(change: Change, given: Given, ids: list[str]) -> tuple[StoredMessage, ...]:
    stored: list[StoredMessage] = []
    for position, ((fields, format), its_id) in enumerate(zip(given, ids, strict=True), change.next_position):
        may_pause()
        opens = not stored and opens_with(change.history.last)
        stored.append(replace(stored_message(fields, format, position, "", change.row.active_at, opens), id=its_id))
    return tuple(stored)


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


def message_digest(fields: dict[str, Any]) -> str:
    """Hash a message, ignoring cache marks, annotations, empty fields, and whether text is a string or a block."""
    essence = _essence(fields)
    if "role" in essence and essence.pop("type", None) is None:
        essence.pop("id", None)  # An application's own, which the model API never sees.
    return digest(canonical(essence))


def chained_ids(messages: Iterable[dict[str, Any]], after: str = "") -> list[str]:
    """Hash each message together with all before it. `after` is the id of the one that precedes them."""
    ids = []
    for fields in messages:
        may_pause()
        own = message_digest(fields)
        ids.append(after := digest((after + own).encode()) + own[:_OWN_DIGITS])
    return ids


def same_message(one_id: str, other_id: str) -> bool:
    """Tell whether two ids are of the same message, whatever came before it."""
    return one_id[-_OWN_DIGITS:] == other_id[-_OWN_DIGITS:]


def system_length(messages: Given) -> int:
    opens = (opens_with(stored_message(fields, format, 0, "", None, True)) for fields, format in messages)
    return next((index for index, does in enumerate(opens) if not does), len(messages))


def system_digest(bodies: Iterable[bytes]) -> str:
    """Hash the system messages' JSON. They must agree byte for byte, since a change costs the session nothing."""
    return digest(b",".join(bodies))


def _essence(fields: dict[str, Any]) -> dict[str, Any]:
    essence, kind = {}, fields.get("part_kind") or fields.get("type")
    # The results of Pydantic AI, OpenTelemetry and the Vercel AI SDK hold any JSON, where even `false` is data.
    holds_data = kind in _DATA_RESULTS or "toolCallId" in fields
    for name, value in fields.items():
        if holds_data and name in _HOLD_DATA and value is not None:
            essence[name] = value
            continue
        if name in _HOLD_PARTS and type(value) is list:
            value = _essence_of_parts(value, may_be_data=kind in _RESULTS or fields.get("role") in _RESULTS)
        is_default = (name, value) == ("status", "completed") or not (value or type(value) in (int, float))
        if not is_default and name not in _INCIDENTAL:
            essence[name] = value
    return essence


def _essence_of_parts(given: list[Any], may_be_data: bool) -> Any:
    parts = []
    for one in given:
        if type(one) is not dict or (may_be_data and one.get("type") not in _BLOCK_TYPES):
            parts.append(one)
        elif part := _essence(one):
            parts.append(part)
    match parts:
        case [{"type": kind, "text": text} as only] if len(only) == 2 and kind in _TEXT_TYPES:
            return text
    return parts
