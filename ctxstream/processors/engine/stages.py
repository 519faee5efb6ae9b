"""The conversation after each step of a pipeline, kept from turn to turn.

Stages form a tree, with the stored exchanges at its root. A pipeline that branches or skips a step reaches other
stages, so nothing has to be invalidated. A stage redoes only the exchanges that changed in the stage before it.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import takewhile
from operator import attrgetter
from time import perf_counter

from ctxstream.processors.engine.result import Step
from ctxstream.processors.engine.surroundings import Surroundings
from ctxstream.processors.messages.exchanges import Exchange, Grouping
from ctxstream.processors.messages.message import Message
from ctxstream.processors.pausing import may_pause
from ctxstream.processors.plugin.base import MessageTransform, Transform, checked
from ctxstream.processors.plugin.context import Scope, common_prefix
from ctxstream.processors.tokens import TokenCounter

Counters = Mapping[str, int]
_Key = tuple[int, int, str]
_CONTENT, _ROLE = attrgetter("content"), attrgetter("role")
_ONLY_RESULTS = {"tool"}


class Stage:
    def __init__(self) -> None:
        self.exchanges: list[Exchange] = []
        self.stored: list[Exchange] = []
        """For each exchange, the stored one that it was made from."""
        self.transformed: dict[object, Transformed] = defaultdict(Transformed)
        self.rewritten: dict[object, Rewritten] = defaultdict(Rewritten)
        """The stages that follow this one, by the processor that makes them."""
        self._unchanged: dict[object, int] = {}
        self._messages: list[Message] = []
        self._message_totals = [0]
        self._token_totals = [0]

    def first_change(self, reader: object) -> int:
        """Return the index of the first exchange that is new or changed since this reader last asked."""
        start = self._unchanged.get(reader, 0)
        self._unchanged[reader] = len(self.exchanges)
        return start

    def messages(self) -> list[Message]:
        """Return the messages of all exchanges. The caller must not change the list."""
        start, totals = self.first_change("messages"), self._message_totals
        del self._messages[totals[start] :], totals[start + 1 :]
        for exchange in self.exchanges[start:]:
            self._messages += exchange.messages
            totals.append(len(self._messages))
        return self._messages

    def tokens(self, count: Callable[[Exchange], int]) -> int:
        totals = self._token_totals
        del totals[self.first_change("tokens") + 1 :]
        for exchange in self.exchanges[len(totals) - 1 :]:
            totals.append(totals[-1] + count(exchange))
        return totals[-1]

    def _drop_from(self, start: int) -> None:
        if start < len(self.exchanges):
            del self.exchanges[start:], self.stored[start:]
            self._unchanged = {reader: min(count, start) for reader, count in self._unchanged.items()}


class StoredStage(Stage):
    """The first stage holds the history as it was sent."""

    def __init__(self, grouping: Grouping) -> None:
        super().__init__()
        self.grouping, self.stored = grouping, self.exchanges
        self.head = Surroundings(())
        """The system messages that open the history. They are no part of the conversation."""
        self.revision = 0
        """It rises whenever an exchange changes, as when a late result joins it."""
        self._owners: dict[_Key, Exchange] = {}
        self._end = 0
        """How many of the grouping's exchanges are in `head` and `exchanges`."""

    def update(self) -> None:
        grouping, exchanges = self.grouping, self.grouping.exchanges
        if not self.exchanges:
            opening = (exchange.messages[0] for exchange in exchanges)
            self.head = Surroundings(tuple(takewhile(lambda message: message.origin.kind == "head", opening)))
            self._end = len(self.head.messages)
        if grouping.unchanged < self._end and self.exchanges:
            self.revision += 1
            self._drop_from(max(grouping.unchanged - len(self.head.messages), 0))
            self._end = len(self.head.messages) + len(self.exchanges)
        self.exchanges += exchanges[self._end :]
        self._end = grouping.unchanged = len(exchanges)

    def messages(self) -> list[Message]:
        """Return the messages in order of arrival, in which a late result does not yet stand beside its call."""
        del self._messages[-1:]  # More items of the model's output may have joined it.
        self._messages += self.grouping.arrived[len(self.head.messages) + len(self._messages) :]
        return self._messages

    def owners(self) -> Mapping[_Key, Exchange]:
        """Return the exchange that each message belongs to, by the message's position, step and kind."""
        for exchange in self.exchanges[self.first_change("owners") :]:
            self._owners[(*_key(exchange.messages[0])[:2], "added")] = exchange
            for message in exchange.messages:
                self._owners[_key(message)] = exchange
        return self._owners


class Transformed(Stage):
    """This stage holds the output of one transform."""

    def __init__(self) -> None:
        super().__init__()
        self.counters: Counter[str] = Counter()
        """What the transform counted, over all exchanges."""
        self._work: list[tuple[Exchange, Counters]] = []
        """For each exchange, the transform's input and its counters."""

    def update(self, source: Stage, transform: Callable[[Exchange], tuple[Exchange, Counters]]) -> None:
        """If `transform` raises, the next call goes on from the exchange on which it failed."""
        start = min(source.first_change(self), len(self.exchanges))
        earlier = {}
        for (given, counters), output in zip(self._work[start:], self.exchanges[start:], strict=True):
            earlier[id(given)] = output, counters
            self.counters -= Counter(counters)
        self._drop_from(start)
        del self._work[start:]
        for index in range(start, len(source.exchanges)):
            given = source.exchanges[index]
            output, counters = earlier.get(id(given)) or transform(given)
            self.exchanges.append(output)
            self.stored.append(source.stored[index])
            self._work.append((given, counters))
            if counters:
                self.counters.update(counters)


