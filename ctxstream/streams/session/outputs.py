"""What one step hands back to whoever drives it: the Faust agent, replay, or a verifier."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct

from ctxstream.processors.errors import ProcessorError
from ctxstream.processors.messages.stored import StoredMessage
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.streams.records.dead_letter import DeadLetter
from ctxstream.streams.records.summary import ForgetRequest, SummaryRequest
from ctxstream.streams.records.wire import Headers
from ctxstream.streams.session.reports import Report

if TYPE_CHECKING:
    from ctxstream.processors.engine.result import ContextResult


class Variant(NamedTuple):
    """The profile and pipeline under which a turn was answered. Both are names from the configuration."""

    profile: str
    pipeline: str

    @classmethod
    def of(cls, settings: SessionConfig) -> "Variant":
        """Settings without a profile count as `default`."""
        return cls(settings.profile or "default", settings.pipeline)


_DEFAULT_VARIANT = Variant("default", "default")


class OutgoingReply(Struct):
    """A record for `contexts`, to be keyed by session."""

    value: bytes
    partition: int | None
    headers: Headers
    status: str
    error_code: str | None = None


class Outputs(Struct):
    """The records to write for one event, and what to report about it."""

    reply: OutgoingReply | None = None
    summary_request: SummaryRequest | ForgetRequest | None = None
    dead_letter: DeadLetter | None = None
    obsolete: tuple[int, ...] = ()
    """Offsets of this session's rows to delete, after the new row is written."""

    variant: Variant = _DEFAULT_VARIANT
    """Set with every reply."""
    removed: Mapping[str, str] = {}
    """The session's `profile` or `pipeline`, if the default stood in for it."""
    result: "ContextResult | None" = None
    """The engine's account of an `ok` reply, for metrics and reports."""
    added: tuple[StoredMessage, ...] = ()
    """The messages that the turn added to the history."""
    failure: ProcessorError | None = None
    """Behind a `processor_failed` reply. Its cause holds the traceback."""
    reports: tuple[Report, ...] = ()
    """What the turn said about the previous request."""
    summary_wait_ms: int | None = None
    """Set when the event was the awaited answer to a summary request."""
    ended: str | None = None
    """`expired` or `forgotten`, if this event ended the session."""
