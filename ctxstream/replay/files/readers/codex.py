"""Read Codex's rollout files, from `~/.codex/sessions`. They hold items of OpenAI's Responses API."""

from collections.abc import Iterator
from typing import Any

from ctxstream.processors.formats.reading.fields import as_text
from ctxstream.replay.files.readers.base import Chat, FileReader, JsonObject, LoggedCall
from ctxstream.replay.files.readers.shapes import dated, system_messages

_NOT_SENT = ("ghost_snapshot", "compaction", "compaction_summary", "compaction_trigger", "context_compaction", "other")


class Codex(FileReader):
    """Events only repeat the items for the screen. Codex's own compaction is passed over, as the file has it all."""

    name, label, owns_file = "codex", "Codex rollouts", True

    def start(self) -> None:
        self._chat = Chat(line=self.line)
        self._forked_from: Any = None

    def read(self, value: JsonObject) -> Iterator[Chat | LoggedCall]:
        """An entry has a `payload`, except in the older layout, whose items are bare."""
        chat, messages = self._chat, self._chat.messages
        match value:
            case {"type": "session_meta", "payload": dict(about)} | ({"id": _, "instructions": _} as about):
                if about.get("id") not in (chat.name, self._forked_from):  # A fork repeats its parent's.
                    yield from self.restart()
                    prompt = system_messages(about.get("base_instructions") or about.get("instructions"))
                    self._chat = Chat(about.get("id"), prompt, _tools(about.get("dynamic_tools")), line=self.line)
                    self._forked_from = about.get("forked_from_id")
            case {"type": "turn_context", "payload": {"model": model}}:
                chat.model = model
            case {"type": "response_item", "payload": dict(item)} if item["type"] not in _NOT_SENT:
                messages.append(dated(_as_sent(item), value.get("timestamp")))
            case {"type": str(kind)} if "payload" not in value and kind not in _NOT_SENT:
                messages.append(_as_sent(value))
            case {"payload": {"type": "thread_rolled_back", "num_turns": int(turns)}} if turns > 0:
                questions = [index for index, message in enumerate(messages) if message.get("role") == "user"]
                start = min(questions[-turns:], default=len(messages))
                self.skipped["abandoned message"] += len(messages) - start
                del messages[start:]
                chat.turn_fields = {index: fields for index, fields in chat.turn_fields.items() if index < start}
            case {"payload": {"type": "token_count", "info": {"last_token_usage": dict(usage)}}} if messages:
                # It covers tools that the file lacks, so it must not correct any count.
                chat.turn_fields[len(messages) - 1] = {"metadata": {"usage": usage}}
            case _:
                self.skipped["entry that is no message"] += 1

    def rest(self) -> Iterator[Chat]:
        for index, message in enumerate(self._chat.messages):
            if "role" not in message:  # Alone in a turn, an item of a new type shows no format.
                self._chat.turn_fields.setdefault(index, {})["format"] = "openai_responses"
        if self._chat.messages:
            yield self._chat


def _tools(recorded: Any) -> list[JsonObject]:
    """Only the tools that a client added are recorded, alone or in groups."""
    match recorded:
        case {"name": name, "inputSchema": schema}:
            function = {"name": name, "description": recorded.get("description", ""), "parameters": schema}
            return [{"type": "function", "function": function}]
        case list(tools) | {"tools": list(tools)}:
            return [tool for one in tools for tool in _tools(one)]
    return []


def _as_sent(recorded: JsonObject) -> JsonObject:
    """Drop Codex's own bookkeeping, and turn its variants of an item into the API's."""
    item = {name: one for name, one in recorded.items() if one is not None and "metadata" not in name}
    match item:
        case {"type": "local_shell_call", "call_id": call_id, "action": action}:
            return {"type": "function_call", "call_id": call_id, "name": "local_shell", "arguments": as_text(action)}
        case {"type": "agent_message", "content": parts}:  # From another agent.
            texts = [{"type": "input_text", "text": one.get("text") or "(encrypted)"} for one in parts]
            return {"type": "message", "role": "user", "content": texts}
        case {"output": {"type": _} as part}:
            item["output"] = [part]
        case {"output": dict(output)}:
            item["output"] = as_text(output.get("content", output))
    for name in ("content", "output"):
        if isinstance(item.get(name), list):
            parts = ({field: one for field, one in part.items() if one is not None} for part in item[name])
            item[name] = [one for one in parts if not _is_empty_image(one)]
    return item


def _is_empty_image(part: JsonObject) -> bool:
    return part.get("type") == "input_image" and not (part.get("image_url") or part.get("file_id"))
