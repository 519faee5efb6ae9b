"""What a failed call means, and whether to try again."""

import math
import re
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from ctxstream.streams.summarizer.failure import NoSummary, Reason

_QUOTA = re.compile(r"insufficient_quota|enforced_spend_limit_reached|credit balance is too low")
_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size_error|prompt is too long|exceed context limit"
    r"|exceeds the maximum number of tokens allowed|maximum context length|exceeds the available context size"
)


def classify(status: int, headers: Mapping[str, str], body: Any) -> NoSummary:
    said, codes = _explanation(body)
    reason = _reason(status, f"{codes} {said}".lower())
    retry = reason in (Reason.UNAVAILABLE, Reason.RATE_LIMITED)
    if (advice := headers.get("x-should-retry")) and (retry or reason is Reason.BAD_REQUEST):
        retry = {"true": True, "false": False}.get(advice, retry)
    return NoSummary(reason, f"HTTP {status}", retry=retry, wait=_requested_wait(headers), said=said)


def _reason(status: int, words: str) -> Reason:
    if status in (401, 403):
        return Reason.AUTH
    if status == 402 or _QUOTA.search(words):
        return Reason.QUOTA
    if status == 429:
        return Reason.RATE_LIMITED
    if status == 413 or (_OVERFLOW.search(words) and "string_above_max_length" not in words):
        return Reason.OVERFLOW
    # Some gateways report a failure upstream in a body with status 200.
    return Reason.UNAVAILABLE if status in (200, 408, 409) or status >= 500 else Reason.BAD_REQUEST


def _explanation(body: Any) -> tuple[str, str]:
    """The error's message, and its codes."""
    if isinstance(body, list) and body:  # Gemini wraps it in a list.
        body = body[0]
    error = body.get("error", body) if isinstance(body, dict) else body
    if not isinstance(error, dict):
        return (error if isinstance(error, str) else ""), ""
    return str(error.get("message") or ""), " ".join(str(error.get(name)) for name in ("type", "code", "details"))


def _requested_wait(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        try:
            seconds = float(headers[name]) * unit
        except (KeyError, ValueError):
            continue
        if math.isfinite(seconds) and seconds >= 0:
            return seconds
    try:
        date = parsedate_tz(headers.get("retry-after", ""))
        return None if date is None else max(mktime_tz(date) - time.time(), 0)
    except (ValueError, OverflowError):
        return None
