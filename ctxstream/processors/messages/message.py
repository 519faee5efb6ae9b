"""The message that processors work on. Every input format is read into this one shape."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ctxstream.processors.messages.json_text import dumps, loads

Part = dict[str, Any]
Change = Callable[[str], str]
Content = str | list[Part] | None

SYSTEM_ROLES = ("system", "developer")
THINKING_TYPES = ("thinking", "redacted_thinking")
CALL_SLOT = "tool_use"
"""A part of this type marks where the next tool call stood among an assistant's other parts."""

_WITHOUT_TEXT = (*THINKING_TYPES, "base64", "url", "file", "image_url", "video_url", "input_audio")
_NOT_TEXT = re.compile(r"type|id|name|status|signature|media_type|cache_control|encrypted_\w+|\w+_id")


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
    """A call that the model made. `arguments` is text, usually a JSON object."""

    id: str
    name: str
    arguments: str
    extra: Mapping[str, Any] = {}
    plugin: Mapping[str, Any] | None = None
    """LobeChat's description of the function, from which `ToolCallProcessor` makes the name."""

    def to_dict(self) -> dict[str, Any]:
        """In OpenAI's chat format."""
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
        """String content, or the text parts on a line each."""
        content = self.content
        if isinstance(content, list):
            return "\n".join(part["text"] for part in content if part["type"] == "text")
        return content or ""

    @property
    def all_text(self) -> list[str]:
        """Every text that `map_all_text` visits, apart from the calls' arguments."""
        found: list[str] = []

        def note(text: str) -> str:
            found.append(text)
            return text

        self._replace(tool_calls=()).map_all_text(note, note)
        return found

    @property
    def failed(self) -> bool:
        """Whether this is a tool result that reports an error, whichever format it came in."""
        return bool(self.extra.get("is_error"))

    @property
    def parts(self) -> list[Part]:
        """The content as a new list of parts, whichever way it is held."""
        if isinstance(self.content, list):
            return list(self.content)
        return [text_part(self.content)] if self.content else []

    def replace(self, **changes: Any) -> "Message":
        """A copy with these fields changed."""
        return self._replace(**changes)

    def map_text(self, change: Change) -> "Message":
        """Apply `change` to string content or to each text part. Returns this very message if nothing changed."""
        content = self.content
        if isinstance(content, list):
            content = [part | {"text": change(part["text"])} if part["type"] == "text" else part for part in content]
        elif content is not None:
            content = change(content)
        return self if content == self.content else self._replace(content=content)

    def map_all_text(self, change: Change, change_arguments: Change) -> "Message":
        """Like `map_text`, but also within documents, search results, citations, a refusal and blocks of unknown types.

        `change_arguments` gets the arguments of each call, server tools' included, and must keep valid JSON valid.
        Ids, media and signed reasoning are passed over, since a provider takes them back only unchanged.
        """
        changed = self._replace(
            content=_walk(self.content, change, change_arguments),
            tool_calls=tuple(call._replace(arguments=change_arguments(call.arguments)) for call in self.tool_calls),
        )
        if isinstance(refusal := self.extra.get("refusal"), str):
            changed = changed._replace(extra={**self.extra, "refusal": change(refusal)})
        return self if changed == self else changed

    def prepend_text(self, text: str) -> "Message":
        """A copy that opens with this paragraph or text part."""
        if isinstance(self.content, list):
            return self._replace(content=[text_part(text), *self.content])
        return self._replace(content=f"{text}\n\n{self.content}" if self.content else text)

    def append_text(self, text: str) -> "Message":
        """A copy with one more paragraph or text part."""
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


def _walk(value: Any, change: Change, change_arguments: Change, field: str = "") -> Any:
    if isinstance(value, list):
        return [_walk(item, change, change_arguments, field) for item in value]
    if not isinstance(value, dict):
        return change(value) if isinstance(value, str) else value
    if field == "input":
        return loads(change_arguments(dumps(value).decode()))
    if value.get("type") in _WITHOUT_TEXT:
        return value
    return {
        name: item if _NOT_TEXT.fullmatch(name) else _walk(item, change, change_arguments, name)
        for name, item in value.items()
    }


def text_part(text: str) -> Part:
    """A content part that holds text."""
    return {"type": "text", "text": text}


def image_part(url: str) -> Part:
    """A content part for an image, given as a link or a `data:` URL."""
    return {"type": "image_url", "image_url": {"url": url}}


def arguments_text(value: object) -> str:
    """A call's arguments as text, whether they came as text or as an object."""
    return value if isinstance(value, str) else dumps({} if value is None else value).decode()


def is_blank(text: str | None) -> bool:
    """Whether there is no text, or only white space."""
    return not text or text.isspace()
