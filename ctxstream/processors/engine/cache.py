"""The work that one session's runs share. All of it can be made again, and results are the same without it."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from functools import partial
from operator import attrgetter
from typing import Any

from msgspec import Struct

from ctxstream.processors.engine.freezer import freeze
from ctxstream.processors.engine.plan import Batch, RunPlan
from ctxstream.processors.engine.request import Checksums, Joiner
from ctxstream.processors.engine.stages import Counters, Stage, StoredStage, Transformer
from ctxstream.processors.engine.surroundings import Surroundings
from ctxstream.processors.formats import read
from ctxstream.processors.ledger.entry import Entry
from ctxstream.processors.ledger.frozen import Frozen, Stretches, Thaw
from ctxstream.processors.ledger.ledger import Ledger
from ctxstream.processors.messages.exchanges import Exchange, Grouping
from ctxstream.processors.messages.json_text import HeldJson
from ctxstream.processors.messages.stored import StoredMessage
from ctxstream.processors.pausing import may_pause
from ctxstream.processors.plugin.base import BaseProcessor, Transform
from ctxstream.processors.plugin.context import Scope
from ctxstream.processors.recall.read_history import with_answers
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.state.agent import AgentState
from ctxstream.processors.state.history import History
from ctxstream.processors.tokens.known import KnownCounts

_COUNTS_PER_MESSAGE, _SPARE_COUNTS = 8, 1024
"""When a session has more counts than this, most are of text that is gone."""
_POSITION = attrgetter("position")


class SurroundingsStep(Struct, frozen=True):
    """Records what a processor last did to the messages around the conversation, and what that depended on."""

    given: Surroundings
    text: str | None
    reads_time: bool
    now: int | None
    output: Surroundings
    counters: Counters


class PipelineCache:
    """Holds each step's output, for as long as the history only grows and the transforms' settings stay the same."""

    def __init__(
        self, key: object, grouping: Grouping, scope: Scope, earlier: Ledger | None, known: KnownCounts
    ) -> None:
        self.key = key
        self.history = StoredStage(grouping)
        self.transformer = Transformer(scope)
        self.surroundings_steps: dict[BaseProcessor, SurroundingsStep] = {}
        self.batch_outputs: dict[Batch, tuple[Surroundings, Surroundings]] = {}
        """Holds each batch's input and output, unless one of its steps reads the time or counts something."""
        self.ledger = Ledger(scope.target, lambda exchange: exchange, earlier, with_answers, known)
        self._route: object = None

    def ledger_after(self, stage: Stage, transforms: tuple[Transform, ...]) -> Ledger:
        """Return the ledger of the stage's exchanges. It applies the transforms only to those that it needs."""
        start = stage.first_change("ledger")
        if self._route != (stage, transforms):
            self._route, start = (stage, transforms), 0
            prepare = partial(self.transformer.apply, transforms)
            self.ledger = Ledger(self.ledger.target, prepare, self.ledger, with_answers, self.ledger.known)
        entries = list(map(_entry, stage.stored[start:], stage.exchanges[start:]))
        if start < len(self.ledger.entries):
            earlier = {(id(entry.exchange), id(entry.source)): entry for entry in self.ledger.entries[start:]}
            entries = [earlier.get((id(entry.exchange), id(entry.source)), entry) for entry in entries]
        self.ledger.splice(start, entries)
        return self.ledger


class RenderCache:
    """Makes a run cost only what is new in the history. Keep one for each session, and pass it to every run."""

    def __init__(self) -> None:
        self._history = History()
        self._grouping = Grouping()
        self._frozen: Stretches | None = None
        self.settings: SessionConfig | None = None
        self.plan: RunPlan | None = None
        self._steps: PipelineCache | None = None
        self.known = KnownCounts()
        self.joiner = Joiner()
        self.checksums = Checksums()
        self.sent: tuple[bytes, HeldJson, list[HeldJson], int] | None = None
        """The last request's tools, head, bodies and tokens."""

    @property
    def ledger(self) -> Ledger | None:
        """Return the last run's ledger."""
        return self._steps.ledger if self._steps else None

    @property
    def weight(self) -> int:
        """Estimate the bytes held beyond the messages themselves: token counts, and whatever compactors derived."""
        derived = self.ledger and self.ledger.derived
        weight = self.known.weight + (sum([len(one.body) for one in self._frozen.stretches]) if self._frozen else 0)
        return weight + sum(getattr(one, "weight", 0) for one in derived.values()) if derived else weight

    def grouping(self, history: History) -> Grouping:
        """Sort the history into exchanges. Only messages added since the last call are read."""
        if history is not self._history:
            added = history.added_since(self._history)
            if added is None:
                self._grouping, self._frozen, added = Grouping(), None, list(history)
            self._history = history
            self._read(added)
        return self._grouping

    def freeze(self, history: History, view: object) -> Stretches | None:
        """Return what `start_from` takes, if the history continues the last request's, under this `Memory.view`."""
        if not (self._steps and self._steps.key and self.plan and (digest := self.plan.digest())):
            return None
        ledger = self._steps.ledger
        if history.added_since(ledger.state.history) is None or ledger.memory.view != view:
            return None
        return Stretches(digest, freeze(ledger, self.joiner.pieces))

    def start_from(self, frozen: Stretches, history: History, view: object) -> None:
        """Have a new cache read only those of the history's messages that are not frozen. It may raise `Thaw`."""
        self._frozen, self._history, messages, done = frozen, history, list(history), 0
        for stretch in frozen.stretches:
            self._read(messages[done : bisect_left(messages, stretch.first, key=_POSITION)])
            stand_in: Any = Frozen(stretch, view)
            self._grouping.skip(stand_in, stretch.calls)
            done = bisect_right(messages, stretch.last, key=_POSITION)
        self._read(messages[done:])

    def _read(self, messages: Iterable[StoredMessage]) -> None:
        for stored in messages:
            may_pause()
            for message in read(stored):
                self._grouping.add(message)

    def begin_run(self, plan: RunPlan, state: AgentState) -> PipelineCache:
        """Return the steps' cached output, brought up to date with the history."""
        grouping = self.grouping(state.history)
        key = (plan.key, grouping, state.session_id)
        if self._steps is None or self._steps.key != key:
            if self._frozen and self.plan and self._frozen.plan != self.plan.digest():
                raise Thaw
            scope = Scope(state.settings, state.session_id, plan.target, plan.placeholders)
            self._steps = PipelineCache(key, grouping, scope, self.ledger, self.known)
        if len(self.known) > _COUNTS_PER_MESSAGE * len(state.history) + _SPARE_COUNTS:
            self.known.start_over()
        self._steps.history.update()
        return self._steps

    def abandon_run(self) -> None:
        """Make the next run redo every step, since a run that failed may have left them half updated."""
        if self._steps:
            self._steps.key = None


def _entry(stored: Exchange | Frozen, source: Exchange) -> Entry:
    return stored if isinstance(stored, Frozen) else Entry(stored, source)
