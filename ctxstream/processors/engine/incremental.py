"""The quick way to run a pipeline: transforms see only new exchanges, and the frame is rebuilt only if it changed."""

from collections.abc import Sequence
from time import perf_counter

from ctxstream.processors.engine.cache import RenderCache
from ctxstream.processors.engine.draft import Draft, frame_of
from ctxstream.processors.engine.plan import Plan
from ctxstream.processors.engine.result import Step
from ctxstream.processors.errors import ProcessorError
from ctxstream.processors.ledger.entry import Entry
from ctxstream.processors.ledger.ledger import Frame, Ledger
from ctxstream.processors.messages.exchanges import Exchange, Grouping
from ctxstream.processors.messages.message import Message
from ctxstream.processors.plugin.base import BaseProvider, Transform, is_message, opens_request
from ctxstream.processors.plugin.context import Metadata, PipelineContext, Scope
from ctxstream.processors.state.agent import AgentState
from ctxstream.processors.state.memory import Memory
from ctxstream.processors.tokens import TokenCounter


def run_incrementally(plan: Plan, state: AgentState, memory: Memory, cache: RenderCache) -> Draft:
    grouping = cache.grouping(state.history)
    run = cache.incremental
    if run is None or run.plan is not plan or run.grouping is not grouping or run.session_id != state.session_id:
        run = cache.incremental = IncrementalRun(plan, grouping, state.session_id, cache.ledger)
    cache.ledger = run.ledger
    return run.advance(state, memory)


class Transformer:
    """Takes one exchange through the transforms, and keeps the account of it."""

    def __init__(self, transforms: Sequence[Transform], scope: Scope) -> None:
        self._transforms = transforms
        self._scope = scope
        self.steps: dict[str, Step] = {}

    def __call__(self, exchange: Exchange) -> Sequence[Message]:
        scope, steps = self._scope, self.steps
        started = perf_counter()
        for transform in self._transforms:
            step = steps.get(transform.name) or steps.setdefault(transform.name, Step(transform.name, 0.0, 0, {}))
            scope.counters = step.counters
            try:
                changed = transform.transform(exchange, scope)
            except Exception as error:
                raise transform.failure(error) from error
            if changed is not exchange:
                if not isinstance(changed, Exchange) or not all(map(is_message, changed.messages)):
                    raise ProcessorError(transform.name, "returned something other than an Exchange of Messages")
                step.token_change += _text_change(exchange.messages, changed.messages, scope.target.counter)
                exchange = changed
            finished = perf_counter()
            step.seconds += finished - started
            started = finished
            if not exchange.messages:
                break
        return tuple(exchange.messages)


class IncrementalRun:
    """Lives in a session's cache for as long as its plan holds and its history only grows."""

    def __init__(self, plan: Plan, grouping: Grouping, session_id: str, earlier: Ledger | None) -> None:
        self.plan, self.grouping, self.session_id = plan, grouping, session_id
        self._scope = Scope(plan.target.settings, session_id, plan.target)
        self._transformer = Transformer(plan.transforms, self._scope)
        self.ledger = Ledger(plan.target, self._transformer, earlier)
        self._stored_head: list[Message] = []
        self._frame = Frame()
        self._frame_key: object = None
        grouping.unchanged = 0

    def advance(self, state: AgentState, memory: Memory) -> Draft:
        steps = self._transformer.steps = {}
        self._take_new_exchanges()
        ledger = self.ledger
        ledger.begin(state, self._frame, memory)
        settings = state.settings
        metadata = Metadata(ledger.history_tokens, settings.max_context_tokens, settings.model)
        context = PipelineContext(state, [], metadata, self._scope)
        texts = {provider: self._build(provider, context, steps) for provider in self.plan.providers}
        # The time matters only to a text with placeholders in it.
        key = (len(self._stored_head), texts, state.now if any("{{" in text for text in texts.values()) else None)
        if key != self._frame_key:
            self._frame, self._frame_key = self._new_frame(context, texts, steps), key
        ledger.known = {}
        return Draft(ledger, self._frame, self.plan.compactors, steps, metadata, context.abort_reason)

    def _take_new_exchanges(self) -> None:
        exchanges, head = self.grouping.exchanges, self._stored_head
        while len(head) < len(exchanges) and exchanges[len(head)].messages[0].origin.kind == "head":
            head.append(exchanges[len(head)].messages[0])
        start = max(self.grouping.unchanged, len(head))
        earlier = {id(entry.exchange): entry for entry in self.ledger.entries[start - len(head) :]}
        self.ledger.splice(start - len(head), [earlier.get(id(one)) or Entry(one) for one in exchanges[start:]])
        self.grouping.unchanged = len(exchanges)

    def _build(self, provider: BaseProvider, context: PipelineContext, steps: dict[str, Step]) -> str:
        started = perf_counter()
        self._scope.counters = {}
        try:
            text = provider.build(context) if provider.should_inject(context) else None
            if not isinstance(text, str | None):
                raise ProcessorError(provider.name, f"built {type(text).__name__}, not text")
        except Exception as error:
            raise provider.failure(error) from error
        steps[provider.name] = Step(provider.name, perf_counter() - started, 0, self._scope.counters)
        return text or ""

    def _new_frame(self, context: PipelineContext, texts: dict[BaseProvider, str], steps: dict[str, Step]) -> Frame:
        target = self.plan.target
        context.messages = list(self._stored_head)
        for processor in self.plan.active:
            if not isinstance(processor, BaseProvider | Transform):
                continue
            step = steps.setdefault(processor.name, Step(processor.name))
            self._scope.counters, before = step.counters, list(context.messages)
            try:
                if isinstance(processor, BaseProvider):
                    processor.inject(context, texts[processor])
                else:
                    processor.process(context)
            except Exception as error:
                raise processor.failure(error) from error
            step.token_change += _text_change(before, context.messages, target.counter)
        known = {**self.ledger.known, **{piece.body: piece.tokens for piece in self._frame[:3]}}
        head = filter(opens_request, context.messages)
        others = (message for message in context.messages if not opens_request(message))
        return frame_of(head, others, context.repairs_ends, target, known)


def _text_change(before: Sequence[Message], after: Sequence[Message], counter: TokenCounter) -> int:
    """Tokens of text added, less those removed. Text that stayed is not counted."""
    if [message.content for message in before] == [message.content for message in after]:
        return 0
    old, new = {message.text for message in before}, {message.text for message in after}
    return sum(map(counter.count_recent, new - old)) - sum(map(counter.count_recent, old - new))
