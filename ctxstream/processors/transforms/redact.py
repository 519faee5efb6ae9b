"""Mask secrets. Summaries and recall are made from the masked text, so nothing reaches an LLM unmasked."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import orjson

from ctxstream.processors.messages.message import Message, ToolCall
from ctxstream.processors.plugin.base import MessageTransform
from ctxstream.processors.plugin.context import Scope
from ctxstream.processors.settings.session import SessionConfig

_SECRET_NAME = r"(?:password|passwd|secret|secret[_-]?(?:access[_-]?)?key|api[_-]?key|(?:access|auth)[_-]?token)"
_SECRETS = (
    r"-----BEGIN [A-Z ]{0,32}PRIVATE KEY-----[^-]*+(?:-(?!----)[^-]*+)*+(?:-----END [A-Z ]{0,32}-----)?",
    r"\b(?:sk|rk)[-_][\w-]{20,}+",
    r"\b(?:gh[pousr]_|github_pat_|glpat-|hf_|xox[abprs]-|AIza)[\w-]{20,}+",
    r"\b(?:AKIA|ASIA)[A-Z0-9]{16}\b",
    r"(?<![\w-])eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*+",
    r"(?i:\bbearer) (?P<secret>[\w.~+/=-]{16,}+)",
    r"://[^\s:/@]{1,128}+:(?P<secret>[^\s/@]{1,256}+)@",
    rf"(?i:{_SECRET_NAME})[\"']?\s{{0,4}}[:=]\s{{0,4}}[\"']?(?P<secret>[^\s\"',;&]{{4,}}+)",
)
_IS_SECRET_NAME = re.compile(rf"{_SECRET_NAME}$", re.IGNORECASE)


class RedactionProcessor(MessageTransform):
    """Active with `redact` or `redact_patterns`. If a pattern has a group named `secret`, only that is masked.

    Signed thinking blocks and `reasoning_content` must go back to the model as it wrote them, and are left alone.
    """

    def applies(self, settings: SessionConfig) -> bool:
        return settings.redact or bool(settings.redact_patterns)

    def transform_message(self, message: Message, scope: Scope) -> Message:
        settings = scope.settings
        patterns = _compiled((_SECRETS if settings.redact else ()) + settings.redact_patterns)

        def mask(match: re.Match[str]) -> str:
            scope.count("masked", bool(match[0]))
            start, end = match.span("secret") if match.groupdict().get("secret") else match.span()
            around = match.string[match.start() : start], match.string[end : match.end()]
            return settings.texts.redacted.join(around) if match[0] else ""

        def redact(text: str, field: str = "") -> str:
            if settings.redact and text and _IS_SECRET_NAME.search(field):
                scope.count("masked")
                return settings.texts.redacted
            for pattern in patterns:
                text = pattern.sub(mask, text)
            return text

        message = message.map_text(redact)
        if isinstance(refusal := message.extra.get("refusal"), str):
            message = message.replace(extra={**message.extra, "refusal": redact(refusal)})
        calls = tuple(_redact_call(call, redact) for call in message.tool_calls)
        return message if calls == message.tool_calls else message.replace(tool_calls=calls)


@lru_cache(maxsize=64)
def _compiled(patterns: tuple[str, ...]) -> list[re.Pattern[str]]:
    return [re.compile(pattern) for pattern in patterns]


def _redact_call(call: ToolCall, redact: Callable[[str, str], str]) -> ToolCall:
    """Values are masked one by one, so that the arguments stay valid JSON."""

    def visit(value: Any, field: str = "") -> Any:
        if isinstance(value, dict):
            return {name: visit(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [visit(item, field) for item in value]
        text = value if isinstance(value, str) else orjson.dumps(value).decode()
        masked = redact(text, field if isinstance(value, str) else "")
        return value if masked == text else masked

    try:
        arguments = orjson.loads(call.arguments)
        masked = visit(arguments)
        return call if masked == arguments else call._replace(arguments=orjson.dumps(masked).decode())
    except (orjson.JSONDecodeError, orjson.JSONEncodeError, RecursionError):
        return call._replace(arguments=redact(call.arguments, ""))
