"""Mark a model's answers against what was recorded, from 0 to 1."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping

from ctxstream.replay.probe.cases import Case, Judged, ProbeAnswer, ToolUse

_ARTICLES = {"a", "an", "the"}
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, Japanese and Chinese.
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")


def judge(case: Case, answers: Mapping[str, ProbeAnswer]) -> Judged:
    """Give each side's answer the scores that apply to this case."""
    return Judged(case, answers, {side: _marks(case, answer) for side, answer in answers.items()})


def _marks(case: Case, answer: ProbeAnswer) -> dict[str, float]:
    if not case.calls:
        said = answer.text.rpartition("</think>")[2]  # Some servers leave a model's reasoning in its text.
        return {"answer_f1": _f1(_words(case.answer), _words(said))}
    return {
        "next_call_agreement": _agreement(map(_canonical, case.calls), map(_canonical, answer.calls)),
        "next_tool_agreement": _agreement((call.name for call in case.calls), (call.name for call in answer.calls)),
    }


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


def _f1(wanted: Counter[str], given: Counter[str]) -> float:
    return 2 * (wanted & given).total() / (wanted.total() + given.total()) if wanted else float(not given)


def _words(text: str) -> Counter[str]:
    folded = unicodedata.normalize("NFKC", text).casefold()
    bare = "".join(letter for letter in folded if unicodedata.category(letter)[0] not in "PS")
    words = _WORD.findall(bare)
    return Counter([word for word in words if word not in _ARTICLES] or words)  # The answer may be "A".
