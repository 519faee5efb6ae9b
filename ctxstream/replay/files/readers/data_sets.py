"""Read the formats in which conversations and agents' runs are published for training and evaluation."""

import re
from collections.abc import Iterator
from typing import Any

from ctxstream.processors.formats.reading.fields import as_text, lookup
from ctxstream.replay.files.readers.base import Chat, FileReader, JsonObject
from ctxstream.replay.files.readers.pieces import Call, Thought, ToolOutput, attachment, messages_of
from ctxstream.replay.files.readers.shapes import ROLES, blocks_of, first_of, parsed, system_messages

_LEADING_THOUGHT = re.compile(r"\s*<think>.*?</think>", re.DOTALL)


class ShareGpt(FileReader):
    """LLaMA-Factory's additions for tools are read too. Calls have no ids, so a result answers the oldest open call."""

    name, label = "sharegpt", "ShareGPT"

    def read(self, value: JsonObject) -> Iterator[Chat]:
        messages, unanswered = system_messages(value.get("system")), list[Call]()
        preferred = [value["chosen"]] if isinstance(value.get("chosen"), dict) else []
        for index, line in enumerate([*first_of(value, "conversations", "conversation", "items"), *preferred]):
            speaker, text = first_of(line, "from", "role").strip().lower(), first_of(line, "value", "content", "text")
            role = ROLES.get(speaker, speaker)
            if role == "function_call":
                thought = _LEADING_THOUGHT.match(text) if isinstance(text, str) else None
                calls = parsed(text[thought.end() :] if thought else text)
                unanswered = [
                    Call(f"call_{index}_{number}", call["name"], call.get("arguments"))
                    for number, call in enumerate(calls if isinstance(calls, list) else [calls])
                ]
                messages += messages_of("assistant", [thought[0] if thought else None, *unanswered])
            elif role == "tool" and unanswered:
                results = parsed(text)  # The results of parallel calls may share a line, as a list.
                for result in results if isinstance(results, list) and len(results) == len(unanswered) > 1 else [text]:
                    messages += messages_of(role, [ToolOutput(unanswered.pop(0).id, [as_text(result)])])
            elif role == "tool" and "tool_call_id" not in line:  # The call is written in the text of the answer.
                messages.append({"role": "user", "content": as_text(text)})
            else:
                messages.append((line if "role" in line else {"content": text}) | {"role": role})
        tools = parsed(value.get("tools")) or ()
        functions = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
        yield Chat(value.get("id"), messages, functions, value.get("model"))


class SweAgent(FileReader):
    """`history` has what the model was sent. Each attempt, and each agent within it, is a conversation."""

    name, label = "swe-agent", "SWE-agent trajectories"

    def split(self, value: JsonObject) -> list[JsonObject]:
        return value.get("attempts") or [value]

    def read(self, value: JsonObject) -> Iterator[Chat]:
        by_agent: dict[str, list[JsonObject]] = {}
        agent, config = "", parsed(value.get("replay_config"))
        for item in value["history"]:
            message = {"role": item["role"], "content": item["content"]}
            if thinking := item.get("thinking_blocks"):
                message["content"] = thinking + blocks_of(item["content"] or [])
            if item["role"] == "tool":
                message["tool_call_id"] = item["tool_call_ids"][0]
            message |= {name: item[name] for name in ("tool_calls", "reasoning_content") if item.get(name)}
            agent = item.get("agent") or agent
            by_agent.setdefault(agent, []).append(message)
        for messages in by_agent.values():
            yield Chat(lookup(config, "problem_statement.id"), messages, model=lookup(config, "agent.model.name"))


class Atif(FileReader):
    """In Harbor's Agent Trajectory Interchange Format, each embedded sub-agent is a conversation."""

    name, label = "atif", "ATIF trajectories"

    def split(self, value: JsonObject) -> Iterator[JsonObject]:
        yield value
        for embedded in value.get("subagent_trajectories") or ():
            yield from self.split(embedded)

    def read(self, value: JsonObject) -> Iterator[Chat]:
        """Copied steps count only at the start, where they stand for an earlier file. Later they are a compaction's."""
        messages, has_own_steps = list[JsonObject](), False
        for step in value["steps"]:
            is_copy = bool(step.get("is_copied_context"))
            if (is_copy and has_own_steps) or lookup(step, "extra.context_management"):
                self.skipped["step of a compaction"] += 1
            else:
                messages += self._messages(step)
            has_own_steps |= not is_copy
        name = first_of(value, "trajectory_id", "session_id")
        yield Chat(name, messages, lookup(value, "agent.tool_definitions"), lookup(value, "agent.model_name"))

    def _messages(self, step: JsonObject) -> Iterator[JsonObject]:
        """A result that names no call is that of all the unanswered calls, or else what the environment said."""
        role, at = "assistant" if step["source"] == "agent" else step["source"], step.get("timestamp")
        listed = step.get("tool_calls") or ()
        calls = [Call(one["tool_call_id"], one["function_name"], one.get("arguments")) for one in listed]
        outputs: dict[Any, list[str | JsonObject]] = {}
        for result in lookup(step, "observation.results") or ():
            call_id = next((call.id for call in calls if call.id == result.get("source_call_id")), None)
            outputs.setdefault(call_id, []).extend(self._content(result.get("content")))
        if None in outputs and (unanswered := [call.id for call in calls if call.id not in outputs]):
            outputs |= {call_id: [] for call_id in unanswered} | {unanswered[-1]: outputs.pop(None)}
        results = [ToolOutput(call.id, outputs[call.id]) for call in calls if call.id in outputs]
        thought = Thought(step.get("reasoning_content") or "")
        yield from messages_of(role, [thought, *self._content(step.get("message")), *calls, *results], at)
        yield from messages_of("user", outputs.get(None, ()), at)

    def _content(self, content: Any) -> Iterator[str | JsonObject]:
        for part in blocks_of(content or []):
            yield part["text"] if part["type"] == "text" else attachment(lookup(part, "source.path"), part["type"])
