"""The local summary: key sentences, calls, keywords and identifiers, each with a weight. It needs no model."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from ctxstream.processors.compaction.words import argument_text, identifiers, sentences, words
from ctxstream.processors.messages.message import Message
from ctxstream.processors.state.memory import Item, Summary

Span = Iterable[tuple[int, Sequence[Message]]]
"""Exchanges, each with the position at which it ends."""

_CUES = """
decide decided agree agreed chose choose prefer prefers confirm confirmed approve approved booked cancel cancelled
deadline remember important must never always instead because fixed cause plan todo name want need don't
"""
_DECISION_WORDS = frozenset(_CUES.split())
_CHINESE_DECISION = re.compile("决定|同意|选择|确认|预订|取消|必须|不要|记住|计划|因为|希望|喜欢|我想|我要|我叫")
_PROHIBITIONS = ("do not ", "don't ", "never ", "must not ", "不要", "不许")
_SPECIFIC = re.compile(r"[0-9]+| [A-Z][a-z]")
_LONGEST_NOTE = 200
_LONGEST_CALL = 100
_SCANNED_CHARACTERS = {"user": 3000, "assistant": 1200}
_NOTES_PER_MESSAGE = 2
_MOST_KEYWORDS = 40
_GOAL_BONUS = 5.0
_LEAST_WORTH = 0.5
# An identifier that someone chose to use is likelier to be needed again than one that a tool happened to print.
_USER_WEIGHT, _CALL_WEIGHT, _ASSISTANT_WEIGHT, _RESULT_WEIGHT = 4.0, 3.0, 2.0, 1.0
_MOST_WEIGHT = 8.0


def digested(summary: Summary, span: Span, opens_session: bool) -> Summary:
    """`summary` with the notes, calls and keywords of `span`, however many there are."""
    notes = {note.text: note for note in summary.notes}
    calls = {call.text: call for call in summary.calls}
    mentions = Counter({keyword.text: int(keyword.weight) for keyword in summary.keywords})
    last_said = {keyword.text: keyword.position for keyword in summary.keywords}
    for position, messages in span:
        for message in messages:
            for call in message.tool_calls:
                text = f"{call.name}({_shortened(argument_text(call), _LONGEST_CALL)})"
                calls[text] = Item(text, position, 1.0)
            if message.origin.kind not in _SCANNED_CHARACTERS:
                continue
            scanned = message.text[: _SCANNED_CHARACTERS[message.origin.kind]]
            is_goal = opens_session and message.origin.kind == "user"
            opens_session = opens_session and not is_goal
            for note in _key_sentences(message, scanned, position, is_goal):
                notes.setdefault(note.text, note)
            said = dict.fromkeys(words(scanned), position)
            mentions.update(said.keys())
            last_said |= said
    keywords = [
        Item(word, last_said[word], count)
        for word, count in mentions.most_common(_MOST_KEYWORDS)
        if 1 < len(word) < 30 and not word.isdigit()
    ]
    return summary._replace(notes=(*notes.values(),), calls=(*calls.values(),), keywords=tuple(keywords))


def indexed(summary: Summary, span: Span) -> Summary:
    """`summary` with the identifiers of `span` added to its index."""
    index = {item.text: item for item in summary.identifiers}
    for position, messages in span:
        for message in messages:
            for text, weight in _weighted_texts(message):
                for name in identifiers(text):
                    known = index.get(name)
                    if known is None:
                        index[name] = Item(name, position, weight)
                    else:
                        index[name] = Item(
                            name, max(position, known.position), min(known.weight + weight, _MOST_WEIGHT)
                        )
    return summary._replace(identifiers=(*index.values(),))


def identifiers_in(messages: Iterable[Message]) -> set[str]:
    return set(identifiers("\n".join([text for message in messages for text, _ in _weighted_texts(message)])))


def _weighted_texts(message: Message) -> list[tuple[str, float]]:
    weight = {"user": _USER_WEIGHT, "assistant": _ASSISTANT_WEIGHT}.get(message.origin.kind, _RESULT_WEIGHT)
    return [(message.text, weight), *((argument_text(call), _CALL_WEIGHT) for call in message.tool_calls)]


def _key_sentences(message: Message, text: str, position: int, is_goal: bool) -> list[Item]:
    scored = [
        (_worth(sentence, message.role == "user") * (1 + _GOAL_BONUS * is_goal / (1 + index)), index, sentence)
        for index, sentence in enumerate(sentences(text))
    ]
    best = sorted(scored, key=lambda candidate: -candidate[0])[:_NOTES_PER_MESSAGE]
    speaker = message.name or message.role
    return [
        Item(f"{speaker}: {_shortened(sentence, _LONGEST_NOTE)}", position, round(worth, 2))
        for worth, _, sentence in sorted(best, key=lambda candidate: candidate[1])
        if worth >= _LEAST_WORTH
    ]


def _worth(sentence: str, from_user: bool) -> float:
    start = sentence[:_LONGEST_NOTE]
    lowered = start.lower()
    decides = not _DECISION_WORDS.isdisjoint(lowered.split()) or (
        not start.isascii() and _CHINESE_DECISION.search(start)
    )
    forbids = from_user and any(cue in lowered for cue in _PROHIBITIONS)
    signs = 1 + 1.5 * bool(decides) + 3 * forbids + 0.5 * min(len(_SPECIFIC.findall(start)), 3)
    return min(len(start.encode()) / 60, 1.0) * signs * (1.5 if from_user else 1.0)


def _shortened(text: str, characters: int) -> str:
    line = " ".join(text[: characters * 4].split())
    return line if len(line) <= characters else line[: characters - 1] + "…"
