"""Replay one session from the session log, and check each request against the reply that a worker really sent."""

import asyncio
import hashlib
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any

from msgspec import Raw
from msgspec.structs import astuple

from ctxstream.console.index import ListedSession, SessionIndex
from ctxstream.processors import ContextResult
from ctxstream.processors.tokens.counter import remembering_counts
from ctxstream.replay.plan import ReplayItem, Side
from ctxstream.replay.player import Player
from ctxstream.replay.report.details import SessionDetails
from ctxstream.replay.word_trace import WordTrace
from ctxstream.streams.kafka.reader import open_reader
from ctxstream.streams.records.events import Event, RejectedEvent, TurnEvent
from ctxstream.streams.records.wire import Record
from ctxstream.streams.session.settings import masking_of, masks_of

MAX_SECONDS = 20
MAX_BYTES = 12 * 2**20
_GAP_WORTH_A_SEEK = 2000


async def replay_session(index: SessionIndex, entry: ListedSession, words: str) -> dict[str, Any]:
    """Return what the page shows of a session. Raises `CtxstreamError` if it cannot tell what the session masks."""
    shown = await _Playback(index, entry, words, has_start=True).run()
    return shown or await _Playback(index, entry, words, has_start=False).run()


class _Playback:
    """Without the session's start, a playback keeps only those requests that a worker's reply confirms."""

    def __init__(self, index: SessionIndex, entry: ListedSession, words: str, has_start: bool) -> None:
        self._index, self._entry, self._config, self._has_start = index, entry, index.config, has_start
        self._settings = index.settings(entry)
        self._player = Player(entry.id, Side("", index.config, "recorded"))
        self._details, self._bytes = SessionDetails(unmasked=False), 0
        self._trace = WordTrace(words) if words.strip() else None
        self._checks: list[dict[str, Any]] = []

    async def run(self) -> dict[str, Any]:
        """Play to the end or to a limit. The result is empty if the log turns out to lack the expected start."""
        entry, stop_at, is_whole, is_cut_short = self._entry, time.monotonic() + MAX_SECONDS, False, False
        async with aclosing(self._records()) as records:
            async for record in records:
                is_cut_short = time.monotonic() > stop_at or self._bytes > MAX_BYTES
                if is_cut_short or (self._has_start and record.offset > entry.offsets[0] and not is_whole):
                    break
                if self._is_wanted(record) and (event := ReplayItem(entry.id, record, from_log=True).event()[0]):
                    with remembering_counts():  # The details count the texts that the engine has just counted.
                        await self._play(event, record)
                    if record.offset == entry.offsets[0]:
                        is_whole = entry.seq_before + self._player.session.seq >= entry.first_seq
                    await asyncio.sleep(0)  # The list of sessions and the probes are served meanwhile.
        if self._has_start and not is_whole:
            return {}
        return {
            "session": entry.shown(),
            "config": self._config.digest,
            "has_start": self._has_start,
            "is_cut_short": is_cut_short,
            "lines": list(map(Raw, self._details.unsaved)),
            "checks": self._checks,
            "found": self._trace and self._trace.stretches(),
        }

    async def _records(self) -> AsyncGenerator[Record, None]:
        service, part = self._config.service, self._entry.partition
        async with open_reader(service, service.names.session_log, [part], allow_gaps=False) as reader:
            held = (await reader.extent())[part]
            for start, stop in list(_runs(self._entry)):
                async for record in reader.read({part: range(max(start, held.start), min(stop, held.stop))}):
                    yield record

    def _is_wanted(self, record: Record) -> bool:
        if record.key != self._entry.id.encode():
            return False
        # Whatever follows the first row of a session came after any `forget` of an earlier one with its id.
        return self._entry.has_first_row or not self._index.erased.holds(self._entry.id, record, from_log=True)

    async def _play(self, event: Event, record: Record) -> None:
        outputs = await self._player.play(event, record)
        if not isinstance(event, TurnEvent | RejectedEvent):
            return
        result, check = outputs.result, self._check(event, outputs.result) | {"at": event.source.at}
        is_answer = bool(result or (outputs.reply and outputs.reply.error_code))
        if not (self._has_start or check["matches"]) or not (is_answer or outputs.added):
            return
        # The session may mask more by now, or its masking may have been set in a turn that is gone.
        needed = set(masks_of(self._settings, self._config))
        is_masked = result and needed.issubset(masks_of(result.settings, self._config))
        maskings = [] if is_masked else [masking_of(self._settings, self._config)]
        known = len(self._details.unsaved)
        await self._details.add(event, [self._player], False, maskings)
        self._bytes += sum(map(len, self._details.unsaved[known:]))
        self._checks += [check] * is_answer
        if result and self._trace:
            await self._trace.add(event.turn_id, result, maskings)

    def _check(self, event: TurnEvent | RejectedEvent, result: ContextResult | None) -> dict[str, Any]:
        """`matches` is None if there is no reply to compare with."""
        if (sent := self._index.sent(self._entry.id, event.turn_id)) is None:
            return {"matches": None}
        if isinstance(event, TurnEvent) and (held := event.fields.get("edits")):
            # The proxy may have sent the call on without the edits that the worker then chose.
            observes = self._config.service.gateway.mode == "observe"
            if (observes and sent.edits.digest) or (held["forwarded"] and held["digest"] != sent.edits.digest):
                return {"matches": False, "config": sent.config}
        checksum = sent.checksum and result and hashlib.sha256(result.request_json).hexdigest()
        matches = result is not None and astuple(sent.tokens) == result.tokens[:2] and sent.checksum == checksum
        return {"matches": matches, "config": sent.config, "tokens": sent.tokens.context}


def _runs(entry: ListedSession) -> Iterator[tuple[int, int]]:
    """Yield the stretches of the log that hold the session. Without its first row, it may begin anywhere."""
    start = last = entry.offsets[0]
    start = start if entry.has_first_row else 0
    for offset in entry.offsets:
        if offset - last > _GAP_WORTH_A_SEEK:
            yield start, last + 1
            start = offset
        last = offset
    yield start, last + 1
