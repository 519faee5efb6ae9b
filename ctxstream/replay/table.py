"""Write a replay's figures as rows of text, for the terminal and for the HTML report."""

import json
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from ctxstream.replay.probe.cases import SCORES, SIDES
from ctxstream.replay.totals import METRICS, Metric
from ctxstream.streams.system.terminal import counted, dollars, table

_FORMATS: dict[str, Callable[[float], str]] = {
    "count": "{:,.0f}".format,
    "share": "{:.1%}".format,
    "ratio": "{:.3f}".format,
    "dollars": dollars,
    "microseconds": "{:,.1f} µs".format,
}
_ALWAYS_SHOWN = {"requests", "errors", "invalid", "over_budget", "compression", "summaries_requested"}
_MAX_SETTING_LENGTH, _MAX_GROUPS, _MAX_MODELS = 60, 50, 3
_GROUP_COLUMNS = ("requests", "errors", "compression", "cost", "input_dollars", "dollars_saved")
PROBE_HEADS = ("", "side", "score", "baseline", "score", "requests", "change", "95% interval", "")


class TableRow(NamedTuple):
    """A row shows one figure or setting, with the value of `against` first. `verdict` is `better`, `worse` or empty."""

    name: str
    label: str
    values: list[str]
    change: str = ""
    verdict: str = ""


def sides_of(summary: dict[str, Any]) -> list[dict[str, Any]]:
    return [side for side in (summary["against"], summary["new"]) if side]


def headline(summary: dict[str, Any]) -> str:
    asked = f", then {summary['questions']:,} questions about them" if summary["questions"] else ""
    turns, sessions = counted(summary["turns"], "turn"), counted(summary["sessions"], "session")
    return f"{summary['source']}: {turns} in {sessions}{asked}"


def brief(summary: dict[str, Any]) -> str:
    """Sum up a replay that is not scored, in one line."""
    new = summary["new"]
    codes = ", ".join(f"{code} {count:,}" for code, count in new["errors_by_code"].items())
    errors = counted(new["errors"], "error") + (f" ({codes})" if codes else "")
    return f"{headline(summary)}; {counted(new['requests'], 'request')}, {errors}"


def failure(check: dict[str, Any]) -> str:
    value, limit = round(check["value"], 4), round(check["limit"], 4)
    return f"Failed: {check['condition']} (it is {value:,}; the limit is {limit:,})"


def what_is_modelled(summary: dict[str, Any]) -> Iterator[str]:
    """State the prices and assumptions behind the dollars, or why there are none."""
    if priced := [side for side in sides_of(summary) if side["input_dollars"] is not None]:
        prices = _some([_price(**prices) for side in priced for prices in side["prices"]], "; ")
        yield f"Dollars are modelled, at these prices for a million tokens. {prices}."
        yield "Without ctxstream, each request holds the whole history. The prompt cache lasts five minutes."
        yield "Recorded usage and surcharges for long inputs count. The model's output and batch discounts do not."
    if unpriced := _some([model for side in sides_of(summary) for model in side["unpriced_models"]], ", "):
        yield f'No price is known for {unpriced}. To see dollars, set input_price under [models."NAME"].'


def setting_rows(summary: dict[str, Any]) -> Iterator[TableRow]:
    for name, values in summary.get("settings_changed", {}).items():
        yield TableRow(name, name, [_setting(values["against"]), _setting(values["new"])])


def metric_rows(summary: dict[str, Any]) -> Iterator[TableRow]:
    """Yield the figures that have something to say, with errors split by code."""
    sides = sides_of(summary)
    for metric in METRICS:
        values = [side[metric.name] for side in sides]
        zero_matters = metric.unit in ("share", "dollars") and metric.name != "summary_dollars"
        if any(values) or metric.name in _ALWAYS_SHOWN or (zero_matters and 0 in values):
            yield _row(metric, values)
        if metric.name == "errors":
            for code in sorted({code for side in sides for code in side["errors_by_code"]}):
                counts = [side["errors_by_code"].get(code, 0) for side in sides]
                yield _row(metric._replace(name=code, label=f"  {code}"), counts)


def processor_rows(summary: dict[str, Any]) -> Iterator[TableRow]:
    times = [
        {name: spent["total_ms"] * 1000 / side["requests"] for name, spent in side["processors"].items()}
        for side in sides_of(summary)
    ]
    for name in sorted({name for side in times for name in side}, key=lambda name: -times[-1].get(name, 0)):
        yield _row(METRICS[-1]._replace(name=name, label=f"  {name}"), [side.get(name) for side in times])


def probe_verdicts(summary: dict[str, Any]) -> Iterator[str]:
    for each in main_comparisons(summary):
        baseline = side_names(summary)[each["baseline"]]
        scores = f"{each['score']:.0%} ({baseline}: {each['baseline_score']:.0%})"
        yield f"{SCORES[each['name']]}, asking a model: {scores}, {each['verdict'] or 'too few to tell'}."


