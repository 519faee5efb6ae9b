"""Remove or repair whatever the target's provider would refuse."""

from collections.abc import Collection

from ctxstream.processors.formats.convert import left_out
from ctxstream.processors.messages.exchanges import Exchange
from ctxstream.processors.messages.message import Message, is_blank
from ctxstream.processors.messages.parts import CALL_SLOT, THINKING_TYPES
from ctxstream.processors.plugin.base import MessageTransform, Transform
from ctxstream.processors.plugin.context import PipelineContext, Scope
from ctxstream.processors.settings.session import SessionConfig

_PROVIDER_FIELDS = (
    *("reasoning", "reasoning_content", "reasoning_details"),
    *("extra_content", "refusal", "audio", "is_error"),
)


class MessageCleanupProcessor(MessageTransform):
    """Removes the fields that only the application needs."""

    def __init__(self, keep: Collection[str] = ("name", *_PROVIDER_FIELDS)) -> None:
        """`keep` lists the fields that stay besides role, content, calls, and a result's id and name."""
        self.keep = frozenset(keep)

    def applies(self, settings: SessionConfig) -> bool:
        return settings.repair

    def transform_message(self, message: Message, scope: Scope) -> Message:
        if message.content is None and not message.tool_calls:
            message = message.replace(content="")
        name = message.name if "name" in self.keep or message.role == "tool" else None
        if not message.extra and name == message.name:
            return message
        from_model_or_tool = message.role in ("assistant", "tool")
        extra = {field: value for field, value in message.extra.items() if from_model_or_tool and field in self.keep}
        scope.count("fields_removed", len(message.extra) - len(extra) + (name != message.name))
        return message.replace(name=name, extra=extra)


class ProviderRulesProcessor(Transform):
    """Removes blank text, converts parts and fields, and has the request start and end on the user's side."""

    def applies(self, settings: SessionConfig) -> bool:
        return settings.repair

    def process(self, context: PipelineContext) -> PipelineContext:
        context.repairs_ends = True
        return super().process(context)

    def transform(self, exchange: Exchange, scope: Scope) -> Exchange:
        messages = scope.target.without_superseded(exchange) if exchange.superseded else exchange.messages
        for message in messages:
            content = message.content
            if not (message.tool_calls if content is None else type(content) is str and not is_blank(content)):
                messages = tuple(filter(None, [_without_blanks(one, scope) for one in messages]))
                break
        repaired = scope.target.repair(messages)
        return exchange if repaired is exchange.messages else exchange.with_messages(repaired)


def _without_blanks(message: Message, scope: Scope) -> Message | None:
    parts = [part for part in message.parts if part["type"] != "text" or not is_blank(part["text"])]
    if any(part["type"] not in (CALL_SLOT, *THINKING_TYPES) for part in parts):
        return message.replace(content=parts) if isinstance(message.content, list) else message
    if message.is_directive and scope.target.name in message.native:
        return message
    if message.tool_calls:
        return message.replace(content=parts or None)
    if message.role == "assistant" and not is_blank(message.extra.get("refusal")):
        return message.replace(content=message.extra["refusal"])
    if message.role == "assistant" and _is_spoken(message):
        return message.replace(content=None)
    if message.role == "assistant" and (parts or message.extra.get("reasoning_content")):
        return message.replace(content=None, extra={}).warn(left_out("reasoning"))
    scope.count("blank_messages")
    texts = scope.settings.texts
    stand_in = {"user": texts.empty_message, "tool": texts.empty_result}.get(message.role)
    return message.replace(content=stand_in) if stand_in else None


def _is_spoken(message: Message) -> bool:
    audio = message.extra.get("audio")
    return isinstance(audio, dict) and any(
        isinstance(audio.get(name), str) and audio[name] for name in ("id", "transcript")
    )
