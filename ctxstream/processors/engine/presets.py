"""The built-in pipelines, and the one call that does the whole job."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, Unpack

from ctxstream.processors.compaction.budget import HistoryLimit, TokenBudget
from ctxstream.processors.engine.engine import ContextEngine, RunOptions, Settings
from ctxstream.processors.engine.result import ContextResult
from ctxstream.processors.errors import ConfigError
from ctxstream.processors.providers import (
    HistorySummaryProvider,
    InboxGuideProvider,
    KnowledgeProvider,
    MemoriesProvider,
    SystemRoleInjector,
    ToolSystemRoleProvider,
)
from ctxstream.processors.recall.recall import Recall
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.settings.validation import did_you_mean
from ctxstream.processors.transforms.content import MessageContentProcessor
from ctxstream.processors.transforms.provider_rules import MessageCleanupProcessor, ProviderRulesProcessor
from ctxstream.processors.transforms.redact import RedactionProcessor
from ctxstream.processors.transforms.templates import InputTemplateProcessor, PlaceholderVariablesProcessor
from ctxstream.processors.transforms.tool_calls import ToolCallProcessor, ToolMessageReorder
from ctxstream.processors.transforms.truncate import HistoryTruncateProcessor


def default_engine() -> ContextEngine:
    """Return the pipeline whose requests are valid, within budget, and friendly to the prompt cache."""
    return ContextEngine(
        [
            SystemRoleInjector(),
            InboxGuideProvider(),
            ToolSystemRoleProvider(),
            HistorySummaryProvider(),
            MemoriesProvider(),
            KnowledgeProvider(),
            ToolMessageReorder(),
            InputTemplateProcessor(),
            PlaceholderVariablesProcessor(),
            MessageContentProcessor(),
            ToolCallProcessor(),
            RedactionProcessor(),
            MessageCleanupProcessor(),
            ProviderRulesProcessor(),
            HistoryLimit(),
            TokenBudget(),
            Recall(),
        ]
    )


def lobechat_engine() -> ContextEngine:
    """Return the pipeline that matches LobeChat's eleven processors, less their defects.

    It neither compacts nor repairs.
    """
    return ContextEngine(
        [
            HistoryTruncateProcessor(),
            SystemRoleInjector(),
            InboxGuideProvider(joins_any_system_message=True),
            ToolSystemRoleProvider(joins_any_system_message=True),
            HistorySummaryProvider(placement="head", joins_any_system_message=True),
            InputTemplateProcessor(expand_variables=False),
            PlaceholderVariablesProcessor(in_chat=True),
            MessageContentProcessor(file_context=False),
            ToolCallProcessor(describe_calls=False),
            ToolMessageReorder(keep_strays=False),
            MessageCleanupProcessor(keep=("reasoning",)),
        ],
        incremental=False,  # Some of its steps depend on the order in which results arrived.
    )


PIPELINES: dict[str, Callable[[], ContextEngine]] = {"default": default_engine, "lobechat": lobechat_engine}


def build_context(messages: Iterable[Any], config: Settings = None, **options: Unpack[RunOptions]) -> ContextResult:
    """Run the built-in pipeline that `config` names."""
    settings = SessionConfig.parse(config)
    return _shared_engine(settings.pipeline).process(messages, settings, **options)


@cache
def _shared_engine(name: str) -> ContextEngine:
    if name not in PIPELINES:
        raise ConfigError(f"pipeline: no such pipeline{did_you_mean(name, PIPELINES)}")
    return PIPELINES[name]()
