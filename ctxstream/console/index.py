"""The index knows a little about every live session: from its rows on `history`, and its replies on `contexts`."""

import hashlib
import pickle
import sys
from array import array
from collections.abc import Collection, Mapping
from contextlib import suppress
from heapq import nlargest
from operator import attrgetter
from typing import Any

from cachetools import LRUCache
from msgspec import Raw, Struct, field
from msgspec.structs import replace

from ctxstream.processors import CtxstreamError, SessionConfig
from ctxstream.processors.formats.reading import read
from ctxstream.processors.ledger.purposes import typed_text
from ctxstream.processors.messages.json_text import decoder, dumps, loads
from ctxstream.replay.player import masked
from ctxstream.replay.scratch import ScratchDatabase
from ctxstream.streams.admin.erased import Erased
from ctxstream.streams.config import Configuration
from ctxstream.streams.records.wire import Record, caller_of
from ctxstream.streams.session.cost import Meter
from ctxstream.streams.session.settings import masking_of, masks_of, resolve
from ctxstream.streams.storage.codec import decode_row
from ctxstream.streams.storage.rows import Row, parse_row_key

FILTERS = ("id", "caller", "owner", "profile")
_SHOWN = (*FILTERS, "seq_before", "at", "client", "model", "words", "requests", "context", "history")
_SUMMED = ("requests", "sent", "whole", "paid", "paid_whole")
_BULKY_SETTINGS = ("tools", "system_prompt", "request_params")
_FIRST_CHARACTERS = 160
_MOST_ENDED = 100_000


class _Tokens(Struct):
    context: int
    history: int


class _Edits(Struct, frozen=True):
    digest: str = ""


class ReplyFigures(Struct):
    """This is the part of a reply that the index needs. Its request is hashed, and never parsed."""

    session_id: str
    turn_id: str
    seq: int
    config: str
    tokens: _Tokens
    metadata: Any = None
    request: Raw = Raw()
    delta: dict[str, Any] = {}
    edits: _Edits = _Edits()
    at: int = 0
    checksum: str | None = None
    """A reply to the proxy has no checksum, but a digest of its `edits`, which is empty if there are none."""

    @classmethod
    def of(cls, record: Record) -> "ReplyFigures | None":
        try:
            reply: ReplyFigures = loads(record.value or b"", _REPLY)
        except ValueError:
            return None
        reply.checksum = hashlib.sha256(reply.request).hexdigest() if reply.request else reply.delta.get("sha256")
        reply.at, reply.request, reply.delta = record.at, Raw(), {}
        return reply


_REPLY = decoder(ReplyFigures)


class ListedSession(Struct, gc=False):
    """An entry describes one session since it began, or since it began again after it had ended."""

    id: str
    caller: str | None
    partition: int
    seq_before: int
    """An earlier session of this id had applied this many turns."""
    first_seq: int
    """This is the `seq` of its oldest row. Kafka may have removed older ones."""
    offsets: "array[int]" = field(default_factory=lambda: array("q"))
    """Its rows came from the events at these offsets of the session log."""
    settings: str | None = None
    """These are its own settings, as JSON. None of its text is shown until they are known."""
    seq: int = 0
    at: int = 0
    erased_at: int = 0
    owner: str | None = None
    profile: str | None = None
    model: str = ""
    client: str = ""
    words: str = ""
    context: int = 0
    history: int = 0
    requests: int = 0
    sent: int = 0
    whole: int = 0
    paid: int = 0
    paid_whole: int = 0
    resends: bool = False
    meter: Meter = field(default_factory=Meter)

    @property
    def has_first_row(self) -> bool:
        return self.first_seq <= self.seq_before + 1

    @property
    def searched(self) -> str:
        return f"{self.words} {self.id} {self.owner or ''} {self.model} {self.client}".casefold()

    def shown(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*_SHOWN, *_SUMMED)}


