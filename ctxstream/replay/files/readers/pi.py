"""Read the sessions of the coding agent pi, from `~/.pi/agent/sessions`."""

from collections.abc import Iterable, Iterator
from typing import Any

from ctxstream.replay.files.readers.base import Chat, FileReader, JsonObject, LoggedCall, path_to
from ctxstream.replay.files.readers.pieces import Call, Piece, Thought, ToolOutput, attachment, messages_of
from ctxstream.replay.files.readers.shapes import blocks_of


class Pi(FileReader):
    """Entries form a tree, of which the latest branch is read. The agent's own compaction is passed over."""

    name, label, owns_file = "pi", "pi sessions", True

    def start(self) -> None:
        self._chat = Chat()
        self._parents: dict[Any, Any] = {}
        self._messages: dict[Any, list[JsonObject]] = {}

    def read(self, value: JsonObject) -> Iterator[Chat | LoggedCall]:
        if value["type"] == "session":
            yield from self.restart()
            self._chat = Chat(value.get("id"), line=self.line)
            return
        key, parent = value.get("id", len(self._parents)), value.get("parentId", "")
        if parent is not None and parent not in self._parents:  # Version 1 names no parents, and a line may be damaged.
            parent = next(reversed(self._parents), None)
        self._parents[key] = parent
        message = value["message"] if value["type"] == "message" else value | {"role": value["type"]}
        at = value.get("timestamp") or message.get("timestamp")
        self._messages[key] = list(messages_of(*_role_and_pieces(message), at))
        self.skipped["entry that is no message"] += not self._messages[key]
        self._chat.model = message.get("model") or self._chat.model

    def rest(self) -> Iterator[Chat]:
        for key in path_to(next(reversed(self._parents), None), self._parents):
            self._chat.messages += self._messages.pop(key, ())
        self.skipped["abandoned message"] += sum(map(len, self._messages.values()))
        if self._parents:
            yield self._chat


def _role_and_pieces(message: JsonObject) -> tuple[str, Iterable[Piece]]:
    blocks = blocks_of(message.get("content") or [])
    match message["role"]:
        case "user" | "custom" | "hookMessage" | "custom_message":
            return "user", map(_content, blocks)
        case "assistant" if message.get("stopReason") not in ("error", "aborted"):  # pi does not send these again.
            return "assistant", (_piece(block, message.get("api") == "anthropic-messages") for block in blocks)
        case "toolResult":
            return "tool", [ToolOutput(message["toolCallId"], map(_content, blocks), bool(message.get("isError")))]
        case "bashExecution" if not message.get("excludeFromContext"):
            status = message.get("exitCode") and f"Exit status {message['exitCode']}"
            return "user", [f"$ {message['command']}", message.get("output"), status]
        case "branch_summary" | "branchSummary":
            return "user", ["Summary of a branch that was left:", message["summary"]]
    return "user", ()


def _piece(block: JsonObject, is_claude: bool) -> Piece:
    match block:
        case {"type": "toolCall"}:
            return Call(block["id"], block["name"], block.get("arguments"))
        case {"type": "thinking", "redacted": True}:
            return {"type": "redacted_thinking", "data": block["thinkingSignature"]}
        case {"type": "thinking"}:
            return Thought(block["thinking"], block.get("thinkingSignature") if is_claude else None)
    return _content(block)


def _content(block: JsonObject) -> str | JsonObject | None:
    if block["type"] == "image":
        return attachment(f"data:{block['mimeType']};base64,{block['data']}", block["mimeType"])
    return block.get("text")
