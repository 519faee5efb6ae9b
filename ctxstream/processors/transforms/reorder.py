"""Give every call exactly one result, directly after it, unless the call is async and the target allows for that."""

from collections.abc import Sequence

from ctxstream.processors.formats.convert import sent_as_text
from ctxstream.processors.messages.exchanges import Exchange
from ctxstream.processors.messages.message import Message, ToolCall
from ctxstream.processors.plugin.base import Transform
from ctxstream.processors.plugin.context import Scope
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.transforms.tool_calls import as_user_message


class ToolMessageReorder(Transform):
    """Sorts results into call order, marks calls that were never answered, and replaces unusable ids."""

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
            quoted = as_user_message(opening, label).warn(sent_as_text("a result that has no call"))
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
        return any(result.is_running for result in results)
    return scope.target.name == "openai_responses" and call.is_async


def _late_result(result: Message, caller: Exchange, scope: Scope) -> Message:
    calls = zip(caller.messages[0].tool_calls, caller.results_by_call(), scope.target.call_ids(caller), strict=True)
    for call, earlier, call_id in calls:
        if call.id == result.tool_call_id and _stays_open(call, earlier, scope):
            return result.replace(tool_call_id=call_id)
    return as_user_message(result, scope.settings.texts.stray_result).warn(sent_as_text("an async call's result"))
