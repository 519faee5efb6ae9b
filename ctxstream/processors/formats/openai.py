"""OpenAI's Chat Completions format, which many other providers accept too."""

import hashlib
import re
from collections.abc import Sequence
from typing import Any

from ctxstream.processors.formats.base import Format, JsonObject, Layout, join_request, omitted
from ctxstream.processors.messages.json_text import dumps
from ctxstream.processors.messages.message import (
    CALL_SLOT,
    THINKING_TYPES,
    Message,
    Origin,
    Part,
    ToolCall,
    arguments_text,
    image_part,
    text_part,
)
from ctxstream.processors.settings.session import SessionConfig

PER_MESSAGE = PER_CALL = REPLY_PRIMER = 3

_READ_HERE = {"role", "content", "name", "tool_calls", "tools", "tool_call_id", "id", "created_at", "pinned"}
_RETURNED_FIELDS = ("reasoning_content", "reasoning_details", "extra_content")
_USER_MEDIA = ("input_audio", "file")
_NOT_IN_NAMES = re.compile(r"[\s<|\\/>]")
_SIGNS_CALLS = re.compile(r"gemini-([3-9]|\d\d)")
_NINE_CHARACTER_IDS = re.compile(r"(open-)?(mi[sx]|mini|code|pix|dev|magi)s?tral")
_FOREIGN_CALL = {"extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}}


class OpenAIChat(Format):
    """Also reads LobeChat's stored messages, which add fields to this format."""

    head_is_message = True

    @classmethod
    def recognizes(cls, fields: JsonObject) -> bool:
        return "role" in fields

    @classmethod
    def read(cls, fields: JsonObject, origin: Origin) -> list[Message]:
        role, content = fields["role"], fields.get("content")
        if len(fields) == 2 and type(content) is str and role != "tool":
            return [Message(role, content, (), None, None, {}, origin)]
        content = list(map(read_part, content)) if isinstance(content, list) else content
        calls = _calls(fields) if role == "assistant" else ()
        call_id = (fields.get("tool_call_id") or "") if role == "tool" else None
        extra = {name: value for name, value in fields.items() if name not in _READ_HERE and value is not None}
        return [Message(role, content, calls, call_id, fields.get("name"), extra, origin)]

    def __init__(self, settings: SessionConfig) -> None:
        super().__init__(settings)
        as_json = dumps(self.tools) if self.tools else b""
        self.tools_json = as_json and b'"tools":%b,' % as_json
        json_tokens = self.counter.count(as_json.decode())
        tool_tokens = self._count_tools() if self.model.is_openai else json_tokens
        self.overhead = self.counter.scaled(REPLY_PRIMER + tool_tokens)
        self.reserve = self.counter.scaled(max(json_tokens - tool_tokens, 0))
        self._signs_calls = bool(_SIGNS_CALLS.match(self.model.name))
        self._shortens_ids = bool(_NINE_CHARACTER_IDS.match(self.model.name))

    def repair(self, messages: Sequence[Message]) -> Sequence[Message]:
        for message in messages:
            if message.extra or type(message.content) is list or (message.name and message.name != _name_of(message)):
                break
        else:
            if not (self._signs_calls or self._shortens_ids):
                return messages
        repaired = list(map(self._repair, messages))
        # A result may hold only text, so its images follow in a user message.
        results = [message for message in messages if message.role == "tool"]
        images = [
            self._part(part, "user") for result in results for part in result.parts if part["type"] == "image_url"
        ]
        if images:
            origin = Origin(position=max(result.origin.position for result in results))
            repaired.append(Message("user", [text_part(self.settings.texts.result_images), *images], origin=origin))
        return repaired

    def render(self, messages: Sequence[Message]) -> list[JsonObject]:
        return list(map(Message.to_dict, messages))

    def count(self, item: JsonObject) -> int:
        """The OpenAI cookbook's rule: a fixed cost, plus every value."""
        count, count_cached = self.counter.count, self.counter.count_cached
        tokens = PER_MESSAGE
        for field, value in item.items():
            if field == "content":
                tokens += count(value) if type(value) is str else sum(map(self._count_part, value or ()))
            elif field == "tool_calls":
                for call in value:
                    function = call["function"]
                    tokens += PER_CALL + count_cached(call["id"]) + count_cached(function["name"])
                    tokens += count(function["arguments"])
                    tokens += self.costs.json(call["extra_content"]) if "extra_content" in call else 0
            elif value is not None:
                tokens += count_cached(value) + (field == "name") if type(value) is str else self.costs.json(value)
        return tokens

    def request(self, layout: Layout, settings: SessionConfig) -> bytes:
        fields: dict[str, Any] = {"model": settings.model}
        if settings.max_output_tokens and not {"max_tokens", "max_completion_tokens"} & settings.request_params.keys():
            # OpenAI has retired the older name, and compatible servers may know only that one.
            fields["max_completion_tokens" if self.model.is_openai else "max_tokens"] = settings.max_output_tokens
        bodies = layout.bodies
        if layout.head:
            bodies.insert(0, layout.head)
        return join_request(fields | settings.request_params, self.tools_json, bodies)

    def _repair(self, message: Message) -> Message:
        role, content = message.role, message.content
        if isinstance(content, list):
            parts = [self._part(part, role) for part in content if part["type"] not in (CALL_SLOT, *THINKING_TYPES)]
            content = parts or None
        if self._signs_calls and message.tool_calls and not message.tool_calls[0].extra:
            first, *others = message.tool_calls
            message = message.replace(tool_calls=(first._replace(extra=_FOREIGN_CALL), *others))
        if self._shortens_ids:
            calls = tuple(call._replace(id=_nine_characters(call.id)) for call in message.tool_calls)
            result_id = message.tool_call_id and _nine_characters(message.tool_call_id)
            message = message.replace(tool_calls=calls, tool_call_id=result_id)
        return message.replace(content=content, name=_name_of(message), extra=self._returned_fields(message))

    def _returned_fields(self, message: Message) -> dict[str, Any]:
        """Reasoning data that compatible providers need back."""
        if message.role != "assistant":
            return {}
        fields = {name: message.extra[name] for name in _RETURNED_FIELDS if name in message.extra}
        stored = message.extra.get("reasoning")
        if "deepseek" in self.model.name and isinstance(stored, dict) and isinstance(stored.get("content"), str):
            fields.setdefault("reasoning_content", stored["content"])
        return fields

    def _part(self, part: Part, role: str) -> Part:
        match part:
            case {"type": "text", "text": text}:
                return text_part(text)
            case {"type": "image_url", "image_url": image} if role == "user":
                detail = {"detail": image["detail"]} if image.get("detail") in ("auto", "low", "high") else {}
                return {"type": "image_url", "image_url": {"url": image["url"], **detail}}
            case {"type": "image_url"} if role == "tool":
                return text_part(self.settings.texts.image_follows)
            case {"type": "document", "source": {"type": "base64", "media_type": kind, "data": data}} if role == "user":
                file = {"filename": str(part.get("title") or "document.pdf"), "file_data": f"data:{kind};base64,{data}"}
                return {"type": "file", "file": file}
            case {"type": kind} if role == "user" and kind in _USER_MEDIA and isinstance(part.get(kind), dict):
                return {"type": kind, kind: part[kind]}
            case {"type": "video_url"} if role == "user" and not self.model.is_openai:
                return part
        return omitted(part, self.settings)

    def _count_part(self, part: Part) -> int:
        match part:
            case {"type": "text", "text": text} | {"type": "thinking", "thinking": text}:
                return self.counter.count(text)
            case {"type": "image_url", "image_url": image}:
                return self.costs.media("image", image["url"], image.get("detail"))
            case {"type": "file", "file": dict(file)}:
                return self.costs.media("", str(file.get("file_data") or ""))
            case {"type": "input_audio", "input_audio": {"data": str(data)}}:
                return self.costs.media("audio", data)
            case {"type": "video_url", "video_url": {"url": str(url)}}:
                return self.costs.media("video", url)
        return self.costs.json(part)

    def _count_tools(self) -> int:
        """The cookbook's formula, which covers flat parameters. Anything deeper is counted as JSON."""
        count = self.counter.count
        tokens = 12 if self.tools else 0
        for tool in self.tools:
            function = tool["function"]
            tokens += 10 if self.model.tokenizer == "cl100k_base" else 7
            tokens += count(f"{function['name']}:{(function.get('description') or '').removesuffix('.')}")
            schema = function.get("parameters") or {}
            properties = schema.get("properties")
            if isinstance(properties, dict) and properties:
                tokens += 3 + sum(self._count_property(name, value) for name, value in properties.items())
            tokens += self._count_rest(schema, ("type", "properties", "required", "additionalProperties"))
        return tokens

    def _count_property(self, name: str, schema: Any) -> int:
        count = self.counter.count
        schema = schema if isinstance(schema, dict) else {}
        tokens = 3 + count(f"{name}:{schema.get('type', '')}:{str(schema.get('description', '')).removesuffix('.')}")
        if isinstance(schema.get("enum"), list):
            tokens += sum(3 + count(str(option)) for option in schema["enum"]) - 3
        return tokens + self._count_rest(schema, ("type", "description", "enum"))

    def _count_rest(self, schema: dict[str, Any], counted: tuple[str, ...]) -> int:
        rest = {key: value for key, value in schema.items() if key not in counted}
        return self.counter.count(dumps(rest).decode()) if rest else 0


def read_part(part: Part) -> Part:
    """A content part, with the other spellings of text and images made the usual ones."""
    match part:
        case {"type": "image_url", "image_url": str(url)}:
            return image_part(url)
        case {"type": "refusal", "refusal": text} | {"type": "input_text" | "output_text", "text": str(text)}:
            return text_part(text)
    return part


def _calls(fields: dict[str, Any]) -> tuple[ToolCall, ...]:
    if plugins := fields.get("tools"):
        return tuple(
            ToolCall(
                plugin.get("id") or "",
                f"{plugin['identifier']}.{plugin['apiName']}",
                arguments_text(plugin.get("arguments")),
                plugin=plugin,
            )
            for plugin in plugins
        )
    return tuple(
        ToolCall(
            call.get("id") or "",
            call["function"]["name"],
            arguments_text(call["function"].get("arguments")),
            {"extra_content": call["extra_content"]} if call.get("extra_content") else {},
        )
        for call in fields.get("tool_calls") or ()
    )


def _name_of(message: Message) -> str | None:
    return _NOT_IN_NAMES.sub("_", message.name)[:64] if message.name and message.role != "tool" else None


def _nine_characters(call_id: str) -> str:
    """Mistral accepts no other form of id."""
    return call_id if len(call_id) == 9 and call_id.isalnum() else hashlib.sha256(call_id.encode()).hexdigest()[:9]
