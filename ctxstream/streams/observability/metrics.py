"""Declare the metrics of the two workers and the gateway. Update them from the event loop's thread only."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import groupby
from operator import itemgetter
from typing import Any, get_args

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from ctxstream.processors import ContextResult
from ctxstream.processors.settings.session import Target
from ctxstream.streams.config import Configuration
from ctxstream.streams.config.reload import log_shutdown
from ctxstream.streams.kafka.client import Client
from ctxstream.streams.observability.instruments import MAX_PENDING, NAMESPACE, Groups, Instruments, Labels, Number
from ctxstream.streams.records.reply import Tokens
from ctxstream.streams.records.wire import DEAD_LETTERED, ERROR_CODES, MALFORMED
from ctxstream.streams.session.cost import NANODOLLARS, Cost
from ctxstream.streams.session.outputs import Outputs, Report
from ctxstream.streams.session.settings import Variant

log = logging.getLogger(__name__)

_PROCESSOR_SECONDS = (1e-6, 2.5e-6, 5e-6, 1e-5, 2.5e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 0.01, 0.05, 0.25, 1, 5)
_TURN_SECONDS = (0.002, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300)
_SUMMARY_SECONDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 30, 60, 120, 300)
_LLM_SECONDS = (0.1, 0.25, 0.5, 1, 2, 4, 6, 10, 15, 20, 30, 45, 60, 90, 120, 300)
_PROXY_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_TOKENS = tuple(250 * 2**power for power in range(15))
_SHARES = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 1)
_COUNT_RATIOS = (0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 1, 1.02, 1.05, 1.1, 1.25, 1.5, 2, 4)

_ACTIONS = ("cleared", "summarized", "cut", "recalled", "summary_requested", "summary_applied")
_REPORTS = ("usage", "unusable_usage", "overflow")
_SIDES = ("with", "without")


class WorkerMetrics:
    """Every service has these metrics, with the name of its command as the label `worker`."""

    def __init__(self, worker: str) -> None:
        self.instruments, self._registry = Instruments(), CollectorRegistry()
        self._registry.register(self.instruments)
        ProcessCollector(NAMESPACE, registry=self._registry)
        self._lag: dict[Labels, float] = {}
        self._config: dict[Labels, float] = {}
        new = self.instruments.labelled({"worker": worker})
        self._ready = new.gauge("ready", "1 while /readyz answers 200.")
        self.rebalances = new.counter("rebalances", "Changes of this worker's partitions.")
        codes = (*DEAD_LETTERED, MALFORMED)
        self.dead_letters = new.counters("dead_letters", "Records set aside, by error code.", reason=codes)
        self._reloads = new.counters("config_reloads", "Attempts to load a change.", outcome=("applied", "refused"))
        new.computed("config_info", "The configuration in force.", lambda: self._config, "digest")
        new.computed("consumer_lag", "This worker's unhandled records.", lambda: self._lag, "topic", "partition")
        meaning = "Time for which brokers held this worker's connections back, because of a quota."
        new.total("kafka_throttled_seconds", meaning, lambda: Client.throttled_seconds)

    def render(self, ready: bool) -> bytes:
        """Return the page that Prometheus scrapes. Any thread may call this."""
        self._ready.value = ready
        return generate_latest(self._registry)

    def set_lag(self, lag: Mapping[tuple[str, int], int]) -> None:
        """Set the lag of every partition that this worker owns now."""
        self._lag = {(topic, str(partition)): count for (topic, partition), count in lag.items()}

    def configured(self, config: Configuration, reload_outcome: str | None = None) -> None:
        self._config = {(config.digest,): 1}
        if reload_outcome:
            self._reloads.add(reload_outcome)


class StreamMetrics(WorkerMetrics):
    def __init__(self) -> None:
        super().__init__("process")
        new = self.instruments
        self._under = Groups(new, _TurnMetrics, *Variant._fields)
        self._summary_wait = new.histogram("llm_wait_seconds", "Time until a summary is answered.", _SUMMARY_SECONDS)
        meaning = "Turns answered under the default, because the session's own choice was removed."
        self._fallbacks = new.counters("fallbacks", meaning, setting=Variant._fields)
        self._ended = new.counters("sessions_ended", "Sessions that have ended.", reason=("expired", "forgotten"))
        self.live_sessions = new.gauge("live_sessions", "Sessions with a history in this worker's partitions.")
        self.cached_sessions = new.gauge("cached_sessions", "Sessions held in memory.")
        self.cached_bytes = new.gauge("cached_session_bytes", "Estimated size of the sessions in memory.")
        self.restore_remaining = new.gauge("restore_remaining_records", "Changelog records still to be read.")
        self.restored = new.counter("restored_records", "Changelog records applied to the local store.")
        self.lost = new.gauge("lost_records", "Records that Kafka deleted unread. No turn is answered meanwhile.")
        self.repaired_holes = new.counter("repaired_holes", "Batches that were skipped, and read again.")
        self._warned_of: set[tuple[str, str]] = set()
        self._checked_model: str | None = None

    def configured(self, config: Configuration, reload_outcome: str | None = None) -> None:
        """Also show each profile's series at zero, so that a rate sees its first turns."""
        super().configured(config, reload_outcome)
        self._warned_of.clear()
        for settings in config.profiles().values():
            self._under[Variant.of(settings)]

    def stepped(self, outputs: Outputs, costs: Iterable[Cost] = ()) -> None:
        """Count a step of any event, its dead letter included. `costs` are what `charge` returned for it."""
        if outputs.ended:
            self._ended.add(outputs.ended)
        if outputs.summary_wait_ms is not None:
            self._summary_wait.observe(outputs.summary_wait_ms / 1000)
        if (reply := outputs.reply) is None:
            return
        turn = self._under[outputs.variant]
        turn.replies[reply.status, reply.error_code or ""].value += 1
        if (result := outputs.result) is not None:
            turn.requested(result)
            if result.settings.model != self._checked_model:  # A session may choose its own model.
                self._checked_model = result.settings.model
                log_shutdown(result.settings)
        for cost in costs:
            turn.charged(cost)
        for report in outputs.reports:
            turn.reported(report)
        if outputs.removed:
            self._fell_back(outputs.removed)
        if outputs.dead_letter is not None:
            self.dead_letters.add(outputs.dead_letter.code)
        if outputs.failure is not None:
            turn.processors[outputs.failure.processor].errors.value += 1

    def replied(self, turns: Iterable[tuple[int, Variant]]) -> None:
        """Note that Kafka has acknowledged these replies, given as `event.source.at` and `outputs.variant`."""
        now, self._checked_model = time.time() * 1000, None  # The day may have changed.
        for variant, run in groupby(turns, itemgetter(1)):
            # Another machine's clock stamped each turn, and may be ahead of ours.
            self._under[variant].latency.observe(*[(now - at) / 1000 if now > at else 0.0 for at, _ in run])

    def _fell_back(self, removed: Mapping[str, str]) -> None:
        for setting, name in removed.items():
            self._fallbacks.add(setting)
            if (setting, name) not in self._warned_of:
                self._warned_of.add((setting, name))
                message = "sessions have chosen a profile or pipeline that was removed, and fall back to the default"
                log.warning(message, extra={setting: name})


