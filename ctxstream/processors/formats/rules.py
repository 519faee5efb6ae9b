"""Check a finished request against what providers require. It shares no logic with the code that builds requests."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_OPENAI_PARTS = {"user": ("text", "image_url", "input_audio", "file", "video_url"), "assistant": ("text", "refusal")}
_MOST_BREAKPOINTS = 4

JsonObject = Mapping[str, Any]


def violations(request: JsonObject, target: str = "openai") -> list[str]:
    """One line for each rule that the request breaks. Empty if it is valid."""
    messages = request["messages"]
    found = list(_in_anthropic(request) if target == "anthropic" else _in_openai(messages))
    roles = [message["role"] for message in messages if message["role"] not in ("system", "developer")]
    if roles[:1] != ["user"]:
        found.append("the conversation does not start with a user message")
    if not messages or messages[-1]["role"] not in ("user", "tool"):
        found.append("the request does not end with a user message or results")
    return found


class _Calls:
    """Follows which calls await their results."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._open: set[str] = set()

    def made(self, place: str, call_id: str, name: str) -> Iterator[str]:
        if not _ID.fullmatch(call_id) or call_id in self._seen:
            yield f"{place}: the call id {call_id!r} is malformed or repeated"
        if not _NAME.fullmatch(name):
            yield f"{place}: the tool name {name!r} is malformed"
        self._seen.add(call_id)
        self._open.add(call_id)

    def answered(self, place: str, call_id: str) -> Iterator[str]:
        if call_id not in self._open:
            yield f"{place}: a result does not follow its call"
        self._open.discard(call_id)

    def closed(self, place: str) -> Iterator[str]:
        if self._open:
            yield f"{place}: no result for {', '.join(sorted(self._open))}"
        self._open = set()


def _in_openai(messages: Sequence[JsonObject]) -> Iterator[str]:
    calls = _Calls()
    for index, message in enumerate(messages):
        place, role, content = f"message {index}", message["role"], message.get("content")
        yield from calls.answered(place, message.get("tool_call_id", "")) if role == "tool" else calls.closed(place)
        for call in message.get("tool_calls") or ():
            yield from calls.made(place, call["id"], call["function"]["name"])
        if message.get("tool_calls") == []:
            yield f"{place}: tool_calls is an empty list"
        if content is not None or not message.get("tool_calls"):
            yield from _blank_text(place, content)
        for part in content if isinstance(content, list) else ():
            if part["type"] not in _OPENAI_PARTS.get(role, ("text",)):
                yield f"{place}: a {role} message cannot hold a part of type {part['type']}"
    yield from calls.closed("the end")


def _in_anthropic(request: JsonObject) -> Iterator[str]:
    calls, previous_role = _Calls(), None
    system = request.get("system")
    marked = [block for block in system if "cache_control" in block] if isinstance(system, list) else []
    yield from _blank_text("system", system) if system is not None else ()
    if "max_tokens" not in request:
        yield "max_tokens is missing"
    for index, message in enumerate(request["messages"]):
        place, role, content = f"message {index}", message["role"], message["content"]
        if role not in ("user", "assistant"):
            yield f"{place}: the role {role} is not allowed"
        if role == "assistant" and previous_role == "user":
            yield from calls.closed(place)
        yield from _blank_text(place, content)
        for block in content if isinstance(content, list) else [{"type": "text"}]:
            marked += [block] if "cache_control" in block else []
            if block["type"] == "tool_use":
                yield from calls.made(place, block["id"], block["name"])
                yield from () if isinstance(block["input"], dict) else [f"{place}: a call's input is not an object"]
            elif block["type"] == "tool_result":
                yield from calls.answered(place, block["tool_use_id"])
                yield from _blank_text(place, block.get("content", "omitted"))
            elif role == "user":
                yield from calls.closed(place)
        previous_role = role
    yield from calls.closed("the end")
    if len(marked) > _MOST_BREAKPOINTS:
        yield f"{len(marked)} cache breakpoints, of {_MOST_BREAKPOINTS} allowed"


def _blank_text(place: str, content: Any) -> Iterator[str]:
    texts = [part["text"] for part in content if part["type"] == "text"] if isinstance(content, list) else [content]
    if not content or any(not text.strip() for text in texts):
        yield f"{place}: blank text"
    elif any(not text.isascii() and re.search("[\ud800-\udfff]", text) for text in texts):
        yield f"{place}: a lone surrogate"
