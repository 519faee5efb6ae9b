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
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from cachetools import LRUCache

from ctxstream.processors.engine.cache import RenderCache
from ctxstream.processors.engine.masking import Masking
from ctxstream.processors.engine.result import ContextResult, TokenCounts
from ctxstream.processors.errors import ConfigError, CtxstreamError
from ctxstream.processors.formats import FORMATS
from ctxstream.processors.formats.reading import read_new, recognized
from ctxstream.processors.messages.json_text import dumps, loads
from ctxstream.processors.messages.message import SYSTEM_ROLES, Part, ToolCall, kind_of
from ctxstream.processors.state.history import History
from ctxstream.replay.report.compaction import Occasion, describe_compaction
from ctxstream.replay.scores.scorer import Section, SentRequest
from ctxstream.replay.scores.text import messages_in, text_of
from ctxstream.replay.scratch import scratch_database
from ctxstream.streams.config import Configuration
from ctxstream.streams.records.events import RejectedEvent, TurnEvent
from ctxstream.streams.session import Session
from ctxstream.streams.session.ops import Change
from ctxstream.streams.session.outputs import Outputs
from ctxstream.streams.session.settings import masking_of

MAX_SESSIONS = 200
MAX_DETAIL_BYTES = 12 * 2**20  # Once compressed. This keeps the report small enough to mail.
MAX_MESSAGE_CHARACTERS = 6000
_MAX_REMEMBERED_MESSAGES = 20_000
_LEFT_OUT = ("summarized", "dropped")
_ALWAYS_SENT = ("head", *SYSTEM_ROLES)


class PlayedSide(NamedTuple):
    """This is one side's state, and its results, just after a turn."""

    session: Session
    config: Configuration
    outputs: Outputs
    sent: SentRequest | None


class SessionDetails:
    """This gathers one session's lines for the report, and the figures that rank it."""

    def __init__(self, unmasked: bool) -> None:
        self._unmasked = unmasked
        self.unsaved: list[bytes] = []
        self.requests = self.changed = self.compactions = 0
        self.tokens = [0, 0]
        self._ids: LRUCache[bytes, int] = LRUCache(_MAX_REMEMBERED_MESSAGES)
        self._next_id = 0
        self._arrived: set[int] = set()
        self._attributions: dict[int, _Attribution] = {}
        self._previous: dict[int, tuple[TokenCounts, int]] = {}

    @property
    def weight(self) -> int:
        """Estimate the bytes of memory that this takes."""
        return 250 * len(self._ids)

    async def add(
        self, event: TurnEvent | RejectedEvent, played: list[PlayedSide], changed: bool, more: Sequence[Masking] = ()
    ) -> None:
        """Record a turn, as each side played it. Its text is masked by every side, and by `more`."""
        turn = event.fields if isinstance(event, TurnEvent) else {}
        for message in messages_in(turn):
            pieces = [message.to_dict(), message.text, *(call.to_dict() for call in message.tool_calls)]
            self._arrived.update(hash(text_of(piece)) for piece in pieces)
        if not changed and (reply := played[0].outputs.reply) and reply.status == "stored":
            return
        maskings = [] if self._unmasked else [*map(_masking_in, played), *more]
        sides = [
            await self._side(index, side, maskings, bool(turn.get("overflow"))) for index, side in enumerate(played)
        ]
        self.unsaved.append(dumps(["turn", event.turn_id, changed, *sides]))
        self._arrived.clear()
        self.requests += 1
        self.changed += changed
        self.compactions += bool({"cleared", "summarized", "cut"} & set(sides[0].get("actions", ())))

    async def _side(self, index: int, played: PlayedSide, maskings: list[Masking], was_refused: bool) -> dict[str, Any]:
        result, sent, reply = played.outputs.result, played.sent, played.outputs.reply
        if result is None or sent is None:
            error = loads(reply.value).get("error") if reply else None
            message = error and await masked(error["message"], maskings)
            return {"error": f"{error['code']}: {message}" if error else "no request was due"}
        self.tokens[index] += result.tokens.context
        is_first = index not in self._attributions
        attribution = self._attributions.setdefault(index, _Attribution())
        previous, previous_at = self._previous.get(index, (TokenCounts(0, 0, 0), played.session.active_at))
        occasion = Occasion(previous, played.session.active_at - previous_at, was_refused)
        self._previous[index] = result.tokens, played.session.active_at
        shared = 0 if is_first else sent.shared  # Requests during a warm-up were not stored.
        added = sent.sections[shared:]
        authors: list[Sequence[str]] = [()] * len(added)
        # Explaining is slow. Most requests only gain messages as they arrived, and need none.
        as_arrived = all(hash(section.text) in self._arrived for section in added)
        if is_first or not (sent.extends_previous and as_arrived):
            authors = await attribution.authors(played.session, played.config, result, [one.text for one in added])
        return {
            "tokens": result.tokens.context,
            "history": result.tokens.history,
            "budget": result.tokens.budget,
            "actions": [name for name, count in result.actions.items() if count],
            "shared": shared,
            "added": [await self._id_of(section, maskings[:index] + maskings[index + 1 :]) for section in added],
            "authors": authors,
            "left_out_by": attribution.left_out_by,
            "compaction": describe_compaction(result, occasion, attribution.fates),
        }

    async def _id_of(self, section: Section, maskings: list[Masking]) -> int:
        """A request has its own side's masking. `maskings` are the other side's, which may hide more."""
        key = hashlib.blake2b(dumps(section.value), digest_size=12).digest()
        if (known := self._ids.get(key)) is not None:
            return known
        self._ids[key], self._next_id = self._next_id, self._next_id + 1
        role = (
            section.value.get("role") or section.value.get("type", "?")
            if section.field == "messages"
            else section.field
        )
        text = shorten(await masked(_show(section), maskings))
        self.unsaved.append(dumps(["message", self._ids[key], role, section.tokens, text]))
        return self._ids[key]


