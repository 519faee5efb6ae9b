"""The records of the internal topics are all keyed by session.

The session log has a session's turns, finished summaries and expiry ticks in one order. `summary-requests` has work for
the LLM worker, whose answers come back through the log.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Struct
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from ctxstream.processors.formats.reading import recognized
from ctxstream.processors.settings.validation import describe
from ctxstream.streams.records.wire import MalformedRecord, Record, Versioned, load_versioned


class TurnEvent(Struct, frozen=True):
    """This is a valid turn. `source` is its record on `turns`, and `fields` its parsed value."""

    session_id: str
    source: Record
    fields: dict[str, Any]

    @property
    def turn_id(self) -> str:
        return self.fields.get("id") or default_turn_id(self.source)

    @property
    def reply_partition(self) -> int | None:
        return self.fields.get("reply_partition")

    @property
    def metadata(self) -> Any:
        return self.fields.get("metadata")

    def rejected(self, code: str, reason: str) -> "RejectedEvent":
        partition = self.reply_partition if isinstance(self.reply_partition, int) else None
        return RejectedEvent(self.session_id, self.source, str(self.turn_id), code, reason, self.metadata, partition)


class RejectedEvent(Struct, frozen=True):
    """An invalid turn is already dead-lettered, but passes through the log so that its reply keeps its place."""

    session_id: str
    source: Record
    turn_id: str
    code: str
    reason: str
    metadata: Any = None
    reply_partition: int | None = None


class SummaryEvent(Struct, frozen=True):
    """The LLM worker answers a request with `text`, or else with a `reason` from a fixed set of short words."""

    session_id: str
    request_id: str
    at: int
    text: str | None = None
    reason: str | None = None


class ExpireEvent(Struct, frozen=True):
    """The session looked idle at time `at`. Ignored if its newest row is no longer the one at `newest_offset`."""

    session_id: str
    newest_offset: int
    at: int


Event = TurnEvent | RejectedEvent | SummaryEvent | ExpireEvent


def messages_of(turn: Mapping[str, Any]) -> list[tuple[Any, str | None]]:
    """Return a valid turn's `message` or `messages`, each with the format to store with it."""
    message = turn.get("message")
    return recognized([message] if message is not None else turn.get("messages") or (), turn.get("format"))


def may_forget(record: Record) -> bool:
    """Rule out nearly every record that is not a `forget`, at a small part of the cost of parsing it."""
    return b"forget" in (record.value or b"") or b"\\u00" in (record.value or b"")


def default_turn_id(source: Record) -> str:
    return f"{source.partition}-{source.offset}"


class TranscriptLine(BaseModel):
    """A line is one message as redacted, plain text. Calls are spelled out in it, and media are left out."""

    role: str
    text: str


class SummaryRequest(Versioned):
    """This asks the summarizer of a `profile` to merge a transcript into the `previous` summary."""

    session_id: str
    kind: Literal["summarize"] = "summarize"
    id: str
    """This is a hash of `previous`, `transcript` and `max_tokens`."""
    profile: str | None = None
    previous: str = ""
    transcript: list[TranscriptLine] = Field(min_length=1)
    max_tokens: int
    """The session has room for a summary of this many `o200k_base` tokens."""
    requested_at: int
    deadline: int
    """The session stops waiting after this time, in epoch milliseconds."""


class ForgetRequest(Versioned):
    """This asks the LLM workers to erase what they have cached for a session."""

    session_id: str
    kind: Literal["forget"] = "forget"
    at: int
    source: tuple[int, int] | None = None
    """This is the partition and offset of the `forget` on `turns`."""


SummaryRecord = SummaryRequest | ForgetRequest
_SUMMARY_RECORD = TypeAdapter[SummaryRecord](Annotated[SummaryRecord, Field(discriminator="kind")])


def decode_summary_record(value: bytes | None) -> SummaryRecord:
    """Read a record of `summary-requests`. Raises `MalformedRecord` or `NewerFormat`."""
    try:
        return _SUMMARY_RECORD.validate_python(load_versioned(value))
    except ValidationError as error:
        raise MalformedRecord("; ".join(describe(error)[:3])) from None
