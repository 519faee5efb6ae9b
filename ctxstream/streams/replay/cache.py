"""Keeps the sessions in use in memory and the rest on disk, so that memory does not grow with the traffic."""

import pickle
import sqlite3
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar


class _Weighable(Protocol):
    @property
    def weight(self) -> int: ...


State = TypeVar("State", bound=_Weighable)


def scratch_database(*tables: str) -> sqlite3.Connection:
    """A database in a temporary file that has no name, so that nothing is left behind however the process ends."""
    database = sqlite3.connect("")
    database.execute("PRAGMA journal_mode = OFF")
    for table in tables:
        database.execute(f"CREATE TABLE {table}")
    return database


class SessionCache(Generic[State]):
    def __init__(self, create: Callable[[str], State], max_bytes: int) -> None:
        self._create, self._max_bytes = create, max_bytes
        self._held: OrderedDict[str, tuple[State, int]] = OrderedDict()
        self._bytes = 0
        self._disk = scratch_database("sessions (id TEXT PRIMARY KEY, state BLOB)")

    def take(self, session_id: str) -> State:
        if held := self._held.pop(session_id, None):
            self._bytes -= held[1]
            return held[0]
        stored = self._disk.execute("SELECT state FROM sessions WHERE id = ?", (session_id,)).fetchone()
        state: State = pickle.loads(stored[0]) if stored else self._create(session_id)
        return state

    def put_back(self, session_id: str, state: State) -> None:
        weight = state.weight
        self._held[session_id] = state, weight
        self._bytes += weight
        while self._bytes > self._max_bytes and len(self._held) > 1:
            oldest, (state, weight) = self._held.popitem(last=False)
            self._bytes -= weight
            self._disk.execute("REPLACE INTO sessions VALUES (?, ?)", (oldest, pickle.dumps(state)))

    def close(self) -> None:
        self._disk.close()
