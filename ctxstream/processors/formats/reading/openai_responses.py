"""Read the items of OpenAI's Responses API, one at a time or as a whole response."""

from typing import Any

from ctxstream.processors.formats.reading import pieces
from ctxstream.processors.formats.reading.fields import Fields, Unreadable, as_text, lookup, objects_in, rest
from ctxstream.processors.formats.reading.pieces import opaque, with_native
from ctxstream.processors.messages.message import ITEMS, Content, Message, Origin, ToolCall
from ctxstream.processors.messages.parts import NATIVE, Media, Part, image_part, text_part

NAME = "openai_responses"
ITEM = "$item"
"""Among a text's native fields: those of the assistant's message that it is in."""
CUSTOM = "$custom"
"""Among a result's native fields: it answers a custom tool. A late result has no call beside it to say so."""
PAIRS = {
    "computer_call": "computer_call_output",
    "shell_call": "shell_call_output",
    "local_shell_call": "local_shell_call_output",
    "apply_patch_call": "apply_patch_call_output",
    "tool_search_call": "tool_search_output",
    "mcp_approval_request": "mcp_approval_response",
}
"""The calls other than to functions that the application answers, each with the type of its answer."""
PAIRED_BY = {"mcp_approval_request": "id", "mcp_approval_response": "approval_request_id"}
PAIRED_BY |= {"local_shell_call_output": "id"}
"""The field that pairs them, where it is not `call_id`."""

_OURS = ("pinned", "created_at")
_ENVELOPE = ("type", "id", "call_id", "status", "approval_request_id", "acknowledged_safety_checks")
_OWN_PARTS = ("input_text", "input_image", "input_file", "output_text")
_LASTING = ("configuration_update", "additional_tools")
_KINDS = {"image_generation_call": "image", "input_image": "image", "input_file": "file", "input_audio": "audio"}
_MAY_BE_NULL = ("code", "outputs", "result")
_ID_PREFIXES = {"message": "msg", "function_call": "fc", "custom_tool_call": "ctc"}
_PLACEHOLDER_ID = "__fake_id__"  # The Agents SDK gives it to every item from another API.


def recognizes(fields: Fields) -> bool:
    kind, content = fields.get("type"), fields.get("content")
    if "role" not in fields:
        is_known = kind in ("reasoning", "compaction", "compaction_trigger", *_LASTING)
        is_paired = isinstance(kind, str) and (bool({"id", "call_id"} & fields.keys()) or kind in PAIRS.values())
        return is_known or is_paired or str(kind).endswith(("_call", "_output")) or fields.get("object") == "response"
    if fields["role"] == "tool" or fields.get("tool_calls"):
        return False
    is_item = kind in _LASTING or "phase" in fields or (kind == "message" and isinstance(content, str))
    is_refusal = kind == "message" and any(part.get("type") == "refusal" for part in objects_in(content))
    return is_item or is_refusal or any(part.get("type") in _OWN_PARTS for part in objects_in(content))


def id_of(fields: Fields) -> str | None:
    """Return the item's id, unless that names something else."""
    is_own = fields.get("type") not in ("item_reference", "local_shell_call_output")
    return fields.get("id") if is_own and fields.get("id") != _PLACEHOLDER_ID else None


def read(fields: Fields, origin: Origin) -> list[Message]:
    if fields.get("object") != "response":
        return [_item(fields, origin)]
    items = fields.each("output", lambda item: _item(item, origin))
    steps = [item.replace(origin=item.origin.replace(step=step)) for step, item in enumerate(items)]
    return steps or pieces.messages("assistant", (), origin)


