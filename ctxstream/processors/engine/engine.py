"""The context engine: an ordered list of processors that turns a history into a request."""

import asyncio
import math
from collections import Counter
from collections.abc import Coroutine, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import dropwhile, takewhile
from typing import Any, NamedTuple, NoReturn, Self, TypedDict, TypeVar, Unpack
from weakref import WeakValueDictionary

from ctxstream.processors.compaction.summaries import release_before
from ctxstream.processors.engine.assembly import assemble
from ctxstream.processors.engine.cache import RenderCache
from ctxstream.processors.engine.plan import RunPlan
from ctxstream.processors.engine.result import ContextResult, Explainer
from ctxstream.processors.engine.runner import Runner
from ctxstream.processors.errors import ConfigError, CtxstreamError, ProcessorError
from ctxstream.processors.plugin.base import BaseProcessor, Compactor, Sequential, flattened
from ctxstream.processors.plugin.context import Placeholders
from ctxstream.processors.settings.models import model_facts
from ctxstream.processors.settings.session import SessionConfig, read_only
from ctxstream.processors.state.agent import AgentState, Excerpt
from ctxstream.processors.state.history import History
from ctxstream.processors.state.memory import Memory
from ctxstream.processors.tokens.calibration import (
    holds_hosted_call,
    read_overflow,
    read_usage,
    with_overflow,
    with_usage,
)
from ctxstream.processors.transforms.templates import CHANGES_EVERY_TURN, PLACEHOLDER

T = TypeVar("T")
Settings = SessionConfig | Mapping[str, Any] | None


class RunOptions(TypedDict, total=False):
    memory: Memory
    """Pass the previous result's memory, so that earlier compaction stands."""
    cache: RenderCache
    session_id: str
    now: int
    """The time in epoch milliseconds. Without it, time variables need a message's `created_at`."""
    knowledge: Sequence[str | Mapping[str, Any]]
    memories: Sequence[str | Mapping[str, Any]]
    owner: str
    metadata: Any
    summary_wait_ms: int
    """Set it if you will answer `ContextResult.summary_task`."""
    explain: bool
    usage: object
    """The model API's usage object for the request that `memory` came with."""
    overflow: str | None
    """The model API's error, if it refused that request as too long. This one is then smaller."""


class Review(NamedTuple):
    errors: list[str]
    warnings: list[str]

    @property
    def valid(self) -> bool:
        return not self.errors


