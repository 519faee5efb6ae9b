"""A replay adds up these totals. Those of the shards merge into the same whole, however sessions were dealt out."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from ctxstream.processors.settings.known_models import call_price
from ctxstream.processors.settings.models import model_facts
from ctxstream.replay.probe.cases import Sample
from ctxstream.streams.session.cost import NANODOLLARS, Cost, uses_cache
from ctxstream.streams.session.outputs import Outputs

MAX_REFUSALS = 5


class Prices(NamedTuple):
    """Prices are in US dollars for a million tokens. A token costs `cache_write` the first time that it is sent."""

    model: str
    input: float
    cache_read: float
    cache_write: float


@dataclass
class SideTotals:
    counts: Counter[str] = field(default_factory=Counter)
    errors: Counter[str] = field(default_factory=Counter)
    """Errors are counted by their code."""
    actions: Counter[str] = field(default_factory=Counter)
    """This counts the requests in which compaction or recall did each thing."""
    summaries: Counter[str] = field(default_factory=Counter)
    """This counts `requested`, then `recorded`, `live` or `failed:REASON`. An `unused` one was never asked for.

    It also adds up their `nanodollars`.
    """
    prices: Counter[Prices] = field(default_factory=Counter)
    unpriced_models: Counter[str] = field(default_factory=Counter)
    """This and `prices` count requests."""
    processor_runs: Counter[str] = field(default_factory=Counter)
    processor_ns: Counter[str] = field(default_factory=Counter)

    def add_request(self, outputs: Outputs) -> None:
        """Add the tokens, prices, actions and processor times of a turn's request, if it has one."""
        if (result := outputs.result) is None:
            return
        (tokens, whole, _), name, model = result.tokens, result.settings.model, model_facts(result.settings)
        limit = model.max_input_tokens or model.context_window
        self.counts["tokens"] += tokens
        self.counts["history_tokens"] += whole
        self.counts["shortened"] += tokens < whole
        self.counts["whole_too_long"] += limit is not None and whole > limit
        if (price := model.input_price) is None:
            self.unpriced_models[name] += 1
        else:
            cached = (model.cache_read_price or 0, model.cache_write_price or price)
            self.prices[Prices(name, price, *(cached if uses_cache(result.settings, model) else (price, price)))] += 1
            for count, size in (("listed", tokens), ("listed_whole", whole)):
                self.counts[count] += round((call_price(model, size) or 0) * NANODOLLARS)
        if result.summary:
            self.counts[f"with_{result.summary.source}_summary"] += 1
        self.actions.update(name for name, count in result.actions.items() if count)
        for step in result.steps:
            self.processor_runs[step.name] += 1
            self.processor_ns[step.name] += round(step.seconds * 1e9)

    def add_costs(self, costs: Iterable[Cost]) -> None:
        for cost in costs:
            self.counts["paid"] += cost.sent
            self.counts["paid_whole"] += cost.whole

    def merge(self, other: "SideTotals") -> None:
        for part in fields(self):
            getattr(self, part.name).update(getattr(other, part.name))


@dataclass
class Totals:
    sides: list[SideTotals]
    sample: Sample
    counts: Counter[str] = field(default_factory=Counter)
    """This counts `sessions`, `turns`, `unanswerable`, and with two sides `compared`, `changed`, `sessions_changed`."""
    by_session: dict[str, list[SideTotals]] = field(default_factory=dict)
    """With `Plan.by_session`, this holds each session's share of `sides`."""
    groups: dict[str, list[SideTotals]] = field(default_factory=dict)
    """With `Plan.by`, this holds each group's share of `sides`."""
    details: list[dict[str, Any]] = field(default_factory=list)
    """With `Plan.detailed`, this holds the sessions that the report may show."""
    refusals: list[tuple[int, str]] = field(default_factory=list)
    """These are the line and the cause of a file's first few invalid turns."""

    def add_refusals(self, *refusals: tuple[int, str]) -> None:
        """Keep those with the lowest line numbers."""
        self.refusals = sorted([*self.refusals, *refusals])[:MAX_REFUSALS]

    def group(self, name: str) -> list[SideTotals]:
        """Return a group's totals, which start empty."""
        return self.groups.get(name) or self.groups.setdefault(name, [SideTotals() for _ in self.sides])

    def merge(self, other: "Totals") -> None:
        for name, sides in other.groups.items():
            merge_sides(self.group(name), sides)
        self.counts.update(other.counts)
        self.sample.merge(other.sample)
        self.by_session |= other.by_session
        self.details += other.details
        self.add_refusals(*other.refusals)
        merge_sides(self.sides, other.sides)


def merge_sides(sums: list[SideTotals], more: list[SideTotals]) -> None:
    for mine, theirs in zip(sums, more, strict=True):
        mine.merge(theirs)