class Rewritten(Stage):
    """This stage holds the output of a processor that took the whole conversation, sorted back into exchanges."""

    def __init__(self) -> None:
        super().__init__()
        self._starts: list[int] = []
        """The index of each exchange's first message."""
        self._revision: int | None = None
        """The history's revision at the last update, or None if a result stood apart from its call."""

    def update(self, messages: list[Message], history: StoredStage) -> None:
        same = common_prefix(self._messages, messages) if self._revision == history.revision else 0
        start = max(bisect_right(self._starts, same - 1) - 1, 0)
        groups, is_contiguous = _group(messages, self._starts[start] if start else 0, history.owners())
        if start and not is_contiguous:
            start, (groups, is_contiguous) = 0, _group(messages, 0, history.owners())
        self._messages, self._revision = messages, history.revision if is_contiguous else None
        earlier = dict(zip(map(id, self.stored[start:]), self.exchanges[start:], strict=True))
        self._drop_from(start)
        del self._starts[start:]
        for first, stored, members in groups:
            exchange = stored.with_messages(members)
            self.exchanges.append(earlier[id(stored)] if earlier.get(id(stored)) == exchange else exchange)
            self.stored.append(stored)
            self._starts.append(first)

    def messages(self) -> list[Message]:
        return self._messages


class Transformer:
    """Takes exchanges through transforms. It outlives a run, because the ledger asks for each only when needed."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.steps: dict[Transform, Step] = {}
        """The current run's record of each transform."""

    def apply(self, transforms: Iterable[Transform], exchange: Exchange) -> Exchange:
        may_pause()
        scope, steps, kind, started = self.scope, self.steps, _plain_kind(exchange), perf_counter()
        for transform in transforms:
            if kind in transform.ignored_kinds:
                continue
            step = steps[transform]
            scope.counters = step.counters
            try:
                changed = transform.transform(exchange, scope) if kind else _in_parts(transform, exchange, scope)
            except Exception as error:
                raise transform.failure(error) from error
            if changed is not exchange:
                changed = checked(changed, exchange, transform)
                step.token_change += text_change(exchange.messages, changed.messages, scope.target.counter)
                exchange, kind = changed, _plain_kind(changed)
            step.seconds += (finished := perf_counter()) - started
            started = finished
        return exchange

    def apply_one(self, transform: Transform, exchange: Exchange) -> tuple[Exchange, Counters]:
        """Return the transform's output, and what it counted on this exchange alone."""
        step = self.steps[transform]
        total, step.counters = step.counters, {}
        try:
            return self.apply((transform,), exchange), step.counters
        finally:
            counted, step.counters = step.counters, total
            step.add(counted)


def text_change(before: Sequence[Message], after: Sequence[Message], counter: TokenCounter) -> int:
    """Count the tokens of text added, less those removed. Text that stayed is not counted."""
    if list(map(_CONTENT, before)) == list(map(_CONTENT, after)):
        return 0
    old, new = {message.text for message in before}, {message.text for message in after}
    return sum(map(counter.count_cached, new - old)) - sum(map(counter.count_cached, old - new))


def _key(message: Message) -> _Key:
    return message.origin.position, message.origin.step, message.origin.kind


def _group(
    messages: list[Message], first: int, owners: Mapping[_Key, Exchange]
) -> tuple[Iterable[tuple[int, Exchange, list[Message]]], bool]:
    """Group the messages from `first` on by stored exchange, and say whether every result stood beside its call.

    A message that has no stored exchange stays with the message before it.
    """
    groups: list[tuple[int, Exchange, list[Message]]] = []
    members_of: dict[int, list[Message]] = {}
    is_contiguous = True
    for index, message in enumerate(messages[first:], first):
        stored = owners.get(_key(message))
        if groups and (stored is None or stored is groups[-1][1]):
            groups[-1][2].append(message)
            continue
        is_contiguous = is_contiguous and message.role != "tool"
        if message.role == "tool" and id(stored) in members_of:
            members_of[id(stored)].append(message)
        else:
            groups.append((index, stored or Exchange((message,)), [message]))
            members_of[id(groups[-1][1])] = groups[-1][2]
    return groups, is_contiguous


def _plain_kind(exchange: Exchange) -> str | None:
    """Return the exchange's kind, or None once a processor has added messages or changed the number of calls."""
    match exchange.messages:
        case (only,) if not (only.tool_calls or exchange.portable_ids):
            return "tool" if only.role == "tool" else only.origin.kind
        case (caller, *results) if 0 < len(caller.tool_calls) == len(exchange.portable_ids):
            return "tool" if _ONLY_RESULTS.issuperset(map(_ROLE, results)) else None
    return None


def _in_parts(transform: Transform, exchange: Exchange, scope: Scope) -> Exchange:
    """What an earlier processor added travels with the exchange, but a transform expects one exchange at a time."""
    if not exchange.messages:
        return exchange
    parts = [exchange] if isinstance(transform, MessageTransform) else exchange.split()
    return exchange.with_messages([message for part in parts for message in transform.transform(part, scope).messages])
