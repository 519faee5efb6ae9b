"""Summarizing a transcript that is too long for the LLM: shorten tool results in stages, then split it."""

import math
from collections.abc import Awaitable, Callable, Sequence
from itertools import accumulate

from ctxstream.streams.config.summarizer import SummarizerConfig
from ctxstream.streams.records.summary import SummaryRequest, TranscriptLine
from ctxstream.streams.summarizer.failure import NoSummary, Reason
from ctxstream.streams.summarizer.prompt import Prompt, build_prompt

Lines = Sequence[TranscriptLine]

_KEPT_OF_RESULT = 120
_SHORT_TEXT = 200
_MAX_PARTS = 64


class Shrinker:
    """Finds prompts that fit, for one request. After an overflow it sends only shorter ones."""

    def __init__(
        self, request: SummaryRequest, config: SummarizerConfig, ask: Callable[[Prompt], Awaitable[str]]
    ) -> None:
        self._request, self._config, self._ask = request, config, ask
        self._overflowing_length = math.inf
        self._parts = 1

    async def summarize(self) -> str:
        """The summary of the whole transcript. Raises `NoSummary`."""
        lines = [line for line in self._request.transcript if line.text.strip()]
        if not lines:
            raise NoSummary(Reason.EMPTY_INPUT)
        return await self._merge(self._request.previous, lines)

    async def _merge(self, previous: str, lines: Lines) -> str:
        for share in sorted({0, *self._config.overflow_stages}):
            shortened = _shorten_results(lines, share)
            prompt = build_prompt(self._config.prompt, previous, shortened, self._request.max_tokens)
            if len(prompt.material) < self._overflowing_length:
                try:
                    return await self._ask(prompt)
                except NoSummary as failure:
                    if failure.reason is not Reason.OVERFLOW:
                        raise
                    self._overflowing_length = len(prompt.material)
        self._parts += 1
        if self._parts > _MAX_PARTS:
            raise NoSummary(Reason.OVERFLOW, f"too long even in {_MAX_PARTS} parts")
        earlier, later = _halve(lines)
        return await self._merge(await self._merge(previous, earlier), later)


def _shorten_results(lines: Lines, share: float) -> Lines:
    """Shorten this share of the long tool results, from the middle outwards: the start and the end matter most."""
    results = [index for index, line in enumerate(lines) if line.role == "tool" and len(line.text) > _SHORT_TEXT]
    count = math.ceil(len(results) * share)
    first = (len(results) - count) // 2
    shortened = list(lines)
    for index in results[first : first + count]:
        start = lines[index].text.strip()[:_KEPT_OF_RESULT]
        shortened[index] = TranscriptLine(role="tool", text=f"{start} [… shortened]")
    return shortened


def _halve(lines: Lines) -> tuple[Lines, Lines]:
    if len(lines) > 1:
        ends = list(accumulate(len(line.text) for line in lines))
        split = 1 + min(range(len(lines) - 1), key=lambda index: abs(2 * ends[index] - ends[-1]))
        return lines[:split], lines[split:]
    role, text = lines[0].role, lines[0].text.strip()
    if len(text) < 2 * _SHORT_TEXT:
        raise NoSummary(Reason.OVERFLOW, "even a short part is too long")
    middle = len(text) // 2
    split = max(text.rfind(" ", middle - 100, middle), text.rfind("\n", middle - 100, middle))
    split = middle if split < 0 else split
    return [TranscriptLine(role=role, text=text[:split])], [TranscriptLine(role=role, text=text[split:])]
