"""The message that processors work on. Every input format is read into this one shape."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Part = dict[str, Any]
Content = str | list[Part] | None

SYSTEM_ROLES = ("system", "developer")
THINKING_TYPES = ("thinking", "redacted_thinking")
CALL_SLOT = "tool_use"
"""A part of this type marks where the next tool call stood among an assistant's other parts."""


class Origin(NamedTuple):
    """Where a message came from. It outlives changes of role and text."""

    kind: str = "added"
    """The role it was stored with; `head` for an opening system message; or, if a processor made it, `head`,
    `preface`, `tail` or `added`."""
    position: int = -1
    """Its place in the session, never reused. -1 if a processor made it."""
    id: str = ""
    at: int | None = None
    """Epoch milliseconds."""
    pinned: bool = False


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str
    extra: Mapping[str, Any] = {}
    plugin: Mapping[str, Any] | None = None
    """LobeChat's description of the function, from which `ToolCallProcessor` makes the name."""

    def to_dict(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function, **self.extra}


class Message(NamedTuple):
    """Immutable. Derive changed messages with `replace` or `map_text`, which keep the origin."""

    role: str
    content: Content
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    name: str | None = None
    extra: Mapping[str, Any] = {}
    """Every other field."""
    origin: Origin = Origin()

    @property
    def text(self) -> str:
        content = self.content
        if isinstance(content, list):
            return "\n".join(part["text"] for part in content if part["type"] == "text")
        return content or ""

    @property
    def parts(self) -> list[Part]:
        """The content as a new list of parts, whichever way it is held."""
        if isinstance(self.content, list):
            return list(self.content)
        return [text_part(self.content)] if self.content else []

    def replace(self, **changes: Any) -> "Message":
        return self._replace(**changes)

    def map_text(self, change: Callable[[str], str]) -> "Message":
        """Apply `change` to string content or to each text part. Returns this very message if nothing changed."""
        content = self.content
        if isinstance(content, list):
            content = [part | {"text": change(part["text"])} if part["type"] == "text" else part for part in content]
        elif content is not None:
            content = change(content)
        return self if content == self.content else self._replace(content=content)

    def append_text(self, text: str) -> "Message":
        if isinstance(self.content, list):
            return self._replace(content=[*self.content, text_part(text)])
        return self._replace(content=f"{self.content}\n\n{text}" if self.content else text)

    def to_dict(self) -> dict[str, Any]:
        """In OpenAI's chat format."""
        content = self.content
        if isinstance(content, list):
            content = [part for part in content if part["type"] != CALL_SLOT]
        fields: dict[str, Any] = {"role": self.role, "content": content}
        if self.name:
            fields["name"] = self.name
        if self.tool_calls:
            fields["tool_calls"] = [call.to_dict() for call in self.tool_calls]
        if self.tool_call_id is not None:
            fields["tool_call_id"] = self.tool_call_id
        if self.extra:
            fields.update(self.extra)
        return fields


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def is_blank(text: str | None) -> bool:
    return not text or text.isspace()
