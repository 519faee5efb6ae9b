"""Mark a model's answers against what was recorded, from 0 to 1, and compare the marks of two sides."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import combinations, product
from math import sqrt
from statistics import NormalDist, fmean, pstdev
from typing import Any

from ctxstream.replay.probe.cases import SCORES, SIDES, Case, Marks, ProbeAnswer, ToolUse

_Z = NormalDist().inv_cdf(0.975)
_ARTICLES = {"a", "an", "the"}
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, Japanese and Chinese.
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")


def marks_of(case: Case, answer: ProbeAnswer) -> dict[str, float]:
    if not case.calls:
        said = answer.text.rpartition("</think>")[2]  # Some servers leave a model's reasoning in its text.
        wanted, given = _words(case.answer), _words(said)
        return {"answer_f1": 2 * (wanted & given).total() / (wanted + given).total() if wanted else float(not given)}
    return {
        "next_call_agreement": _agreement(map(_canonical, case.calls), map(_canonical, answer.calls)),
        "next_tool_agreement": _agreement((call.name for call in case.calls), (call.name for call in answer.calls)),
    }


def totals(cases: Sequence[Marks]) -> dict[str, Any]:
    return {
        "requests": len(cases),
        "requests_by_score": {name: sum(name in case["new"] for case in cases) for name in SCORES},
        "whole": {"requests": sum("whole" in case for case in cases), **means(cases, "whole")},
        "comparisons": list(_comparisons(cases)),
    }


def means(cases: Sequence[Marks], side: str) -> dict[str, float | None]:
    marks = {name: [case[side][name] for case in cases if name in case.get(side, ())] for name in SCORES}
    return {name: fmean(values) if values else None for name, values in marks.items()}


def _comparisons(cases: Sequence[Marks]) -> Iterator[dict[str, Any]]:
    """Compare each score of each two sides, on the cases that both answered."""
    for name, (side, baseline) in product(SCORES, combinations(SIDES, 2)):
        if shared := [case for case in cases if name in case.get(side, ()) and baseline in case]:
            scores, bases = ([case[each][name] for case in shared] for each in (side, baseline))
            what = {"name": name, "side": side, "baseline": baseline, "requests": len(shared)}
            yield what | {"score": fmean(scores), "baseline_score": fmean(bases)} | paired_difference(scores, bases)


def paired_difference(scores: Sequence[float], baseline: Sequence[float]) -> dict[str, Any]:
    """Give the mean change between two sides' scores on the same cases, with its 95% confidence interval.

    The interval is the normal one, after one win and one loss are added to the differences. Without those, a few
    cases that all fall alike would give an interval of no width.
    """
    differences = [score - base for score, base in zip(scores, baseline, strict=True)]
    padded = [*differences, 1.0, -1.0]
    change, centre, margin = fmean(differences), fmean(padded), _Z * pstdev(padded) / sqrt(len(padded))
    low, high = max(min(centre - margin, change), -1), min(max(centre + margin, change), 1)
    verdict = "better" if low > 0 else "worse" if high < 0 else None
    return {"change": change, "low": low, "high": high, "verdict": verdict}


def _agreement(recorded: Iterable[Hashable], answered: Iterable[Hashable]) -> float:
    """The share is taken of the longer list, so that making many calls is no way to score."""
    wanted, given = Counter(recorded), Counter(answered)
    return (wanted & given).total() / max(wanted.total(), given.total())


def _canonical(call: ToolUse) -> ToolUse:
    """Spacing, the order of keys and the spelling of a number make no difference to a tool."""
    try:
        arguments = json.loads(call.arguments.strip() or "{}", parse_float=_number)
    except (ValueError, RecursionError):
        return call
    return ToolUse(call.name, json.dumps(arguments, sort_keys=True))


def _number(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number


def _words(text: str) -> Counter[str]:
    folded = unicodedata.normalize("NFKC", text).casefold()
    bare = "".join(letter for letter in folded if unicodedata.category(letter)[0] not in "PS")
    words = _WORD.findall(bare)
    return Counter([word for word in words if word not in _ARTICLES] or words)  # The answer may be "A".
