"""A guide for the session in which newcomers ask their first questions."""

from ctxstream.processors.plugin.base import BaseProvider
from ctxstream.processors.plugin.context import PipelineContext
from ctxstream.processors.settings.session import SessionConfig


class InboxGuideProvider(BaseProvider):
    """Adds `inbox_guide` to the system prompt of the inbox session, while `is_welcome_question` is set."""

    reads_messages = False

    def __init__(self, inbox_session_id: str = "inbox", joins_any_system_message: bool = False) -> None:
        self.inbox_session_id = inbox_session_id
        self.joins_any_system_message = joins_any_system_message

    def applies(self, settings: SessionConfig) -> bool:
        return bool(settings.inbox_guide) and settings.is_welcome_question

    def should_inject(self, context: PipelineContext) -> bool:
        return context.state.session_id == self.inbox_session_id

    def build(self, context: PipelineContext) -> str:
        return context.settings.inbox_guide
