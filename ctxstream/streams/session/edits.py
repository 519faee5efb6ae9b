"""Describe the request that the engine has just built as edits of the sender's own messages, for the proxy."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any

from ctxstream.processors import BaseProcessor, BaseProvider, TokenBudget
from ctxstream.processors.compaction.selection import headroom
from ctxstream.processors.engine.plan import is_built_in
from ctxstream.processors.formats.base import Rendered, from_body
from ctxstream.processors.formats.claude import THINKING_IS_OFF, attachments_in
from ctxstream.processors.ledger.entry import WHOLE, Entry
from ctxstream.processors.ledger.shorten import shortened
from ctxstream.processors.messages.json_text import dumps
from ctxstream.processors.messages.message import SYSTEM_ROLES, server_tool_ids
from ctxstream.processors.messages.stored import StoredMessage
from ctxstream.streams.config.service import WindowConfig
from ctxstream.streams.session.changes import ChangeFinder, Changes, NoChangesSuffice
from ctxstream.streams.session.ops import Change, Fields
from ctxstream.streams.session.sync import digest

_SHORTEST_MESSAGE_BYTES = 16


def passes_new_messages(running: Iterable[BaseProcessor]) -> bool:
    """Tell whether these processors leave a new message as it is, unseen, for as long as the request fits."""
    return all(is_built_in(one) and isinstance(one, TokenBudget | BaseProvider) for one in running)


def edits_for(change: Change, held: Fields, warnings: Sequence[str], window: WindowConfig) -> dict[str, Any]:
    """Return the reply's `edits`, in the shape of `records.reply.Edits`. `held` is the turn's field of that name."""
    editor = _Editor(change)
    edits = editor.edits()
    ending = (edits.get("messages") or [[None, None]])[-1]
    # Later messages can be added only to a run of the sender's that is open and comes last.
    room = editor.room(window) if isinstance(ending, list) and ending[1] is None else 0
    if editor.drops_thinking and THINKING_IS_OFF in warnings:
        edits["stops_thinking"], room = True, 0  # The next question turns it on again.
    if (checksum := digest(dumps(edits)) if edits else "") == held["digest"]:
        edits = {}
    elif held["forwarded"]:
        # The model was sent another request than this one, so the thinking in its answer will not fit the next.
        change.memory, room = change.memory._replace(sent=change.memory.sent and (0, -1)), 0
    return {"digest": checksum, "room": room, "fixed_tokens": editor.fixed_tokens, **edits}


class _Editor:
    def __init__(self, change: Change) -> None:
        cache, memory = change.session.cache, change.memory
        assert cache.ledger is not None and cache.plan is not None
        self._history, self._memory, self._ledger = change.history, memory, cache.ledger
        self._exchanges = cache.grouping(change.shown_history).exchanges
        self._is_passive = passes_new_messages(cache.plan.active)
        limited = self._ledger.target.within_limits(self._ledger.pieces) if self._ledger.has_attachments else {}
        self._limited = {self._ledger.shown[index]: piece.messages for index, piece in limited.items()}
        self._shortens = bool(memory.compacted_below or memory.clips or limited or not self._is_passive)
        """If not, thinking can be stale only through the sender's own changes, which are the sender's business."""
        self.drops_thinking = False
        # Codex has its prompt and tools in the first messages of the history.
        opening = takewhile(lambda entry: entry.exchange.messages[0].role in SYSTEM_ROLES, self._ledger.shown)
        self.fixed_tokens = self._ledger.fixed_tokens + sum(map(self._ledger.size, opening))

    def room(self, window: WindowConfig) -> int:
        """Count the bytes that may be added before a decision is due. A byte of text is a token at most."""
        ledger, history = self._ledger, self._history
        if not self._is_passive or self._memory.pending:
            return 0
        tokens = ledger.limit - max(headroom(ledger), 0) - ledger.tokens
        in_window = window.max_bytes - history.size, (window.max_messages - len(history)) * _SHORTEST_MESSAGE_BYTES
        return max(min(int(tokens / ledger.target.counter.safety_factor), *in_window), 0)

    def edits(self) -> dict[str, Any]:
        """Return no field that says only what the sender has."""
        ledger, edits = self._ledger, dict[str, Any]()
        head = ledger.surroundings.head
        own_head = [exchange.messages[0] for exchange in self._exchanges if exchange.messages[0].origin.kind == "head"]
        if list(head.messages) not in (own_head, list(ledger.target.ready(own_head))):
            edits["system"] = _items(head)
        if not (
            self._shortens or ledger.insertions or self._memory.floor or len(self._history) > len(ledger.state.history)
        ):
            return edits
        added = {at: list[Any]() for at in range(len(ledger.shown) + 1)}
        roles = (entry.exchange.messages[0].role for entry in ledger.shown)
        lacks_opening = next((role for role in roles if role not in SYSTEM_ROLES), None) == "assistant"
        for index, piece in ledger.insertions:
            # Once the window has let the first question go, the summary is the user's turn that a request opens with.
            added[0 if piece is ledger.summary and lacks_opening and self._memory.floor else index] += _items(piece)
        own, changes, written = self._own_messages()
        ours, reached = list[tuple[int, list[Any]]](), -1
        for entry, items in zip([*ledger.shown, None], added.values(), strict=True):
            if items := items + written.get(entry, []):
                ours.append((reached, items))
            reached = max(reached, entry.end) if entry else reached
        messages = list(self._in_order(own, ours))
        if changes or messages != [[None, None]]:
            edits["messages"] = messages
            edits["changes"] = {self._stored[position].id: changes[position] for position in sorted(changes)}
        return edits

    @cached_property
    def _stored(self) -> dict[int, StoredMessage]:
        return {one.position: one for one in self._history if one.kind != "head"}

    def _own_messages(self) -> tuple[set[int], Changes, dict[Entry | None, list[Any]]]:
        """Return the positions that stay, their changes, and the exchanges that the target must write itself."""
        ledger, own, kept = self._ledger, set[int](), set[int]()
        finder = ChangeFinder(self._stored, ledger.target.name)
        written: dict[Entry | None, list[Any]] = {}
        earlier, known = ledger.derived.get("changes", {}), dict[Any, Changes | None]()
        for entry in filter(ledger.shows, ledger.entries):
            key = entry, entry.shortening
            if entry in self._limited:
                found = self._changes(entry)
            else:
                found = known[key] = earlier[key] if key in earlier else self._changes(entry)
            self.drops_thinking |= bool(found and entry.shortening and entry.shortening.drops_thinking)
            if found is None:
                written[entry] = _items(entry.shown)
                continue
            kept.add(id(entry.exchange))
            for message in entry.exchange.messages:
                own.update(message.origin.positions)
            for position, its_changes in found.items():
                finder.changes[position] += its_changes
        ledger.derived["changes"] = known
        for exchange in (one for one in self._exchanges if id(one) not in kept):
            for message in (one for one in exchange.messages if one.origin.position in own):
                # Blocks of unknown types may belong to the results that they came with, so they stay with them.
                if message.role == "tool" or message.text or not self._is_passive or any(attachments_in([message])):
                    finder.remove(message, exchange.messages)
        if ledger.target.name == "anthropic" and self._shortens:
            self._remove_halves(finder)
        return own, finder.changes, written

    def _remove_halves(self, finder: ChangeFinder) -> None:
        """A server tool's result may come in the model's next message, and the API refuses either without the other."""
        answers = [entry.exchange.messages[0] for entry in self._ledger.shown if entry.kind == "assistant"]
        unpaired, calls = set[str](), set[str]()
        for answer in answers:
            calls, results = server_tool_ids(answer.parts)
            unpaired ^= calls ^ results
        if broken := unpaired - calls:  # The last answer's calls may still be running.
            for answer in answers:
                finder.remove_server_tools(answer, broken)

    def _changes(self, entry: Entry) -> Changes | None:
        target, shortening = self._ledger.target, entry.shortening or WHOLE
        messages = shortened(self._ledger.messages(entry), entry.exchange, shortening, target, {})
        finder = ChangeFinder(self._stored, target.name)
        try:
            return finder.compare(entry.exchange.messages, self._limited.get(entry, messages)).changes
        except NoChangesSuffice:
            return None

    def _in_order(self, own: set[int], ours: list[tuple[int, list[Any]]]) -> Iterator[Any]:
        """Yield runs of the sender's messages, and between them ours, each of which follows the position given."""
        run: list[str | None] = []
        previous, floor = None, self._memory.floor
        for position, stored in self._stored.items():
            may_follow_gap = position <= floor and previous != position - 1  # The window has let messages go.
            if run and (position not in own or may_follow_gap or (ours and ours[0][0] < position)):
                yield run
                run = []
            while ours and ours[0][0] < position:
                yield from ours.pop(0)[1]
            if position in own:
                run = [run[0] if run else stored.id if floor or previous is not None else None, stored.id]
            previous = position
        yield from [[run[0], None]] if run else ()
        for _, items in ours:
            yield from items


def _items(piece: Rendered) -> list[Any]:
    return from_body(piece.marked or piece.body)
