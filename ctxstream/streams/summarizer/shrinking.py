"""Summarizing a span that the LLM may find too long: shorten tool results stage by stage, then split the span."""

import math
from collections.abc import Awaitable, Callable, Sequence
from itertools import accumulate

from ctxstream.streams.config.summarizer import SummarizerConfig
from ctxstream.streams.records.summary import SummaryRequest, TranscriptLine
from ctxstream.streams.summarizer.failure import NoSummary, Reason
from ctxstream.streams.summarizer.prompt import Prompt, build_prompt

Lines = Sequence[TranscriptLine]

_KEPT_OF_RESULT = 120
_SMALLEST_PIECE = 200
_MAX_PIECES = 64


class Span:
    """One request's way to a summary. After an overflow only shorter prompts are sent, so none is sent twice."""

    def __init__(
        self, request: SummaryRequest, config: SummarizerConfig, ask: Callable[[Prompt], Awaitable[str]]
    ) -> None:
        self._request, self._config, self._ask = request, config, ask
        self._overflowing_length = math.inf
        self._answers: dict[Prompt, str] = {}
        self._pieces = 1

    async def summarize(self) -> str:
        lines = [line for line in self._request.transcript if line.text.strip()]
        if not lines:
            raise NoSummary(Reason.EMPTY_INPUT)
        return await self._merge(self._request.previous, lines)

    async def _merge(self, previous: str, lines: Lines) -> str:
        for share in sorted({0, *self._config.overflow_stages}):
            prompt = build_prompt(self._config.prompt, previous, _thin(lines, share), self._request.max_tokens)
            if (summary := await self._try(prompt)) is not None:
                return summary
        self._pieces += 1
        if self._pieces > _MAX_PIECES:
            raise NoSummary(Reason.OVERFLOW, f"too long even in {_MAX_PIECES} pieces")
        earlier, later = _halve(lines)
        return await self._merge(await self._merge(previous, earlier), later)

    async def _try(self, prompt: Prompt) -> str | None:
        if prompt not in self._answers and len(prompt.material) < self._overflowing_length:
            try:
                self._answers[prompt] = await self._ask(prompt)
            except NoSummary as failure:
                if failure.reason is not Reason.OVERFLOW:
                    raise
                self._overflowing_length = len(prompt.material)
        return self._answers.get(prompt)


def _thin(lines: Lines, share: float) -> Lines:
    """Shorten this share of the long tool results, from the middle outwards: the ends of a span say the most."""
    results = [index for index, line in enumerate(lines) if line.role == "tool" and len(line.text) > _SMALLEST_PIECE]
    count = math.ceil(len(results) * share)
    first = (len(results) - count) // 2
    thinned = list(lines)
    for index in results[first : first + count]:
        thinned[index] = TranscriptLine(
            role="tool", text=lines[index].text.strip()[:_KEPT_OF_RESULT] + " [… shortened]"
        )
    return thinned


def _halve(lines: Lines) -> tuple[Lines, Lines]:
    if len(lines) > 1:
        ends = list(accumulate(len(line.text) for line in lines))
        cut = 1 + min(range(len(lines) - 1), key=lambda index: abs(2 * ends[index] - ends[-1]))
        return lines[:cut], lines[cut:]
    role, text = lines[0].role, lines[0].text.strip()
    if len(text) < 2 * _SMALLEST_PIECE:
        raise NoSummary(Reason.OVERFLOW, "even a short piece is too long")
    middle = len(text) // 2
    cut = max(text.rfind(" ", middle - 100, middle), text.rfind("\n", middle - 100, middle))
    cut = middle if cut < 0 else cut
    return [TranscriptLine(role=role, text=text[:cut])], [TranscriptLine(role=role, text=text[cut:])]
