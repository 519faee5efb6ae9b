"""Answer "why did the model not see this?" for every stored message."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import orjson

from ctxstream.processors.assembly import around_conversation
from ctxstream.processors.compaction.words import plain_text
from ctxstream.processors.entry import Entry
from ctxstream.processors.ledger import Ledger
from ctxstream.processors.messages import Message, Origin
from ctxstream.processors.result import ContextResult, Explanation, MessageFate
from ctxstream.processors.targets.base import Piece

_AUTHORS = {
    "summary": "TokenBudget",
    "recall": "Recall",
    "opening": "ProviderRulesProcessor",
    "closing": "ProviderRulesProcessor",
}


class Explainer:
    """Watches a whole-context run, to learn which processor changed which message."""

    def __init__(self) -> None:
        self._changed_by: dict[Origin, list[str]] = defaultdict(list)

    def observe(self, processor: str, before: Sequence[Message], after: Sequence[Message]) -> None:
        old, new = _by_origin(before), _by_origin(after)
        for origin in old | new:
            if old.get(origin) != new.get(origin):
                self._changed_by[origin].append(processor)

    def explain(self, result: ContextResult, ledger: Ledger) -> Explanation:
        fates = self._fates(ledger)
        stored = _by_position(ledger.state.messages)
        messages = []
        for position, originals in stored.items():
            fate, compactor = fates.get(position, ("dropped", ()))
            processors = (*self._changers(originals), *compactor)
            tokens = ledger.target.piece(originals, ledger.known).tokens
            text = "\n".join(map(plain_text, originals))
            messages.append(MessageFate(originals[0].origin.id, originals[-1].role, tokens, fate, processors, text))
        summary = ledger.summary.messages[0].text if ledger.summary.body else None
        return Explanation(result.settings, summary, result.tokens, messages, self._authors(ledger, fates))

    def _fates(self, ledger: Ledger) -> dict[int, tuple[str, tuple[str, ...]]]:
        fates: dict[int, tuple[str, tuple[str, ...]]] = {}
        for entry in ledger.entries:
            if entry.end < ledger.memory.cut:
                fates |= dict.fromkeys(_by_position(ledger.messages(entry)), ("summarized", ("TokenBudget",)))
        fates |= dict.fromkeys(_by_position(ledger.frame.head.messages), ("sent", ()))
        for entry in ledger.live:
            whole = _by_position(ledger.messages(entry))
            for position, shown in _by_position(entry.shown.messages).items():
                # A repeated result is shown joined to the one after it.
                fates[position] = _fate(entry, whole[position], shown)
            for message in entry.exchange.messages[1:]:
                if message.text and any(message.text in shown.text for shown in entry.shown.messages[1:]):
                    fates.setdefault(message.origin.position, ("sent", ()))
        if ledger.quotation.body:
            fates |= {position: ("recalled", ("Recall",)) for position, _ in ledger.memory.recalled}
        return fates

    def _authors(self, ledger: Ledger, fates: dict[int, tuple[str, tuple[str, ...]]]) -> list[tuple[str, ...]]:
        def authors(messages: Iterable[Message]) -> tuple[str, ...]:
            messages = list(messages)
            names = [*self._changers(messages)]
            for message in messages:
                names += fates.get(message.origin.position, ("", ()))[1]
                names += [_AUTHORS[message.origin.kind]] if message.origin.kind in _AUTHORS else []
            return tuple(dict.fromkeys(names))

        before, within, after = around_conversation(ledger)
        shown: list[Piece] = [entry.shown for entry in ledger.live]
        shown[ledger.turn_start : ledger.turn_start] = within
        head = [ledger.frame.head] if ledger.state.settings.target == "openai" else []
        found = []
        for piece in (*head, *before, *shown, *after):
            count = len(orjson.loads(b"[%b]" % piece.body))
            one_each = count == len(piece.messages)
            found += [authors([one]) for one in piece.messages] if one_each else [authors(piece.messages)] * count
        return found

    def _changers(self, messages: Iterable[Message]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for message in messages for name in self._changed_by.get(message.origin, ())))


def _fate(entry: Entry, whole: list[Message], shown: list[Message]) -> tuple[str, tuple[str, ...]]:
    if list(map(plain_text, whole)) == list(map(plain_text, shown)):
        return "sent", ()
    cleared = entry.treatment and entry.treatment.cleared and whole[0].origin.kind == "tool"
    return "cleared" if cleared else "cut", ("TokenBudget",)


def _by_origin(messages: Iterable[Message]) -> dict[Origin, list[Message]]:
    grouped: dict[Origin, list[Message]] = {}
    for message in messages:
        grouped.setdefault(message.origin, []).append(message)
    return grouped


def _by_position(messages: Iterable[Message]) -> dict[int, list[Message]]:
    grouped: dict[int, list[Message]] = {}
    for message in messages:
        if message.origin.position >= 0:
            grouped.setdefault(message.origin.position, []).append(message)
    return grouped
