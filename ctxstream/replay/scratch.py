"""Keep a replay's working data on disk, so that memory does not grow with the traffic."""

import pickle
import sqlite3
import weakref
from typing import Any

from cachetools import LRUCache


class ScratchDatabase:
    """This lives as long as its owner, in a file that has no name, so that nothing is left however the process ends."""

    def __init__(self, *tables: str) -> None:
        connection = sqlite3.connect("", check_same_thread=False)  # A file's reader may be handed to another thread.
        weakref.finalize(self, connection.close)  # A connection refers to itself, so it would wait for the collector.
        self.execute, self.executescript = connection.execute, connection.executescript
        self.execute("PRAGMA journal_mode = OFF")
        for table in tables:
            self.execute(f"CREATE TABLE {table}")


class SpillingCache(LRUCache[str, Any]):
    """Values have a `weight` in bytes. Beyond `max_bytes`, the least recently used are pickled to disk."""

    def __init__(self, max_bytes: int) -> None:
        # A value that is heavier than the limit still stays, alone.
        super().__init__(max_bytes, lambda value: min(value.weight, max_bytes))
        self._disk = ScratchDatabase("spilled (key TEXT PRIMARY KEY, value BLOB)")

    def take(self, key: str) -> Any:
        """Remove a value and return it, so that it can be changed and stored again. An unknown key gives None."""
        if key in self:
            return self.pop(key)
        spilled = self._disk.execute("SELECT value FROM spilled WHERE key = ?", (key,)).fetchone()
        return spilled and pickle.loads(spilled[0])

    def popitem(self) -> tuple[str, Any]:
        key, value = super().popitem()
        self._disk.execute("REPLACE INTO spilled VALUES (?, ?)", (key, pickle.dumps(value)))
        return key, value
