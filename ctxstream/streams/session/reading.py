"""Answer the op `read`. It stores nothing, so it neither creates a session nor keeps one from expiring."""

from itertools import dropwhile, islice
from typing import Any

from ctxstream.processors.messages.json_text import loads
from ctxstream.processors.messages.stored import StoredMessage
from ctxstream.streams.session.change import Change, Fields, find_message

PAGE_BYTES = 2**19
"""A page fits the smallest record that a managed Kafka allows, and keeps a worker for a few milliseconds."""
_ID_AND_PUNCTUATION = 32


def history_page(change: Change, turn: Fields) -> dict[str, Any]:
    """The newest messages, or those that precede `before`, in the shape of `records.reply.StoredHistory`."""
    row, before = change.row, turn.get("before")
    end = change.next_position if before is None else find_message(change, turn, "before").position
    newest_first = dropwhile(lambda message: message.position >= end, reversed(change.history))
    settings = change.settings if before is None else b"{}"
    page, room = list[StoredMessage](), PAGE_BYTES - len(settings)
    for message in islice(newest_first, turn.get("limit")):
        room -= len(message.json) + len(message.id) + _ID_AND_PUNCTUATION
        if page and room < 0:
            break
        page.append(message)
    return {
        "state": (row.ended or "active") if row.seq else "unknown",
        "owner": row.owner,
        "active_at": row.active_at if row.seq else None,
        "settings": loads(settings),
        "trimmed": change.memory.floor > 0,
        "more": bool(page) and page[-1].position > next(iter(change.history)).position,
        "messages": [_as_sent(message) for message in reversed(page)],
    }


def _as_sent(message: StoredMessage) -> dict[str, Any]:
    """An edit keeps a message's id and its pin, which its new body need not repeat."""
    return {**message.fields(), "id": message.id, **({"pinned": True} if message.pinned else {})}
