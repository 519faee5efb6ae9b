"""Run a pipeline's processors in order, doing again only what the turn has changed.

The request is held in two parts: the conversation, as a `Stage`, and the few messages around it. Transforms are put
off until something reads their output, which is usually the ledger, and then only for the exchanges that it shows.
"""

from collections.abc import Iterable
from functools import partial
from operator import attrgetter
from time import perf_counter

from msgspec import Struct

from ctxstream.processors.engine.cache import RenderCache, SurroundingsStep
from ctxstream.processors.engine.masking import Masking
from ctxstream.processors.engine.plan import Batch, Planned, RunPlan, is_built_in, kind_of_step
from ctxstream.processors.engine.result import Explainer, Step
from ctxstream.processors.engine.stages import Rewritten, Stage, Transformed, text_change
from ctxstream.processors.engine.surroundings import Surroundings, split
from ctxstream.processors.errors import ProcessorError
from ctxstream.processors.ledger.ledger import Ledger, RenderedSurroundings
from ctxstream.processors.messages.exchanges import Exchange
from ctxstream.processors.messages.message import Message
from ctxstream.processors.plugin.base import BaseProcessor, BaseProvider, Compactor, Sequential, Transform, awaited
from ctxstream.processors.plugin.context import MessageView, Metadata, PipelineContext, Scope, raw
from ctxstream.processors.state.agent import AgentState

_NAME = attrgetter("name")


class Processed(Struct, frozen=True):
    """This is what a pipeline made of the history, before compaction."""

    ledger: Ledger
    surroundings: RenderedSurroundings
    context: PipelineContext
    steps: list[Step]


