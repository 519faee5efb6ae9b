"""A message as it was sent, kept as JSON bytes."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

from ctxstream.processors.messages.json_text import json_to_keep
from ctxstream.processors.messages.message import SYSTEM_ROLES, Origin

_LATEST_SECONDS = 1e11  # Larger times are in milliseconds.


class StoredMessage(NamedTuple):
    """One message of a session's history. `body` is its JSON."""

    position: int
    id: str
    at: int | None
    kind: str
    """The role, or `head` for the system messages that open the history."""
    pinned: bool
    body: bytes

    @classmethod
    def of(
        cls, fields: Mapping[str, Any], position: int, default_id: str, at: int | None, opens: bool
    ) -> "StoredMessage":
        """`fields` is already validated. `opens` says that only `head` messages come before this one."""
        kind = "head" if opens and fields["role"] in SYSTEM_ROLES else fields["role"]
        return cls(position, fields.get("id") or default_id, at, kind, bool(fields.get("pinned")), json_to_keep(fields))

    def origin(self, fields: Mapping[str, Any]) -> Origin:
        """`fields` is the parsed body, whose `created_at` comes before the time of arrival."""
        at = _created_at(fields["created_at"], self.at) if "created_at" in fields else self.at
        return Origin(self.kind, self.position, self.id, at, self.pinned)

    @property
    def permanent(self) -> bool:
        """Whether it stays verbatim however old it gets."""
        return self.pinned or self.kind == "head"


def _created_at(value: str | float | None, fallback: int | None) -> int | None:
    try:
        if isinstance(value, str):
            moment = datetime.fromisoformat(value)
            moment = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
        elif value is not None:
            moment = datetime.fromtimestamp(value / 1000 if value > _LATEST_SECONDS else value, UTC)
        else:
            return fallback
    except (ValueError, OverflowError, OSError):
        return fallback
    return round(moment.timestamp() * 1000) if 1 < moment.year < 9999 else fallback
