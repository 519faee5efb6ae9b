"""The worker keeps its most recently used sessions in memory, within a budget of bytes."""

from collections import OrderedDict

from msgspec import Struct

from ctxstream.streams.session import Session

_ENTRY_BYTES = 400
_LEAST_SHARE = 64 * 2**10
"""Each session counts for this much at least. Small ones are cheap to read again, so few are worth keeping."""


class _Entry(Struct):
    session: Session
    partition: int
    weight: int
    write_batch: int | None = None
    """Until this write batch is stored, the disk is behind the session. It is None while the session is in use."""


class SessionCache:
    """This holds sessions by their key in the session log. `bytes` is their estimated size."""

    def __init__(self, budget: int) -> None:
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()
        self.budget, self.bytes = budget, 0

    def __len__(self) -> int:
        return len(self._entries)

    def use(self, key: bytes) -> Session | None:
        """Return the session if it is in memory. It then stays until it is released."""
        if (entry := self._entries.get(key)) is None:
            return None
        entry.write_batch = None
        return entry.session

    def add(self, key: bytes, session: Session, partition: int) -> None:
        """Keep a session that has just been loaded, and is in use."""
        entry = self._entries[key] = _Entry(session, partition, session.weight + _ENTRY_BYTES)
        self.bytes += entry.weight

    def release(self, key: bytes, write_batch: int) -> None:
        """Weigh the session again, and let it be dropped once `write_batch` is stored."""
        if (entry := self._entries.get(key)) is not None:
            weight = entry.session.weight + _ENTRY_BYTES
            self.bytes += weight - entry.weight
            entry.weight, entry.write_batch = weight, write_batch
            self._entries.move_to_end(key)

    def shrink(self, stored_batch: int) -> None:
        """Drop the oldest sessions. Those in use or with writes in flight stay, and so does the last, however large."""
        while len(self._entries) > 1 and max(self.bytes, _LEAST_SHARE * len(self._entries)) > self.budget:
            idle = ((key, entry.write_batch) for key, entry in self._entries.items() if entry.write_batch is not None)
            key, write_batch = next(idle, (b"", stored_batch + 1))
            if write_batch > stored_batch:
                return
            self.drop(key)

    def drop(self, key: bytes) -> None:
        if (entry := self._entries.pop(key, None)) is not None:
            self.bytes -= entry.weight

    def drop_partitions(self, *partitions: int) -> None:
        for key in [key for key, entry in self._entries.items() if entry.partition in partitions]:
            self.drop(key)
