"""Put the report together as one file that loads nothing."""

import base64
import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

from ctxstream.processors.engine.masking import Masking
from ctxstream.processors.messages.json_text import dumps
from ctxstream.processors.settings.texts import fill
from ctxstream.replay import table
from ctxstream.replay.plan import Plan
from ctxstream.replay.player import masked
from ctxstream.replay.probe import figures
from ctxstream.replay.probe.cases import Judged, ToolUse
from ctxstream.replay.report import VIEWER_SCRIPTS, asset
from ctxstream.replay.report.details import MAX_DETAIL_BYTES, MAX_SESSIONS, shorten
from ctxstream.replay.report.findings import findings
from ctxstream.replay.totals import Totals
from ctxstream.streams.session.settings import masking_of

_MAX_CASES = 200


async def build_report(summary: dict[str, Any], totals: Totals, judged: Sequence[Judged], plan: Plan) -> bytes:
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


async def _probe_panel(
    summary: dict[str, Any], judged: Sequence[Judged], plan: Plan, maskings: list[Masking]
) -> dict[str, Any]:
    """Gather what `probe.js` shows. The cases whose sides scored furthest apart come first."""
    names, cases = figures.side_names(summary), []
    sides = [side for side in ("against", "new", "whole") if any(side in each.answers for each in judged)]
    for each in sorted(judged, key=_spread, reverse=True)[:_MAX_CASES]:
        # A session's own settings may mask more than the configuration does.
        own = maskings and [*maskings, masking_of(each.case.state.settings, plan.sides[0].config)]
        case = each.case
        texts = {"question": await _text(case.question, (), own), "recorded": await _text(case.answer, case.calls, own)}
        answers = [{"name": names[side], **await _answer(each, side, own)} for side in sides]
        cases.append({"session": case.session_id, "turn": case.turn_id, **texts, "answers": answers})
    rows = list(figures.rows(summary))
    return {"headline": figures.headline(summary), "heads": figures.HEADS, "rows": rows, "cases": cases}


def _spread(judged: Judged) -> float:
    sums = [sum(marks.values()) for marks in judged.marks.values()]
    return max(sums) - min(sums)


async def _answer(judged: Judged, side: str, maskings: list[Masking]) -> dict[str, Any]:
    if (answer := judged.answers.get(side)) is None:
        return {"text": None}
    marks = judged.marks[side]
    labels = [f"{figures.SCORES[score]} {value:.0%}" for score, value in marks.items()] + ["cut off"] * answer.cut_off
    return {"text": await _text(answer.text, answer.calls, maskings), "labels": labels, "score": min(marks.values())}


async def _text(said: str, calls: Iterable[ToolUse], maskings: list[Masking]) -> str:
    lines = [(await masked(said, maskings)).strip()]
    for name, arguments in calls:
        for masking in maskings:
            arguments = await masking.apply(arguments, lambda mask, text: mask.json(text) or mask.text(text))
        lines.append(f"{name}({arguments})")
    return shorten("\n".join(filter(None, lines)))
