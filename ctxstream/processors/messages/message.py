"""A message as it is stored, and as processors work on it. Every input format is read into that one shape."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from msgspec import Struct

from ctxstream.processors.messages.json_text import FrozenDict, HeldJson, dumps, loads, object_in, value_of
from ctxstream.processors.messages.parts import CALL_SLOT, MEDIA_KINDS, NATIVE, TOOL_CHANGES, Part, kind_of, text_part

Change = Callable[[str], str]
Content = str | list[Part] | None

SYSTEM_ROLES = ("system", "developer")

ITEMS = "items"
"""In `Message.native`: the type and id of each item that a model's output came as. Such messages join up."""
RESTATED = "restated"
"""In `Message.native`: instructions that come again with every request, and count only when they change."""
PAUSED = "paused"
"""In `Message.native`: the model API said that this turn is unfinished."""

_WITHOUT_TEXT = ("reasoning", "base64", "url", *MEDIA_KINDS)
_NOT_TEXT = re.compile(
    r"type|id|name|status|kind|format|bytes|fingerprint|cache_control|\$native"
    r"|\w*[sS]ignature|media_type|mimeType|encrypted_\w+|\w+(_id|Id)"
)


class Value(Struct, frozen=True):
    """An immutable record. Its `replace` returns a copy with the given fields changed."""

    if TYPE_CHECKING:

        def replace(self, **changes: Any) -> Self: ...
    else:
        replace = Struct.__replace__


class StoredMessage(Struct, frozen=True, gc=False):
    """One message of a session's history, as it was sent."""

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


class Origin(Value, frozen=True):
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
    step: int = 0
    """Tells apart the steps of an assistant that one stored message holds."""
    through: int = -1
    """If it was put together from several stored items, the position of the last."""

    @property
    def positions(self) -> range:
        """Return the positions of all the stored items that the message was read from."""
        return range(self.position, max(self.position, self.through) + 1)


class ToolCall(Value, frozen=True):
    """A call that the model made. `arguments` is text, usually a JSON object."""

    id: str
    name: str
    arguments: str
    extra: Mapping[str, Any] = FrozenDict()
    plugin: Mapping[str, Any] | None = None
    """LobeChat's description of the function, from which `ToolCallProcessor` makes the name."""
    is_custom: bool = False
    """Whether `arguments` is a custom tool's free text."""
    native: Mapping[str, Any] = FrozenDict()
    """Fields that only one format knows, by that format's name."""

    @property
    def is_async(self) -> bool:
        """Say whether the model went on without waiting for the result, as OpenAI's Responses API allows."""
        return bool(self.native and self.native.get("openai_responses", {}).get("async"))

    @property
    def arguments_object(self) -> dict[str, Any]:
        """Return the arguments for an API that takes only an object."""
        if self.is_custom:
            return {"input": self.arguments}
        value = object_in(self.arguments.strip() or "{}")
        return {"raw_arguments": self.arguments} if value is None else value

    def to_dict(self) -> dict[str, Any]:
        """Write the call in OpenAI's chat format."""
        if self.is_custom:
            return {"id": self.id, "type": "custom", "custom": {"name": self.name, "input": self.arguments}}
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function, **self.extra}


