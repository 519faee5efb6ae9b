"""Read a stored message, in whichever format it came, into `Message`s."""

from datetime import UTC, datetime
from typing import Any

import orjson

from ctxstream.processors.messages.message import CALL_SLOT, Content, Message, Origin, Part, ToolCall, text_part
from ctxstream.processors.messages.stored import StoredMessage

_READ_HERE = {"role", "content", "name", "tool_calls", "tools", "tool_call_id", "id", "created_at", "pinned"}
_LATEST_SECONDS = 1e11  # Larger times are in milliseconds.


def read(stored: StoredMessage) -> list[Message]:
    """Usually one message. Anthropic's user message yields one for each tool result, and one for the rest."""
    fields = orjson.loads(stored.body)
    at = _created_at(fields["created_at"], stored.at) if "created_at" in fields else stored.at
    origin = Origin(stored.kind, stored.position, stored.id, at, stored.pinned)
    role, content = fields["role"], fields.get("content")
    if len(fields) == 2 and type(content) is str and role != "tool":
        return [Message(role, content, (), None, None, {}, origin)]
    message = Message(
        role,
        content,
        _calls(fields) if role == "assistant" else (),
        (fields.get("tool_call_id") or "") if role == "tool" else None,
        fields.get("name"),
        {name: value for name, value in fields.items() if name not in _READ_HERE and value is not None},
        origin,
    )
    return _split_blocks(message, content) if isinstance(content, list) else [message]


def _calls(fields: dict[str, Any]) -> tuple[ToolCall, ...]:
    if plugins := fields.get("tools"):
        return tuple(
            ToolCall(
                plugin.get("id") or "",
                f"{plugin['identifier']}.{plugin['apiName']}",
                _arguments(plugin.get("arguments")),
                plugin=plugin,
            )
            for plugin in plugins
        )
    return tuple(
        ToolCall(
            call.get("id") or "",
            call["function"]["name"],
            _arguments(call["function"].get("arguments")),
            {"extra_content": call["extra_content"]} if call.get("extra_content") else {},
        )
        for call in fields.get("tool_calls") or ()
    )


def _arguments(value: object) -> str:
    return value if isinstance(value, str) else orjson.dumps({} if value is None else value).decode()


def _split_blocks(message: Message, blocks: list[Part]) -> list[Message]:
    results = [_result(block, message.origin) for block in blocks if block["type"] == "tool_result"]
    parts = [_part(block) for block in blocks if block["type"] != "tool_result"]
    uses = [block for block in blocks if block["type"] == "tool_use"]
    if uses and message.role == "assistant":
        calls = tuple(ToolCall(use["id"], use["name"], _arguments(use.get("input"))) for use in uses)
        while parts and parts[-1]["type"] == CALL_SLOT:
            parts.pop()
        message = message._replace(content=parts or None, tool_calls=message.tool_calls or calls)
    else:
        message = message._replace(content=parts)
    return results if results and not parts and not message.tool_calls else [*results, message]


def _result(block: Part, origin: Origin) -> Message:
    content: Content = block.get("content")
    if isinstance(content, list):
        content = [_part(part) for part in content]
    extra = {"is_error": True} if block.get("is_error") else {}
    return Message("tool", content, (), block["tool_use_id"], None, extra, origin._replace(kind="tool"))


def _part(block: Part) -> Part:
    match block:
        case {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}:
            return _image(f"data:{media_type};base64,{data}")
        case {"type": "image", "source": {"url": url}} | {"type": "image_url", "image_url": str(url)}:
            return _image(url)
        case {"type": "refusal", "refusal": text} | {"type": "input_text" | "output_text", "text": str(text)}:
            return text_part(text)
        case {"type": "document", "source": {"type": "text", "data": text}}:
            return text_part(f"{block['title']}\n{text}" if block.get("title") else text)
    return block


def _image(url: str) -> Part:
    return {"type": "image_url", "image_url": {"url": url}}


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
