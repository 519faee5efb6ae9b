"""Answer summary requests from the cache or an LLM, within its limits. Deadlines are on the monotonic clock."""

import asyncio
import logging
import random
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

import httpx

from ctxstream.processors.settings.known_models import ModelEntry
from ctxstream.processors.tokens import count_text
from ctxstream.streams.config import Configuration
from ctxstream.streams.config.service import SummarizerConfig
from ctxstream.streams.observability.metrics import SummarizerMetrics, SummaryMetrics
from ctxstream.streams.records.events import ForgetRequest, SummaryEvent, SummaryRequest
from ctxstream.streams.session.cost import summary_price
from ctxstream.streams.summarizer.cache import CacheKey, SummaryAnswer, SummaryCache, cache_key
from ctxstream.streams.summarizer.endpoint import Endpoint
from ctxstream.streams.summarizer.failure import UNUSABLE_ANSWERS, ModelCallFailed, Reason
from ctxstream.streams.summarizer.limits import UsageLimits
from ctxstream.streams.summarizer.prompt import Prompt, extract_summary, summarize_in_parts
from ctxstream.streams.system.http_client import new_http_client

log = logging.getLogger(__name__)

DEFAULT = "default"
_LOGGED_AS_ERRORS = {Reason.AUTH, Reason.QUOTA, Reason.INTERNAL}
_LOG_EVERY_SECONDS = 10
_ROOM_FOR_REASONING = 2048
_LONGEST_BACKOFF = 30
_ENDPOINT_FAULTS = {Reason.UNAVAILABLE, Reason.TIMEOUT, Reason.AUTH, Reason.QUOTA, Reason.BAD_RESPONSE}
_MAY_BE_BILLED = {Reason.TIMEOUT, Reason.BAD_RESPONSE}
_CLOSED, _HALF_OPEN, _OPEN = range(3)


@dataclass
class Summarizer:
    """A summarizer calls one LLM. While that keeps failing, a circuit breaker makes requests fall back at once."""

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
        config, input_tokens, attempt = self.config, sum(map(count_text, prompt)), 1
        if input_tokens > (config.max_input_tokens or input_tokens):
            raise ModelCallFailed(Reason.OVERFLOW)
        while True:
            while (pause := self._paused_until - time.monotonic()) > 0:
                if self._paused_until >= deadline:
                    raise ModelCallFailed(Reason.RATE_LIMITED, "the provider asked for a pause")
                await asyncio.sleep(pause)
            try:
                return extract_summary(await self._call(prompt, input_tokens, request, deadline), request.max_tokens)
            except ModelCallFailed as failure:
                if failure.wait is None:
                    wait = min(config.backoff_seconds * 2 ** (attempt - 1), _LONGEST_BACKOFF) * random.uniform(0.5, 1)
                else:
                    wait = failure.wait + random.uniform(0, min(failure.wait / 10, 1))
                if not failure.retry or attempt >= config.max_attempts or time.monotonic() + wait >= deadline:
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
        self.metrics.cost.add(request.profile or DEFAULT, amount=summary_price(config, self.models, used_in, used_out))
        if completion.flaw:
            raise ModelCallFailed(completion.flaw)
        return completion.text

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


