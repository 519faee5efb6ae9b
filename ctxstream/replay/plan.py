"""These values say what to replay and how. They are sent to each process."""

from collections.abc import Awaitable, Callable
from enum import IntEnum
from typing import Literal, NamedTuple

from ctxstream.streams.config import Configuration
from ctxstream.streams.records.events import Event
from ctxstream.streams.records.ingest import ingest
from ctxstream.streams.records.wire import DeadLetter, Headers, MalformedRecord, Record
from ctxstream.streams.storage.codec import decode_event

SummaryMode = Literal["recorded", "local", "live"]
Split = Literal["profile", "caller", "owner"]
Sink = Callable[[str, bytes, Headers], Awaitable[None]]
"""A sink takes a session id, a reply and its headers."""


class Purpose(IntEnum):
    TRAFFIC = 0
    QUESTION = 1
    """A question follows a conversation. It is scored, but its reply is not written."""
    WARM_UP = 2
    """The item lies before the range, and only brings its session up to date."""
    PROBE = 3
    """A question for `--probe` is put to a copy of the session, and counts in no other figure."""


class ReplayItem(NamedTuple):
    """An item is one record to play. `session_id` is empty if it names none."""

    session_id: str
    record: Record
    from_log: bool = False
    purpose: Purpose = Purpose.TRAFFIC
    evidence: tuple[str, ...] = ()
    """A question's request should hold these texts."""
    line: int = 0
    answer: str = ""
    """This is the right answer to a probe's question."""

    def event(self) -> tuple[Event | None, DeadLetter | None]:
        """There is no event for a record that the worker would dead-letter without a reply."""
        try:
            return (decode_event(self.record), None) if self.from_log else ingest(self.record)
        except MalformedRecord:
            return None, None


class Side(NamedTuple):
    """A side is one configuration that the traffic is played under."""

    name: str
    config: Configuration
    summaries: SummaryMode = "local"

    @property
    def has_llm(self) -> bool:
        service = self.config.service
        return any(service.summarizer_for(profile) for profile in (None, *service.profiles))


class Plan(NamedTuple):
    sides: tuple[Side, ...]
    """The first side is under test. Its requests are compared with those of the second, if there is one."""
    scored: bool = False
    detailed: bool = False
    """This keeps what the HTML report needs."""
    learns: bool = True
    """This lets turns' `usage` and `overflow` count. They are true only of the recorded requests."""
    unmasked: bool = False
    """This lets the report show text that a side masks."""
    by: Split | Literal["session"] | None = None
    """This keeps the totals of each profile, caller, owner or session apart."""
    probe: int = 0
    """The probe samples this many requests."""

    @property
    def calls_llm(self) -> bool:
        return any(side.summaries == "live" for side in self.sides)
