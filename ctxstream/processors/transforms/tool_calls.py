"""Make tool calls and their results valid for the target, or do without them for a model that has no tools."""

from collections.abc import Mapping, Sequence
from typing import Any

from ctxstream.processors.formats.convert import sent_as_text
from ctxstream.processors.messages.exchanges import Exchange
from ctxstream.processors.messages.message import Message, ToolCall
from ctxstream.processors.messages.parts import text_part
from ctxstream.processors.plugin.base import MessageTransform, Transform
from ctxstream.processors.plugin.context import Scope
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.settings.texts import fill
from ctxstream.processors.settings.tools import acceptable_name, tool_name


class ToolMessageReorder(Transform):
    """Gives every call one result, directly after it, and a usable id. Only an async call may stay open."""

    ignored_kinds = ("user", "assistant")

    def __init__(self, keep_strays: bool = True) -> None:
        """With `keep_strays`, a result without a call is quoted and repeated results are joined. Else they go."""
        self.keep_strays = keep_strays

    def applies(self, settings: SessionConfig) -> bool:
        return settings.repair

    def transform(self, exchange: Exchange, scope: Scope) -> Exchange:
        opening = exchange.messages[0]
        if exchange.caller:
            return exchange.with_messages([_late_result(opening, exchange.caller, scope)])
        if opening.role == "tool":
            scope.count("stray_results")
            label = scope.settings.texts.stray_result
            quoted = _as_user_message(opening, label).warn(sent_as_text("a result that has no call"))
            return exchange.with_messages([quoted] if self.keep_strays else [])
        if not (calls := opening.tool_calls):
            return exchange
        ids = scope.target.call_ids(exchange)
        keeps_ids = tuple([call.id for call in calls]) == ids
        if keeps_ids and tuple([result.tool_call_id for result in exchange.messages[1:]]) == ids:
            return exchange
        if not keeps_ids:
            scope.count("rewritten_ids")
            calls = tuple([call.replace(id=call_id) for call, call_id in zip(calls, ids, strict=True)])
        results = [
            self._one_result(answers, call, opening, scope).replace(tool_call_id=call_id)
            for answers, call_id, call in zip(exchange.results_by_call(), ids, calls, strict=True)
            if answers or not _stays_open(call, (), scope)
        ]
        return exchange.with_messages([opening.replace(tool_calls=calls), *results])

    def _one_result(self, answers: list[Message], call: ToolCall, caller: Message, scope: Scope) -> Message:
        if not answers:
            scope.count("unanswered_calls")
            origin = caller.origin.replace(kind="added")
            texts = scope.settings.texts
            missing = Message("tool", texts.pending_result if call.is_async else texts.missing_result, origin=origin)
            return missing.warn("changed: a call that has no result got a note for one")
        if len(answers) == 1:
            return answers[0]
        latest = answers[-1]
        scope.count("repeated_results", len(answers) - 1)
        if not self.keep_strays:
            return latest
        latest = latest.replace(origin=latest.origin.replace(pinned=any(one.origin.pinned for one in answers)))
        latest = latest.warn("changed: several results of one call were joined")
        if any(isinstance(answer.content, list) for answer in answers):
            return latest.replace(content=[part for answer in answers for part in answer.parts])
        return latest.replace(content="\n\n".join(dict.fromkeys(answer.text for answer in answers if answer.text)))


def _stays_open(call: ToolCall, results: Sequence[Message], scope: Scope) -> bool:
    """Say whether the target takes later results for this call. Each API has only its own kind of async call."""
    if not scope.target.model.supports_tools:
        return False
    if scope.target.name == "anthropic":
        return any(result.is_running and not result.failed for result in results[-1:])
    return scope.target.name == "openai_responses" and call.is_async


def _late_result(result: Message, caller: Exchange, scope: Scope) -> Message:
    calls = zip(caller.messages[0].tool_calls, caller.results_by_call(), scope.target.call_ids(caller), strict=True)
    for call, earlier, call_id in calls:
        if call.id == result.tool_call_id and _stays_open(call, earlier, scope):
            return result.replace(tool_call_id=call_id)
    return _as_user_message(result, scope.settings.texts.stray_result).warn(sent_as_text("an async call's result"))


class ToolCallProcessor(MessageTransform):
    """Gives calls names that model APIs accept, or writes them as text for a model without tools."""

    ignored_kinds = ("user", "assistant")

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
            return _as_user_message(message, texts.stray_result if self.describe_calls else None)
        plain = message.replace(tool_calls=())
        if isinstance(message.content, list):
            plain = plain.replace(content=message.parts_without_slots)
        if not self.describe_calls:
            return plain.replace(content=plain.content or "")
        for call in message.tool_calls:
            plain = plain.append_text(fill(texts.call_as_text, name=call.name, arguments=call.arguments))
        return plain


def _as_user_message(result: Message, label: str | None) -> Message:
    content = result.content or ""
    if label:
        content = [text_part(label), *content] if isinstance(content, list) else f"{label}\n{content}"
    return Message("user", content, origin=result.origin, warnings=result.warnings)


def _named(call: ToolCall, target: str) -> ToolCall:
    name = _plugin_name(call.plugin) if call.plugin else acceptable_name(call.name, target)
    return call if name is call.name else call.replace(name=name, plugin=None)


def _plugin_name(plugin: Mapping[str, Any]) -> str:
    return tool_name(plugin["identifier"], plugin["apiName"], plugin.get("type"))
