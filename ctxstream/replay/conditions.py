"""Parse and check `--fail-if` conditions, such as `changed > 5%` or `cost > against.cost * 1.05`."""

import re
from operator import eq, ge, gt, le, lt, ne
from typing import Any, NamedTuple

from ctxstream.processors import CtxstreamError
from ctxstream.processors.settings.validation import did_you_mean
from ctxstream.replay.probe.cases import SCORES
from ctxstream.replay.summary import CHANGE_COUNTS, TRAFFIC_COUNTS
from ctxstream.replay.table import main_comparisons
from ctxstream.replay.totals import METRICS

_COMPARISONS = {">=": ge, "<=": le, "==": eq, "!=": ne, ">": gt, "<": lt}
_NAME, _NUMBER = r"[a-z_][a-z0-9_.]*", r"-?(?:\d+\.?\d*|\.\d+)"
_CONDITION = re.compile(
    rf"(?P<left>{_NAME}) ?(?P<sign>{'|'.join(_COMPARISONS)}) ?"
    rf"(?:(?P<number>{_NUMBER}) ?(?P<percent>%)?|(?P<right>{_NAME})(?: ?\* ?(?P<factor>{_NUMBER}))?)"
)
_UNITS = {metric.name: metric.unit for metric in METRICS} | dict.fromkeys(SCORES, "share")
_NEED_TWO_SIDES = (*CHANGE_COUNTS, *(f"against.{name}" for name in _UNITS))
_CHANGES = {"_change": "change", "_change_low": "low", "_change_high": "high"}
_NEED_PROBE = (
    *(side + name for name in SCORES for side in ("", "against.", "whole.")),
    *(name + suffix for name in SCORES for suffix in _CHANGES),
)
_PERCENT_OF = {
    "changed": "compared",
    "sessions_changed": "sessions",
    "errors": "turns",
    "invalid": "requests",
    "over_budget": "requests",
}


class Condition(NamedTuple):
    """A condition compares `left` with `factor` times `right`, or with `factor` alone."""

    text: str
    left: str
    sign: str
    factor: float
    right: str | None

    @classmethod
    def parse(cls, text: str, *, comparing: bool, probing: bool) -> "Condition":
        if not (match := _CONDITION.fullmatch(" ".join(text.lower().split()))):
            raise _refusal(text, 'expected a condition such as "changed > 0" or "cost > against.cost * 1.05"')
        left, right, factor = match["left"], match["right"], float(match["number"] or match["factor"] or 1)
        known = (*TRAFFIC_COUNTS, *_UNITS, *_NEED_TWO_SIDES, *_NEED_PROBE)
        for name in filter(None, (left, right)):
            if name not in known:
                raise _refusal(text, f"no figure is named {name}{did_you_mean(name, known)}")
            if name in _NEED_TWO_SIDES and not comparing:
                raise _refusal(text, f"{name} needs --against")
            if name in _NEED_PROBE and not probing:
                raise _refusal(text, f"{name} needs --probe")
        if match["percent"]:
            is_share = left in _NEED_PROBE or _UNITS.get(left.removeprefix("against.")) in ("share", "ratio")
            if left not in _PERCENT_OF and not is_share:
                raise _refusal(text, f"{left} is no share of anything; to limit its growth, compare it with against.*")
            factor, right = factor / 100, _PERCENT_OF.get(left)
        return cls(text, left, match["sign"], factor, right)

    def check(self, summary: dict[str, Any]) -> dict[str, Any]:
        """Return the outcome as `--json` prints it."""
        known = _figures(summary)
        for name in filter(None, (self.left, self.right)):
            if known.get(name) is None:  # A gate that has nothing to measure must not pass.
                raise _refusal(self.text, f"this traffic gives no {name.removeprefix('against.')}")
        value, limit = known[self.left], self.factor * (known[self.right] if self.right else 1)
        return {"condition": self.text, "value": value, "limit": limit, "failed": _COMPARISONS[self.sign](value, limit)}


def _figures(summary: dict[str, Any]) -> dict[str, Any]:
    against = {f"against.{name}": value for name, value in (summary["against"] or {}).items()}
    found: dict[str, Any] = summary | summary["new"] | against
    if "probe" in summary:
        found |= {f"whole.{name}": summary["probe"]["whole"][name] for name in SCORES}
        for each in main_comparisons(summary):
            found |= {each["name"] + suffix: each[field] for suffix, field in _CHANGES.items()}
    return found


def _refusal(text: str, cause: str) -> CtxstreamError:
    return CtxstreamError(f'--fail-if "{text}": {cause}')
