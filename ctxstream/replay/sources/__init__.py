"""Recorded traffic comes from a file or a topic, and may be narrowed to some sessions and a range."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import NamedTuple

from ctxstream.processors.messages.json_text import JsonError, loads
from ctxstream.processors.messages.schema import MAX_ID_LENGTH
from ctxstream.replay.plan import ReplayItem
from ctxstream.streams.records.ingest import ingest
from ctxstream.streams.records.wire import Record


class TrafficSource(ABC):
    """A source yields recorded traffic, and knows which part of it is missing."""

    name: str
    is_log: bool
    """Only a session log holds recorded summaries."""
    advance: Callable[[], object] = staticmethod(lambda: None)
    """This is called for each record that is read."""
    total: int | None = None
    """There are this many records to read, if that is known."""
    began_before: Sequence[str] = ()
    """These are the first of the sessions that have records before the range."""
    began_before_count = 0

    @abstractmethod
    def items(self) -> AsyncIterator[ReplayItem]:
        """Yield the records to play, in order."""

    async def later_items(self) -> AsyncIterator[ReplayItem]:
        """Yield what was recorded after `items`, or beside them in other partitions. A file has nothing more."""
        for item in list[ReplayItem]():
            yield item

    def notes(self) -> Iterable[str]:
        """Say which records are missing, once `items` has ended."""
        return ()


class SessionFilter(NamedTuple):
    sessions: frozenset[str] = frozenset()
    """An empty set stands for all sessions."""
    sample: float = 1.0
    """This share of the sessions is kept. It always picks the same ones, and a larger share picks those too."""

    def keeps(self, session_id: str) -> bool:
        if self.sessions and session_id not in self.sessions:
            return False
        if self.sample >= 1:
            return True
        return int.from_bytes(hashlib.blake2b(session_id.encode(), digest_size=8).digest()) < self.sample * 2**64


def parse_share(text: str) -> float:
    share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if not 0 < share <= 1:
        raise ValueError("expected a share above 0 and up to 1, such as 0.05 or 5%")
    return share


def session_of(record: Record, from_log: bool) -> str:
    """Find the session as ingest would, without validating a sound turn twice. It is empty if the record names none."""
    if from_log:
        return (record.key or b"").decode(errors="replace")
    try:
        named = loads(record.value or b"").get("session_id")
    except (JsonError, AttributeError):
        named = None
    if isinstance(named, str) and 0 < len(named) <= MAX_ID_LENGTH:
        return named
    event = ingest(record).event
    return event.session_id if event else ""
