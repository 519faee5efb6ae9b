"""Mask secrets. Summaries and recall are made from the masked text, so nothing reaches an LLM unmasked."""

import re
from typing import Any

import orjson

from ctxstream.processors.messages.json_text import dumps, loads
from ctxstream.processors.messages.message import Message
from ctxstream.processors.pausing import may_pause
from ctxstream.processors.plugin.base import MessageTransform
from ctxstream.processors.plugin.context import Scope
from ctxstream.processors.settings.session import SessionConfig

_SECRET_NAME = r"(?:password|passwd|secret|secret[_-]?(?:access[_-]?)?key|api[_-]?key|(?:access|auth)[_-]?token)"
_ASSIGNED = rf"(?i:{_SECRET_NAME})\\*+[\"']?\s{{0,4}}[:=]\s{{0,4}}"
_SECRETS = (
    r"-----BEGIN [A-Z ]{0,32}PRIVATE KEY-----[^-]*+(?:-(?!----)[^-]*+)*+(?:-----END [A-Z ]{0,32}-----)?",
    r"\b(?:sk|rk)[-_][\w-]{20,}+",
    r"\b(?:gh[pousr]_|github_pat_|glpat-|hf_|xox[abprs]-|AIza)[\w-]{20,}+",
    r"\b(?:AKIA|ASIA)[A-Z0-9]{16}\b",
    r"(?<![\w-])eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*+",
    r"(?i:\bbearer) (?P<secret>[\w.~+/=-]{16,}+)",
    r"://[^\s:/@]{1,128}+:(?P<secret>[^\s/@]{1,256}+)@",
    # Quotes may be escaped any number of times, as in JSON that a log line quotes.
    rf"{_ASSIGNED}(?P<quote>\\*+[\"'])(?P<secret>(?:(?!(?P=quote))(?:\\++.|[^\\\n]))++)",
    rf"{_ASSIGNED}(?P<secret>\{{[^{{}}]{{1,2048}}+\}}|\[[^][]{{1,2048}}+\]|(?!\\*+[\"'])[^\s\"',;&]{{4,}}+)",
)
_IS_SECRET_NAME = re.compile(rf"{_SECRET_NAME}$", re.IGNORECASE)


class RedactionProcessor(MessageTransform):
    """Active with `redact` or `redact_patterns`. If a pattern has a group named `secret`, only that is masked.

    Signed thinking blocks and `reasoning_content` must go back to the model as it wrote them, and are left alone.
    """

    redacts = True

    def applies(self, settings: SessionConfig) -> bool:
        return settings.redact or bool(settings.redact_patterns)

    def transform_message(self, message: Message, scope: Scope) -> Message:
        redactor = _Redactor(scope)
        return message.map_all_text(redactor.text, redactor.json)


class _Redactor:
    def __init__(self, scope: Scope) -> None:
        self._scope, self._settings = scope, scope.settings
        self._patterns = (_SECRETS if scope.settings.redact else ()) + scope.settings.redact_patterns

    def text(self, text: str) -> str:
        if not text.lstrip().startswith(("{", "[")):
            return self._masked(text, self._patterns)
        # An operator's pattern may span a name and its value, so it sees the whole text first.
        return self.json(self._masked(text, self._settings.redact_patterns))

    def json(self, text: str) -> str:
        """Masks value by value, so that JSON stays valid and no escape hides a secret."""
        try:
            masked = self._value(value := loads(text), False)
            return text if masked == value else dumps(masked).decode()
        except (orjson.JSONDecodeError, orjson.JSONEncodeError, RecursionError):
            return self._masked(text, self._patterns)

    def _value(self, value: Any, is_secret: bool) -> Any:
        if isinstance(value, dict):
            return {
                self.text(key): self._value(item, is_secret or self._names_secret(key)) for key, item in value.items()
            }
        if isinstance(value, list):
            return [self._value(item, is_secret) for item in value]
        if value is None or value == "" or isinstance(value, bool):
            return value
        self._scope.count("masked", is_secret)
        masked = self._settings.texts.redacted if is_secret else self.text(str(value))
        return value if masked == str(value) else masked

    def _names_secret(self, key: str) -> bool:
        return self._settings.redact and bool(_IS_SECRET_NAME.search(key))

    def _masked(self, text: str, patterns: tuple[str, ...]) -> str:
        for pattern in patterns:
            may_pause()
            text = re.sub(pattern, self._mask, text)
        return text

    def _mask(self, match: re.Match[str]) -> str:
        self._scope.count("masked", bool(match[0]))
        start, end = match.span("secret") if match.groupdict().get("secret") else match.span()
        around = match.string[match.start() : start], match.string[end : match.end()]
        return self._settings.texts.redacted.join(around) if match[0] else ""
