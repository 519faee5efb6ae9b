"""Sum up a replay as `--json` prints it. The table, the HTML report and `--fail-if` all read this summary."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from ctxstream.replay.plan import Plan, Side
from ctxstream.replay.sources import TrafficSource
from ctxstream.replay.totals import LOSSES, SideTotals, Totals

TRAFFIC_COUNTS = ("sessions", "turns", "unanswerable")
CHANGE_COUNTS = ("changed", "sessions_changed")
_SHAPING: Any = {"window": True, "locked": True, "profiles": True, "pipelines": True, "gateway": {"profiles"}}


def summarize(source: TrafficSource, plan: Plan, totals: Totals) -> dict[str, Any]:
    """`new` is the configuration under test, and `against` is the second one or None."""
    sums, is_comparing = totals.sides, len(plan.sides) > 1
    summary: dict[str, Any] = {"source": source.name, **{name: totals.counts[name] for name in TRAFFIC_COUNTS}}
    summary["questions"] = sums[0].counts["questions"]
    if is_comparing:
        summary |= {name: totals.counts[name] for name in ("compared", *CHANGE_COUNTS)}
        now, before = map(_shaping_settings, plan.sides)
        names = [name for name in now | before if now.get(name) != before.get(name)]
        summary["settings_changed"] = {name: {"against": before.get(name), "new": now.get(name)} for name in names}
    if plan.by:
        groups = sorted(totals.groups.items(), key=lambda one: (-one[1][0].counts["whole_history_dollars"], one[0]))
        summary |= {"by": plan.by, "groups": {name: _both_sides(plan, group) for name, group in groups}}
    summary |= _both_sides(plan, sums)
    summary["began_before"] = {"count": source.began_before_count, "sessions": source.began_before}
    notes = [*source.notes(), *(f"Refused a turn on line {line}: {cause}" for line, cause in totals.refusals)]
    if count := totals.counts["unanswerable"]:
        notes.append(f"Records that are malformed or name no session, and so got no reply: {count:,}.")
    for side, key in zip(plan.sides, ("new", "against"), strict=False):
        for note in _summary_notes(side, summary[key]["summaries"], is_comparing):
            notes.append(f"{side.name}: {note}" if is_comparing else note[0].upper() + note[1:])
    return summary | {"notes": notes}


def _both_sides(plan: Plan, sums: list[SideTotals]) -> dict[str, Any]:
    return dict(zip_longest(("new", "against"), map(_describe, plan.sides, sums)))


def _describe(side: Side, totals: SideTotals) -> dict[str, Any]:
    asked, runs = totals.summaries, sorted(totals.processor_runs.items())
    return {
        "name": side.name,
        "config": side.config.digest,
        **totals.figures(),
        **{f"{loss}_used": totals.counts[f"{loss}_used"] for loss in LOSSES},
        "prices": [prices._asdict() for prices in sorted(totals.prices)],
        "unpriced_models": sorted(totals.unpriced_models),
        "errors_by_code": dict(sorted(totals.errors_by_code.items())),
        "summaries": {
            "mode": side.summaries,
            **{name: asked[name] for name in ("requested", "recorded", "live", "unused")},
            "failed": {key.removeprefix("failed:"): asked[key] for key in sorted(asked) if key.startswith("failed:")},
            "local_stood_in": max(asked["requested"] - asked["recorded"] - asked["live"], 0),
        },
        "processors": {name: {"runs": count, "total_ms": totals.processor_ns[name] / 1e6} for name, count in runs},
    }


def _summary_notes(side: Side, outcomes: dict[str, Any], is_comparing: bool) -> Iterator[str]:
    requested = outcomes["requested"]
    if side.summaries == "local":
        if requested:
            yield f"local summaries stood in for all {requested:,} LLM summaries. `--summaries live` asks the LLM."
        return
    if failed := sum(outcomes["failed"].values()):
        reasons = ", ".join(f"{reason} {count:,}" for reason, count in outcomes["failed"].items())
        yield f"{failed:,} of {requested:,} LLM summaries failed ({reasons}); local summaries stood in."
    if missing := max(outcomes["local_stood_in"] - failed, 0):
        advice = " `--summaries local` or `live` treats both sides alike." if is_comparing else ""
        yield f"{missing:,} of {requested:,} LLM summaries were never recorded; local summaries stood in.{advice}"
    if outcomes["unused"] and not side.has_llm:
        yield f"{outcomes['unused']:,} recorded summaries were not used, since this configuration has no summarizer."


def _shaping_settings(side: Side) -> dict[str, Any]:
    """Reports get passed around, so endpoints and credentials stay out."""
    service = side.config.service
    values = side.config.settings().model_dump(mode="json")
    values |= service.model_dump(mode="json", include=_SHAPING, exclude={"profiles": {"__all__": {"summarizer"}}})
    values |= {"summaries": side.summaries, "summarizer.model": service.summarizer and service.summarizer.model}
    return dict(_flatten(values))


def _flatten(values: dict[str, Any], under: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{under}{name}.")
        else:
            yield under + name, value