class SessionIndex:
    """The index holds no chat text but each session's first words, masked under its configuration."""

    def __init__(self, config: Configuration) -> None:
        self.config, self.erased = config, Erased()
        self.entries: dict[str, ListedSession] = {}
        self.being_forgotten: Collection[str] = ()
        self._ended = LRUCache[str, int](_MOST_ENDED)
        self._sent = ScratchDatabase("sent (session, turn, reply, PRIMARY KEY (session, turn)) WITHOUT ROWID")

    async def add_row(self, record: Record) -> None:
        """Take in a record of `history`. Raises `MalformedRecord` or `NewerFormat`."""
        if (key := parse_row_key(record.key)) is None:
            return
        session_id, offset = key
        entry = self.entries.get(session_id)
        if record.value is None:  # A session's newest row is deleted only with all the others.
            if entry and (entry.partition, entry.offsets[-1]) == (record.partition, offset):
                self._remove(session_id)
            return
        row = decode_row(offset, record.value)
        self.erased.note(session_id, row)
        if entry is None or entry.partition != record.partition:  # A repartition has moved it, and its log has not.
            before = self._ended.get(session_id, 0)
            entry = ListedSession(session_id, caller_of(session_id), record.partition, before, row.seq)
        elif offset <= entry.offsets[-1]:
            return
        if row.ended:
            self._ended[session_id] = row.seq
            self._remove(session_id)
            return
        entry.offsets.append(offset)
        entry.seq, entry.at, entry.owner, entry.erased_at = row.seq, row.active_at, row.owner, row.erased_at or 0
        entry.resends = row.resends
        self.entries[session_id] = entry
        try:
            await self._describe(entry, row)
        except CtxstreamError:  # Today's configuration refuses its settings, or a masking plugin has failed.
            entry.words = ""

    def add_reply(self, reply: ReplyFigures) -> None:
        """Count a request once, however often it was answered."""
        entry = self.entries.get(reply.session_id)
        if entry is None or reply.seq <= entry.seq_before or reply.at <= entry.erased_at:
            return
        tokens, row = reply.tokens, (entry.id, reply.turn_id, pickle.dumps(replace(reply, metadata=None)))
        if not self._sent.execute("INSERT OR IGNORE INTO sent VALUES (?, ?, ?)", row).rowcount:
            return
        if isinstance(reply.metadata, dict) and isinstance(client := reply.metadata.get("client"), str):
            entry.client = sys.intern(client[:40])
        with suppress(CtxstreamError):
            settings = self.settings(entry)
            cost = entry.meter.request(settings, tokens.context, tokens.history, reply.at, resends=entry.resends)
            if cost.is_priced:
                entry.paid, entry.paid_whole = entry.paid + cost.sent, entry.paid_whole + cost.whole
        entry.context, entry.history, entry.requests = tokens.context, tokens.history, entry.requests + 1
        entry.sent, entry.whole = entry.sent + tokens.context, entry.whole + tokens.history

    def sent(self, session_id: str, turn_id: str) -> ReplyFigures | None:
        """Return None if Kafka had deleted the turn's reply before the console could read it."""
        found = self._sent.execute("SELECT reply FROM sent WHERE session = ? AND turn = ?", (session_id, turn_id))
        return next((pickle.loads(reply) for (reply,) in found), None)

    def settings(self, entry: ListedSession) -> SessionConfig:
        """Raises `ConfigError` if the console's configuration refuses the session's settings."""
        resolved = resolve(entry.id, (entry.settings or "{}").encode(), self.config)
        if resolved.removed:
            raise CtxstreamError(f"the session's {next(iter(resolved.removed))} is not in the console's configuration")
        return resolved.settings

    def is_visible(self, entry: ListedSession, caller: str | None) -> bool:
        """A caller sees its own sessions. None stands for the operator, who sees them all."""
        return entry.seq > entry.seq_before and caller in (None, entry.caller) and entry.id not in self.being_forgotten

    def search(self, caller: str | None, words: str, filters: Mapping[str, str], limit: int) -> dict[str, Any]:
        """Return the newest sessions that match, the sums over all that do, and what there is to filter by."""
        found = [entry for entry in reversed(self.entries.values()) if self.is_visible(entry, caller)]
        choices = {name: sorted(filter(None, set(map(attrgetter(name), found)))) for name in ("caller", "profile")}
        for name, value in filters.items():
            found = [entry for entry in found if getattr(entry, name) == value]
        for word in words.casefold().split():
            found = [entry for entry in found if word in entry.searched]
        return {
            "count": len(found),
            "sums": {name: sum(map(attrgetter(name), found)) for name in _SUMMED},
            "choices": choices,
            "sessions": [entry.shown() for entry in nlargest(limit, found, attrgetter("at"))],
        }

    async def _describe(self, entry: ListedSession, row: Row) -> None:
        if row.settings or (entry.settings is None and entry.has_first_row):
            masks = masks_of(self.settings(entry), self.config) if entry.words else ()
            own = {name: value for name, value in loads(row.settings or b"{}").items() if name not in _BULKY_SETTINGS}
            entry.settings, entry.profile = sys.intern(dumps(own).decode()), own.get("profile")
            settings = self.settings(entry)
            entry.model, entry.profile = settings.model, settings.profile
            if masks_of(settings, self.config) != masks:
                entry.words = ""  # They were cut short, so masking them again could miss half of a secret.
        for stored in () if entry.settings is None else (*(row.base.kept if row.base else ()), *row.append):
            if stored.kind == "user" and not entry.words:
                settings = self.settings(entry)
                typed = "\n".join(typed_text(one, settings.conventions) for one in read(stored) if one.role == "user")
                text = await masked(typed, [masking_of(settings, self.config)], entry.id)
                entry.words = " ".join(text[: 4 * _FIRST_CHARACTERS].split())[:_FIRST_CHARACTERS]

    def _remove(self, session_id: str) -> None:
        self.entries.pop(session_id, None)
        self._sent.execute("DELETE FROM sent WHERE session = ?", (session_id,))