class _TurnMetrics:
    def __init__(self, new: Instruments) -> None:
        self.replies = new.counters("turns", "Replies, by status and error code.", status=["error"], code=ERROR_CODES)
        self.replies.declare(["ok", "stored"], [""])
        meaning = "From a turn reaching Kafka to Kafka acknowledging its reply."
        self.latency = new.histogram("turn_latency_seconds", meaning, _TURN_SECONDS)
        self.processors = Groups(new, _ProcessorMetrics, "processor")

        self._context = new.histogram("context_tokens", "Input tokens of each request.", _TOKENS)
        self._history = new.histogram("history_tokens", "The same without compaction.", _TOKENS)
        self._compression = new.histogram("compression_ratio", "Context tokens over history tokens.", _SHARES)
        self._budget_use = new.histogram("budget_use_ratio", "Context tokens over the budget.", _SHARES)
        self._reused = new.counter("prefix_reused_tokens", "Tokens that repeat the last request's start.")
        self._actions = new.counters("compaction_actions", "What compaction did.", action=_ACTIONS)
        meaning = "Requests with a summary, by its source and why it fell back."
        self._summaries = new.counters("summarized_contexts", meaning, source=("llm", "local"), reason=[""])

        self._charges = new.counters("input_charged_dollars", "The input's cost, before refunds.", side=_SIDES)
        self._refunds = new.counters("input_refunded_dollars", "What usage and overflows took back.", side=_SIDES)
        self._reports = new.counters("model_reports", "What turns said of the last request.", kind=_REPORTS)
        self._estimated = new.counter("estimated_input_tokens", "Our count of requests whose usage came back.")
        self._reported = new.counter("reported_input_tokens", "The model API's count of the same requests.")
        self._cached = new.counter("reported_cached_tokens", "What it read of them from its cache.")
        self._ratio = new.histogram("reported_over_estimated_ratio", "The model API's count over ours.", _COUNT_RATIOS)
        self._requests_skipping = cache(self._count_skips)

    def requested(self, result: ContextResult) -> None:
        context, history, budget = result.tokens
        self._context.pending.append(context)
        self._history.pending.append(history)
        self._compression.pending.append(context / history if history else 1.0)
        self._budget_use.pending.append(context / budget)
        self._reused.value += result.reused_tokens
        if (summary := result.summary) is not None:
            self._summaries[summary.source, summary.reason or ""].value += 1
        for action in result.actions:
            self._actions.add(action, amount=result.actions[action])
        self._requests_skipping(result.skipped).value += 1
        for step in result.steps:
            series = self.processors[step.name]
            series.seconds.pending.append(step.seconds)
            if step.token_change:
                (series.added if step.token_change > 0 else series.removed).value += abs(step.token_change)
            if step.error is not None:
                series.errors.value += 1
        if len(self._context.pending) >= MAX_PENDING:
            timings = [series.seconds for series in self.processors.values()]
            for histogram in (self._context, self._history, self._compression, self._budget_use, *timings):
                histogram.fold()

    def charged(self, cost: Cost) -> None:
        """A counter cannot fall, so corrections downwards have a counter of their own."""
        if cost.is_priced:
            (self._charges if cost.sent > 0 else self._refunds)["with",].value += abs(cost.sent) / NANODOLLARS
            (self._charges if cost.whole > 0 else self._refunds)["without",].value += abs(cost.whole) / NANODOLLARS

    def reported(self, report: Report) -> None:
        self._reports.add(report.kind)
        if usage := report.usage:
            self._estimated.value += report.estimated
            self._reported.value += usage.input_tokens
            self._cached.value += usage.cache_read or 0
            self._ratio.observe(usage.input_tokens / report.estimated)

    def _count_skips(self, names: Sequence[str]) -> Number:
        """A plan skips the same processors in every request, so they share one count."""
        requests = Number()
        for name in names:
            self.processors[name].skips.append(requests)
        return requests


