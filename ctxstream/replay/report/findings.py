"""The report opens by saying in plain words what would be saved, and what would be lost."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ctxstream.replay.probe.figures import verdicts
from ctxstream.replay.table import what_is_modelled
from ctxstream.replay.totals import LOSSES
from ctxstream.streams.system.terminal import counted, dollars

Figures = dict[str, Any]


class Finding(NamedTuple):
    """A finding is one half of the opening. `verdict` is `better`, `worse` or empty."""

    title: str
    headline: str
    verdict: str
    lines: list[str]
    small_print: str


def findings(summary: Figures) -> list[Finding]:
    """Compare with the other side if there is one, and otherwise with sending the whole history."""
    if not summary["new"]["requests"]:
        return []
    saving = _saving(summary["new"], summary["against"])
    modelled = " ".join(what_is_modelled(summary))
    return [Finding("What would be saved", *saving, list(_savings(summary)), modelled), _lost(summary)]


def _spent(side: Figures) -> float | None:
    return None if side["input_dollars"] is None else side["input_dollars"] + side["summary_dollars"]


def _saving(new: Figures, old: Figures | None) -> tuple[str, str]:
    before = _spent(old) if old else new["whole_history_dollars"]
    if before is None or (spent := _spent(new)) is None:
        saved = (1 - new["tokens"] / old["tokens"]) if old and old["tokens"] else new["compression"]
        amount = f"{abs(saved):.0%} {'fewer' if saved > 0 else 'more'} input tokens"
    else:
        saved = before - spent
        percent = f" ({abs(saved) / before:.0%})" if before else ""
        amount = f"{dollars(abs(saved))}{percent} {'less' if saved > 0 else 'more'} for input"
    if saved < 0:
        return f"Nothing: {amount}", "worse"
    return (amount, "better") if saved else ("Nothing", "")


def _savings(summary: Figures) -> Iterator[str]:
    new, old = summary["new"], summary["against"]
    if new["input_dollars"] is not None:
        other = f" {dollars(old['input_dollars'])} with {old['name']}," if old and old["input_dollars"] else ""
        yield (
            f"{dollars(new['input_dollars'])} with {new['name'] if old else 'ctxstream'},{other}"
            f" {dollars(new['whole_history_dollars'])} without{' ctxstream' if old else ''},"
            f" for {counted(new['requests'], 'request')}."
        )
    if new["summary_dollars"]:
        yield f"LLM summaries add {dollars(new['summary_dollars'])}."
    if not new["shortened"]:
        yield "Every history fits the budget. To see compaction at work, lower it: --set max_context_tokens=N."
        return
    if new["uncached_input_dollars"] != new["input_dollars"]:
        if new["dollars_saved"] < 0:
            yield "A cached history is cheap to send again, and each compaction starts the cache anew."
        ours, whole = dollars(new["uncached_input_dollars"]), dollars(new["uncached_whole_history_dollars"])
        yield f"With no prompt cache: {ours}, and {whole} without ctxstream."
    yield f"{new['compression']:.0%} fewer input tokens than the whole history."
    if new["whole_too_long"]:
        yield f"Without ctxstream, {counted(new['whole_too_long'], 'request')} would be too long for the model."


def _lost(summary: Figures) -> Finding:
    new, old = summary["new"], summary["against"]
    before = _losses(old, summary["questions"]) if old else {}
    lines = [
        f"{count} {what}" + (f" ({old['name']}: {before[what]})." if what in before else ".")
        for what, count in _losses(new, summary["questions"]).items()
    ]
    lines += verdicts(summary) if summary.get("probe") else ()
    refused = f"{counted(new['errors'], 'turn')} that got an error reply"
    if not new["shortened"]:
        headline, verdict = (refused, "worse") if new["errors"] else ("No history", "")
        return Finding("What would be lost", headline, verdict, ["No request was shortened.", *lines], "")
    headline = f"Some history, in {new['shortened']:,} of {counted(new['requests'], 'request')}"
    lines = lines or ["This traffic has no later tool calls or questions to show whether it was needed."]
    lines += [f"Also {refused}."] if new["errors"] else []
    small_print = "Only the exact words count as kept. A summary may still carry their sense."
    return Finding("What would be lost", headline, "", lines, small_print)


def _losses(side: Figures, questions: int) -> dict[str, str]:
    """Return counts such as `3 of 40`, each under the words that follow it in the report."""
    shares = {what: (side[f"{need}_lost"], side[f"{need}_used"]) for need, what in LOSSES.items()}
    if questions:
        shares["questions lacked some of their evidence"] = 1 - side["evidence_recall"], questions
    return {what: f"{round(share * total):,} of {total:,}" for what, (share, total) in shares.items() if total}
