"""These read other tools' files. To add a reader, write its class in this folder and list its mark in `_marked`.

The marks are here so that a reader is imported only once a file needs it.
"""

import pkgutil
from functools import cache
from importlib import import_module
from typing import Any

from ctxstream.replay.files.entries import is_message
from ctxstream.replay.files.readers.base import FileReader, JsonObject, OwnFormat
from ctxstream.replay.files.readers.shapes import SPAN_LISTS, first_of, is_table, request_body

_OF_OLD_CODEX = {"id", "timestamp", "instructions", "git"}
_OF_CLAUDE_CODE = {"sessionId", "leafUuid", "parentUuid", "isSnapshotUpdate"}
_OF_LANGFUSE = {"projectId", "project_id", "htmlPath", "bookmarked"}
_OF_REQUESTS = {"model", "modelId", "system", "functions", "toolConfig", "inferenceConfig", "max_tokens"}


def all_readers() -> dict[str, type[FileReader]]:
    """Import every reader, and return them by the names that `--format` takes, with our own first."""
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
    by_name = {reader.name: reader for reader in FileReader.__subclasses__()}
    return {name: by_name[name] for name in (OwnFormat.name, *sorted(by_name))}


def reader_of(value: Any) -> type[FileReader] | None:
    """Return the reader of the format whose mark an entry's value bears."""
    if isinstance(value, list) and all(isinstance(one, dict) for one in value):
        return _imported("table:Table") if is_table({"messages": value}) else OwnFormat
    return _imported(name) if isinstance(value, dict) and (name := _marked(value)) else None


@cache
def _imported(name: str) -> Any:
    return pkgutil.resolve_name(f"{__name__}.{name}")


def _marked(value: JsonObject) -> str | None:
    """The first mark that fits decides. A table's rows and the entries of agents' logs may look like bare messages."""
    match value:
        case {"type": "session_meta" | "response_item" | "event_msg" | "turn_context" | "compacted", "payload": _}:
            return "codex:Codex"
        case {"id": _, "timestamp": _, "instructions": _} if value.keys() <= _OF_OLD_CODEX:
            return "codex:Codex"
        case {"sessionId": _, "projectHash": _}:
            return "gemini_cli:GeminiCli"
        case {"type": "session", "id": _} if "cwd" in value or "version" in value:
            return "pi:Pi"
        case _ if is_table(value):
            return "table:Table"
        case {"type": str(kind)} if kind.islower() and value.keys() & _OF_CLAUDE_CODE:
            return "claude_code:ClaudeCode"
        case _ if is_message(value):
            return "base:OwnFormat"
        case _ if _is_langfuse(value):
            return "langfuse:Langfuse"
        case {"attributes": _} if value.keys() & {"trace_id", "traceId", "context", "span_id"}:
            return "otel:Otel"
        case _ if isinstance(first_of(value, *SPAN_LISTS), list):
            return "otel:Otel"
        case {"messages": [{"info": dict(), "parts": list()}, *_]} | {"info": {"directory": _}, "messages": []}:
            return "opencode:OpenCode"
        case {"steps": _, "schema_version": str(version)} if version.startswith("ATIF"):
            return "data_sets:Atif"
        case {"trajectory": list(), "history": list()} | {"attempts": [{"trajectory": list()}, *_]}:
            return "data_sets:SweAgent"
        case {"chat": {"history": dict()} | {"messages": list()}} | {"history": {"messages": dict()}}:
            return "chat_apps:OpenWebUi"
        case {"messagesTree": list()} | {"messages": [{"isCreatedByUser": _, "messageId": _}, *_]}:
            return "chat_apps:LibreChat"
        case {"mapping": dict()}:
            return "chat_apps:ChatGpt"
        case {"chat_messages": list()}:
            return "chat_apps:ClaudeAi"
        case {"conversations": [dict(line), *_]} | {"conversation": [dict(line), *_]} | {"items": [dict(line), *_]}:
            if "from" in line or "role" in line:
                return "data_sets:ShareGpt"
    if _is_request(value):
        return "requests:Requests"
    return "base:OwnFormat" if value.keys() & {"messages", "session_id", "recorded"} else None


def _is_langfuse(value: JsonObject) -> bool:
    match value:
        case {"data": [dict(first), *_]} | {"traces": [dict(first), *_]} | {"trace": dict(first)}:
            return _is_langfuse(first) or "observations" in value or {"timestamp", "input"} <= first.keys()
        case {"traceId": _, "startTime": _, "input": _} | {"timestamp": _, "tags": _, "userId": _, "input": _}:
            return True
        case {"observations": list()} | {"type": "GENERATION" | "SPAN" | "EVENT"}:
            return True
    return bool(value.keys() & _OF_LANGFUSE and value.keys() & {"input", "traceId", "trace_id"})


def _is_request(value: JsonObject) -> bool:
    body = request_body(value)
    if "messages" in body:
        return body is not value or bool(body.keys() & _OF_REQUESTS and not body.keys() & {"settings", "qa", "op"})
    is_responses = "input" in body and ("model" in body or "instructions" in body)
    return is_responses or "contents" in body or "custom_id" in value or "preferred_output" in value
