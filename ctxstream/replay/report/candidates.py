"""Show tune's candidates: as a table with the TOML to paste, or as a page that plots cost against loss."""

from collections.abc import Iterator
from html import escape
from typing import Any

from ctxstream.processors.messages.json_text import dumps
from ctxstream.processors.settings.texts import fill
from ctxstream.replay.report import asset
from ctxstream.streams.system.terminal import counted, table

_BUDGET = "max_context_tokens"
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 500, 22, 230


def as_text(outcome: dict[str, Any]) -> list[str]:
    rows = _rows(outcome)
    lines = [_headline(outcome), "", *table(rows, range(1, len(rows[0]) - 1)), "", outcome["verdict"]]
    return [*lines, "", *_toml(outcome["recommended"])] if outcome["recommended"] else lines


def as_html(outcome: dict[str, Any]) -> bytes:
    """The page has no script, and loads nothing."""
    rows = "".join(f"<tr>{''.join(f'<td>{escape(cell)}</td>' for cell in row)}</tr>" for row in _rows(outcome))
    plots = "".join(
        f'<section class="panel"><h2>{_title(loss)} against cost</h2><svg viewBox="0 0 530 270" role="img">'
        f"{''.join(_plot(outcome, loss))}</svg></section>"
        for loss in _measured(outcome)
    )
    toml = "\n".join(_toml(outcome["recommended"] or {}))
    notes = "".join(f"<li>{escape(note)}</li>" for note in outcome["notes"])
    texts = {"verdict": escape(outcome["verdict"]), "headline": escape(_headline(outcome)), "toml": escape(toml)}
    page = fill(asset("candidates.html"), style=asset("report.css"), notes=notes, plots=plots, rows=rows, **texts)
    return page.encode(errors="replace")


def _headline(outcome: dict[str, Any]) -> str:
    choosing, held_out = outcome["sessions"]["choosing"], outcome["sessions"]["held_out"]
    rest = f" chose the settings, and these figures are of the other {held_out:,}" if held_out else ""
    return f"{outcome['source']}: {counted(choosing, 'session')}{rest}."


def _toml(settings: dict[str, Any]) -> list[str]:
    return [f"{name} = {dumps(value).decode()}" for name, value in settings.items()]


def _label(candidate: dict[str, Any]) -> str:
    return ", ".join(_toml(candidate["settings"])).replace(f"{_BUDGET} = ", "budget ") or "current"


def _title(loss: str) -> str:
    return loss.replace("_", " ").capitalize()


def _measured(outcome: dict[str, Any]) -> list[str]:
    """List the kinds of loss that some candidate has."""
    return [loss for loss in outcome["limits"] if any(one[loss] for one in outcome["candidates"])] or ["values_lost"]


def _rows(outcome: dict[str, Any]) -> list[list[str]]:
    losses = _measured(outcome)
    rows = [["Settings", "Cost", *map(_title, losses), "Fails on"]]
    for one in outcome["candidates"]:
        shares = ("-" if one[loss] is None else f"{one[loss]:.1%}" for loss in losses)
        fails = ", ".join(one["fails"]).replace("_lost", "")
        remark = "(recommended)" if one["settings"] == outcome["recommended"] else fails
        rows.append([_label(one), "-" if one["cost"] is None else f"{one['cost']:.3f}", *shares, remark])
    return [*rows, ["limit", "", *(f"{outcome['limits'][loss]:.1%}" for loss in losses), ""]]


def _plot(outcome: dict[str, Any], loss: str) -> Iterator[str]:
    candidates, limit = [one for one in outcome["candidates"] if one["cost"]], outcome["limits"][loss]
    costs = [1, *(one["cost"] for one in candidates)]
    cheapest, dearest = min(costs) - 0.04, max(costs) + 0.04
    most = 1.1 * max(0.01, limit, *(one[loss] or 0 for one in candidates))

    def x(cost: float) -> int:
        return round(_LEFT + (cost - cheapest) / (dearest - cheapest) * (_RIGHT - _LEFT))

    def y(share: float) -> int:
        return round(_BOTTOM - share / most * (_BOTTOM - _TOP))

    for step in range(5):
        cost, share = cheapest + (dearest - cheapest) * step / 4, most * step / 4
        yield f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{y(share)}" y2="{y(share)}"/>'
        yield f'<text x="{_LEFT - 6}" y="{y(share) + 4}" text-anchor="end">{share:.1%}</text>'
        yield f'<text x="{x(cost)}" y="{_BOTTOM + 20}" text-anchor="middle">{cost:.2f}</text>'
    yield f'<text x="{_RIGHT}" y="{_BOTTOM + 36}" text-anchor="end">Cost against the whole history</text>'
    yield f'<line class="limit" x1="{_LEFT}" x2="{_RIGHT}" y1="{y(limit)}" y2="{y(limit)}"/>'
    labelled: list[tuple[int, int]] = []
    for one in sorted(candidates, key=lambda one: one["settings"] != outcome["recommended"]):
        left, top = x(one["cost"]), y(one[loss] or 0)
        kind = "best" if one["settings"] == outcome["recommended"] else "fails" if one["fails"] else ""
        yield f'<circle class="{kind}" cx="{left}" cy="{top}" r="4"><title>{_label(one)}</title></circle>'
        is_clear = all(abs(left - other_left) > 36 or abs(top - other_top) > 12 for other_left, other_top in labelled)
        if is_clear and one["settings"].keys() <= {_BUDGET}:
            labelled.append((left, top))
            name = f"{one['settings'][_BUDGET] // 1000}k" if one["settings"] else "current"
            yield f'<text x="{left}" y="{top - 11}" text-anchor="middle">{name}</text>'
