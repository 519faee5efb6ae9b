"""What a run of the engine gives back, and on request an explanation of what became of each stored message."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from msgspec import Struct

from ctxstream.processors.compaction.words import plain_text
from ctxstream.processors.engine.masking import Masking
from ctxstream.processors.formats import FORMATS
from ctxstream.processors.formats.base import Rendered
from ctxstream.processors.ledger.entry import Entry
from ctxstream.processors.ledger.ledger import Ledger
from ctxstream.processors.ledger.purposes import purposes
from ctxstream.processors.messages.json_text import loads
from ctxstream.processors.messages.message import Message, Origin
from ctxstream.processors.messages.sdk_objects import for_sdk
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.state.memory import Memory, SummaryTask

_LEAST_SHOWN_LAST = ("dropped", "sent", "cut", "cleared", "summarized")
_AUTHORS = {
    "TokenBudget": ("summary", "summarized", "cleared", "cut"),
    "Recall": ("recall", "recalled"),
    "ProviderRulesProcessor": ("opening", "closing"),
}


class TokenCounts(NamedTuple):
    context: int
    history: int
    """What the request would hold without compaction."""
    budget: int


class SummarySource(NamedTuple):
    source: str
    reason: str | None


class Step(Struct):
    """What one processor did in one run."""

    name: str
    seconds: float = 0.0
    token_change: int = 0
    counters: dict[str, int] = {}
    error: str | None = None
    tokens_before: int = 0
    tokens_after: int | None = None
    """These two count the whole request. Only a trace sets them, since every message must be counted."""

    def add(self, counters: Mapping[str, int]) -> None:
        for name, times in counters.items():
            self.counters[name] = self.counters.get(name, 0) + times


class MessageFate(NamedTuple):
    id: str
    role: str
    purpose: str
    """What compaction takes the message to be for."""
    tokens: int
    fate: str
    """`sent`, `cleared`, `cut`, `summarized`, `recalled` or `dropped`."""
    processors: tuple[str, ...]
    """The processors that changed the message."""
    text: str
    """The stored text, masked."""
    unmasked_text: str


class Explanation(NamedTuple):
    settings: SessionConfig
    summary: str | None
    tokens: TokenCounts
    messages: Sequence[MessageFate]
    authors: Sequence[tuple[str, ...]]
    """For each of the request's messages, the processors that made or changed it."""
    warnings: Sequence[str] = ()


class ContextResult(Struct):
    """A request, and an account of how it was made."""

    request_json: bytes
    tokens: TokenCounts
    settings: SessionConfig
    memory: Memory
    """Pass it to the session's next run."""
    summary: SummarySource | None
    summary_task: SummaryTask | None
    actions: Mapping[str, int]
    """What compaction did in this run."""
    reused_tokens: int
    """The tokens at the start of the request that equal those of the last one built with the same cache."""
    steps: Sequence[Step]
    skipped: Sequence[str]
    """Processors that had nothing to do under these settings."""
    metadata: Mapping[str, Any]
    abort_reason: str | None = None
    """If set, the request is as far as the pipeline got: it may be invalid or over budget."""
    explanation: Explanation | None = None
    warnings: Sequence[str] = ()
    """What the request lacks or has in another form, because the target would not take it as it came."""

    @property
    def request(self) -> dict[str, Any]:
        """Return the keyword arguments for the provider's SDK."""
        return for_sdk(loads(self.request_json))

    @property
    def messages(self) -> list[dict[str, Any]]:
        """Return the request's list of messages."""
        return list(self.request[FORMATS[self.settings.target].messages_at])

    @property
    def trace(self) -> list[dict[str, Any]] | None:
        """List each processor's time, tokens and counters, if `include_context_trace` is set."""
        if not self.settings.include_context_trace:
            return None
        return [
            {
                "processor": step.name,
                "duration_ms": round(step.seconds * 1000, 3),
                "tokens_before": step.tokens_before,
                "tokens_after": step.tokens_before if step.tokens_after is None else step.tokens_after,
                "counters": step.counters,
                **({"error": step.error} if step.error else {}),
            }
            for step in self.steps
        ]