class Summaries(AbstractAsyncContextManager["Summaries"]):
    """The cache is kept in `directory`, or in memory. A bad key or directory raises `CtxstreamError`."""

    def __init__(self, config: Configuration, directory: Path | None) -> None:
        self.metrics = SummaryMetrics(lambda: self.summarizers, lambda: self.cache.size)
        self._client: httpx.AsyncClient | None = None
        self.summarizers: dict[str, Summarizer] = {}
        """They are named `default` and `profile:NAME`."""
        self._share = 1.0
        self._same_content: WeakValueDictionary[CacheKey, asyncio.Lock] = WeakValueDictionary()
        self._running: dict[asyncio.Timeout, SummaryRequest] = {}
        self._quiet_until: dict[tuple[str, Reason], float] = {}
        self.configure(config)
        self.cache = SummaryCache(directory)
        self.cache.drop_expired()

    async def __aexit__(self, *_: object) -> None:
        if self._client is not None:
            await self._client.aclose()
        self.cache.close()

    def configure(self, config: Configuration) -> None:
        """Apply a new configuration. Spending carries over. On `ConfigError` nothing changes."""
        service, summarizers = config.service, {}
        for profile, place, llm in service.summarizers():
            name = DEFAULT if profile is None else f"profile:{profile}"
            if (old := self.summarizers.get(name)) and old.config == llm:
                summarizers[name] = old
                continue
            self._client = self._client or new_http_client()  # An idle worker needs none, nor a usable proxy.
            limits = old.limits if old else UsageLimits(llm, self._share)
            summarizers[name] = Summarizer(name, llm, Endpoint(llm, self._client, place), limits, self.metrics.of[name])
        for summarizer in summarizers.values():
            summarizer.limits.config, summarizer.models = summarizer.config, config.settings().models
            served = [one for one in (None, *service.profiles) if service.summarizer_for(one) == summarizer.config]
            summarizer.metrics.requests.declare(reason.value for reason in Reason)
            summarizer.metrics.cost.declare(one or DEFAULT for one in served)
        self.summarizers = summarizers

    async def answer(
        self, request: SummaryRequest, *, from_now: bool = False, on_start: Callable[[], None] = lambda: None
    ) -> SummaryEvent:
        """Return the summary, or the reason for none. `from_now` restarts the deadline, for recorded traffic.

        `on_start` is called if the request gets as far as calling the LLM.
        """
        summarizer = self.summarizers.get(f"profile:{request.profile or ''}") or self.summarizers.get(DEFAULT)
        name, until_forgotten = summarizer.name if summarizer else DEFAULT, asyncio.timeout(None)
        self._running[until_forgotten] = request
        try:
            if summarizer is None:
                raise ModelCallFailed(Reason.NOT_CONFIGURED)
            seconds = summarizer.config.deadline_seconds
            if not from_now:
                seconds = min(seconds, request.deadline / 1000 - time.time())
            async with until_forgotten:
                answer = await self._cached_or_new(summarizer, request, time.monotonic() + seconds, on_start)
        except TimeoutError:
            answer = SummaryAnswer(None, Reason.FORGOTTEN.value)
        except ModelCallFailed as failure:
            answer = self._fall_back(name, failure)
        except Exception:  # One request must not stop the worker, which would only meet it again.
            log.exception("a summary request failed unexpectedly")
            answer = SummaryAnswer(None, Reason.INTERNAL.value)
        finally:
            del self._running[until_forgotten]
        self.metrics.of[name].requests.add(answer.reason or "ok")
        return SummaryEvent(request.session_id, request.id, int(time.time() * 1000), *answer)

    def forget(self, requests: Sequence[ForgetRequest]) -> None:
        """Erase these sessions from the cache, and end their earlier requests, whether under way or yet to come."""
        self.cache.forget(requests)
        sessions = {request.session_id for request in requests}
        for scope, running in self._running.items():
            if running.session_id in sessions and not scope.expired() and self.cache.was_forgotten(running):
                scope.reschedule(0)

    def spent_today(self) -> dict[str, float]:
        limited = (each for each in self.summarizers.values() if each.config.tokens_per_day is not None)
        return {each.name: each.limits.spent_today for each in limited}

    def set_share(self, share: float, spent_today: Mapping[str, float]) -> None:
        """Use this share of each limit, continuing from what the partitions' previous owners spent today."""
        self._share = share
        for name, summarizer in self.summarizers.items():
            summarizer.limits.set_share(share, spent_today.get(name, 0))

    async def _cached_or_new(
        self, summarizer: Summarizer, request: SummaryRequest, deadline: float, on_start: Callable[[], None]
    ) -> SummaryAnswer:
        if self.cache.was_forgotten(request):
            raise ModelCallFailed(Reason.FORGOTTEN)
        key = cache_key(request, summarizer.config)
        async with self._same_content.setdefault(key, asyncio.Lock()):  # A repeat waits, then finds the cache filled.
            answer = self.cache.get(key, request.requested_at)
            summarizer.metrics.lookups.add("miss" if answer is None else "hit")
            if answer is not None:
                return answer
            if time.monotonic() >= deadline:
                raise ModelCallFailed(Reason.OVERDUE)
            try:
                answer = SummaryAnswer(await summarizer.summarize(request, deadline, on_start))
            except ModelCallFailed as failure:
                if failure.reason not in UNUSABLE_ANSWERS | {Reason.OVERFLOW}:
                    raise
                answer = self._fall_back(summarizer.name, failure)
            if self.cache.was_forgotten(request):  # The answer and the `forget` came in the same moment.
                raise ModelCallFailed(Reason.FORGOTTEN)
            self.cache.put(key, request.requested_at, answer, summarizer.name, summarizer.config)
            return answer

    def _fall_back(self, name: str, failure: ModelCallFailed) -> SummaryAnswer:
        kind, now = (name, failure.reason), time.monotonic()
        if failure.reason is not Reason.FORGOTTEN and now >= self._quiet_until.get(kind, 0):
            self._quiet_until[kind] = now + _LOG_EVERY_SECONDS
            level = logging.ERROR if failure.reason in _LOGGED_AS_ERRORS else logging.WARNING
            log.log(level, "no LLM summary", extra={"summarizer": name, "reason": kind[1], "detail": failure.detail})
        return SummaryAnswer(None, failure.reason.value)
