"""Keep what the report shows of each turn, small and on disk, until the most changed sessions are known.

A request is stored as the number of messages that it shares with the one before, and the ids of the rest. Each distinct
message of a session is stored once. The lines are JSON arrays, read by `viewer.js`:

    ["message", id, role, tokens, text]
    ["turn", turn id, changed, one of these for each side]
        {"error": text} or {"tokens", "history", "budget", "actions", "shared", "added", "authors", "left_out_by",
        "compaction"}
"""

import hashlib
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from ctxstream.processors import ContextResult, CtxstreamError, History, RenderCache, ToolCall
from ctxstream.processors.engine.masking import Masking
from ctxstream.processors.engine.result import TokenCounts
from ctxstream.processors.formats import FORMATS
from ctxstream.processors.formats.reading import read, read_new, recognized
from ctxstream.processors.messages.json_text import dumps, loads
from ctxstream.processors.messages.message import SYSTEM_ROLES, StoredMessage
from ctxstream.processors.messages.parts import kind_of
from ctxstream.processors.settings.models import CACHE_LIFE_MS
from ctxstream.replay.player import Player, masked
from ctxstream.replay.scores.request import Section, SentRequest, text_of
from ctxstream.replay.scratch import ScratchDatabase
from ctxstream.streams.records.events import RejectedEvent, TurnEvent
from ctxstream.streams.session.ops import Change
from ctxstream.streams.system.terminal import counted

MAX_SESSIONS = 200
MAX_DETAIL_BYTES = 12 * 2**20  # Once compressed. This keeps the report small enough to mail.
MAX_MESSAGE_CHARACTERS = 6000
_MAX_REMEMBERED_MESSAGES = 20_000
_WENT = {
    "summarized": ("message", "summarized"),
    "cleared": ("tool result", "cleared"),
    "cut": ("long message", "cut short"),
}
_KEPT_FOR = {
    "instructions": "the instructions",
    "words": "the user's request",
    "plan": "the open plan",
    "delegation": "reports from sub-agents",
    "view": "files in use",
    "change": "changes to files",
    "output": "tool output in use",
}


class SessionDetails:
    """This gathers one session's lines for the report, and the figures that rank it."""

    def __init__(self, unmasked: bool) -> None:
        self._unmasked = unmasked
        self.unsaved: list[bytes] = []
        self.requests = self.changed = self.compactions = 0
        self.tokens = [0, 0]
        self._ids: dict[bytes, int] = {}
        self._next_id = 0
        self._arrived: list[StoredMessage] = []
        self._sides = defaultdict[int, _SideDetails](_SideDetails)

    @property
    def weight(self) -> int:
        return 150 * len(self._ids) + sum(side.sent.weight for side in self._sides.values())

    async def add(
        self, event: TurnEvent | RejectedEvent, players: list[Player], changed: bool, more: Sequence[Masking] = ()
    ) -> None:
        """Record a turn, as each side has just played it. Its text is masked by every side, and by `more`."""
        self._arrived += players[0].outputs.added
        if not changed and (reply := players[0].outputs.reply) and reply.status == "stored":
            return
        maskings = [] if self._unmasked else [*(one.masking(one.outputs.result) for one in players), *more]
        was_refused = isinstance(event, TurnEvent) and bool(event.fields.get("overflow"))
        sides = [await self._side(*side, maskings, was_refused) for side in enumerate(players)]
        self.unsaved.append(dumps(["turn", event.turn_id, changed, *sides]))
        self._arrived.clear()
        self.requests += 1
        self.changed += changed
        self.compactions += bool(sides[0].get("compaction"))

    async def _side(self, index: int, player: Player, maskings: list[Masking], was_refused: bool) -> dict[str, Any]:
        result, reply, side = player.outputs.result, player.outputs.reply, self._sides[index]
        if result is None:
            if not (error := reply and loads(reply.value).get("error")):
                return {"error": "no request was due"}
            return {"error": f"{error['code']}: {await masked(error['message'], maskings)}"}
        self.tokens[index] += result.tokens.context
        side.sent.update(result)
        added = side.sent.sections[side.sent.shared :]
        # Explaining is slow. Most requests only gain messages as they arrived, and need no explanation.
        has_all = len(side.sent.sections) - bool(side.sent.tools) == len(player.session.history)
        is_plain = (side.sent.extends_previous or has_all) and _texts_of(self._arrived) >= {one.text for one in added}
        authors = [()] * len(added) if is_plain else await side.authors(player, result, added)
        others = maskings[:index] + maskings[index + 1 :]  # A request has its own side's masking already.
        return {
            "tokens": result.tokens.context,
            "history": result.tokens.history,
            "budget": result.tokens.budget,
            "actions": [name for name, count in result.actions.items() if count],
            "shared": side.sent.shared,
            "added": [await self._id_of(section, others) for section in added],
            "authors": authors,
            "left_out_by": sorted(side.left_out_by),
            "compaction": side.compaction(result, player.session.active_at, was_refused),
        }

    async def _id_of(self, section: Section, maskings: list[Masking]) -> int:
        key = hashlib.blake2b(dumps(section.value), digest_size=12).digest()
        if key not in self._ids:
            if len(self._ids) == _MAX_REMEMBERED_MESSAGES:
                self._ids.clear()
            self._ids[key], self._next_id = self._next_id, self._next_id + 1
            role, text = _role_and_text(section)
            line = ["message", self._ids[key], role, section.tokens, shorten(await masked(text, maskings))]
            self.unsaved.append(dumps(line))
        return self._ids[key]


