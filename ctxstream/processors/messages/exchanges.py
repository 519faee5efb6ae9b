"""An exchange is one message, or a set of tool calls with their results. It is kept or removed as a whole."""

import hashlib
import re
from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from itertools import filterfalse
from operator import attrgetter

from ctxstream.processors.messages.message import ITEMS, RESTATED, Message, Value
from ctxstream.processors.messages.parts import CALL_SLOT

HISTORY_TOOL_NAME = "read_history"

_CALLER, _ID, _IS_ASYNC = map(attrgetter, ("caller", "id", "is_async"))
_PORTABLE_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
_NUMBERED_ID = re.compile(r"functions\..+:(\d{1,9})")


class Exchange(Value, frozen=True):
    """One message, or a message that calls tools together with the results."""

    messages: tuple[Message, ...]
    """The opening message, then any results."""
    portable_ids: tuple[str, ...] = ()
    """For each call, an id that is unique in the history and that every provider accepts: its own if possible."""
    call_numbers: tuple[int, ...] = ()
    """For each call, a number that rises through the history."""
    caller: "Exchange | None" = None
    """If this is a late result of an async call, which stays where it arrived: the exchange that made the call."""
    last_late_result: int = -1
    """The position of the last such result for any of this exchange's calls."""
    superseded: frozenset[str] = frozenset()
    """Those of the opening message's `provider_ids` that a later message repeats, as when it is stored twice."""

    def with_messages(self, messages: Iterable[Message]) -> "Exchange":
        """Return a copy that holds these messages."""
        return self.replace(messages=tuple(messages))

    def split(self) -> list["Exchange"]:
        """Group the messages anew, after a processor has added some. The stored calls keep their portable ids."""
        return [
            self.with_messages(part.messages)
            if part.messages[0].origin.kind == "assistant" and len(part.portable_ids) == len(self.portable_ids)
            else part
            for part in Grouping(self.messages).exchanges
        ]

    def results_by_call(self) -> list[list[Message]]:
        """Return each call's results in order of arrival. Calls that share an id take results in turn."""
        calls = self.messages[0].tool_calls
        if len(calls) == 1:
            return [[result for result in self.messages[1:] if result.tool_call_id == calls[0].id]]
        results: list[list[Message]] = [[] for _ in calls]
        slots: dict[str | None, deque[list[Message]]] = defaultdict(deque)
        for call, own in zip(calls, results, strict=True):
            slots[call.id].append(own)
        for result in self.messages[1:]:
            if waiting := slots.get(result.tool_call_id):
                (waiting.popleft() if len(waiting) > 1 else waiting[0]).append(result)
        return results

    def unanswered(self, ignoring: Collection[str] = ()) -> list[str]:
        """Return the ids of the calls that have no result, except async ones and those to the tools in `ignoring`."""
        if not (calls := self.messages[0].tool_calls):
            return []
        results: dict[str | None, int] = defaultdict(int)
        waiting = []
        for result in self.messages[1:]:
            results[result.tool_call_id] += 1
        for call in calls:
            if results[call.id]:
                results[call.id] -= 1
            elif not (call.name in ignoring or call.is_async):
                waiting.append(call.id)
        return waiting