class _ProcessorMetrics:
    def __init__(self, new: Instruments) -> None:
        self.seconds = new.histogram("processor_duration_seconds", "Time for a request.", _PROCESSOR_SECONDS)
        self.added = new.counter("processor_tokens_added", "Tokens added, each counted once.")
        self.removed = new.counter("processor_tokens_removed", "Tokens removed, each counted once.")
        self.errors = new.counter("processor_errors", "Failures, under either error policy.")
        self.skips: list[Number] = []
        meaning = "Requests in which a processor had nothing to do."
        new.total("processor_skips", meaning, lambda: sum(requests.value for requests in self.skips))


class SummaryMetrics(WorkerMetrics):
    """The label `summarizer` is `default` or `profile:NAME`."""

    def __init__(self, summarizers: Callable[[], Mapping[str, Any]], cache_bytes: Callable[[], int]) -> None:
        """Each scrape calls both functions. The first returns the `Summarizer`s in use, by name."""
        super().__init__("summarize")
        new = self.instruments
        self.of = Groups(new, SummarizerMetrics, "summarizer")
        new.computed("llm_cache_bytes", "The size of the cached answers.", lambda: {(): cache_bytes()})

        def gauge(name: str, meaning: str, read: Callable[[Any], float]) -> None:
            new.computed(name, meaning, lambda: {(key,): read(one) for key, one in summarizers().items()}, "summarizer")

        meaning = "The circuit breaker: 0 closed, 1 about to try again, 2 open."
        gauge("llm_breaker_state", meaning, lambda one: one.breaker_state)
        meaning = "Requests that hold one of the summarizer's slots."
        gauge("llm_running_requests", meaning, lambda one: one.limits.running)
        meaning = "How much of this worker's share of tokens_per_day is spent; 0 with no limit."
        gauge("llm_daily_budget_use_ratio", meaning, lambda one: one.limits.daily_use)

    @property
    def dollars(self) -> float:
        return sum(cost.value for summarizer in self.of.values() for cost in summarizer.cost.values())


