"""Classify the ways in which a call to a model can fail."""

import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from enum import StrEnum
from typing import Any

from ctxstream.processors.tokens.calibration import is_overflow

_QUOTA = re.compile(
    r"insufficient_quota|enforced_spend_limit_reached|(spend|usage)_limit_exceeded|credit_balance_exhausted"
    r"|billing_not_active|credit balance is too low|reached your specified (workspace )?api usage limits"
)
_FLAGGED = re.compile(r"flagged_input|requires moderation|input was flagged")  # OpenRouter's 403.
_BAD_KEY = re.compile(r"api_key_invalid|api key (not valid|expired)|pass a valid api key")  # Gemini's 400.
_ABOVE_RATE_LIMIT = re.compile(r"request too large for")  # A 429 for one call that exceeds a minute's tokens.
_RETRY_DELAY = re.compile(r"retrydelay\W+(\d{1,9}(?:\.\d+)?)s")  # Gemini gives it in the body, not in a header.


class Reason(StrEnum):
    """A reason says why there is no summary. Records, logs and metric labels hold these words, never a server's."""

    # No call was made.
    NOT_CONFIGURED = "not_configured"
    EMPTY_INPUT = "empty_input"
    OVERDUE = "overdue"
    CIRCUIT_OPEN = "circuit_open"
    DAILY_LIMIT = "daily_limit"
    FORGOTTEN = "forgotten"
    # The call failed.
    UNAVAILABLE = "unavailable"
    TIMEOUT = "timeout"
    RATE_LIMITED = "rate_limited"
    AUTH = "auth"
    QUOTA = "quota"
    OVERFLOW = "overflow"
    BAD_REQUEST = "bad_request"
    BAD_RESPONSE = "bad_response"
    # The model answered, but not with a summary.
    BLANK = "blank"
    CUT_OFF = "cut_off"
    REFUSED = "refused"
    TOO_LONG = "too_long"
    # A fault in ctxstream.
    INTERNAL = "internal"


UNUSABLE_ANSWERS = frozenset({Reason.BLANK, Reason.CUT_OFF, Reason.REFUSED, Reason.TOO_LONG})


@dataclass(eq=False, repr=False)
class ModelCallFailed(Exception):
    reason: Reason
    detail: str = ""
    """This is in our own words, so it is safe to log."""
    retry: bool = False
    wait: float | None = None
    """The server asked for a pause of this many seconds."""
    said: str = ""
    """The server's own message may quote the conversation, so it is never logged."""

    @property
    def code(self) -> str:
        """A span names the failure by this."""
        return self.reason.value


def classify(status: int, headers: Mapping[str, str], body: Any) -> ModelCallFailed:
    words = str(body).lower()
    reason = _reason(status, words)
    retry = reason in (Reason.UNAVAILABLE, Reason.RATE_LIMITED)
    if (advice := headers.get("x-should-retry")) and (retry or reason is Reason.BAD_REQUEST):
        retry = {"true": True, "false": False}.get(advice, retry)
    return ModelCallFailed(reason, f"HTTP {status}", retry, _requested_wait(headers, words), _message_in(body))


def _reason(status: int, words: str) -> Reason:
    if status == 403 and _FLAGGED.search(words):
        return Reason.REFUSED
    if status in (401, 403) or (status == 400 and _BAD_KEY.search(words)):
        return Reason.AUTH
    if status == 402 or _QUOTA.search(words):
        return Reason.QUOTA
    if status == 429:
        return Reason.OVERFLOW if _ABOVE_RATE_LIMIT.search(words) else Reason.RATE_LIMITED
    if status == 413 or is_overflow(words):
        return Reason.OVERFLOW
    # Some gateways report a failure upstream in a body with status 200.
    return Reason.UNAVAILABLE if status in (200, 408, 409) or status >= 500 else Reason.BAD_REQUEST


def _message_in(body: Any) -> str:
    if isinstance(body, list) and body:  # Gemini wraps it in a list.
        body = body[0]
    error = body.get("error", body) if isinstance(body, dict) else body
    return str((error.get("message") if isinstance(error, dict) else error) or "")


def _requested_wait(headers: Mapping[str, str], words: str) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if 0 <= (seconds := float(headers[name]) * unit) < math.inf:
                return seconds
    if delay := _RETRY_DELAY.search(words):
        return float(delay[1])
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(headers.get("retry-after", "")):
            return max(mktime_tz(date) - time.time(), 0)
    return None