class Grouping:
    """Sorts messages into exchanges as they arrive.

    A result joins the latest call with its id, however late. Only that of an async call stays where it arrived.
    """

    def __init__(self, messages: Iterable[Message] = ()) -> None:
        self._exchanges: list[Exchange] = []
        self._unjoined: dict[int, list[Message]] = {}
        """Results by the index of their exchange. Joining them one by one would copy the earlier ones each time."""
        self._waiting: dict[int, dict[str, deque[str]]] = {}
        """While results without ids arrive: by exchange and tool, the ids of the unanswered calls."""
        self.unchanged = 0
        """How many leading exchanges are as they were when the reader last set this."""
        self.arrived: list[Message] = []
        self._newest = -1
        self._callers: dict[str | None, int] = {}
        self._uses: dict[str, int] = {}
        self._holders: dict[str, int] = {}
        """For each of the messages' `provider_ids`, the index of the last exchange that has it."""
        self._next_number = 0
        self._instructions: object = None
        self._stand_in = 0
        """The index of the last stand-in, which gets any result for an earlier call, as that may change it too."""
        for message in messages:
            self.add(message)

    @property
    def exchanges(self) -> list[Exchange]:
        """Return the exchanges in the order in which they began."""
        while self._unjoined:
            index, results = self._unjoined.popitem()
            self._exchanges[index] = self._exchanges[index].with_messages((*self._exchanges[index].messages, *results))
        return self._exchanges

    def add(self, message: Message) -> None:
        if RESTATED in message.native:
            if message.content == self._instructions:
                return
            self._instructions = message.content
        if message.role == "tool" and message.name and not message.tool_call_id:
            message = message.replace(tool_call_id=self._call_named(message.name))
        elif self._waiting:
            self._waiting.clear()
        if message.role == "tool" and message.tool_call_id in self._callers:
            self._add_result(message, max(self._callers[message.tool_call_id], self._stand_in))
        elif message.role == "assistant" and self._continues(message):
            last = self._exchanges.pop()
            ids, numbers = self._claim_all(message)
            self.arrived[-1] = whole = _joined(self.arrived[-1], message)
            self._open(Exchange((whole,), last.portable_ids + ids, last.call_numbers + numbers))
            self._supersede(message.provider_ids)
            return
        elif message.tool_calls:
            self._open(Exchange((message, *self._take_early_results(message)), *self._claim_all(message)))
        else:
            self._newest = len(self._exchanges)
            self._exchanges.append(Exchange((message,)))
        self.arrived.append(message)
        if (message.native or type(message.content) is list) and message.role != "tool":
            self._supersede(message.provider_ids)

    def skip(self, stand_in: Exchange, calls: Iterable[tuple[str, str, int]], provider_ids: Iterable[str]) -> None:
        """Put one stand-in for exchanges that are not read. Each of their calls is its id, portable id and number."""
        self._stand_in = len(self._exchanges)
        for call_id, portable_id, number in calls:
            self._callers[call_id], self._uses[portable_id], self._next_number = self._stand_in, 0, number + 1
        self._exchanges.append(stand_in)
        self._supersede(provider_ids)
        self.arrived.clear()  # The next message does not follow these.

    def awaited(self, ignoring: Collection[str] = ()) -> list[str]:
        """Return the calls whose results the next request should wait for, except those to the tools in `ignoring`."""
        if not (exchanges := self.exchanges):
            return []
        if (newest := exchanges[self._newest]) is exchanges[-1] and not newest.caller:
            return newest.unanswered(ignoring)
        last = next(filterfalse(_CALLER, reversed(exchanges)))
        return last.unanswered(ignoring) if newest is last else newest.unanswered(ignoring) + last.unanswered(ignoring)

    def awaited_unless_due(self, ignoring: Collection[str] = ()) -> list[str] | None:
        """Return `awaited`, or None if the newest message is the user's, completed a set of results, or is paused."""
        if not self._exchanges or (self.arrived and self.arrived[-1].role == "user"):
            return None if self._exchanges else []
        newest = self.exchanges[self._newest]
        opening = newest.messages[0]
        if len(newest.messages) > 1 or newest.caller or not all(map(_IS_ASYNC, opening.tool_calls)):
            return self.awaited(ignoring) or None
        return None if opening.role == "user" or opening.is_paused else self.awaited(ignoring)

    def _open(self, exchange: Exchange) -> None:
        """Append an exchange that may have taken the place of others."""
        self._newest = index = len(self._exchanges)
        self._exchanges.append(exchange)
        self.unchanged = min(self.unchanged, index)

    def _supersede(self, provider_ids: Iterable[str]) -> None:
        """Give these ids to the last exchange. Any earlier one loses them, since compaction takes that one first."""
        last = len(self._exchanges) - 1
        for provider_id in provider_ids:
            if (index := self._holders.get(provider_id, last)) != last:
                earlier = self._exchanges[index]
                self._exchanges[index] = earlier.replace(superseded=earlier.superseded | {provider_id})
                self.unchanged = min(self.unchanged, index)
            self._holders[provider_id] = last

    def _add_result(self, result: Message, index: int) -> None:
        """Add a result to the exchange at `index`, or give it one of its own if it is late and its call is open."""
        self._newest, self.unchanged = index, min(self.unchanged, index)
        if index == len(self._exchanges) - 1 or not self._is_open(index, result.tool_call_id):
            self._unjoined.setdefault(index, []).append(result)
            return
        caller, position = self._exchanges[index], result.origin.position
        self._exchanges[index] = caller.replace(last_late_result=position)
        # One stored message may hold the results of several exchanges, which are told apart by their steps.
        before = self._exchanges[-1].messages[0].origin
        origin = result.origin.replace(step=before.step + 1 if before.position == position else 1)
        self._open(Exchange((result.replace(origin=origin),), caller=caller))

    def _is_open(self, index: int, call_id: str | None) -> bool:
        opening, *results = self.exchanges[index].messages
        is_async = any(call.id == call_id and call.is_async for call in opening.tool_calls)
        return is_async or any(result.tool_call_id == call_id and result.is_running for result in results)

    def _continues(self, message: Message) -> bool:
        if not self.arrived or (last := self.arrived[-1]).role != "assistant":
            return False
        if ITEMS not in message.native and ITEMS not in last.native:
            return False
        if message.content and {call.name for call in last.tool_calls} == {HISTORY_TOOL_NAME}:
            # No result is stored for that tool, so nothing else marks where the model's next output begins.
            return False
        if len(self._exchanges) - 1 in map(self._holders.get, message.provider_ids):
            return False  # The output starts again, because it was stored twice.
        are_stored = last.origin.kind == message.origin.kind == "assistant"
        return are_stored and self.exchanges[-1].messages == (last,)

    def _call_named(self, name: str) -> str:
        """Find the id of the latest unanswered call to this tool, for a result that has none."""
        for index in range(len(self._exchanges))[:-4:-1]:
            if index not in self._waiting:
                exchange, self._waiting[index] = self.exchanges[index], defaultdict(deque)
                for call, results in zip(exchange.messages[0].tool_calls, exchange.results_by_call(), strict=True):
                    if not results:
                        self._waiting[index][call.name].append(call.id)
            if waiting := self._waiting[index].get(name):
                return waiting.popleft()
        return ""

    def _claim_all(self, caller: Message) -> tuple[tuple[str, ...], tuple[int, ...]]:
        """Note the calls of the exchange that opens next, and return their portable ids and their numbers."""
        numbers = []
        for call in caller.tool_calls:
            self._callers[call.id] = len(self._exchanges)
            own = _NUMBERED_ID.fullmatch(call.id)
            numbers.append(max(int(own[1]), self._next_number) if own else self._next_number)
            self._next_number = numbers[-1] + 1
        return tuple(map(self._claim, map(_ID, caller.tool_calls))), tuple(numbers)

    def _take_early_results(self, caller: Message) -> list[Message]:
        """Take the results that were stored just before their call."""
        early: list[Message] = []
        ids = set(map(_ID, caller.tool_calls))
        while self.arrived and self._exchanges and (stray := self._exchanges[-1].messages[0]).role == "tool":
            if stray.tool_call_id not in ids or self._exchanges[-1].caller:
                break
            early.append(self._exchanges.pop().messages[0])
        return early[::-1]

    def _claim(self, wanted: str) -> str:
        candidate = wanted
        while candidate in self._uses or not _PORTABLE_ID.fullmatch(candidate):
            self._uses[wanted] = uses = self._uses.get(wanted, 0) + 1
            candidate = _substitute_id(wanted, uses)
        self._uses[candidate] = 0
        return candidate


def is_first_use(call_id: str, portable_id: str) -> bool:
    """Say whether no earlier call has this id, to judge by the portable one that it was given."""
    return portable_id == (call_id if _PORTABLE_ID.fullmatch(call_id) else _substitute_id(call_id, 1))


def _substitute_id(call_id: str, use: int) -> str:
    return "call_" + hashlib.sha256(f"{call_id}#{use}".encode()).hexdigest()[:12]


def _joined(earlier: Message, later: Message) -> Message:
    parts = earlier.parts
    if later.content:
        slots = sum(part["type"] == CALL_SLOT for part in parts)
        parts += [{"type": CALL_SLOT}] * (len(earlier.tool_calls) - slots) + later.parts
    pinned = earlier.origin.pinned or later.origin.pinned
    return earlier.replace(
        content=parts or None,
        tool_calls=earlier.tool_calls + later.tool_calls,
        extra={**earlier.extra, **later.extra},
        origin=earlier.origin.replace(pinned=pinned, through=later.origin.position),
        native={ITEMS: (*earlier.native.get(ITEMS, ()), *later.native.get(ITEMS, ()))},
        warnings=earlier.warnings + later.warnings,
    )
