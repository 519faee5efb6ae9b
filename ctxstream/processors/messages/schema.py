"""What a message may look like in OpenAI's chat format, Anthropic's, or LobeChat's stored shape, which mix freely.

Only the fields that ctxstream reads are checked. Others are stored as they came.
"""

from typing import Annotated, Any, Literal, Required

from pydantic import AfterValidator, ConfigDict, Discriminator, Field, Tag, TypeAdapter, with_config
from typing_extensions import TypedDict

from ctxstream.processors.messages.parts import NATIVE

MAX_ID_LENGTH = 512
Identifier = Annotated[str, Field(min_length=1, max_length=MAX_ID_LENGTH)]
FormatName = Literal[
    "openai", "openai_responses", "anthropic", "gemini", "bedrock", "vercel", "langchain", "pydantic_ai", "otel"
]
"""The formats that messages may come in."""
_OPEN = ConfigDict(extra="allow", strict=True)
"""A shape passes its configuration on to those within it."""

_PART_NEEDS = {
    "text": ("text",),
    "refusal": ("refusal",),
    "image_url": ("image_url",),
    "image": ("source",),
    "document": ("source",),
    "thinking": ("thinking",),
    "redacted_thinking": ("data",),
    "tool_use": ("id", "name"),
    "tool_result": ("tool_use_id",),
}


def _has_its_fields(part: "PartShape") -> "PartShape":
    for field in _PART_NEEDS.get(part["type"], ()):
        if part.get(field) is None:
            raise ValueError(f"a part of type {part['type']} needs {field}")
    if part["type"] == "tool_result":
        _CONTENT.validate_python(part.get("content"))
    return part


class LinkShape(TypedDict, total=False):
    url: Required[str]
    detail: str | None


class SourceShape(TypedDict, total=False):
    type: Required[str]
    media_type: str
    data: str
    url: str


class PartShape(TypedDict, total=False):
    type: Required[str]
    text: str | None
    refusal: str | None
    image_url: LinkShape | str | None
    source: SourceShape | str | None
    thinking: str | None
    signature: str | None
    data: str | None
    id: str | None
    name: str | None
    tool_use_id: str | None


class OtherPartShape(TypedDict):
    type: str


def _part_label(part: Any) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    return "<other>" if isinstance(kind, str) and kind not in _PART_NEEDS else "<known>"


def _is_not_reserved(part: Any) -> Any:
    if part["type"].startswith("$") or NATIVE in part:
        raise ValueError(f"types that start with $, and the key {NATIVE}, are ctxstream's own")
    return part


AnyPart = Annotated[
    Annotated[PartShape, AfterValidator(_has_its_fields), Tag("<known>")] | Annotated[OtherPartShape, Tag("<other>")],
    Discriminator(_part_label),
    AfterValidator(_is_not_reserved),
]
Content = Annotated[
    Annotated[str | None, Tag("<text>")] | Annotated[list[AnyPart], Tag("<parts>")],
    Discriminator(lambda value: "<parts>" if isinstance(value, list) else "<text>"),
]
_CONTENT: TypeAdapter[Any] = TypeAdapter(Content, config=_OPEN)


class FunctionShape(TypedDict, total=False):
    name: Required[str]
    arguments: str | dict[str, Any] | None


class CustomShape(TypedDict, total=False):
    name: Required[str]
    input: str | None


class ToolCallShape(TypedDict, total=False):
    id: str | None
    function: FunctionShape | None
    custom: CustomShape | None


def _names_its_tool(call: ToolCallShape) -> ToolCallShape:
    if not (call.get("function") or call.get("custom")):
        raise ValueError("a tool call needs function or custom")
    return call


class PluginShape(TypedDict, total=False):
    id: str | None
    identifier: Required[str]
    apiName: Required[str]
    arguments: str | None
    type: str | None


class AttachmentShape(TypedDict, total=False):
    url: str | None
    content: str | None


@with_config(_OPEN)
class CommonShape(TypedDict, total=False):
    """What ctxstream adds to a message of any format."""

    id: Identifier | None
    created_at: str | float | None
    pinned: bool | None


class MessageShape(CommonShape, total=False):
    role: Required[Literal["system", "developer", "user", "assistant", "tool", "function"]]
    content: Content
    name: str | None
    refusal: str | None
    tool_calls: list[Annotated[ToolCallShape, AfterValidator(_names_its_tool)]] | None
    function_call: FunctionShape | None
    audio: dict[str, Any] | None
    tool_call_id: str | None
    reasoning_content: str | None
    reasoning: dict[str, Any] | str | None
    tools: list[PluginShape] | None
    plugin: PluginShape | None
    imageList: list[AttachmentShape] | None
    videoList: list[AttachmentShape] | None
    fileList: list[AttachmentShape] | None
