"""Read Chat Completions' and Anthropic's messages, which may mix, and the fields that LobeChat stores.

`MessageShape` checks them, so the functions that read take their shape for granted.
"""

from typing import Any

from ctxstream.processors.formats.reading import pieces
from ctxstream.processors.formats.reading.fields import Unreadable, objects_in, rest
from ctxstream.processors.messages.json_text import JsonObject
from ctxstream.processors.messages.message import PAUSED, Message, Origin, ToolCall
from ctxstream.processors.messages.parts import CALL_SLOT, Part, image_part, text_part
from ctxstream.processors.messages.schema import MessageShape

_PLAIN = {"role", "content", "name", "id", "created_at", "pinned", "tool_calls", "tool_call_id"}
_READ_HERE = _PLAIN | {"tools", "function_call"}
_SAY_SOMETHING = {"content", "tool_calls", "tools", "function_call", "audio", "refusal", "reasoning_content"}
_SAY_SOMETHING |= {"reasoning", "imageList", "videoList", "fileList", "output_config"}
_OPENAI_PARTS = ("image_url", "input_audio", "file", "video_url", "refusal")
_ANTHROPIC_BLOCKS = {"thinking", "redacted_thinking", "image", "document", "search_result", "compaction"}
_ANTHROPIC_BLOCKS |= {"container_upload", "tool_reference", "tool_addition", "tool_removal"}
_IN_EITHER = ("text", "input_text", "output_text")
_SYSTEM_OPTIONS = ("clear_at", "output_config")
"""Only a system message within Anthropic's `messages` has these."""


def is_plain(fields: Any) -> bool:
    """Say whether a message has only text and function calls. Most do, and no other format need look at those."""
    if type(fields) is not dict or not _PLAIN.issuperset(fields) or type(fields.get("content")) is list:
        return False
    return fields.get("role", "function") != "function" and not ("tool_calls" in fields and has_rare_calls(fields))


def has_rare_calls(fields: JsonObject) -> bool:
    """Say whether a message holds a custom or a legacy call, or a legacy result."""
    is_legacy = fields.get("role") == "function" or bool(fields.get("function_call"))
    return is_legacy or any(not call.get("function") for call in objects_in(fields.get("tool_calls")))


def is_anthropic_block(block: JsonObject) -> bool:
    """Say whether a block is of a type that only Anthropic is known to have."""
    kind = str(block.get("type"))
    return kind in _ANTHROPIC_BLOCKS or kind.endswith(("tool_use", "tool_result"))


def format_of(fields: JsonObject) -> str | None:
    """Tell the two formats apart. A model's answer with blocks of a new type is taken to be Anthropic's."""
    blocks, role = list(objects_in(fields.get("content"))), fields.get("role")
    if any(is_anthropic_block(block) or block.get("citations") for block in blocks):
        return "anthropic"
    if role == "tool" or fields.get("tool_calls") or any(block.get("type") in _OPENAI_PARTS for block in blocks):
        return "openai"
    is_new = "stop_reason" in fields or any(block.get("type") not in _IN_EITHER for block in blocks)
    return "anthropic" if is_new and role == "assistant" else None


def refuse_misplaced_content(fields: JsonObject) -> None:
    """Raise `Unreadable` for a message whose words are under some other name, since it would reach the model empty."""
    if _SAY_SOMETHING.isdisjoint(fields):
        for name, value in fields.items():
            if name not in MessageShape.__annotations__ and value and isinstance(value, str | list | dict):
                raise Unreadable("content", f"missing, and no known format has `{name[:100]}` in its place")


