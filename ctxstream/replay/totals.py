"""A replay adds up these totals, and each figure is defined here, on them.

The totals of the shards merge into the same whole, however the sessions were dealt out.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, Self

from ctxstream.processors import ContextResult
from ctxstream.processors.settings.known_models import call_price
from ctxstream.processors.settings.models import model_facts
from ctxstream.replay.probe.cases import Sample
from ctxstream.streams.session.cost import NANODOLLARS, Cost, uses_cache
from ctxstream.streams.session.outputs import Outputs

_MAX_REFUSALS = 5
_ACTIONS = {
    "cleared": "Times results were cleared",
    "summarized": "Times history was summarized",
    "cut": "Times a message was cut",
    "recalled": "Times messages were recalled",
}
LOSSES = {
    "instructions": "standing instructions were missing, counted once for each request",
    "task": "shortened requests lost the first message that a person typed",
    "request": "shortened requests lost the latest message that a person typed",
    "plan": "shortened requests lost an open item of the plan",
    "edits": "edits replaced text that their request did not show",
    "lines": "lines that the next tool call quoted were missing",
    "values": "values that the next tool call used were missing",
    "identifiers": "identifiers that the next tool call used were missing",
}
"""Each is counted as `NAME_used` and `NAME_lost`. In the report, its words follow a count such as `3 of 40`."""


class Metric(NamedTuple):
    """A metric is one figure of a side. Its `name` is the one in the JSON and in `--fail-if`."""

    name: str
    label: str
    unit: Literal["count", "share", "ratio", "dollars", "microseconds"] = "count"
    better: Literal["lower", "higher", "neither"] = "neither"
    part: str = ""
    """The figure is the side's count of this name, or else of its own, divided by the count that `per` names."""
    per: str = ""


METRICS = (
    Metric("requests", "Requests"),
    Metric("errors", "Error replies", "count", "lower"),
    Metric("invalid", "Invalid requests", "count", "lower"),
    Metric("over_budget", "Over budget", "count", "lower"),
    Metric("tokens", "Tokens sent", "count", "lower"),
    Metric("mean_tokens", "Tokens per request", "count", "lower", "tokens", per="requests"),
    Metric("compression", "Compression", "share", "neither", "tokens_saved", per="history_tokens"),
    Metric("shortened", "Requests shortened"),
    Metric("whole_too_long", "Too long without ctxstream"),
    Metric("prefix_reuse", "Prefix reuse", "share", "higher", "sent_reused", per="sent"),
    Metric("cost", "Cost against whole history", "ratio", "lower", "spent", per="whole_history_dollars"),
    Metric("input_dollars", "Input cost", "dollars", "lower"),
    Metric("summary_dollars", "  and for summaries", "dollars", "lower"),
    Metric("whole_history_dollars", "  without ctxstream", "dollars"),
    Metric("dollars_saved", "  saved", "dollars", "higher"),
    Metric("uncached_input_dollars", "Input cost with no cache", "dollars", "lower"),
    Metric("uncached_whole_history_dollars", "  without ctxstream", "dollars"),
    *(Metric(f"{loss}_lost", f"{loss.title()} lost", "share", "lower", per=f"{loss}_used") for loss in LOSSES),
    Metric("evidence_recall", "Evidence recall", "share", "higher", "questions_with_evidence", per="questions"),
    *(Metric(name, label) for name, label in _ACTIONS.items()),
    Metric("summaries_requested", "LLM summaries requested"),
    Metric("with_llm_summary", "Requests with an LLM summary"),
    Metric("processor_us", "Processor time per request", "microseconds", per="requests"),
)


class Prices(NamedTuple):
    """Prices are in US dollars for a million tokens. A token costs `cache_write` the first time that it is sent."""

    model: str
    input: float
    cache_read: float
    cache_write: float


