"""Show a scorer what a played turn did to its session, masked as the requests are, so that masking is no loss."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

from ctxstream.processors.engine.masking import Walk
from ctxstream.processors.errors import CtxstreamError
from ctxstream.processors.formats import read
from ctxstream.processors.messages.message import Message
from ctxstream.processors.messages.stored import StoredMessage
from ctxstream.processors.state.history import History
from ctxstream.replay.scores.scorer import Scorer, SentRequest
from ctxstream.streams.config import Configuration
from ctxstream.streams.records.events import Event, TurnEvent
from ctxstream.streams.session import Outputs, Session
from ctxstream.streams.session.settings import masking_of

T = TypeVar("T")


class ScoredTurn(NamedTuple):
    event: Event
    history_before: History
    session: Session
    config: Configuration
    outputs: Outputs

    async def score(self, scorer: Scorer, evidence: Sequence[str], counts: Counter[str]) -> SentRequest | None:
        """Add the turn's scores to the counts. A question has `evidence`, which its request should hold."""
        turn, result = self.event.fields if isinstance(self.event, TurnEvent) else {}, self.outputs.result
        op, history = turn.get("op") or "append", self.session.history
        if op != "replace" and self.outputs.added:
            scorer.add_messages(await self._read(self.outputs.added), counts)
        # What the caller takes back is no loss. What the window drops after an append is one.
        if (op != "append" or turn.get("rewind")) and (
            op == "replace" or history.added_since(self.history_before) is None
        ):
            scorer.start_over(await self._read(history))
        sent = scorer.add_request(result, counts) if result else None
        if evidence:
            masked = await self._masked(evidence, lambda mask, texts: list(map(mask.text, texts)))
            counts["questions"] += 1
            counts["questions_with_evidence"] += bool(result) and scorer.holds(masked)
        return sent

    async def _read(self, stored: Iterable[StoredMessage]) -> list[Message]:
        messages = [message for one in stored for message in read(one)]
        return await self._masked(messages, lambda mask, given: list(map(mask.message, given)))

    async def _masked(self, value: T, walk: Walk[T]) -> T:
        with suppress(CtxstreamError):  # Then the session gets error replies, and has no request to judge.
            settings = self.session.resolve(self.config, self.session.settings).settings
            if masking := masking_of(settings, self.config):
                return await masking.apply(value, walk, self.session.id)
        return value
