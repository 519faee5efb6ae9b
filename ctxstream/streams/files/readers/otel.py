"""Spans that follow OpenTelemetry's GenAI conventions: flat, or as OTLP JSON."""

from collections.abc import Iterator
from typing import Any

from ctxstream.streams.files.readers import otel_legacy
from ctxstream.streams.files.readers.base import Call, JsonObject, Malformed, Reader, first_of, parsed
from ctxstream.streams.files.readers.shapes import milliseconds, system_messages, usage_of

_LISTS = (
    *("resourceSpans", "resource_spans", "batches", "scopeSpans", "scope_spans", "spans"),
    *("resourceLogs", "scopeLogs", "logRecords"),
)
_OF_AGENTS = ("invoke_agent", "create_agent", "invoke_workflow", "execute_event_loop_cycle")
_DETAILS_EVENT = "gen_ai.client.inference.operation.details"


class Otel(Reader):
    """Each span, or log record, that holds a model's input is a call."""

    name, label = "otel", "OpenTelemetry GenAI spans"

    @staticmethod
    def recognizes(value: JsonObject) -> bool:
        """A span, or a list of them."""
        is_span = "attributes" in value and not {"trace_id", "traceId", "context", "span_id"}.isdisjoint(value)
        return is_span or isinstance(first_of(value, *_LISTS), list)

    def split(self, value: JsonObject) -> Iterator[JsonObject]:
        """OTLP nests spans in scopes, and scopes in resources."""
        if isinstance(members := first_of(value, *_LISTS), list):
            for member in members:
                yield from self.split(member)
        else:
            yield value

    def read(self, value: JsonObject) -> Iterator[Call]:
        """The messages may be in a span's attributes or in its events."""
        found = _attributes(value)
        events = [(one.get("name"), _attributes(one)) for one in first_of(value, "events", "span_events") or ()]
        for name, details in events:
            found |= details if name == _DETAILS_EVENT else {}
        messages, answer = _list_in(found, "gen_ai.input.messages"), _list_in(found, "gen_ai.output.messages")
        if not messages:
            messages, answer = otel_legacy.read(found, events)
        operation = found.get("gen_ai.operation.name")
        if not messages or operation in ("execute_tool", "embeddings"):
            self.skipped["span without a model's input"] += 1
            return
        yield Call(
            [*system_messages(parsed(found.get("gen_ai.system_instructions"))), *messages],
            answer[:1],  # Any others are further choices.
            tools_in_attributes(found),
            usage_of(
                first_of(found, "gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens"),
                first_of(found, "gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens"),
            ),
            milliseconds(first_of(value, "start_time", "startTime", "startTimeUnixNano", "timeUnixNano", "timestamp")),
            first_of(found, "gen_ai.conversation.id", "session.id") or None,
            trace=first_of(value, "trace_id", "traceId") or (value.get("context") or {}).get("trace_id"),
            is_outer=operation in _OF_AGENTS or str(value.get("name")).startswith(_OF_AGENTS),
            model=found.get("gen_ai.request.model"),
            line=self.line,
        )


def tools_in_attributes(attributes: JsonObject) -> list[Any]:
    """A span's tool definitions, each in whatever shape the tracer recorded."""
    return _functions(_list_in(attributes, "gen_ai.tool.definitions") or _list_in(attributes, "ai.prompt.tools"))


def _list_in(attributes: JsonObject, name: str) -> list[Any]:
    if not isinstance(value := parsed(attributes.get(name)) or [], list):
        raise Malformed(f"{name} is not a JSON list; a limit on the length of attributes may have cut it")
    return value


def _attributes(holder: JsonObject) -> JsonObject:
    attributes = holder.get("attributes") or {}
    return _pairs(attributes) if isinstance(attributes, list) else dict(attributes)


def _pairs(pairs: list[JsonObject]) -> JsonObject:
    return {pair["key"]: _any_value(pair.get("value")) for pair in pairs}


def _any_value(value: Any) -> Any:
    """OTLP wraps each value in an object that names its type."""
    match value:
        case {"kvlistValue": inner}:
            return _pairs(inner.get("values", []))
        case {"arrayValue": inner}:
            return list(map(_any_value, inner.get("values", [])))
        case {"intValue": number}:
            return int(number)
        case dict():
            return next(iter(value.values()), None)
    return value


def _functions(definitions: Any) -> list[JsonObject]:
    """The conventions' own definitions are flat. Tracers also record each API's."""
    return [
        {
            "type": "function",
            "function": {name: one[name] for name in ("name", "description", "parameters") if name in one},
        }
        if one.get("type") == "function" and "function" not in one
        else one
        for one in map(parsed, definitions or ())
    ]
