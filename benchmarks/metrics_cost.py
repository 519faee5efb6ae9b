"""The CPU time that recording one turn's metrics takes: `make bench-metrics`."""

import asyncio
import time
from itertools import islice

from ctxstream.streams.config import Configuration
from ctxstream.streams.observability.metrics import StreamMetrics
from tests.support import garden


def main() -> None:
    turns = [{"message": message} for message in islice(garden.chat(rows=30), 2000)]
    outputs = asyncio.run(garden.stepped(turns, Configuration({"max_context_tokens": 4000})))
    requests = [each for each in outputs if each.result]
    acknowledged = [(0, each.variant) for each in requests]
    metrics, rounds = StreamMetrics(), []
    for _ in range(21):
        started = time.thread_time()
        for each in requests:
            metrics.stepped(each)
        metrics.replied(acknowledged)
        rounds.append((time.thread_time() - started) / len(requests))
    started = time.thread_time()
    size = len(metrics.render(ready=True))
    scrape = time.thread_time() - started
    result = requests[-1].result
    print(f"a turn with a request, {len(result.steps)} processors run and {len(result.skipped)} skipped:", end=" ")
    print(f"{sorted(rounds)[len(rounds) // 2] * 1e6:.1f} µs (median of {len(rounds)} rounds)")
    print(f"a scrape: {scrape * 1e3:.1f} ms, {size // 1000} kB")


if __name__ == "__main__":
    main()
