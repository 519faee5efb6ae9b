"""The exchanges that a request shows, with their rendered bytes and token counts."""

import math
from collections.abc import Callable, Collection, Sequence
from itertools import takewhile
from operator import attrgetter, itemgetter
from typing import Any

from msgspec import Struct

from ctxstream.processors.formats.base import Format, Rendered
from ctxstream.processors.ledger.entry import NOTHING, WHOLE, Entry, Shortening
from ctxstream.processors.ledger.frozen import Frozen, Thaw
from ctxstream.processors.ledger.purposes import calls_of
from ctxstream.processors.ledger.shorten import clipped, numbered, shortened
from ctxstream.processors.ledger.summary import summary_message
from ctxstream.processors.messages.exchanges import Exchange
from ctxstream.processors.messages.json_text import HeldJson
from ctxstream.processors.messages.message import SYSTEM_ROLES, Message, Origin, kind_of
from ctxstream.processors.state.agent import AgentState
from ctxstream.processors.state.memory import Memory, SummaryTask
from ctxstream.processors.tokens.calibration import Room
from ctxstream.processors.tokens.known import KnownCounts

Prepare = Callable[[Exchange], Exchange]
Answer = Callable[["Ledger", Entry, Sequence[Message], int | None], Sequence[Message]]
"""This adds the results that ctxstream gives itself to an entry's messages, each within that many tokens if given."""

_IS_QUESTION = attrgetter("is_question")


class RenderedSurroundings(Struct, frozen=True):
    """The messages around the conversation, as they are sent."""

    repairs_ends: bool = False
    head: Rendered = NOTHING
    preface: Rendered = NOTHING
    tail: Rendered = NOTHING

    @property
    def tokens(self) -> int:
        return self.head.tokens + self.preface.tokens + self.tail.tokens


