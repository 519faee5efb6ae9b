"""Hot sessions, least recently used first, within a budget of bytes."""

from collections import OrderedDict
from dataclasses import dataclass

from ctxstream.streams.session import Session

_ENTRY_BYTES = 400


@dataclass(slots=True)
class _Entry:
    session: Session
    partition: int
    weight: int
    round: int
    """The write round that holds its latest changes. Until that is stored, the disk is behind the session."""


class SessionCache:
    def __init__(self) -> None:
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._partitions: set[int] = set()
        self.bytes = 0

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, session_id: str) -> Session | None:
        entry = self._entries.get(session_id)
        return None if entry is None else entry.session

    def put(self, session_id: str, session: Session, partition: int, round: int) -> None:
        self.drop(session_id)
        entry = self._entries[session_id] = _Entry(session, partition, session.weight + _ENTRY_BYTES, round)
        self.bytes += entry.weight
        self._partitions.add(partition)

    def drop(self, session_id: str) -> None:
        if (entry := self._entries.pop(session_id, None)) is not None:
            self.bytes -= entry.weight

    def shrink(self, budget: int, stored_round: int) -> None:
        """Sessions with writes in flight stay, and so does the latest, however large."""
        while self.bytes > budget and len(self._entries) > 1:
            session_id, entry = next(iter(self._entries.items()))
            if entry.round > stored_round:
                return
            self.drop(session_id)

    def drop_partition(self, partition: int) -> None:
        if partition in self._partitions:
            self._partitions.remove(partition)
            for session_id in [name for name, entry in self._entries.items() if entry.partition == partition]:
                self.drop(session_id)

    def clear(self) -> None:
        self._entries.clear()
        self.bytes = 0
