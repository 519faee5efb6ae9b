"""Provides instruments that are cheap enough to update forty times a turn, and the metrics that all workers share.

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

from ctxstream.streams.kafka.responses import throttled
from ctxstream.streams.records.wire import DEAD_LETTERED, MALFORMED

NAMESPACE = "ctxstream"
MAX_SERIES = 5000
"""Each metric has at most this many. Label values come from fixed sets and the configuration, barring a mistake."""

Labels = tuple[str, ...]
_Kind = type[CounterMetricFamily] | type[GaugeMetricFamily]
_Read = Callable[[], Mapping[Labels, float]]


class Number:
    """Holds one series of a counter or a gauge. Change `value` directly."""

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
    """Maps label values to one metric's series. Looking one up creates it."""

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
    """Collects the metrics of one worker. Names get the prefix `ctxstream_`, and counters the suffix `_total`."""

    def __init__(self) -> None:
        self._readers: list[Callable[[], Metric]] = []
        self._registry = CollectorRegistry(auto_describe=False)
        self._registry.register(self)
        ProcessCollector(NAMESPACE, registry=self._registry)

    def counter(self, name: str, meaning: str, *labels: str) -> Family[Number]:
        return self.gauge(name, meaning, *labels, kind=CounterMetricFamily)

    def gauge(self, name: str, meaning: str, *labels: str, kind: _Kind = GaugeMetricFamily) -> Family[Number]:
        family = Family(Number)
        self.computed(name, meaning, labels, lambda: {key: one.value for key, one in family.copy().items()}, kind)
        return family

    def computed(self, name: str, meaning: str, labels: Labels, values: _Read, kind: _Kind = GaugeMetricFamily) -> None:
        """Add a metric whose `values` are asked for at each scrape, from the HTTP server's thread."""

        def read() -> Metric:
            metric = kind(f"{NAMESPACE}_{name}", meaning, labels=labels)
            for key, number in values().items():
                metric.add_metric(key, number)
            return metric

        self._readers.append(read)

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
        """prometheus-client calls this at each scrape."""
        return (read() for read in self._readers)

    def render(self) -> bytes:
        return generate_latest(self._registry)


class WorkerMetrics:
    """Holds the metrics with the label `worker`. Update them from the event loop's thread, and `render` from any."""

    def __init__(self, worker: str) -> None:
        self._worker = worker
        self._instruments = new = Instruments()
        self._lag: dict[Labels, float] = {}
        meaning = "Records not yet handled, for each partition that this worker owns."
        new.computed("consumer_lag", meaning, ("worker", "topic", "partition"), lambda: self._lag)
        self._ready = new.gauge("ready", "1 while /readyz answers 200.", "worker")[worker,]
        self._rebalances = new.counter("rebalances", "Changes of this worker's partitions.", "worker")[worker,]
        self._dead_letters = new.counter("dead_letters", "Records set aside, by error code.", "worker", "reason")
        self._dead_letters.declare((worker, code) for code in (*DEAD_LETTERED, MALFORMED))
        self._reloads = new.counter("config_reloads", "Attempts to load a changed configuration.", "worker", "outcome")
        self._reloads.declare([(worker, "applied"), (worker, "refused")])
        self._config: dict[Labels, float] = {}
        new.computed("config_info", "The configuration in force.", ("worker", "digest"), lambda: self._config)
        meaning = "Time for which brokers held this worker's connections back, because of a quota."
        new.computed(
            "kafka_throttled_seconds", meaning, ("worker",), lambda: {(worker,): throttled.seconds}, CounterMetricFamily
        )

    def render(self, ready: bool) -> bytes:
        self._ready.value = ready
        return self._instruments.render()

    def dead_lettered(self, code: str) -> None:
        self._dead_letters[self._worker, code].value += 1

    def rebalanced(self) -> None:
        self._rebalances.value += 1

    def set_lag(self, lag: Mapping[tuple[str, int], int]) -> None:
        """Set the lag of every partition that this worker owns now. Call it about once a second."""
        self._lag = {(self._worker, topic, str(partition)): count for (topic, partition), count in lag.items()}

    def set_config(self, digest: str) -> None:
        """Call at start, and after each reload that is applied."""
        self._config = {(self._worker, digest): 1}

    def reloaded(self, applied: bool) -> None:
        self._reloads[self._worker, "applied" if applied else "refused"].value += 1
