"""Makes the calls to one LLM, within its limits and with retries. Times here are on the monotonic clock."""

import asyncio
import logging
import random
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from ctxstream.processors.settings.known_models import ModelEntry
from ctxstream.processors.tokens import count_text
from ctxstream.streams.config.service import DAY_SECONDS, SummarizerConfig
from ctxstream.streams.observability.metrics import SummarizerMetrics
from ctxstream.streams.records.events import SummaryRequest
from ctxstream.streams.session.cost import summary_price
from ctxstream.streams.summarizer.endpoint import Endpoint
from ctxstream.streams.summarizer.failure import ModelCallFailed, Reason
from ctxstream.streams.summarizer.prompt import Prompt, extract_summary, summarize_in_parts

log = logging.getLogger(__name__)

_MINUTE = 60
_ROOM_FOR_REASONING = 2048
_LONGEST_BACKOFF = 30
_ENDPOINT_FAULTS = {Reason.UNAVAILABLE, Reason.TIMEOUT, Reason.AUTH, Reason.QUOTA, Reason.BAD_RESPONSE}
_MAY_BE_BILLED = {Reason.TIMEOUT, Reason.BAD_RESPONSE}
_CLOSED, _HALF_OPEN, _OPEN = range(3)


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
        """Wait until `concurrency` allows one more request, and count it as running."""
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


@dataclass
class Summarizer:
    """Calls one LLM. While that keeps failing, a circuit breaker makes requests fall back without waiting on it."""

    name: str
    config: SummarizerConfig
    endpoint: Endpoint
    limits: UsageLimits
    metrics: SummarizerMetrics
    models: Mapping[str, ModelEntry] = field(default_factory=dict)
    """These are the operator's corrections to the table of models."""
    _failures: int = 0
    _next_trial: float = 0
    _paused_until: float = 0

    @property
    def breaker_state(self) -> int:
        """Closed admits every request, half open one, and open none."""
        if self._failures < self.config.breaker_failures:
            return _CLOSED
        return _HALF_OPEN if time.monotonic() >= self._next_trial else _OPEN

    async def summarize(self, request: SummaryRequest, deadline: float, on_start: Callable[[], None]) -> str:
        """Return the summary, or raise `ModelCallFailed`. `on_start` is called when the request leaves the queue."""
        if self.breaker_state == _OPEN:
            raise ModelCallFailed(Reason.CIRCUIT_OPEN)
        try:
            async with asyncio.timeout(deadline - time.monotonic()) as queueing, self.limits.slot():
                queueing.reschedule(None)  # From here on each step watches the deadline, and names its own reason.
                if self.breaker_state == _OPEN:
                    raise ModelCallFailed(Reason.CIRCUIT_OPEN)
                self._next_trial = time.monotonic() + self.config.breaker_seconds
                on_start()
                return await summarize_in_parts(request, self.config, partial(self._ask, request, deadline))
        except TimeoutError:
            raise ModelCallFailed(Reason.OVERDUE, "it waited for a free slot") from None

    async def _ask(self, request: SummaryRequest, deadline: float, prompt: Prompt) -> str:
        input_tokens = sum(map(count_text, prompt))
        if input_tokens > (self.config.max_input_tokens or input_tokens):
            raise ModelCallFailed(Reason.OVERFLOW)
        attempt = 1
        while True:
            while (pause := self._paused_until - time.monotonic()) > 0:
                if self._paused_until >= deadline:
                    raise ModelCallFailed(Reason.RATE_LIMITED, "the provider asked for a pause")
                await asyncio.sleep(pause)
            try:
                return extract_summary(await self._call(prompt, input_tokens, request, deadline), request.max_tokens)
            except ModelCallFailed as failure:
                wait = self._backoff(attempt, failure)
                if not failure.retry or attempt >= self.config.max_attempts or time.monotonic() + wait >= deadline:
                    raise
            await asyncio.sleep(wait)
            attempt += 1

    async def _call(self, prompt: Prompt, input_tokens: int, request: SummaryRequest, deadline: float) -> str:
        config = self.config
        if time.monotonic() >= deadline:
            raise ModelCallFailed(Reason.OVERDUE)
        reservation = await self.limits.reserve(input_tokens + request.max_tokens, deadline)
        cap = config.max_output_tokens or 2 * request.max_tokens + max(config.thinking_budget, _ROOM_FOR_REASONING)
        started = time.monotonic()
        seconds = min(deadline - started, config.timeout_seconds or deadline - started)
        try:
            completion = await self.endpoint.complete(config, prompt, cap, seconds)
        except ModelCallFailed as failure:
            self.limits.settle(reservation, input_tokens if failure.reason in _MAY_BE_BILLED else 0)
            self._note_call(started, failure)
            raise
        used_in = completion.input_tokens or input_tokens
        used_out = completion.output_tokens or count_text(completion.text)
        self.limits.settle(reservation, used_in + used_out)
        self._note_call(started, None)
        self.metrics.tokens.add("input", amount=used_in)
        self.metrics.tokens.add("output", amount=used_out)
        dollars = summary_price(config, self.models, used_in, used_out)
        self.metrics.cost.add(request.profile or "default", amount=dollars)
        if completion.flaw:
            raise ModelCallFailed(completion.flaw)
        return completion.text

    def _backoff(self, attempt: int, failure: ModelCallFailed) -> float:
        if failure.wait is not None:
            return failure.wait + random.uniform(0, min(failure.wait / 10, 1))
        return min(self.config.backoff_seconds * 2.0 ** (attempt - 1), _LONGEST_BACKOFF) * random.uniform(0.5, 1)

    def _note_call(self, started: float, failure: ModelCallFailed | None) -> None:
        """Count the call, and move the breaker or pause the other requests as its outcome demands."""
        config, now, outcome = self.config, time.monotonic(), failure.code if failure else "ok"
        self.metrics.calls.add(outcome)
        if outcome in ("ok", "timeout"):  # Refused connections are quick, and would flatter the figure.
            self.metrics.latency.observe(now - started)
        if failure is None:
            if self.breaker_state != _CLOSED:
                log.info("circuit breaker closed", extra={"summarizer": self.name})
            self._failures = 0
        elif failure.reason in _ENDPOINT_FAULTS:
            self._failures, self._next_trial = self._failures + 1, now + config.breaker_seconds
            if self._failures == config.breaker_failures:
                log.error("circuit breaker opened", extra={"summarizer": self.name, "reason": outcome})
        elif failure.reason is Reason.RATE_LIMITED and failure.wait:  # The limit is on the key, which all share.
            self._paused_until = max(self._paused_until, now + min(failure.wait, config.breaker_seconds))
