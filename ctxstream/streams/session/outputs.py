"""A step hands these back to whoever drives it: the reply, other records to write, and facts for the metrics."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from ctxstream.processors import ContextResult, Memory, ProcessorError
from ctxstream.processors.messages.json_text import dumps
from ctxstream.processors.messages.message import StoredMessage
from ctxstream.processors.tokens.calibration import Usage, holds_hosted_call, is_plausible, read_usage, with_usage
from ctxstream.streams.config import Configuration
from ctxstream.streams.records.events import RejectedEvent, SummaryRecord, SummaryRequest, TranscriptLine, TurnEvent
from ctxstream.streams.records.reply import REPLY_VERSION, REQUEST_KEY
from ctxstream.streams.records.wire import DeadLetter, Headers
from ctxstream.streams.session.ops import Change
from ctxstream.streams.session.settings import Variant


class Report(NamedTuple):
    """A report is what a turn says about the previous request, for the metrics. Only `usage` has figures."""

    kind: Literal["usage", "unusable_usage", "overflow"]
    estimated: int = 0
    usage: Usage | None = None


class OutgoingReply(Struct):
    """This is a record for `contexts`, to be keyed by session."""

    value: bytes
    partition: int | None
    headers: Headers
    status: str
    error_code: str | None = None


class Outputs(Struct):
    reply: OutgoingReply | None = None
    summary_request: SummaryRecord | None = None
    dead_letter: DeadLetter | None = None
    obsolete: tuple[int, ...] = ()
    """The session's rows at these offsets are to be deleted after the new row is written."""

    variant: Variant = Variant("default", "default")
    removed: Mapping[str, str] = {}
    """This names the session's `profile` or `pipeline`, if the default stood in for it."""
    result: ContextResult | None = None
    """Metrics and reports read the engine's account of an `ok` reply from here."""
    added: tuple[StoredMessage, ...] = ()
    failure: ProcessorError | None = None
    """This error is behind a `processor_failed` reply. Its cause holds the traceback."""
    reports: tuple[Report, ...] = ()
    summary_wait_ms: int | None = None
    """It is set when the event was the awaited answer to a summary request."""
    ended: str | None = None
    """It is `expired` or `forgotten` if this event ended the session."""


def reply(
    event: TurnEvent | RejectedEvent,
    change: Change,
    config: Configuration,
    details: dict[str, Any],
    status: str = "stored",
) -> OutgoingReply:
    """Write a reply in the shape of `records.reply.Reply`. `details` are the fields that not every reply has."""
    head = change.history.last
    if (metadata := event.metadata) is not None:
        details = {"metadata": metadata, **details}
    fields = {
        "v": REPLY_VERSION,
        "session_id": event.session_id,
        "turn_id": event.turn_id,
        "status": status,
        "seq": change.row.seq,
        "head_id": head and head.id,
        "config": config.digest,
        **details,
    }
    return OutgoingReply(dumps(fields), event.reply_partition, event.source.headers, status)


def ok_reply(
    event: TurnEvent, change: Change, config: Configuration, result: ContextResult, edits: dict[str, Any] | None
) -> OutgoingReply:
    """Write the reply that carries edits, or else the request, which goes in last and is never parsed."""
    (context, history, budget), settings = result.tokens, result.settings
    details: dict[str, Any] = {
        "tokens": {"context": context, "history": history, "budget": budget},
        "summary": result.summary and {name: value for name, value in result.summary._asdict().items() if value},
    }
    if settings.profile:
        details["profile"] = settings.profile
    if result.warnings:
        details["warnings"] = result.warnings
    if settings.include_context_trace:
        details["trace"] = result.trace
    if edits:
        return reply(event, change, config, details | {"edits": edits}, "ok")
    answer = reply(event, change, config, details, "ok")
    answer.value = b"".join((answer.value[:-1], REQUEST_KEY, result.request_json, b"}"))
    return answer


def error_reply(
    event: TurnEvent | RejectedEvent, change: Change, config: Configuration, code: str, message: str
) -> OutgoingReply:
    """Write an error reply. It says `applied` if the change keeps the turn."""
    readable = message.encode(errors="replace").decode()
    error = {"code": code, "message": readable, "applied": change.row.turn_id is not None}
    return replace(reply(event, change, config, {"error": error}, "error"), error_code=code)


def summary_request(session_id: str, result: ContextResult) -> SummaryRequest | None:
    task, pending = result.summary_task, result.memory.pending
    if task is None or pending is None:
        return None
    return SummaryRequest(
        session_id=session_id,
        id=task.id,
        profile=result.settings.profile,
        previous=task.previous,
        transcript=[TranscriptLine(role=role, text=text) for role, text in task.transcript],
        max_tokens=task.max_tokens,
        requested_at=pending.requested_at,
        deadline=pending.deadline,
    )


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
    report = Report("usage", known[0].expected, usage)
    return memory._replace(calibration=with_usage(known, usage.input_tokens)), (report, *overflow)