class Message(Value, frozen=True):
    """A message is immutable. Derive changed ones with `replace` or `map_text`, which keep the origin."""

    role: str
    content: Content
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    name: str | None = None
    extra: Mapping[str, Any] = FrozenDict()
    """Every other field."""
    origin: Origin = Origin()
    native: Mapping[str, Any] = FrozenDict()
    """Fields that only one format knows, by that format's name."""
    warnings: tuple[str, ...] = ()
    """What it has lost on the way to the request. The reply lists these."""

    @property
    def text(self) -> str:
        """Return string content, or the text parts on a line each."""
        content = self.content
        if isinstance(content, list):
            return "\n".join(part["text"] for part in content if part["type"] == "text")
        return content or ""

    @property
    def all_text(self) -> list[str]:
        """Return every text that `map_all_text` visits, apart from the calls' arguments."""
        found: list[str] = []

        def note(text: str) -> str:
            found.append(text)
            return text

        self.replace(tool_calls=()).map_all_text(note, note)
        return found

    @property
    def failed(self) -> bool:
        """Say whether this is a tool result that reports an error, whichever format it came in."""
        return bool(self.extra.get("is_error"))

    @property
    def is_paused(self) -> bool:
        """Say whether the model stopped at a call to one of Anthropic's server tools, and must be asked to go on."""
        if self.role != "assistant" or self.tool_calls or not isinstance(self.content, list):
            return False
        calls, results = server_tool_ids(self.content)
        return PAUSED in self.native or bool(calls - results)

    @property
    def is_running(self) -> bool:
        """Say whether this is a result that leaves its call open for later ones, as Anthropic's API allows."""
        return bool(self.native.get("anthropic", {}).get("status") == "running")

    @property
    def is_directive(self) -> bool:
        """Say whether this is a system message that changes tools or has options, and so cannot become user text."""
        if self.role not in SYSTEM_ROLES or self.origin.kind == "head":
            return False
        return bool(self.native.get("anthropic")) or any(kind_of(part) in TOOL_CHANGES for part in self.parts)

    @property
    def is_gone(self) -> bool:
        """Say whether nothing is left of the message but its warnings."""
        return bool(self.warnings) and self.content is None and not self.tool_calls and "audio" not in self.extra

    @property
    def provider_ids(self) -> list[str]:
        """Return the ids that a provider gave to its items and its server tools' calls. A request takes each once."""
        ids = [provider_id(part) for part in self.parts if "tool_use_id" not in part]
        ids += [item_id for _, item_id in self.native.get(ITEMS, ())]
        return list(filter(None, [*ids, self.native.get("openai_responses", {}).get("id")]))

    @property
    def parts(self) -> list[Part]:
        """Return the content as a new list of parts, whichever way it is held."""
        if isinstance(self.content, list):
            return list(self.content)
        return [text_part(self.content)] if self.content else []

    @property
    def parts_without_slots(self) -> list[Part]:
        return [part for part in self.parts if part["type"] != CALL_SLOT]

    def in_order(self) -> "list[Part | ToolCall]":
        """Return the parts and the calls in the order in which the model gave them."""
        calls = iter(self.tool_calls)
        placed = [next(calls, None) if part["type"] == CALL_SLOT else part for part in self.parts]
        return [*filter(None, placed), *calls]

    def warn(self, *warnings: str) -> "Message":
        """Return a copy that tells the reply what it has lost."""
        return self.replace(warnings=tuple(dict.fromkeys((*self.warnings, *warnings)))) if warnings else self

    def map_text(self, change: Change) -> "Message":
        """Apply `change` to string content or to each text part. Returns this very message if nothing changed."""
        content = self.content
        if isinstance(content, list):
            content = [part | {"text": change(part["text"])} if part["type"] == "text" else part for part in content]
        elif content is not None:
            content = change(content)
        return self if content == self.content else self.replace(content=content)

    def map_all_text(self, change: Change, change_arguments: Change) -> "Message":
        """Do as `map_text` does, and also within documents, search results, citations, a refusal and unknown blocks.

        `change_arguments` gets the arguments of each call, server tools' included, and must keep valid JSON valid.
        Ids, media and signed reasoning are passed over, since a provider takes them back only unchanged.
        """
        changed = self.replace(
            content=_walk(self.content, change, change_arguments),
            tool_calls=tuple(call.replace(arguments=change_arguments(call.arguments)) for call in self.tool_calls),
        )
        if isinstance(refusal := self.extra.get("refusal"), str):
            changed = changed.replace(extra={**self.extra, "refusal": change(refusal)})
        return self if changed == self else changed

    def prepend_text(self, text: str) -> "Message":
        """Return a copy that opens with this paragraph or text part."""
        if isinstance(self.content, list):
            return self.replace(content=[text_part(text), *self.content])
        return self.replace(content=f"{text}\n\n{self.content}" if self.content else text)

    def append_text(self, text: str) -> "Message":
        """Return a copy with one more paragraph or text part."""
        if isinstance(self.content, list):
            return self.replace(content=[*self.content, text_part(text)])
        return self.replace(content=f"{self.content}\n\n{text}" if self.content else text)

    def to_dict(self) -> dict[str, Any]:
        """Write the message in OpenAI's chat format."""
        fields: dict[str, Any] = {"role": self.role, "content": self.content}
        if isinstance(self.content, list):
            parts = self.parts_without_slots
            fields["content"] = [{name: value for name, value in part.items() if name != NATIVE} for part in parts]
        if self.name:
            fields["name"] = self.name
        if self.tool_calls:
            fields["tool_calls"] = list(map(ToolCall.to_dict, self.tool_calls))
        if self.tool_call_id is not None:
            fields["tool_call_id"] = self.tool_call_id
        return {**fields, **self.extra} if self.extra else fields


def _walk(value: Any, change: Change, change_arguments: Change, field: str = "") -> Any:
    if isinstance(value, list):
        return [_walk(item, change, change_arguments, field) for item in value]
    if not isinstance(value, dict):
        return change(value) if isinstance(value, str) else value
    if field in ("input", "args"):
        return loads(change_arguments(dumps(value).decode()))
    if isinstance(value.get("type"), str) and kind_of(value) in _WITHOUT_TEXT:
        return value
    return {
        name: item if _NOT_TEXT.fullmatch(name) else _walk(item, change, change_arguments, name)
        for name, item in value.items()
    }


def server_tool_ids(parts: Sequence[Part]) -> tuple[set[str], set[str]]:
    """Return the ids of the calls to Anthropic's server tools among these parts, and of those that are answered."""
    calls = {str(part.get("id")) for part in parts if part["type"].endswith("_tool_use")}
    return calls, {str(part.get("tool_use_id")) for part in parts if part["type"].endswith("_tool_result")}


def provider_id(part: Part) -> str | None:
    """Return the id of an item or a server tool's call, or that of the call which a server tool's result answers."""
    if part["type"].endswith(("_tool_use", "_tool_result")):
        return str(part.get("tool_use_id") or part.get("id"))
    match part.get("format"), part.get("block"):
        case "bedrock", {"toolUse": {"toolUseId": str(found)}} | {"toolResult": {"toolUseId": str(found)}}:
            return found
        case "openai_responses", {"id": str(found)}:
            return found
    return None


def arguments_text(value: object) -> str:
    """Return a call's arguments as text, whether they came as text or as an object."""
    return value if isinstance(value, str) else dumps({} if value is None else value).decode()


def is_blank(text: str | None) -> bool:
    return not text or text.isspace()
