"""Keep sessions in this process's memory, with the workers' own step and summarizer, without Kafka."""

import asyncio
import itertools
import time
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakValueDictionary

from cachetools import LRUCache
from opentelemetry.trace import SpanKind

from ctxstream.processors.messages.json_text import loads
from ctxstream.streams.client.errors import InvalidTurn, ProcessorFailed, raise_for_error
from ctxstream.streams.client.transport import encode_turn, with_id
from ctxstream.streams.config import Configuration
from ctxstream.streams.observability.tracing import annotate_step, span
from ctxstream.streams.records.events import Event, SummaryRequest
from ctxstream.streams.records.ingest import ingest
from ctxstream.streams.records.reply import Reply
from ctxstream.streams.records.wire import Record
from ctxstream.streams.session import Session, step
from ctxstream.streams.session.outputs import Outputs
from ctxstream.streams.summarizer import Summaries
from ctxstream.streams.system.tasks import stop_all


class InProcess:
    """This is a `Transport` for one event loop. Beyond `worker.cache_bytes`, the longest idle sessions are lost."""

    def __init__(self, config: Configuration, parse_reply: Callable[[bytes], Any] = loads) -> None:
        """Raises `ConfigError` now for a plugin that cannot be loaded, or a summarizer without its key."""
        config.engines  # noqa: B018
        self._config, self._parse_reply, self._summaries = config, parse_reply, Summaries(config, None)
        most = max(config.service.worker.cache_bytes, 1)
        # A session that is larger than the cache has all of it to itself.
        self._sessions = LRUCache[str, Session](most, lambda session: min(session.weight, most))
        self._offsets = itertools.count()
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._summarizing: set[asyncio.Task[None]] = set()

    def configure(self, config: Configuration) -> None:
        """Use another configuration from the next turn on. The sessions stay."""
        self._summaries.configure(config)
        self._config = config

    @property
    def summary_dollars(self) -> float:
        return self._summaries.metrics.dollars

    async def connect(self) -> None:
        """There is nothing to connect to."""

    async def close(self) -> None:
        await stop_all(*self._summarizing)

    async def ask(self, turn: Mapping[str, Any], timeout: float | None = None, spent: float = 0) -> Reply:
        """Raises `TurnError`. No reply can be lost here, so the time-out does not apply."""
        value = encode_turn(with_id(turn))
        event, letter = ingest(Record(0, next(self._offsets), int(time.time() * 1000), None, value))
        if event is None:
            raise InvalidTurn(letter.reason if letter else "")
        outputs = await self._apply(event)
        if isinstance(outputs.summary_request, SummaryRequest):
            self._summarizing.add(task := asyncio.create_task(self._summarize(outputs.summary_request)))
            task.add_done_callback(self._summarizing.discard)
        assert outputs.reply is not None
        try:
            return raise_for_error(Reply.model_validate(self._parse_reply(outputs.reply.value)))
        except ProcessorFailed as error:
            raise error from outputs.failure

    async def _summarize(self, request: SummaryRequest) -> None:
        await self._apply(await self._summaries.answer(request))

    async def _apply(self, event: Event) -> Outputs:
        async with self._locks.setdefault(event.session_id, asyncio.Lock()):
            session = self._sessions.get(event.session_id) or Session(event.session_id)
            with span("ctxstream step", SpanKind.INTERNAL, {"gen_ai.conversation.id": session.id}) as stepping:
                try:
                    row, outputs = await step(session, next(self._offsets), event, self._config)
                except BaseException:
                    session.drop_caches()  # They may be half made.
                    raise
                if stepping.is_recording():
                    annotate_step(outputs)
            session.apply(row, outputs.obsolete)
            self._sessions.pop(session.id, None)  # Its old weight must not push others out.
            self._sessions[session.id] = session
        return outputs
