"""Which session a record belongs to, and which sessions to play."""

import hashlib
from typing import NamedTuple

import orjson

from ctxstream.processors.messages.schema import MAX_ID_LENGTH
from ctxstream.streams.records.ingest import ingest
from ctxstream.streams.records.wire import Record


class Selection(NamedTuple):
    """What `--session` and `--sample` choose."""

    sessions: frozenset[str] = frozenset()
    """Empty for all."""
    sample: float = 1.0
    """The share of sessions to keep. The same share picks the same sessions, and a larger one picks those too."""

    def keeps(self, session_id: str) -> bool:
        """Whether to play this session."""
        if self.sessions and session_id not in self.sessions:
            return False
        if self.sample >= 1:
            return True
        return int.from_bytes(hashlib.blake2b(session_id.encode(), digest_size=8).digest()) < self.sample * 2**64


def parse_share(text: str) -> float:
    """A share above 0 and up to 1, written as `0.05` or `5%`. Raises `ValueError`."""
    share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if not 0 < share <= 1:
        raise ValueError("expected a share above 0 and up to 1, such as 0.05 or 5%")
    return share


def session_of_key(key: bytes | None) -> str:
    """The session that a record's key names; empty for no key."""
    return (key or b"").decode(errors="replace")


def session_of(record: Record, from_log: bool) -> str:
    """As ingest would decide it, but without validating a sound turn twice. Empty if the record names none."""
    if from_log:
        return session_of_key(record.key)
    try:
        named = orjson.loads(record.value or b"").get("session_id")
    except (orjson.JSONDecodeError, AttributeError):
        named = None
    if isinstance(named, str) and 0 < len(named) <= MAX_ID_LENGTH:
        return named
    event = ingest(record).event
    return event.session_id if event else ""
