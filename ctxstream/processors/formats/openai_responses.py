"""OpenAI's Responses API. The whole conversation is sent as `input`, so nothing depends on what OpenAI has stored."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from ctxstream.processors.formats.base import PER_CALL, PER_MESSAGE, Format, Layout, merged
from ctxstream.processors.formats.convert import left_out, with_speaker
from ctxstream.processors.formats.reading.fields import rest
from ctxstream.processors.formats.reading.openai_responses import CUSTOM, ITEM, NAME, PAIRED_BY, PAIRS
from ctxstream.processors.messages.exchanges import Exchange
from ctxstream.processors.messages.json_text import JsonObject, object_in
from ctxstream.processors.messages.message import ITEMS, Message, ToolCall
from ctxstream.processors.messages.parts import BLOCK, IMAGE_DETAILS, NATIVE, PDF, Media, Part, kind_of, native_of
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.settings.tools import Tool


class OpenAIResponses(Format):
    """A response's items go back whole, or else without their reasoning and their ids, as the API demands."""

    name = NAME
    messages_at = "input"
    head_is_message = True
    reads_params = ("store",)
    own_call_ids = re.compile(r".{1,64}")

    def takes(self, part: Part, message: Message) -> bool:
        if part["type"] == BLOCK and self.settings.request_params.get("store") is False:
            is_only_stored = kind_of(part) == "reasoning" and not part["block"].get("encrypted_content")
            if is_only_stored or kind_of(part) == "item_reference":
                return False
        is_own_file = part["type"] == "file" and bool(native_of(part, NAME)) and message.role != "assistant"
        return is_own_file or super().takes(part, message)

    def takes_media(self, media: Media, role: str) -> bool:
        return role != "assistant" and (media.is_web_image or media.media_type == PDF)

    def adapt(self, messages: Sequence[Message]) -> Sequence[Message]:
        messages = super().adapt(messages)
        answers = {message.tool_call_id: message for message in messages if message.role == "tool"}
        repaired = tuple(_whole(message, answers) if message.role == "assistant" else message for message in messages)
        return messages if repaired == tuple(messages) else repaired

    def without_superseded(self, exchange: Exchange) -> tuple[Message, ...]:
        return tuple(map(_without_ids, super().without_superseded(exchange)))

    def asks_for_compaction(self, settings: SessionConfig, last: Exchange) -> bool:
        return type(content := last.messages[0].content) is list and "compaction_trigger" in map(kind_of, content)

    def define(self, tool: Tool) -> JsonObject:
        if tool.kind != "custom":  # Here, unlike anywhere else, a function is strict unless it says otherwise.
            fields = {"parameters": tool.schema, "strict": bool(tool.strict)}
            return {"type": "function", **tool.heading, **fields, **tool.flags("defer_loading")}
        match tool.definition["custom"].get("format"):
            case {"type": "grammar", "grammar": dict(grammar)}:
                return {"type": "custom", **tool.heading, "format": {"type": "grammar", **grammar}}
        return {"type": "custom", **tool.heading}

    def render(self, messages: Sequence[Message]) -> list[JsonObject]:
        calls = {call.id: call for message in messages for call in message.tool_calls}
        items: list[JsonObject] = []
        for message in messages:
            if message.role == "assistant":
                items += _output_items(message)
            elif message.role == "tool":
                items.append(self._result(message, calls.get(message.tool_call_id or "")))
            elif type(message.content) is list and any(map(_is_item, message.content)):
                items += [part["block"] for part in message.parts if _is_item(part)]
            else:
                content = _content(with_speaker(message))
                items.append({"role": message.role, "content": content, **message.native.get(NAME, {})})
        return items

    def count(self, item: JsonObject) -> int:
        costs, count_cached = self.costs, self.counter.count_cached
        match item.get("type", "message"):
            case "message" if "role" in item and "content" in item:
                return PER_MESSAGE + 1 + self.count_content(item["content"])
            case "function_call" | "custom_tool_call" as kind:
                arguments = costs.text(item["arguments" if kind == "function_call" else "input"])
                return PER_MESSAGE + PER_CALL + count_cached(item["call_id"]) + count_cached(item["name"]) + arguments
            case "function_call_output" | "custom_tool_call_output":
                return PER_MESSAGE + 1 + count_cached(item["call_id"]) + self.count_content(item["output"])
            case "reasoning":
                shown = costs.json([item.get("summary"), item.get("content")])
                return PER_MESSAGE + max(shown, costs.reasoning("", str(item.get("encrypted_content", ""))))
        return PER_MESSAGE + costs.json(item)

    def count_part(self, part: JsonObject) -> int:
        match part:
            case {"type": "input_image"}:
                return self.costs.media("image", str(part.get("image_url", "")), str(part.get("detail", "")))
            case {"type": "input_file"}:
                return self.costs.media("", str(part.get("file_data", "")))
            case {"type": "input_audio"}:
                return self.costs.media("audio", str(part.get("audio_url", "")))
            case {"text": str(text)} | {"refusal": str(text)}:
                return self.costs.text(text)
        return self.costs.json(part)

    def request(self, layout: Layout, settings: SessionConfig) -> bytes:
        cap = {"max_output_tokens": settings.max_output_tokens} if settings.max_output_tokens else {}
        return self.join_request({"model": settings.model, **cap, **settings.request_params}, self.tools_json, layout)

    def _result(self, message: Message, call: ToolCall | None) -> JsonObject:
        own = message.native.get(NAME, {})
        if own and call and _is_special(call) and (payload := _payload(message)) is not None:
            return {**own, **payload, PAIRED_BY.get(own["type"], "call_id"): call.id}
        if message.failed:
            message = self.with_failure_as_text(message)
        is_custom = call.is_custom if call else CUSTOM in own
        kind = "custom_tool_call_output" if is_custom else "function_call_output"
        item = {"type": kind, "call_id": message.tool_call_id, "output": _content(message)}
        return item if "type" in own else merged(item, own)


