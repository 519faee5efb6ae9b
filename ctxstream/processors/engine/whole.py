"""The simple way to run a pipeline: every processor gets the whole context."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import takewhile
from time import perf_counter

from ctxstream.processors.engine.cache import RenderCache
from ctxstream.processors.engine.draft import Draft, frame_of
from ctxstream.processors.engine.plan import Plan
from ctxstream.processors.engine.result import Step
from ctxstream.processors.errors import ProcessorError
from ctxstream.processors.formats.base import Format
from ctxstream.processors.ledger.entry import Entry
from ctxstream.processors.ledger.ledger import Ledger
from ctxstream.processors.messages.exchanges import Exchange
from ctxstream.processors.messages.message import Message
from ctxstream.processors.plugin.base import BaseProcessor, Compactor, opens_request
from ctxstream.processors.plugin.context import Metadata, PipelineContext, Scope
from ctxstream.processors.state.agent import AgentState

Observer = Callable[[str, Sequence[Message], Sequence[Message]], None]
"""Told each processor's name, with the messages before and after it."""


async def run_whole(plan: Plan, state: AgentState, cache: RenderCache, observer: Observer | None = None) -> Draft:
    grouping, settings = cache.grouping(state.history), state.settings
    messages = grouping.in_stored_order()
    ledger = Ledger(plan.target, lambda exchange: exchange.messages, cache.ledger)
    tally = _Tally(plan.target, cache.counts if ledger.known else {})
    metadata = Metadata(tally.total(messages), settings.max_context_tokens, settings.model)
    context = PipelineContext(state, messages, metadata, Scope(settings, state.session_id, plan.target))
    steps: dict[str, Step] = {}
    for processor in plan.active:
        before, step = context, Step(processor.name)
        context.scope.counters = step.counters
        started = perf_counter()
        context, step.error = await run_under_policy(processor, before)
        step.seconds = perf_counter() - started
        try:
            tokens = tally.total(context.messages)
        except Exception as error:
            raise processor.failure(error) from error
        step.token_change, context.metadata.token_count = tokens - before.metadata.token_count, tokens
        if not isinstance(processor, Compactor):
            steps[processor.name] = step
        if observer:
            observer(processor.name, before.messages, context.messages)
        if context.is_aborted:
            break
    cache.counts = tally.counts
    head = list(takewhile(opens_request, context.messages))
    others, entries = _sort_out(context.messages[len(head) :], grouping.exchanges)
    ledger.known |= tally.counts
    cache.ledger, cache.incremental = ledger, None
    ledger.splice(0, entries)
    frame = frame_of(head, others, context.repairs_ends, plan.target, ledger.known)
    compactors = () if context.is_aborted else context.compactors
    total = plan.target.overhead + context.metadata.token_count
    return Draft(ledger, frame, compactors, steps, context.metadata, context.abort_reason, total)


async def run_under_policy(processor: BaseProcessor, context: PipelineContext) -> tuple[PipelineContext, str | None]:
    """The processor's result. If it failed and may be skipped: the context as it was, and the reason."""
    try:
        return await processor.run(context), None
    except ProcessorError as error:
        if processor.on_error != "skip":
            raise
        return context, error.reason


class _Tally:
    """Counts messages, each only once however many processors pass it on."""

    def __init__(self, target: Format, earlier: Mapping[bytes, int]) -> None:
        self._target = target
        self.counts: dict[bytes, int] = {}
        self._known = dict(earlier)
        self._seen: dict[int, tuple[Message, int]] = {}

    def total(self, messages: Iterable[Message]) -> int:
        return sum([(self._seen.get(id(message)) or self._count(message))[1] for message in messages])

    def _count(self, message: Message) -> tuple[Message, int]:
        piece = self._target.rendered((message,), self._known, head=opens_request(message))
        self.counts[piece.body] = self._known[piece.body] = piece.tokens
        self._seen[id(message)] = counted = (message, piece.tokens)
        return counted


def _sort_out(messages: Iterable[Message], exchanges: Iterable[Exchange]) -> tuple[list[Message], list[Entry]]:
    """Find each message's stored exchange again. One that a processor added stays with the message before it."""
    owners = {_identity(message): exchange for exchange in exchanges for message in exchange.messages}
    others: list[Message] = []
    runs: list[tuple[Exchange, list[Message]]] = []
    for message in messages:
        owner = None if message.role == "tool" and runs else owners.get(_identity(message))
        if message.origin.kind == "tail" or not (owner or runs):
            others.append(message)
        elif owner is None or (runs and runs[-1][0] is owner):
            runs[-1][1].append(message)
        else:
            runs.append((owner, [message]))
    return others, [Entry(exchange, tuple(run)) for exchange, run in runs]


def _identity(message: Message) -> tuple[int, str]:
    return message.origin.position, message.origin.kind
