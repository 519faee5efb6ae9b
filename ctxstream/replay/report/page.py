"""Put the report together as one file that loads nothing."""

import base64
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ctxstream.processors.engine.masking import Masking
from ctxstream.processors.messages.json_text import dumps
from ctxstream.processors.settings.texts import fill
from ctxstream.replay import table
from ctxstream.replay.plan import Plan
from ctxstream.replay.player import masked
from ctxstream.replay.probe.cases import SCORES, Judged, ToolUse
from ctxstream.replay.report import VIEWER_SCRIPTS, asset
from ctxstream.replay.report.details import MAX_DETAIL_BYTES, MAX_SESSIONS, shorten
from ctxstream.replay.totals import LOSSES, Totals
from ctxstream.streams.session.settings import masking_of
from ctxstream.streams.system.terminal import counted, dollars

Figures = dict[str, Any]

_MAX_CASES = 200


class Finding(NamedTuple):
    """The report opens with what would be saved, and what would be lost. `verdict` is `better`, `worse` or empty."""

    title: str
    headline: str
    verdict: str
    lines: list[str]
    small_print: str


async def build_report(summary: Figures, totals: Totals, judged: Sequence[Judged], plan: Plan) -> bytes:
    """Return the HTML page, with as many of the most changed sessions as fit."""
    sessions, room = [], MAX_DETAIL_BYTES
    for session in sorted(totals.details, key=lambda one: (-one["changed"], -one["shift"], one["id"]))[:MAX_SESSIONS]:
        if (room := room - len(session["details"])) < 0:
            break
        sessions.append(session | {"details": base64.b64encode(session["details"]).decode()})
    maskings = [] if plan.unmasked else [masking_of(side.config.settings(), side.config) for side in plan.sides]
    for masking in maskings if "settings_changed" in summary else ():
        changed = await masking.apply(summary["settings_changed"], lambda mask, settings: mask.data(settings))
        summary = summary | {"settings_changed": changed}
    data = {
        "summary": summary,
        "headline": table.headline(summary),
        "opening": [finding._asdict() for finding in findings(summary)],
        "settings": [row._asdict() for row in table.setting_rows(summary)],
        "metrics": [row._asdict() for row in table.metric_rows(summary)],
        "processors": [row._asdict() for row in table.processor_rows(summary)],
        "sessions": sessions,
        "probe": await _probe_panel(summary, judged, plan, maskings) if judged else None,
    }
    script = "\n".join(map(asset, (*VIEWER_SCRIPTS, "probe.js", "report.js")))
    # Users' text reaches the page only inside this JSON, where no `<` can end the element.
    embedded = dumps(data).decode().replace("<", "\\u003c")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = fill(asset("report.html"), style=asset("report.css"), script=script, hash=script_hash, data=embedded)
    return page.encode()


def findings(summary: Figures) -> list[Finding]:
    """Compare with the other side if there is one, and otherwise with sending the whole history."""
    if not summary["new"]["requests"]:
        return []
    saving = _saving(summary["new"], summary["against"])
    modelled = " ".join(table.what_is_modelled(summary))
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
    lines += table.probe_verdicts(summary) if summary.get("probe") else ()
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


async def _probe_panel(
    summary: Figures, judged: Sequence[Judged], plan: Plan, maskings: list[Masking]
) -> dict[str, Any]:
    """Gather what `probe.js` shows. The cases whose sides scored furthest apart come first."""
    names, cases = table.side_names(summary), []
    sides = [side for side in ("against", "new", "whole") if any(side in each.answers for each in judged)]
    for each in sorted(judged, key=_spread, reverse=True)[:_MAX_CASES]:
        case = each.case  # Its session's own settings may mask more than the configuration does.
        own = maskings and [*maskings, masking_of(case.state.settings, plan.sides[0].config)]
        texts = {"question": await _text(case.question, (), own), "recorded": await _text(case.answer, case.calls, own)}
        answers = [{"name": names[side], **await _answer(each, side, own)} for side in sides]
        cases.append({"session": case.session_id, "turn": case.turn_id, **texts, "answers": answers})
    rows = list(table.probe_rows(summary))
    return {"headline": table.probe_headline(summary), "heads": table.PROBE_HEADS, "rows": rows, "cases": cases}


def _spread(judged: Judged) -> float:
    sums = [sum(marks.values()) for marks in judged.marks.values()]
    return max(sums) - min(sums)


async def _answer(judged: Judged, side: str, maskings: list[Masking]) -> dict[str, Any]:
    if (answer := judged.answers.get(side)) is None:
        return {"text": None}
    marks = judged.marks[side]
    labels = [f"{SCORES[score]} {value:.0%}" for score, value in marks.items()] + ["cut off"] * answer.cut_off
    return {"text": await _text(answer.text, answer.calls, maskings), "labels": labels, "score": min(marks.values())}


async def _text(said: str, calls: Iterable[ToolUse], maskings: list[Masking]) -> str:
    lines = [(await masked(said, maskings)).strip()]
    for name, arguments in calls:
        for masking in maskings:
            arguments = await masking.apply(arguments, lambda mask, text: mask.json(text) or mask.text(text))
        lines.append(f"{name}({arguments})")
    return shorten("\n".join(filter(None, lines)))
