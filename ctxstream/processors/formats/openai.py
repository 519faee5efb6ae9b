"""OpenAI's Chat Completions API, which many other providers imitate."""

import re
from collections.abc import Sequence
from typing import Any

from ctxstream.processors.errors import ConfigError
from ctxstream.processors.formats.base import PER_CALL, PER_MESSAGE, Format, Layout, Rendered
from ctxstream.processors.formats.convert import as_turn, with_prefix, with_speaker
from ctxstream.processors.formats.openai_repair import SIGNS_CALLS, ChatConverter, Rules, rules_for
from ctxstream.processors.messages.exchanges import Exchange
from ctxstream.processors.messages.json_text import JsonObject, dumps
from ctxstream.processors.messages.message import BLOCK, SYSTEM_ROLES, Message, Part, text_part
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.settings.tools import Tool
from ctxstream.processors.tokens.counter import TokenCounter

_IN_EVERY_MESSAGE = {"role", "content"}
_NO_TOOLS_WHILE_REASONING = re.compile(r"gpt-(5\.[46-9]|[6-9])")
_REASONS_ONLY_IF_ASKED = re.compile(r"gpt-5\.4")
_ALWAYS_REASONS = re.compile(r"gpt-([\d.]+-astra|(6\.[1-9]|[7-9])[\d.]*-sol)")


class OpenAIChat(ChatConverter, Format):
    """Follows the rules of the model's family. Without `repair`, Chat Completions' own parts go out as they came."""

    head_is_message = True

    def __init__(self, settings: SessionConfig) -> None:
        super().__init__(settings)
        if self.tools and _ALWAYS_REASONS.match(self.model.name):
            raise ConfigError(f"target: {self.model.name} takes tools only in the Responses API; use openai_responses")
        self.reserve = self.counter.scaled(max(super().count_tools(self.tools) - self.count_tools(self.tools), 0))
        self.rules = rules_for(self.model, settings.model)
        self.rewrites_calls = self.rules != Rules(json_arguments=False) or bool(SIGNS_CALLS.match(self.model.name))
        self._may_not_reason = self.tools and _NO_TOOLS_WHILE_REASONING.match(self.model.name)
        self._default_effort = "none" if _REASONS_ONLY_IF_ASKED.match(self.model.name) else "medium"
        self._results_seen = Message("assistant", settings.texts.results_seen)
        self._reshapes = self.rules.alternate_roles or self.rules.assistant_after_results

    def call_ids(self, exchange: Exchange) -> tuple[str, ...]:
        if self.rules.call_ids != "numbered":
            return exchange.portable_ids
        calls = zip(exchange.messages[0].tool_calls, exchange.call_numbers, strict=False)
        return tuple(f"functions.{call.name}:{number}" for call, number in calls) or exchange.portable_ids

    def ready(self, messages: Sequence[Message]) -> Sequence[Message]:
        for message in messages:
            if type(message.content) is list and any(part["type"] == BLOCK for part in message.content):
                return self.repair(messages)
        return messages

    def define(self, tool: Tool) -> JsonObject:
        if tool.kind != "custom":
            return {"type": "function", "function": tool.heading | {"parameters": tool.schema} | tool.flags("strict")}
        match tool.definition.get("format"):
            case {"type": "grammar", **grammar}:
                return {"type": "custom", "custom": tool.heading | {"format": {"type": "grammar", "grammar": grammar}}}
        return {"type": "custom", "custom": tool.heading}

    def render_head(self, messages: Sequence[Message]) -> list[JsonObject]:
        if self.rules.later_system_messages or not messages:
            return list(map(Message.to_dict, messages))
        return [_merged(messages).replace(role="system").to_dict()]

    def render(self, messages: Sequence[Message]) -> list[JsonObject]:
        if not self.rules.later_system_messages:
            messages = [as_turn(one) if one.role in SYSTEM_ROLES else one for one in messages]
        if self._reshapes:
            messages = self._taking_turns(messages)
        items = []
        for message in messages:
            if message.extra and message.failed and message.role == "tool":  # The format has no flag for that.
                message = with_prefix(message, self.settings.texts.failed_result + "\n").replace(extra={})
            items.append(message.to_dict())
        return items

    def joins(self, run: Sequence[Rendered], later: Rendered) -> bool:
        if not self._reshapes:
            return False
        roles = [self._role_of(run[-1].messages[-1]), self._role_of(later.messages[0])]
        is_repeated = self.rules.alternate_roles and roles[0] == roles[1]
        return is_repeated or (self.rules.assistant_after_results and roles == ["tool", "user"])

    def count(self, item: JsonObject) -> int:
        """Follow the OpenAI cookbook's rule: a fixed cost, plus every value."""
        tokens = PER_MESSAGE + self.counter.count_cached(item["role"]) + self.count_content(item.get("content"))
        for field in item.keys() - _IN_EVERY_MESSAGE:
            if (value := item[field]) is None:
                continue
            if field == "tool_calls":
                tokens += sum(map(self._count_call, value))
                if self.rules.assistant_after_results:  # In case a user's message comes next.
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
        is_openai = self.model.is_openai
        return _count_functions(tools, self.counter, self.model.tokenizer) if is_openai else super().count_tools(tools)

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

    def _role_of(self, message: Message) -> str:
        return "user" if message.role in SYSTEM_ROLES and not self.rules.later_system_messages else message.role

    def _taking_turns(self, messages: Sequence[Message]) -> list[Message]:
        turns: list[list[Message]] = []
        for message in messages:
            previous = turns[-1][0].role if turns else None
            if self.rules.assistant_after_results and (previous, message.role) == ("tool", "user"):
                turns.append([self._results_seen])
            if self.rules.alternate_roles and previous == message.role != "tool":
                turns[-1].append(message)
            else:
                turns.append([message])
        return [_merged(turn) if self.rules.alternate_roles else turn[0] for turn in turns]

    def _count_call(self, call: JsonObject) -> int:
        tool = call.get("function") or call["custom"]
        tokens = PER_CALL + self.counter.count_cached(call["id"]) + self.counter.count_cached(tool["name"])
        tokens += self.costs.text(tool["arguments"] if "arguments" in tool else tool["input"])
        return tokens + (self.costs.json(call["extra_content"]) if "extra_content" in call else 0)


def _count_functions(tools: list[JsonObject], counter: TokenCounter, tokenizer: str) -> int:
    """Count definitions as OpenAI's cookbook does. Its formula covers flat parameters; the rest counts as JSON."""
    tokens = 12 if tools else 0
    for tool in tools:
        if not (function := tool.get("function")):
            tokens += _count_rest(tool, (), counter)
            continue
        tokens += 10 if tokenizer == "cl100k_base" else 7
        tokens += counter.count(f"{function['name']}:{(function.get('description') or '').removesuffix('.')}")
        schema = function.get("parameters") or {}
        properties = schema.get("properties")
        if isinstance(properties, dict) and properties:
            tokens += 3 + sum(_count_property(name, value, counter) for name, value in properties.items())
        tokens += _count_rest(schema, ("type", "properties", "required", "additionalProperties"), counter)
    return tokens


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