def _is_item(part: Part) -> bool:
    return part["type"] == BLOCK and "within" not in part


def _is_special(call: ToolCall) -> bool:
    return call.native.get(NAME, {}).get("type") in PAIRS


def _payload(result: Message) -> JsonObject | None:
    """Return the fields of an answer to one of `PAIRS`, unless it was cleared, cut or never given."""
    if result.native.get(NAME, {}).get("type") not in PAIRS.values():
        return None
    match result.content:
        case [{"type": "image_url", "image_url": {"url": url}}]:
            return {"output": {"type": "computer_screenshot", "image_url": url}}
    return object_in(result.text)


def _whole(message: Message, answers: Mapping[str | None, Message]) -> Message:
    """Keep the model's output as it came, if possible. Otherwise a call of a special type becomes a function's."""

    def is_intact(call: ToolCall) -> bool:
        if not _is_special(call):
            return True
        arguments, answer = object_in(call.arguments), answers.get(call.id)
        is_answered = answer is not None and _payload(answer) is not None
        return is_answered and arguments is not None and "raw_arguments" not in arguments

    calls = tuple(call if is_intact(call) else call.replace(native={}) for call in message.tool_calls)
    message = message.replace(tool_calls=calls)
    given = message.native.get(ITEMS, ())
    if not any(kind == "reasoning" for kind, _ in given) and all(kind_of(one) != "reasoning" for one in message.parts):
        return message
    items = _output_items(message)
    sent = {item.get("id") for item in items}
    if items and items[-1].get("type") != "reasoning" and all(item_id in sent for _, item_id in given if item_id):
        return message
    return _without_ids(message).warn(left_out("reasoning"))


def _without_ids(message: Message) -> Message:
    """Remove the ids of a message's items. Reasoning and hosted calls cannot do without, but a compaction stays."""
    if message.role != "assistant":
        return message.replace(native={NAME: rest(message.native.get(NAME, {}), "id")})
    parts = [_without_id(part) for part in message.parts if not _is_item(part) or kind_of(part) == "compaction"]
    calls = tuple(map(_call_without_id, message.tool_calls))
    return message.replace(content=parts or None, tool_calls=calls, native={})


def _without_id(part: Part) -> Part:
    phase = native_of(part, NAME).get(ITEM, {}).get("phase")
    return {**rest(part, NATIVE), NATIVE: {NAME: {ITEM: {"phase": phase}}}} if phase else rest(part, NATIVE)


def _call_without_id(call: ToolCall) -> ToolCall:
    return call.replace(native={} if _is_special(call) else {NAME: rest(call.native.get(NAME, {}), "id")})


def _output_items(message: Message) -> list[JsonObject]:
    if not isinstance(message.content, list):
        said = [{"role": "assistant", "content": message.content}] if message.content else []
        return [*said, *map(_call, message.tool_calls)]
    return [item for own, run in groupby(message.in_order(), _message_fields) for item in _items(own, list(run))]


def _message_fields(piece: Part | ToolCall) -> JsonObject | None:
    return None if isinstance(piece, ToolCall) or _is_item(piece) else native_of(piece, NAME).get(ITEM, {})


def _items(own: JsonObject | None, pieces: list[Any]) -> Iterator[JsonObject]:
    """Write a run of calls and other items, or else of parts, which make a message with the fields in `own`."""
    if own is None:
        yield from (_call(piece) if isinstance(piece, ToolCall) else piece["block"] for piece in pieces)
    elif all(one["type"] == BLOCK or native_of(one, NAME).get("type") in ("output_text", "refusal") for one in pieces):
        yield {"role": "assistant", "content": list(map(_output_part, pieces)), **own}
    else:
        yield {"role": "assistant", "content": "\n".join(one["text"] for one in pieces if "text" in one), **own}


def _output_part(part: Part) -> JsonObject:
    if part["type"] == BLOCK:
        return dict(part["block"])
    own = native_of(part, NAME)
    return merged({"refusal" if own["type"] == "refusal" else "text": part["text"]}, own)


def _call(call: ToolCall) -> JsonObject:
    own = call.native.get(NAME, {})
    if own.get("type") in PAIRS:
        return {**own, **(object_in(call.arguments) or {}), PAIRED_BY.get(own["type"], "call_id"): call.id}
    kind, payload = ("custom_tool_call", "input") if call.is_custom else ("function_call", "arguments")
    return {"type": kind, "call_id": call.id, "name": call.name, payload: call.arguments, **own}


def _content(message: Message) -> str | list[JsonObject]:
    return list(map(_input_part, message.content)) if isinstance(message.content, list) else message.content or ""


def _input_part(part: Part) -> JsonObject:
    if part["type"] == BLOCK:
        return dict(part["block"])
    own, media = rest(native_of(part, NAME), "type", "annotations", "logprobs"), Media.of(part)
    if media is None:
        return merged({"type": "input_text", "text": part["text"]}, own)
    if part["type"] == "image_url":
        detail = part["image_url"].get("detail")
        image = {"type": "input_image", "image_url": media.url, "detail": detail if detail in IMAGE_DETAILS else "auto"}
        return merged(image, own)
    name = {"filename": media.name or "document.pdf"} if media.name or media.data else {}
    return merged({"type": "input_file", **name, "file_url" if media.link else "file_data": media.url}, own)
