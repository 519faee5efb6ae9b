"""What compaction has decided about a session. Remembering it keeps each request a prefix of the next."""

from operator import attrgetter
from typing import NamedTuple

from ctxstream.processors.tokens.calibration import Calibrations

REWOUND = (-1, 0)
"""In `Memory.sent`, this means that the last request started with all that is still stored and shown."""
DIVERGED = (0, -1)
"""In `Memory.sent`, this means that no later request starts with the last one."""
_VIEW = attrgetter(
    "cut", "held", "kept", "notes_cut", "floor", "cleared", "cleared_results", "clips", "reasoning_floor"
)


class Item(NamedTuple):
    """One piece of a local summary, with the position of the message that it came from."""

    text: str
    position: int
    weight: float
    subject: str = ""
    """Hashes of what it is about. A newer item about the same thing replaces it."""


class Summary(NamedTuple):
    """A summary has an LLM's prose for positions below `prose_through`, and local sections from there to the cut."""

    prose: str = ""
    prose_through: int = 0
    notes: tuple[Item, ...] = ()
    """The start and end of the assistant's answers, of other agents' reports and of notices."""
    calls: tuple[Item, ...] = ()
    keywords: tuple[Item, ...] = ()
    """Only summaries of storage format 1 have these, and they are not shown."""
    identifiers: tuple[Item, ...] = ()
    said: tuple[Item, ...] = ()
    """What people typed, and instructions for which the request itself has no room."""
    results: tuple[Item, ...] = ()
    """Only summaries of storage format 2 have these, and they are shown until the next compaction."""
    files: tuple[Item, ...] = ()
    """The files that calls have changed."""
    lost: tuple[Item, ...] = ()
    """The positions of the newest items that `said` and `files` had no room for. They have no text."""

    def before(self, position: int, excluding: int = -1) -> "Summary":
        """Return it without anything taken from `position` onwards, or from the message at `excluding`."""
        lists = [
            tuple(item for item in items if item.position < position and item.position != excluding)
            for items in self[2:]
        ]
        keeps_prose = self.prose_through <= position and not 0 <= excluding < self.prose_through
        return Summary(self.prose, self.prose_through, *lists) if keeps_prose else Summary("", 0, *lists)


class SummaryTask(NamedTuple):
    """Work for an LLM. Give its answer to `Memory.with_summary`."""

    id: str
    previous: str
    transcript: tuple[tuple[str, str], ...]
    """Each message is given by its role and its text."""
    max_tokens: int


class Pending(NamedTuple):
    """The one summary request in flight, and its answer from when it comes until the next request is built."""

    id: str
    through: int
    requested_at: int
    deadline: int
    text: str | None = None
    failure: str | None = None


