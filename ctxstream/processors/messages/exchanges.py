"""An exchange is one message, or a set of tool calls with their results. It is kept or removed as a whole."""

import hashlib
import re
from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from typing import NamedTuple

from ctxstream.processors.messages.message import Message

PORTABLE_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")


class Exchange(NamedTuple):
    """One message, or a message that calls tools together with the results."""

    messages: tuple[Message, ...]
    """The opening message, then any results."""
    portable_ids: tuple[str, ...] = ()
    """For each call, an id that is unique in the history and that every provider accepts: its own if possible."""

    def with_messages(self, messages: Iterable[Message]) -> "Exchange":
        """A copy that holds these messages."""
        return Exchange(tuple(messages), self.portable_ids)

    def is_plain(self) -> bool:
        """False once a processor has added messages of its own, or changed the number of calls."""
        messages, ids = self
        if not messages or len(messages[0].tool_calls) != len(ids):
            return False
        return len(messages) == 1 or (bool(ids) and {message.role for message in messages[1:]} == {"tool"})

    def split(self) -> list["Exchange"]:
        """As plain exchanges. The stored calls keep their portable ids."""
        parts, ids = Grouping(self.messages).exchanges, self.portable_ids
        return [
            Exchange(messages, ids if messages[0].origin.kind == "assistant" and len(own) == len(ids) else own)
            for messages, own in parts
        ]

    def results_by_call(self) -> list[list[Message]]:
        """For each call, its results in order of arrival. Calls that share an id take results in turn."""
        calls = self.messages[0].tool_calls
        slots: dict[str | None, deque[int]] = defaultdict(deque)
        for index, call in enumerate(calls):
            slots[call.id].append(index)
        results: list[list[Message]] = [[] for _ in calls]
        for result in self.messages[1:]:
            if waiting := slots.get(result.tool_call_id):
                results[waiting.popleft() if len(waiting) > 1 else waiting[0]].append(result)
        return results

    def unanswered(self, ignoring: Collection[str] = ()) -> list[str]:
        """The ids of the calls that have no result, except those to the tools named in `ignoring`."""
        calls = self.messages[0].tool_calls
        results = self.results_by_call() if calls and len(self.messages) > 1 else [[]] * len(calls)
        return [call.id for call, own in zip(calls, results, strict=True) if not own and call.name not in ignoring]


class Grouping:
    """Sorts messages into exchanges as they arrive. A result joins the latest call with its id, however late."""

    def __init__(self, messages: Iterable[Message] = ()) -> None:
        self.exchanges: list[Exchange] = []
        self.unchanged = 0
        """How many leading exchanges are as they were when the reader last set this."""
        self.arrived: list[Message] = []
        self._newest = -1
        self._callers: dict[str | None, int] = {}
        self._uses: dict[str, int] = {}
        for message in messages:
            self.add(message)

    def add(self, message: Message) -> None:
        """Take the next message of the history."""
        self.arrived.append(message)
        exchanges = self.exchanges
        if message.role == "tool" and (index := self._callers.get(message.tool_call_id)) is not None:
            exchanges[index] = Exchange((*exchanges[index].messages, message), exchanges[index].portable_ids)
        elif message.tool_calls:
            early = self._take_early_results(message)
            index = len(exchanges)
            exchanges.append(Exchange((message, *early), tuple([self._claim(call.id) for call in message.tool_calls])))
            for call in message.tool_calls:
                self._callers[call.id] = index
        else:
            index = len(exchanges)
            exchanges.append(Exchange((message,)))
        self._newest = index
        self.unchanged = min(self.unchanged, index)

    def awaited(self, ignoring: Collection[str] = ()) -> list[str]:
        """The calls whose results the next request should wait for, except those to the tools in `ignoring`."""
        if not self.exchanges:
            return []
        last = self.exchanges[-1].unanswered(ignoring)
        is_late = self._newest < len(self.exchanges) - 1
        return self.exchanges[self._newest].unanswered(ignoring) + last if is_late else last

    def awaits_model(self, ignoring: Collection[str] = ()) -> bool:
        """Whether the newest message is the user's, or completed a set of results."""
        if not self.exchanges:
            return False
        opening = self.exchanges[self._newest].messages[0]
        return opening.role == "user" or (bool(opening.tool_calls) and not self.awaited(ignoring))

    def _take_early_results(self, caller: Message) -> list[Message]:
        """Results that were stored just before their call."""
        early: list[Message] = []
        while self.exchanges and (stray := self.exchanges[-1].messages[0]).role == "tool":
            if all(call.id != stray.tool_call_id for call in caller.tool_calls):
                break
            early.insert(0, self.exchanges.pop().messages[0])
        return early

    def _claim(self, wanted: str) -> str:
        candidate = wanted
        while candidate in self._uses or not PORTABLE_ID.fullmatch(candidate):
            self._uses[wanted] = uses = self._uses.get(wanted, 0) + 1
            candidate = "call_" + hashlib.sha256(f"{wanted}#{uses}".encode()).hexdigest()[:12]
        self._uses[candidate] = 0
        return candidate
