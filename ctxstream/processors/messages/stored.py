"""A message as it was sent."""

from typing import Any

from msgspec import Struct

from ctxstream.processors.messages.json_text import HeldJson, value_of


class StoredMessage(Struct, frozen=True, gc=False):
    """One message of a session's history."""

    position: int
    id: str
    at: int | None
    kind: str
    """The role, or `head` for the system messages that open the history."""
    pinned: bool
    json: HeldJson
    format: str | None = None
    """The format that it is read as. None for the Chat Completions and Anthropic shapes, which may mix."""

    @property
    def body(self) -> bytes:
        return bytes(self.json)

    def fields(self) -> dict[str, Any]:
        """Parse the message's JSON. Changing the result does not change the message."""
        fields: dict[str, Any] = value_of(self.json)
        return fields

    @property
    def permanent(self) -> bool:
        """Say whether the message stays verbatim however old it gets."""
        return self.pinned or self.kind == "head"
