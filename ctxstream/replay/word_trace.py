"""Trace some words through a session's requests, for `inspect --find` and the console."""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from ctxstream.processors import ContextResult
from ctxstream.processors.engine.masking import Masking
from ctxstream.replay.player import masked
from ctxstream.replay.scores.request import SentRequest

PLACES = {"whole": "whole", "recalled": "recalled", "summary": "in the summary", "absent": "not at all"}
"""Words that are in several places count for the first of these."""


class WordTrace:
    """The words are matched as one phrase, whatever their case and spacing."""

    def __init__(self, words: str) -> None:
        self._phrase, self._sent = _normal(words), SentRequest()
        self._holders: list[tuple[int, str]] = []
        """These sections of the latest request have the words, each in this place."""
        self._places: list[tuple[str, str]] = []

    async def add(self, turn_id: str, result: ContextResult, maskings: Sequence[Masking] = ()) -> None:
        """Take in the next request. Words that one of the `maskings` hides are not found."""
        self._sent.update(result)
        shared, texts = self._sent.shared, result.settings.texts
        self._holders = [(index, place) for index, place in self._holders if index < shared]
        for index, section in enumerate(self._sent.sections[shared:], shared):
            text, parts = await masked(section.text, maskings), {}
            for tag, heading in (("summary", texts.summary), ("recalled", texts.recall)):
                pieces = re.split(rf"(?s)<{tag}>\n{re.escape(heading)}(.*?)\n</{tag}>", text)
                text, parts[tag] = "\0".join(pieces[::2]), "\0".join(pieces[1::2])
            parts["whole"] = text
            self._holders += [(index, place) for place, part in parts.items() if self._phrase in _normal(part)]
        found = {place for _, place in self._holders}
        self._places.append((turn_id, next((place for place in PLACES if place in found), "absent")))

    def stretches(self) -> list[dict[str, Any]]:
        """Group the requests that follow each other and had the words in one place, by their turns' ids."""
        groups = groupby(self._places, lambda pair: pair[1])
        return [{"place": place, "turns": [turn_id for turn_id, _ in pairs]} for place, pairs in groups]


def _normal(text: str) -> str:
    return " ".join(text.casefold().split())
