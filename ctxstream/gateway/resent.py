"""Read a proxied call: its API, whose conversation it is, and its history by hashes. Only new messages are parsed."""

import hashlib
import re
from collections.abc import Iterator
from itertools import takewhile
from typing import Any, NamedTuple

from aiohttp import web
from cachetools import LRUCache, cached
from msgspec import Raw

from ctxstream.gateway.access import Problem
from ctxstream.gateway.destination import keys_in
from ctxstream.gateway.memory import MemoryBound
from ctxstream.gateway.policy import Policy
from ctxstream.processors import InvalidMessage
from ctxstream.processors.formats.reading import check
from ctxstream.processors.formats.reading.fields import lookup, objects_in
from ctxstream.processors.messages.exchanges import HISTORY_TOOL_NAME
from ctxstream.processors.messages.json_text import JsonError, JsonObject, decoder, dumps, loads
from ctxstream.processors.messages.message import SYSTEM_ROLES
from ctxstream.processors.messages.parts import Media
from ctxstream.processors.settings.tools import history_tool_in
from ctxstream.streams.client.sync import WholeHistory
from ctxstream.streams.records.turn import MAX_TURN_BYTES
from ctxstream.streams.records.wire import SCOPED
from ctxstream.streams.session.sync import chained_ids, digest, system_length

SESSION_HEADER = "x-ctxstream-session"
_ACCOUNT_HEADERS = ("openai-organization", "openai-project", "x-goog-user-project")
_HINT_HEADERS = (
    *(SESSION_HEADER, "x-claude-code-session-id", "x-claude-code-agent-id", "thread-id", "session-id", "session_id"),
    *("x-session-id", "x-litellm-session-id", "x-openwebui-chat-id"),
)
_FIELDS, _ITEMS = decoder(dict[str, Raw]), decoder(list[Raw])
_LARGEST_MESSAGE, _SHORTEST_SAMPLE, _MOST_SEEN = MAX_TURN_BYTES * 7 // 8, 2**13, 100_000
_LISTS_TOOLS = re.compile(rb'"additional_tools"')
_BYTES_PER_TURN, _BYTES_PER_MESSAGE = 8192, 200

_seen: dict[bytes, tuple[str, str | None]] = {}
"""It has the id and role of each recent message, by a hash of its bytes and of the id before it."""


class ModelApi(NamedTuple):
    """The methods take a request's fields other than its history, which may be malformed."""

    target: str
    path: re.Pattern[str]
    """Its group `count` matches the calls that only count tokens, and `model` or `deployment` a name."""
    history_field: str
    params: tuple[str, ...]
    """These fields bear on how a request is built. No others reach Kafka, since some hold keys."""
    refers_back: tuple[str, ...] = ()
    """These fields name a history that the provider keeps."""
    wrapper: str = ""
    """This field may hold the whole request."""

    def system(self, fields: JsonObject) -> list[JsonObject]:
        """Return the system prompt as messages, if it has a field of its own."""
        key, content = "content", None
        if self.target == "openai_responses":
            content = fields.get("instructions")
        elif self.target == "anthropic":
            content = _split_billing(fields.get("system"))[1]
        elif self.target == "gemini":
            system = fields.get("systemInstruction") or fields.get("system_instruction")
            key, content = "parts", as_list(lookup(system, "parts") or system)
        return [{"role": "system", key: content}] if content else []

    def tools(self, fields: JsonObject) -> list[JsonObject]:
        """Return the definitions that take up tokens. Hosted tools are left out if they may hold keys."""
        tools = list(objects_in(fields.get("tools")))
        if self.target == "anthropic":
            return tools
        if self.target == "gemini":
            names = ("functionDeclarations", "function_declarations")
            return [{name: tool[name]} for tool in tools for name in names if name in tool]
        older = objects_in(fields.get("functions")) if self.target == "openai" else ()
        return [*(one for one in tools if one.get("type") in ("function", "custom", "namespace")), *older]

    def put_system(self, fields: JsonObject, system: list[JsonObject]) -> list[JsonObject]:
        """Put a system prompt that the target has written into unparsed fields. Return what must open the history."""
        match self.target, system:
            case "anthropic", _:
                billing, _ = _split_billing(loads(bytes(fields.get("system", b"null"))))
                fields["system"], system = [*billing, *system], []
            case "gemini", _:
                fields.pop("system_instruction", None)
                fields["systemInstruction"], system = {"parts": system}, []
            case "openai_responses", [{"role": "system", "content": str(text)}, *others] if "instructions" in fields:
                fields["instructions"], system = text, others
            case "openai_responses", _:
                fields.pop("instructions", None)
        return system


