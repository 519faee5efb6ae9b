"""Instructions for the enabled tools."""

from html import escape

from ctxstream.processors.messages.message import element
from ctxstream.processors.plugin.base import BaseProvider
from ctxstream.processors.plugin.context import PipelineContext
from ctxstream.processors.settings.models import model_facts
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.settings.tools import ToolManifest, tool_name


class ToolSystemRoleProvider(BaseProvider):
    """Uses `tool_system_role` if it is set, and otherwise describes the enabled `tool_manifests`."""

    reads_messages = False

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
