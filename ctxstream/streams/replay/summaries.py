"""Who answers a session's summary requests in a replay: the recording, nobody, or the LLM."""

import logging
from contextlib import AsyncExitStack

from msgspec.structs import replace

from ctxstream.streams.records.events import SummaryEvent
from ctxstream.streams.records.summary import SummaryRequest
from ctxstream.streams.replay.plan import Side

NOT_ASKED, NOT_RECORDED = "not_asked", "not_recorded"

# The notes give each failure with its reason. With no handler, Python would print a bare line as well.
logging.getLogger("ctxstream.streams.summarizer").addHandler(logging.NullHandler())


class Summaries:
    """Answers one side's summary requests."""

    def __init__(self, side: Side) -> None:
        self.config = side.config
        self.are_recorded = side.summaries == "recorded"
        self._llm = None
        self._resources = AsyncExitStack()
        if side.summaries == "live":
            from ctxstream.streams import summarizer  # Other replays start without an HTTP client.

            service = side.config.service
            self._llm = summarizer.Summaries(service, summarizer.cache_directory(service))
            self._resources.push_async_exit(self._llm)

    async def answer(self, request: SummaryRequest) -> SummaryEvent | None:
        """An answer arrives before the session's next turn. None leaves it to the recording."""
        if self.are_recorded:
            return None
        if self._llm is None:
            return SummaryEvent(request.session_id, request.id, request.requested_at, reason=NOT_ASKED)
        answer = await self._llm.answer(request, from_now=True)
        return replace(answer, at=request.requested_at)

    async def close(self) -> None:
        """Close the LLM's connections and cache."""
        await self._resources.aclose()
