"""Read spans that follow OpenTelemetry's GenAI conventions, old or new, or OpenInference's, flat or as OTLP JSON."""

from collections.abc import Iterator
from typing import Any

from ctxstream.processors.formats.reading.fields import as_text
from ctxstream.replay.files.readers import shapes
from ctxstream.replay.files.readers.base import FileReader, JsonObject, LoggedCall, Malformed
from ctxstream.replay.files.readers.shapes import first_of, parsed

_OF_AGENTS = ("invoke_agent", "create_agent", "invoke_workflow", "execute_event_loop_cycle")
_ROLE_OF_EVENT = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}
_CHOICE_EVENT, _DETAILS_EVENT = "gen_ai.choice", "gen_ai.client.inference.operation.details"
_TIMES = ("start_time", "startTime", "startTimeUnixNano", "timeUnixNano", "timestamp")
_TIMES_OBSERVED = ("observedTimeUnixNano", "observed_timestamp")
_INPUT_TOKENS = ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt")
_OUTPUT_TOKENS = ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens", "llm.token_count.completion")
_MAX_OPEN_SPANS = 1000


class Otel(FileReader):
    """Each span, or log record, that holds a model's input is a call. So are one span's records of a message each."""

    name, label = "otel", "OpenTelemetry GenAI spans"
    batches = shapes.SPAN_LISTS

    def start(self) -> None:
        self._open_spans: dict[Any, JsonObject] = {}

    def read(self, value: JsonObject) -> Iterator[LoggedCall]:
        """Log records of a message each become the events of their span, which is complete with its answer."""
        event = first_of(value, "eventName", "event_name") or _attributes(value).get("event.name")
        if event not in (*_ROLE_OF_EVENT, _CHOICE_EVENT):
            yield from self._calls(value)
            return
        span_id = first_of(value, "spanId", "span_id")
        span = self._open_spans.setdefault(span_id, value | {"events": []})
        body = parsed(_any_value(value.get("body")) if "spanId" in value else value.get("body"))
        span["events"].append({"name": event, "attributes": body})
        if event == _CHOICE_EVENT:
            yield from self._calls(self._open_spans.pop(span_id))
        elif len(self._open_spans) > _MAX_OPEN_SPANS:
            yield from self._calls(self._open_spans.pop(next(iter(self._open_spans))))

    def rest(self) -> Iterator[LoggedCall]:
        return (call for span in self._open_spans.values() for call in self._calls(span))

    def _calls(self, value: JsonObject) -> Iterator[LoggedCall]:
        self.skipped["attribute that the tracer dropped"] += int(value.get("droppedAttributesCount") or 0)
        found = _attributes(value)
        events = [(one.get("name"), _attributes(one)) for one in first_of(value, "events", "span_events") or ()]
        for name, details in events:
            found |= details if name == _DETAILS_EVENT else {}
        messages, answer = _input_and_output(found, events)
        operation = found.get("gen_ai.operation.name")
        if not messages or operation in ("execute_tool", "embeddings"):
            self.skipped["span without a model's input"] += 1
            return
        yield LoggedCall(
            [*shapes.system_messages(parsed(found.get("gen_ai.system_instructions"))), *messages],
            answer[:1],  # Any others are further choices.
            tools_in_attributes(found),
            shapes.usage_of(first_of(found, *_INPUT_TOKENS), first_of(found, *_OUTPUT_TOKENS)),
            shapes.milliseconds(first_of(value, *_TIMES, *_TIMES_OBSERVED)),
            first_of(found, "gen_ai.conversation.id", "session.id") or None,
            trace=first_of(value, "trace_id", "traceId") or (value.get("context") or {}).get("trace_id"),
            is_outer=operation in _OF_AGENTS or str(value.get("name")).startswith(_OF_AGENTS),
            model=first_of(found, "gen_ai.request.model", "llm.model_name"),
        )


def tools_in_attributes(attributes: JsonObject) -> list[JsonObject]:
    """Return a span's tool definitions. The conventions' own are flat, and tracers also record each API's."""
    definitions = (
        _list_in(attributes, "gen_ai.tool.definitions")
        or _list_in(attributes, "ai.prompt.tools")
        or [{"type": "function", **one} for one in _numbered(attributes, "llm.request.functions.")]
        or [one["tool.json_schema"] for one in _numbered(attributes, "llm.tools.")]
    )
    return [_nested(one) for one in map(parsed, definitions)]


