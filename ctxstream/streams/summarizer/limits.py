"""Keep the calls to one LLM within the operator's limits on concurrency and on tokens for a minute and a day."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from ctxstream.streams.config.service import DAY_SECONDS, SummarizerConfig
from ctxstream.streams.summarizer.failure import ModelCallFailed, Reason

_MINUTE = 60


def today() -> int:
    """Return the UTC day, counted from 1970."""
    return int(time.time() // DAY_SECONDS)


@dataclass
class _Reservation:
    at: float
    day: int
    tokens: int = 0


class UsageLimits:
    """The configured limits are for all workers together. Each takes the share that it has of the partitions."""

    def __init__(self, config: SummarizerConfig, share: float) -> None:
        self.config, self.running = config, 0
        self._queue = asyncio.Lock()  # Fair: the first to wait is the first to run.
        self._slot_freed, self._tokens_freed = asyncio.Event(), asyncio.Event()
        self._last_minute: deque[_Reservation] = deque()
        self.set_share(share, 0)

    def set_share(self, share: float, spent_today: float) -> None:
        self._share, self._day, self._spent = share, today(), spent_today

    @property
    def spent_today(self) -> float:
        """Return today's tokens, scaled up from this worker's share to compare with `tokens_per_day`."""
        return self._spent if self._day == today() else 0

    @property
    def daily_use(self) -> float:
        limit = self.config.tokens_per_day
        return 0 if limit is None else self.spent_today / limit if limit else 1

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        async with self._queue:
            while self.running >= max(int(self.config.concurrency * self._share), 1):
                self._slot_freed.clear()
                await self._slot_freed.wait()
            self.running += 1
        try:
            yield
        finally:
            self.running -= 1
            self._slot_freed.set()

    async def reserve(self, tokens: int, deadline: float) -> _Reservation:
        """Wait until a call of about this size may be made, and set the tokens aside."""
        while (room_at := self._room_at(tokens, now := time.monotonic())) > now:
            if now >= deadline:
                raise ModelCallFailed(Reason.RATE_LIMITED, "tokens_per_minute is used up")
            self._tokens_freed.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(min(room_at, deadline) - now):
                    await self._tokens_freed.wait()
        self._last_minute.append(reservation := _Reservation(now, today()))
        self.settle(reservation, tokens)
        return reservation

    def settle(self, reservation: _Reservation, tokens: int) -> None:
        """Replace the estimate with what the call took."""
        if reservation.day == today():
            self._day, self._spent = today(), self.spent_today + (tokens - reservation.tokens) / self._share
        if tokens < reservation.tokens:
            self._tokens_freed.set()
        reservation.tokens = tokens

    def _room_at(self, tokens: int, now: float) -> float:
        """Return `now` if the limits allow the call, or else when the oldest call will be a minute old."""
        per_day, per_minute = self.config.tokens_per_day, self.config.tokens_per_minute
        if per_day is not None and self.spent_today + tokens / self._share > per_day:
            raise ModelCallFailed(Reason.DAILY_LIMIT)
        while self._last_minute and self._last_minute[0].at <= now - _MINUTE:
            self._last_minute.popleft()
        if per_minute is None:
            return now
        if tokens > per_minute:
            raise ModelCallFailed(Reason.RATE_LIMITED, f"one call of {tokens} tokens exceeds tokens_per_minute")
        used = sum(reservation.tokens for reservation in self._last_minute)
        # A call larger than this worker's share is allowed when no other was made in the last minute.
        return now if not used or used + tokens <= per_minute * self._share else self._last_minute[0].at + _MINUTE
