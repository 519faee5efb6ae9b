"""Apply a turn's op, settings and snippets to a change, or refuse it."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from ctxstream.processors.engine.engine import snippets
from ctxstream.processors.formats import read
from ctxstream.processors.messages.json_text import dumps, json_to_keep, loads
from ctxstream.processors.messages.stored import StoredMessage
from ctxstream.streams.config import Configuration
from ctxstream.streams.records.refusal import Refusal
from ctxstream.streams.session.change import Change
from ctxstream.streams.session.state import NO_SNIPPETS
from ctxstream.streams.storage.rows import Snippets

MAX_SETTINGS_BYTES = 2 * 2**20

Fields = Mapping[str, Any]


def messages_of(turn: Fields) -> Sequence[Fields]:
    message = turn.get("message")
    return [message] if message is not None else turn.get("messages") or ()


def apply_turn(change: Change, turn: Fields, turn_id: str, config: Configuration) -> None:
    op = turn.get("op", "append")
    if op == "forget":
        change.end("forgotten", change.row.active_at)
        return
    change.row.ended = None
    if turn.get("settings"):
        _merge_settings(change, turn["settings"], config)
    messages = messages_of(turn)
    if turn.get("parent_id") is not None:
        _follow_parent(change, turn["parent_id"], turn.get("rewind", False), messages)
    if op in ("edit", "delete"):
        position = _find(change, turn["message_id"], "message_id")
        change.edit(position, turn["message"]) if op == "edit" else change.delete(position)
    else:
        _append(change, messages, turn_id, replaces=op == "replace")
    _set_snippets(change, turn)


def _merge_settings(change: Change, update: Fields, config: Configuration) -> None:
    stored = loads(change.settings)
    merged = {name: value for name, value in (stored | update).items() if value is not None}
    config.check_change("settings", update, stored.get("profile"), merged.get("profile"))
    encoded = json_to_keep(dict(sorted(merged.items())))
    if len(encoded) > MAX_SETTINGS_BYTES:
        raise Refusal("too_large", f"settings: {len(encoded)} bytes in all; the limit is {MAX_SETTINGS_BYTES}")
    change.settings = encoded


def _find(change: Change, message_id: str, field: str) -> int:
    position = change.position_of(message_id)
    if position is None:
        raise Refusal("history_gap", f"{field}: the session has no such message; send its history with op replace")
    return position


def _follow_parent(change: Change, parent_id: str, rewind: bool, messages: Sequence[Fields]) -> None:
    parent = _find(change, parent_id, "parent_id")
    later = list(takewhile(lambda message: message.position > parent, reversed(change.history)))
    if later and rewind:
        change.rewind_to(parent)
    elif later and not (messages and all(map(_is_result, messages)) and all(map(_was_result, later))):
        raise Refusal("conflict", "parent_id: later messages exist; set rewind to drop them")


def _is_result(message: Fields) -> bool:
    content = message.get("content")
    return message["role"] == "tool" or (isinstance(content, list) and any(p["type"] == "tool_result" for p in content))


def _was_result(stored: StoredMessage) -> bool:
    return all(message.role == "tool" for message in read(stored))


def _append(change: Change, messages: Sequence[Fields], turn_id: str, replaces: bool) -> None:
    default_ids = [turn_id] if len(messages) == 1 else [f"{turn_id}.{index}" for index in range(len(messages))]
    known = 0
    if replaces:
        known = _length_if_continued(change, messages)
        if not known:
            change.clear_history()
    change.append(messages[known:], default_ids[known:])
    ids: set[str] = set()
    for index, message in enumerate(change.row.append, known):
        if message.id in ids:
            raise Refusal("invalid_turn", f"messages.{index}.id: an earlier message of this turn has the same id")
        if change.position_of(message.id) is not None:
            raise Refusal("conflict", f"messages.{index}.id: the session already has a message with this id")
        ids.add(message.id)


def _length_if_continued(change: Change, messages: Sequence[Fields]) -> int:
    """A `replace` that only adds to the history keeps the session's summary and prompt cache."""
    history = change.history
    if change.memory.floor or len(messages) < len(history):
        return 0
    pairs = zip(history, messages, strict=False)
    return len(history) if all(new.get("id") and dumps(new) == old.body for old, new in pairs) else 0


def _set_snippets(change: Change, turn: Fields) -> None:
    knowledge, memories = turn.get("knowledge"), turn.get("memories")
    if change.snippets != NO_SNIPPETS and any(one.kind == "user" and not _was_result(one) for one in change.row.append):
        change.snippets = NO_SNIPPETS
    if knowledge is not None or memories is not None:
        change.snippets = Snippets(
            change.snippets.knowledge if knowledge is None else snippets(knowledge),
            change.snippets.memories if memories is None else snippets(memories),
        )