def read(fields: JsonObject, origin: Origin, format: str | None) -> list[Message]:
    role, content = fields["role"], fields.get("content")
    extra = {} if _READ_HERE.issuperset(fields) else rest(fields, *_READ_HERE)
    if role in ("tool", "function"):
        origin = origin if role == "tool" else origin.replace(kind="tool")
        message = Message("tool", content, (), fields.get("tool_call_id") or "", fields.get("name"), extra, origin)
    else:
        calls = _calls(fields, origin) if role == "assistant" else ()
        message = Message(role, content, calls, None, fields.get("name"), extra, origin)
    if role == "system" and (options := {name: extra[name] for name in _SYSTEM_OPTIONS if extra.get(name)}):
        message = message.replace(native={"anthropic": options})
    elif type(content) is not list:
        return [message]
    messages = _with_blocks(message, content) if type(content) is list else [message]
    # Their parts look alike, so the message says whose they are.
    format = format or format_of(fields)
    return [one.replace(native={format: {}, **one.native}) for one in messages] if format else messages


def read_block(block: Part) -> Part:
    """Read a content part, with the other spellings of text and images made the usual ones."""
    if not isinstance(block.get("cache_control"), dict | None):  # It marks nothing, and the API would refuse it.
        block = rest(block, "cache_control")
    match block["type"], block:
        case "image", {"source": {"type": "base64", "media_type": str(media_type), "data": str(data)}}:
            return image_part(f"data:{media_type};base64,{data}") | rest(block, "type", "source")
        case "image", {"source": {"url": str(url)}}:
            return image_part(url) | rest(block, "type", "source")
        case "image_url", {"image_url": str(url)}:
            return block | {"image_url": {"url": url}}
        case "refusal", {"refusal": text}:
            return pieces.with_native(text_part(text), "openai", {"type": "refusal"})
        case "input_text" | "output_text", {"text": str(text)}:
            return text_part(text)
    return block


def _with_blocks(message: Message, content: list[Part]) -> list[Message]:
    """Return a message for each result among the blocks, and then the message itself with the rest."""
    blocks = list(map(read_block, content))
    results = [_result(block, message.origin) for block in blocks if block["type"] == "tool_result"]
    parts = [block for block in blocks if block["type"] != "tool_result"]
    message = message.replace(content=parts)
    if message.role == "assistant" and (uses := [block for block in blocks if block["type"] == CALL_SLOT]):
        while parts and parts[-1]["type"] == CALL_SLOT:
            parts.pop()
        message = message.replace(content=parts or None, tool_calls=message.tool_calls or tuple(map(_use, uses)))
    if message.extra.get("stop_reason") == "pause_turn":
        message = message.replace(native={PAUSED: True})
    return results if results and not parts and not message.tool_calls else [*results, message]


def _calls(fields: JsonObject, origin: Origin) -> tuple[ToolCall, ...]:
    if plugins := fields.get("tools"):
        return tuple(map(_plugin_call, plugins))
    if calls := fields.get("tool_calls"):
        return tuple(map(_call, calls))
    legacy = fields.get("function_call")
    return (_call({"id": pieces.made_up_id(origin, 0), "function": legacy}),) if legacy else ()


def _call(call: JsonObject) -> ToolCall:
    if not (function := call.get("function")):
        return ToolCall(call.get("id") or "", call["custom"]["name"], call["custom"].get("input") or "", is_custom=True)
    made = pieces.call(call.get("id"), function["name"], function.get("arguments"))
    return made.replace(extra={"extra_content": call["extra_content"]}) if call.get("extra_content") else made


def _plugin_call(plugin: JsonObject) -> ToolCall:
    name = f"{plugin['identifier']}.{plugin['apiName']}"
    return pieces.call(plugin.get("id"), name, plugin.get("arguments")).replace(plugin=plugin)


def _use(use: Part) -> ToolCall:
    made, own = pieces.call(use["id"], use["name"], use.get("input")), rest(use, "type", "id", "name", "input")
    return made.replace(native={"anthropic": own}) if own else made


def _result(block: Part, origin: Origin) -> Message:
    content = block.get("content")
    if isinstance(content, list):
        content = list(map(read_block, content))
    extra = {"is_error": True} if block.get("is_error") or block.get("status") == "failed" else {}
    native = {"anthropic": rest(block, "type", "tool_use_id", "content")}
    return Message("tool", content, (), block["tool_use_id"], None, extra, origin.replace(kind="tool"), native)
