"""Recorded traffic comes from a file or a topic, and may be narrowed to some sessions and a range."""

import hashlib
import re
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from ctxstream.processors import CtxstreamError
from ctxstream.processors.messages.json_text import JsonError, loads
from ctxstream.processors.messages.schema import MAX_ID_LENGTH
from ctxstream.replay.plan import ReplayItem
from ctxstream.streams.records.ingest import ingest
from ctxstream.streams.records.wire import Record

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


class TrafficSource(ABC):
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


class Bounds(NamedTuple):
    """A record must lie within all the bounds given. Times are in epoch milliseconds, and ends are left out."""

    since: int | None = None
    until: int | None = None
    offsets: Mapping[int | None, range] = {}
    """These are by partition, and None stands for all that are not named. If any are given, others are left out."""

    @classmethod
    def parse(cls, since: str | None, until: str | None, offsets: Iterable[str]) -> "Bounds":
        bounds = cls(parse_time("--since", since), parse_time("--until", until), dict(map(_offsets, offsets)))
        if bounds.since is not None and bounds.until is not None and bounds.since >= bounds.until:
            raise CtxstreamError(f"--since {since} is not before --until {until}")
        return bounds

    def includes(self, at: int) -> bool:
        return (self.since is None or at >= self.since) and (self.until is None or at < self.until)


def parse_time(option: str, text: str | None) -> int | None:
    """Read an age such as `24h`, an ISO 8601 time or epoch milliseconds, and return the last. Errors name `option`."""
    if text is None:
        return None
    if ago := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd])", text.strip()):
        return max(int((time.time() - float(ago[1]) * _SECONDS[ago[2]]) * 1000), 0)
    if text.isdecimal() and len(text) == 13:
        return int(text)
    try:
        moment = datetime.fromisoformat(text.strip())
    except ValueError:
        examples = "24h, 2026-03-01, 2026-03-01T09:30+01:00, or epoch milliseconds"
        raise CtxstreamError(f"{option} {text}: expected a time such as {examples}") from None
    return max(round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000), 0)


def _offsets(text: str) -> tuple[int | None, range]:
    if not (match := re.fullmatch(r"(?:(\d{1,9})=)?(\d{0,18}):(\d{0,18})", text.strip())):
        raise CtxstreamError(f"--offsets {text}: expected START:END or PARTITION=START:END")
    if not (offsets := range(int(match[2] or 0), int(match[3] or sys.maxsize))):
        raise CtxstreamError(f"--offsets {text}: the start is not before the end")
    return int(match[1]) if match[1] else None, offsets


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
