"""What requests hold and what building them cost, by profile and pipeline."""

from collections import defaultdict
from typing import TYPE_CHECKING

from ctxstream.streams.observability.instruments import Histogram, Instruments, Number
from ctxstream.streams.session.outputs import Variant

if TYPE_CHECKING:
    from ctxstream.processors.engine.result import ContextResult
    from ctxstream.streams.session.reports import Report

VARIANT = Variant._fields
"""The labels that every metric of a turn begins with."""

_PROCESSOR_SECONDS = (1e-6, 2.5e-6, 5e-6, 1e-5, 2.5e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 0.01, 0.05, 0.25, 1, 5)
_TOKENS = tuple(250 * 2**power for power in range(15))
_SHARES = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 1)
_COUNT_RATIOS = (0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 1, 1.02, 1.05, 1.1, 1.25, 1.5, 2, 4)
_ACTIONS = ("condensed", "cleared", "summarized", "cut", "recalled", "summary_requested", "summary_applied")

_ProcessorSeries = tuple[Histogram, Number, Number, Number, Number]


class ContextMetrics:
    """The size of each request, and what compaction did to it."""

    def __init__(self, new: Instruments) -> None:
        self._context = new.histogram("context_tokens", "Input tokens of each request.", _TOKENS, *VARIANT)
        self._history = new.histogram("history_tokens", "The same without compaction.", _TOKENS, *VARIANT)
        self._compression = new.histogram("compression_ratio", "Context tokens over history tokens.", _SHARES, *VARIANT)
        self._budget_use = new.histogram("budget_use_ratio", "Context tokens over the budget.", _SHARES, *VARIANT)
        self._reused = new.counter("prefix_reused_tokens", "Tokens that repeat the last request's start.", *VARIANT)
        meaning = "Results cleared, messages cut, and the like."
        self._actions = new.counter("compaction_actions", meaning, *VARIANT, "action")
        meaning = "Requests with a summary, by its source and why it fell back."
        self._summaries = new.counter("summarized_contexts", meaning, *VARIANT, "source", "reason")

    def declare(self, variant: Variant) -> None:
        """Show the variant's series at zero."""
        for family in (self._context, self._history, self._compression, self._budget_use, self._reused):
            family.declare([variant])
        self._actions.declare((*variant, action) for action in _ACTIONS)
        self._summaries.declare((*variant, source, "") for source in ("llm", "local"))

    def count(self, variant: Variant, result: "ContextResult") -> None:
        """Call for each request."""
        tokens = result.tokens
        context, history = float(tokens.context), float(tokens.history)
        self._context[variant].observe(context)
        self._history[variant].observe(history)
        self._compression[variant].observe(context / history if history else 1.0)
        self._budget_use[variant].observe(context / tokens.budget)
        self._reused[variant].value += result.reused_tokens
        if (summary := result.summary) is not None:
            self._summaries[*variant, summary.source, summary.reason or ""].value += 1
        if result.actions:
            for action, count in result.actions.items():
                self._actions[*variant, action].value += count


class ReportMetrics:
    """How the model API took each request, as later turns report it."""

    def __init__(self, new: Instruments) -> None:
        meaning = "Turns that said how the model API took a request."
        self._reports = new.counter("model_reports", meaning, *VARIANT, "kind")
        self._estimated = new.counter(
            "estimated_input_tokens", "Our count of requests whose usage came back.", *VARIANT
        )
        self._reported = new.counter("reported_input_tokens", "The model API's count of the same requests.", *VARIANT)
        self._cached = new.counter("reported_cached_tokens", "What it read of them from its cache.", *VARIANT)
        meaning = "The model API's count of a request over ours."
        self._ratio = new.histogram("reported_over_estimated_ratio", meaning, _COUNT_RATIOS, *VARIANT)

    def declare(self, variant: Variant) -> None:
        """Show the variant's series at zero."""
        self._reports.declare((*variant, kind) for kind in ("usage", "unusable_usage", "overflow"))
        for family in (self._estimated, self._reported, self._cached, self._ratio):
            family.declare([variant])

    def count(self, variant: Variant, report: "Report") -> None:
        """Call for each `usage` and `overflow`."""
        self._reports[*variant, report.kind].value += 1
        if report.kind == "usage":
            self._estimated[variant].value += report.estimated
            self._reported[variant].value += report.reported
            self._cached[variant].value += report.cached
            self._ratio[variant].observe(report.reported / report.estimated)


class ProcessorMetrics:
    """Each processor's time, tokens, failures and skips."""

    def __init__(self, new: Instruments) -> None:
        labels = (*VARIANT, "processor")
        self._known = defaultdict[Variant, dict[str, _ProcessorSeries]](dict)
        self._seconds = new.histogram("processor_duration_seconds", "Time for a request.", _PROCESSOR_SECONDS, *labels)
        self._added = new.counter("processor_tokens_added", "Tokens added, each counted once.", *labels)
        self._removed = new.counter("processor_tokens_removed", "Tokens removed, each counted once.", *labels)
        self._errors = new.counter("processor_errors", "Failures, under either error policy.", *labels)
        self._skips = new.counter("processor_skips", "Requests in which a processor had nothing to do.", *labels)

    def count(self, variant: Variant, result: "ContextResult") -> None:
        """Call for each request."""
        known = self._known[variant]
        for step in result.steps:
            seconds, added, removed, errors, _ = known.get(step.name) or self._series_of(variant, step.name)
            seconds.observe(step.seconds)
            if (change := step.token_change) > 0:
                added.value += change
            elif change:
                removed.value -= change
            if step.error is not None:
                errors.value += 1
        for name in result.skipped:
            (known.get(name) or self._series_of(variant, name))[-1].value += 1

    def failed(self, variant: Variant, processor: str) -> None:
        """Call when a failure left a turn without a request."""
        self._errors[*variant, processor].value += 1

    def _series_of(self, variant: Variant, processor: str) -> _ProcessorSeries:
        key = (*variant, processor)
        series = self._seconds[key], self._added[key], self._removed[key], self._errors[key], self._skips[key]
        self._known[variant][processor] = series
        return series