def _item(fields: Fields, origin: Origin) -> Message:
    kind = fields.optional("type", str) or "message"
    item = Fields({name: value for name, value in fields.items() if name in _MAY_BE_NULL} | rest(fields, *_OURS))
    item_id = fields.optional("id", str) or ""
    if item_id == _PLACEHOLDER_ID or not item_id.startswith(_ID_PREFIXES.get(kind, "")):
        item.pop("id", None)  # The API refuses an id that it did not give.
    piece: Part | ToolCall | Message
    if kind == "message":
        return _message(item, origin)
    if kind in ("function_call", "custom_tool_call"):
        payload, is_custom = ("arguments", False) if kind == "function_call" else ("input", True)
        own = {NAME: rest(item, "type", "call_id", "name", payload)}
        call = item.need("call_id", str), item.need("name", str), item.need(payload, str)
        piece = ToolCall(*call, is_custom=is_custom, native=own)
    elif kind in ("function_call_output", "custom_tool_call_output"):
        own = {NAME: rest(item, "type", "call_id", "output") | ({CUSTOM: True} if kind.startswith("custom") else {})}
        piece = pieces.result(item.optional("call_id", str), _output(item), item.optional("name", str), native=own)
    elif kind in PAIRS and item.get("execution") != "server":
        call_id = item.need(PAIRED_BY.get(kind, "call_id"), str)
        piece = ToolCall(call_id, kind.removesuffix("_call"), as_text(rest(item, *_ENVELOPE)), native=_envelope(item))
    elif kind in PAIRS.values() and item.get("execution") != "server":
        url = item.optional("output.image_url", str)
        content: Content = [image_part(url)] if url else as_text(rest(item, *_ENVELOPE))
        call_id = item.need(PAIRED_BY.get(kind, "call_id"), str)
        piece = pieces.result(call_id, content, failed=item.get("status") == "failed", native=_envelope(item))
    elif kind in _LASTING:
        # They bear on all that follows, so they outlast compaction.
        return Message("developer", [opaque(NAME, kind, item)], origin=origin.replace(kind="developer", pinned=True))
    elif kind == "compaction_trigger":
        return Message("user", [opaque(NAME, kind, item)], origin=origin.replace(kind="user"))
    else:
        piece = pieces.reasoning_item(item) if kind == "reasoning" else opaque(NAME, _KINDS.get(kind, kind), item)
    return pieces.messages("assistant", [piece], origin, native={ITEMS: ((kind, item.get("id")),)})[0]


def _envelope(item: Fields) -> dict[str, Any]:
    return {NAME: {name: item[name] for name in _ENVELOPE if name in item}}


def _message(item: Fields, origin: Origin) -> Message:
    role, own = item.role("user", "assistant", "system", "developer"), rest(item, "role", "content")
    parts = item.content(_part)
    if role != "assistant":
        content = item["content"] if isinstance(item["content"], str) else parts
        return Message(role, content, origin=pieces.origin_for(role, origin), native={NAME: own})
    parts = [part | {NATIVE: {NAME: (lookup(part, f"{NATIVE}.{NAME}") or {}) | {ITEM: own}}} for part in parts]
    return Message(role, parts, origin=pieces.origin_for(role, origin), native={ITEMS: (("message", own.get("id")),)})


def _output(item: Fields) -> Content:
    if isinstance(output := item.get("output"), list):
        return item.each("output", _part)
    if output is None:
        raise Unreadable("output", "must be a string or a list")
    return [_part(Fields(output))] if lookup(output, "type") in _OWN_PARTS else as_text(output)


def _part(part: Fields) -> Part:
    match kind := part.need("type", str):
        case "input_text" | "output_text" | "text" | "refusal":
            payload = "refusal" if kind == "refusal" else "text"
            return with_native(text_part(part.need(payload, str)), NAME, rest(part, payload))
        case "input_image" if url := part.optional("image_url", str):
            image = {"type": "image_url", "image_url": rest({"url": url, "detail": part.get("detail")})}
            return with_native(image, NAME, rest(part, "image_url", "detail"))
        case "input_file" if source := part.optional("file_data", str) or part.optional("file_url", str):
            media = Media.at(source, name=part.optional("filename", str))
            return with_native(media.as_file(), NAME, rest(part, "file_data", "file_url", "filename"))
    return opaque(NAME, _KINDS.get(kind, kind), rest(part)) | {"within": "message"}
