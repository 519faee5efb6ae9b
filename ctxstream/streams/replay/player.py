"""One session under one configuration: what the session agent and the LLM worker would do between them."""

from collections import Counter
from copy import deepcopy
from typing import Any

from msgspec.structs import replace

from ctxstream.streams.config import Configuration
from ctxstream.streams.records.events import Event, ExpireEvent, SummaryEvent
from ctxstream.streams.records.summary import SummaryRequest
from ctxstream.streams.records.wire import Record
from ctxstream.streams.replay.summaries import NOT_RECORDED, Summaries
from ctxstream.streams.session import Session, fold, step
from ctxstream.streams.session.outputs import Outputs
from ctxstream.streams.storage.codec import decode_row, encode_row

_REMEMBERED_REQUESTS = 32


class Player:
    """Pickles as its rows, and comes back as a worker loads a session: by folding them."""

    def __init__(self, session_id: str) -> None:
        self.session = Session(session_id)
        self._rows: dict[int, bytes] = {}
        # Offsets are the player's own, since summaries that it makes need a place between recorded events.
        self._next_offset = 0
        self._newest_recorded = (-1, -1)
        """The partition and offset of the last recorded event that left a row."""
        self._answered: dict[str, bool] = {}
        """The latest summary requests by id, oldest first."""

    async def play(
        self, event: Event, record: Record, summaries: Summaries, notes: Counter[str], explain: bool = False
    ) -> Outputs:
        """`record` gives the event's place in the recording. What became of each summary is counted in `notes`.

        With `explain`, the result says what the request shows of each message.
        """
        if isinstance(event, SummaryEvent):
            if not summaries.are_recorded:
                return Outputs()
            event = self._recorded_answer(event, notes)
        elif isinstance(event, ExpireEvent):
            partition, offset = self._newest_recorded  # After a repartition, the tick is in another partition.
            if partition == record.partition and offset > event.newest_offset:
                return Outputs()
            event = replace(event, newest_offset=self.session.offset)
        newest = self.session.offset
        outputs = await self._step(event, summaries.config, explain)
        if self.session.offset != newest:
            self._newest_recorded = (record.partition, record.offset)
        if isinstance(outputs.summary_request, SummaryRequest):
            self._answered[outputs.summary_request.id] = False
            self._answered = dict(list(self._answered.items())[-_REMEMBERED_REQUESTS:])
            notes["requested"] += 1
            if answer := await summaries.answer(outputs.summary_request):
                notes[f"failed:{answer.reason}" if answer.text is None else "live"] += 1
                await self._step(answer, summaries.config)
        return outputs

    async def try_out(self, event: Event, config: Configuration) -> tuple[Session, Outputs]:
        """Play an event on a copy of the session, and return the copy. No LLM is asked for a summary."""
        session = deepcopy(self).session
        row, outputs = await step(session, self._next_offset, event, config)
        if row is not None:
            fold(session, row)
        return session, outputs

    async def _step(self, event: Event, config: Configuration, explain: bool = False) -> Outputs:
        offset = self._next_offset
        self._next_offset += 1
        row, outputs = await step(self.session, offset, event, config, explain=explain)
        if row is not None:
            fold(self.session, row)
            self._rows[offset] = encode_row(row)
        if outputs.obsolete:
            self.session.discard(outputs.obsolete)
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
                return SummaryEvent(event.session_id, pending.id, event.at, reason=NOT_RECORDED)
        return event

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"session": self.session.id}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, session=Session(state["session"]))
        for offset, value in state["_rows"].items():
            fold(self.session, decode_row(offset, value))
