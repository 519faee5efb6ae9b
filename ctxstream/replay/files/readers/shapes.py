"""Read the parts that several formats or their marks share, such as a request's body, a response, a row or a time."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from ctxstream.processors.formats.reading.fields import as_text, lookup
from ctxstream.processors.messages.json_text import JsonError, loads
from ctxstream.processors.messages.message import arguments_text
from ctxstream.replay.files.entries import CsvRow, is_message
from ctxstream.replay.files.own_format import session_id_of
from ctxstream.replay.files.readers.base import JsonObject

ROLES = {
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot", "chatbot", "ai", "agent"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
    **dict.fromkeys(("human", "customer"), "user"),
}
"""Data sets call the roles by these names too."""
SPAN_LISTS = (
    *("resourceSpans", "resource_spans", "batches", "scopeSpans", "scope_spans", "spans"),
    *("resourceLogs", "scopeLogs", "logRecords"),
)
"""OTLP nests spans in scopes, and scopes in resources."""
_SYSTEM = ("system", "instructions", "systemInstruction", "system_instruction")
_ENVELOPES = ("body", "params", "request", "modelInput", "inputBodyJson")
_COLUMNS = {
    "conversation": [
        *("conversation_id", "conv_id", "convo_id", "chat_id", "thread_id", "dialog_id", "dialogue_id", "session_id"),
        *("conversation", "conv", "convo", "chat", "thread", "dialog", "dialogue", "session"),
    ],
    "role": ["role", "message_role", "author_role", "sender_type", "sender", "speaker", "author", "from"],
    "content": ["content", "message_content", "text", "message_text", "message", "body", "utterance"],
    "time": ["created_at", "timestamp", "sent_at", "create_time", "created", "datetime"],
    "position": ["position", "message_index", "turn_index", "sequence", "seq", "turn"],
    "tool_calls": ["tool_calls"],
    "tool_call_id": ["tool_call_id"],
}
"""These are the names that each column of a table may have. An earlier one is preferred."""


def first_of(fields: Mapping[str, Any], *names: str) -> Any:
    return next((value for value in map(fields.get, names) if value is not None), None)


def parsed(value: Any) -> Any:
    """Parse JSON text, however many times it was encoded. Other text is returned as it is."""
    with suppress(JsonError):
        while isinstance(value, str) and value.lstrip().startswith(("{", "[", '"')):
            value = loads(value)
    return value


def dated(message: Any, at: Any) -> Any:
    is_undated = isinstance(message, dict) and "created_at" not in message
    return message | {"created_at": at} if is_undated and at is not None else message


def blocks_of(content: str | list[JsonObject]) -> list[JsonObject]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def request_body(value: JsonObject) -> JsonObject:
    """Unwrap a request from whatever a batch file or a log has put around it."""
    inner = None if "messages" in value else parsed(first_of(value, *_ENVELOPES) or value.get("input"))
    if isinstance(inner, dict) and inner.keys() & {"messages", "contents", "input", *_ENVELOPES}:
        return request_body(inner)
    return value


def history_of(body: JsonObject) -> list[Any]:
    """Return the messages of any target's request, with its system prompt first. Other requests have none."""
    messages = first_of(body, "messages", "contents", "input", "prompt")
    if isinstance(messages, str | dict):
        messages = [messages]
    if not isinstance(messages, list) or not messages:
        return []
    messages = [{"role": "user", "content": one} if isinstance(one, str) else one for one in messages]
    if "contents" in body:  # Gemini lets a single turn go without its role.
        messages = [{"role": "user", **one} for one in messages]
    config = body["config"] if isinstance(body.get("config"), dict) else {}
    return [*system_messages(first_of(body, *_SYSTEM) or first_of(config, *_SYSTEM)), *messages]


def system_messages(system: Any) -> list[JsonObject]:
    """Turn a system prompt, given as text or as any API's blocks, into a list of one message or none."""
    if isinstance(system, dict):
        system = system.get("parts") or [system]
    if isinstance(system, list):
        blocks = [{"text": block} if isinstance(block, str) else block for block in system]
        texts = [(first_of(block, "text", "content"), block.get("cache_control")) for block in blocks]
        system = [
            {"type": "text", "text": text} | ({"cache_control": mark} if mark else {}) for text, mark in texts if text
        ]
    return [{"role": "system", "content": system}] if system else []


