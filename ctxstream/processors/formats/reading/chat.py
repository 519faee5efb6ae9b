"""Read Chat Completions' and Anthropic's messages, which may mix, and the fields that LobeChat stores."""

from typing import Any

from ctxstream.processors.formats.reading.fields import Fields, Unreadable, made_up_id, objects_in, rest, with_native
from ctxstream.processors.messages.message import (
    CALL_SLOT,
    PAUSED,
    THINKING_TYPES,
    Message,
    Origin,
    Part,
    ToolCall,
    arguments_text,
    image_part,
    text_part,
)
from ctxstream.processors.messages.schema import MessageShape

_ONLY_TEXT = {"role", "content", "name", "id", "created_at", "pinned"}
_READ_HERE = _ONLY_TEXT | {"tool_calls", "tools", "tool_call_id", "function_call"}
_PLAIN = _READ_HERE - {"tools", "function_call"}
_OWN_PARTS = ("image_url", "input_audio", "file", "video_url", "refusal")
_SAY_SOMETHING = {"content", "tool_calls", "tools", "function_call", "audio", "refusal", "reasoning_content"}
_SAY_SOMETHING |= {"reasoning", "imageList", "videoList", "fileList", "output_config"}


def is_openai(fields: Fields) -> bool:
    """Say whether a message has something that Anthropic's lack."""
    has_own_part = any(part.get("type") in _OWN_PARTS for part in objects_in(fields.get("content")))
    return has_own_part or fields.get("role") == "tool" or bool(fields.get("tool_calls"))


def is_plain(fields: Any) -> bool:
    """Say whether a message has only text and function calls. Most do, and no other format need look at those."""
    if type(fields) is not dict or not _PLAIN.issuperset(fields) or "role" not in fields:
        return False
    is_text = type(fields.get("content")) is not list and fields["role"] != "function"
    return is_text and ("tool_calls" not in fields or not has_rare_calls(fields))


def has_rare_calls(fields: Fields) -> bool:
    """Say whether a message holds a custom or a legacy call, or a legacy result."""
    is_legacy = fields.get("role") == "function" or bool(fields.get("function_call"))
    return is_legacy or any(not call.get("function") for call in objects_in(fields.get("tool_calls")))


def refuse_misplaced_content(fields: Fields) -> None:
    """A message whose words are under some other name would reach the model empty."""
    if _SAY_SOMETHING.isdisjoint(fields):
        for name, value in fields.items():
            if name not in MessageShape.__annotations__ and value and isinstance(value, str | list | dict):
                raise Unreadable("content", f"missing, and no known format has `{name[:100]}` in its place")


def read_openai(fields: Fields, origin: Origin) -> list[Message]:
    """Read a message that has been checked against `MessageShape`."""
    role, content = fields["role"], fields.get("content")
    if role == "function":
        role, origin = "tool", origin._replace(kind="tool")
    elif type(content) is str and role != "tool" and _ONLY_TEXT.issuperset(fields):
        return [Message(role, content, (), None, fields.get("name"), {}, origin)]
    content = list(map(read_part, content)) if isinstance(content, list) else content
    calls = _calls(fields, origin) if role == "assistant" else ()
    call_id = (fields.get("tool_call_id") or "") if role == "tool" else None
    extra = {name: value for name, value in fields.items() if name not in _READ_HERE and value is not None}
    return [Message(role, content, calls, call_id, fields.get("name"), extra, origin)]


def read_part(part: Part) -> Part:
    """Read a content part, with the other spellings of text and images made the usual ones."""
    match part:
        case {"type": "image_url", "image_url": str(url)}:
            return part | {"image_url": {"url": url}}
        case {"type": "refusal", "refusal": text}:
            return with_native(text_part(text), "openai", {"type": "refusal"})
        case {"type": "input_text" | "output_text", "text": str(text)}:
            return text_part(text)
    return part


