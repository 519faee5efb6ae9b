"""The summary's record of the conversation: users in their own words, and the gist of answers and system notes."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from ctxstream.processors.compaction.words import fingerprint, one_line, plain_text, sentences, words
from ctxstream.processors.messages.message import SYSTEM_ROLES, Message
from ctxstream.processors.pausing import may_pause
from ctxstream.processors.state.memory import Item, Summary

_CORRECTION, _RULE, _DISTINCT, _ROUTINE = 4.0, 3.0, 2.0, 1.0
_CORRECTS = re.compile(
    r"\b(?:wait|actually|instead|rather|sorry|oops|correction|mistake|wrong|meant|no longer|any ?more|after all|"
    r"second thoughts?|scratch that|never ?mind|forget|disregard|ignore|changed?|moved|switch|make (?:it|that))\b"
    r"|^\W*no\b|, not\b|等等|等一下|其实|不对|不是|错了|更正|改|换|算了|不用|不要了|搬"
)
_SETS_A_RULE = re.compile(
    r"\b(?:never|always|must|only|do not|don't|remember|from now on|important|decided?|prefer|allergic|my name)\b"
    r"|不要|不许|不能|必须|一定|记住|以后|决定|过敏|我叫"
)
_SPECIFIC = re.compile(r"\d| [A-Z][a-z]")
_SCANNED_CHARACTERS = 400
_LONGEST_GIST = 240
_LONGEST_MESSAGE = 100_000
_MOST_COMPARED = 400
_ROUTINE_SHARE = 0.7


def with_conversation(summary: Summary, leaving: Iterable[Message], shown: Iterable[Message], opening: str) -> Summary:
    """`summary` with what was said in `leaving`. A message that is repeated, there or in `shown`, counts once."""
    said: list[Item] = []
    notes: list[Item] = []
    for message in leaving:
        may_pause()
        kind = message.origin.kind
        if kind == "user":
            said.append(_item(message, _ends(plain_text(message).strip())))
        elif (kind in SYSTEM_ROLES or (kind == "assistant" and not message.tool_calls)) and message.text:
            answers_opening = kind == "assistant" and not (summary.said or said or summary.notes or notes)
            weight = _RULE if answers_opening else _ROUTINE
            notes.append(
                _item(message, _gist(message.text), _weight_of_note(message) if kind != "assistant" else weight)
            )
    in_view = {fingerprint(message.text) for message in shown if message.origin.kind == "user"}
    return summary._replace(
        said=tuple(_once([*summary.said, *_weighed(_once(said, in_view), summary.said, opening)], in_view)),
        notes=tuple(_once([*summary.notes, *notes], in_view)),
    )


def _item(message: Message, text: str, weight: float = _DISTINCT) -> Item:
    position = message.origin.position
    return Item(f"#{position} {message.name or message.role}: {text}", position, weight, fingerprint(text))


def _once(items: Sequence[Item], in_view: set[str]) -> list[Item]:
    newest = {item.subject or item.text: item for item in items if item.subject not in in_view}
    return sorted(newest.values(), key=lambda item: item.position)


def _weighed(new: Sequence[Item], earlier: Sequence[Item], opening: str) -> list[Item]:
    """A message that returns to the subject of an earlier one weighs as much as that one, since it may amend it."""
    if not new:
        return []
    compared = [*earlier[-_MOST_COMPARED:], *new]
    vocabularies = [_vocabulary(item) for item in compared]
    uses = Counter(word for vocabulary in vocabularies for word in vocabulary)
    weight_of_word = dict.fromkeys(words(opening[:_SCANNED_CHARACTERS]), _RULE)
    weighed = []
    for index, (item, vocabulary) in enumerate(zip(compared, vocabularies, strict=True)):
        may_pause()
        rare = [word for word in vocabulary if uses[word] <= 2]
        if index >= len(compared) - len(new):
            is_routine = len(rare) < (1 - _ROUTINE_SHARE) * len(vocabulary) or not vocabulary
            inherited = sorted(weight_of_word.get(word, 0.0) for word in rare)[-2:-1]
            item = item._replace(weight=_ROUTINE if is_routine else max(_weight_of_cues(_start(item)), *inherited, 0))
            weighed.append(item)
        if item.weight >= _RULE:
            weight_of_word |= dict.fromkeys(rare, item.weight)
    return weighed


def _vocabulary(item: Item) -> set[str]:
    may_pause()
    return set(words(_start(item)))


def _weight_of_cues(text: str) -> float:
    lowered = text.lower()
    return _CORRECTION if _CORRECTS.search(lowered) else _RULE if _SETS_A_RULE.search(lowered) else _DISTINCT


def _weight_of_note(note: Message) -> float:
    return _RULE if _SETS_A_RULE.search(note.text[:_SCANNED_CHARACTERS].lower()) else _ROUTINE


def _start(item: Item) -> str:
    return item.text[:_SCANNED_CHARACTERS].partition(": ")[2]


def _gist(text: str) -> str:
    """A short text whole. Of a longer one, the first sentence and those with names or numbers."""
    if len(text) > _LONGEST_GIST:
        first, *others = sentences(text[: 8 * _LONGEST_GIST]) or [text]
        text = " ".join([first, *filter(_SPECIFIC.search, others)])
    return one_line(text, _LONGEST_GIST)


def _ends(text: str) -> str:
    half = _LONGEST_MESSAGE // 2
    return text if len(text) <= _LONGEST_MESSAGE else f"{text[:half]} … {text[-half:]}"
