"""This module names a replay's figures. The table, the JSON, the HTML report and `--fail-if` all read them."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from ctxstream.replay.plan import Plan, Side
from ctxstream.replay.sources import TrafficSource
from ctxstream.replay.totals import SideTotals, Totals
from ctxstream.streams.session.cost import NANODOLLARS

_NEEDS = ("instructions", "task", "request", "plan", "edits", "lines", "values", "identifiers")
_NOT_SHAPING = (
    "brokers",
    "prefix",
    "data_dir",
    "http_host",
    "http_port",
    "log_level",
    "kafka",
    "worker",
    "summarizer",
    "probe",
)


class Metric(NamedTuple):
    """A metric is one figure of a side. Its `name` is the one in the JSON and in `--fail-if`."""

    name: str
    label: str
    unit: Literal["count", "share", "ratio", "dollars", "microseconds"]
    better: Literal["lower", "higher", "neither"]
    measure: Callable[[SideTotals], float | None]
    """It returns None where the traffic gives nothing to measure."""


def _over(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _share(part: str, whole: str) -> Callable[[SideTotals], float | None]:
    return lambda side: _over(side.counts[part], side.counts[whole])


def _count(name: str) -> Callable[[SideTotals], float]:
    return lambda side: side.counts[name]


def _action(name: str) -> Callable[[SideTotals], float]:
    return lambda side: side.actions[name]


def _spent(side: SideTotals) -> int:
    """Summaries have real prices, so they cannot be added to the typical ones that stand in for an unpriced model."""
    return side.counts["paid"] + (0 if side.unpriced_models else side.summaries["nanodollars"])


def _cost(side: SideTotals) -> float | None:
    return _over(_spent(side), side.counts["paid_whole"])


def _saved(side: SideTotals) -> int:
    return side.counts["paid_whole"] - _spent(side)


def _dollars(nanodollars: Callable[[SideTotals], float]) -> Callable[[SideTotals], float | None]:
    """A sum that leaves out some requests would mislead, so one model without a price means no dollars."""
    return lambda side: nanodollars(side) / NANODOLLARS if side.prices and not side.unpriced_models else None


def _compression(side: SideTotals) -> float | None:
    return _over(side.counts["history_tokens"] - side.counts["tokens"], side.counts["history_tokens"])


def _processor_time(side: SideTotals) -> float | None:
    return _over(side.processor_ns.total() / 1000, side.counts["requests"])


METRICS = (
    Metric("requests", "Requests", "count", "neither", _count("requests")),
    Metric("errors", "Error replies", "count", "lower", lambda side: side.errors.total()),
    Metric("invalid", "Invalid requests", "count", "lower", _count("invalid")),
    Metric("over_budget", "Over budget", "count", "lower", _count("over_budget")),
    Metric("tokens", "Tokens sent", "count", "lower", _count("tokens")),
    Metric("mean_tokens", "Tokens per request", "count", "lower", _share("tokens", "requests")),
    Metric("compression", "Compression", "share", "neither", _compression),
    Metric("shortened", "Requests shortened", "count", "neither", _count("shortened")),
    Metric("whole_too_long", "Too long without ctxstream", "count", "neither", _count("whole_too_long")),
    Metric("prefix_reuse", "Prefix reuse", "share", "higher", _share("sent_reused", "sent")),
    Metric("cost", "Cost against whole history", "ratio", "lower", _cost),
    Metric("input_dollars", "Input cost", "dollars", "lower", _dollars(_count("paid"))),
    Metric(
        "summary_dollars", "  and for summaries", "dollars", "lower", _dollars(lambda s: s.summaries["nanodollars"])
    ),
    Metric("whole_history_dollars", "  without ctxstream", "dollars", "neither", _dollars(_count("paid_whole"))),
    Metric("dollars_saved", "  saved", "dollars", "higher", _dollars(_saved)),
    Metric("uncached_input_dollars", "Input cost with no cache", "dollars", "lower", _dollars(_count("listed"))),
    Metric(
        "uncached_whole_history_dollars", "  without ctxstream", "dollars", "neither", _dollars(_count("listed_whole"))
    ),
    *(
        Metric(f"{need}_lost", f"{need.title()} lost", "share", "lower", _share(f"{need}_lost", f"{need}_used"))
        for need in _NEEDS
    ),
    Metric("evidence_recall", "Evidence recall", "share", "higher", _share("questions_with_evidence", "questions")),
    Metric("cleared", "Times results were cleared", "count", "neither", _action("cleared")),
    Metric("summarized", "Times history was summarized", "count", "neither", _action("summarized")),
    Metric("cut", "Times a message was cut", "count", "neither", _action("cut")),
    Metric("recalled", "Times messages were recalled", "count", "neither", _action("recalled")),
    Metric("summaries_requested", "LLM summaries requested", "count", "neither", lambda s: s.summaries["requested"]),
    Metric("with_llm_summary", "Requests with an LLM summary", "count", "neither", _count("with_llm_summary")),
    Metric("processor_us", "Processor time per request", "microseconds", "neither", _processor_time),
)
TRAFFIC_COUNTS = ("sessions", "turns", "unanswerable")
CHANGE_COUNTS = ("changed", "sessions_changed")


def summarize(source: TrafficSource, plan: Plan, totals: Totals) -> dict[str, Any]:
    """Return what `--json` prints. `new` is the configuration under test, and `against` is the second one or None."""
    new, *others = (_describe(side, sums) for side, sums in zip(plan.sides, totals.sides, strict=True))
    summary: dict[str, Any] = {"source": source.name, **{name: totals.counts[name] for name in TRAFFIC_COUNTS}}
    summary["questions"] = totals.sides[0].counts["questions"]
    if others:
        summary |= {name: totals.counts[name] for name in ("compared", *CHANGE_COUNTS)}
        summary["settings_changed"] = _settings_changed(*plan.sides)
    if plan.by:
        summary["by"], summary["groups"] = plan.by, {}
        for name in sorted(totals.groups, key=lambda name: (-totals.groups[name][0].counts["paid_whole"], name)):
            described = map(_describe, plan.sides, totals.groups[name])
            summary["groups"][name] = {"new": next(described), "against": next(described, None)}
    return summary | {
        "new": new,
        "against": others[0] if others else None,
        "began_before": {"count": source.began_before_count, "sessions": source.began_before},
        "notes": [*source.notes(), *_notes(plan, totals)],
    }


def _notes(plan: Plan, totals: Totals) -> Iterator[str]:
    for line, cause in totals.refusals:
        yield f"Refused a turn on line {line}: {cause}"
    if count := totals.counts["unanswerable"]:
        yield f"Records that are malformed or name no session, and so got no reply: {count:,}."
    for side, sums in zip(plan.sides, totals.sides, strict=True):
        for note in _summary_notes(side, sums.summaries, len(plan.sides) > 1):
            yield f"{side.name}: {note}" if len(plan.sides) > 1 else note[0].upper() + note[1:]


def _describe(side: Side, totals: SideTotals) -> dict[str, Any]:
    processors = {
        name: {"runs": runs, "total_ms": totals.processor_ns[name] / 1e6}
        for name, runs in sorted(totals.processor_runs.items())
    }
    return {
        "name": side.name,
        "config": side.config.digest,
        **{metric.name: metric.measure(totals) for metric in METRICS},
        **{f"{need}_used": totals.counts[f"{need}_used"] for need in _NEEDS},
        "prices": [prices._asdict() for prices in sorted(totals.prices)],
        "unpriced_models": sorted(totals.unpriced_models),
        "errors_by_code": dict(sorted(totals.errors.items())),
        "summaries": {"mode": side.summaries, **_summary_outcomes(totals.summaries)},
        "processors": processors,
    }


def _summary_outcomes(counts: Counter[str]) -> dict[str, Any]:
    failed = {name.removeprefix("failed:"): counts[name] for name in sorted(counts) if name.startswith("failed:")}
    answered = counts["recorded"] + counts["live"]
    return {
        **{name: counts[name] for name in ("requested", "recorded", "live", "unused")},
        "failed": failed,
        "local_stood_in": max(counts["requested"] - answered, 0),
    }


def _summary_notes(side: Side, counts: Counter[str], comparing: bool) -> Iterator[str]:
    outcomes, requested = _summary_outcomes(counts), counts["requested"]
    if side.summaries == "local":
        if requested:
            yield f"local summaries stood in for all {requested:,} LLM summaries. `--summaries live` asks the LLM."
        return
    failed = sum(outcomes["failed"].values())
    if failed:
        reasons = ", ".join(f"{reason} {count:,}" for reason, count in outcomes["failed"].items())
        yield f"{failed:,} of {requested:,} LLM summaries failed ({reasons}); local summaries stood in."
    if missing := max(outcomes["local_stood_in"] - failed, 0):
        advice = " `--summaries local` or `live` treats both sides alike." if comparing else ""
        yield f"{missing:,} of {requested:,} LLM summaries were never recorded; local summaries stood in.{advice}"
    if counts["unused"] and not side.has_llm:
        yield f"{counts['unused']:,} recorded summaries were not used, since this configuration has no summarizer."


def _settings_changed(new: Side, old: Side) -> dict[str, dict[str, Any]]:
    now, before = _shaping_settings(new), _shaping_settings(old)
    names = [name for name in {**now, **before} if now.get(name) != before.get(name)]
    return {name: {"against": before.get(name), "new": now.get(name)} for name in names}


def _shaping_settings(side: Side) -> dict[str, Any]:
    """Reports get passed around, so endpoints and credentials stay out."""
    service = side.config.service
    hidden: dict[str, Any] = {**dict.fromkeys(_NOT_SHAPING, True), "profiles": {"__all__": {"summarizer"}}}
    values = side.config.settings().model_dump(mode="json") | service.model_dump(mode="json", exclude=hidden)
    values |= {"summaries": side.summaries, "summarizer.model": service.summarizer and service.summarizer.model}
    return dict(_flatten(values))


def _flatten(values: dict[str, Any], under: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{under}{name}.")
        else:
            yield under + name, value