def _nested(tool: JsonObject) -> JsonObject:
    if tool.get("type") != "function" or "function" in tool:
        return tool
    function: JsonObject = {name: tool[name] for name in ("name", "description") if name in tool}
    if schema := first_of(tool, "parameters", "inputSchema"):
        function["parameters"] = parsed(schema)
    return {"type": "function", "function": function}


def _input_and_output(attributes: JsonObject, events: list[tuple[Any, JsonObject]]) -> tuple[list[Any], list[Any]]:
    """Try today's conventions, then an event for each message, numbered attributes, and one attribute for all."""
    if messages := _list_in(attributes, "gen_ai.input.messages"):
        return messages, _list_in(attributes, "gen_ai.output.messages")
    if messages := [_message(fields, _ROLE_OF_EVENT[name]) for name, fields in events if name in _ROLE_OF_EVENT]:
        return messages, [_choice(fields) for name, fields in events if name == _CHOICE_EVENT]
    if messages := [_message(one, "user") for one in _numbered(attributes, "gen_ai.prompt.")]:
        return messages, [_message(one, "assistant") for one in _numbered(attributes, "gen_ai.completion.")]
    for _, fields in events:
        attributes = attributes | fields
    prompt = parsed(first_of(attributes, "gen_ai.prompt", "ai.prompt.messages"))
    if messages := shapes.history_of(prompt if isinstance(prompt, dict) else {"messages": prompt}):
        completion = first_of(attributes, "gen_ai.completion", "ai.response.toolCalls", "ai.response.text")
        return messages, shapes.answer_in(parsed(completion))
    given, answer = (_numbered(attributes, f"llm.{way}_messages.") for way in ("input", "output"))
    return list(map(_openinference_message, given)), list(map(_openinference_message, answer))


def _choice(fields: JsonObject) -> JsonObject:
    said = parsed(fields.get("message"))
    return _message(said if isinstance(said, dict) else {"content": fields.get("message"), **fields}, "assistant")


def _message(fields: JsonObject, role: str) -> JsonObject:
    role, content = fields.get("role") or role, fields.get("content")
    match blocks := parsed(content):
        case [{"toolResult": _}, *_]:
            return {"role": "user", "content": blocks}
        case [{"text": _} | {"type": _} | {"toolUse": _} | {"reasoningContent": _}, *_] if role != "tool":
            content = blocks
    if role == "tool":
        return {"role": role, "tool_call_id": first_of(fields, "tool_call_id", "id"), "content": as_text(content or "")}
    calls = list(map(shapes.chat_call, parsed(fields.get("tool_calls")) or _numbered(fields, "tool_calls.")))
    return {"role": role, "content": content} | ({"tool_calls": calls} if calls else {})


def _openinference_message(fields: JsonObject) -> JsonObject:
    parts: list[JsonObject] = []
    for part in _numbered(fields, "message.contents."):
        if url := part.get("message_content.image.image.url"):
            parts.append({"type": "image_url", "image_url": {"url": url}})
        elif (text := part.get("message_content.text")) and part.get("message_content.type") != "reasoning":
            parts.append({"type": "text", "text": text})
    message = {"role": fields["message.role"], "content": parts or fields.get("message.content")}
    if call_id := fields.get("message.tool_call_id"):  # For Anthropic's API, a result has the user's role.
        return message | {"role": "tool", "tool_call_id": call_id}
    for call in _numbered(fields, "message.tool_calls."):
        name, arguments = call["tool_call.function.name"], call.get("tool_call.function.arguments")
        message.setdefault("tool_calls", []).append(shapes.tool_call(call.get("tool_call.id"), name, arguments))
    return message


def _numbered(fields: JsonObject, prefix: str) -> list[JsonObject]:
    """Gather `PREFIX0.role`, `PREFIX0.content`, `PREFIX1.role` and so on into a list of objects."""
    items: dict[int, JsonObject] = {}
    for key, value in fields.items():
        number, _, name = key.removeprefix(prefix).partition(".")
        if key.startswith(prefix) and number.isdecimal():
            items.setdefault(int(number), {})[name] = value
    return [items[number] for number in sorted(items)]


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
    return next(iter(value.values()), None) if isinstance(value, dict) else value
