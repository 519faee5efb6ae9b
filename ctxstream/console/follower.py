"""Keep the index up to date with the topics, and say when it is not."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import suppress

from ctxstream.console.index import ReplyFigures, SessionIndex
from ctxstream.processors import CtxstreamError
from ctxstream.streams.admin.erased import Erased, being_forgotten
from ctxstream.streams.config import Configuration
from ctxstream.streams.kafka.reader import TopicReader, open_reader
from ctxstream.streams.records.wire import MalformedRecord, Record

log = logging.getLogger(__name__)

STARTING = "The console is reading the topics."
_PAUSE_SECONDS, _PATIENCE_SECONDS = 1, 10
_ROUNDS_PER_CONNECTION = 60  # Readers learn of new partitions only when they are opened.
_ROUNDS_PER_LOOK_AT_TURNS = 5
_LONGEST_WAIT_FOR_ROW_SECONDS = 30


class Follower:
    """A follower joins no consumer group, and writes nothing."""

    def __init__(self, config: Configuration) -> None:
        self.index = SessionIndex(config)
        self.problem: str | None = STARTING
        """While this is set, the index may have missed a `forget`, so nothing of it may be shown."""
        self.is_counting = True
        """This is true while there are older replies to read, so that the figures are still rising."""
        self._positions = defaultdict[str, dict[int, int]](dict)
        self._early: list[ReplyFigures] = []

    async def run(self) -> None:
        """Follow the topics until cancelled, through any outage."""
        while True:
            try:
                await self._follow()
            except (CtxstreamError, TimeoutError) as error:
                cause = str(error) or f"Kafka at {self.index.config.service.brokers} does not answer"
                if self.problem != (problem := f"The console cannot read the topics: {cause}."):
                    log.warning("the console cannot read the topics", extra={"cause": cause})
                self.problem = problem
                await asyncio.sleep(_PAUSE_SECONDS)

    async def _follow(self) -> None:
        index, service = self.index, self.index.config.service
        names = service.names
        async with open_reader(service, names.history) as rows, open_reader(service, names.contexts) as replies:
            if not self._positions:
                self.problem = STARTING
                index.erased = await Erased.read(service)
            for number in range(_ROUNDS_PER_CONNECTION):
                if number % _ROUNDS_PER_LOOK_AT_TURNS == 0:
                    index.being_forgotten = await being_forgotten(service)
                async for record in self._news(rows, names.history):
                    with suppress(MalformedRecord):
                        await index.add_row(record)
                self.problem = None
                self.is_counting = not await self._count_replies(replies, names.contexts)
                await asyncio.sleep(0 if self.is_counting else _PAUSE_SECONDS)

    async def _count_replies(self, reader: TopicReader, topic: str) -> bool:
        """Return whether all were read. This topic is large, and must not keep the console from new rows for long."""
        stop_at = time.monotonic() + _PAUSE_SECONDS
        waiting, self._early = self._early, []
        for early in waiting:
            self._count(early)
        async for record in self._news(reader, topic):
            if reply := ReplyFigures.of(record):
                self._count(reply)
            if time.monotonic() > stop_at:
                return False
        return True

    def _count(self, reply: ReplyFigures) -> None:
        """A worker writes a turn's reply before its row, and the row has the settings that give the price."""
        entry = self.index.entries.get(reply.session_id)
        if (entry and entry.seq >= reply.seq) or reply.at / 1000 < time.time() - _LONGEST_WAIT_FOR_ROW_SECONDS:
            self.index.add_reply(reply)
        else:
            self._early.append(reply)

    async def _news(self, reader: TopicReader, topic: str) -> AsyncIterator[Record]:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            extent = await reader.extent()
        positions = self._positions[topic]
        unread = {part: range(max(held.start, positions.get(part, 0)), held.stop) for part, held in extent.items()}
        async for record in reader.read(unread):
            yield record
            positions[record.partition] = record.offset + 1
        positions.update({part: held.stop for part, held in extent.items()})
