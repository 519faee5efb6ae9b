"""Make spans with OpenTelemetry's API alone. Without an SDK nothing is recorded, but a trace is still passed on.

Attributes hold ids, names and numbers, never chat text. Their names are spelled out, as the conventions are unstable.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING

from opentelemetry import propagate, trace
from opentelemetry.context import Context, get_current
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.util.types import AttributeValue

from ctxstream.streams.config.kafka import Names
from ctxstream.streams.records.wire import Headers, Record

if TYPE_CHECKING:  # The client traces too, and needs no engine.
    from ctxstream.streams.records.events import Event
    from ctxstream.streams.session.outputs import Outputs

Attributes = Mapping[str, AttributeValue | None]

_tracer = trace.get_tracer("ctxstream")


def may_trace(headers: Headers) -> bool:
    """With no SDK, a span could only pass on the sender's trace. Even that kind costs a tenth of a turn."""
    if _has_sdk(time.monotonic() // 1):
        return True
    return bool(headers) and not propagate.get_global_textmap().fields.isdisjoint(name.lower() for name, _ in headers)


@contextmanager
def span(name: str, kind: SpanKind, attributes: Attributes, parent: Context | None = None) -> Iterator[Span]:
    """Open a span for the block. An exception shows only by its code or type, since its text may quote a chat."""
    with _tracer.start_as_current_span(
        name, parent, kind, _known(attributes), record_exception=False, set_status_on_exception=False
    ) as started:
        try:
            yield started
        except Exception as error:
            fail(code if isinstance(code := getattr(error, "code", None), str) else type(error).__name__)
            raise


def sending(topic: str, session_id: str, turn_id: str, headers: Headers) -> AbstractContextManager[Span]:
    """Open the span of sending a turn. Its parent is a trace in `headers`, or else the caller's current span."""
    attributes = _messaging("send", topic, session_id) | {"messaging.message.id": turn_id}
    return span(f"send {topic}", SpanKind.PRODUCER, attributes, trace_in(headers, get_current()))


def processing(
    topic: str, group: str, record: Record, session_id: str, turn_id: str | None = None
) -> AbstractContextManager[Span]:
    """Open the span of the work on one record, as a child of its sender's."""
    attributes = _messaging("process", topic, session_id) | {
        "messaging.consumer.group.name": group,
        "messaging.destination.partition.id": str(record.partition),
        "messaging.kafka.offset": record.offset,
        "messaging.message.id": turn_id,
    }
    return span(f"process {topic}", SpanKind.CONSUMER, attributes, trace_in(record.headers, Context()))


def stepping(names: Names, record: Record, event: "Event") -> AbstractContextManager[Span]:
    """A turn's span describes its record on `turns`, which its sender knows, and not the copy in the session log."""
    if hasattr(event, "source") and hasattr(event, "turn_id"):
        return processing(names.turns, names.process_group, event.source, event.session_id, event.turn_id)
    return processing(names.session_log, names.process_group, record, event.session_id)


def calling_model(provider: str, model: str | None, host: str | None) -> AbstractContextManager[Span]:
    operation = "generate_content" if provider == "gemini" else "chat"
    attributes = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": "gcp.gemini" if provider == "gemini" else provider,
        "gen_ai.request.model": model,
        "server.address": host,
    }
    return span(f"{operation} {model}" if model else operation, SpanKind.CLIENT, attributes)


def annotate(attributes: Attributes) -> None:
    trace.get_current_span().set_attributes(_known(attributes))


def annotate_step(outputs: "Outputs") -> None:
    annotate({"ctxstream.session.ended": outputs.ended, "ctxstream.summary.wait_ms": outputs.summary_wait_ms})
    if reply := outputs.reply:
        profile, pipeline = outputs.variant
        annotate({"ctxstream.status": reply.status, "ctxstream.profile": profile, "ctxstream.pipeline": pipeline})
        if reply.error_code:
            fail(reply.error_code)
    if outputs.failure:
        annotate({"ctxstream.failed_processor": outputs.failure.processor})
    if result := outputs.result:
        annotate({"gen_ai.conversation.compacted": result.tokens.context < result.tokens.history or None})
        annotate({f"ctxstream.tokens.{name}": count for name, count in result.tokens._asdict().items()})
        annotate({f"ctxstream.compaction.{action}": times for action, times in result.actions.items()})
        if summary := result.summary:
            annotate({"ctxstream.summary.source": summary.source, "ctxstream.summary.reason": summary.reason})


def fail(code: str) -> None:
    current = trace.get_current_span()
    current.set_attribute("error.type", code)
    current.set_status(StatusCode.ERROR)


def trace_in(headers: Headers, otherwise: Context) -> Context:
    """Return the trace that these headers carry. One that is malformed counts as none."""
    carrier = {name.lower(): value.decode(errors="replace") for name, value in headers if value}
    return propagate.extract(carrier, otherwise)


def with_trace(headers: Headers = ()) -> Headers:
    """Make the headers name the current span in place of an earlier one. They are untouched if they already do."""
    carrier: dict[str, str] = {}
    propagate.inject(carrier)
    fresh = [(name, value.encode()) for name, value in carrier.items()]
    if all(header in headers for header in fresh):
        return headers
    return [*(header for header in headers if header[0].lower() not in carrier), *fresh]


@lru_cache(maxsize=1)
def _has_sdk(_second: float) -> bool:
    """The answer is kept for a second, since OpenTelemetry looks in the environment each time."""
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


def _messaging(operation: str, topic: str, session_id: str) -> dict[str, AttributeValue | None]:
    return {
        "messaging.system": "kafka",
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": topic,
        "messaging.kafka.message.key": session_id,
        "gen_ai.conversation.id": session_id,
    }


def _known(attributes: Attributes) -> dict[str, AttributeValue]:
    return {name: value for name, value in attributes.items() if value is not None}
