"""A kit for testing plugins: builders, a conversation player, a scripted summarizer and a validity check."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ctxstream.processors.engine.cache import RenderCache
from ctxstream.processors.engine.engine import ContextEngine, Settings, run_blocking
from ctxstream.processors.engine.presets import default_engine
from ctxstream.processors.engine.result import ContextResult
from ctxstream.processors.formats import format_for
from ctxstream.processors.formats.rules import violations
from ctxstream.processors.plugin.base import BaseProcessor, Sequential
from ctxstream.processors.plugin.context import Metadata, PipelineContext, Scope
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.state.agent import AgentState
from ctxstream.processors.state.history import History
from ctxstream.processors.state.memory import Memory, SummaryTask

__all__ = [
    "ScriptedSummarizer",
    "assistant",
    "call",
    "make_context",
    "play",
    "result",
    "run_processor",
    "system",
    "user",
    "violations",
]

Fields = dict[str, Any]
_SUMMARY_WAIT_MS = 60_000


def system(content: Any, **fields: Any) -> Fields:
    """Make a system message."""
    return {"role": "system", "content": content, **fields}


def user(content: Any, **fields: Any) -> Fields:
    """Make a user message."""
    return {"role": "user", "content": content, **fields}


def assistant(content: Any = None, *calls: Fields, **fields: Any) -> Fields:
    """Make an assistant message, with the tool calls made by `call`."""
    return {"role": "assistant", "content": content, **({"tool_calls": list(calls)} if calls else {}), **fields}


def call(call_id: str, name: str = "lookup", /, **arguments: Any) -> Fields:
    """Make a tool call with these arguments."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


def result(call_id: str, content: Any, **fields: Any) -> Fields:
    """Make the result of the call with this id."""
    return {"role": "tool", "tool_call_id": call_id, "content": content, **fields}


def make_context(messages: Iterable[Any], config: Settings = None, session_id: str = "test") -> PipelineContext:
    """Make the context that the first processor of a pipeline is given."""
    settings = SessionConfig.parse(config)
    state, target = AgentState(History.of(messages), settings, session_id), format_for(settings)
    metadata = Metadata(lambda: target.rendered(state.messages).tokens, settings.max_context_tokens, settings.model)
    return PipelineContext(state, list(state.messages), metadata, Scope(settings, session_id, target))


def run_processor(processor: BaseProcessor, context: PipelineContext) -> PipelineContext:
    """Run one processor, sync or async, with the engine's checks."""
    return run_blocking(processor.run(context), processor.is_async or isinstance(processor, Sequential))


class ScriptedSummarizer:
    """Stands in for an LLM. `reply` is text, a function of the task, or None to fail. `delay` is in requests."""

    def __init__(self, reply: str | Callable[[SummaryTask], str | None] | None, delay: int = 0) -> None:
        self._reply, self._delay = reply, delay
        self._wait = 0
        self.tasks: list[SummaryTask] = []

    def answer(self, built: ContextResult) -> Memory:
        """Return the result's memory, with the pending task answered if its time has come."""
        if built.summary_task:
            self.tasks.append(built.summary_task)
            self._wait = self._delay
        self._wait -= 1
        if self._wait != -1 or not self.tasks:
            return built.memory
        task = self.tasks[-1]
        return built.memory.with_summary(task.id, self._reply(task) if callable(self._reply) else self._reply, "failed")


def play(
    messages: Iterable[Mapping[str, Any]],
    config: Settings = None,
    engine: ContextEngine | None = None,
    summarizer: ScriptedSummarizer | None = None,
) -> Iterator[ContextResult]:
    """Feed one message at a time, as a worker does, and yield each request that falls due."""
    settings, engine = SessionConfig.parse(config), engine or default_engine()
    history, memory, cache = History(), Memory(), RenderCache()
    llm: Any = {"summary_wait_ms": _SUMMARY_WAIT_MS} if summarizer else {}
    for message in messages:
        history = history.add(message)
        if cache.grouping(history).awaited_unless_due(settings.answered_tools) is None:
            built = engine.process(history, settings, memory=memory, cache=cache, **llm)
            memory = summarizer.answer(built) if summarizer else built.memory
            yield built
