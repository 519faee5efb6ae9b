"""The model APIs that the proxy manages, and where each has its history, its system prompt and its tools.

No message is read here, since the workers know each format.
"""

import re
from typing import Any, NamedTuple

from aiohttp import web

from ctxstream.processors.formats.reading.fields import lookup, objects_in
from ctxstream.processors.messages.json_text import loads

Json = dict[str, Any]


class ModelApi(NamedTuple):
    """The methods take a request's fields other than its history, which may be malformed."""

    target: str
    path: re.Pattern[str]
    """Its group `count` matches the calls that only count tokens, and `model` or `deployment` a name."""
    history: str
    """The field that holds the history."""
    params: tuple[str, ...]
    """The fields that bear on how a request is built. No others reach Kafka, since some hold keys."""
    refers_back: tuple[str, ...] = ()
    """The fields that name a history which the provider keeps."""
    wrapper: str = ""
    """A field that may hold the whole request."""

    def system(self, fields: Json) -> list[Json]:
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

    def tools(self, fields: Json) -> list[Json]:
        """Return the definitions that take up tokens. Hosted tools are left out if they may hold keys."""
        tools = list(objects_in(fields.get("tools")))
        if self.target == "anthropic":
            return tools
        if self.target == "gemini":
            names = ("functionDeclarations", "function_declarations")
            return [{name: tool[name]} for tool in tools for name in names if name in tool]
        older = objects_in(fields.get("functions")) if self.target == "openai" else ()
        return [*(one for one in tools if one.get("type") in ("function", "custom", "namespace")), *older]

    def put_system(self, fields: Json, system: list[Json]) -> list[Json]:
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


APIS = (
    ModelApi(
        "openai",
        re.compile(r"(/v1|/openai(/v1)?|/v1beta/openai)(/deployments/(?P<deployment>[^/]+))?/chat/completions"),
        history="messages",
        params=("max_tokens", "max_completion_tokens", "response_format"),
    ),
    ModelApi(
        "openai_responses",
        re.compile(r"(/v1|/openai(/v1)?)/responses(?P<count>/input_tokens)?"),
        history="input",
        params=("max_output_tokens", "store", "text"),
        refers_back=("previous_response_id", "conversation"),
    ),
    ModelApi(
        "anthropic",
        re.compile(r"/v1/messages(?P<count>/count_tokens)?"),
        history="messages",
        params=("max_tokens", "thinking", "cache_control", "output_config", "compaction"),
        refers_back=("thread",),
    ),
    ModelApi(
        "gemini",
        re.compile(r"/v1\w*/(?:[^:]+/)?models/(?P<model>[^/:]+):((streamG|g)enerateContent|(?P<count>countTokens))"),
        history="contents",
        params=("generationConfig", "generation_config"),
        refers_back=("cachedContent", "cached_content"),
        wrapper="generateContentRequest",
    ),
)


def api_of(request: web.Request) -> tuple[ModelApi | None, dict[str, str | None]]:
    """Return the API that a call is for, if it is one of these, and the groups of its path."""
    for api in APIS if request.method == "POST" else ():
        if path := api.path.fullmatch(request.path.removesuffix("/")):
            return api, path.groupdict()
    return None, {}


def as_list(parts: Any) -> list[Any]:
    """Google's APIs take one object for a list of one."""
    return parts if isinstance(parts, list) else [parts] if parts else []


def _split_billing(system: Any) -> tuple[list[Json], Any]:
    """Claude Code opens `system` with a block that the API takes out, and that must stay first and apart."""
    match system:
        case [{"text": str(text)} as first, *others] if text.startswith("x-anthropic-billing-header"):
            return [first], others
    return [], system
