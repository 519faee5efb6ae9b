from grafana_foundation_sdk.builders.dashboard import Dashboard, Row

from grafana.source.parts import add_row, board, choice, graph
from grafana.source.promql import percentiles, quantile, rate, select

_DURATION = "processor_duration_seconds"
_CHOSEN = 'processor=~"$processor"'


def processors() -> Dashboard:
    result = board("processors", "What each processor costs and does: side by side, then a row for each.")
    result.with_variable(choice("processor", select("processor_skips_total")))
    _side_by_side(result)
    _each(result)
    return result


def _side_by_side(to: Dashboard) -> None:
    def per_request(name: str) -> dict[str, str]:
        return {"{{processor}}": f"{rate(name, 'processor', _CHOSEN)} / scalar({rate('context_tokens_count')})"}

    slowest = {"{{processor}}": quantile(0.99, rate(f"{_DURATION}_bucket", "le, processor", _CHOSEN))}
    add_row(
        to,
        "All processors",
        graph(
            "Time for each request",
            "Mean over all requests, skipped ones included.",
            "s",
            per_request(f"{_DURATION}_sum"),
            span=6,
        ),
        graph("p99 duration", "Of the requests in which it ran.", "s", slowest, span=6),
        graph(
            "Tokens added",
            "Mean for each request. A lasting change counts once.",
            "short",
            per_request("processor_tokens_added_total"),
            span=6,
        ),
        graph(
            "Tokens removed",
            "Mean for each request. A lasting change counts once.",
            "short",
            per_request("processor_tokens_removed_total"),
            span=6,
        ),
    )


def _each(to: Dashboard) -> None:
    tokens = {kind: rate(f"processor_tokens_{kind}_total", where=_CHOSEN) for kind in ("added", "removed")}
    runs = {
        "ran": rate(f"{_DURATION}_count", where=_CHOSEN),
        "skipped": rate("processor_skips_total", where=_CHOSEN),
        "failed": rate("processor_errors_total", where=_CHOSEN),
    }
    add_row(
        to,
        Row("$processor").repeat("processor"),
        graph("Duration", "Empty if it had nothing to do.", "s", percentiles(_DURATION, _CHOSEN)),
        graph("Tokens a second", "A change that lasts over many requests counts once.", "short", tokens),
        graph("Runs, skips and errors", "A processor is skipped when it has nothing to do.", "ops", runs),
    )
