"""The built-in context providers, which add text from the settings or the turn to a request."""

from collections.abc import Sequence
from html import escape

from ctxstream.processors.messages.message import is_blank
from ctxstream.processors.plugin.base import BaseProvider, Placement, opens_request
from ctxstream.processors.plugin.context import PipelineContext
from ctxstream.processors.settings.models import model_facts
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.settings.texts import element, quoted
from ctxstream.processors.settings.tools import ToolManifest, tool_name
from ctxstream.processors.state.agent import Excerpt


class _StateProvider(BaseProvider):
    """Builds its text from the settings or the turn, and so is given no messages."""

    reads_messages = False


class SystemRoleInjector(_StateProvider):
    """Puts `system_prompt` first, unless the history opens with a system message of its own.

    With `enforce_system_prompt` it comes first even then, and the history's message follows it.
    """

    def applies(self, settings: SessionConfig) -> bool:
        return not is_blank(settings.system_prompt)

    def build(self, context: PipelineContext) -> str | None:
        return context.settings.system_prompt

    def inject(self, context: PipelineContext, text: str | None) -> PipelineContext:
        first = context.messages[0] if context.messages else None
        if not (first and opens_request(first) and first.origin.position >= 0 and not is_blank(first.text)):
            return super().inject(context, text)
        if text and context.settings.enforce_system_prompt and first.text != text:
            context.messages[0] = first.prepend_text(text)
            context.count("injected")
        else:
            context.count("yielded_to_stored_prompt")
        return context


class InboxGuideProvider(_StateProvider):
    """Adds `inbox_guide` to the system prompt of the inbox session, while `is_welcome_question` is set."""

    def __init__(self, inbox_session_id: str = "inbox", joins_any_system_message: bool = False) -> None:
        self.inbox_session_id = inbox_session_id
        self.joins_any_system_message = joins_any_system_message

    def applies(self, settings: SessionConfig) -> bool:
        return bool(settings.inbox_guide) and settings.is_welcome_question

    def should_inject(self, context: PipelineContext) -> bool:
        return context.state.session_id == self.inbox_session_id

    def build(self, context: PipelineContext) -> str:
        return context.settings.inbox_guide


class ToolSystemRoleProvider(_StateProvider):
    """Uses `tool_system_role` if it is set, and otherwise describes the enabled `tool_manifests`."""

    def __init__(self, joins_any_system_message: bool = False) -> None:
        self.joins_any_system_message = joins_any_system_message

    def applies(self, settings: SessionConfig) -> bool:
        return bool(settings.enabled_tools) and model_facts(settings).supports_tools

    def build(self, context: PipelineContext) -> str | None:
        settings = context.settings
        if settings.tool_system_role is not None:
            return settings.tool_system_role
        groups = [_describe(one) for one in settings.tool_manifests if one.identifier in settings.enabled_tools]
        return element("tools", "\n".join([settings.texts.tool_guide, *groups])) if groups else None


def _describe(manifest: ToolManifest) -> str:
    lines = [manifest.system_role or manifest.description]
    for function in manifest.api:
        lines.append(f"- {tool_name(manifest.identifier, function.name, manifest.type)}: {function.description}")
    body = escape("\n".join(filter(None, lines)), quote=False)
    return element("group", body, name=manifest.title or manifest.identifier)


class HistorySummaryProvider(_StateProvider):
    """Adds `history_summary`. It quotes what users wrote, so by default it stays out of the system prompt."""

    def __init__(self, placement: Placement = "preface", joins_any_system_message: bool = False) -> None:
        self.placement = placement
        self.joins_any_system_message = joins_any_system_message

    def applies(self, settings: SessionConfig) -> bool:
        return bool(settings.history_summary)

    def build(self, context: PipelineContext) -> str:
        settings = context.settings
        summary = settings.history_summary or ""
        if settings.history_summary_format:
            return settings.history_summary_format.replace("{summary}", summary)
        return element("summary", f"{settings.texts.summary}\n{quoted(summary)}")


class KnowledgeProvider(_StateProvider):
    """Adds the turn's `knowledge` before the current question, so that the cached prefix survives."""

    placement = "tail"

    def build(self, context: PipelineContext) -> str | None:
        state = context.state
        return _listing("knowledge", state.settings.texts.knowledge, state.knowledge) if state.knowledge else None


class MemoriesProvider(_StateProvider):
    """Adds the turn's `memories` before the current question."""

    placement = "tail"

    def build(self, context: PipelineContext) -> str | None:
        state = context.state
        return _listing("memories", state.settings.texts.memories, state.memories) if state.memories else None


def _listing(tag: str, introduction: str, snippets: Sequence[Excerpt]) -> str | None:
    items = [
        element("item", quoted(one.text), id=one.id, source=one.source) for one in snippets if not is_blank(one.text)
    ]
    return element(tag, "\n".join([introduction, *items])) if items else None