class DetailStore:
    """This keeps the details of a shard's sessions on disk."""

    def __init__(self) -> None:
        self._disk = scratch_database(
            "sessions (id TEXT PRIMARY KEY, changed, shift, compactions, requests, tokens, tokens_against)",
            "chunks (session TEXT, lines BLOB)",
        )
        self._disk.execute("CREATE INDEX chunks_by_session ON chunks (session)")

    def save(self, session_id: str, details: SessionDetails) -> None:
        """Move the session's unsaved lines to disk."""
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
        rows = self._disk.execute(
            "SELECT * FROM sessions ORDER BY changed DESC, shift DESC, id LIMIT ?", (MAX_SESSIONS,)
        )
        names, room = [column[0] for column in rows.description], MAX_DETAIL_BYTES
        while room >= 0 and (row := rows.fetchone()):
            packed = self._gzipped_lines(row[0])
            room -= len(packed)
            yield dict(zip(names, row, strict=True), details=packed)

    def _gzipped_lines(self, session_id: str) -> bytes:
        packer, packed = zlib.compressobj(wbits=31), bytearray()
        for (lines,) in self._disk.execute("SELECT lines FROM chunks WHERE session = ? ORDER BY rowid", (session_id,)):
            packed += packer.compress(zlib.decompress(lines))
            if len(packed) > MAX_DETAIL_BYTES // 2:  # One very long session must leave room for others.
                break
        return bytes(packed + packer.flush())

    def close(self) -> None:
        self._disk.close()


async def masked(text: str, maskings: Sequence[Masking]) -> str:
    """Take the text through each of the maskings."""
    for masking in maskings:
        text = await masking.apply(text, lambda mask, given: mask.text(given))
    return text


def _masking_in(played: PlayedSide) -> Masking:
    result, session, config = played.outputs.result, played.session, played.config
    with suppress(ConfigError):  # This side may refuse the session's settings.
        return masking_of(result.settings if result else session.resolve(config, session.settings).settings, config)
    return masking_of(config.settings(), config)


def _show(section: Section) -> str:
    if section.field == "tools":
        return "\n".join(dumps(tool.get("function", tool)).decode() for tool in section.value)
    if section.field == "system":
        return section.text
    [(fields, format)] = recognized([section.value])
    return "\n".join(_show_piece(piece) for message in read_new(fields, format) for piece in message.in_order())


def _show_piece(piece: Part | ToolCall) -> str:
    if isinstance(piece, ToolCall):
        return f"{piece.name}({piece.arguments})"
    return str(piece["text"]) if piece["type"] == "text" else f"[{kind_of(piece)}]"


def shorten(text: str) -> str:
    """Cut out the middle of a text that is too long for a report."""
    excess, half = len(text) - MAX_MESSAGE_CHARACTERS, MAX_MESSAGE_CHARACTERS // 2
    return text if excess <= 0 else f"{text[:half]}\n⟨{excess:,} characters not shown here⟩\n{text[-half:]}"


class _Attribution:
    """This finds the processors that are responsible for each part of one session's requests, on one side.

    Explaining renders every message afresh, so messages that are known to be summarized are left out of it.
    """

    def __init__(self) -> None:
        self.left_out_by: list[str] = []
        """These processors have kept messages out of the session's requests."""
        self.fates: list[tuple[str, str]] = []
        """This has the purpose and fate of each message in the request that was explained last."""
        self._explained_before = 0

    async def authors(
        self, session: Session, config: Configuration, result: ContextResult, texts: Sequence[str]
    ) -> list[Sequence[str]]:
        """Name the processors that made or changed each text of the request that was just built."""
        known: dict[str, Sequence[str]] = {}
        self.fates = []
        with suppress(CtxstreamError):  # A plugin that fails on a second run costs the report only these names.
            known = await self._explain(session, config, result)
        # What that run lacks was quoted from the older messages.
        quoting = [step.name for step in result.steps if step.counters.get("recalled")]
        return [known.get(text, quoting) if text else () for text in texts]

    async def _explain(self, session: Session, config: Configuration, built: ContextResult) -> dict[str, Sequence[str]]:
        memory, view = session.memory, Change(session, session.offset)
        first, self._explained_before = min(self._explained_before, memory.cut), memory.cut
        held = {memory.held, *memory.kept}
        view.history = History(
            one
            for one in session.history
            if one.position >= first or one.position in held or one.pinned or one.kind in _ALWAYS_SENT
        )
        state = view.agent_state(built.settings)
        result = await config.engines[built.settings.pipeline].run(state, memory, RenderCache(), explain=True)
        assert result.explanation is not None
        self.fates = [(message.purpose, message.fate) for message in result.explanation.messages]
        left_out = (message for message in result.explanation.messages if message.fate in _LEFT_OUT)
        self.left_out_by = sorted({*self.left_out_by, *(name for one in left_out for name in one.processors[-1:])})
        known = dict(zip(map(text_of, result.messages), result.explanation.authors, strict=False))
        return {text_of(FORMATS[result.settings.target].sections(result.request).head): (), **known}
