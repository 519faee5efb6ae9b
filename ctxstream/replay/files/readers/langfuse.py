"""Read Langfuse's data: a downloaded trace, a page of its API, or rows of a batch or blob storage export."""

from collections.abc import Iterator

from ctxstream.processors.formats.reading.fields import as_text, lookup
from ctxstream.replay.files.entries import is_message
from ctxstream.replay.files.readers import shapes
from ctxstream.replay.files.readers.base import FileReader, JsonObject, LoggedCall
from ctxstream.replay.files.readers.otel import tools_in_attributes
from ctxstream.replay.files.readers.shapes import first_of, parsed

_AROUND_MODEL_CALLS = ("ai.generateText", "ai.streamText", "ai.generateObject", "ai.streamObject")
_MODELS = ("model", "providedModelName", "provided_model_name")


class Langfuse(FileReader):
    """Each generation is a call. A trace's own input and output count only if it has no generation with an input."""

    name, label = "langfuse", "Langfuse export"

    def split(self, value: JsonObject) -> Iterator[JsonObject]:
        """Give each observation its trace's session. A download lists them twice, once without their input."""
        if isinstance(trace := value.get("trace"), dict):
            value = trace | {"observations": value.get("observations") or trace.get("observations")}
        session = first_of(value, "sessionId", "session_id")
        members = first_of(value, "data", "traces", "observations")
        for member in members if isinstance(members, list) else ():
            if isinstance(member, dict):
                yield from self.split(member | {"sessionId": first_of(member, "sessionId", "session_id") or session})
        yield value

    def read(self, value: JsonObject) -> Iterator[LoggedCall]:
        """Other observations, such as spans and tools, repeat what the generations hold."""
        is_embedding = "embedding" in str(first_of(value, *_MODELS))  # Earlier SDKs record these as generations.
        if is_embedding or parsed(value.get("type", "GENERATION")) != "GENERATION":
            self.skipped["observation that is no generation"] += 1
        elif parsed(value.get("input")):
            yield _call({name: parsed(field) for name, field in value.items()})
        elif "type" in value:
            self.skipped["generation without an input"] += 1


def _call(value: JsonObject) -> LoggedCall:
    given = value["input"]
    body = given if isinstance(given, dict) and not is_message(given) else {"messages": given}
    history = shapes.history_of(body)
    if not history or not all(map(is_message, history)):  # Such as the arguments of a traced function.
        history = [{"role": "user", "content": as_text(given)}]
    tools = shapes.tools_of(body) or [one["content"] for one in history if _is_definition(one)]
    if not tools and isinstance(attributes := parsed(lookup(value, "metadata.attributes")), dict):
        tools = tools_in_attributes(attributes)  # The generation came as a span.
    return LoggedCall(
        [_with_chat_calls(one) for one in history if not _is_definition(one)],
        list(map(_with_chat_calls, shapes.answer_in(value.get("output")))),
        tools,
        _usage(first_of(value, "usageDetails", "usage_details", "usage") or {}),
        shapes.milliseconds(first_of(value, "startTime", "start_time", "timestamp")),
        first_of(value, "sessionId", "session_id") or None,
        trace=first_of(value, "traceId", "trace_id", "id"),
        is_outer="type" not in value or str(value.get("name")).endswith(_AROUND_MODEL_CALLS),
        model=first_of(value, *_MODELS),
    )


def _usage(details: JsonObject) -> JsonObject | None:
    """Langfuse keeps each kind of token apart, as in `input` and `input_cached_tokens`."""
    counts = {name: int(count) for name, count in details.items() if str(count).isdecimal()}
    return shapes.usage_of(*(sum(counts[name] for name in counts if way in name) for way in ("input", "output")))


def _is_definition(message: JsonObject) -> bool:
    """The LangChain integration lists the tools as messages."""
    return message.get("role") == "tool" and isinstance(message.get("content"), dict) and "tool_call_id" not in message


def _with_chat_calls(message: JsonObject) -> JsonObject:
    """The integrations give a message a role, and leave its calls as their frameworks have them."""
    calls = message.get("tool_calls") or lookup(message, "additional_kwargs.tool_calls")
    if "role" not in message or not calls:
        return message
    calls = list(map(shapes.chat_call, calls))
    return {name: one for name, one in message.items() if name != "additional_kwargs"} | {"tool_calls": calls}
