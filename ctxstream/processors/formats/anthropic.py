"""Anthropic's Messages format. Neighbours of one role are left apart: the API merges them itself."""

from collections.abc import Sequence
from typing import Any

import orjson

from ctxstream.processors.formats.base import Format, JsonObject, Layout, join_request, omitted
from ctxstream.processors.formats.openai import OpenAIChat, read_part
from ctxstream.processors.messages.json_text import dumps, loads
from ctxstream.processors.messages.markup import element, quoted
from ctxstream.processors.messages.message import (
    CALL_SLOT,
    SYSTEM_ROLES,
    THINKING_TYPES,
    Message,
    Origin,
    Part,
    ToolCall,
    arguments_text,
    image_part,
    is_blank,
    text_part,
)
from ctxstream.processors.settings.session import SessionConfig

DEFAULT_MAX_TOKENS = 4096
PER_MESSAGE = PER_BLOCK = REPLY_PRIMER = 3

_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_OWN_BLOCKS = ("tool_use", "tool_result", "image", "document")
_USER_BLOCKS = ("image", "document", "search_result", "container_upload")
_SERVER_TOOL_BLOCKS = ("_tool_use", "_tool_result")
_BREAKPOINT = {"cache_control": {"type": "ephemeral"}}


class Anthropic(Format):
    """Reads a message that mixes in OpenAI's fields too."""

    binds_reasoning = True

    @classmethod
    def recognizes(cls, fields: JsonObject) -> bool:
        content = fields.get("content")
        return type(content) is list and any(type(one) is dict and one.get("type") in _OWN_BLOCKS for one in content)

    @classmethod
    def read(cls, fields: JsonObject, origin: Origin) -> list[Message]:
        [message] = OpenAIChat.read(fields, origin)
        blocks = message.parts
        results = [_read_result(block, origin) for block in blocks if block["type"] == "tool_result"]
        parts = [_read_block(block) for block in blocks if block["type"] != "tool_result"]
        uses = [block for block in blocks if block["type"] == "tool_use"]
        if uses and message.role == "assistant":
            calls = tuple(ToolCall(use["id"], use["name"], arguments_text(use.get("input"))) for use in uses)
            while parts and parts[-1]["type"] == CALL_SLOT:
                parts.pop()
            message = message._replace(content=parts or None, tool_calls=message.tool_calls or calls)
        else:
            message = message._replace(content=parts)
        return results if results and not parts and not message.tool_calls else [*results, message]

    def __init__(self, settings: SessionConfig) -> None:
        super().__init__(settings)
        as_json = dumps([_tool(tool["function"]) for tool in self.tools]) if self.tools else b""
        self.tools_json = as_json and b'"tools":%b,' % as_json
        self.overhead = self.counter.scaled(REPLY_PRIMER + self.counter.count(as_json.decode()))

    def refuses_stale_reasoning(self, settings: SessionConfig) -> bool:
        binding = _thinking(settings).get("block_binding")
        return not (isinstance(binding, dict) and binding.get("prefix_mismatch_behavior") == "drop_block")

    def render_head(self, messages: Sequence[Message]) -> list[JsonObject]:
        return [text_part(message.text) for message in messages if not is_blank(message.text)]

    def render(self, messages: Sequence[Message]) -> list[JsonObject]:
        items: list[JsonObject] = []
        for message in messages:
            role, blocks = "user", self._blocks(message)
            if message.role == "assistant":
                role = "assistant"
            elif message.role == "tool":
                result = {"type": "tool_result", "tool_use_id": message.tool_call_id, "content": blocks}
                if isinstance(message.content, str):
                    result["content"] = message.content
                blocks = [result | {"is_error": True} if message.failed else result]
            elif message.role in SYSTEM_ROLES and blocks:
                # Moving it into `system` would forfeit the prompt cache and every thinking block.
                blocks = [text_part(element("system", quoted(message.text)))]
            if items and items[-1]["role"] == role:
                items[-1]["content"] += blocks
            elif any(block["type"] not in THINKING_TYPES for block in blocks):
                items.append({"role": role, "content": blocks})
        return items

    def count(self, item: JsonObject) -> int:
        if "role" not in item:
            return PER_MESSAGE + 1 + self._count_block(item)
        content = item["content"]
        blocks = [text_part(content)] if isinstance(content, str) else content
        return PER_MESSAGE + 1 + sum(map(self._count_block, blocks))

    def request(self, layout: Layout, settings: SessionConfig) -> bytes:
        head, bodies, turn_start = layout
        fields = {"model": settings.model, "max_tokens": settings.max_output_tokens or DEFAULT_MAX_TOKENS}
        fields |= settings.request_params
        if _thinking(settings).get("type") == "enabled" and _turn_lacks_thinking(bodies[turn_start:]):
            # Manual thinking refuses a running turn without its block, which compaction may have made stale.
            fields["thinking"] = {"type": "disabled"}
        if settings.cache_breakpoints:
            # The end of the previous turn is as far as the next turn's request is sure to match this one.
            for index in {turn_start - 1, len(bodies) - 1} - {-1}:
                bodies[index] = _with_breakpoint(bodies[index])
            head = head and head[:-1] + b"," + dumps(_BREAKPOINT)[1:]
        return join_request(fields, self.tools_json + (head and b'"system":[%b],' % head), bodies)

    def _blocks(self, message: Message) -> list[Part]:
        calls = [_tool_use(call) for call in reversed(message.tool_calls)]
        blocks = []
        for part in message.parts:
            if part["type"] == CALL_SLOT:
                blocks += [calls.pop()] if calls else []
            elif block := self._block(part, message.role):
                blocks.append(block)
        return blocks + calls[::-1]

    def _block(self, part: Part, role: str) -> Part | None:
        kind = part["type"]
        from_model = role == "assistant"
        match part:
            case {"type": "text", "text": text}:
                citations = {"citations": part["citations"]} if part.get("citations") else {}
                return None if is_blank(text) else text_part(text) | citations
            case {"type": "thinking", "thinking": thinking}:
                signed = from_model and part.get("signature")
                return {"type": kind, "thinking": thinking, "signature": part["signature"]} if signed else None
            case {"type": "redacted_thinking", "data": data}:
                return {"type": kind, "data": data} if from_model else None
            case {"type": "image_url", "image_url": {"url": url}} if not from_model:
                if (source := _source(url)) and source.get("media_type", _IMAGE_TYPES[0]) in _IMAGE_TYPES:
                    return {"type": "image", "source": source}
            case {"type": "file", "file": {"file_data": str(url)}} if not from_model:
                if (source := _source(url)) and source.get("media_type") == "application/pdf":
                    return {"type": "document", "source": source}
        if kind.endswith(_SERVER_TOOL_BLOCKS) if from_model else kind in _USER_BLOCKS:
            return {name: value for name, value in part.items() if name != "cache_control" and value is not None}
        return omitted(part, self.settings)

    def _count_block(self, block: Part) -> int:
        count, count_cached = self.counter.count, self.counter.count_cached
        match block:
            case {"type": "text", "text": text}:
                return count(text) + (self.costs.json(block["citations"]) if "citations" in block else 0)
            case {"type": "thinking" | "redacted_thinking"}:
                return self.costs.reasoning(block.get("thinking", ""), str(block.get("signature") or block.get("data")))
            case {"type": "tool_use", "id": call_id, "name": name, "input": arguments}:
                return PER_BLOCK + count_cached(call_id) + count_cached(name) + count(dumps(arguments).decode())
            case {"type": "tool_result", "tool_use_id": call_id, "content": content}:
                inner = count(content) if isinstance(content, str) else sum(map(self._count_block, content))
                return PER_BLOCK + count_cached(call_id) + inner
            case {"type": "image", "source": dict(source)}:
                return self.costs.media("image", str(source.get("data", "")))
            case {"type": "document", "source": {"type": "url" | "file"}}:
                return self.costs.media("", None)
        return self.costs.json(block)


