"""A message as it was sent, kept as JSON bytes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ctxstream.processors.messages.json_text import json_to_keep
from ctxstream.processors.messages.message import SYSTEM_ROLES


class StoredMessage(NamedTuple):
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

    @property
    def permanent(self) -> bool:
        """Whether it stays verbatim however old it gets."""
        return self.pinned or self.kind == "head" or self.kind in SYSTEM_ROLES
