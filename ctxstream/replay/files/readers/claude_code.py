"""Read Claude Code's session files, from `~/.claude/projects`."""

from collections.abc import Iterator
from typing import Any

from ctxstream.processors import CtxstreamError
from ctxstream.replay.files.readers.base import Chat, FileReader, JsonObject, LoggedCall, Malformed, path_to
from ctxstream.replay.files.readers.shapes import blocks_of, dated


class ClaudeCode(FileReader):
    """Entries form trees: one for the session and one for each sub-agent. The latest branch of each is read."""

    name, label, owns_file = "claude-code", "Claude Code sessions", True

    def start(self) -> None:
        self._parents: dict[Any, Any] = {}
        self._roots: dict[Any, Any] = {}
        self._said: dict[Any, dict[Any, JsonObject]] = {}
        """This has each tree's messages, by the id of its root and then by their own."""
        self._latest: dict[bool, Any] = {}
        self._session: Any = None

    def read(self, value: JsonObject) -> Iterator[Chat | LoggedCall]:
        match value:
            case {"attachment": {"type": "queued_command", "prompt": prompt}}:  # Typed while the agent was at work.
                value = value | {"type": "user", "message": {"content": prompt}}
        if "uuid" not in value and "message" not in value:
            self.skipped["entry that is no message"] += 1
            return
        said, is_side, session = self._said_in(value), bool(value.get("isSidechain")), value.get("sessionId")
        parent = value.get("parentUuid") or value.get("logicalParentUuid")
        if parent not in self._parents and not is_side and session != self._session:
            yield from self.restart()
        elif parent not in self._parents and (parent or "parentUuid" not in value):
            parent = self._latest.get(is_side)  # Old files name no parents, and a parent may never have been written.
        key = value.get("uuid") or len(self._parents)
        if key in self._parents:
            self.skipped["repeated entry"] += 1
            return
        self._parents[key], self._roots[key], self._latest[is_side] = parent, self._roots.get(parent, key), key
        self._session = self._session if is_side else session
        self._said.setdefault(self._roots[key], {}).update({key: said} if said else {})

    def rest(self) -> Iterator[Chat]:
        self.skipped["entry that is no message"] += len(self._parents) - sum(map(len, self._said.values()))
        for said in filter(None, self._said.values()):
            yield _chat(self._latest_branch(said))

    def _said_in(self, entry: JsonObject) -> JsonObject | None:
        """Claude Code's own summaries are left out, since all that they stand for is in the file."""
        role, message = entry.get("type"), entry.get("message")
        if role not in ("user", "assistant") or not isinstance(message, dict) or not message.get("content"):
            return None
        if entry.get("isCompactSummary") or entry.get("isApiErrorMessage") or message.get("model") == "<synthetic>":
            return None
        for block in blocks_of(message["content"]):
            if not isinstance(block, dict):
                raise Malformed("message.content: expected text or blocks")
            # Such a tool also links its entries otherwise, so that its calls would be taken for abandoned branches.
            if block.get("type") == "tool_result" and isinstance(block.get("content"), dict):
                raise CtxstreamError(
                    f"line {self.line}: a tool's result is an object, so this session is not Claude Code's but a "
                    "similar tool's, such as iFlow's, which cannot be read"
                )
        name = "/".join(str(entry[field]) for field in ("sessionId", "agentId") if entry.get(field))
        return message | {"role": role, "at": entry.get("timestamp"), "chat": name, "line": self.line}

    def _latest_branch(self, said: dict[Any, JsonObject]) -> list[JsonObject]:
        """Parallel calls and their results hang beside the branch, and belong to it all the same."""
        path = set(path_to(next(reversed(said)), self._parents))
        responses = {said[key].get("id") for key in path & said.keys()} - {None}
        kept, calls = [], set()
        for key, message in said.items():
            blocks = blocks_of(message["content"])
            if key in path or message.get("id") in responses or any(one.get("tool_use_id") in calls for one in blocks):
                kept.append(message)
                calls |= {one["id"] for one in blocks if one.get("type") == "tool_use"}
        self.skipped["abandoned message"] += len(said) - len(kept)
        return kept


def _chat(said: list[JsonObject]) -> Chat:
    """Each block of a response has an entry of its own, and results may come between them."""
    chat, responses = Chat(said[-1]["chat"], line=said[0]["line"]), dict[Any, list[JsonObject]]()
    for index, message in enumerate(said):
        responses.setdefault(message.get("id") or index, []).append(message)
        chat.model = message.get("model", chat.model)
    for index, parts in enumerate(responses.values()):
        content = [block for one in parts for block in blocks_of(one["content"])] if parts[1:] else parts[0]["content"]
        chat.messages.append(dated({"role": parts[0]["role"], "content": content}, parts[0]["at"]))
        if usage := parts[-1].get("usage"):
            # It covers a system prompt and tools that the file lacks, so it must not correct any count.
            chat.turn_fields[index] = {"metadata": {"usage": usage}}
    return chat
