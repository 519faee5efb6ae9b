"""Check a finished request against what providers require. It shares no logic with the code that builds requests."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

JsonObject = Mapping[str, Any]

_NAME = r"[A-Za-z0-9_-]{1,64}"
_OPENAI_PARTS = {"user": ("image_url", "input_audio", "file", "video_url"), "assistant": ("refusal",)}
_NOT_OPENAI_PARTS = ("thinking", "redacted_thinking", "tool_use", "tool_result", "image", "document", "$block")
_SERVER_TOOL_TYPE = r"web_|code_execution|tool_search|advisor|mcp_toolset"
_MOST_MARKS = 4


def violations(request: JsonObject, target: str = "openai") -> list[str]:
    """Return one line for each rule that the request breaks, so nothing if it is valid."""
    return list(_CHECKS[target](request))


class _Calls:
    """Follows which calls await their results."""

    def __init__(self, id_rule: str, name_rule: str = _NAME) -> None:
        self._id, self._name = re.compile(id_rule), re.compile(name_rule)
        self._seen: set[str] = set()
        self._open: set[str] = set()
        self.running: set[str] = set()
        """The async calls, whose results may come at any later point."""

    def made(self, place: str, call_id: str, name: str) -> Iterator[str]:
        if not self._id.fullmatch(call_id) or call_id in self._seen:
            yield f"{place}: the id {call_id!r} is malformed or repeated"
        if not self._name.fullmatch(name):
            yield f"{place}: the tool name {name!r} is malformed"
        self._seen.add(call_id)
        self._open.add(call_id)

    def answered(self, place: str, call_id: str) -> Iterator[str]:
        if call_id not in self._open and call_id not in self.running:
            yield f"{place}: a result does not follow its call"
        self._open.discard(call_id)

    def closed(self, place: str) -> Iterator[str]:
        if missing := self._open - self.running:
            yield f"{place}: no result for {', '.join(sorted(missing))}"
        self._open = set()


def _in_openai(request: JsonObject) -> Iterator[str]:
    calls, messages = _Calls(r"[A-Za-z0-9_-]{1,40}|functions\..+:\d+"), request["messages"]
    for index, message in enumerate(messages):
        place, role, content = f"message {index}", message["role"], message.get("content")
        yield from calls.answered(place, message.get("tool_call_id", "")) if role == "tool" else calls.closed(place)
        for call in message.get("tool_calls") or ():
            yield from calls.made(place, call["id"], (call.get("function") or call["custom"])["name"])
        if message.get("tool_calls") == []:
            yield f"{place}: tool_calls is an empty list"
        if content is not None or not (message.get("tool_calls") or message.get("audio")):
            yield from _blank_text(place, content)
        for kind in [part["type"] for part in content] if isinstance(content, list) else ():
            is_misplaced = any(kind in kinds for other, kinds in _OPENAI_PARTS.items() if other != role)
            if is_misplaced or kind in _NOT_OPENAI_PARTS:
                yield f"{place}: a {role} message cannot hold a part of type {kind}"
    yield from calls.closed("the end")
    yield from _ends([message["role"] for message in messages])


def _in_responses(request: JsonObject) -> Iterator[str]:
    calls, items, roles = _Calls(".{1,64}"), request["input"], list[str]()
    item_ids = _Calls(".+", "")
    for index, item in enumerate(items):
        place, kind, call_id = f"item {index}", item.get("type", "message"), item.get("call_id")
        is_result = kind.endswith("_output") or kind == "mcp_approval_response"
        role = "tool" if is_result else item.get("role", "assistant")
        if role != "tool" and not (role == "assistant" and roles[-1:] == ["assistant"]):
            yield from calls.closed(place)
        if call_id and kind not in ("program", "program_output") and item.get("execution") != "server":
            yield from calls.made(place, call_id, item.get("name", kind)) if not is_result else ()
            calls.running.update([call_id] if item.get("async") else ())
        if is_result and kind not in ("program_output", "mcp_approval_response") and item.get("execution") != "server":
            yield from calls.answered(place, call_id or item["id"])
        if item.get("id") and kind != "local_shell_call_output":  # That one has its call's id.
            yield from item_ids.made(place, item["id"], "")
        if kind == "message":
            yield from _blank_text(place, item["content"])
            if role == "assistant" and any("input_" in part["type"] for part in _listed(item["content"])):
                yield f"{place}: an assistant's message cannot hold input parts"
        following = items[index + 1] if index + 1 < len(items) else {"role": "user"}
        if kind == "reasoning" and (following.get("role", "assistant") != "assistant" or "output" in following):
            yield from [f"{place}: reasoning lacks the item that followed it"] * (following.get("type") != "mcp_call")
        opens = not index and kind in ("compaction", "item_reference")
        roles.append("user" if opens or kind == "compaction_trigger" else role)
        roles[-1] = "developer" if kind == "configuration_update" else roles[-1]
    yield from calls.closed("the end")
    yield from _ends(roles)


def _in_anthropic(request: JsonObject) -> Iterator[str]:
    calls, server_calls = _Calls("[A-Za-z0-9_-]+", "[A-Za-z0-9_-]{1,128}"), _Calls(".+", ".*")
    messages, system, previous_role = request["messages"], request.get("system"), None
    blocks = [*(request.get("tools") or ()), *_listed(system)]
    yield from _blank_text("system", system) if system is not None else ()
    if "max_tokens" not in request:
        yield "max_tokens is missing"
    for index, message in enumerate(messages):
        place, role, content = f"message {index}", message["role"], message.get("content")
        if role == "system":
            continue
        if role not in ("user", "assistant"):
            yield f"{place}: the role {role} is not allowed"
        if role == "assistant" and previous_role == "user":
            yield from calls.closed(place)
        yield from _blank_text(place, content)
        for block in _listed(content) or [{"type": "text"}]:
            kind = block["type"]
            blocks += [*(_listed(block.get("content")) if kind == "tool_result" else ()), block]
            if kind == "tool_use":
                yield from calls.made(place, block["id"], block["name"])
                yield from () if isinstance(block["input"], dict) else [f"{place}: a call's input is not an object"]
            elif kind == "tool_result":
                yield from calls.answered(place, block["tool_use_id"])
                calls.running.update([block["tool_use_id"]] if block.get("status") == "running" else ())
                yield from _blank_text(place, block.get("content", "omitted"))
                yield from [f"{place}: a result has status and is_error"] * ({"status", "is_error"} <= block.keys())
            elif kind.endswith("_tool_use"):
                yield from server_calls.made(place, str(block.get("id")), "")
            elif kind.endswith("_tool_result"):
                yield from server_calls.answered(place, str(block.get("tool_use_id")))
            elif role == "user":
                yield from (*calls.closed(place), *server_calls.closed(place))
        previous_role = role
    yield from calls.closed("the end")
    yield from _marks([block["cache_control"] for block in (*blocks, request) if block.get("cache_control")])
    roles, last = [message["role"] for message in messages], _listed(messages[-1].get("content") if messages else ())
    is_paused = any(block["type"].endswith(("_tool_use", "_tool_result")) for block in last)
    # A server tool's turn may also pause after mere text. Without such a tool, a last answer is a prefill.
    is_paused |= any(re.match(_SERVER_TOOL_TYPE, tool.get("type") or "") for tool in request.get("tools") or ())
    is_compacted = bool(messages) and any(block["type"] == "compaction" for block in _listed(messages[0]["content"]))
    yield from _claude_roles(roles, is_compacted, is_paused)


def _in_gemini(request: JsonObject) -> Iterator[str]:
    contents, awaited = request["contents"], list[tuple[str, str | None]]()
    for index, content in enumerate(contents):
        place, parts = f"content {index}", content["parts"]
        calls, responses = (
            [(part[key]["name"], part[key].get("id")) for part in parts if key in part]
            for key in ("functionCall", "functionResponse")
        )
        if responses != awaited:
            yield f"{place}: the responses do not match the calls before them"
        if content["role"] not in (("model",) if calls else ("user",) if responses else ("user", "model")):
            yield f"{place}: the role {content['role']} is not allowed here"
        if calls and (not index or contents[index - 1]["role"] != "user"):
            yield f"{place}: calls do not follow a user's turn"
        signed = next((part.get("thoughtSignature") for part in parts if "functionCall" in part), None)
        if calls and not signed and re.search(r"gemini-[3-9]", request.get("model", "")):
            yield f"{place}: the first call has no thought signature"
        if not parts or any(not part["text"].strip() for part in parts if part.keys() == {"text"}):
            yield f"{place}: blank text"
        awaited = calls
    yield from ["the end: calls have no responses"] * bool(awaited)
    yield from _ends([content["role"] for content in contents])


def _in_bedrock(request: JsonObject) -> Iterator[str]:
    calls, messages, names = _Calls(r"[A-Za-z0-9_.:-]{1,64}"), request["messages"], list[str]()
    server_calls = _Calls(".+", ".*")
    blocks = [*request.get("toolConfig", {}).get("tools", ()), *request.get("system", ())]
    for index, message in enumerate(messages):
        place, content = f"message {index}", message["content"]
        yield from calls.closed(place) if message["role"] == "assistant" else ()
        results = [block["toolResult"] for block in content if "toolResult" in block and message["role"] == "user"]
        inner = [block for result in results for block in result["content"]]
        if not content or any(not block["text"].strip() for block in (*content, *inner) if "text" in block):
            yield f"{place}: blank text"
        for result in results:
            yield from calls.answered(place, result["toolUseId"])
        for use in (block["toolUse"] for block in content if "toolUse" in block):
            yield from (server_calls if "type" in use else calls).made(place, use["toolUseId"], use["name"])
            if "type" not in use and "toolConfig" not in request:
                yield f"{place}: a call in a request without toolConfig"
        if any("document" in block for block in content) and (results or not any("text" in one for one in content)):
            yield f"{place}: a document beside results, or without text"
        names += [block["document"]["name"] for block in (*content, *inner) if "document" in block]
        blocks += content
    yield from calls.closed("the end")
    if len(set(names)) < len(names) or not all(re.fullmatch(r"(?!.*  )[A-Za-z0-9 ()\[\]-]{1,200}", n) for n in names):
        yield "a document's name is malformed or repeated"
    roles = [message["role"] for message in messages]
    yield from ["the roles do not alternate"] * any(one == other for one, other in pairwise(roles))
    yield from _marks([block["cachePoint"] for block in blocks if "cachePoint" in block])
    yield from _claude_roles(roles)


def _claude_roles(roles: Sequence[str], is_compacted: bool = False, is_paused: bool = False) -> Iterator[str]:
    yield from _ends(["user"] * is_compacted + [role for role in roles if role != "system"] + ["user"] * is_paused)
    if {("", "system"), ("assistant", "system"), ("system", "user")} & set(pairwise(["", *roles])):
        yield "a system message does not stand between a user's turn and the model's"


def _ends(roles: Sequence[str]) -> Iterator[str]:
    if next((role for role in roles if role not in ("system", "developer")), None) != "user":
        yield "the conversation does not start with a user message"
    if not roles or roles[-1] not in ("user", "tool"):
        yield "the request does not end with a user message or results"


def _marks(marks: Sequence[JsonObject]) -> Iterator[str]:
    if len(marks) > _MOST_MARKS:
        yield f"{len(marks)} cache breakpoints, of {_MOST_MARKS} allowed"
    if any(one.get("ttl") != "1h" and later.get("ttl") == "1h" for one, later in pairwise(marks)):
        yield "a cache breakpoint for an hour follows a shorter one"


def _listed(content: Any) -> list[Any]:
    return content if isinstance(content, list) else []


def _blank_text(place: str, content: Any) -> Iterator[str]:
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    texts = [part["text"] for part in parts if part["type"] in ("text", "input_text", "output_text")]
    if not content or any(not text.strip() for text in texts):
        yield f"{place}: blank text"
    elif any(not text.isascii() and re.search("[\ud800-\udfff]", text) for text in texts):
        yield f"{place}: a lone surrogate"


_CHECKS: dict[str, Callable[[JsonObject], Iterator[str]]] = {
    "openai": _in_openai,
    "openai_responses": _in_responses,
    "anthropic": _in_anthropic,
    "gemini": _in_gemini,
    "bedrock": _in_bedrock,
}