class _SideDetails:
    """This follows one session's requests on one side, and says why each differs from the one before."""

    def __init__(self) -> None:
        self.sent = SentRequest()
        self.left_out_by: set[str] = set()
        """These processors have kept messages out of the session's requests."""
        self._fates: list[tuple[str, str]] = []
        """This has the purpose and fate of each message in the request that was explained last."""
        self._explained_before = 0
        self._last_tokens, self._last_at = TokenCounts(0, 0, 0), 0

    async def authors(self, player: Player, built: ContextResult, sections: list[Section]) -> list[Sequence[str]]:
        """Name the processors that made or changed each section of the request that was just built.

        Explaining renders every message afresh, so messages that are known to be summarized are left out of it.
        """
        session, memory, known = player.session, player.session.memory, dict[str, Sequence[str]]()
        first, self._explained_before, self._fates = min(self._explained_before, memory.cut), memory.cut, []
        view, held = Change(session, session.offset), {memory.held, *memory.kept}
        view.history = History(
            one
            for one in session.history
            if one.position >= first or one.position in held or one.pinned or one.kind in ("head", *SYSTEM_ROLES)
        )
        with suppress(CtxstreamError):  # A plugin that fails on a second run costs the report only these names.
            engine = player.side.config.engines[built.settings.pipeline]
            result = await engine.run(view.agent_state(built.settings), memory, RenderCache(), explain=True)
            assert result.explanation is not None
            self._fates = [(message.purpose, message.fate) for message in result.explanation.messages]
            left_out = (one for one in result.explanation.messages if one.fate in ("summarized", "dropped"))
            self.left_out_by.update(name for message in left_out for name in message.processors[-1:])
            _, head, messages = FORMATS[built.settings.target].sections(loads(result.request_json))
            known = {text_of(head): (), **dict(zip(map(text_of, messages), result.explanation.authors, strict=False))}
        # What that run lacks was quoted from the older messages.
        quoting = [step.name for step in built.steps if step.counters.get("recalled")]
        return [known.get(section.text, quoting) if section.text else () for section in sections]

    def compaction(self, result: ContextResult, at: int, was_refused: bool) -> str | None:
        """Call this for every request. If it was compacted, one line says why, what went, and what stayed."""
        size = self._last_tokens.context + result.tokens.history - self._last_tokens.history
        pause_ms, self._last_tokens, self._last_at = at - (self._last_at or at), result.tokens, at
        done = result.actions
        went = [f"{counted(done[name], noun)} {verb}" for name, (noun, verb) in _WENT.items() if done.get(name)]
        if not went:
            return None
        newest = len(list(takewhile(lambda pair: pair[1] == "sent", reversed(self._fates))))
        older = {purpose for purpose, fate in self._fates[: len(self._fates) - newest] if fate == "sent"}
        stayed = [what for purpose, what in _KEPT_FOR.items() if purpose in older]
        stayed += [f"the newest {counted(newest, 'message') if newest > 1 else 'message'}"] * bool(newest)
        kept = f" Kept whole: {', '.join(stayed)}." if stayed else ""
        cause = "The model API refused the last request as too long" if was_refused else _cause(result, size, pause_ms)
        return f"{cause}: {', '.join(went)}, leaving {counted(result.tokens.context, 'token')}.{kept}"


