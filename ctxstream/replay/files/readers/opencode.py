"""Read what `opencode export` writes."""

from collections.abc import Iterator
from itertools import groupby, takewhile

from ctxstream.processors.formats.reading.fields import as_text, lookup
from ctxstream.replay.files.readers.base import Chat, FileReader, JsonObject
from ctxstream.replay.files.readers.pieces import Call, Piece, Thought, ToolOutput, attachment, messages_of
from ctxstream.replay.files.readers.shapes import system_messages

_REPEATED_AS_TEXT = ("text/plain", "application/x-directory")


class OpenCode(FileReader):
    """OpenCode's own summaries are left out, and the outputs that it pruned are kept, since the file has them all."""

    name, label = "opencode", "OpenCode export"

    def read(self, value: JsonObject) -> Iterator[Chat]:
        first_undone = lookup(value, "info.revert.messageID") or object()
        records = list(takewhile(lambda record: record["info"].get("id") != first_undone, value["messages"]))
        self.skipped["abandoned message"] += len(value["messages"]) - len(records)
        messages, system, model = list[JsonObject](), None, None
        for record in records:
            about = record["info"]
            if about.get("summary") is True or lookup(about, "error.name") not in (None, "MessageAbortedError"):
                self.skipped["summary or failed answer"] += 1
                continue
            system, model = about.get("system") or system, about.get("modelID") or model
            for _, step in groupby(record["parts"], lambda part: part["type"] == "step-start"):
                pieces = (piece for part in step for piece in _pieces(part))
                messages += messages_of(about["role"], pieces, lookup(about, "time.created"))
        yield Chat(lookup(value, "info.id"), system_messages(system) + messages, model=model)


def _pieces(part: JsonObject) -> Iterator[Piece]:
    match part:
        case {"type": "text"} if not (part.get("ignored") or lookup(part, "metadata.compaction_continue")):
            yield part["text"]
        case {"type": "reasoning"}:
            yield Thought(part["text"], lookup(part, "metadata.anthropic.signature"))
        case {"type": "file"} if part["mime"] not in _REPEATED_AS_TEXT:
            yield _file(part)
        case {"type": "subtask"}:
            yield part["prompt"]
        case {"type": "tool", "callID": call_id, "state": state}:
            yield Call(call_id, part["tool"], state.get("input"), is_parallel=True)
            failed = state["status"] != "completed"
            text = as_text((state.get("error") or "(interrupted)") if failed else state["output"])
            yield ToolOutput(
                call_id, [text, *map(_file, state.get("attachments") or ())], failed, lookup(state, "time.end")
            )


def _file(part: JsonObject) -> str | JsonObject:
    return attachment(part.get("url"), part.get("mime"), part.get("filename"))