class Memory(NamedTuple):
    """A session's compaction state. All its numbers but the token counts are positions of stored messages."""

    cut: int = 0
    """Exchanges that end below this are covered by the summary."""
    held: int = -1
    """A user request below the cut that is still sent, because its tool loop outlived the budget."""
    cleared: int = 0
    """All tool results below this are replaced by a placeholder. Plugins set it."""
    clips: tuple[tuple[int, int], ...] = ()
    """Oversized exchanges, each with the tokens that any one of its texts may keep."""
    tail_clip: tuple[int, int] | None = None
    """Knowledge and memories are clipped in the same way, for the user request at this position."""
    floor: int = 0
    """Messages below this have left the window, so only the summary knows them."""
    covered_tokens: int = 0

    summary: Summary = Summary()
    summary_room: int | None = None
    """It is set while the summary is squeezed to make room for the current request."""
    source: str | None = None
    """Who wrote the summary's latest part: `llm` or `local`."""
    reason: str | None = None
    pending: Pending | None = None
    asked_through: int = 0

    budget: int = 0
    policy: str = ""
    """The budget and a digest of the other settings under which these decisions were made."""
    reasoning_floor: int = 0
    """Thinking blocks below this are stale, and never sent again."""
    sent: tuple[int, int] | None = None
    """Length and checksum of the last request to a provider that binds thinking blocks to what precedes them."""
    kept: tuple[int, ...] = ()
    """Exchanges that are sent even if they are below the cut, such as the opening request."""
    notes_cut: int = 0
    """The cut for system messages other than the opening ones. In storage format 2 it lags behind `cut`."""
    cleared_results: tuple[tuple[int, int, int], ...] = ()
    """Results that are replaced by a placeholder, in order. Each is given by the position of its exchange's last
    message, the exchange's step within a stored message that holds several, and the index of its call."""
    active_at: int = 0
    """About when the last request was built, in epoch milliseconds, if a pause after it would start a compaction."""
    numbered: tuple[str, ...] = ()
    """A hash of each value that `redact_personal` has masked, in the order of their placeholders' numbers."""
    calibration: Calibrations = ()
    """What the model API's usage and overflow errors have shown about our counts. It must stay the last field."""

    def calibrated(self, calibration: Calibrations) -> "Memory":
        """Return it with another `calibration`. Every request changes it, and `_replace` would look at each field."""
        return tuple.__new__(Memory, (*self[:-1], calibration))

    @property
    def view(self) -> object:
        """Return a value that is equal for memories that show the same messages in the same form."""
        return _VIEW(self)

    @property
    def compacted_below(self) -> int:
        """Return the position below which messages may be cleared or summarized. It is 0 before any compaction."""
        return max(self.cut, self.cleared, self.cleared_results[-1][0] + 1 if self.cleared_results else 0)

    def awaits(self, request_id: str) -> bool:
        """Say whether the summary request with this id is still unanswered."""
        pending = self.pending
        return pending is not None and pending.id == request_id and pending.text is None and pending.failure is None

    def with_summary(self, request_id: str, text: str | None, failure: str | None = None) -> "Memory":
        """Take in the answer to a summary request. One that is stale or repeated changes nothing."""
        if self.pending is None or not self.awaits(request_id):
            return self
        if text is None or not text.strip():
            return self._replace(pending=self.pending._replace(failure=failure or "blank"))
        return self._replace(pending=self.pending._replace(text=text.strip()))

    def after_change(self, position: int) -> "Memory":
        """Forget whatever came from the message at `position`, which was edited or removed, or from later ones."""
        memory = self._replace(
            clips=tuple(clip for clip in self.clips if clip[0] < position),
            tail_clip=None,
            summary_room=None,
            pending=self.pending if self.pending and self.pending.through <= position else None,
            # Even with no earlier request to compare with, later thinking blocks are now stale.
            sent=self.sent if self.sent and self.sent != REWOUND else DIVERGED,
        )
        if position < self.cut:
            prose_through = self.summary.prose_through
            return memory._reopened(prose_through if prose_through <= position else 0, excluding=position)
        if position < self.compacted_below:
            return memory._replace(cleared=0, cleared_results=(), summary=self.summary.before(self.cut))
        return memory

    def reopened(self) -> "Memory":
        """Undo compaction as far back as the window reaches, for settings that may show more."""
        memory = self._replace(clips=(), tail_clip=None, summary_room=None, pending=None)
        # Prose is the best record of messages that have left the window, so it stays if it covers any.
        return memory._reopened(self.summary.prose_through if self.floor else 0)

    def _reopened(self, position: int, excluding: int = -1) -> "Memory":
        cut = max(position, self.floor)
        summary = self.summary.before(cut, excluding)
        return self._replace(
            cut=cut,
            held=self.held if self.held < cut else -1,
            cleared=0,
            cleared_results=(),
            notes_cut=min(self.notes_cut, cut),
            covered_tokens=self.covered_tokens * cut // max(self.cut, 1),
            summary=summary,
            source=("llm" if summary.prose else "local") if cut else None,
            reason=None,
            asked_through=min(self.asked_through, cut),
        )
