"""The metrics of `ctxstream process`."""

import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ctxstream.streams.config.shutdowns import log_shutdown
from ctxstream.streams.observability.instruments import Histogram, Number
from ctxstream.streams.observability.worker_metrics import WorkerMetrics
from ctxstream.streams.records.refusal import ERROR_CODES

if TYPE_CHECKING:
    from ctxstream.processors.engine.result import ContextResult
    from ctxstream.streams.session.outputs import Outputs
    from ctxstream.streams.session.reports import Report

_PROCESSOR_SECONDS = (1e-6, 2.5e-6, 5e-6, 1e-5, 2.5e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 0.01, 0.05, 0.25, 1, 5)
_LATENCY_SECONDS = (0.002, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300)
_WAIT_SECONDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 30, 60, 120, 300)
_TOKENS = tuple(250 * 2**power for power in range(15))
_SHARES = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 1)
_COUNT_RATIOS = (0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 1, 1.02, 1.05, 1.1, 1.25, 1.5, 2, 4)
_ACTIONS = ("condensed", "cleared", "summarized", "cut", "recalled", "summary_requested", "summary_applied")


class StreamMetrics(WorkerMetrics):
    """See `WorkerMetrics` for lag, rebalances, reloads and the dead letters that no step produced."""

    def __init__(self) -> None:
        super().__init__("process")
        new = self._instruments
        self._turns = new.counter("turns", "Replies, by status and error code.", "status", "code")
        self._turns.declare([("ok", ""), ("stored", ""), *(("error", code) for code in ERROR_CODES)])
        meaning = "From a turn reaching Kafka to Kafka acknowledging its reply."
        self._latency = new.histogram("turn_latency_seconds", meaning, _LATENCY_SECONDS)[()]
        self._declare_contexts()
        self._declare_reports()
        self._declare_processors()
        self._declare_state()

    def stepped(self, outputs: "Outputs") -> None:
        """Call once for each `step`, whatever the event. It counts `outputs.dead_letter` too."""
        if (reply := outputs.reply) is not None:
            self._turns[reply.status, reply.error_code or ""].value += 1
        if outputs.result is not None:
            self._count_context(outputs.result)
            self._count_processors(outputs.result)
            log_shutdown(outputs.result.settings)  # A session may choose its own model.
        for report in outputs.reports:
            self._count_report(report)
        if outputs.dead_letter is not None:
            self.dead_lettered(outputs.dead_letter.code)
        if outputs.failure is not None:
            self._errors[outputs.failure.processor,].value += 1
        if outputs.summary_wait_ms is not None:
            self._summary_wait.observe(max(outputs.summary_wait_ms, 0) / 1000)
        if outputs.ended is not None:
            self._ended[outputs.ended,].value += 1

    def replied(self, turn_times: Iterable[int]) -> None:
        """Call when Kafka has acknowledged replies, with `event.source.at` of each one's turn."""
        now, observe = time.time(), self._latency.observe
        for at in turn_times:
            seconds = now - at / 1000
            observe(seconds if seconds > 0 else 0)  # The turn was stamped by another machine's clock.

    def set_sessions(self, live: int, cached: int, cached_bytes: int) -> None:
        """Sessions with a history in this worker's partitions, and those of them that are in memory."""
        self._live.value, self._cached.value, self._cached_bytes.value = live, cached, cached_bytes

    def set_restore(self, remaining: int) -> None:
        """Changelog records still to be read before turns are served; 0 once restored."""
        self._restore_remaining.value = remaining

    def restored(self, records: int) -> None:
        """This many more changelog records have been applied to the local store."""
        self._restored.value += records

    def repaired_hole(self) -> None:
        """Faust dropped a batch, and it was delivered again."""
        self._holes.value += 1

    def _count_context(self, result: "ContextResult") -> None:
        tokens = result.tokens
        context, history = float(tokens.context), float(tokens.history)
        self._context_tokens.observe(context)
        self._history_tokens.observe(history)
        self._compression.observe(context / history if history else 1.0)
        self._budget_use.observe(context / tokens.budget)
        self._reused.value += result.reused_tokens
        if (summary := result.summary) is not None:
            self._summaries[summary.source, summary.reason or ""].value += 1
        if result.actions:
            for action, count in result.actions.items():
                self._actions[action,].value += count

    def _count_report(self, report: "Report") -> None:
        self._reports[report.kind,].value += 1
        if report.kind == "usage":
            self._estimated.value += report.estimated
            self._reported.value += report.reported
            self._reported_cached.value += report.cached
            self._reported_ratio.observe(report.reported / report.estimated)

    def _count_processors(self, result: "ContextResult") -> None:
        known = self._processors
        for step in result.steps:
            duration, added, removed, errors, _ = known.get(step.name) or self._series_of(step.name)
            duration.observe(step.seconds)
            if (change := step.token_change) > 0:
                added.value += change
            elif change:
                removed.value -= change
            if step.error is not None:
                errors.value += 1
        for name in result.skipped:
            (known.get(name) or self._series_of(name))[-1].value += 1

    def _series_of(self, processor: str) -> tuple[Histogram, Number, Number, Number, Number]:
        key = (processor,)
        series = self._durations[key], self._added[key], self._removed[key], self._errors[key], self._skips[key]
        self._processors[processor] = series
        return series

    def _declare_contexts(self) -> None:
        new = self._instruments
        self._context_tokens = new.histogram("context_tokens", "Input tokens of each request.", _TOKENS)[()]
        self._history_tokens = new.histogram("history_tokens", "The same without compaction.", _TOKENS)[()]
        self._compression = new.histogram("compression_ratio", "Context tokens over history tokens.", _SHARES)[()]
        self._budget_use = new.histogram("budget_use_ratio", "Context tokens over the budget.", _SHARES)[()]
        self._reused = new.counter("prefix_reused_tokens", "Tokens that repeat the start of the last request.")[()]
        self._actions = new.counter("compaction_actions", "Results cleared, messages cut, and the like.", "action")
        self._actions.declare((action,) for action in _ACTIONS)
        self._summaries = new.counter(
            "summarized_contexts", "Requests with a summary, by its source and why it fell back.", "source", "reason"
        )
        self._summaries.declare([("llm", ""), ("local", "")])
        self._summary_wait = new.histogram(
            "llm_wait_seconds", "From asking for a summary to its session getting the answer.", _WAIT_SECONDS
        )[()]

    def _declare_reports(self) -> None:
        new = self._instruments
        self._reports = new.counter("model_reports", "Turns that said how the model API took a request.", "kind")
        self._reports.declare([("usage",), ("unusable_usage",), ("overflow",)])
        self._estimated = new.counter("estimated_input_tokens", "Our count of requests whose usage came back.")[()]
        self._reported = new.counter("reported_input_tokens", "The model API's count of the same requests.")[()]
        self._reported_cached = new.counter("reported_cached_tokens", "What it read of them from its cache.")[()]
        self._reported_ratio = new.histogram(
            "reported_over_estimated_ratio", "The model API's count of a request over ours.", _COUNT_RATIOS
        )[()]

    def _declare_processors(self) -> None:
        new, label = self._instruments, "processor"
        self._processors: dict[str, tuple[Histogram, Number, Number, Number, Number]] = {}
        self._durations = new.histogram("processor_duration_seconds", "Time for a request.", _PROCESSOR_SECONDS, label)
        self._added = new.counter("processor_tokens_added", "Tokens added, each counted once.", label)
        self._removed = new.counter("processor_tokens_removed", "Tokens removed, each counted once.", label)
        self._errors = new.counter("processor_errors", "Failures, under either error policy.", label)
        self._skips = new.counter("processor_skips", "Requests in which a processor had nothing to do.", label)

    def _declare_state(self) -> None:
        new = self._instruments
        self._live = new.gauge("live_sessions", "Sessions with a history in this worker's partitions.")[()]
        self._cached = new.gauge("cached_sessions", "Sessions held in memory.")[()]
        self._cached_bytes = new.gauge("cached_session_bytes", "Estimated size of the sessions in memory.")[()]
        self._ended = new.counter("sessions_ended", "Sessions that expired or were forgotten.", "reason")
        self._ended.declare([("expired",), ("forgotten",)])
        self._restore_remaining = new.gauge("restore_remaining_records", "Changelog records still to be read.")[()]
        self._restored = new.counter("restored_records", "Changelog records applied to the local store.")[()]
        self._holes = new.counter("repaired_holes", "Times that records were skipped in a fetch and read again.")[()]