class Ledger:
    """A compactor works on a ledger, which has the request as a given `Memory` would show it, and its `tokens`.

    Appending costs only the new exchanges. Adopting a memory that shows other things walks all of them.
    """

    state: AgentState

    def __init__(
        self, target: Format, prepare: Prepare, earlier: "Ledger | None", answer: Answer, known: KnownCounts
    ) -> None:
        """With the `known` counts and what `earlier` derived, starting afresh costs little."""
        self.target = target
        self.known = known
        self.budget = self.limit = self.threshold = 0
        """The budget, the most that a request may take, and where compaction starts, all in our own tokens."""
        self.entries: list[Entry] = []
        self.question: Entry | None = None
        """The current user request."""
        self.tool_uses = 0
        """How many of the exchanges that are shown call tools."""
        self.surroundings = RenderedSurroundings()
        self.memory = Memory()
        self.derived: dict[str, Any] = earlier.derived if earlier else {}
        """Compactors keep here what they can make again, such as a search index. It outlives edits."""

        self.shown: list[Entry] = []
        """The entries that are shown, in order. `pieces` and `bodies` run parallel to it."""
        self.pieces: list[Rendered] = []
        self.bodies: list[HeldJson] = []
        self.attachments = 0
        """How many attachments the pieces have."""
        self._unsent: dict[str, int] = {}
        """The warnings of entries of which nothing is left, each with the index of the first that has it."""
        self.turn_start = 0
        """The index of `question` in `shown`."""
        self.summary = self.tail = self.quotation = NOTHING
        self.opening = self.closing = NOTHING
        """User messages for a request that would start with the assistant's, or not give the model its turn."""
        self.fixed_tokens = 0
        """The tokens that no compaction can lower."""
        self.tokens = 0
        """The tokens of the whole request, except for `quotation`, which takes only what room is left."""
        self.quoted: Collection[int] = ()
        """The positions of the messages in `quotation`."""
        self._prepare, self._answer = prepare, answer if target.offers_history else None
        self._shown_tokens = self._whole_tokens = 0
        self._listed = 0
        self._is_shortened = False
        self._kept: Collection[int] = ()
        self._cleared: dict[tuple[int, int], set[int]] = {}
        self._view: object = None
        self._clips: dict[int, int] = {}
        self._summary_view: object = None
        self._fillers: dict[str, Rendered] = {}
        self.scratch: dict[Any, Any] = {}
        """What is slow to make and needed many times in one run, such as the prices of media. It goes with the run."""

        self.actions: dict[str, int] = {}
        self.summary_task: SummaryTask | None = None

    def begin(
        self, state: AgentState, surroundings: RenderedSurroundings, memory: Memory, room: Room, schema_tokens: int
    ) -> None:
        self.state, self.surroundings = state, surroundings
        self.budget, self.limit = room.tokens, room.limit - self.target.reserve
        self.threshold = min(math.ceil(state.settings.context_compression_threshold * self.budget), self.limit)
        if start := state.settings.compact_from_tokens:
            self.threshold = min(self.threshold, math.ceil(start / room.factor))
        self.fixed_tokens = self.target.overhead + surroundings.head.tokens + surroundings.preface.tokens
        self.fixed_tokens += schema_tokens
        self.actions, self.summary_task, self.quotation, self.quoted = {}, None, NOTHING, ()
        self.scratch.clear()
        self.adopt(memory)

    def splice(self, start: int, entries: Sequence[Entry]) -> None:
        """Replace the entries from `start` on. `begin` must follow."""
        for entry in reversed(self.entries[start : self._listed]):
            if entry.is_question:
                self._view = None
            elif self.shown and self.shown[-1] is entry:
                self._unlist()
        self.entries[start:] = entries
        for entry in entries if self._answer else ():
            if type(entry) is Entry:  # Its answers may quote an entry that has changed.
                entry.whole = entry.shortening = entry.clearable = None
        self._listed = min(self._listed, start)
        if self._unsent:
            self._unsent = {warning: index for warning, index in self._unsent.items() if index < start}
        # A question under the cut is shown only while it is the current one.
        was_hidden = self.question is not None and self.question.end < self.memory.cut
        if self._view is None or any(map(_IS_QUESTION, entries)):
            read = (entry for entry in reversed(self.entries) if type(entry) is Entry)
            self.question = next(filter(_IS_QUESTION, read), None)
            self._view = None if was_hidden else self._view

    def adopt(self, memory: Memory) -> None:
        """Show the history as `memory` has it."""
        self.memory = memory
        if (view := memory.view) != self._view:
            self._view, self._clips = view, dict(memory.clips)
            self._is_shortened = bool(
                memory.clips or memory.cleared or memory.cleared_results or memory.reasoning_floor
            )
            self._kept, self._cleared = frozenset(memory.kept), {}
            for end, step, index in memory.cleared_results:
                self._cleared.setdefault((end, step), set()).add(index)
            self.shown, self.pieces, self.bodies, self._unsent = [], [], [], {}
            self.attachments = self._shown_tokens = self._whole_tokens = self._listed = self.turn_start = 0
            self.tool_uses = 0
        for index in range(self._listed, len(self.entries)):
            self._list(self.entries[index])
            self._listed = index + 1
        summary_view = (memory.summary, memory.summary_room, memory.source)
        if summary_view != self._summary_view:
            message = summary_message(memory, self.target)
            self.summary = self.target.rendered([message], self.known) if message else NOTHING
            self._summary_view = summary_view
        self.tail = self.surroundings.tail
        if memory.tail_clip and memory.tail_clip[0] == self.question_position:
            self.tail = self.target.rendered(
                clipped(self.tail.messages, memory.tail_clip[1], self.target, self.scratch)
            )
        self.opening, self.closing = (
            (self._opening(), self._closing()) if self.surroundings.repairs_ends else (NOTHING,) * 2
        )
        around = self.summary.tokens + self.tail.tokens + self.opening.tokens + self.closing.tokens
        self.tokens = self.fixed_tokens + around + self._shown_tokens

    @property
    def question_position(self) -> int:
        """Return the position of the latest user message, or -1."""
        return self.question.position if self.question else -1

    @property
    def answer_position(self) -> int:
        """Return the position at which the model last spoke, or -1."""
        answers = (entry for entry in reversed(self.entries) if entry.kind == "assistant" and self.messages(entry))
        return next((entry.position for entry in answers), -1)

    @property
    def unsent(self) -> list[str]:
        """Return the warnings about entries that the request lacks, and which so cannot report for themselves."""
        warnings = list(self._unsent)
        if self.memory.cut and self.memory.cut > (spoke := self.answer_position) + 1:
            new = takewhile(lambda entry: entry.position > spoke, reversed(self.entries))
            if gone := [entry.position for entry in new if not self.shows(entry)]:
                warnings.append(f"summarized: {numbered(gone)}, which the model has not answered")
        return warnings

    @property
    def first_entries(self) -> list[Entry]:
        """Return the entries before the model's first answer. A greeting before the first question is no answer."""
        first: list[Entry] = []
        is_asked = False
        for entry in self.entries:
            if entry.is_tool_use or (is_asked and entry.kind == "assistant" and self.whole(entry).json):
                break
            is_asked = is_asked or entry.is_question
            # Once the window has moved, those at its start opened the session only if they were kept for that.
            follows = not first or entry.position <= first[-1].end + 1
            if self.memory.floor and not (follows and (entry.permanent or entry.position in self._kept)):
                break
            first.append(entry)
        return first

    @property
    def room(self) -> int:
        """Return the tokens that the conversation may take."""
        return self.limit - self.fixed_tokens

    @property
    def insertions(self) -> list[tuple[int, Rendered]]:
        """Return ctxstream's own messages in order, each with the index in `shown` before which it goes."""
        if self.surroundings.preface is self.opening is self.summary is self.quotation is self.tail is self.closing:
            return []
        places = (
            (0, self.surroundings.preface),
            (0, self.opening),
            (self._summary_index(), self.summary),
            (self.turn_start, self.quotation),
            (self.turn_start, self.tail),
            (len(self.shown), self.closing),
        )
        return sorted([place for place in places if place[1].json], key=itemgetter(0))

    @property
    def history_tokens(self) -> int:
        """Return what the conversation's messages would cost with nothing cleared, cut or summarized."""
        return self.memory.covered_tokens + self._whole_tokens

    def messages(self, entry: Entry) -> Sequence[Message]:
        """Return an entry's messages after the transforms, before compaction."""
        if entry.prepared is None:
            entry.prepared = self._prepare(entry.source).messages
        return entry.prepared

    def shows(self, entry: Entry) -> bool:
        """Say whether the entry is in the request, and not only in the summary."""
        memory = self.memory
        if caller := entry.exchange.caller:  # A late result is valid only after its call, which looks open without it.
            return any(one.exchange.messages[0] is caller.messages[0] and self.shows(one) for one in self.entries)
        if entry.end >= memory.cut or entry.permanent or entry.position in self._kept:
            return True
        if entry.is_note:
            return entry.end >= memory.notes_cut
        return entry is self.question or (entry.is_question and entry.end == memory.held)

    def whole(self, entry: Entry) -> Rendered:
        """Render the entry with nothing shortened."""
        if entry.whole is None:
            entry.whole = self.target.rendered(self._answered(entry, self.messages(entry)), self.known)
        return entry.whole

    def size(self, entry: Entry) -> int:
        """Return the entry's tokens with none of its results cleared."""
        is_cut = entry.position in self._clips and not self.cleared_calls(entry)
        return entry.shown.tokens if is_cut else self.whole(entry).tokens

    def cleared_calls(self, entry: Entry) -> frozenset[int]:
        """Return the indexes of the entry's calls whose results are cleared."""
        if entry.permanent or not entry.is_tool_use:
            return frozenset()
        if entry.end >= self.memory.cleared:
            return frozenset(self._cleared.get(entry.key, ()))
        exempt = self.state.settings.tool_response_retention_strategy.exempt_tools
        return frozenset(index for index, (call, _) in enumerate(calls_of(entry.exchange)) if call.name not in exempt)

    def note(self, text: str | None, kind: str) -> Rendered:
        """Render a user message of ctxstream's own."""
        return self.target.rendered([Message("user", text, origin=Origin(kind))], self.known) if text else NOTHING

    def count(self, action: str, times: int = 1) -> None:
        """Note something for the trace and the result's `actions`."""
        if times:
            self.actions[action] = self.actions.get(action, 0) + times

    def _list(self, entry: Entry) -> None:
        memory = self.memory
        if isinstance(entry, Frozen):
            if entry.view != self._view:
                raise Thaw
            self._append(entry, entry.shown, entry.stretch.whole_tokens, entry.stretch.tool_uses)
            return
        if not self.shows(entry):
            return
        if entry is self.question:
            self.turn_start = len(self.shown)
        whole = self.whole(entry)
        shortening = WHOLE
        if self._is_shortened:
            shortening = Shortening(
                self.cleared_calls(entry),
                None if entry.permanent else self._clips.get(entry.position),
                entry.position < memory.reasoning_floor and self.target.binds_reasoning,
            )
        if shortening != entry.shortening:
            entry.shown = whole if shortening == WHOLE else self.rendered(entry, shortening)
            entry.shortening = shortening
        if not (piece := entry.shown).json:
            self._unsent = dict.fromkeys((*whole.warnings, *piece.warnings), self._listed) | self._unsent
        self._append(entry, piece, whole.tokens, entry.is_tool_use)

    def _append(self, entry: Entry, piece: Rendered, whole_tokens: int, tool_uses: int) -> None:
        if piece.json:
            self.shown.append(entry)
            self.tool_uses += tool_uses
            self.bodies.append(piece.json)
            self.pieces.append(piece)
            self.attachments += len(piece.attachments)
            self._shown_tokens += piece.tokens
            self._whole_tokens += whole_tokens

    def rendered(self, entry: Entry, shortening: Shortening) -> Rendered:
        """Render the entry as it would be shown with that shortening."""
        whole = self.whole(entry)
        messages = shortened(self.messages(entry), entry.exchange, shortening, self.target, self.scratch)
        messages = self._answered(entry, messages, shortening.clip)
        return whole if messages == whole.messages else self.target.rendered(messages, self.known)

    def _answered(self, entry: Entry, messages: Sequence[Message], clip: int | None = None) -> Sequence[Message]:
        return self._answer(self, entry, messages, clip) if self._answer else messages

    def _unlist(self) -> None:
        self.tool_uses -= self.shown[-1].is_tool_use
        self.bodies.pop()
        piece = self.pieces.pop()
        self.attachments -= len(piece.attachments)
        self._shown_tokens -= piece.tokens
        self._whole_tokens -= self.whole(self.shown.pop()).tokens

    def _summary_index(self) -> int:
        """The summary follows the opening messages, which so stay in order and in the prompt cache."""
        if not self.summary.json:
            return 0
        below = self.memory.compacted_below
        opening = [one for one in self.first_entries if one.end < below and self.shows(one) and one.shown.json]
        return max((index for index, one in enumerate(opening, 1) if not one.permanent), default=0)

    def _opening(self) -> Rendered:
        if (self.summary.json and not self._summary_index()) or self.surroundings.preface.json:
            return NOTHING
        for entry in self.shown:
            if (first := entry.shown.messages[0]).role not in SYSTEM_ROLES:
                return NOTHING if first.role == "user" or _stands_for_earlier(first) else self._filler("opening")
        return NOTHING

    def _closing(self) -> Rendered:
        last = self.pieces[-1].messages[-1] if self.pieces else None
        # Where the system prompt is no message, a later system message is sent as the user's.
        roles = ("user", "tool") if self.target.head_is_message else ("user", "tool", *SYSTEM_ROLES)
        gives_turn = last and (last.role in roles or last.is_paused)
        return NOTHING if gives_turn else self._filler("closing")

    def _filler(self, kind: str) -> Rendered:
        if kind not in self._fillers:
            self._fillers[kind] = self.note(getattr(self.target.settings.texts, kind), kind)
        return self._fillers[kind]


def _stands_for_earlier(message: Message) -> bool:
    return any(kind_of(part) in ("compaction", "item_reference") for part in message.parts[:1])
