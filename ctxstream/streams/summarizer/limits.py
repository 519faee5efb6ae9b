"""Cost control for one summarizer: requests at once, tokens a minute and tokens a day.

The configured limits are for all workers together. Each takes the `share` of them that it has of the partitions.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from ctxstream.streams.config.summarizer import SummarizerConfig
from ctxstream.streams.summarizer.failure import NoSummary, Reason

_MINUTE = 60


def today() -> int:
    return int(time.time() // (24 * 3600))


@dataclass
class Reservation:
    at: float
    day: int
    tokens: int


class Limits:
    def __init__(self, config: SummarizerConfig, share: float = 1) -> None:
        self.config = config
        self.running = 0
        self._share = share
        self._queue = asyncio.Lock()  # Fair: the first to wait is the first to run.
        self._slot_freed, self._tokens_freed = asyncio.Event(), asyncio.Event()
        self._last_minute: deque[Reservation] = deque()
        self._day, self._spent = today(), 0.0

    @property
    def spent_today(self) -> float:
        """Scaled up from this worker's share, so that it compares with `tokens_per_day`."""
        return self._spent if self._day == today() else 0

    @property
    def daily_use(self) -> float:
        limit = self.config.tokens_per_day
        return 0 if limit is None else self.spent_today / limit if limit else 1

    def take_over(self, share: float, spent_today: float) -> None:
        self._share, self._day, self._spent = share, today(), spent_today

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

    async def reserve(self, tokens: int, deadline: float) -> Reservation:
        """Wait until a call of about this size may be made. `deadline` is on the monotonic clock."""
        while True:
            self._check_day(tokens)
            now = time.monotonic()
            if (room_at := self._room_at(tokens, now)) <= now:
                break
            if now >= deadline:
                raise NoSummary(Reason.RATE_LIMITED, "tokens_per_minute is used up")
            self._tokens_freed.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(min(room_at, deadline) - now):
                    await self._tokens_freed.wait()
        reservation = Reservation(now, today(), 0)
        self._last_minute.append(reservation)
        self.settle(reservation, tokens)
        return reservation

    def settle(self, reservation: Reservation, tokens: int) -> None:
        """Replace the estimate with what the call took."""
        if reservation.day == today():
            self._day, self._spent = today(), self.spent_today + (tokens - reservation.tokens) / self._share
        if tokens < reservation.tokens:
            self._tokens_freed.set()
        reservation.tokens = tokens

    def _check_day(self, tokens: int) -> None:
        limit = self.config.tokens_per_day
        if limit is not None and self.spent_today + tokens / self._share > limit:
            raise NoSummary(Reason.DAILY_LIMIT)

    def _room_at(self, tokens: int, now: float) -> float:
        """When the oldest call leaves the minute, or `now` if there is room."""
        while self._last_minute and self._last_minute[0].at <= now - _MINUTE:
            self._last_minute.popleft()
        if (limit := self.config.tokens_per_minute) is None:
            return now
        if tokens > limit:
            raise NoSummary(Reason.RATE_LIMITED, f"one call of {tokens} tokens exceeds tokens_per_minute")
        used = sum(reservation.tokens for reservation in self._last_minute)
        # A call that is larger than this worker's share has the minute to itself.
        return now if not used or used + tokens <= limit * self._share else self._last_minute[0].at + _MINUTE
