"""Expand `{{variables}}`."""

from ctxstream.processors.messages.message import SYSTEM_ROLES, Message
from ctxstream.processors.plugin.base import MessageTransform
from ctxstream.processors.plugin.context import Scope
from ctxstream.processors.transforms.variables import expand


class PlaceholderVariablesProcessor(MessageTransform):
    """Expands the system prompt. With `in_chat`, user and assistant messages too. Never what a tool returned."""

    def __init__(self, in_chat: bool = False) -> None:
        self._kinds = ("head", *SYSTEM_ROLES, "user", "assistant") if in_chat else ("head",)
        self._keeps_bare_text = not in_chat

    def transform_message(self, message: Message, scope: Scope) -> Message:
        if message.origin.kind not in self._kinds:
            return message
        expanded = message.map_text(lambda text: expand(text, message.origin, scope))
        scope.count("expanded", expanded is not message)
        return expanded