def _read_result(block: Part, origin: Origin) -> Message:
    content = block.get("content")
    if isinstance(content, list):
        content = [_read_block(part) for part in content]
    extra = {"is_error": True} if block.get("is_error") else {}
    return Message("tool", content, (), block["tool_use_id"], None, extra, origin._replace(kind="tool"))


def _read_block(block: Part) -> Part:
    match block:
        case {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}:
            return image_part(f"data:{media_type};base64,{data}")
        case {"type": "image", "source": {"url": url}}:
            return image_part(url)
        case {"type": "document", "source": {"type": "text", "data": text}}:
            return text_part(f"{block['title']}\n{text}" if block.get("title") else text)
    return read_part(block)


def _thinking(settings: SessionConfig) -> dict[str, Any]:
    thinking = settings.request_params.get("thinking")
    return thinking if isinstance(thinking, dict) else {}


def _turn_lacks_thinking(bodies: list[bytes]) -> bool:
    first_step = next((body for body in bodies if body.startswith(b'{"role":"assistant"')), None)
    if first_step is None:
        return False
    return loads(b"[%b]" % first_step)[0]["content"][0]["type"] not in THINKING_TYPES


def _with_breakpoint(body: bytes) -> bytes:
    items = loads(b"[%b]" % body)
    last = next(block for block in reversed(items[-1]["content"]) if block["type"] not in THINKING_TYPES)
    last.update(_BREAKPOINT)
    return dumps(items)[1:-1]


def _tool(function: dict[str, Any]) -> dict[str, Any]:
    described = {name: function[name] for name in ("name", "description", "strict") if function.get(name)}
    return described | {"input_schema": {"type": "object", **(function.get("parameters") or {"properties": {}})}}


def _tool_use(call: ToolCall) -> Part:
    try:
        arguments = loads(call.arguments.strip() or "{}")
        dumps([[[[[[arguments]]]]]])  # Writing allows less depth than reading, and the request adds some.
    except (orjson.JSONDecodeError, orjson.JSONEncodeError):
        arguments = None
    as_object = arguments if isinstance(arguments, dict) else {"raw_arguments": call.arguments}
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": as_object}


def _source(url: str) -> dict[str, str] | None:
    if not url.startswith("data:"):
        return {"type": "url", "url": url}
    header, _, data = url.partition(",")
    media_type = header.removeprefix("data:").partition(";")[0].lower().replace("image/jpg", "image/jpeg")
    return {"type": "base64", "media_type": media_type, "data": data} if header.endswith(";base64") else None