class Runner:
    """A runner takes one request through the pipeline."""

    def __init__(
        self, plan: RunPlan, state: AgentState, cache: RenderCache, explainer: Explainer | None = None
    ) -> None:
        self._plan, self._state, self._explainer = plan, state, explainer
        self._cache = cache.begin_run(plan, state)
        self._traces = state.settings.include_context_trace
        self._stage: Stage = self._cache.history
        self._waiting: tuple[Transform, ...] = ()
        """These transforms follow `_stage`, and nothing has read their output yet."""
        self._around = self._cache.history.head
        self._steps: list[Step] = []
        self._nested: list[BaseProcessor] = []
        """Groups of processors have chosen these members so far."""
        self._counted: dict[int, int] = {}
        metadata = Metadata(self._token_count, plan.budget.tokens, state.settings.model)
        self._context = PipelineContext(state, [], metadata, self._new_scope())

    async def run(self) -> Processed:
        await self._run_all(self._plan.active if self._traces or self._explainer else self._plan.batched)
        if self._plan.masking:
            await self._mask_last(self._plan.masking)
        ledger = self._cache.ledger_after(self._stage, self._waiting)
        return Processed(ledger, self._around.rendered(ledger.target, ledger.known), self._context, self._steps)

    async def _mask_last(self, masking: Masking) -> None:
        """An aborted run has a request too, so an abort does not stop these steps."""
        reason, self._context.abort_reason = self._context.abort_reason, None
        for step in masking.last_steps(self._nested, is_aborted=reason is not None):
            await self._run_all([Planned(step, kind_of_step(step, incremental=True))])
            reason, self._context.abort_reason = self._context.abort_reason if reason is None else reason, None
        self._context.abort_reason = reason

    async def _run_all(self, processors: Iterable[Planned | Batch]) -> None:
        for planned in processors:
            if self._context.abort_reason is not None:
                break
            if isinstance(planned, tuple):
                self._transform_batch(planned)
                continue
            processor = planned.processor
            if planned.kind is Compactor:
                self._context.compactors += (processor,)
                continue
            self._steps.append(step := Step(processor.name))
            if self._traces or self._explainer:
                await self._run_observed(planned, step)
            elif processor.on_error == "skip":
                await self._run_or_skip(planned, step)
            else:
                await self._run(planned, step)

    async def _run_observed(self, planned: Planned, step: Step) -> None:
        overhead, before = self._plan.target.overhead, self._messages(None) if self._explainer else []
        step.tokens_before = overhead + self._token_count()
        await (self._run_or_skip if planned.processor.on_error == "skip" else self._run)(planned, step)
        if step is self._steps[-1]:  # Otherwise it is a group, whose members have told what they did.
            step.tokens_after = overhead + self._token_count()
            if self._explainer:
                self._explainer.observe(step.name, before, self._messages(None))

    async def _run_or_skip(self, planned: Planned, step: Step) -> None:
        """Skipping undoes the processor's work on every message, so none of that work can be put off."""
        before, steps = (self._catch_up(), self._around, self._context), len(self._steps)
        self._context = self._context.clone()
        try:
            await self._run(planned, step)
            self._catch_up()
        except ProcessorError as error:
            (self._stage, self._around, self._context), self._waiting = before, ()
            step.error, step.token_change, step.counters = error.reason, 0, {}
            del self._steps[steps:]

    async def _run(self, planned: Planned, step: Step) -> None:
        processor, kind = planned.processor, planned.kind
        try:
            if kind is BaseProvider:
                await self._provide(processor, step)
            elif kind is Transform:
                self._transform(processor, step)
            elif kind is Sequential:
                chosen = processor.choose(self._open_context(step, with_messages=type(processor) is not Sequential))
                self._nested += (members := list(chosen))
                await self._run_all(self._plan.planned(members))
            else:
                await self._rewrite(processor, step)
        except ProcessorError:
            raise
        except Exception as error:
            raise processor.failure(error) from error

    def _transform(self, transform: Transform, step: Step) -> None:
        self._cache.transformer.steps[transform] = step
        # This comes first whether or not the exchanges are put off, so placeholders are numbered in one order.
        self._change_surroundings(transform, step, None)
        self._waiting += (transform,)
        # A stage that was read once stays in use, so that the ledger is not built anew on another.
        if self._traces or (len(self._waiting) == 1 and transform in self._stage.transformed):
            stage = self._catch_up()
            if self._traces and isinstance(stage, Transformed):
                step.counters = dict(stage.counters)
                step.add(self._cache.surroundings_steps[transform].counters)

    def _transform_batch(self, batch: Batch) -> None:
        """Call `_transform` for each, unless the last turn's result for the whole batch still holds."""
        cache, given, steps = self._cache, self._around, list(map(Step, map(_NAME, batch)))
        self._steps += steps
        last = cache.batch_outputs.get(batch)
        if last and last[0] == given and not self._stage.transformed:
            cache.transformer.steps.update(zip(batch, steps, strict=True))
            self._waiting, self._around = self._waiting + batch, last[1]
            return
        for transform, step in zip(batch, steps, strict=True):
            self._transform(transform, step)
        if not any(done.reads_time or done.counters for done in map(cache.surroundings_steps.__getitem__, batch)):
            cache.batch_outputs[batch] = given, self._around

    async def _provide(self, provider: BaseProvider, step: Step) -> None:
        context = self._open_context(step, provider.reads_messages)
        given, started = context.messages and raw(context.messages), perf_counter()
        text: object = provider.build(context) if provider.should_inject(context) else None
        if text is not None and not isinstance(text := await awaited(provider, text), str | None):
            raise ProcessorError(provider.name, f"built {type(text).__name__}, not text")
        step.seconds = perf_counter() - started
        if given and context.messages != given:
            self._take_messages(provider)
        if text:
            self._change_surroundings(provider, step, text)

    async def _rewrite(self, processor: BaseProcessor, step: Step) -> None:
        tokens, context, started = self._token_count(), self._open_context(step, with_messages=True), perf_counter()
        self._context = await processor.run(context)
        step.seconds = perf_counter() - started
        self._take_messages(processor)
        step.token_change = self._token_count() - tokens

    def _open_context(self, step: Step, with_messages: bool) -> PipelineContext:
        context = self._context
        context.messages = MessageView(self._messages(self._state.now)) if with_messages else []
        context.scope.counters, context.metadata.count_tokens = step.counters, self._token_count
        return context

    def _take_messages(self, processor: BaseProcessor) -> None:
        """Go on from the list of messages that the processor left in the context."""
        stage = self._stage.rewritten.get(processor) or self._stage.rewritten.setdefault(processor, Rewritten())
        around, conversation = split(raw(self._context.messages), stage.messages())
        stage.update(conversation, self._cache.history)
        self._stage = stage
        self._around = Surroundings.of(around, self._around.repairs_ends or self._context.repairs_ends)
        self._context.messages = []

    def _change_surroundings(self, processor: BaseProcessor, step: Step, text: str | None) -> None:
        """Inject a provider's text, or run a transform, unless the last turn did so with the same input."""
        given, now, last = self._around, self._state.now, self._cache.surroundings_steps.get(processor)
        if last is None or last.given != given or last.text != text or (last.reads_time and last.now != now):
            scope = self._new_scope()
            context = PipelineContext(self._state, given.at(now), self._context.metadata, scope)
            try:
                processor.inject(context, text) if isinstance(processor, BaseProvider) else processor.process(context)
            except Exception as error:
                raise processor.failure(error) from error
            output = Surroundings.of(context.messages, given.repairs_ends or context.repairs_ends)
            # Built-in transforms read the time only to fill placeholders.
            reads_time = not text and (not is_built_in(processor) or any(map(_has_placeholder, given.messages)))
            if last and last.output == output:
                output = last.output  # It is rendered already.
            else:
                step.token_change += text_change(given.messages, output.messages, scope.target.counter)
            last = SurroundingsStep(given, text, reads_time, now, output, scope.counters)
            self._cache.surroundings_steps[processor] = last
        self._around = last.output
        if last.counters:
            step.add(last.counters)

    def _new_scope(self) -> Scope:
        return Scope(self._state.settings, self._state.session_id, self._plan.target, self._plan.placeholders)

    def _catch_up(self) -> Stage:
        """Apply the waiting transforms to all exchanges."""
        while self._waiting:
            source, transform = self._stage, self._waiting[0]
            stage = source.transformed.get(transform) or source.transformed.setdefault(transform, Transformed())
            stage.update(source, partial(self._cache.transformer.apply_one, transform))
            self._stage, self._waiting = stage, self._waiting[1:]
        return self._stage

    def _messages(self, now: int | None) -> list[Message]:
        return self._around.around(self._catch_up().messages(), now)

    def _token_count(self) -> int:
        around = self._around.rendered(self._plan.target, self._cache.ledger.known)
        return around.tokens + self._catch_up().tokens(self._count)

    def _count(self, exchange: Exchange) -> int:
        if id(exchange) not in self._counted:
            self._counted[id(exchange)] = self._plan.target.rendered(exchange.messages, self._cache.ledger.known).tokens
        return self._counted[id(exchange)]


def _has_placeholder(message: Message) -> bool:
    return "{" in message.text and "{{" in message.text  # Looking for one character is many times quicker.
