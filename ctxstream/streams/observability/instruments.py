"""These counters, gauges and histograms are cheap enough to update many times in each turn.

prometheus-client takes a lock for each update and walks a histogram's buckets one by one. These are written by one
thread only, the event loop's, so they need neither, and prometheus-client sees them when it is scraped.
"""

import math
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any, TypeVar

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

NAMESPACE = "ctxstream"
MAX_SERIES = 5000
"""`Counters` hold at most this many. Label values come from fixed sets and the configuration, barring a mistake."""
MAX_PENDING = 500

Labels = tuple[str, ...]
_Read = Callable[[], Mapping[Labels, Any]]
_Group = TypeVar("_Group")


@dataclass(slots=True)
class Number:
    """A number is one series of a counter or a gauge. Change `value` directly."""

    value: float = 0


class Counters(dict[Labels, Number]):
    """This maps label values to one counter's series. Looking one up creates it."""

    def __missing__(self, labels: Labels) -> Number:
        return self.setdefault(labels if len(self) < MAX_SERIES else ("other",) * len(labels), Number())

    def add(self, *labels: str, amount: float = 1) -> None:
        self[labels].value += amount

    def declare(self, *values: Iterable[str]) -> None:
        """Show each combination of these label values at zero, as `rate` misses the increment that creates a series."""
        for labels in product(*values):
            self[labels]


class Histogram:
    """Values wait in `pending` to be sorted into buckets together, which takes half the time for each.

    Whoever appends to `pending` directly must also call `fold` now and then.
    """

    __slots__ = ("_bounds", "_counts", "_lock", "_total", "pending")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.pending: list[float] = []
        self._bounds = [*bounds, math.inf]
        self._counts, self._total = [0] * len(self._bounds), 0.0
        self._lock = threading.Lock()  # A scrape folds too, in another thread.

    def observe(self, *values: float) -> None:
        self.pending.extend(values)
        if len(self.pending) >= MAX_PENDING:
            self.fold()

    def fold(self) -> tuple[list[int], float]:
        """Count the pending values. Return how many of all values are within each bound, and their sum."""
        with self._lock:
            values = sorted(self.pending)
            del self.pending[: len(values)]
            self._counts = [self._counts[at] + bisect_right(values, bound) for at, bound in enumerate(self._bounds)]
            self._total += sum(values)
            return self._counts, self._total


class Groups(dict[Any, _Group]):
    """This maps a label's value, or a tuple of several, to a group of metrics. Looking one up creates it."""

    def __init__(self, new: "Instruments", group: Callable[["Instruments"], _Group], *labels: str) -> None:
        self._new, self._group, self._labels = new, group, labels
        group(new.labelled(dict.fromkeys(labels)))  # The metrics' names are exported before they have any series.

    def __missing__(self, key: str | Labels) -> _Group:
        labels = dict(zip(self._labels, [key] if isinstance(key, str) else key, strict=True))
        return self.setdefault(key, self._group(self._new.labelled(labels)))


@dataclass(eq=False)
class Instruments(Collector):
    """This makes metrics and collects them. Names get the prefix `ctxstream_`, and counters the suffix `_total`."""

    _labels: dict[str, str | None] = field(default_factory=dict)
    _declared: dict[str, tuple[Callable[[], Any], list[tuple[Any, _Read]]]] = field(default_factory=dict)
    """Each name has a maker of its empty metric, and readers of its series, each after its values of `_labels`."""

    def labelled(self, labels: Mapping[str, str | None]) -> "Instruments":
        """Return a view whose metrics have these labels too. If a value is None, they have no series."""
        return Instruments({**self._labels, **labels}, self._declared)

    def gauge(self, name: str, meaning: str) -> Number:
        number = Number()
        self.computed(name, meaning, lambda: {(): number.value})
        return number

    def counter(self, name: str, meaning: str) -> Number:
        return self.counters(name, meaning)[()]

    def total(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        """Add a counter whose value is kept elsewhere."""
        self.computed(name, meaning, lambda: {(): read()}, kind=CounterMetricFamily)

    def counters(self, name: str, meaning: str, **labels: Iterable[str]) -> Counters:
        """Make a counter with further labels, and declare the given values of each."""
        counters = Counters()
        counters.declare(*labels.values())

        def read() -> dict[Labels, float]:
            return {values: number.value for values, number in counters.copy().items()}

        self.computed(name, meaning, read, *labels, kind=CounterMetricFamily)
        return counters

    def histogram(self, name: str, meaning: str, bounds: Sequence[float]) -> Histogram:
        histogram, edges = Histogram(bounds), [*map(floatToGoString, bounds), "+Inf"]

        def read() -> dict[Labels, Any]:
            counts, total = histogram.fold()
            return {(): (list(zip(edges, counts, strict=True)), total)}

        self.computed(name, meaning, read, kind=HistogramMetricFamily)
        return histogram

    def computed(self, name: str, meaning: str, read: _Read, *labels: str, kind: Any = GaugeMetricFamily) -> None:
        """Add a metric whose series `read` returns at each scrape, in the HTTP server's thread."""
        empty = partial(kind, f"{NAMESPACE}_{name}", meaning, labels=(*self._labels, *labels))
        _, sources = self._declared.setdefault(name, (empty, []))
        if None not in (values := tuple(self._labels.values())):
            sources.append((values, read))

    def collect(self) -> Iterator[Metric]:
        for empty, sources in self._declared.values():
            metric = empty()
            for shared, read in sources:
                for own, value in read().items():
                    metric.add_metric(shared + own, *(value if metric.type == "histogram" else [value]))
            yield metric