def _calls(fields: Fields, origin: Origin) -> tuple[ToolCall, ...]:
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
    if not fields.get("tool_calls") and (legacy := fields.get("function_call")):
        return (_call({"id": made_up_id(origin, 0), "function": legacy}),)
    return tuple(map(_call, fields.get("tool_calls") or ()))


def _call(call: dict[str, Any]) -> ToolCall:
    call_id = call.get("id") or ""
    if not (function := call.get("function")):
        return ToolCall(call_id, call["custom"]["name"], call["custom"].get("input") or "", is_custom=True)
    extra = {"extra_content": call["extra_content"]} if call.get("extra_content") else {}
    return ToolCall(call_id, function["name"], arguments_text(function.get("arguments")), extra)


_OWN_BLOCKS = {
    *THINKING_TYPES,
    "image",
    "document",
    "search_result",
    "compaction",
    "container_upload",
    "tool_reference",
    "tool_addition",
    "tool_removal",
}
_IN_EITHER = ("text", "input_text", "output_text")


def is_own_block(block: Fields) -> bool:
    """Say whether a block is of a type that only Anthropic is known to have."""
    kind = str(block.get("type"))
    return kind in _OWN_BLOCKS or kind.endswith(("tool_use", "tool_result"))


def system_options(fields: Fields) -> Fields:
    """Return the fields that only a system message within Anthropic's `messages` can have."""
    is_system = fields.get("role") == "system"
    return {name: fields[name] for name in ("clear_at", "output_config") if fields.get(name)} if is_system else {}


def is_anthropic(fields: Fields) -> bool:
    """A model's answer with blocks of a new type is taken to be Anthropic's."""
    blocks = list(objects_in(fields.get("content")))
    if any(is_own_block(block) or block.get("citations") for block in blocks):
        return True
    is_answer = fields.get("role") == "assistant" and not is_openai(fields)
    return is_answer and ("stop_reason" in fields or any(block.get("type") not in _IN_EITHER for block in blocks))


def read(fields: Fields, origin: Origin) -> list[Message]:
    """Read a message that has been checked against `MessageShape`."""
    [message] = read_openai(fields, origin)
    if options := system_options(fields):
        message = message._replace(native={"anthropic": options})
    if not isinstance(message.content, list):
        return [message]
    blocks = list(map(read_block, message.content))
    results = [_result(block, origin) for block in blocks if block["type"] == "tool_result"]
    parts = [block for block in blocks if block["type"] != "tool_result"]
    uses = [block for block in blocks if block["type"] == "tool_use"]
    if uses and message.role == "assistant":
        while parts and parts[-1]["type"] == CALL_SLOT:
            parts.pop()
        message = message._replace(content=parts or None, tool_calls=message.tool_calls or tuple(map(_use, uses)))
    else:
        message = message._replace(content=parts)
    if fields.get("stop_reason") == "pause_turn":
        message = message._replace(native={PAUSED: True})
    return results if results and not parts and not message.tool_calls else [*results, message]


def read_block(block: Part) -> Part:
    if not isinstance(block.get("cache_control"), dict | None):  # It marks nothing, and the API would refuse it.
        block = rest(block, "cache_control")
    match block:
        case {"type": "image", "source": {"type": "base64", "media_type": str(media_type), "data": str(data)}}:
            return image_part(f"data:{media_type};base64,{data}") | rest(block, "type", "source")
        case {"type": "image", "source": {"url": str(url)}}:
            return image_part(url) | rest(block, "type", "source")
    return read_part(block)


def _use(use: Part) -> ToolCall:
    native = {"anthropic": own} if (own := rest(use, "type", "id", "name", "input")) else {}
    return ToolCall(use["id"], use["name"], arguments_text(use.get("input")), native=native)


def _result(block: Part, origin: Origin) -> Message:
    content = block.get("content")
    if isinstance(content, list):
        content = list(map(read_block, content))
    extra = {"is_error": True} if block.get("is_error") or block.get("status") == "failed" else {}
    native = {"anthropic": rest(block, "type", "tool_use_id", "content")}
    return Message("tool", content, (), block["tool_use_id"], None, extra, origin._replace(kind="tool"), native)