_APIS = (
    ModelApi(
        "openai",
        re.compile(r"(/v1|/openai(/v1)?|/v1beta/openai)(/deployments/(?P<deployment>[^/]+))?/chat/completions"),
        history_field="messages",
        params=("max_tokens", "max_completion_tokens", "response_format"),
    ),
    ModelApi(
        "openai_responses",
        re.compile(r"(/v1|/openai(/v1)?)/responses(?P<count>/input_tokens)?"),
        history_field="input",
        params=("max_output_tokens", "store", "text"),
        refers_back=("previous_response_id", "conversation"),
    ),
    ModelApi(
        "anthropic",
        re.compile(r"/v1/messages(?P<count>/count_tokens)?"),
        history_field="messages",
        params=("max_tokens", "thinking", "cache_control", "output_config", "compaction"),
        refers_back=("thread",),
    ),
    ModelApi(
        "gemini",
        re.compile(r"/v1\w*/(?:[^:]+/)?models/(?P<model>[^/:]+):((streamG|g)enerateContent|(?P<count>countTokens))"),
        history_field="contents",
        params=("generationConfig", "generation_config"),
        refers_back=("cachedContent", "cached_content"),
        wrapper="generateContentRequest",
    ),
)


def api_of(request: web.Request) -> tuple[ModelApi | None, dict[str, str | None]]:
    """Return the API that a call is for, if it is one of these, and the groups of its path."""
    for api in _APIS if request.method == "POST" else ():
        if path := api.path.fullmatch(request.path.removesuffix("/")):
            return api, path.groupdict()
    return None, {}


def as_list(parts: Any) -> list[Any]:
    """Google's APIs take one object for a list of one."""
    return parts if isinstance(parts, list) else [parts] if parts else []


def _split_billing(system: Any) -> tuple[list[JsonObject], Any]:
    """Claude Code opens `system` with a block that the API takes out, and that must stay first and apart."""
    match system:
        case [{"text": str(text)} as first, *others] if text.startswith("x-anthropic-billing-header"):
            return [first], others
    return [], system


