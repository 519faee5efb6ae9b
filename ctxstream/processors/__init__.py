"""The context engine: a history in, a request for the model out. No Kafka, no network, no clock."""

from ctxstream.processors.compaction.budget import TokenBudget
from ctxstream.processors.compaction.history_limit import HistoryLimit
from ctxstream.processors.engine.cache import RenderCache
from ctxstream.processors.engine.engine import ContextEngine
from ctxstream.processors.engine.presets import build_context, default_engine, lobechat_engine
from ctxstream.processors.engine.result import ContextResult
from ctxstream.processors.errors import CannotFit, ConfigError, CtxstreamError, InvalidMessage, ProcessorError
from ctxstream.processors.ledger.ledger import Ledger
from ctxstream.processors.messages.exchanges import Exchange
from ctxstream.processors.messages.message import Message, ToolCall
from ctxstream.processors.plugin.base import BaseProcessor, BaseProvider, Compactor, MessageTransform, Transform
from ctxstream.processors.plugin.composition import Conditional, Sequential
from ctxstream.processors.plugin.context import PipelineContext, Scope
from ctxstream.processors.providers.history_summary import HistorySummaryProvider
from ctxstream.processors.providers.inbox_guide import InboxGuideProvider
from ctxstream.processors.providers.snippets import KnowledgeProvider, MemoriesProvider
from ctxstream.processors.providers.system_role import SystemRoleInjector
from ctxstream.processors.providers.tool_system_role import ToolSystemRoleProvider
from ctxstream.processors.recall.recall import Recall
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.settings.tool_names import resolve_tool_name, tool_name
from ctxstream.processors.state.agent import AgentState
from ctxstream.processors.state.history import History
from ctxstream.processors.state.memory import Memory, SummaryTask
from ctxstream.processors.transforms.cleanup import MessageCleanupProcessor
from ctxstream.processors.transforms.content import MessageContentProcessor
from ctxstream.processors.transforms.input_template import InputTemplateProcessor
from ctxstream.processors.transforms.placeholders import PlaceholderVariablesProcessor
from ctxstream.processors.transforms.provider_rules import ProviderRulesProcessor
from ctxstream.processors.transforms.redact import RedactionProcessor
from ctxstream.processors.transforms.reorder import ToolMessageReorder
from ctxstream.processors.transforms.tool_calls import ToolCallProcessor
from ctxstream.processors.transforms.truncate import HistoryTruncateProcessor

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
