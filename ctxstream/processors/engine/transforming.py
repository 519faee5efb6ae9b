"""Take one exchange through transforms, recording what each did."""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from time import perf_counter

from ctxstream.processors.engine.plan import is_built_in
from ctxstream.processors.engine.result import Step
from ctxstream.processors.engine.stages import Counters
from ctxstream.processors.ledger.ledger import Prepare
from ctxstream.processors.messages.exchanges import Exchange
from ctxstream.processors.messages.message import Message, is_blank
from ctxstream.processors.pausing import may_pause
from ctxstream.processors.plugin.base import MessageTransform, Transform, checked
from ctxstream.processors.plugin.context import Scope
from ctxstream.processors.tokens import TokenCounter

_CONTENT = attrgetter("content")


class Transformer:
    """Outlives a run, because the ledger transforms an exchange only when it first needs it."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.steps: dict[Transform, Step] = {}
        """The current run's record of each transform."""

    def apply(self, transforms: Iterable[Transform], exchange: Exchange) -> Exchange:
        may_pause()
        scope, is_plain, started = self.scope, exchange.is_plain(), perf_counter()
        for transform in transforms:
            if not exchange.messages:
                break
            step = self.steps[transform]
            scope.counters = step.counters
            try:
                changed = transform.transform(exchange, scope) if is_plain else _in_parts(transform, exchange, scope)
            except Exception as error:
                raise transform.failure(error) from error
            if changed is not exchange:
                changed = checked(changed, exchange, transform)
                step.token_change += text_change(exchange.messages, changed.messages, scope.target.counter)
                exchange, is_plain = changed, changed.is_plain()
            finished = perf_counter()
            step.seconds += finished - started
            started = finished
        return exchange

    def preparer(self, transforms: Sequence[Transform]) -> Prepare:
        """A function that gives an exchange's messages after these transforms."""
        # A subclass inherits the attribute, but may well do more.
        keep_bare_text = all(is_built_in(one) and one._keeps_bare_text for one in transforms)

        def prepare(exchange: Exchange) -> Sequence[Message]:
            if keep_bare_text and _is_bare_text(exchange):
                return exchange.messages
            return self.apply(transforms, exchange).messages

        return prepare

    def apply_one(self, transform: Transform, exchange: Exchange) -> tuple[Exchange, Counters]:
        """The transform's output, and what it counted on this exchange alone."""
        step = self.steps[transform]
        total, step.counters = step.counters, {}
        try:
            return self.apply((transform,), exchange), step.counters
        finally:
            counted, step.counters = step.counters, total
            step.add(counted)


def text_change(before: Sequence[Message], after: Sequence[Message], counter: TokenCounter) -> int:
    """Tokens of text added, less those removed. Text that stayed is not counted."""
    if list(map(_CONTENT, before)) == list(map(_CONTENT, after)):
        return 0
    old, new = {message.text for message in before}, {message.text for message in after}
    return sum(map(counter.count_cached, new - old)) - sum(map(counter.count_cached, old - new))


def _is_bare_text(exchange: Exchange) -> bool:
    """Whether it is one message that a user or the assistant wrote, with words and nothing else."""
    if len(exchange.messages) != 1:
        return False
    role, content, calls, call_id, name, extra, origin, native, _ = exchange.messages[0]
    if calls or call_id or name or extra or native or type(content) is not str:
        return False
    return role in ("user", "assistant") and role == origin.kind and not is_blank(content)


def _in_parts(transform: Transform, exchange: Exchange, scope: Scope) -> Exchange:
    """What an earlier processor added travels with the exchange, but a transform expects one exchange at a time."""
    parts = [exchange] if isinstance(transform, MessageTransform) else exchange.split()
    return exchange.with_messages([message for part in parts for message in transform.transform(part, scope).messages])