class DetailStore:
    def __init__(self) -> None:
        self._disk = ScratchDatabase(
            "sessions (id TEXT PRIMARY KEY, changed, shift, compactions, requests, tokens, tokens_against)",
            "chunks (session TEXT, lines BLOB)",
        )
        self._disk.execute("CREATE INDEX chunks_by_session ON chunks (session)")

    def save(self, session_id: str, details: SessionDetails) -> None:
        if not details.unsaved:
            return
        lines = zlib.compress(b"\n".join([*details.unsaved, b""]), 1)
        details.unsaved.clear()
        new, old = details.tokens
        row = (session_id, details.changed, abs(new - old), details.compactions, details.requests, new, old)
        self._disk.execute("INSERT INTO chunks VALUES (?, ?)", (session_id, lines))
        self._disk.execute("REPLACE INTO sessions VALUES (?, ?, ?, ?, ?, ?, ?)", row)

    def most_changed(self) -> Iterator[dict[str, Any]]:
        """Yield sessions in the report's order, until there are more than it has room for."""
        rows = self._disk.execute(f"SELECT * FROM sessions ORDER BY changed DESC, shift DESC, id LIMIT {MAX_SESSIONS}")
        names, room = [column[0] for column in rows.description], MAX_DETAIL_BYTES
        while room >= 0 and (row := rows.fetchone()):
            packer, packed = zlib.compressobj(wbits=31), bytearray()
            for (lines,) in self._disk.execute("SELECT lines FROM chunks WHERE session = ? ORDER BY rowid", row[:1]):
                packed += packer.compress(zlib.decompress(lines))
                if len(packed) > MAX_DETAIL_BYTES // 2:  # One very long session must leave room for others.
                    break
            packed += packer.flush()
            room -= len(packed)
            yield dict(zip(names, row, strict=True), details=packed)


def shorten(text: str) -> str:
    excess, half = len(text) - MAX_MESSAGE_CHARACTERS, MAX_MESSAGE_CHARACTERS // 2
    return text if excess <= 0 else f"{text[:half]}\n⟨{excess:,} characters not shown here⟩\n{text[-half:]}"


def _texts_of(arrived: list[StoredMessage]) -> set[str]:
    """Some formats send a message's text and each of its calls apart. Tool definitions have the empty text."""
    messages = [message for stored in arrived for message in read(stored)]
    calls = [text_of(call.to_dict()) for message in messages for call in message.tool_calls]
    return {"", *calls, *(text_of(one.to_dict()) for one in messages), *(one.text for one in messages)}


def _role_and_text(section: Section) -> tuple[str, str]:
    if section.field == "tools":
        return "tools", "\n".join(dumps(tool.get("function", tool)).decode() for tool in section.value)
    if section.field == "system":
        return "system", section.text
    [(fields, format)], lines = recognized([section.value]), []
    for piece in (piece for message in read_new(fields, format) for piece in message.in_order()):
        if isinstance(piece, ToolCall):
            lines.append(f"{piece.name}({piece.arguments})")
        else:
            lines.append(str(piece["text"]) if piece["type"] == "text" else f"[{kind_of(piece)}]")
    return section.value.get("role") or section.value.get("type", "?"), "\n".join(lines)


def _cause(result: ContextResult, size: int, pause_ms: int) -> str:
    """`size` is what the request would have held if it had only grown."""
    settings, budget = result.settings, result.tokens.budget
    if result.actions.get("summary_applied"):
        return "The LLM's summary arrived"
    if size > budget:
        return f"Over the budget ({size:,} of {budget:,} tokens)"
    if settings.max_turns is not None or settings.message_limit is not None:
        return "The history passed its limit on turns or messages"
    if size >= budget * settings.context_compression_threshold:
        return f"Close to the budget ({size:,} of {budget:,} tokens)"
    if pause_ms > CACHE_LIFE_MS and settings.compact_when_idle:
        return "The prompt cache had expired in a pause, so nothing cached was lost"
    return "Room was needed for older messages, or for new settings"
