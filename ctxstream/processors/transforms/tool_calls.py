"""Name tool calls for the provider, or do without them for a model that has none."""

from collections.abc import Mapping
from typing import Any

from ctxstream.processors.formats.convert import sent_as_text
from ctxstream.processors.messages.message import CALL_SLOT, Message, ToolCall, text_part
from ctxstream.processors.plugin.base import MessageTransform
from ctxstream.processors.plugin.context import Scope
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.settings.texts import fill
from ctxstream.processors.settings.tools import acceptable_name, tool_name


class ToolCallProcessor(MessageTransform):
    """Gives calls names that model APIs accept, or writes them as text for a model without tools."""

    def __init__(self, describe_calls: bool = True) -> None:
        """For a model without tools, `describe_calls` keeps calls as text and labels their results."""
        self.describe_calls = describe_calls

    def applies(self, settings: SessionConfig) -> bool:
        return settings.repair or settings.supports_tools is False

    def transform_message(self, message: Message, scope: Scope) -> Message:
        if not message.tool_calls and message.role != "tool":
            return message
        if not scope.target.model.supports_tools:
            scope.count("made_plain")
            return self._without_tools(message, scope).warn(
                sent_as_text("calls and results, for a model without tools")
            )
        if message.role == "tool":
            name = _plugin_name(message.extra["plugin"]) if "plugin" in message.extra else None
            return message if name == message.name else message.replace(name=name)
        calls = tuple([_named(call, scope.target.name) for call in message.tool_calls])
        if calls == message.tool_calls:
            return message
        scope.count("named", len(calls))
        return message.replace(tool_calls=calls)

    def _without_tools(self, message: Message, scope: Scope) -> Message:
        texts = scope.settings.texts
        if message.role == "tool":
            return as_user_message(message, texts.stray_result if self.describe_calls else None)
        plain = message.replace(tool_calls=())
        if isinstance(message.content, list):
            plain = plain.replace(content=[part for part in message.content if part["type"] != CALL_SLOT])
        if not self.describe_calls:
            return plain.replace(content=plain.content or "")
        for call in message.tool_calls:
            plain = plain.append_text(fill(texts.call_as_text, name=call.name, arguments=call.arguments))
        return plain


def as_user_message(result: Message, label: str | None) -> Message:
    """A tool result as the user's words, under `label`."""
    content = result.content or ""
    if label:
        content = [text_part(label), *content] if isinstance(content, list) else f"{label}\n{content}"
    return Message("user", content, origin=result.origin, warnings=result.warnings)


def _named(call: ToolCall, target: str) -> ToolCall:
    name = _plugin_name(call.plugin) if call.plugin else acceptable_name(call.name, target)
    return call if name is call.name else call.replace(name=name, plugin=None)


def _plugin_name(plugin: Mapping[str, Any]) -> str:
    return tool_name(plugin["identifier"], plugin["apiName"], plugin.get("type"))
