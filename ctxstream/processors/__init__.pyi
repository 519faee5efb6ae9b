from .compaction.budget import HistoryLimit, TokenBudget
from .engine.cache import RenderCache
from .engine.engine import ContextEngine
from .engine.presets import build_context, default_engine, lobechat_engine
from .engine.result import ContextResult
from .errors import CannotFit, ConfigError, CtxstreamError, InvalidMessage, ProcessorError
from .ledger.ledger import Ledger
from .messages.exchanges import Exchange
from .messages.message import Message, ToolCall
from .plugin.base import BaseProcessor, BaseProvider, Compactor, Conditional, MessageTransform, Sequential, Transform
from .plugin.context import PipelineContext, Scope
from .providers import (
    HistorySummaryProvider,
    InboxGuideProvider,
    KnowledgeProvider,
    MemoriesProvider,
    SystemRoleInjector,
    ToolSystemRoleProvider,
)
from .recall.recall import Recall
from .settings.session import SessionConfig
from .settings.tools import resolve_tool_name, tool_name
from .state.agent import AgentState
from .state.history import History
from .state.memory import Memory, SummaryTask
from .transforms.content import MessageContentProcessor
from .transforms.provider_rules import MessageCleanupProcessor, ProviderRulesProcessor
from .transforms.redact import RedactionProcessor
from .transforms.templates import InputTemplateProcessor, PlaceholderVariablesProcessor
from .transforms.tool_calls import ToolCallProcessor, ToolMessageReorder
from .transforms.truncate import HistoryTruncateProcessor

__all__ = [
    "AgentState",
    "BaseProcessor",
    "BaseProvider",
    "CannotFit",
    "Compactor",
    "Conditional",
    "ConfigError",
    "ContextEngine",
    "ContextResult",
    "CtxstreamError",
    "Exchange",
    "History",
    "HistoryLimit",
    "HistorySummaryProvider",
    "HistoryTruncateProcessor",
    "InboxGuideProvider",
    "InputTemplateProcessor",
    "InvalidMessage",
    "KnowledgeProvider",
    "Ledger",
    "MemoriesProvider",
    "Memory",
    "Message",
    "MessageCleanupProcessor",
    "MessageContentProcessor",
    "MessageTransform",
    "PipelineContext",
    "PlaceholderVariablesProcessor",
    "ProcessorError",
    "ProviderRulesProcessor",
    "Recall",
    "RedactionProcessor",
    "RenderCache",
    "Scope",
    "Sequential",
    "SessionConfig",
    "SummaryTask",
    "SystemRoleInjector",
    "TokenBudget",
    "ToolCall",
    "ToolCallProcessor",
    "ToolMessageReorder",
    "ToolSystemRoleProvider",
    "Transform",
    "build_context",
    "default_engine",
    "lobechat_engine",
    "resolve_tool_name",
    "tool_name",
]
