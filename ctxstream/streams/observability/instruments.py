"""Counters, gauges and histograms that are cheap enough to update forty times a turn.

prometheus-client takes a lock for each update and walks a histogram's buckets one by one. These are written by one
thread only, the event loop's, so they need neither, and prometheus-client sees them when it is scraped.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Generic, TypeVar

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

__all__ = ["Family", "Histogram", "Instruments", "Labels", "Number"]

NAMESPACE = "ctxstream"
MAX_SERIES = 5000
"""For each metric. Label values come from fixed sets and the configuration; this is the net under that rule."""

Labels = tuple[str, ...]


class Number:
    __slots__ = ("value",)

    def __init__(self) -> None:
        self.value: float = 0


class Histogram:
    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = tuple(map(float, bounds))
        self.counts = [0] * (len(bounds) + 1)
        self.total: float = 0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


Series = TypeVar("Series", Number, Histogram)


class Family(dict[Labels, Series], Generic[Series]):
    """One metric's series by label values. Looking one up creates it."""

    def __init__(self, new: Callable[[], Series]) -> None:
        self._new: Callable[[], Series] = new

    def __missing__(self, labels: Labels) -> Series:
        if len(self) >= MAX_SERIES:
            labels = ("other",) * len(labels)
        return self.setdefault(labels, self._new())

    def declare(self, series: Iterable[Labels]) -> None:
        """Show these at zero from the start: `rate` misses the increment that creates a series."""
        for labels in series:
            self[labels]


class Instruments(Collector):
    """Every metric of one worker. Names get the prefix `ctxstream_`, and counters the suffix `_total`."""

    def __init__(self) -> None:
        self._readers: list[Callable[[], Metric]] = []
        self._registry = CollectorRegistry(auto_describe=False)
        self._registry.register(self)
        ProcessCollector(NAMESPACE, registry=self._registry)

    def counter(self, name: str, meaning: str, *labels: str) -> Family[Number]:
        family = Family(Number)
        self._add_numbers(CounterMetricFamily, name, meaning, labels, lambda: _values(family))
        return family

    def gauge(self, name: str, meaning: str, *labels: str) -> Family[Number]:
        family = Family(Number)
        self.computed_gauge(name, meaning, labels, lambda: _values(family))
        return family

    def computed_gauge(
        self, name: str, meaning: str, labels: Labels, read: Callable[[], Mapping[Labels, float]]
    ) -> None:
        """`read` is called at each scrape, from the HTTP server's thread."""
        self._add_numbers(GaugeMetricFamily, name, meaning, labels, read)

    def histogram(self, name: str, meaning: str, bounds: Sequence[float], *labels: str) -> Family[Histogram]:
        family = Family(lambda: Histogram(bounds))
        edges = [*map(floatToGoString, bounds), "+Inf"]

        def read() -> Metric:
            metric = HistogramMetricFamily(f"{NAMESPACE}_{name}", meaning, labels=labels)
            for values, series in family.copy().items():
                metric.add_metric(values, list(zip(edges, accumulate(series.counts[:]), strict=True)), series.total)
            return metric

        self._readers.append(read)
        return family

    def collect(self) -> Iterator[Metric]:
        return (read() for read in self._readers)

    def render(self) -> bytes:
        """Prometheus's text format. Safe to call from any thread."""
        return generate_latest(self._registry)

    def _add_numbers(
        self,
        kind: type[CounterMetricFamily] | type[GaugeMetricFamily],
        name: str,
        meaning: str,
        labels: Labels,
        read_values: Callable[[], Mapping[Labels, float]],
    ) -> None:
        def read() -> Metric:
            metric = kind(f"{NAMESPACE}_{name}", meaning, labels=labels)
            for values, number in read_values().items():
                metric.add_metric(values, number)
            return metric

        self._readers.append(read)


def _values(family: Family[Number]) -> dict[Labels, float]:
    return {labels: number.value for labels, number in family.copy().items()}
