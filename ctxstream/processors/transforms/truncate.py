"""Drop old messages outright. The default pipeline summarizes them instead, with `HistoryLimit`."""

from ctxstream.processors.messages.message import SYSTEM_ROLES, Message, is_blank
from ctxstream.processors.plugin.base import BaseProcessor, BaseProvider
from ctxstream.processors.plugin.context import PipelineContext
from ctxstream.processors.settings.session import SessionConfig


class HistoryTruncateProcessor(BaseProcessor):
    """Keeps the last `history_count` messages and the last `max_turns` user turns.

    The current question and all that follows it always stay, and so do pinned and system messages. A leading system
    message goes only when `system_prompt` is there to take its place.
    """

    runs_before = (BaseProvider,)

    def applies(self, settings: SessionConfig) -> bool:
        return settings.message_limit is not None or settings.max_turns is not None

    def process(self, context: PipelineContext) -> PipelineContext:
        messages, settings = context.messages, context.settings
        start = _first_kept(messages, settings)
        replaceable = not is_blank(settings.system_prompt)
        context.messages = [message for message in messages[:start] if _stays(message, replaceable)] + messages[start:]
        context.count("removed", len(messages) - len(context.messages))
        return context


def _first_kept(messages: list[Message], settings: SessionConfig) -> int:
    questions = [index for index, message in enumerate(messages) if message.origin.kind == "user"]
    start = 0
    if settings.message_limit is not None:
        start = max(len(messages) - max(settings.message_limit, 1), 0)
    if settings.max_turns is not None and len(questions) > settings.max_turns:
        start = max(start, questions[-settings.max_turns])
    return min(start, questions[-1]) if questions else start


def _stays(message: Message, prompt_is_replaceable: bool) -> bool:
    origin = message.origin
    if origin.pinned or origin.position < 0:
        return True
    return message.role in SYSTEM_ROLES and not (origin.kind == "head" and prompt_is_replaceable)
