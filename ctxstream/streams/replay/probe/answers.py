"""A model's answers, and the cache that lets a probe be run again for nothing."""

import sqlite3
import time
from pathlib import Path
from typing import NamedTuple

import orjson

from ctxstream.processors.errors import CtxstreamError
from ctxstream.streams.replay.probe.cases import Call

FILE_NAME = "probe-v1.sqlite3"
_KEPT_SECONDS = 30 * 24 * 3600


class Answer(NamedTuple):
    """What the model said, and the tools that it called."""

    text: str
    calls: tuple[Call, ...] = ()
    cut_off: bool = False


class AnswerCache:
    """Answers by a hash of what was asked. It holds no request."""

    def __init__(self, directory: Path) -> None:
        file = directory / FILE_NAME
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            file.touch(0o600)
            self._db = sqlite3.connect(file, isolation_level=None)
            self._db.execute("PRAGMA secure_delete = ON")
            self._db.execute("CREATE TABLE IF NOT EXISTS answers (key BLOB PRIMARY KEY, at REAL, answer BLOB)")
            self._db.execute("DELETE FROM answers WHERE at < ?", (time.time() - _KEPT_SECONDS,))
        except (OSError, sqlite3.Error) as error:
            cause = getattr(error, "strerror", None) or error
            raise CtxstreamError(f"cannot keep the probe's answers in {file}: {cause}") from None

    def get(self, key: bytes) -> Answer | None:
        """The answer, if it is cached."""
        if row := self._db.execute("SELECT answer FROM answers WHERE key = ?", (key,)).fetchone():
            text, calls, cut_off = orjson.loads(row[0])
            return Answer(text, tuple(Call(*call) for call in calls), cut_off)
        return None

    def put(self, key: bytes, answer: Answer) -> None:
        """Store an answer at once, so that an interrupted probe keeps what it paid for."""
        self._db.execute(
            "REPLACE INTO answers VALUES (?, ?, ?)", (key, time.time(), orjson.dumps(answer, default=list))
        )

    def close(self) -> None:
        """Close the database."""
        self._db.close()
