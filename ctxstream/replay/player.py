"""A player does for one session and one configuration what the session agent and the LLM worker would do together."""

import logging
from collections import Counter
from contextlib import AsyncExitStack
from copy import deepcopy
from typing import Any

from msgspec.structs import replace

from ctxstream.processors.tokens import count_text
from ctxstream.replay.plan import Side
from ctxstream.streams.config import Configuration
from ctxstream.streams.records.events import Event, ExpireEvent, SummaryEvent, SummaryRequest, TurnEvent
from ctxstream.streams.records.wire import Record
from ctxstream.streams.session import Session, charge, step
from ctxstream.streams.session.cost import NANODOLLARS, Cost, summary_price
from ctxstream.streams.session.outputs import Outputs
from ctxstream.streams.storage.codec import encode_row

# The notes give each failure with its reason. With no handler, Python would print a bare line as well.
logging.getLogger("ctxstream.streams.summarizer").addHandler(logging.NullHandler())
_REMEMBERED_REQUESTS = 32


class SummaryAnswers:
    """This answers one side's summary requests: with the LLM, with a refusal, or by leaving them to the recording."""

    def __init__(self, side: Side) -> None:
        self.config = side.config
        self.are_recorded = side.summaries == "recorded"
        self._llm = None
        self._resources = AsyncExitStack()
        if side.summaries == "live":
            from ctxstream.streams import summarizer  # Other replays start without an HTTP client.

            service = side.config.service
            self._llm = summarizer.Summaries(
                service, summarizer.cache_directory(service), models=side.config.settings().models
            )
            self._resources.push_async_exit(self._llm)

    async def answer(self, request: SummaryRequest) -> SummaryEvent | None:
        """An answer arrives before the session's next turn. None means that the recording will answer."""
        if self.are_recorded:
            return None
        if self._llm is None:
            return SummaryEvent(request.session_id, request.id, request.requested_at, reason="not_asked")
        answer = await self._llm.answer(request, from_now=True)
        return replace(answer, at=request.requested_at)

    def nanodollars(self, profile: str | None, asked: SummaryRequest | None = None, answer: str = "") -> int:
        """Price a summary's prompt or its answer by our own counts, whoever answers it here."""
        from ctxstream.streams.summarizer.prompt import build_prompt

        if (llm := self.config.service.summarizer_for(profile)) is None:
            return 0
        prompt = build_prompt(llm.prompt, asked.previous, asked.transcript, asked.max_tokens) if asked else ()
        tokens = sum(map(count_text, prompt)), count_text(answer)
        return round(summary_price(llm, self.config.settings().models, *tokens) * NANODOLLARS)

    async def close(self) -> None:
        await self._resources.aclose()


class Player:
    """A player is pickled as its rows, and is loaded from them as a worker would load the session."""

    def __init__(self, session_id: str) -> None:
        self.session = Session(session_id)
        self._rows: dict[int, bytes] = {}
        # Offsets are the player's own, since summaries that it makes need a place between recorded events.
        self._next_offset = 0
        self._newest_recorded = (-1, -1)
        """This is the partition and offset of the last recorded event that left a row."""
        self._answered: dict[str, bool] = {}
        """This says, for the latest summary requests by id, whether each was answered."""
        self._summarized_as: str | None = None
        """This is the profile of the latest summary request."""
        self.costs: list[Cost] = []
        """The last event that was played added these to the input's cost."""

    async def play(
        self, event: Event, record: Record, summaries: SummaryAnswers, notes: Counter[str], explain: bool = False
    ) -> Outputs:
        """Play an event, whose place in the recording is `record`. What becomes of each summary is counted in `notes`.

        With `explain`, the result says what the request shows of each message.
        """
        self.costs = []
        if isinstance(event, SummaryEvent):
            if not summaries.are_recorded:
                return Outputs()
            event = self._recorded_answer(event, notes)
            if event.text and self.session.memory.awaits(event.request_id):
                notes["nanodollars"] += summaries.nanodollars(self._summarized_as, answer=event.text)
        elif isinstance(event, ExpireEvent):
            partition, offset = self._newest_recorded  # After a repartition, the tick is in another partition.
            if partition == record.partition and offset > event.newest_offset:
                return Outputs()
            event = replace(event, newest_offset=self.session.offset)
        elif isinstance(event, TurnEvent) and "edits" in event.fields:
            event = replace(event, fields={**event.fields, "edits": None})  # A replay shows the whole request.
        newest = self.session.offset
        outputs = await self._step(event, summaries.config, explain)
        self.costs = charge(self.session, event, outputs)
        if self.session.offset != newest:
            self._newest_recorded = (record.partition, record.offset)
        if isinstance(outputs.summary_request, SummaryRequest):
            self._answered[outputs.summary_request.id] = False
            self._answered = dict(list(self._answered.items())[-_REMEMBERED_REQUESTS:])
            self._summarized_as = outputs.summary_request.profile
            notes["requested"] += 1
            notes["nanodollars"] += summaries.nanodollars(self._summarized_as, outputs.summary_request)
            if answer := await summaries.answer(outputs.summary_request):
                notes[f"failed:{answer.reason}" if answer.text is None else "live"] += 1
                notes["nanodollars"] += summaries.nanodollars(self._summarized_as, answer=answer.text or "")
                await self._step(answer, summaries.config)
        return outputs

    async def try_out(self, event: Event, config: Configuration) -> tuple[Session, Outputs]:
        """Play an event on a copy of the session, and return the copy. No LLM is asked for a summary."""
        session = deepcopy(self).session
        row, outputs = await step(session, self._next_offset, event, config)
        session.apply(row, outputs.obsolete)
        return session, outputs

    async def _step(self, event: Event, config: Configuration, explain: bool = False) -> Outputs:
        offset = self._next_offset
        self._next_offset += 1
        row, outputs = await step(self.session, offset, event, config, explain=explain)
        self.session.apply(row, outputs.obsolete)
        if row is not None:
            self._rows[offset] = encode_row(row)
        for obsolete in outputs.obsolete:
            self._rows.pop(obsolete, None)
        return outputs

    def _recorded_answer(self, event: SummaryEvent, notes: Counter[str]) -> SummaryEvent:
        if self._answered.get(event.request_id) is False:
            self._answered[event.request_id] = True
            notes[f"failed:{event.reason}" if event.text is None else "recorded"] += 1
        elif event.request_id not in self._answered:
            notes["unused"] += 1
            if pending := self.session.memory.pending:
                # The replay has left the recording. The LLM answered about now, so the session stops waiting too.
                return SummaryEvent(event.session_id, pending.id, event.at, reason="not_recorded")
        return event

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"session": (self.session.id, self.session.meter, self.session.cache.sent)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        session_id, meter, sent = state["session"]
        vars(self).update(state, session=Session(session_id).load(state["_rows"].items()))
        self.session.meter, self.session.cache.sent = meter, sent  # The costs must not depend on what was set aside.