class Explainer:
    """Watches a whole-context run, to learn which processor changed which message."""

    def __init__(self) -> None:
        self._changed_by: dict[Origin, list[str]] = defaultdict(list)

    def observe(self, processor: str, before: Sequence[Message], after: Sequence[Message]) -> None:
        old, new = _grouped(before, "origin"), _grouped(after, "origin")
        for origin in old | new:
            if old.get(origin) != new.get(origin):
                self._changed_by[origin].append(processor)

    async def explain(
        self, result: ContextResult, ledger: Ledger, pieces: Sequence[Rendered], masking: Masking | None
    ) -> Explanation:
        fates = _fates(ledger)
        purpose_of = purposes((entry.exchange for entry in ledger.entries), result.settings.conventions)
        stored = masked = _by_position(all_stored := list(ledger.state.messages))
        if masking:
            masked = _by_position(await masking.messages(all_stored, ledger.state.session_id))
        messages = []
        for position, originals in stored.items():
            fate = fates.get(position, "dropped")
            processors = (*self._changers(originals), *_authors_of(fate))
            tokens = ledger.target.rendered(originals, ledger.known).tokens
            texts = ["\n".join(map(plain_text, version[position])) for version in (masked, stored)]
            origin, purpose = originals[0].origin, purpose_of.get(position, "instructions")
            messages.append(MessageFate(origin.id, originals[-1].role, purpose, tokens, fate, processors, *texts))
        summary = ledger.summary.messages[0].text if ledger.summary.json else None
        authors = self._authors(ledger, pieces, fates)
        return Explanation(result.settings, summary, result.tokens, messages, authors, result.warnings)

    def _authors(self, ledger: Ledger, pieces: Sequence[Rendered], fates: dict[int, str]) -> list[tuple[str, ...]]:
        def authors(messages: Iterable[Message]) -> tuple[str, ...]:
            messages = list(messages)
            names = [*self._changers(messages)]
            for message in messages:
                names += _authors_of(fates.get(message.origin.position, message.origin.kind))
            return tuple(dict.fromkeys(names))

        head = [ledger.surroundings.head] if ledger.target.head_is_message else []
        found = []
        for piece in (*head, *pieces):
            count = len(loads(b"[%b]" % piece.body))
            one_each = count == len(piece.messages)
            found += [authors([one]) for one in piece.messages] if one_each else [authors(piece.messages)] * count
        return found

    def _changers(self, messages: Iterable[Message]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for message in messages for name in self._changed_by.get(message.origin, ())))


def _fates(ledger: Ledger) -> dict[int, str]:
    """Return each position's fate. A stored message that was read as several takes the one that shows least."""
    fates = dict.fromkeys(_by_position(ledger.surroundings.head.messages), "sent")
    for entry in ledger.entries:
        for message in entry.exchange.messages:
            fate = _fate(ledger, entry, message)
            for position in message.origin.positions:
                fates[position] = max(fates.get(position, fate), fate, key=_LEAST_SHOWN_LAST.index)
    return fates | dict.fromkeys(ledger.quoted, "recalled")


def _fate(ledger: Ledger, entry: Entry, stored: Message) -> str:
    prepared = [one for one in ledger.messages(entry) if not one.is_gone]
    # A repeated result is shown joined to a later one.
    place = stored.origin.kind, stored.origin.position
    carriers = [one for one in prepared if (one.origin.kind, one.origin.position) == place] or [
        one for one in prepared if stored.text and stored.text in one.text
    ]
    if not carriers:
        return "dropped"
    if not ledger.shows(entry):
        return "summarized"
    shown = list(map(plain_text, entry.shown.messages))
    if all(plain_text(one) in shown for one in carriers):
        return "sent"
    return "cleared" if stored.role == "tool" and ledger.cleared_calls(entry) else "cut"


def _authors_of(fate_or_kind: str) -> list[str]:
    return [name for name, deeds in _AUTHORS.items() if fate_or_kind in deeds]


def _grouped(messages: Iterable[Message], key: str) -> dict[Any, list[Message]]:
    grouped: dict[Any, list[Message]] = {}
    for message in messages:
        grouped.setdefault(attrgetter(key)(message), []).append(message)
    return grouped


def _by_position(messages: Iterable[Message]) -> dict[int, list[Message]]:
    return _grouped((one for one in messages if one.origin.position >= 0), "origin.position")
