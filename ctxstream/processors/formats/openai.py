"""OpenAI's Chat Completions API, which many other providers imitate."""

import hashlib
import re
from collections.abc import Sequence
from typing import Any

from ctxstream.processors.errors import ConfigError
from ctxstream.processors.formats.base import PER_CALL, PER_MESSAGE, Format, Layout, Rendered
from ctxstream.processors.formats.convert import COMMON_PARTS, as_turn, left_out, sent_as_text, with_speaker
from ctxstream.processors.formats.gemini import NO_SIGNATURE, SIGNS_CALLS
from ctxstream.processors.formats.reading.chat import is_anthropic_block
from ctxstream.processors.formats.reading.pieces import UNSIGNED
from ctxstream.processors.messages.exchanges import Exchange
from ctxstream.processors.messages.json_text import JsonObject, dumps, object_in
from ctxstream.processors.messages.message import SYSTEM_ROLES, Message, Origin, ToolCall
from ctxstream.processors.messages.parts import BLOCK, IMAGE_DETAILS, PDF, Media, Part, kind_of, native_of, text_part
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.settings.tools import Tool, acceptable_name
from ctxstream.processors.tokens.counter import TokenCounter

_RETURNED_FIELDS = ("reasoning_content", "reasoning_details", "extra_content")
_AUDIO_TYPES = ("audio/wav", "audio/mp3", "audio/mpeg")
_NOT_IN_NAMES = re.compile(r"[\s<|\\/>]")
_IN_EVERY_MESSAGE = {"role", "content"}
_NO_TOOLS_WHILE_REASONING = re.compile(r"gpt-(5\.[46-9]|[6-9])")
_REASONS_ONLY_IF_ASKED = re.compile(r"gpt-5\.4")
_ALWAYS_REASONS = re.compile(r"gpt-([\d.]+-astra|(6\.[1-9]|[7-9])[\d.]*-sol)")