class Resent:
    """This is a call as it came. Each `Raw` is a part of `body`. Raises `Problem` if the body cannot be managed."""

    outer: dict[str, Raw]
    """These are the body's own fields, if the request is within one of them."""
    fields: dict[str, Raw]
    opening: list[Raw]
    """These are the system prompt's messages, where they stand in the same list as the others."""
    own: list[Raw]
    """These messages follow them. `history` has an id for each."""

    def __init__(self, api: ModelApi, body: bytes, in_path: JsonObject, policy: Policy, memory: MemoryBound) -> None:
        """`in_path` has the `model` or the `deployment`, if the path names one."""
        self.api, self.body, self.policy, self._memory = api, body, policy, memory
        self.outer, self.fields, given = self._split()
        others = {name: self._parsed(value) for name, value in self.fields.items() if name != api.history_field}
        if name := next(filter(others.get, api.refers_back), None):
            raise Problem(name, f"with {name}, the provider holds the history")
        apart = api.system(others)
        system = [*apart, *takewhile(lambda one: one.get("role") in SYSTEM_ROLES, map(self._message, given))]
        length = _system_length(system, api.target)
        self.opening, self.own = given[: length - len(apart)], given[length - len(apart) :]
        model = in_path.get("model") or others.get("model") or in_path.get("deployment")
        if not (isinstance(model, str) and self.own and length >= len(apart)):
            raise Problem("invalid_turn", "the request needs a model and messages")
        params = {name: others[name] for name in api.params if others.get(name) is not None}
        settings = policy.settings(api.target, model=model, tools=api.tools(others), request_params=params)
        may_offer = HISTORY_TOOL_NAME.encode() in body
        if may_offer and (name := history_tool_in([others.get("tools"), *self._added_tools(given)])):
            settings["history_tool_name"] = name
        self.model, self.offers_history = model, "history_tool_name" in settings
        # All is held as text, which weighs little while the turn waits to be sent.
        settings = {name: Raw(dumps(value)) for name, value in sorted(settings.items())}
        head: list[Any] = [Raw(dumps(one)) for one in system[:length]]
        messages: list[Any] = [self._lightened(one) if len(one) > _LARGEST_MESSAGE else one for one in self.own]
        ids, roles = zip(*self._identified(messages), strict=True)
        sizes = list(map(len, messages))
        self.history = WholeHistory(api.target, settings, head, messages, roles, ids, digest(dumps(settings)), sizes)
        copies = sum(map(len, (*settings.values(), *head)))
        self.weight = _BYTES_PER_TURN + len(body) + copies + _BYTES_PER_MESSAGE * len(ids)

    def identify(self, request: web.Request, caller: str | None, owner: str | None) -> None:
        """Note who is calling. Keys and headers are only ever stored as a part of a hash."""
        headers, profile, self.caller = request.headers, self.policy.profile, caller
        # A client that echoes our own header would otherwise name a new family with every call.
        hints = [hint for hint in map(headers.get, _HINT_HEADERS) if hint and not hint.startswith(SCOPED)]
        who = [caller, keys_in(request), list(map(headers.get, _ACCOUNT_HEADERS)), hints]
        tenancy = [owner, profile] if owner or profile else []
        self.family = digest(ascii([who, self.api.target, self.model, *tenancy]).encode())
        """Calls may share a session only if this is equal."""
        client = headers.get("user-agent", "").partition("/")[0][:64]
        self.labels: JsonObject = {"metadata": {"client": client}} if client.isprintable() and client else {}
        """Every turn of this call has these fields."""
        self.labels |= {"owner": owner} if owner else {}

    def _split(self) -> tuple[dict[str, Raw], dict[str, Raw], list[Raw]]:
        try:
            outer, fields = {}, loads(self.body, _FIELDS)
            if self.api.wrapper and self.api.wrapper in fields:
                outer, fields = fields, loads(bytes(fields[self.api.wrapper]), _FIELDS)
            history = fields.get(self.api.history_field, Raw(b"[]"))
            if memoryview(history)[0] == ord("["):
                return outer, fields, _ITEMS(history)
        except (JsonError, RecursionError):
            raise Problem("invalid_turn", "the body is not a JSON object") from None
        only = self._parsed(history)  # Responses takes a text for a list of one message, and Gemini an object.
        is_text = isinstance(only, str) and self.api.history_field == "input"
        return outer, fields, [Raw(dumps({"role": "user", "content": only})) if is_text else history]

    def _added_tools(self, items: list[Raw]) -> list[Any]:
        """Codex lists its tools in the history, and adds an item when an MCP server connects late."""
        is_responses = self.api.history_field == "input"
        return [self._message(one).get("tools") for one in items if is_responses and _LISTS_TOOLS.search(one, 0, 256)]

    def _identified(self, messages: list[Raw]) -> Iterator[tuple[str, str | None]]:
        if len(_seen) > _MOST_SEEN:
            _seen.clear()
        last = ""
        for message in messages:
            running = hashlib.sha256(last.encode())
            running.update(message)
            if (found := _seen.get(key := running.digest())) is None:
                fields = self._message(message)
                found = _seen[key] = chained_ids([fields], last)[0], _role(fields)
            last = found[0]
            yield found

    def _lightened(self, message: Raw) -> Raw:
        """The workers get only the ends of what no turn could carry. That is enough to size a picture."""
        fields, most = self._message(message), _LARGEST_MESSAGE
        while len(message) > _LARGEST_MESSAGE and (most := most // 2) >= _SHORTEST_SAMPLE:
            message = Raw(dumps(_sampled(fields, most, cuts_text=not self.policy.why_closed)))
        return message

    def _message(self, text: Raw) -> JsonObject:
        if not isinstance(fields := self._parsed(text), dict):
            raise Problem("invalid_turn", "the request's messages must be objects")
        return fields

    def _parsed(self, text: Raw) -> Any:
        self._memory.require_room_for_text(len(text))
        try:
            return loads(bytes(text))
        except JsonError:
            raise Problem("invalid_turn", "the body is not valid JSON") from None


def _sampled(value: Any, most: int, cuts_text: bool) -> Any:
    if isinstance(value, dict):
        return {name: _sampled(item, most, cuts_text) for name, item in value.items()}
    if isinstance(value, list):
        return [_sampled(item, most, cuts_text) for item in value]
    if isinstance(value, str) and len(value) > most and (cuts_text or Media.at(value[:256]).kind == "image"):
        return value[: most // 2] + value[-most // 2 :]
    return value


@cached(LRUCache(1024), key=lambda *arguments: digest(dumps(arguments)))
def _system_length(opening: list[JsonObject], format: str) -> int:
    """Count the messages that make up the system prompt, which most calls repeat."""
    try:
        for index, message in enumerate(opening):
            check(message, format, f"system.{index}")
    except InvalidMessage as error:
        raise Problem("invalid_turn", str(error)) from None
    return system_length([(message, format) for message in opening])


def _role(message: JsonObject) -> str | None:
    if "role" in message or "type" not in message:
        return "assistant" if message.get("role") == "model" else str(message.get("role"))[:16]
    return "tool" if str(message["type"]).endswith(("_output", "_response")) else "assistant"
