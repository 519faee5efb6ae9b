"""Keeps the sessions in use in memory and the rest on disk, so that memory does not grow with the traffic."""

import pickle
import sqlite3
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

State = TypeVar("State")


def scratch_database(*tables: str) -> sqlite3.Connection:
    """A database in a temporary file that has no name, so that nothing is left behind however the process ends."""
    database = sqlite3.connect("")
    database.execute("PRAGMA journal_mode = OFF")
    for table in tables:
        database.execute(f"CREATE TABLE {table}")
    return database


class SessionCache(Generic[State]):
    """Sessions by id. Beyond `max_bytes`, the least recently used are pickled to disk."""

    def __init__(self, create: Callable[[str], State], max_bytes: int) -> None:
        self._create, self._max_bytes = create, max_bytes
        self._loaded: OrderedDict[str, tuple[State, int]] = OrderedDict()
        self._bytes = 0
        self._disk = scratch_database("sessions (id TEXT PRIMARY KEY, state BLOB)")

    def take(self, session_id: str) -> State:
        """Check a session out, creating it if it is new."""
        if loaded := self._loaded.pop(session_id, None):
            self._bytes -= loaded[1]
            return loaded[0]
        stored = self._disk.execute("SELECT state FROM sessions WHERE id = ?", (session_id,)).fetchone()
        state: State = pickle.loads(stored[0]) if stored else self._create(session_id)
        return state

    def put_back(self, session_id: str, state: State, weight: int) -> None:
        """Check a session in. `weight` is about how many bytes of memory it takes."""
        self._loaded[session_id] = state, weight
        self._bytes += weight
        while self._bytes > self._max_bytes and len(self._loaded) > 1:
            oldest, (state, weight) = self._loaded.popitem(last=False)
            self._bytes -= weight
            self._disk.execute("REPLACE INTO sessions VALUES (?, ?)", (oldest, pickle.dumps(state)))

    def close(self) -> None:
        """Delete what is on disk."""
        self._disk.close()
