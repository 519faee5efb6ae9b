"""Answers summary requests, from the cache or from the right summarizer. Needs no Kafka."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self
from weakref import WeakValueDictionary

import httpx

from ctxstream.streams.config import Configuration
from ctxstream.streams.observability.metrics import SummaryMetrics
from ctxstream.streams.records.events import ForgetRequest, SummaryEvent, SummaryRequest
from ctxstream.streams.summarizer.cache import CacheKey, SummaryAnswer, SummaryCache
from ctxstream.streams.summarizer.endpoint import Endpoint, new_http_client
from ctxstream.streams.summarizer.failure import UNUSABLE_ANSWERS, ModelCallFailed, Reason
from ctxstream.streams.summarizer.summarizer import Summarizer, UsageLimits

log = logging.getLogger(__name__)

DEFAULT = "default"
_LOGGED_AS_ERRORS = {Reason.AUTH, Reason.QUOTA, Reason.INTERNAL}
_LOG_EVERY_SECONDS = 10


class Summaries:
    """Use it in `async with`, and call `answer` for each request."""

    def __init__(self, config: Configuration, directory: Path | None) -> None:
        """The cache is kept in `directory`, or in memory. Raises `CtxstreamError` for a bad key or directory."""
        self.metrics = SummaryMetrics(self._statuses, lambda: self.cache.size)
        self._client: httpx.AsyncClient | None = None
        self._summarizers: dict[str, Summarizer] = {}
        self._share = 1.0
        self._same_content: WeakValueDictionary[CacheKey, asyncio.Lock] = WeakValueDictionary()
        self._running: dict[asyncio.Timeout, SummaryRequest] = {}
        self._quiet_until: dict[tuple[str, Reason], float] = {}
        self.configure(config)
        self.cache = SummaryCache(directory)
        self.cache.drop_expired()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._client is not None:
            await self._client.aclose()
        self.cache.close()

    @property
    def names(self) -> list[str]:
        """The configured summarizers are named `default` and `profile:NAME`."""
        return list(self._summarizers)

    def configure(self, config: Configuration) -> None:
        """Apply a new configuration. Spending carries over. On `ConfigError` nothing changes."""
        service, summarizers = config.service, {}
        for profile, place, llm in service.summarizers():
            name = DEFAULT if profile is None else f"profile:{profile}"
            if (old := self._summarizers.get(name)) and old.config == llm:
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
        self._summarizers = summarizers

    async def answer(
        self, request: SummaryRequest, *, from_now: bool = False, on_start: Callable[[], None] = lambda: None
    ) -> SummaryEvent:
        """Return the summary, or the reason for none. `from_now` restarts the deadline, for recorded traffic.

        `on_start` is called if the request gets as far as calling the LLM.
        """
        summarizer = self._summarizers.get(f"profile:{request.profile or ''}") or self._summarizers.get(DEFAULT)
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
        """Return the tokens used today by each summarizer that has a daily limit."""
        limited = (each for each in self._summarizers.values() if each.config.tokens_per_day is not None)
        return {each.name: each.limits.spent_today for each in limited}

    def set_share(self, share: float, spent_today: Mapping[str, float]) -> None:
        """Use this share of each limit, continuing from what the partitions' previous owners spent today."""
        self._share = share
        for name, summarizer in self._summarizers.items():
            summarizer.limits.set_share(share, spent_today.get(name, 0))

    async def _cached_or_new(
        self, summarizer: Summarizer, request: SummaryRequest, deadline: float, on_start: Callable[[], None]
    ) -> SummaryAnswer:
        if self.cache.was_forgotten(request):
            raise ModelCallFailed(Reason.FORGOTTEN)
        key = CacheKey.of(request, summarizer.config)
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

    def _statuses(self) -> dict[str, tuple[int, int, float]]:
        summarizers = self._summarizers.items()
        return {name: (one.breaker_state, one.limits.running, one.limits.daily_use) for name, one in summarizers}