class OpenAIChat(Format):
    """Follows the rules of the model's family. Without `repair`, Chat Completions' own parts go out as they came."""

    name = "openai"
    head_is_message = True

    def __init__(self, settings: SessionConfig) -> None:
        super().__init__(settings)
        if self.tools and _ALWAYS_REASONS.match(self.model.name):
            raise ConfigError(f"target: {self.model.name} takes tools only in the Responses API; use openai_responses")
        self.reserve = self.counter.scaled(max(super().count_tools(self.tools) - self.count_tools(self.tools), 0))
        needs_own_form = self.model.call_ids == "nine_characters" or self.model.reasoning_content == "required"
        self.rewrites_calls = needs_own_form or self.model.json_arguments or bool(SIGNS_CALLS.match(self.model.name))
        self._may_not_reason = self.tools and _NO_TOOLS_WHILE_REASONING.match(self.model.name)
        self._default_effort = "none" if _REASONS_ONLY_IF_ASKED.match(self.model.name) else "medium"
        self._results_seen = Message("assistant", settings.texts.results_seen)
        self._reshapes = self.model.alternate_roles or self.model.assistant_after_results

    def takes(self, part: Part, message: Message) -> bool:
        kind, is_own = part["type"], self.name in message.native
        if kind == BLOCK:
            return part["format"] == UNSIGNED and self.model.reasoning_content == "required"
        if kind not in COMMON_PARTS:
            return not is_anthropic_block(part) and "anthropic" not in message.native and message.role != "tool"
        if kind in ("file", "input_audio") and is_own and isinstance(part.get(kind), dict):
            return message.role in ("user", "tool")
        return super().takes(part, message)

    def takes_media(self, media: Media, role: str) -> bool:
        if media.kind == "image":
            is_readable = media.is_web_image or not self.model.is_openai
        elif media.kind == "video":
            is_readable = not self.model.is_openai
        else:
            is_readable = not media.link and media.media_type in (PDF, *_AUDIO_TYPES)
        return is_readable and role != "assistant"

    def takes_field(self, name: str, message: Message) -> bool:
        if name == "cache_control":  # Routers pass it on to the models that know it.
            return not self.model.is_openai and ("claude" in self.model.name or self.name in message.native)
        return name == "prompt_cache_breakpoint" or (self.name in message.native and name != "citations")

    def takes_name(self, message: Message) -> bool:
        return message.name == _name_of(message)

    def takes_signature(self, call: ToolCall) -> bool:
        return "gemini" not in call.native or "gemini" in self.model.name

    def adapt(self, messages: Sequence[Message]) -> Sequence[Message]:
        messages = super().adapt(messages)
        repaired = list(map(self._message, messages))
        # A result may hold only text, so its media follow in a user message.
        results = [message for message in messages if message.role == "tool"]
        if media := [_part(part) for result in results for part in result.parts if part["type"] != "text"]:
            origin = Origin(position=max(result.origin.position for result in results))
            repaired.append(Message("user", [text_part(self.settings.texts.result_images), *media], origin=origin))
        return repaired

    def ready(self, messages: Sequence[Message]) -> Sequence[Message]:
        for message in messages:
            if type(message.content) is list and any(part["type"] == BLOCK for part in message.content):
                return self.repair(messages)
        return messages

    def call_ids(self, exchange: Exchange) -> tuple[str, ...]:
        if self.model.call_ids != "numbered":
            return exchange.portable_ids
        calls = zip(exchange.messages[0].tool_calls, exchange.call_numbers, strict=False)
        ids = [f"functions.{acceptable_name(call.name, self.name)}:{number}" for call, number in calls]
        return tuple(ids) or exchange.portable_ids

    def define(self, tool: Tool) -> JsonObject:
        if tool.kind != "custom":
            return {"type": "function", "function": tool.heading | {"parameters": tool.schema} | tool.flags("strict")}
        match tool.definition.get("format"):
            case {"type": "grammar", **grammar}:
                return {"type": "custom", "custom": tool.heading | {"format": {"type": "grammar", "grammar": grammar}}}
        return {"type": "custom", "custom": tool.heading}

    def render_head(self, messages: Sequence[Message]) -> list[JsonObject]:
        if self.model.later_system_messages or not messages:
            return list(map(Message.to_dict, messages))
        return [_merged(messages).replace(role="system").to_dict()]

    def render(self, messages: Sequence[Message]) -> list[JsonObject]:
        if not self.model.later_system_messages:
            messages = [as_turn(one) if one.role in SYSTEM_ROLES else one for one in messages]
        if self._reshapes:
            messages = self._taking_turns(messages)
        items = []
        for message in messages:
            if message.extra and message.failed and message.role == "tool":
                message = self.with_failure_as_text(message)
            items.append(message.to_dict())
        return items

    def joins(self, run: Sequence[Rendered], later: Rendered) -> bool:
        if not self._reshapes:
            return False
        roles = [self._role_of(run[-1].messages[-1]), self._role_of(later.messages[0])]
        if roles[0] == roles[1]:
            return bool(self.model.alternate_roles)
        return bool(self.model.assistant_after_results) and roles == ["tool", "user"]

    def count(self, item: JsonObject) -> int:
        """Follow the OpenAI cookbook's rule: a fixed cost, plus every value."""
        tokens = PER_MESSAGE + self.counter.count_cached(item["role"]) + self.count_content(item.get("content"))
        for field in item.keys() - _IN_EVERY_MESSAGE:
            if (value := item[field]) is None:
                continue
            if field == "tool_calls":
                tokens += sum(map(self._count_call, value))
                if self.model.assistant_after_results:  # In case a user's message comes next.
                    tokens += self.count(self._results_seen.to_dict())
            elif field == "audio":
                tokens += self.costs.media("audio", None)
            elif type(value) is str:
                tokens += self.counter.count_cached(value) + (field == "name")
            else:
                tokens += self.costs.json(value)
        return tokens

    def count_part(self, part: Part) -> int:
        match part:
            case {"type": "text", "text": text} | {"type": "thinking", "thinking": text}:
                return self.costs.text(text)
            case {"type": "image_url", "image_url": image}:
                return self.costs.media("image", image["url"], image.get("detail"))
            case {"type": "file", "file": dict(file)}:
                return self.costs.media("", str(file.get("file_data") or ""))
            case {"type": "input_audio", "input_audio": {"data": str(data)}}:
                return self.costs.media("audio", data)
            case {"type": "video_url", "video_url": {"url": str(url)}}:
                return self.costs.media("video", url)
        return self.costs.json(part)

    def count_tools(self, tools: list[JsonObject]) -> int:
        """Count OpenAI's definitions as its cookbook does. That covers flat parameters; the rest counts as JSON."""
        if not (tools and self.model.is_openai):
            return super().count_tools(tools)
        per_function = 10 if self.model.tokenizer == "cl100k_base" else 7
        return 12 + sum(_count_tool(tool, per_function, self.counter) for tool in tools)

    def request(self, layout: Layout, settings: SessionConfig) -> bytes:
        fields: JsonObject = {"model": settings.model}
        if settings.max_output_tokens and not {"max_tokens", "max_completion_tokens"} & settings.request_params.keys():
            # OpenAI has retired the older name, and compatible servers may know only that one.
            fields["max_completion_tokens" if self.model.is_openai else "max_tokens"] = settings.max_output_tokens
        fields |= settings.request_params
        if self._may_not_reason and (fields.get("reasoning_effort") or self._default_effort) != "none":
            fields["reasoning_effort"] = "none"
            layout.warnings.append("changed: reasoning_effort is none, which tools need outside openai_responses")
        return self.join_request(fields, self.tools_json, layout)

    def _message(self, message: Message) -> Message:
        if message.role == "assistant":
            message = self._with_valid_calls(_with_audio(self._with_reasoning(message), message))
        else:
            message = message.replace(extra={"is_error": True} if message.failed and message.role == "tool" else {})
        if message.role == "tool" and self.model.call_ids == "nine_characters":
            message = message.replace(tool_call_id=_nine_characters(message.tool_call_id or ""))
        if isinstance(message.content, list):
            parts = [part for part in message.parts_without_slots if part["type"] != BLOCK]
            if message.role == "tool":
                note = text_part(self.settings.texts.image_follows)
                parts = [part if part["type"] == "text" else note for part in parts]
            message = message.replace(content=list(map(_part, parts)) or None)
        return message.replace(name=_name_of(message))

    def _with_reasoning(self, message: Message) -> Message:
        """Keep only the fields that compatible providers need back."""
        fields = {name: message.extra[name] for name in _RETURNED_FIELDS if name in message.extra}
        if self.model.reasoning_content == "refused":
            had_any = any([fields.pop("reasoning_content", None), fields.pop("reasoning_details", None)])
            message = message.warn(left_out("reasoning")) if had_any else message
        elif self.model.reasoning_content == "required":
            stored = message.extra.get("reasoning")
            thoughts = [stored.get("content") if isinstance(stored, dict) else stored]
            thoughts += [part["block"]["text"] for part in message.parts if part["type"] == BLOCK]
            thought = "\n".join(one for one in thoughts if isinstance(one, str))
            if thought or message.tool_calls:
                fields.setdefault("reasoning_content", thought)
        if message.parts and not message.tool_calls and all(kind_of(part) == "reasoning" for part in message.parts):
            message = message.warn(left_out("reasoning"))
        return message.replace(extra=fields)

    def _with_valid_calls(self, message: Message) -> Message:
        calls = list(message.tool_calls)
        for index, call in enumerate(calls):
            if not index and not call.extra and SIGNS_CALLS.match(self.model.name):
                call = call.replace(extra={"extra_content": {"google": {"thought_signature": NO_SIGNATURE}}})
            if self.model.call_ids == "nine_characters":
                call = call.replace(id=_nine_characters(call.id))
            if self.model.json_arguments and (call.is_custom or object_in(call.arguments) is None):
                call = call.replace(arguments=dumps(call.arguments_object).decode(), is_custom=False)
            calls[index] = call
        return message.replace(tool_calls=tuple(calls))

    def _role_of(self, message: Message) -> str:
        return "user" if message.role in SYSTEM_ROLES and not self.model.later_system_messages else message.role

    def _taking_turns(self, messages: Sequence[Message]) -> list[Message]:
        turns: list[list[Message]] = []
        for message in messages:
            previous = turns[-1][0].role if turns else None
            if self.model.assistant_after_results and (previous, message.role) == ("tool", "user"):
                turns.append([self._results_seen])
            if self.model.alternate_roles and previous == message.role != "tool":
                turns[-1].append(message)
            else:
                turns.append([message])
        return [_merged(turn) if self.model.alternate_roles else turn[0] for turn in turns]

    def _count_call(self, call: JsonObject) -> int:
        tool = call.get("function") or call["custom"]
        tokens = PER_CALL + self.counter.count_cached(call["id"]) + self.counter.count_cached(tool["name"])
        tokens += self.costs.text(tool["arguments"] if "arguments" in tool else tool["input"])
        return tokens + (self.costs.json(call["extra_content"]) if "extra_content" in call else 0)


