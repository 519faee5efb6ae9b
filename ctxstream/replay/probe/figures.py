"""Name and show the probe's figures, which a replay's summary holds under `probe`."""

from collections.abc import Iterator
from typing import Any

from ctxstream.streams.system.terminal import counted, dollars, table

SCORES = {"next_call_agreement": "Same next call", "next_tool_agreement": "Same next tool", "answer_f1": "Answer F1"}
SIDES = ("new", "against", "whole")
_CHANGES = {"_change": "change", "_change_low": "low", "_change_high": "high"}
NAMES = (
    *(side + name for name in SCORES for side in ("", "against.", "whole.")),
    *(name + suffix for name in SCORES for suffix in _CHANGES),
)
"""`--fail-if` may name these."""

HEADS = ("", "side", "score", "baseline", "score", "requests", "change", "95% interval", "")


def by_name(summary: dict[str, Any]) -> dict[str, float | None]:
    """Give the figure for each of the `NAMES`. A change is against the other side, or else the whole history."""
    probe = summary["probe"]
    found: dict[str, float | None] = dict.fromkeys(NAMES)
    for prefix, side in {"": summary["new"], "against.": summary["against"], "whole.": probe["whole"]}.items():
        found |= {prefix + name: side[name] for name in SCORES if side}
    for each in _main_comparisons(summary):
        found |= {each["name"] + suffix: each[field] for suffix, field in _CHANGES.items()}
    return found


def verdicts(summary: dict[str, Any]) -> Iterator[str]:
    """Yield a sentence for each score, which sets the new side against the other or else the whole history."""
    for each in _main_comparisons(summary):
        baseline = side_names(summary)[each["baseline"]]
        scores = f"{each['score']:.0%} ({baseline}: {each['baseline_score']:.0%})"
        yield f"{SCORES[each['name']]}, asking a model: {scores}, {each['verdict'] or 'too few to tell'}."


def _main_comparisons(summary: dict[str, Any]) -> Iterator[dict[str, Any]]:
    pair = "new", "against" if summary["against"] else "whole"
    return (each for each in summary["probe"]["comparisons"] if (each["side"], each["baseline"]) == pair)


def side_names(summary: dict[str, Any]) -> dict[str, str]:
    return {side: summary[side]["name"] for side in SIDES[:2] if summary[side]} | {"whole": "whole history"}


def headline(summary: dict[str, Any]) -> str:
    probe = summary["probe"]
    price = f", {dollars(probe['dollars'])}" if probe["dollars"] else ""
    return (
        f"{probe['model']} answered {counted(probe['requests'], 'compacted request')}, and the whole history for "
        f"{probe['whole']['requests']:,} of them. This run made {counted(probe['calls'], 'call')} "
        f"({probe['input_tokens'] + probe['output_tokens']:,} tokens{price})."
    )


def rows(summary: dict[str, Any]) -> Iterator[list[str]]:
    """Yield the cells under `HEADS`. A score also gets a row of its own if some of its requests have no baseline."""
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


def as_text(summary: dict[str, Any]) -> Iterator[str]:
    yield from ("", f"Probe: {headline(summary)}", "")
    yield from table([HEADS, *rows(summary)], right=(2, 4, 5, 6, 7))
