"""Parse the times and offsets that choose a part of a topic."""

import re
import sys
import time
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import NamedTuple

from ctxstream.processors.errors import CtxstreamError

_AGO = re.compile(r"(\d+(?:\.\d+)?) ?([smhd])")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_OFFSETS = re.compile(r"(?:(\d{1,9})=)?(\d{0,18}):(\d{0,18})")


class Bounds(NamedTuple):
    """Starts are included and ends are not. A record must lie within all the bounds given."""

    since: int | None = None
    until: int | None = None
    offsets: Mapping[int | None, range] = {}
    """These are by partition, and None stands for all that are not named. If any are given, others are left out."""

    @classmethod
    def parse(cls, since: str | None, until: str | None, offsets: Iterable[str]) -> "Bounds":
        bounds = cls(parse_time("--since", since), parse_time("--until", until), dict(map(_offsets, offsets)))
        if bounds.since is not None and bounds.until is not None and bounds.since >= bounds.until:
            raise CtxstreamError(f"--since {since} is not before --until {until}")
        return bounds

    def includes(self, at: int) -> bool:
        """Tell whether this time, in epoch milliseconds, lies within `since` and `until`."""
        return (self.since is None or at >= self.since) and (self.until is None or at < self.until)


def parse_time(option: str, text: str | None) -> int | None:
    """Read an age such as `24h`, an ISO 8601 time or epoch milliseconds, and return the last. Errors name `option`."""
    if text is None:
        return None
    if ago := _AGO.fullmatch(text.strip()):
        return max(int((time.time() - float(ago[1]) * _SECONDS[ago[2]]) * 1000), 0)
    if text.isdecimal() and len(text) == 13:
        return int(text)
    try:
        moment = datetime.fromisoformat(text.strip())
    except ValueError:
        examples = "24h, 2026-03-01, 2026-03-01T09:30+01:00, or epoch milliseconds"
        raise CtxstreamError(f"{option} {text}: expected a time such as {examples}") from None
    return max(round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000), 0)


def _offsets(text: str) -> tuple[int | None, range]:
    if not (match := _OFFSETS.fullmatch(text.strip())):
        raise CtxstreamError(f"--offsets {text}: expected START:END or PARTITION=START:END")
    if not (offsets := range(int(match[2] or 0), int(match[3] or sys.maxsize))):
        raise CtxstreamError(f"--offsets {text}: the start is not before the end")
    return int(match[1]) if match[1] else None, offsets
