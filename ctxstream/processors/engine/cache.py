"""The work that one session's runs share. All of it can be made again, and results are the same without it."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from functools import partial
from operator import attrgetter
from typing import Any

from ctxstream.processors.engine.freezer import freeze
from ctxstream.processors.engine.plan import RunPlan
from ctxstream.processors.engine.request import Checksums, Joiner
from ctxstream.processors.engine.stages import Stage, StoredStage, Transformer
from ctxstream.processors.engine.surroundings import SurroundingsChange
from ctxstream.processors.formats import read
from ctxstream.processors.ledger.entry import entry_for
from ctxstream.processors.ledger.frozen import Frozen, Stretches, Thaw
from ctxstream.processors.ledger.ledger import Ledger
from ctxstream.processors.messages.exchanges import Grouping
from ctxstream.processors.messages.json_text import HeldJson
from ctxstream.processors.messages.message import StoredMessage
from ctxstream.processors.pausing import may_pause
from ctxstream.processors.plugin.base import Transform
from ctxstream.processors.recall.read_history import with_answers
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.state.agent import AgentState
from ctxstream.processors.state.history import History
from ctxstream.processors.tokens.known import KnownCounts

_COUNTS_PER_MESSAGE, _SPARE_COUNTS = 8, 1024
"""When a session has more counts than this, most are of text that is gone."""
_POSITION = attrgetter("position")


class RenderCache:
    """Makes a run cost only what is new in the history. Keep one for each session, and pass it to every run."""

    settings: SessionConfig | None = None
    plan: RunPlan | None = None
    ledger: Ledger | None = None
    sent: tuple[bytes, HeldJson, list[HeldJson], int] | None = None
    """The last request's tools, head, bodies and tokens."""
    key: object = None
    """What `stored`, `transformer` and `surroundings` were made for. With None, the next run makes them anew."""
    _route: object = None
    _frozen: Stretches | None = None

    def __init__(self) -> None:
        self._history = History()
        self._grouping = Grouping()
        self.known = KnownCounts()
        self.joiner = Joiner()
        self.checksums = Checksums()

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
        if not ((ledger := self.ledger) and self.key and self.plan and (digest := self.plan.digest())):
            return None
        if history.added_since(ledger.state.history) is None or ledger.memory.view != view:
            return None
        return Stretches(digest, freeze(ledger, self.joiner.pieces))

    def start_from(self, frozen: Stretches, history: History, view: object) -> None:
        """Have a new cache read only those of the history's messages that are not frozen. It may raise `Thaw`."""
        self._frozen, self._history, messages, done = frozen, history, list(history), 0
        for stretch in frozen.stretches:
            self._read(messages[done : bisect_left(messages, stretch.first, key=_POSITION)])
            stand_in: Any = Frozen(stretch, view)
            self._grouping.skip(stand_in, stretch.calls, stretch.provider_ids)
            done = bisect_right(messages, stretch.last, key=_POSITION)
        self._read(messages[done:])

    def _read(self, messages: Iterable[StoredMessage]) -> None:
        for stored in messages:
            may_pause()
            for message in read(stored):
                self._grouping.add(message)

    def begin_run(self, plan: RunPlan, state: AgentState) -> None:
        """Bring the first stage up to date. Later ones last while the history only grows and the plan's key stays."""
        grouping = self.grouping(state.history)
        if (key := (plan.key, grouping, state.session_id)) != self.key:
            if self._frozen and self.plan and self._frozen.plan != self.plan.digest():
                raise Thaw
            self.key, self.stored = key, StoredStage(grouping)
            self.transformer = Transformer(plan.scope(state.session_id))
            self.surroundings: dict[object, SurroundingsChange] = {}
        if len(self.known) > _COUNTS_PER_MESSAGE * len(state.history) + _SPARE_COUNTS:
            self.known.start_over()
        self.stored.update()

    def ledger_after(self, stage: Stage, transforms: tuple[Transform, ...]) -> Ledger:
        """Return the ledger of the stage's exchanges. It applies the transforms only to those that it needs."""
        start, ledger = stage.first_change("ledger"), self.ledger
        if ledger is None or self._route != (stage, transforms):
            self._route, start = (stage, transforms), 0
            prepare = partial(self.transformer.apply, transforms)
            ledger = self.ledger = Ledger(self.transformer.scope.target, prepare, ledger, with_answers, self.known)
        ledger.splice(start, list(map(entry_for, stage.stored[start:], stage.exchanges[start:])))
        return ledger
