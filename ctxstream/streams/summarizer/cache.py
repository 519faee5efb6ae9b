"""Cache the LLM's answers in SQLite. Session ids are stored as hashes."""

import hashlib
import logging
import sqlite3
import time
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from ctxstream.processors import CtxstreamError
from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.config.service import DAY_SECONDS, SummarizerConfig, user_cache
from ctxstream.streams.records.events import ForgetRequest, SummaryRequest

log = logging.getLogger(__name__)

FILE_NAME = "summaries-v1.sqlite3"
_ROW_OVERHEAD = 200
_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS answers (
    session BLOB, content BLOB, summarizer TEXT, expires REAL, size INTEGER, requested_at INTEGER,
    reason TEXT, text TEXT, PRIMARY KEY (session, content)
);
CREATE INDEX IF NOT EXISTS answers_by_age ON answers (summarizer, expires, size);
CREATE TABLE IF NOT EXISTS forgotten (session BLOB PRIMARY KEY, at INTEGER, expires REAL);
CREATE INDEX IF NOT EXISTS forgotten_by_age ON forgotten (expires);
CREATE TABLE IF NOT EXISTS positions (topic TEXT, partition INTEGER, next INTEGER, PRIMARY KEY (topic, partition));
"""
_EVICT = """
DELETE FROM answers WHERE rowid IN (SELECT rowid FROM (
    SELECT rowid, sum(size) OVER (ORDER BY expires DESC, rowid DESC) AS newer FROM answers WHERE summarizer = ?
) WHERE newer > ?)
"""
_AFFECT_THE_ANSWER = {"api", "base_url", "model", "prompt", "request_params", "max_output_tokens", "max_input_tokens"}
CacheKey = tuple[bytes, bytes]


class SummaryAnswer(NamedTuple):
    text: str | None
    reason: str | None = None


def cache_key(request: SummaryRequest, config: SummarizerConfig) -> CacheKey:
    """Return hashes of the session id and of everything that affects the answer."""
    asked = request.model_dump_json(include={"previous", "transcript", "max_tokens"})
    return _hash(request.session_id), _hash(config.model_dump_json(include=_AFFECT_THE_ANSWER) + asked)


def cache_directory(service: ServiceConfig) -> Path:
    return service.data_dir.expanduser() if service.data_dir else user_cache() / "summarize" / service.prefix


class SummaryCache:
    """The cache keeps its file in `directory`, or with None keeps everything in memory."""

    def __init__(self, directory: Path | None) -> None:
        try:
            self._db = _connect(":memory:") if directory is None else _open_file(directory / FILE_NAME)
            self.close = weakref.finalize(self, self._db.close)  # An adapter's cache is never closed by hand.
            self._sizes = self._measure()
        except (OSError, sqlite3.Error) as error:
            cause = getattr(error, "strerror", None) or error
            raise CtxstreamError(f"cannot keep the summary cache in {directory}: {cause}") from None

    @property
    def size(self) -> int:
        """Return the bytes in use. It is safe to read from another thread."""
        return sum(self._sizes.copy().values())

    def get(self, key: CacheKey, requested_at: int) -> SummaryAnswer | None:
        """A cached failure is returned only to the request that met it, so that a new request tries again."""
        row = self._db.execute(
            "SELECT text, reason FROM answers WHERE session = ? AND content = ? AND expires > ?"
            " AND (text IS NOT NULL OR requested_at = ?)",
            (*key, time.time(), requested_at),
        ).fetchone()
        return None if row is None else SummaryAnswer(*row)

    def put(
        self, key: CacheKey, requested_at: int, answer: SummaryAnswer, summarizer: str, config: SummarizerConfig
    ) -> None:
        """Store an answer, evicting this summarizer's oldest ones if it is over `cache_bytes`."""
        size = len((answer.text or "").encode()) + _ROW_OVERHEAD
        if size > config.cache_bytes or not config.cache_seconds:
            return
        row = (*key, summarizer, time.time() + config.cache_seconds, size, requested_at, answer.reason, answer.text)
        try:
            with self._db:
                self._db.execute("INSERT OR REPLACE INTO answers VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)
                self._sizes[summarizer] = self._sizes.get(summarizer, 0) + size
                if self._sizes[summarizer] > config.cache_bytes:
                    self._db.execute(_EVICT, (summarizer, max(config.cache_bytes * 9 // 10, size)))
                    self._sizes = self._measure()
        except sqlite3.OperationalError as error:  # A full disk should not cost the session its summary.
            log.warning("cannot write to the summary cache", extra={"cause": str(error)})

    def forget(self, requests: Iterable[ForgetRequest]) -> None:
        """Erase these sessions, and note the time, so that their earlier requests can be refused."""
        erased = 0
        with self._db:
            for request in requests:
                session = _hash(request.session_id)
                erased += self._db.execute("DELETE FROM answers WHERE session = ?", (session,)).rowcount
                self._db.execute(
                    "INSERT INTO forgotten VALUES (?, ?, ?) ON CONFLICT DO UPDATE"
                    " SET at = max(at, excluded.at), expires = excluded.expires",
                    (session, min(max(request.at, 0), 2**63 - 1), time.time() + DAY_SECONDS),  # No deadline is longer.
                )
        if erased:
            self._scrub()

    def was_forgotten(self, request: SummaryRequest) -> bool:
        """Return whether the session was forgotten after this request was made."""
        row = self._db.execute("SELECT at FROM forgotten WHERE session = ?", (_hash(request.session_id),)).fetchone()
        return row is not None and request.requested_at <= row[0]

    def drop_expired(self, until: float | None = None) -> None:
        with self._db:
            self._db.execute("DELETE FROM forgotten WHERE expires <= ?", (time.time(),))
            erased = self._db.execute("DELETE FROM answers WHERE expires <= ?", (until or time.time(),)).rowcount
        if erased:
            self._scrub()

    def positions(self, topic: str) -> dict[tuple[str, int], int]:
        """Return each partition's offset below which every `ForgetRequest` has been applied to this cache."""
        rows = self._db.execute("SELECT partition, next FROM positions WHERE topic = ?", (topic,))
        return {(topic, partition): offset for partition, offset in rows}

    def save_positions(self, positions: Mapping[tuple[str, int], int]) -> None:
        with self._db:
            rows = [(*partition, offset) for partition, offset in positions.items()]
            self._db.executemany("INSERT OR REPLACE INTO positions VALUES (?, ?, ?)", rows)

    def _scrub(self) -> None:
        """`secure_delete` zeroes the rows, but the write-ahead log holds their old pages until it is emptied."""
        self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        self._sizes = self._measure()

    def _measure(self) -> dict[str, int]:
        return dict(self._db.execute("SELECT summarizer, sum(size) FROM answers GROUP BY summarizer"))


def _open_file(file: Path) -> sqlite3.Connection:
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    file.touch(0o600)
    try:
        return _connect(file)
    except sqlite3.OperationalError:
        raise
    except sqlite3.DatabaseError:
        log.warning("the summary cache is damaged; starting a new one")
    for suffix in ("", "-wal", "-shm"):
        file.with_name(file.name + suffix).unlink(missing_ok=True)
    file.touch(0o600)
    return _connect(file)


def _connect(file: Path | str) -> sqlite3.Connection:
    db = sqlite3.connect(file, check_same_thread=False)  # An adapter opens it in one thread for use in another.
    try:
        db.executescript(_SCHEMA)
        if db.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
            raise sqlite3.DatabaseError
    except sqlite3.Error:
        db.close()
        raise
    return db


def _hash(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()