class SideTotals:
    """Money is counted in nanodollars."""

    def __init__(self) -> None:
        self.counts = Counter[str]()
        self.errors_by_code = Counter[str]()
        self.summaries = Counter[str]()
        """Its keys are `requested`, `recorded`, `live`, `failed:REASON`, `unused` (not asked for) and `nanodollars`."""
        self.prices, self.unpriced_models = Counter[Prices](), Counter[str]()
        self.processor_runs, self.processor_ns = Counter[str](), Counter[str]()

    def add_reply(self, outputs: Outputs, summaries: Counter[str]) -> None:
        """Count what even a replay without scores reports."""
        if outputs.result:
            self.counts["requests"] += 1
        elif outputs.reply and outputs.reply.error_code:
            self.errors_by_code[outputs.reply.error_code] += 1
        if summaries:
            self.summaries.update(summaries)

    def add_request(self, result: ContextResult | None, costs: Iterable[Cost], resends: bool = False) -> None:
        counts = self.counts
        for cost in costs:
            counts["input_dollars"] += cost.sent
            counts["whole_history_dollars"] += cost.whole
        if result is None:
            return
        (tokens, whole, _), name, model = result.tokens, result.settings.model, model_facts(result.settings)
        counts["tokens"] += tokens
        counts["history_tokens"] += whole
        counts["shortened"] += tokens < whole
        counts["whole_too_long"] += whole > (model.max_input_tokens or model.context_window or whole)
        if (price := model.input_price) is None:
            self.unpriced_models[name] += 1
        else:
            cached = (model.cache_read_price or 0, model.cache_write_price or price)
            caches = uses_cache(result.settings, model, resends)
            self.prices[Prices(name, price, *(cached if caches else (price, price)))] += 1
            counts["uncached_input_dollars"] += round((call_price(model, tokens) or 0) * NANODOLLARS)
            counts["uncached_whole_history_dollars"] += round((call_price(model, whole) or 0) * NANODOLLARS)
        if result.summary:
            counts[f"with_{result.summary.source}_summary"] += 1
        for action, times in result.actions.items():
            counts[action] += action in _ACTIONS and times > 0
        for step in result.steps:
            self.processor_runs[step.name] += 1
            self.processor_ns[step.name] += round(step.seconds * 1e9)

    def figures(self) -> dict[str, Any]:
        """Return each metric's value, which is None where the traffic gives nothing to measure."""
        counts: Counter[str] = self.counts.copy()
        counts["errors"] = self.errors_by_code.total()
        counts["tokens_saved"] = counts["history_tokens"] - counts["tokens"]
        counts["summaries_requested"] = self.summaries["requested"]
        counts["summary_dollars"] = self.summaries["nanodollars"]
        # Summaries have real prices, so they cannot be added to the typical ones that stand in for an unpriced model.
        counts["spent"] = counts["input_dollars"] + (0 if self.unpriced_models else counts["summary_dollars"])
        counts["dollars_saved"] = counts["whole_history_dollars"] - counts["spent"]
        counts["processor_us"] = self.processor_ns.total() // 1000
        # A sum that leaves out some requests would mislead, so one model without a price means no dollars.
        counts["dollar"] = NANODOLLARS if self.prices and not self.unpriced_models else 0
        figures: dict[str, Any] = {}
        for name, _, unit, _, part, per in METRICS:
            value, per = counts[part or name], "dollar" if unit == "dollars" else per
            figures[name] = value if not per else value / counts[per] if counts[per] else None
        return figures

    def merge(self, *others: Self) -> Self:
        for name, counts in vars(self).items():
            for other in others:
                counts.update(getattr(other, name))
        return self


class Totals:
    def __init__(self, side_count: int, sample: Sample) -> None:
        self._side_count, self.sample = side_count, sample
        self.counts = Counter[str]()
        """This counts sessions and turns, and with two sides how many were compared and changed."""
        self.groups: dict[str, list[SideTotals]] = {}
        """This holds each side's totals for each group of sessions. Without `Plan.by`, there is one group."""
        self.details: list[dict[str, Any]] = []
        """With `Plan.detailed`, this holds the sessions that the report may show."""
        self.refusals: list[tuple[int, str]] = []
        """These are the line and the cause of a file's first few invalid turns."""

    @property
    def sides(self) -> list[SideTotals]:
        return [SideTotals().merge(*(group[n] for group in self.groups.values())) for n in range(self._side_count)]

    def group(self, name: str) -> list[SideTotals]:
        return self.groups.get(name) or self.groups.setdefault(name, [SideTotals() for _ in range(self._side_count)])

    def add_refusals(self, *refusals: tuple[int, str]) -> None:
        self.refusals = sorted([*self.refusals, *refusals])[:_MAX_REFUSALS]

    def merge(self, other: "Totals") -> None:
        for name, sides in other.groups.items():
            self.groups[name] = list(map(SideTotals.merge, self.group(name), sides))
        self.counts.update(other.counts)
        self.sample.merge(other.sample)
        self.details += other.details
        self.add_refusals(*other.refusals)