class SummarizerMetrics:
    def __init__(self, new: Instruments) -> None:
        self.requests = new.counters("llm_requests", "Requests answered: ok, or why not.", outcome=["ok"])
        self.lookups = new.counters("llm_cache_lookups", "Cache hits and misses.", result=("hit", "miss"))
        self.calls = new.counters("llm_calls", "HTTP calls, retries included: ok, or the failure.", outcome=["ok"])
        self.latency = new.histogram("llm_latency_seconds", "Calls that were answered or timed out.", _LLM_SECONDS)
        self.tokens = new.counters("llm_tokens", "Tokens of answered calls.", direction=("input", "output"))
        self.cost = new.counters("llm_cost", "Those tokens in dollars, by the profile that asked.", profile=())


class GatewayMetrics(WorkerMetrics):
    def __init__(self) -> None:
        super().__init__("gateway")
        new, apis = self.instruments, [target for target in get_args(Target) if target != "bedrock"]
        self.responses = new.counters("gateway_responses", "HTTP responses.", route=("turns", "proxy"), status=["200"])
        self.calls = new.counters("proxy_calls", "Calls for a model's answer.", api=(), outcome=(), reason=())
        self.calls.declare(apis, ["managed"], ["", "timeout", "unavailable"])
        self.calls.declare(apis, ["unchanged", "refused"], ["overloaded"])
        meaning = "Their input, before and after ctxstream."
        self._tokens = new.counters("proxy_tokens", meaning, outcome=("managed", "observed"), stage=("before", "after"))
        self.wait = new.histogram("proxy_wait_seconds", "The time taken to get a request.", _PROXY_SECONDS)
        self._open_calls = new.gauge("proxy_open_calls", "Calls under way, streams included.")
        meaning = "Overflow errors, and answers that broke off."
        self.upstream_faults = new.counters("proxy_upstream_faults", meaning, kind=("overflow", "broken_answer"))

    def sized(self, outcome: str, tokens: Tokens | None) -> None:
        if tokens:
            self._tokens.add(outcome, "before", amount=tokens.history)
            self._tokens.add(outcome, "after", amount=tokens.context)

    @contextmanager
    def open_call(self) -> Iterator[None]:
        self._open_calls.value += 1
        try:
            yield
        finally:
            self._open_calls.value -= 1