def tools_of(body: JsonObject) -> Any:
    if functions := body.get("functions"):
        return [{"type": "function", "function": function} for function in functions]
    return body.get("tools") or lookup(body, "config.tools") or lookup(body, "toolConfig.tools")


def answer_in(response: Any) -> list[Any]:
    """Find the messages in any target's response, or in whatever a tracer recorded as a call's output."""
    match response:
        case None | "" | [] | {"error": dict() | str()}:
            return []
        case {"choices": [{"message": dict(message)}, *_]} | {"output": {"message": dict(message)}}:
            return [message]
        case {"candidates": [{"content": dict(message)}, *_]} | {"content": {"parts": _} as message}:
            return [message]
        case {"output": list(items)}:
            return items
        case {"type": "message", "role": role, "content": content, "usage": _}:
            return [{"role": role, "content": content}]
        case dict() if is_message(response):
            return [response]
        case [{"type": "text", "text": _} | {"type": "thinking" | "tool_use"}, *_]:
            return [{"role": "assistant", "content": response}]
        case list() if all(map(is_message, response)):
            return response
        case [{"toolCallId": _}, *_]:
            return [{"role": "assistant", "content": None, "tool_calls": list(map(chat_call, response))}]
    return [{"role": "assistant", "content": as_text(response)}]


def usage_of(input_tokens: Any, output_tokens: Any) -> JsonObject | None:
    return {"input_tokens": int(input_tokens), "output_tokens": int(output_tokens or 0)} if input_tokens else None


def tool_call(call_id: str | None, name: str, arguments: Any) -> JsonObject:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments_text(arguments)}}


def chat_call(call: JsonObject) -> JsonObject:
    """Bring a call in Vercel's or LangChain's format into OpenAI's chat format."""
    if "function" in call or "custom" in call:
        return call
    name = call.get("toolName") or call["name"]
    return tool_call(first_of(call, "toolCallId", "id"), name, first_of(call, "input", "args", "arguments"))


def milliseconds(time: Any) -> int | None:
    """Read ISO 8601, or epoch seconds, milliseconds, microseconds or nanoseconds. Anything else gives None."""
    try:
        if isinstance(time, str) and not time.isdecimal():
            moment = datetime.fromisoformat(time)
            return round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000)
        number = float(time) * 1000
        return next((int(number / unit) for unit in (1, 1e3, 1e6, 1e9) if 0 < number / unit < 1e14), None)
    except (TypeError, ValueError, OverflowError):
        return None


def is_table(value: JsonObject) -> bool:
    """Tell whether this is a table's row, or a list of rows that has no id and names several conversations."""
    if isinstance(rows := value.get("messages"), list):
        if session_id_of(value) or not (rows and isinstance(rows[0], dict) and is_table(rows[0])):
            return False
        return len({str(cells_of(row).get("conversation")) for row in rows if isinstance(row, dict)}) > 1
    cells = {} if isinstance(value.get("message"), dict) else cells_of(value)
    is_placed = isinstance(value, CsvRow) or type(cells.get("conversation")) in (str, int)
    return is_placed and isinstance(cells.get("role"), str)


def cells_of(row: JsonObject) -> JsonObject:
    """Return the cells of a table's row that are not empty, under our own names for their columns."""
    header = _header(row.names if isinstance(row, CsvRow) else tuple(row))
    return {column: row[name] for name, column in header.items() if row.get(name) not in (None, "")}


@lru_cache(maxsize=64)
def _header(names: tuple[str, ...]) -> dict[str, str]:
    given = {re.sub(r"[\W_]", "", name).lower().replace("uuid", "id"): name for name in names}
    found = {column: first_of(given, *(one.replace("_", "") for one in _COLUMNS[column])) for column in _COLUMNS}
    return {name: column for column, name in found.items() if name}
