"""Read the exports of chat apps. Each keeps a conversation as a tree, of which only the current branch is read."""

import html
import re
from collections.abc import Iterator

from ctxstream.processors.formats.reading.fields import as_text, lookup
from ctxstream.replay.files.readers.base import Chat, FileReader, JsonObject
from ctxstream.replay.files.readers.pieces import Call, Piece, Thought, ToolOutput, attachment, messages_of
from ctxstream.replay.files.readers.shapes import dated, first_of, parsed, system_messages, tool_call

_CHATGPT_TEXTS = ("user_profile", "user_instructions", "model_set_context", "title", "text", "result")
_CHATGPT_INSTRUCTIONS = ("user_editable_context", "model_editable_context")
_LIBRECHAT_ROOT = "00000000-0000-0000-0000-000000000000"
_DETAILS = re.compile(r'<details type="(reasoning|tool_calls)"([^<>]*)>((?:(?!<details ).)*?)</details>', re.DOTALL)


class ChatGpt(FileReader):
    name, label = "chatgpt", "ChatGPT export"

    def read(self, value: JsonObject) -> Iterator[Chat]:
        messages: list[JsonObject] = []
        for node in self.branch(value["mapping"], "parent", value.get("current_node"), "message.create_time"):
            if lookup(node, "message.content.content_type") in ("thoughts", "reasoning_recap"):
                self.skipped["reasoning summary"] += 1
            elif message := node.get("message"):
                self._add(messages, message, f"call_{len(messages)}")
        yield Chat(first_of(value, "conversation_id", "id"), messages, model=value.get("default_model_slug"))

    def _add(self, messages: list[JsonObject], message: JsonObject, call_id: str) -> None:
        """A message to a recipient other than `all` is a tool call."""
        content, role, last = message["content"], message["author"]["role"], messages[-1] if messages else {}
        text, recipient = self._text(content), message.get("recipient") or "all"
        if role == "assistant" and recipient != "all":
            arguments = text if isinstance(parsed(text), dict) else {"input": text}
            added = {"role": role, "content": None, "tool_calls": [tool_call(call_id, recipient, arguments)]}
        elif role == "tool" and "tool_calls" in last:
            added = {"role": role, "tool_call_id": last["tool_calls"][0]["id"], "content": text}
        elif role == "tool" and last.get("role") == "tool":
            last["content"] = f"{last['content']}\n{text}".strip()
            return
        elif not text.strip():
            return
        elif role == "tool":  # Such as the text of an upload, which no call asked for.
            messages += messages_of("assistant", [Call(call_id, message["author"].get("name") or "tool", {})])
            added = {"role": role, "tool_call_id": call_id, "content": text}
        else:
            is_instruction = content.get("content_type") in _CHATGPT_INSTRUCTIONS
            added = {"role": "system" if is_instruction else role, "content": text}
        messages.append(dated(added, message.get("create_time")))

    def _text(self, content: JsonObject) -> str:
        texts = [content[name] for name in _CHATGPT_TEXTS if isinstance(content.get(name), str)]
        for part in content.get("parts") or ():
            if isinstance(part, dict) and "text" not in part:
                self.skipped["image or recording"] += 1
                part = "(image not shown)" if "image" in part.get("content_type", "") else ""
            texts.append(part["text"] if isinstance(part, dict) else part)
        return "\n".join(filter(None, texts))


class ClaudeAi(FileReader):
    name, label = "claude-ai", "Claude.ai export"

    def read(self, value: JsonObject) -> Iterator[Chat]:
        """Older exports name no parents, and hold one branch."""
        records, messages = value["chat_messages"], list[JsonObject]()
        if len(records) > 1 and all(one.get("parent_message_uuid") for one in records[1:]):
            nodes = {one["uuid"]: one for one in records}
            records = self.branch(nodes, "parent_message_uuid", value.get("current_leaf_message_uuid"))
        for number, record in enumerate(records):
            role = "user" if record["sender"] == "human" else record["sender"]
            messages += messages_of(role, self._pieces(record, number), record.get("created_at"))
        yield Chat(value.get("uuid"), messages, model=value.get("model"))

    def _pieces(self, record: JsonObject, number: int) -> Iterator[Piece]:
        for file in record.get("attachments") or ():
            if text := file.get("extracted_content"):
                yield f"{file.get('file_name') or 'Attachment'}:\n{text}"
        self.skipped["uploaded file"] += len(record.get("files") or ())
        unanswered: list[str] = []
        blocks: list[JsonObject] = record.get("content") or [{"type": "text", "text": record.get("text")}]
        for index, block in enumerate(blocks):
            if block["type"] == "tool_use":
                unanswered.append(block.get("id") or f"call_{number}_{index}")
                yield Call(unanswered[-1], block["name"], block.get("input"))
            elif block["type"] == "tool_result" and unanswered:
                call_id = block["tool_use_id"] if block.get("tool_use_id") in unanswered else unanswered[0]
                unanswered.remove(call_id)
                if not isinstance(content := block.get("content") or "", str):
                    content = "\n".join(one.get("text") or as_text(one) for one in content)
                yield ToolOutput(call_id, [content], bool(block.get("is_error")))
            elif "text" in block:
                yield block["text"]
            else:
                self.skipped[f"{block['type'][:40]} block"] += 1


