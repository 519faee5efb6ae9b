"""What one step hands back to whoever drives it: the reply, other records to write, and facts for the metrics."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from ctxstream.processors.engine.result import ContextResult
from ctxstream.processors.errors import ProcessorError
from ctxstream.processors.messages.json_text import dumps
from ctxstream.processors.messages.stored import StoredMessage
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.state.memory import Memory
from ctxstream.processors.tokens.calibration import holds_hosted_call, is_plausible, read_usage, with_usage
from ctxstream.streams.records.events import ForgetRequest, RejectedEvent, SummaryRequest, TurnEvent
from ctxstream.streams.records.reply import REPLY_VERSION, REQUEST_KEY
from ctxstream.streams.records.wire import DeadLetter, Headers
from ctxstream.streams.session.ops import Change


class Report(NamedTuple):
    """A turn's `usage` or `overflow`, for the metrics. Only `usage` has figures."""

    kind: Literal["usage", "unusable_usage", "overflow"]
    estimated: int = 0
    reported: int = 0
    cached: int = 0


class Variant(NamedTuple):
    """The profile and pipeline under which a turn was answered. Both are names from the configuration."""

    profile: str
    pipeline: str

    @classmethod
    def of(cls, settings: SessionConfig) -> "Variant":
        """Settings without a profile count as `default`."""
        return cls(settings.profile or "default", settings.pipeline)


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
    """The session's rows at these offsets are to be deleted after the new row is written."""

    variant: Variant = Variant("default", "default")
    removed: Mapping[str, str] = {}
    """This names the session's `profile` or `pipeline`, if the default stood in for it."""
    result: ContextResult | None = None
    """Metrics and reports read the engine's account of an `ok` reply from here."""
    added: tuple[StoredMessage, ...] = ()
    """The turn added these messages to the history."""
    failure: ProcessorError | None = None
    """This error is behind a `processor_failed` reply. Its cause holds the traceback."""
    reports: tuple[Report, ...] = ()
    """The turn said these things about the previous request."""
    summary_wait_ms: int | None = None
    """It is set when the event was the awaited answer to a summary request."""
    ended: str | None = None
    """It is `expired` or `forgotten` if this event ended the session."""


class Recipient(Struct):
    """A recipient holds what a reply takes over from its turn, and writes replies in the shape of `Reply`."""

    turn_id: str
    metadata: Any
    partition: int | None
    headers: Headers
    config_digest: str

    @classmethod
    def of(cls, event: TurnEvent | RejectedEvent, config_digest: str) -> "Recipient":
        metadata = event.fields.get("metadata") if isinstance(event, TurnEvent) else event.metadata
        return cls(event.turn_id, metadata, event.reply_partition, event.source.headers, config_digest)

    def ok(self, change: Change, result: ContextResult, edits: dict[str, Any] | None = None) -> OutgoingReply:
        """Write the reply that carries edits, or else the request, which is spliced in as bytes and never parsed."""
        fields = self._opening("ok", change)
        context, history, budget = result.tokens
        fields["tokens"] = {"context": context, "history": history, "budget": budget}
        fields["summary"] = result.summary and {
            name: value for name, value in result.summary._asdict().items() if value
        }
        if result.settings.profile:
            fields["profile"] = result.settings.profile
        if result.warnings:
            fields["warnings"] = result.warnings
        if result.settings.include_context_trace:
            fields["trace"] = result.trace
        if edits:
            return OutgoingReply(dumps(fields | {"edits": edits}), self.partition, self.headers, "ok")
        value = b"".join((dumps(fields)[:-1], REQUEST_KEY, result.request_json, b"}"))
        return OutgoingReply(value, self.partition, self.headers, "ok")

    def stored(self, change: Change, awaited: Sequence[str]) -> OutgoingReply:
        """Write the reply to a turn that needs no request. `awaited` names the calls that still lack a result."""
        fields = self._opening("stored", change)
        fields["pending_tool_call_ids"] = awaited
        return OutgoingReply(dumps(fields), self.partition, self.headers, "stored")

    def forgotten(self, change: Change) -> OutgoingReply:
        """Write the reply to `forget`. It tells readers of the topic that the session's earlier replies are erased."""
        fields = self._opening("stored", change) | {"pending_tool_call_ids": (), "forgotten": True}
        return OutgoingReply(dumps(fields), self.partition, self.headers, "stored")

    def found(self, change: Change, **findings: Any) -> OutgoingReply:
        """Write the reply to a turn that only looked: with a `history`, a `page` or an `outline`."""
        fields = self._opening("stored", change) | findings
        return OutgoingReply(dumps(fields), self.partition, self.headers, "stored")

    def error(self, change: Change, code: str, message: str) -> OutgoingReply:
        """Write an error reply. It says `applied` if the change keeps the turn."""
        fields = self._opening("error", change)
        readable = message.encode(errors="replace").decode()
        fields["error"] = {"code": code, "message": readable, "applied": change.row.turn_id is not None}
        return OutgoingReply(dumps(fields), self.partition, self.headers, "error", code)

    def _opening(self, status: str, change: Change) -> dict[str, Any]:
        head = change.history.last
        fields = {
            "v": REPLY_VERSION,
            "session_id": change.session.id,
            "turn_id": self.turn_id,
            "status": status,
            "seq": change.row.seq,
            "head_id": head and head.id,
            "config": self.config_digest,
        }
        if self.metadata is not None:
            fields["metadata"] = self.metadata
        return fields


def take_reports(memory: Memory, turn: Mapping[str, Any]) -> tuple[Memory, tuple[Report, ...]]:
    """Learn from the turn's `usage`. Its `overflow` is only noted: the engine takes that with the next request."""
    overflow = (Report("overflow"),) if turn.get("overflow") else ()
    if turn.get("usage") is None:
        return memory, overflow
    usage, known = read_usage(turn["usage"]), memory.calibration
    # Another app's log has the usage of requests that held the whole history.
    is_of_another_request = turn["usage"].get("uncompacted") and (memory.compacted_below or memory.clips)
    is_summed = holds_hosted_call(turn.get("messages") or turn.get("message"))
    if usage is None or is_of_another_request or is_summed or not is_plausible(known, usage.input_tokens):
        return memory, (Report("unusable_usage"), *overflow)
    report = Report("usage", known[0].expected, *usage)
    return memory._replace(calibration=with_usage(known, usage.input_tokens)), (report, *overflow)