def main_comparisons(summary: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The probe sets the new side against the other one, or else against the whole history."""
    pair = "new", "against" if summary["against"] else "whole"
    return (each for each in summary["probe"]["comparisons"] if (each["side"], each["baseline"]) == pair)


def side_names(summary: dict[str, Any]) -> dict[str, str]:
    return {side: summary[side]["name"] for side in SIDES[:2] if summary[side]} | {"whole": "whole history"}


def probe_headline(summary: dict[str, Any]) -> str:
    probe = summary["probe"]
    price = f", {dollars(probe['dollars'])}" if probe["dollars"] else ""
    return (
        f"{probe['model']} answered {counted(probe['requests'], 'compacted request')}, and the whole history for "
        f"{probe['whole']['requests']:,} of them. This run made {counted(probe['calls'], 'call')} "
        f"({probe['input_tokens'] + probe['output_tokens']:,} tokens{price})."
    )


def probe_rows(summary: dict[str, Any]) -> Iterator[list[str]]:
    """Yield the cells under `PROBE_HEADS`. A score gets a row of its own if some of its requests have no baseline."""
    names = side_names(summary)
    for name, label in SCORES.items():
        found = [each for each in summary["probe"]["comparisons"] if each["name"] == name]
        count = summary["probe"]["requests_by_score"][name]
        if count > max((each["requests"] for each in found), default=0):
            yield [label, names["new"], f"{summary['new'][name]:.1%}", "", "", f"{count:,}", "", "", ""]
        for each in found:
            change, low, high = (f"{each[field] * 100:+.1f}" for field in ("change", "low", "high"))
            yield [
                *(label, names[each["side"]], f"{each['score']:.1%}"),
                *(names[each["baseline"]], f"{each['baseline_score']:.1%}", f"{each['requests']:,}"),
                *(f"{change} pt", f"{low} to {high}", each["verdict"] or "too few to tell"),
            ]


def _group_lines(summary: dict[str, Any]) -> Iterator[str]:
    """Give each group a row, with the main figures and whatever any of them lost."""
    groups = {name: sides_of(group) for name, group in islice(summary["groups"].items(), _MAX_GROUPS)}
    losses = [one for one in METRICS if one.name.endswith("_lost") and any(s[one.name] for s in sides_of(summary))]
    metrics = [*(metric for metric in METRICS if metric.name in _GROUP_COLUMNS), *losses]
    rows = [[summary["by"], *(metric.name for metric in metrics)]]
    for name, sides in groups.items():
        cells = (_row(metric, [side[metric.name] for side in sides]).values for metric in metrics)
        rows.append([" ".join(name.split()), *map(" → ".join, cells)])
    yield from table(rows, range(1, len(metrics) + 1))
    if more := len(summary["groups"]) - len(groups):
        yield f"And {more:,} smaller ones, which --json lists."


def as_text(summary: dict[str, Any]) -> Iterator[str]:
    names = [side["name"] for side in sides_of(summary)]
    yield headline(summary)
    if changed := summary.get("changed"):
        share, sessions = changed / summary["compared"], counted(summary["sessions_changed"], "session")
        yield f"{changed:,} of {summary['compared']:,} requests changed ({share:.1%}), in {sessions}."
    elif summary["against"]:
        yield f"No request changed, of {summary['compared']:,}."
    if settings := [f"  {row.label}: {' → '.join(row.values)}" for row in setting_rows(summary)]:
        yield from ("", *settings)
    yield ""
    heads = TableRow("", "", names, "change" if summary["against"] else "")
    rows = [heads, *metric_rows(summary), *processor_rows(summary)]
    yield from table(([row.label, *row.values, row.change, row.verdict] for row in rows), range(1, len(names) + 2))
    if "groups" in summary:
        yield from ("", *_group_lines(summary))
    if modelled := list(what_is_modelled(summary)):
        yield from ("", *modelled)
    if "probe" in summary:
        yield from ("", f"Probe: {probe_headline(summary)}", "")
        yield from table([PROBE_HEADS, *probe_rows(summary)], right=(2, 4, 5, 6, 7))


def _row(metric: Metric, values: list[Any]) -> TableRow:
    shown = ["n/a" if value is None else _FORMATS[metric.unit](value) for value in values]
    if len(values) == 1 or None in values or shown[0] == shown[1]:
        return TableRow(metric.name, metric.label, shown)
    old, new = values
    if metric.unit == "share":
        change = f"{(new - old) * 100:+.1f} pt"
    elif metric.unit == "dollars":
        change = "+" * (new > old) + dollars(new - old)
    else:
        change = f"{new / old - 1:+.1%}" if old else f"{new:+,.0f}"
    verdict = "better" if (new < old) == (metric.better == "lower") else "worse"
    return TableRow(metric.name, metric.label, shown, change, "" if metric.better == "neither" else verdict)


def _price(model: str, input: float, cache_read: float, cache_write: float) -> str:
    def rate(price: float) -> str:
        return f"${price:.2f}" if price == round(price, 2) else f"${price:g}"

    read = f", {rate(cache_read)} from the cache" if cache_read != input else ", no cache"
    return f"{model}: {rate(input)}{read}" + (f", {rate(cache_write)} into it" if cache_write != input else "")


def _some(texts: list[str], separator: str) -> str:
    distinct = list(dict.fromkeys(texts))
    others = [f"{len(distinct) - _MAX_MODELS:,} more"] if distinct[_MAX_MODELS:] else []
    return separator.join([*distinct[:_MAX_MODELS], *others])


def _setting(value: Any) -> str:
    text = "unset" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_SETTING_LENGTH else text[: _MAX_SETTING_LENGTH - 1] + "…"