class LibreChat(FileReader):
    name, label = "librechat", "LibreChat export"

    def read(self, value: JsonObject) -> Iterator[Chat]:
        """Messages come in a list or nested. One whose parent is missing follows the one before it."""
        nodes, waiting = {}, first_of(value, "messagesTree", "messages")[::-1]
        while waiting:
            record = waiting.pop()
            nodes[record["messageId"]] = record
            waiting += reversed(record.get("children") or ())
        for previous, record in zip([None, *nodes], nodes.values(), strict=False):
            if (parent := record.get("parentMessageId")) not in nodes and parent != _LIBRECHAT_ROOT:
                record["parentMessageId"] = previous
        leaves = nodes.keys() - {record["parentMessageId"] for record in nodes.values()}
        leaf = max(reversed(nodes), key=lambda key: (key in leaves, nodes[key].get("createdAt") or ""), default=None)
        chat = Chat(value.get("conversationId"))
        chat.messages = system_messages(first_of(value.get("options") or {}, "promptPrefix", "system"))
        for record in self.branch(nodes, "parentMessageId", leaf):
            chat.model = record.get("model")
            if record.get("error"):
                self.skipped["error notice"] += 1
            else:
                role = "user" if record["isCreatedByUser"] else "assistant"
                chat.messages += messages_of(role, self._pieces(record), record.get("createdAt"))
        yield chat

    def _pieces(self, record: JsonObject) -> Iterator[Piece]:
        for file in record.get("files") or ():
            yield attachment(file.get("filepath"), file.get("type"), file.get("filename"), file.get("text"))
        for part in record.get("content") or [{"type": "text", "text": record.get("text")}]:
            match part:
                case {"type": "text", "text": {"value": text} | text}:
                    yield text
                case {"type": "think", "think": {"value": text} | text}:
                    yield Thought(text)
                case {"type": "tool_call", "tool_call": dict(call)}:
                    inner = call.get(str(call.get("type"))) or call  # An OpenAI assistant's is nested under its type.
                    arguments = first_of(inner, "args", "arguments", "input")
                    yield Call(call["id"], inner.get("name") or call["type"], arguments)
                    yield ToolOutput(call["id"], [as_text(first_of(inner, "output", "outputs") or "")])
                case {"type": "image_url" | "image_file"}:
                    yield attachment(lookup(part, "image_url.url"), "image")


class OpenWebUi(FileReader):
    name, label = "open-webui", "Open WebUI export"

    def read(self, value: JsonObject) -> Iterator[Chat]:
        chat = value.get("chat", value)
        records = chat.get("messages") or []
        if nodes := lookup(chat, "history.messages"):
            records = self.branch(nodes, "parentId", chat["history"].get("currentId"), "timestamp")
        messages = system_messages(lookup(chat, "params.system") or chat.get("system"))
        for record in records:
            messages += messages_of(record["role"], self._pieces(record), record.get("timestamp"))
        yield Chat(value.get("id"), messages, model=records and records[-1].get("model"))

    def _pieces(self, record: JsonObject) -> Iterator[Piece]:
        if record["role"] != "assistant":
            for file in record.get("files") or ():
                media_type = file.get("content_type") or file.get("type")
                yield attachment(file.get("url"), media_type, file.get("name"), lookup(file, "file.data.content"))
            yield record.get("content")
        elif record.get("output"):
            yield from map(self._item, record["output"])
        else:
            yield from self._marked_up(lookup(record, "merged.content") or record.get("content") or "")

    def _item(self, item: JsonObject) -> Piece:
        """Newer versions store an answer as items like those of OpenAI's Responses API."""
        text = parts = item.get("output") or item.get("content") or item.get("summary") or ""
        if not isinstance(parts, str):
            text = "".join(one.get("text", "") for one in parts if isinstance(one, dict))
        match item["type"]:
            case "function_call":
                return Call(item["call_id"], item["name"], item.get("arguments"))
            case "function_call_output":
                return ToolOutput(item["call_id"], [text])
            case "reasoning":
                return Thought(text)
            case "open_webui:code_interpreter":
                return f"{item.get('code', '')}\n{as_text(parts)}"
        return text

    def _marked_up(self, content: str) -> Iterator[Piece]:
        """Older versions write reasoning and calls into the answer's text, as HTML."""
        start = 0
        for found in _DETAILS.finditer(content):
            yield content[start : found.start()].strip()
            start, body = found.end(), html.unescape(found[3].split("</summary>", 1)[-1]).strip()
            about = {name: html.unescape(text) for name, text in re.findall(r' (\w+)="([^"]*)"', found[2])}
            if found[1] == "reasoning":
                yield Thought(re.sub(r"(?m)^> ?", "", body))
            elif "name" in about:
                call_id = about.get("id") or f"call_{start}"
                yield Call(call_id, about["name"], parsed(about.get("arguments")))
                yield ToolOutput(call_id, [as_text(parsed(about.get("result", body)))])
        yield content[start:].strip() if start else content
