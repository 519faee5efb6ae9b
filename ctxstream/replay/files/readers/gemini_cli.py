"""Read Gemini CLI's sessions, from `~/.gemini/tmp/PROJECT/chats`: one JSON document, or a log of changes."""

import re
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from ctxstream.processors.formats.reading.fields import as_text
from ctxstream.replay.files.readers.base import Chat, FileReader, JsonObject, LoggedCall
from ctxstream.replay.files.readers.pieces import Call, Piece, ToolOutput, attachment, messages_of
from ctxstream.replay.files.readers.shapes import first_of

_COMMAND = re.compile(r"\s*/[\w:-]+(\s|$)")


class GeminiCli(FileReader):
    """In the log, a message is written again each time that it grows. The CLI's own compaction is passed over."""

    name, label, owns_file = "gemini-cli", "Gemini CLI sessions", True

    def start(self) -> None:
        self._chat = Chat()
        self._records: dict[Any, JsonObject] = {}

    def read(self, value: JsonObject) -> Iterator[Chat | LoggedCall]:
        match value:
            case {"sessionId": name, "projectHash": _}:
                if name != self._chat.name:
                    yield from self.restart()
                    self._chat = Chat(name, line=self.line)
                self._records |= _by_id(value.get("messages") or [])
            case {"$rewindTo": first_undone}:
                kept = dict(takewhile(lambda item: item[0] != first_undone, self._records.items()))
                self.skipped["abandoned message"] += len(self._records) - len(kept)
                self._records = kept
            case {"$set": {"messages": list(records)}} if not (self._records and any(map(_is_summary, records))):
                self._records = _by_id(records)
            case {"type": _, "id": key} if not (self._records and _is_summary(value)):
                self._records[key] = value
            case _:
                self.skipped["entry that is no message"] += 1

    def rest(self) -> Iterator[Chat]:
        chat, answered = self._chat, set[str]()
        for record in self._records.values():
            parts = _parts(record.get("content"))
            is_command = record["type"] == "user" and parts and _COMMAND.match(parts[0].get("text", ""))
            if is_command or record["type"] not in ("user", "gemini"):
                self.skipped["entry that is no message"] += 1
                continue
            self.skipped["reasoning summary"] += len(record.get("thoughts") or ())
            if record["type"] == "user":  # Newer versions repeat the results here.
                parts = [part for part in parts if part.get("functionResponse", {}).get("id") not in answered]
            else:
                answered = {call["id"] for call in record.get("toolCalls") or () if call.get("result") and "id" in call}
            role = "user" if record["type"] == "user" else "assistant"
            chat.messages += messages_of(role, _pieces(record, parts), record.get("timestamp"))
            chat.model = record.get("model") or chat.model
        if chat.name is not None:
            yield chat


def _by_id(records: list[JsonObject]) -> dict[Any, JsonObject]:
    return {record.get("id", index): record for index, record in enumerate(records)}


def _is_summary(record: JsonObject) -> bool:
    return any(part.get("text", "").lstrip().startswith("<state_snapshot>") for part in _parts(record.get("content")))


def _parts(content: Any) -> list[JsonObject]:
    parts = content if isinstance(content, list) else [content]
    return [{"text": part} if isinstance(part, str) else part for part in parts if part]


def _pieces(record: JsonObject, parts: list[JsonObject]) -> Iterator[Piece]:
    calls = record.get("toolCalls") or ()
    for part in parts:
        if response := part.get("functionResponse"):
            yield _result(response.get("id") or "", [part], {})
        elif (call := part.get("functionCall")) and not calls:
            yield Call(call.get("id") or "", call["name"], call.get("args"))
        elif not part.get("thought"):
            yield _content(part)
    for index, call in enumerate(calls):
        call_id = call.get("id") or f"{record.get('id')}_{index}"
        yield Call(call_id, call["name"], call.get("args"), is_parallel=True)
        if call.get("result"):
            yield _result(call_id, _parts(call["result"]), call)


def _result(call_id: str, parts: list[JsonObject], call: JsonObject) -> ToolOutput:
    content: list[str | JsonObject | None] = []
    failed = call.get("status") in ("error", "cancelled")
    for part in parts:
        if response := part.get("functionResponse"):
            body = response.get("response") or {}
            text = first_of(body, "output", "error") if len(body) == 1 else None
            content += [as_text(body if text is None else text), *map(_content, response.get("parts") or ())]
            failed = failed or bool(body.get("error"))
        content.append(_content(part))
    return ToolOutput(call_id, content, failed, call.get("timestamp"))


def _content(part: JsonObject) -> str | JsonObject | None:
    match part:
        case {"inlineData": {"mimeType": media_type, "data": data}}:
            return attachment(f"data:{media_type};base64,{data}", media_type)
        case {"fileData": dict(file)}:
            return attachment(file.get("fileUri"), file.get("mimeType"))
    return part.get("text")
