"""Run a pipeline's processors in order, doing again only what the turn has changed.

The request is held in two parts: the conversation, as a `Stage`, and the few messages around it. Transforms are put
off until something reads their output, which is usually the ledger, and then only for the exchanges that it shows.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from operator import attrgetter
from time import perf_counter
from typing import Any

from ctxstream.processors.engine.cache import RenderCache
from ctxstream.processors.engine.masking import Masking
from ctxstream.processors.engine.plan import Batch, RunPlan, batches, is_built_in
from ctxstream.processors.engine.result import Explainer, Step
from ctxstream.processors.engine.stages import Stage, Transformed, text_change
from ctxstream.processors.engine.surroundings import Surroundings, SurroundingsChange, split
from ctxstream.processors.errors import ProcessorError
from ctxstream.processors.ledger.ledger import Ledger, RenderedSurroundings
from ctxstream.processors.messages.exchanges import Exchange
from ctxstream.processors.messages.message import Message
from ctxstream.processors.plugin.base import BaseProcessor, BaseProvider, Compactor, Sequential, Transform, awaited
from ctxstream.processors.plugin.context import MessageView, Metadata, PipelineContext, raw
from ctxstream.processors.state.agent import AgentState

_NAME = attrgetter("name")


class Runner:
    """A runner takes one request through the pipeline, up to compaction."""

    _waiting: tuple[Transform, ...] = ()
    """These transforms follow `_stage`, and nothing has read their output yet."""
    _nested: tuple[BaseProcessor, ...] = ()
    """Groups of processors have chosen these members so far."""

    def __init__(
        self, plan: RunPlan, state: AgentState, cache: RenderCache, explainer: Explainer | None = None
    ) -> None:
        self.plan, self.state, self.cache, self._explainer = plan, state, cache, explainer
        self._is_observed = plan.settings.include_context_trace or explainer is not None
        self.steps: list[Step] = []
        cache.begin_run(plan, state)
        self._stage: Stage = cache.stored
        self._around = cache.stored.head
        self._counted: dict[int, int] = {}
        metadata = Metadata(self._token_count, plan.budget.tokens, plan.settings.model)
        self.context = PipelineContext(state, [], metadata, plan.scope(state.session_id))

    async def run(self) -> tuple[Ledger, RenderedSurroundings]:
        plan = self.plan
        pipeline = batches(plan.active, plan.incremental, is_observed=True) if self._is_observed else plan.batches
        await self._run_all(pipeline)
        if plan.masking:
            await self._mask_last(plan.masking)
        ledger = self.cache.ledger_after(self._stage, self._waiting)
        return ledger, self._around.rendered(plan.target, ledger.known)

    async def _mask_last(self, masking: Masking) -> None:
        """An aborted run has a request too, so an abort does not stop these steps."""
        reason, self.context.abort_reason = self.context.abort_reason, None
        for step in masking.last_steps(self._nested, is_aborted=reason is not None):
            await self._run_all(batches([step], incremental=True, is_observed=self._is_observed))
            reason, self.context.abort_reason = self.context.abort_reason if reason is None else reason, None
        self.context.abort_reason = reason

    async def _run_all(self, pipeline: list[Batch]) -> None:
        for kind, processors, is_alone in pipeline:
            if self.context.abort_reason is not None:
                break
            if kind is Compactor:
                self.context.compactors += processors
            elif is_alone:
                await (self._run_observed if self._is_observed else self._run_or_skip)(kind, *processors)
            elif kind is Transform:
                self._transform(processors)
            else:
                await self._provide(processors)

    async def _run_observed(self, kind: type[BaseProcessor], processor: BaseProcessor) -> None:
        overhead, before = self.plan.target.overhead, self._messages(None) if self._explainer else []
        index, tokens_before = len(self.steps), overhead + self._token_count()
        await self._run_or_skip(kind, processor)
        step = self.steps[index]
        step.tokens_before = tokens_before
        if step is self.steps[-1]:  # Otherwise it is a group, whose members have told what they did.
            step.tokens_after = overhead + self._token_count()
            if self._explainer:
                self._explainer.observe(step.name, before, self._messages(None))
        if kind is Transform and step.error is None and isinstance(self._stage, Transformed):
            step.counters = dict(self._stage.counters)  # These cover earlier turns' exchanges too.
            step.add(self.cache.surroundings[processor,].counters.get(0, {}))

    async def _run_or_skip(self, kind: type[BaseProcessor], processor: BaseProcessor) -> None:
        """Skipping undoes the processor's work on every message, so none of that work can be put off."""
        if processor.on_error != "skip":
            return await self._run(kind, processor)
        before, index = (self._catch_up(), self._around, self.context), len(self.steps)
        self.context = self.context.clone()
        try:
            await self._run(kind, processor)
            self._catch_up()
        except ProcessorError as error:
            (self._stage, self._around, self.context), self._waiting = before, ()
            self.steps[index:] = [Step(processor.name, self.steps[index].seconds, error=error.reason)]

    async def _run(self, kind: type[BaseProcessor], processor: Any) -> None:
        try:
            if kind is BaseProvider:
                await self._provide([processor])
            elif kind is Transform:
                self._transform((processor,))
            elif kind is Sequential:
                self._start_step(processor, with_messages=type(processor) is not Sequential)
                self._nested += (members := tuple(processor.choose(self.context)))
                await self._run_all(batches(self.plan.running(members), self.plan.incremental, self._is_observed))
            else:
                await self._rewrite(processor)
        except ProcessorError:
            raise
        except Exception as error:
            raise processor.failure(error) from error

    def _start_step(self, processor: BaseProcessor, with_messages: bool) -> Step:
        self.steps.append(step := Step(processor.name))
        self.context.scope.counters = step.counters
        self.context.messages = MessageView(self._messages(self.state.now)) if with_messages else []
        return step

    def _transform(self, transforms: tuple[Transform, ...]) -> None:
        self.steps += (steps := list(map(Step, map(_NAME, transforms))))
        self.cache.transformer.steps.update(zip(transforms, steps, strict=True))
        # This comes first whether or not the exchanges are put off, so placeholders are numbered in one order.
        self._change_surroundings(transforms, steps)
        self._waiting += transforms
        # A stage that was read once stays in use, so that the ledger is not built anew on another.
        while self._waiting and self._waiting[0] in self._stage.transformed:
            self._advance()

    async def _provide(self, providers: Iterable[BaseProvider]) -> None:
        context = self.context
        for provider in providers:
            try:
                step = self._start_step(provider, provider.reads_messages)
                given, started = context.messages and raw(context.messages), perf_counter()
                text: Any = provider.build(context) if provider.should_inject(context) else None
                if text is not None and not isinstance(text := await awaited(provider, text), str | None):
                    raise ProcessorError(provider.name, f"built {type(text).__name__}, not text")
                step.seconds = perf_counter() - started
                if given and context.messages != given:
                    self._take_messages(provider)
            except ProcessorError:
                raise
            except Exception as error:
                raise provider.failure(error) from error
            if text:
                self._change_surroundings((provider,), [step], text)
            if context.abort_reason is not None:
                break

    async def _rewrite(self, processor: BaseProcessor) -> None:
        step, tokens, started = self._start_step(processor, with_messages=True), self._token_count(), perf_counter()
        self.context = await processor.run(self.context)
        step.seconds = perf_counter() - started
        self._take_messages(processor)
        step.token_change = self._token_count() - tokens

    def _take_messages(self, processor: BaseProcessor) -> None:
        """Go on from the list of messages that the processor left in the context."""
        context, stage = self.context, self._stage.rewritten[processor]
        around, conversation = split(raw(context.messages), stage.messages())
        stage.update(conversation, self.cache.stored)
        self._stage, self._around = stage, Surroundings.of(around, self._around.repairs_ends or context.repairs_ends)
        context.messages, context.metadata.count_tokens = [], self._token_count

    def _change_surroundings(
        self, processors: tuple[BaseProcessor, ...], steps: Sequence[Step], text: str | None = None
    ) -> None:
        """Inject a provider's text, or run transforms, unless the last turn did so with the same input."""
        given, last = self._around, self.cache.surroundings.get(processors)
        if last is None or last.given != given or last.text != text or (last.reads_time and last.now != self.state.now):
            last = self.cache.surroundings[processors] = self._new_change(processors, steps, text, last)
        self._around = last.output
        for index in last.counters:
            steps[index].add(last.counters[index])

    def _new_change(
        self, processors: Sequence[Any], steps: Sequence[Step], text: str | None, last: SurroundingsChange | None
    ) -> SurroundingsChange:
        given, state, scope = self._around, self.state, self.plan.scope(self.state.session_id)
        context = PipelineContext(state, given.at(state.now), self.context.metadata, scope)
        counters, changes = {}, []
        for index, processor in enumerate(processors):
            before = context.messages.copy()
            try:
                processor.inject(context, text) if text else processor.process(context)
            except Exception as error:
                raise processor.failure(error) from error
            if scope.counters:
                counters[index], scope.counters = scope.counters, {}
            if context.messages != before:
                changes.append((steps[index], before, context.messages.copy()))
        output = Surroundings.of(context.messages, given.repairs_ends or context.repairs_ends)
        if last and last.output == output:
            output = last.output  # It is rendered already.
        else:
            for step, before, after in changes:
                step.token_change += text_change(before, after, scope.target.counter)
        # Built-in transforms read the time only to fill placeholders.
        seen = [*given.messages, *(message for _, _, after in changes for message in after)]
        reads_time = not text and (any(map(_has_placeholder, seen)) or not all(map(is_built_in, processors)))
        return SurroundingsChange(given, text, reads_time, state.now, output, counters)

    def _advance(self) -> None:
        """Apply the first waiting transform to all exchanges."""
        transform = self._waiting[0]
        stage = self._stage.transformed[transform]
        stage.update(self._stage, partial(self.cache.transformer.apply_one, transform))
        self._stage, self._waiting = stage, self._waiting[1:]

    def _catch_up(self) -> Stage:
        while self._waiting:
            self._advance()
        return self._stage

    def _messages(self, now: int | None) -> list[Message]:
        return self._around.around(self._catch_up().messages(), now)

    def _token_count(self) -> int:
        return self._around.rendered(self.plan.target, self.cache.known).tokens + self._catch_up().tokens(self._count)

    def _count(self, exchange: Exchange) -> int:
        if id(exchange) not in self._counted:
            self._counted[id(exchange)] = self.plan.target.rendered(exchange.messages, self.cache.known).tokens
        return self._counted[id(exchange)]


def _has_placeholder(message: Message) -> bool:
    return "{" in message.text and "{{" in message.text  # Looking for one character is many times quicker.
