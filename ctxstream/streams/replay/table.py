"""A replay's figures as rows of text, for the terminal and for the HTML report."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from ctxstream.streams.replay.comparison import METRICS, Metric

_FORMATS = {"count": "{:,.0f}", "share": "{:.1%}", "ratio": "{:.3f}", "microseconds": "{:,.1f} µs"}
_ALWAYS_SHOWN = {"requests", "errors", "invalid", "over_budget", "compression", "summaries_requested"}
_MAX_SETTING_LENGTH = 60


class Row(NamedTuple):
    name: str
    label: str
    values: list[str]
    """`against` first, if there is one."""
    change: str = ""
    verdict: str = ""
    """`better`, `worse` or nothing."""


def sides_of(summary: dict[str, Any]) -> list[dict[str, Any]]:
    return [side for side in (summary["against"], summary["new"]) if side]


def headline(summary: dict[str, Any]) -> str:
    asked = f", then {summary['questions']:,} questions about them" if summary["questions"] else ""
    turns, sessions = _counted(summary["turns"], "turn"), _counted(summary["sessions"], "session")
    return f"{summary['source']}: {turns} in {sessions}{asked}"


def brief(summary: dict[str, Any]) -> str:
    new = summary["new"]
    codes = ", ".join(f"{code} {count:,}" for code, count in new["errors_by_code"].items())
    errors = _counted(new["errors"], "error") + (f" ({codes})" if codes else "")
    return f"{headline(summary)}; {_counted(new['requests'], 'request')}, {errors}"


def failure(check: dict[str, Any]) -> str:
    return (
        f"Failed: {check['condition']} (it is {round(check['value'], 4):,}; the limit is {round(check['limit'], 4):,})"
    )


def changes(summary: dict[str, Any]) -> str:
    if not summary["changed"]:
        return f"No request changed, of {summary['compared']:,}."
    return (
        f"{summary['changed']:,} of {summary['compared']:,} requests changed "
        f"({summary['changed'] / summary['compared']:.1%}), in {_counted(summary['sessions_changed'], 'session')}."
    )


def setting_rows(summary: dict[str, Any]) -> Iterator[Row]:
    for name, values in summary.get("settings_changed", {}).items():
        yield Row(name, name, [_setting(values["against"]), _setting(values["new"])])


def metric_rows(summary: dict[str, Any]) -> Iterator[Row]:
    sides = sides_of(summary)
    for metric in METRICS:
        values = [side[metric.name] for side in sides]
        if any(values) or metric.name in _ALWAYS_SHOWN or (metric.unit == "share" and 0 in values):
            yield _row(metric, values)
        if metric.name == "errors":
            for code in sorted({code for side in sides for code in side["errors_by_code"]}):
                counts = [side["errors_by_code"].get(code, 0) for side in sides]
                yield _row(metric._replace(name=code, label=f"  {code}"), counts)


def processor_rows(summary: dict[str, Any]) -> Iterator[Row]:
    """Mean time for each request, slowest first."""
    times = [
        {name: spent["total_ms"] * 1000 / side["requests"] for name, spent in side["processors"].items()}
        for side in sides_of(summary)
    ]
    for name in sorted({name for side in times for name in side}, key=lambda name: -times[-1].get(name, 0)):
        yield _row(METRICS[-1]._replace(name=name, label=f"  {name}"), [side.get(name) for side in times])


def as_text(summary: dict[str, Any]) -> Iterator[str]:
    names = [side["name"] for side in sides_of(summary)]
    yield headline(summary)
    if summary["against"]:
        yield changes(summary)
    if settings := list(setting_rows(summary)):
        yield ""
        yield from (f"  {row.label}: {' → '.join(row.values)}" for row in settings)
    yield ""
    rows = [Row("", "", names, "change" if summary["against"] else ""), *metric_rows(summary), *processor_rows(summary)]
    cells = [[row.label, *row.values, row.change] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row, (label, *values) in zip(rows, cells, strict=True):
        figures = "".join(value.rjust(width + 3) for value, width in zip(values, widths[1:], strict=True))
        yield f"{label.ljust(widths[0])}{figures}  {row.verdict}".rstrip()


def _row(metric: Metric, values: list[Any]) -> Row:
    shown = ["n/a" if value is None else _FORMATS[metric.unit].format(value) for value in values]
    if len(values) == 1 or None in values or shown[0] == shown[1]:
        return Row(metric.name, metric.label, shown)
    old, new = values
    if metric.unit == "share":
        change = f"{(new - old) * 100:+.1f} pt"
    else:
        change = f"{new / old - 1:+.1%}" if old else f"{new:+,.0f}"
    verdict = "better" if (new < old) == (metric.better == "lower") else "worse"
    return Row(metric.name, metric.label, shown, change, "" if metric.better == "neither" else verdict)


def _setting(value: Any) -> str:
    text = "unset" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_SETTING_LENGTH else text[: _MAX_SETTING_LENGTH - 1] + "…"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