def _with_audio(message: Message, given: Message) -> Message:
    """A spoken answer goes back as its transcript, since its id expires, or else by its id."""
    match given.extra.get("audio"):
        case {"transcript": str(transcript)} if transcript:
            return (message if message.content else message.replace(content=transcript)).warn(sent_as_text("audio"))
        case {"id": str(audio_id)}:
            return message.replace(extra={**message.extra, "audio": {"id": audio_id}})
    return message


def _part(part: Part) -> Part:
    match part, Media.of(part):
        case {"type": "text", "text": text}, _ if native_of(part, "openai"):
            return {"type": "refusal", "refusal": text}
        case {"type": "image_url", "image_url": image}, Media() as media:
            detail = {"detail": image["detail"]} if image.get("detail") in IMAGE_DETAILS else {}
            return part | {"image_url": {"url": media.url, **detail}}
        case {"type": "file", "file": file}, Media(link="") as media:
            return part | {"file": {"filename": "document.pdf", **file, "file_data": media.url}}
        case {"type": "input_audio", "input_audio": {"format": "mpeg"} as audio}, _:
            return part | {"input_audio": audio | {"format": "mp3"}}
    return part


def _name_of(message: Message) -> str | None:
    return _NOT_IN_NAMES.sub("_", message.name)[:64] if message.name and message.role != "tool" else None


