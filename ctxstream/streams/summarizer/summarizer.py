"""Makes the calls for one summary, with admission, limits and retries."""

import asyncio
import random
import time
from collections.abc import Callable, Mapping
from functools import partial

from ctxstream.processors.settings.known_models import ModelEntry
from ctxstream.processors.tokens import count_text
from ctxstream.streams.config.llm import SummarizerConfig
from ctxstream.streams.observability.metrics import SummarizerMetrics
from ctxstream.streams.records.events import SummaryRequest
from ctxstream.streams.session.cost import summary_price
from ctxstream.streams.summarizer.endpoint import SummaryEndpoint
from ctxstream.streams.summarizer.failure import ModelCallFailed, Reason
from ctxstream.streams.summarizer.limits import Breaker, BreakerState, UsageLimits
from ctxstream.streams.summarizer.prompt import Prompt, Shrinker, extract_summary

_ROOM_FOR_REASONING = 2048
_LONGEST_BACKOFF = 30
_ENDPOINT_FAULTS = {Reason.UNAVAILABLE, Reason.TIMEOUT, Reason.AUTH, Reason.QUOTA, Reason.BAD_RESPONSE}
_MAY_BE_BILLED = {Reason.TIMEOUT, Reason.BAD_RESPONSE}


class Summarizer:
    """Calls one configured LLM. Deadlines here are on the monotonic clock."""

    def __init__(
        self,
        name: str,
        config: SummarizerConfig,
        endpoint: SummaryEndpoint,
        limits: UsageLimits,
        metrics: SummarizerMetrics,
    ) -> None:
        self.name, self.config, self.limits = name, config, limits
        self.breaker = Breaker(name, config.breaker_failures, config.breaker_seconds)
        self.models: Mapping[str, ModelEntry] = {}
        """These are the operator's corrections to the table of models."""
        self._endpoint, self._metrics = endpoint, metrics
        self._paused_until = 0.0

    async def summarize(self, request: SummaryRequest, deadline: float, on_start: Callable[[], None]) -> str:
        """Return the summary, or raise `ModelCallFailed`. `on_start` is called when the request leaves the queue."""
        if self.breaker.state is BreakerState.OPEN:
            raise ModelCallFailed(Reason.CIRCUIT_OPEN)
        try:
            async with asyncio.timeout(deadline - time.monotonic()) as queueing, self.limits.slot():
                queueing.reschedule(None)  # From here on each step watches the deadline, and names its own reason.
                if not self.breaker.admit():
                    raise ModelCallFailed(Reason.CIRCUIT_OPEN)
                on_start()
                ask = partial(self._ask, request, deadline)
                return await Shrinker(request, self.config, ask).summarize()
        except TimeoutError:
            raise ModelCallFailed(Reason.OVERDUE, "it waited for a free slot") from None

    async def _ask(self, request: SummaryRequest, deadline: float, prompt: Prompt) -> str:
        input_tokens = count_text(prompt.instructions) + count_text(prompt.material)
        if input_tokens > (self.config.max_input_tokens or input_tokens):
            raise ModelCallFailed(Reason.OVERFLOW)
        attempt = 1
        while True:
            await self._wait_out_pause(deadline)
            try:
                return extract_summary(await self._call(prompt, input_tokens, request, deadline), request.max_tokens)
            except ModelCallFailed as failure:
                wait = self._backoff(attempt, failure)
                if not failure.retry or attempt >= self.config.max_attempts or time.monotonic() + wait >= deadline:
                    raise
            await asyncio.sleep(wait)
            attempt += 1

    async def _call(self, prompt: Prompt, input_tokens: int, request: SummaryRequest, deadline: float) -> str:
        max_tokens = request.max_tokens
        if time.monotonic() >= deadline:
            raise ModelCallFailed(Reason.OVERDUE)
        reservation = await self.limits.reserve(input_tokens + max_tokens, deadline)
        cap = self.config.max_output_tokens or 2 * max_tokens + max(self.config.thinking_budget, _ROOM_FOR_REASONING)
        started = time.monotonic()
        seconds = min(deadline - started, self.config.timeout_seconds or deadline - started)
        try:
            completion = await self._endpoint.complete(prompt, cap, seconds)
        except ModelCallFailed as failure:
            self.limits.settle(reservation, input_tokens if failure.reason in _MAY_BE_BILLED else 0)
            self._metrics.calls.add(failure.reason.value)
            if failure.reason is Reason.TIMEOUT:  # Refused connections are quick, and would flatter the figure.
                self._metrics.latency.observe(time.monotonic() - started)
            self._note_failure(failure)
            raise
        used_in = completion.input_tokens or input_tokens
        used_out = completion.output_tokens or count_text(completion.text)
        self.limits.settle(reservation, used_in + used_out)
        cost = summary_price(self.config, self.models, used_in, used_out)
        self._metrics.calls.add("ok")
        self._metrics.latency.observe(time.monotonic() - started)
        self._metrics.tokens.add("input", amount=used_in)
        self._metrics.tokens.add("output", amount=used_out)
        self._metrics.cost.add(request.profile or "default", amount=cost)
        self.breaker.succeeded()
        if completion.flaw:
            raise ModelCallFailed(completion.flaw)
        return completion.text

    def _backoff(self, attempt: int, failure: ModelCallFailed) -> float:
        if failure.wait is not None:
            return failure.wait + random.uniform(0, min(failure.wait / 10, 1))
        return min(self.config.backoff_seconds * 2.0 ** (attempt - 1), _LONGEST_BACKOFF) * random.uniform(0.5, 1)

    async def _wait_out_pause(self, deadline: float) -> None:
        while (pause := self._paused_until - time.monotonic()) > 0:
            if self._paused_until >= deadline:
                raise ModelCallFailed(Reason.RATE_LIMITED, "the provider asked for a pause")
            await asyncio.sleep(pause)

    def _note_failure(self, failure: ModelCallFailed) -> None:
        if failure.reason is Reason.RATE_LIMITED and failure.wait:
            # The limit is on the key, so other requests must wait too.
            pause = min(failure.wait, self.config.breaker_seconds)
            self._paused_until = max(self._paused_until, time.monotonic() + pause)
        if failure.reason in _ENDPOINT_FAULTS:
            self.breaker.failed(failure.reason)
