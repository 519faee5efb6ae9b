"""The configured system prompt."""

from ctxstream.processors.messages.message import is_blank
from ctxstream.processors.plugin.base import BaseProvider, has_text, opens_request
from ctxstream.processors.plugin.context import PipelineContext
from ctxstream.processors.settings.session import SessionConfig


class SystemRoleInjector(BaseProvider):
    """Puts `system_prompt` first, unless the history opens with a system message of its own."""

    reads_messages = False

    def applies(self, settings: SessionConfig) -> bool:
        return not is_blank(settings.system_prompt)

    def build(self, context: PipelineContext) -> str | None:
        return context.settings.system_prompt

    def inject(self, context: PipelineContext, text: str | None) -> PipelineContext:
        first = context.messages[0] if context.messages else None
        if first and opens_request(first) and first.origin.position >= 0 and has_text(first):
            context.count("yielded_to_stored_prompt")
            return context
        return super().inject(context, text)