def _nine_characters(call_id: str) -> str:
    """Mistral accepts no other form of id."""
    return call_id if len(call_id) == 9 and call_id.isalnum() else hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _count_tool(tool: JsonObject, per_function: int, counter: TokenCounter) -> int:
    if not (function := tool.get("function")):
        return _count_rest(tool, (), counter)
    tokens = per_function + counter.count(f"{function['name']}:{(function.get('description') or '').removesuffix('.')}")
    schema = function.get("parameters") or {}
    if isinstance(properties := schema.get("properties"), dict) and properties:
        tokens += 3 + sum(_count_property(name, value, counter) for name, value in properties.items())
    return tokens + _count_rest(schema, ("type", "properties", "required", "additionalProperties"), counter)


def _count_property(name: str, schema: Any, counter: TokenCounter) -> int:
    schema = schema if isinstance(schema, dict) else {}
    description = str(schema.get("description", "")).removesuffix(".")
    tokens = 3 + counter.count(f"{name}:{schema.get('type', '')}:{description}")
    if isinstance(schema.get("enum"), list):
        tokens += sum(3 + counter.count(str(option)) for option in schema["enum"]) - 3
    return tokens + _count_rest(schema, ("type", "description", "enum"), counter)


def _count_rest(schema: JsonObject, counted: tuple[str, ...], counter: TokenCounter) -> int:
    rest = {key: value for key, value in schema.items() if key not in counted}
    return counter.count(dumps(rest).decode()) if rest else 0


def _merged(turn: Sequence[Message]) -> Message:
    """Merge neighbours of one role. A chat template has no names, and may take only a string."""
    *earlier, last = turn = [with_speaker(message).replace(name=None) for message in turn]
    if not earlier:
        return last
    parts = [part for message in turn for part in message.parts]
    if all(part == text_part(part.get("text", "")) for part in parts):
        return last.replace(content="\n\n".join(part["text"] for part in parts) or None)
    return last.replace(content=parts)
