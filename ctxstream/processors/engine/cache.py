"""What one session's runs share. All of it can be made again, and results are the same without it."""

from typing import TYPE_CHECKING

from ctxstream.processors.engine.plan import Plan
from ctxstream.processors.formats.reading import read
from ctxstream.processors.ledger.ledger import Ledger
from ctxstream.processors.messages.exchanges import Grouping
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.state.history import History

if TYPE_CHECKING:
    from ctxstream.processors.engine.incremental import IncrementalRun


class RenderCache:
    """Keep one for each session, and pass it to every run."""

    __slots__ = ("_grouping", "_history", "counts", "incremental", "ledger", "plan", "sent", "settings")

    def __init__(self) -> None:
        self._history = History()
        self._grouping = Grouping()
        self.settings: SessionConfig | None = None
        self.plan: Plan | None = None
        self.incremental: IncrementalRun | None = None
        self.ledger: Ledger | None = None
        self.counts: dict[bytes, int] = {}
        """Tokens of single messages, for the whole-context path."""
        self.sent: tuple[bytes, bytes, list[bytes], int] | None = None
        """The last request's tools, head, bodies and tokens."""

    @property
    def weight(self) -> int:
        """Roughly the bytes held beyond the messages themselves: whatever compactors derived."""
        derived = self.ledger and self.ledger.derived
        return sum(getattr(one, "weight", 0) for one in derived.values()) if derived else 0

    def grouping(self, history: History) -> Grouping:
        """The history as exchanges. Only messages added since the last call are read."""
        if history is not self._history:
            added = history.added_since(self._history)
            if added is None:
                self._grouping, added = Grouping(), list(history)
            self._history = history
            for stored in added:
                for message in read(stored):
                    self._grouping.add(message)
        return self._grouping
