"""A player does for one session and one configuration what the session agent and the LLM worker would do together."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from msgspec.structs import replace

from ctxstream.processors import ContextResult, CtxstreamError, SessionConfig
from ctxstream.processors.engine.masking import Masking
from ctxstream.processors.tokens import count_text
from ctxstream.replay.plan import Side
from ctxstream.streams.records.events import Event, ExpireEvent, SummaryEvent, SummaryRequest, TurnEvent
from ctxstream.streams.records.wire import Record
from ctxstream.streams.session import Outputs, Session, step
from ctxstream.streams.session.cost import NANODOLLARS, summary_price
from ctxstream.streams.session.settings import masking_of
from ctxstream.streams.storage.codec import encode_row

Llm = Callable[[SummaryRequest], Awaitable[SummaryEvent]]

_REMEMBERED_REQUESTS = 32


class Player:
    """A player is pickled as its rows, and loaded from them as a worker would load the session.

    Whoever unpickles it gives it its `side` and `llm` again.
    """

    def __init__(self, session_id: str, side: Side) -> None:
        self.session, self.side = Session(session_id), side
        self.llm: Llm | None = None  # Without one, summaries are recorded or local.
        self.outputs, self.history_before = Outputs(), self.session.history
        """These two and `summaries` are about the last event that was played."""
        self.summaries = Counter[str]()
        """This counts what became of LLM summaries, as `SideTotals.summaries` does."""
        self._masking: tuple[SessionConfig, Masking] | None = None
        self._rows: dict[int, bytes] = {}
        self._next_offset = 0
        """Offsets are the player's own, since the summaries that it makes need a place between recorded events."""
        self._newest_recorded = (-1, -1)
        """This is the partition and offset of the last recorded event that left a row."""
        self._answered: dict[str, bool] = {}
        """This says, for the latest summary requests by id, whether each was answered."""
        self._summary_profile: str | None = None

    async def play(self, event: Event, record: Record, explain: bool = False) -> Outputs:
        """`record` is the event's place in the recording. With `explain`, the result has an explanation."""
        self.outputs, self.history_before, newest = Outputs(), self.session.history, self.session.offset
        self.summaries.clear()
        if isinstance(event, SummaryEvent):
            if self.side.summaries != "recorded":
                return self.outputs
            event = self._recorded_answer(event)
        elif isinstance(event, ExpireEvent):
            partition, offset = self._newest_recorded  # After a repartition, the tick is in another partition.
            if partition == record.partition and offset > event.newest_offset:
                return self.outputs
            event = replace(event, newest_offset=newest)
        elif isinstance(event, TurnEvent) and "edits" in event.fields:
            event = replace(event, fields={**event.fields, "edits": None})  # A replay shows the whole request.
        self.outputs = await self._step(event, explain)
        if self.session.offset != newest:
            self._newest_recorded = (record.partition, record.offset)
        if isinstance(self.outputs.summary_request, SummaryRequest):
            await self._summarize(self.outputs.summary_request)
        return self.outputs

    async def try_out(self, event: Event) -> tuple[Session, Outputs]:
        """Play an event on a copy of the session, and return the copy. No LLM is asked for a summary."""
        session = Session(self.session.id).load(self._rows.items())
        row, outputs = await step(session, self._next_offset, event, self.side.config)
        session.apply(row, outputs.obsolete)
        return session, outputs

    def masking(self, result: ContextResult | None = None) -> Masking:
        """Return what masks under the settings of this request, or else under the session's."""
        config = self.side.config
        try:
            settings = result.settings if result else self.session.resolve(config, self.session.settings).settings
        except CtxstreamError:  # This side refuses the session's settings.
            settings = config.settings()
        if self._masking is None or self._masking[0] is not settings:
            self._masking = settings, masking_of(settings, config)
        return self._masking[1]

    async def _step(self, event: Event, explain: bool = False) -> Outputs:
        offset = self._next_offset
        self._next_offset += 1
        row, outputs = await step(self.session, offset, event, self.side.config, explain=explain)
        self.session.apply(row, outputs.obsolete)
        if row is not None:
            self._rows[offset] = encode_row(row)
        for obsolete in outputs.obsolete:
            self._rows.pop(obsolete, None)
        return outputs

    async def _summarize(self, request: SummaryRequest) -> None:
        """Unless the recording will answer, the answer arrives before the session's next turn."""
        self._answered = dict([*self._answered.items(), (request.id, False)][-_REMEMBERED_REQUESTS:])
        self._summary_profile = request.profile
        self.summaries["requested"] += 1
        self._pay(request)
        if self.side.summaries == "recorded":
            return
        answer = SummaryEvent(request.session_id, request.id, request.requested_at, reason="not_asked")
        if self.llm:
            answer = replace(await self.llm(request), at=request.requested_at)
        self.summaries[f"failed:{answer.reason}" if answer.text is None else "live"] += 1
        self._pay(answer=answer.text or "")
        await self._step(answer)

    def _recorded_answer(self, event: SummaryEvent) -> SummaryEvent:
        if self._answered.get(event.request_id) is False:
            self._answered[event.request_id] = True
            self.summaries[f"failed:{event.reason}" if event.text is None else "recorded"] += 1
        elif event.request_id not in self._answered:
            self.summaries["unused"] += 1
            if pending := self.session.memory.pending:
                # The replay has left the recording. The LLM answered about now, so the session stops waiting too.
                return SummaryEvent(event.session_id, pending.id, event.at, reason="not_recorded")
        if event.text and self.session.memory.awaits(event.request_id):
            self._pay(answer=event.text)
        return event

    def _pay(self, asked: SummaryRequest | None = None, answer: str = "") -> None:
        """Price a summary's prompt or its answer by our own counts, whoever answers it here."""
        from ctxstream.streams.summarizer.prompt import build_prompt  # Most replays need no HTTP client.

        config = self.side.config
        if llm := config.service.summarizer_for(self._summary_profile):
            prompt = build_prompt(llm.prompt, asked.previous, asked.transcript, asked.max_tokens) if asked else ()
            price = summary_price(llm, config.settings().models, sum(map(count_text, prompt)), count_text(answer))
            self.summaries["nanodollars"] += round(price * NANODOLLARS)

    def __getstate__(self) -> dict[str, Any]:
        left_out = dict.fromkeys(("side", "llm", "outputs", "history_before", "_masking"))
        return vars(self) | left_out | {"session": (self.session.id, self.session.meter, self.session.cache.sent)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        session_id, meter, sent = state["session"]
        vars(self).update(state, session=Session(session_id).load(state["_rows"].items()))
        self.session.meter, self.session.cache.sent = meter, sent  # The costs must not depend on what was set aside.


async def masked(text: str, maskings: Iterable[Masking], session_id: str = "") -> str:
    for masking in filter(None, maskings):
        text = await masking.apply(text, lambda mask, given: mask.text(given), session_id)
    return text
