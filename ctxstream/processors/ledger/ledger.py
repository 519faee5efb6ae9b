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
from ctxstream.processors.messages.message import SYSTEM_ROLES, Message, Origin
from ctxstream.processors.messages.parts import kind_of
from ctxstream.processors.state.agent import AgentState
from ctxstream.processors.state.memory import Memory, SummaryTask
from ctxstream.processors.tokens.calibration import Room
from ctxstream.processors.tokens.known import KnownCounts

Prepare = Callable[[Exchange], Exchange]
Answer = Callable[["Ledger", Entry, Sequence[Message], int | None], Sequence[Message]]
"""This adds the results that ctxstream gives itself to an entry's messages, each within that many tokens if given."""

_IS_QUESTION = attrgetter("is_question")
_SUMMARY_VIEW = attrgetter("summary", "summary_room", "source")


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
        self.target, self.known = target, known
        self.entries: list[Entry] = []
        self.surroundings = RenderedSurroundings()
        self.memory = Memory()
        self.budget = self.limit = self.threshold = 0
        """The budget, the most that a request may take, and where compaction starts, all in our own tokens."""
        self.fixed_tokens = 0
        """The tokens that no compaction can lower."""
        self.tokens = 0
        """The tokens of the whole request, except for `quotation`, which takes only what room is left."""
        self.question: Entry | None = None
        """The current user request."""
        self.summary = self.tail = self.quotation = NOTHING
        self.opening = self.closing = NOTHING
        """User messages for a request that would start with the assistant's, or not give the model its turn."""
        self.quoted: Collection[int] = ()
        """The positions of the messages in `quotation`."""
        self.summary_task: SummaryTask | None = None
        self.derived: dict[str, Any] = earlier.derived if earlier else {}
        """Compactors keep here what they can make again, such as a search index. It outlives edits."""
        self.scratch: dict[Any, Any] = {}
        """What is slow to make and needed many times in one run, such as the prices of media. It goes with the run."""
        self.actions: dict[str, int] = {}
        self._prepare, self._answer = prepare, answer if target.offers_history else None
        self._room: Room | None = None
        self._summary_view: object = None
        self._fillers: dict[str, Rendered] = {}
        self._start_listing()

    def _start_listing(self) -> None:
        memory = self.memory
        self._view: object = memory.view
        self._clips, self._kept = dict(memory.clips), frozenset(memory.kept)
        self._is_shortened = bool(memory.clips or memory.cleared or memory.cleared_results or memory.reasoning_floor)
        self._cleared: dict[tuple[int, int], set[int]] = {}
        for end, step, index in memory.cleared_results:
            self._cleared.setdefault((end, step), set()).add(index)
        self.shown: list[Entry] = []
        """The entries that are shown, in order. `pieces` and `bodies` run parallel to it."""
        self.pieces: list[Rendered] = []
        self.bodies: list[HeldJson] = []
        self.turn_start = 0
        """The index of `question` in `shown`."""
        self.tool_uses = 0
        """How many of the exchanges that are shown call tools."""
        self.has_attachments = False
        self._unsent: dict[str, int] = {}
        """The warnings of entries of which nothing is left, each with the index of the first that has it."""
        self.whole_tokens = 0
        """What the entries that are shown would cost with nothing cleared or cut."""
        self._listed = self._shown_tokens = 0

    def begin(
        self, state: AgentState, surroundings: RenderedSurroundings, memory: Memory, room: Room, schema_tokens: int
    ) -> None:
        self.state, self.surroundings = state, surroundings
        if room is not self._room:
            self._room, self.budget, self.limit = room, room.tokens, room.limit - self.target.reserve
            self.threshold = min(math.ceil(state.settings.context_compression_threshold * self.budget), self.limit)
            if start := state.settings.compact_from_tokens:
                self.threshold = min(self.threshold, math.ceil(start / room.factor))
        around = surroundings.head.tokens + surroundings.preface.tokens
        self.fixed_tokens = self.target.overhead + around + schema_tokens
        self.actions, self.summary_task, self.quotation, self.quoted = {}, None, NOTHING, ()
        self.scratch.clear()
        self.adopt(memory)

    def splice(self, start: int, entries: list[Entry]) -> None:
        """Replace the entries from `start` on. `begin` must follow."""
        if start < len(self.entries):
            earlier = {(id(entry.exchange), id(entry.source)): entry for entry in self._drop_from(start)}
            entries = [earlier.get((id(entry.exchange), id(entry.source)), entry) for entry in entries]
        self.entries += entries
        if self._view is None or not start or any(map(_IS_QUESTION, entries)):
            if self.question is not None and self.question.end < self.memory.cut:
                self._view = None  # A question under the cut is shown only while it is the current one.
            read = (entry for entry in reversed(self.entries) if type(entry) is Entry)
            self.question = next(filter(_IS_QUESTION, read), None)

    def adopt(self, memory: Memory) -> None:
        """Show the history as `memory` has it."""
        self.memory = memory
        if memory.view != self._view:
            self._start_listing()
        for entry in self.entries[self._listed :]:
            self._list(entry)
            self._listed += 1
        if _SUMMARY_VIEW(memory) != self._summary_view:
            message = summary_message(memory, self.target)
            self.summary = self.target.rendered([message], self.known) if message else NOTHING
            self._summary_view = _SUMMARY_VIEW(memory)
        self.tail = self.surroundings.tail
        if memory.tail_clip and memory.tail_clip[0] == self.question_position:
            messages = clipped(self.tail.messages, memory.tail_clip[1], self.target, self.scratch)
            self.tail = self.target.rendered(messages)
        if self.surroundings.repairs_ends:
            self.opening, self.closing = self._opening(), self._closing()
        else:
            self.opening = self.closing = NOTHING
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
            messages = self.messages(entry)
            messages = self._answer(self, entry, messages, None) if self._answer else messages
            entry.whole = self.target.rendered(messages, self.known)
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

    def rendered(self, entry: Entry, shortening: Shortening) -> Rendered:
        """Render the entry as it would be shown with that shortening."""
        whole = self.whole(entry)
        messages = shortened(self.messages(entry), entry.exchange, shortening, self.target, self.scratch)
        messages = self._answer(self, entry, messages, shortening.clip) if self._answer else messages
        return whole if messages == whole.messages else self.target.rendered(messages, self.known)

    def _list(self, entry: Any) -> None:
        if type(entry) is Frozen:
            if entry.view != self._view:
                raise Thaw
            whole_tokens, tool_uses = entry.stretch.whole_tokens, entry.stretch.tool_uses
        elif self.shows(entry):
            if entry is self.question:
                self.turn_start = len(self.shown)
            whole = self.whole(entry)
            if not self._is_shortened:
                entry.shown, entry.shortening = whole, WHOLE
            elif (shortening := self._shortening(entry)) != entry.shortening:
                entry.shown = whole if shortening == WHOLE else self.rendered(entry, shortening)
                entry.shortening = shortening
            if not entry.shown.json:
                for warning in (*whole.warnings, *entry.shown.warnings):
                    self._unsent.setdefault(warning, self._listed)
            whole_tokens, tool_uses = whole.tokens, entry.is_tool_use
        else:
            return
        if (piece := entry.shown).json:
            self.shown.append(entry)
            self.pieces.append(piece)
            self.bodies.append(piece.json)
            self.tool_uses += tool_uses
            self._shown_tokens += piece.tokens
            self.whole_tokens += whole_tokens
            if piece.attachments:
                self.has_attachments = True

    def _shortening(self, entry: Entry) -> Shortening:
        clip = None if entry.permanent else self._clips.get(entry.position)
        drops_thinking = entry.position < self.memory.reasoning_floor and self.target.binds_reasoning
        return Shortening(self.cleared_calls(entry), clip, drops_thinking)

    def _drop_from(self, start: int) -> list[Entry]:
        for entry in reversed(self.entries[start : self._listed]):
            if entry.is_question:
                self._view = None
            elif self.shown and self.shown[-1] is entry:
                self.bodies.pop()
                self.tool_uses -= entry.is_tool_use
                self._shown_tokens -= self.pieces.pop().tokens
                self.whole_tokens -= self.whole(self.shown.pop()).tokens
        dropped, self.entries[start:], self._listed = self.entries[start:], [], min(self._listed, start)
        self._unsent = {warning: index for warning, index in self._unsent.items() if index < start}
        for entry in dropped if self._answer else ():
            entry.whole = entry.shortening = entry.clearable = None  # Its answers may quote an entry that has changed.
        return dropped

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
