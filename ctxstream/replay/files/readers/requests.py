"""Read request bodies of the five targets: bare, beside their responses, or in a batch or a fine-tuning file."""

from collections.abc import Iterator
from typing import Any

from ctxstream.processors.formats.reading.fields import lookup
from ctxstream.replay.files.readers import shapes
from ctxstream.replay.files.readers.base import Chat, FileReader, JsonObject, LoggedCall
from ctxstream.replay.files.readers.shapes import first_of, parsed

_TIMES = ("timestamp", "created_at", "created", "time", "startTime")


class Requests(FileReader):
    """Each request is a call, unless it has a name of its own and ends with an answer: that is a conversation."""

    name, label = "requests", "model API requests"

    def read(self, value: JsonObject) -> Iterator[Chat | LoggedCall]:
        """From a preference pair, the preferred answer is taken."""
        body = shapes.request_body(value)
        if "embedding" in f"{value.get('url')} {body.get('model')}" or not (messages := shapes.history_of(body)):
            self.skipped["entry that is no chat request"] += 1
            return
        name = first_of(value, "custom_id", "id", "key", "recordId")
        session = first_of(value, "session_id", "conversation_id")
        model = first_of(body, "model", "modelId") or value.get("modelId")
        if name is not None and session is None and lookup(messages[-1], "role") in ("assistant", "model"):
            yield Chat(name, messages, shapes.tools_of(body), model)
            return
        response = self._response(value)
        about = response if isinstance(response, dict) else {}
        # The Responses API may keep a conversation itself. Each call then holds only what is new.
        stored = body.get("conversation") if "input" in body else None
        stored = stored.get("id") if isinstance(stored, dict) else stored
        yield LoggedCall(
            messages,
            shapes.answer_in(response),
            shapes.tools_of(body),
            first_of(about, "usage", "usageMetadata", "usage_metadata"),
            shapes.milliseconds(first_of(value, *_TIMES) or first_of(about, *_TIMES)),
            session or stored,
            name,
            trace=about.get("id") or self.line if stored else None,
            is_outer=bool(stored),
            response_id=about.get("id"),
            follows=body.get("previous_response_id"),
            model=model,
        )

    def _response(self, value: JsonObject) -> Any:
        """A stream of events is left out, since the next call's history has that answer whole."""
        response = parsed(first_of(value, "response", "preferred_output", "modelOutput", "output"))
        if isinstance(response, dict):
            response = parsed(first_of(response, "body", "outputBodyJson")) or response
        if _is_stream(response):
            self.skipped["answer logged as a stream"] += 1
            return None
        return response


def _is_stream(response: Any) -> bool:
    match response[0] if response and isinstance(response, list) else None:
        case {"choices": _} | {"candidates": _} | {"messageStart": _} | {"type": "message_start" | "response.created"}:
            return True
    return isinstance(response, str) and response.lstrip().startswith(("data: {", "event: "))
