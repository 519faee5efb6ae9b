"""The context engine: an ordered list of processors that turns a history into a request."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypedDict, Unpack

from ctxstream.processors.compaction.summaries import cover
from ctxstream.processors.engine.assembly import assemble, stamped, under_current_policy
from ctxstream.processors.engine.blocking import run_blocking
from ctxstream.processors.engine.cache import RenderCache
from ctxstream.processors.engine.draft import Draft
from ctxstream.processors.engine.explaining import Explainer
from ctxstream.processors.engine.incremental import run_incrementally
from ctxstream.processors.engine.plan import Plan, plan_key
from ctxstream.processors.engine.result import ContextResult
from ctxstream.processors.engine.review import Review, review
from ctxstream.processors.engine.whole import run_whole
from ctxstream.processors.errors import ConfigError, CtxstreamError, ProcessorError
from ctxstream.processors.plugin.base import BaseProcessor
from ctxstream.processors.plugin.composition import Sequential
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.state.agent import AgentState, Snippet
from ctxstream.processors.state.history import History
from ctxstream.processors.state.memory import Memory

Settings = SessionConfig | Mapping[str, Any] | None
_MOST_PLANS = 256


class RunOptions(TypedDict, total=False):
    memory: Memory
    """The previous result's, so that earlier compaction stands."""
    cache: RenderCache
    session_id: str
    now: int
    """Epoch milliseconds. Without it, time variables are expanded only in messages that have `created_at`."""
    knowledge: Sequence[str | Mapping[str, Any]]
    memories: Sequence[str | Mapping[str, Any]]
    summary_wait_ms: int
    """Set it if you will answer `ContextResult.summary_task`."""
    explain: bool


class Release(NamedTuple):
    memory: Memory
    still_needed: frozenset[int]
    """Positions below the boundary that must stay in the history all the same."""


class ContextEngine:
    def __init__(self, pipeline: Iterable["BaseProcessor | ContextEngine"] = (), incremental: bool = True) -> None:
        """With `incremental` off, every processor gets the whole context even where less would do."""
        self._pipeline: tuple[BaseProcessor, ...] = ()
        self._plans: dict[str, Plan] = {}
        self.incremental = incremental
        for processor in pipeline:
            self.add(processor)

    @property
    def processors(self) -> list[BaseProcessor]:
        return list(self._pipeline)

    def add(self, processor: "BaseProcessor | ContextEngine", before: str | None = None) -> Self:
        """Append, or insert before the processor of that name. An engine becomes one nested step."""
        if isinstance(processor, ContextEngine):
            processor = Sequential(processor.processors)
        if not isinstance(processor, BaseProcessor):
            raise ConfigError(f"a pipeline holds instances of BaseProcessor, not {processor!r}")
        names = [existing.name for existing in self._pipeline]
        if before is not None and before not in names:
            raise ConfigError(f"the pipeline has no processor named {before}")
        index = len(names) if before is None else names.index(before)
        return self._become((*self._pipeline[:index], processor, *self._pipeline[index:]))

    def remove(self, name: str) -> Self:
        return self._become(tuple(processor for processor in self._pipeline if processor.name != name))

    def clear(self) -> Self:
        return self._become(())

    def clone(self) -> "ContextEngine":
        """A new list of the same processors."""
        return ContextEngine(self._pipeline, self.incremental)

    def validate(self, config: Settings = None) -> Review:
        return review(self._pipeline, None if config is None else SessionConfig.parse(config))

    def process(self, messages: Iterable[Any], config: Settings = None, **options: Unpack[RunOptions]) -> ContextResult:
        """Build the request. Raises `InvalidMessage`, `ConfigError`, `CannotFit` or `ProcessorError`."""
        may_suspend = any(processor.is_async for processor in self._pipeline)
        return run_blocking(self.aprocess(messages, config, **options), may_suspend)

    async def aprocess(
        self, messages: Iterable[Any], config: Settings = None, **options: Unpack[RunOptions]
    ) -> ContextResult:
        state = AgentState(
            messages if isinstance(messages, History) else History.of(messages),
            SessionConfig.parse(config),
            options.get("session_id", ""),
            options.get("now"),
            snippets(options.get("knowledge", ())),
            snippets(options.get("memories", ())),
            options.get("summary_wait_ms"),
        )
        memory, cache = options.get("memory", Memory()), options.get("cache") or RenderCache()
        return await self.run(state, memory, cache, options.get("explain", False))

    async def run(self, state: AgentState, memory: Memory, cache: RenderCache, explain: bool = False) -> ContextResult:
        """`aprocess` for a caller that has already validated its input."""
        explainer = Explainer() if explain else None
        with _Guard(cache):
            plan = self._plan(state.settings, cache)
            memory = under_current_policy(memory, plan)
            draft = await self._draft(plan, state, memory, cache, explainer)
            result = assemble(draft, plan, state, memory, cache)
            if explainer:
                result.explanation = explainer.explain(result, draft.ledger)
        return result

    async def release(self, state: AgentState, memory: Memory, cache: RenderCache, boundary: int) -> Release:
        """Prepare for the messages below position `boundary` to leave the history: summarize any that still show."""
        with _Guard(cache):
            plan = self._plan(state.settings, cache)
            memory = under_current_policy(memory, plan)
            draft = await self._draft(plan, state, memory, cache, None)
            ledger = draft.ledger
            ledger.begin(state, draft.frame, memory)
            if draft.compactors:
                cover(ledger, boundary)
        memory = stamped(ledger.memory, plan)._replace(floor=boundary, cut=max(ledger.memory.cut, boundary))
        needed = [
            entry
            for entry in ledger.entries
            if entry.end >= boundary or entry.permanent or entry is ledger.question or entry.position == memory.held
        ]
        positions = {message.origin.position for entry in needed for message in entry.exchange.messages}
        return Release(memory, frozenset(positions | {stored.position for stored in state.history if stored.permanent}))

    async def _draft(
        self, plan: Plan, state: AgentState, memory: Memory, cache: RenderCache, explainer: Explainer | None
    ) -> Draft:
        # A trace reports whole-context token counts, which only the whole-context path has.
        if self.incremental and plan.is_incremental and not explainer and not state.settings.include_context_trace:
            return run_incrementally(plan, state, memory, cache)
        return await run_whole(plan, state, cache, explainer.observe if explainer else None)

    def _plan(self, settings: SessionConfig, cache: RenderCache) -> Plan:
        plan = cache.plan
        if plan is None or plan.pipeline is not self._pipeline or cache.settings is not settings:
            key = plan_key(settings)
            plan = self._plans.pop(key, None) or Plan(self._pipeline, settings)
            self._plans[key] = cache.plan = plan
            cache.settings = settings
            if len(self._plans) > _MOST_PLANS:
                self._plans.pop(next(iter(self._plans)), None)
        return plan

    def _become(self, pipeline: tuple[BaseProcessor, ...]) -> Self:
        self._pipeline, self._plans = pipeline, {}
        return self


def snippets(items: Iterable[str | Mapping[str, Any]]) -> tuple[Snippet, ...]:
    return tuple(Snippet(item) if isinstance(item, str) else Snippet(**item) for item in items)


class _Guard:
    """Drops the ledger of a run that failed, since it may be half updated, and names a failure that has no name."""

    __slots__ = ("_cache",)

    def __init__(self, cache: RenderCache) -> None:
        self._cache = cache

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._cache.incremental = None
            if isinstance(error, Exception) and not isinstance(error, CtxstreamError):
                raise ProcessorError("target", f"the messages cannot be rendered: {type(error).__name__}") from error