class ContextEngine:
    """An ordered list of processors that turns a history into a request. One engine serves any number of sessions."""

    def __init__(self, pipeline: Iterable["BaseProcessor | ContextEngine"] = (), incremental: bool = True) -> None:
        """With `incremental` off, every processor gets the whole context even where less would do."""
        self._pipeline: tuple[BaseProcessor, ...] = ()
        self._plans: WeakValueDictionary[int, RunPlan] = WeakValueDictionary()
        """Plans are found by the identity of their settings, and freed with the last session that uses them."""
        self.incremental = incremental
        for processor in pipeline:
            self.add(processor)

    @property
    def processors(self) -> list[BaseProcessor]:
        """Return a copy of the pipeline."""
        return list(self._pipeline)

    def add(self, processor: "BaseProcessor | ContextEngine", before: str | None = None) -> Self:
        """Append, or insert before the processor of that name. An engine becomes one nested step."""
        if isinstance(processor, ContextEngine):
            processor = Sequential(processor.processors)
        if not isinstance(processor, BaseProcessor):
            raise ConfigError(f"a pipeline holds instances of BaseProcessor, not {processor!r}")
        for step in flattened([processor]):
            if not isinstance(step, Hashable):  # The caches find its work by its hash, which `@dataclass` takes away.
                type(step).__hash__ = object.__hash__
        names = [existing.name for existing in self._pipeline]
        if before is not None and before not in names:
            raise ConfigError(f"the pipeline has no processor named {before}")
        index = len(names) if before is None else names.index(before)
        return self._become((*self._pipeline[:index], processor, *self._pipeline[index:]))

    def remove(self, name: str) -> Self:
        """Take out the processor of that name, if there is one."""
        return self._become(tuple(processor for processor in self._pipeline if processor.name != name))

    def clear(self) -> Self:
        """Take out all processors."""
        return self._become(())

    def clone(self) -> "ContextEngine":
        """Return a new engine with the same processors."""
        return ContextEngine(self._pipeline, self.incremental)

    def validate(self, config: Settings = None) -> Review:
        """Find errors in the pipeline, and warnings about it under these settings, without running it."""
        return _review(self._pipeline, None if config is None else SessionConfig.parse(config))

    def process(self, messages: Iterable[Any], config: Settings = None, **options: Unpack[RunOptions]) -> ContextResult:
        """Build the request. Raises `InvalidMessage`, `ConfigError`, `CannotFit` or `ProcessorError`."""
        may_suspend = any(processor.is_async for processor in self._pipeline)
        return run_blocking(self.aprocess(messages, config, **options), may_suspend)

    async def aprocess(
        self, messages: Iterable[Any], config: Settings = None, **options: Unpack[RunOptions]
    ) -> ContextResult:
        """Do what `process` does, from async code."""
        if unknown := sorted(options.keys() - RunOptions.__annotations__):
            raise TypeError(f"{unknown[0]} is not an option; settings go in the second argument, `config`")
        state = AgentState(
            messages if isinstance(messages, History) else History.of(messages),
            SessionConfig.parse(config),
            options.get("session_id", ""),
            options.get("now"),
            snippets(options.get("knowledge", ())),
            snippets(options.get("memories", ())),
            options.get("summary_wait_ms"),
            options.get("owner"),
            metadata=options.get("metadata"),
        )
        memory, cache = options.get("memory", Memory()), options.get("cache") or RenderCache()
        if (usage := read_usage(options.get("usage"))) and not holds_hosted_call(_last_answer(state.history)):
            memory = memory._replace(calibration=with_usage(memory.calibration, usage.input_tokens))
        return await self.run(state, memory, cache, options.get("explain", False), options.get("overflow"))

    async def run(
        self, state: AgentState, memory: Memory, cache: RenderCache, explain: bool = False, overflow: str | None = None
    ) -> ContextResult:
        """Build the request from input that the caller has already validated."""
        if overflow is not None:
            # If no request is remembered, the refused one is taken to be what would be built now.
            known = memory.calibration or (await self.run(state, memory, RenderCache())).memory.calibration
            memory = memory._replace(calibration=with_overflow(known, read_overflow(overflow)))
        explainer = Explainer() if explain else None
        try:
            plan, state, memory = await self._prepare(state, memory, cache)
            result = await assemble(Runner(plan, state, cache, explainer), memory)
            if plan.placeholders:
                result.memory = result.memory._replace(numbered=plan.placeholders.digests)
            if explainer and cache.ledger:
                result.explanation = await explainer.explain(result, cache.ledger, cache.joiner.pieces, plan.masking)
        except BaseException as error:
            _abandon(cache, error)
        return result

    async def release(
        self, state: AgentState, memory: Memory, cache: RenderCache, boundary: int, keeps_more: bool = True
    ) -> tuple[Memory, frozenset[int]]:
        """Prepare for the messages below position `boundary` to leave the history: summarize any that still show.

        The opening request, the newest system notes and exempt results stay, unless `keeps_more` is off. Returns the
        new memory, and the positions of the messages that must stay in the history.
        """
        try:
            plan, state, memory = await self._prepare(state, memory, cache)
            ledger, surroundings = await (runner := Runner(plan, state, cache)).run()
            ledger.begin(state, surroundings, memory, plan.budget.room(memory.calibration), plan.schema_tokens)
            release_before(ledger, boundary, keeps_more, summarizes=bool(runner.context.compactors))
        except BaseException as error:
            _abandon(cache, error)
        numbered = plan.placeholders.digests if plan.placeholders else ledger.memory.numbered
        memory = plan.stamped(ledger.memory)._replace(floor=boundary, numbered=numbered)
        needed = [entry for entry in ledger.entries if entry.end >= boundary or ledger.shows(entry)]
        # A user's words may share their stored message with results, which must not lose their calls.
        starts = {entry.position for entry in needed}
        needed += [entry for entry in ledger.entries if entry.end in starts]
        positions = {one for entry in needed for message in entry.exchange.messages for one in message.origin.positions}
        return memory, frozenset(positions | {stored.position for stored in state.history if stored.permanent})

    async def _prepare(
        self, state: AgentState, memory: Memory, cache: RenderCache
    ) -> tuple[RunPlan, AgentState, Memory]:
        """Find the plan for the state's settings, and bring the state and the memory into line with it."""
        settings, plan = state.settings, cache.plan
        # The caller's own settings may have changed in place.
        is_current = plan and cache.settings is settings and (plan.settings is settings or plan.settings == settings)
        held = plan.placeholders if plan else None
        # A run whose memory was not kept, as after a dry run, may have left numbers in the cache that are still free.
        if held and held.digests is not memory.numbered and held.digests != memory.numbered:
            held = plan = None
        if not (plan and is_current and plan.pipeline is self._pipeline):
            cache.plan = plan = self._plan_for(settings, held, memory)
            cache.settings = settings
        if masking := plan.masking:
            # The settings and the summary reach a request without passing through the pipeline.
            plan = await plan.masked(masking)
            masking = plan.masking or masking  # The text that replaces a secret is masked too.
            # A summary may be older than the masking.
            memory = await masking.memory(memory, state.session_id, with_summary=memory.policy != plan.policy)
            if memory.policy + "+" == plan.policy:  # 0.2.0 compacted it under the same rules, so that stands.
                memory = memory._replace(policy=plan.policy)
        if plan.settings is not settings:
            state = state._replace(settings=plan.settings)
        if memory.budget and (plan.budget.tokens > memory.budget or plan.policy != memory.policy):
            memory = plan.stamped(memory.reopened())
        return plan, state, memory

    def _plan_for(self, settings: SessionConfig, held: Placeholders | None, memory: Memory) -> RunPlan:
        if settings.redact_personal:
            return RunPlan(self._pipeline, self.incremental, read_only(settings), held or Placeholders(memory.numbered))
        plan = self._plans.get(id(settings)) or RunPlan(self._pipeline, self.incremental, read_only(settings))
        return self._plans.setdefault(id(plan.settings), plan)

    def _become(self, pipeline: tuple[BaseProcessor, ...]) -> Self:
        self._pipeline, self._plans = pipeline, WeakValueDictionary()
        return self


