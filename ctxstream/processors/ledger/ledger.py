"""The exchanges that a request shows, with their rendered bytes and token counts."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from ctxstream.processors.formats.base import Format, Rendered
from ctxstream.processors.ledger.entry import NOTHING, WHOLE, Entry, Shortening
from ctxstream.processors.ledger.shortening import clipped, shortened
from ctxstream.processors.ledger.summary_text import summary_text
from ctxstream.processors.messages.exchanges import Exchange
from ctxstream.processors.messages.message import SYSTEM_ROLES, Message, Origin
from ctxstream.processors.state.agent import AgentState
from ctxstream.processors.state.memory import Memory, SummaryTask
from ctxstream.processors.tokens.calibration import Room

Prepare = Callable[[Exchange], Sequence[Message]]


class RenderedSurroundings(NamedTuple):
    """What surrounds the conversation."""

    head: Rendered = NOTHING
    preface: Rendered = NOTHING
    tail: Rendered = NOTHING
    repairs_ends: bool = False

    @property
    def tokens(self) -> int:
        return self.head.tokens + self.preface.tokens + self.tail.tokens


class Ledger:
    """What a compactor works on: the request as a given `Memory` would have it, and its size in `tokens`.

    Appending costs only the new exchanges. Adopting a memory that shows other things walks all of them.
    """

    state: AgentState

    def __init__(self, target: Format, prepare: Prepare, earlier: "Ledger | None") -> None:
        """What `earlier` counted and derived is taken over, so that starting afresh costs little."""
        self.target = target
        self.known: dict[bytes, int] = {}
        """The token counts of bodies."""
        if earlier and earlier.target.counts_like(target):
            self.known = earlier.counts()
        self.budget = self.limit = self.threshold = 0
        """This run's, in our own tokens: the budget, the most that a request may take, and where compaction starts."""
        self.entries: list[Entry] = []
        self.question: Entry | None = None
        """The current user request."""
        self.surroundings = RenderedSurroundings()
        self.memory = Memory()
        self.derived: dict[str, Any] = earlier.derived if earlier else {}
        """For compactors to keep what they can make again, such as a search index. It outlives edits."""

        self.shown: list[Entry] = []
        """The entries that are shown, in order. `bodies` and `sizes` run parallel to it."""
        self.bodies: list[bytes] = []
        self.sizes: list[int] = []
        self.turn_start = 0
        """The index of `question` in `shown`."""
        self.summary = self.tail = self.quotation = NOTHING
        self.opening = self.closing = NOTHING
        """User messages for a request that would start with the assistant's, or not give the model its turn."""
        self.fixed_tokens = 0
        """What no compaction can lower."""
        self.tokens = 0
        """The whole request, except for `quotation`, which takes only what room is left."""
        self.quoted: Collection[int] = ()
        """The positions of the messages in `quotation`."""
        self._prepare = prepare
        self._shown_tokens = self._whole_tokens = 0
        self._listed = 0
        self._view: object = None
        self._clips: dict[int, int] = {}
        self._summary_view: object = None
        self._fillers: dict[str, Rendered] = {}

        self.actions: dict[str, int] = {}
        self.summary_task: SummaryTask | None = None

    def begin(
        self, state: AgentState, surroundings: RenderedSurroundings, memory: Memory, room: Room, schema_tokens: int
    ) -> None:
        self.state, self.surroundings = state, surroundings
        self.budget, self.limit = room.tokens, room.limit - self.target.reserve
        self.threshold = min(math.ceil(state.settings.context_compression_threshold * self.budget), self.limit)
        self.fixed_tokens = self.target.overhead + surroundings.head.tokens + surroundings.preface.tokens
        self.fixed_tokens += schema_tokens
        self.actions, self.summary_task, self.quotation, self.quoted = {}, None, NOTHING, ()
        self.adopt(memory)

    def splice(self, start: int, entries: Sequence[Entry]) -> None:
        """Replace the entries from `start` on. `begin` must follow."""
        for entry in reversed(self.entries[start : self._listed]):
            if entry.is_question:
                self._view = None
            elif self.shown and self.shown[-1] is entry:
                self._unlist()
        self.entries[start:] = entries
        self._listed = min(self._listed, start)
        # A question under the cut is shown only while it is the current one.
        was_hidden = self.question is not None and self.question.end < self.memory.cut
        if self._view is None or any(entry.is_question for entry in entries):
            self.question = next((entry for entry in reversed(self.entries) if entry.is_question), None)
            self._view = None if was_hidden else self._view

    def adopt(self, memory: Memory) -> None:
        """Show the history as `memory` has it."""
        self.memory = memory
        view = (memory.cut, memory.held, memory.cleared, memory.clips, memory.reasoning_floor)
        if view != self._view:
            self._view, self._clips = view, dict(memory.clips)
            self.shown, self.bodies, self.sizes = [], [], []
            self._shown_tokens = self._whole_tokens = self._listed = self.turn_start = 0
        for index in range(self._listed, len(self.entries)):
            self._list(self.entries[index])
            self._listed = index + 1
        summary_view = (memory.summary, memory.summary_room, memory.source)
        if summary_view != self._summary_view:
            self.summary = self.note(summary_text(memory, self.target.settings.texts, self.target.counter), "summary")
            self._summary_view = summary_view
        self.tail = self.surroundings.tail
        if memory.tail_clip and memory.tail_clip[0] == self.question_position:
            self.tail = self.target.rendered(clipped(self.tail.messages, memory.tail_clip[1], self.target))
        self.opening, self.closing = (
            (self._opening(), self._closing()) if self.surroundings.repairs_ends else (NOTHING,) * 2
        )
        around = self.summary.tokens + self.tail.tokens + self.opening.tokens + self.closing.tokens
        self.tokens = self.fixed_tokens + around + self._shown_tokens

    @property
    def question_position(self) -> int:
        """The position of the latest user message, or -1."""
        return self.question.position if self.question else -1

    @property
    def history_tokens(self) -> int:
        """What the conversation's messages would cost with nothing cleared, cut or summarized."""
        return self.memory.covered_tokens + self._whole_tokens

    def messages(self, entry: Entry) -> Sequence[Message]:
        """An entry's messages after the transforms, before compaction."""
        if entry.prepared is None:
            entry.prepared = self._prepare(entry.source)
        return entry.prepared

    def before_question(self) -> list[Sequence[Message]]:
        """The messages of each entry that precedes the current question, shown or not."""
        end = next(index for index in range(len(self.entries) - 1, -1, -1) if self.entries[index] is self.question)
        return [entry.prepared or self.messages(entry) for entry in self.entries[:end]]

    def shows(self, entry: Entry) -> bool:
        """Whether the entry is in the request, and not only in the summary."""
        is_kept_question = entry is self.question or (entry.is_question and entry.end == self.memory.held)
        return entry.end >= self.memory.cut or entry.permanent or is_kept_question

    def whole(self, entry: Entry) -> Rendered:
        """The entry as rendered with nothing shortened."""
        if entry.whole is None:
            entry.whole = self.target.rendered(self.messages(entry), self.known)
        return entry.whole

    def note(self, text: str | None, kind: str) -> Rendered:
        """A user message of ctxstream's own."""
        return self.target.rendered([Message("user", text, origin=Origin(kind))], self.known) if text else NOTHING

    def count(self, action: str, times: int = 1) -> None:
        """Note something for the trace and the result's `actions`."""
        if times:
            self.actions[action] = self.actions.get(action, 0) + times

    def counts(self) -> dict[bytes, int]:
        """The token count of every body that is worth remembering."""
        rendered = [*self.surroundings[:3], self.summary]
        rendered += [one for entry in self.shown for one in (entry.shown, entry.whole or NOTHING)]
        return self.known | {one.body: one.tokens for one in rendered}

    def _list(self, entry: Entry) -> None:
        memory = self.memory
        if not self.shows(entry):
            return
        if entry is self.question:
            self.turn_start = len(self.shown)
        whole = self.whole(entry)
        shortening = WHOLE
        if entry.position < memory.cleared or entry.position < memory.reasoning_floor or self._clips:
            cleared = entry.end < memory.cleared and not entry.permanent
            stale = entry.position < memory.reasoning_floor and self.target.binds_reasoning
            shortening = Shortening(cleared, None if entry.permanent else self._clips.get(entry.position), stale)
        if shortening != entry.shortening:
            messages = whole.messages if shortening == WHOLE else shortened(whole.messages, shortening, self.target)
            entry.shown = whole if messages == whole.messages else self.target.rendered(messages, self.known)
            entry.shortening = shortening
        if entry.shown.body:
            self.shown.append(entry)
            self.bodies.append(entry.shown.body)
            self.sizes.append(entry.shown.tokens)
            self._shown_tokens += entry.shown.tokens
            self._whole_tokens += whole.tokens

    def _unlist(self) -> None:
        self.bodies.pop()
        self._shown_tokens -= self.sizes.pop()
        self._whole_tokens -= self.whole(self.shown.pop()).tokens

    def _opening(self) -> Rendered:
        if self.summary.body or self.surroundings.preface.body:
            return NOTHING
        for entry in self.shown:
            role = entry.shown.messages[0].role
            if role not in SYSTEM_ROLES:
                return NOTHING if role == "user" else self._filler("opening")
        return NOTHING

    def _closing(self) -> Rendered:
        gives_turn = self.shown and self.shown[-1].shown.messages[-1].role in ("user", "tool")
        return NOTHING if gives_turn else self._filler("closing")

    def _filler(self, kind: str) -> Rendered:
        if kind not in self._fillers:
            self._fillers[kind] = self.note(getattr(self.target.settings.texts, kind), kind)
        return self._fillers[kind]