def run_blocking(coroutine: Coroutine[Any, Any, T], may_suspend: bool) -> T:
    """Run one of the engine's coroutines from sync code, whether or not an event loop is running."""
    if may_suspend:
        # A thread of its own, since this one may already be running a loop.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, coroutine).result()
    try:
        coroutine.send(None)
    except StopIteration as finished:
        result: T = finished.value
        return result
    coroutine.close()
    raise RuntimeError("a processor awaited something without being declared with `async def`")


def _last_answer(history: History) -> list[dict[str, Any]]:
    from_answer = dropwhile(lambda one: one.kind != "assistant", reversed(history))
    return [one.fields() for one in takewhile(lambda one: one.kind == "assistant", from_answer)]


def snippets(items: Iterable[str | Mapping[str, Any]]) -> tuple[Excerpt, ...]:
    if isinstance(items, str | Mapping):
        raise TypeError("knowledge and memories are lists, even of one item")
    return tuple(Excerpt(item) if isinstance(item, str) else Excerpt(**item) for item in items)


def _abandon(cache: RenderCache, error: BaseException) -> NoReturn:
    """Give up a run that failed, and raise its error as one of ours."""
    cache.key = None  # The run may have left its stages half updated.
    if isinstance(error, Exception) and not isinstance(error, CtxstreamError):
        raise ProcessorError("target", f"the messages cannot be rendered: {type(error).__name__}") from error
    raise error


def _review(pipeline: Sequence[BaseProcessor], settings: SessionConfig | None) -> Review:
    steps = list(flattened(pipeline))
    errors = [] if steps else ["the pipeline is empty"]
    errors += [
        f"{count} processors are named {name}" for name, count in Counter(p.name for p in pipeline).items() if count > 1
    ]
    for index, processor in enumerate(steps):
        too_early = next((earlier for earlier in steps[:index] if isinstance(earlier, processor.runs_before)), None)
        if too_early:
            errors.append(f"{processor.name} must run before {too_early.name}")
    warnings = list(_about_prompt(settings)) if settings else []
    if settings and (settings.max_output_tokens or 0) > (cap := model_facts(settings).max_output_tokens or math.inf):
        warnings.append(f"max_output_tokens is above the {cap} that {settings.model} allows")
    if steps and not any(isinstance(processor, Compactor) for processor in steps):
        warnings.append("no processor compacts, so a history beyond max_context_tokens is an error")
    return Review(errors, warnings)


def _about_prompt(settings: SessionConfig) -> Iterator[str]:
    values = {name: str(value) for name, value in settings.variables.items()}
    for setting in ("system_prompt", "inbox_guide", "tool_system_role"):
        names = _placeholders(getattr(settings, setting) or "")
        for _ in range(settings.variable_depth):
            names |= {inner for name in names for inner in _placeholders(values.get(name, ""))}
        if changing := [name for name in CHANGES_EVERY_TURN if name in names and name not in values]:
            yield f"{setting} uses {{{{{changing[0]}}}}}, so it changes on every turn and defeats the prompt cache"


def _placeholders(text: str) -> set[str]:
    return {name.strip() for name in PLACEHOLDER.findall(text)}
