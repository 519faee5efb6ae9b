"""Read traffic from a range of `turns` or of the session log."""

import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from ctxstream.processors import CtxstreamError
from ctxstream.replay.files.own_format import SESSION_LOG, TURNS
from ctxstream.replay.plan import Purpose, ReplayItem
from ctxstream.replay.scratch import ScratchDatabase
from ctxstream.replay.sources import Bounds, SessionFilter, TrafficSource, session_of
from ctxstream.streams.admin.erased import Erased
from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.kafka.reader import Ranges, TopicReader, open_reader, require_partitions

_MAX_NAMED_SESSIONS = 10_000
_NAMED_IN_A_NOTE = 10


@dataclass
class TopicSource(TrafficSource):
    """This reads `ranges` of a topic's `extent`, without what was erased, and finds the sessions that began earlier."""

    name: str
    is_log: bool
    reader: TopicReader
    extent: Ranges
    ranges: Ranges
    selection: SessionFilter
    erased: Erased
    warm_up: bool
    left_out: bool = False

    def __post_init__(self) -> None:
        self._earlier = {number: range(self.extent[number].start, part.start) for number, part in self.ranges.items()}
        self.start_is_gone = any(part.start for part in self._earlier.values())
        self.total = _size(self.ranges) * (2 if _size(self._earlier) else 1) + _size(self._earlier)

    async def items(self) -> AsyncIterator[ReplayItem]:
        if _size(self._earlier):
            async for item in self._earlier_items():
                if self.warm_up:
                    yield item._replace(purpose=Purpose.WARM_UP)
        async for item in self._read(self.ranges):
            yield item

    def later_items(self) -> AsyncIterator[ReplayItem]:
        rest = {number: range(part.stop, self.extent[number].stop) for number, part in self.ranges.items()}
        return self._read({**self.extent, **rest})

    def notes(self) -> Iterator[str]:
        if count := self.began_before_count:
            named = ", ".join(self.began_before[:_NAMED_IN_A_NOTE])
            rest = f" and {count - _NAMED_IN_A_NOTE:,} more" if count > _NAMED_IN_A_NOTE else ""
            effect = (
                "Their earlier records were played first, unscored."
                if self.warm_up
                else "They lack their earlier messages and settings; `--warm-up` plays those first."
            )
            yield f"Sessions that began before the range: {named}{rest}. {effect}"
        if self.start_is_gone:
            yield f"Kafka has deleted the oldest records of {self.name}. Sessions that began in them lack their start."
        if self.left_out:
            yield "Records of sessions that were forgotten are left out."

    async def _earlier_items(self) -> AsyncIterator[ReplayItem]:
        """Yield what the range's sessions did before it. Finding those sessions takes one more pass over the range."""
        db = ScratchDatabase("sessions (id TEXT UNIQUE)", "earlier (id TEXT UNIQUE)")
        async for item in self._read(self.ranges):
            db.execute("INSERT OR IGNORE INTO sessions VALUES (?)", (item.session_id,))
        async for item in self._read(self._earlier):
            if item.session_id and db.execute("SELECT 1 FROM sessions WHERE id = ?", (item.session_id,)).fetchone():
                added = db.execute("INSERT OR IGNORE INTO earlier VALUES (?)", (item.session_id,))
                self.began_before_count += added.rowcount
                yield item
        first = db.execute("SELECT id FROM earlier ORDER BY rowid LIMIT ?", (_MAX_NAMED_SESSIONS,))
        self.began_before = [session_id for (session_id,) in first]

    async def _read(self, ranges: Ranges) -> AsyncIterator[ReplayItem]:
        async for record in self.reader.read(ranges):
            self.advance()
            session_id = session_of(record, self.is_log)
            if not self.selection.keeps(session_id):
                continue
            if self.erased.holds(session_id, record, self.is_log):
                self.left_out = True
            else:
                yield ReplayItem(session_id, record, self.is_log)


@asynccontextmanager
async def open_topic(
    service: ServiceConfig, topic: str, bounds: Bounds, selection: SessionFilter, warm_up: bool = False
) -> AsyncIterator[TopicSource]:
    """`topic` is `turns`, `session-log` or a full name. The range ends where the topic does now, at the latest."""
    names = service.names
    name = {TURNS: names.turns, SESSION_LOG: names.session_log}.get(topic, topic)
    if name in (names.contexts, names.summary_requests, names.dead_letters, names.history):
        raise CtxstreamError(f"--topic {topic}: only turns and the session log can be replayed")
    is_log = name == names.session_log or name.endswith(f".{SESSION_LOG}")
    if name not in (names.turns, names.session_log) and name.endswith((f".{TURNS}", f".{SESSION_LOG}")):
        service = service.model_copy(update={"prefix": name.rpartition(".")[0]})  # It is another deployment's topic.
    async with open_reader(service, name, allow_gaps=False) as reader:
        extent = await reader.extent()
        require_partitions(name, [number for number in bounds.offsets if number is not None], len(extent))
        chosen, ranges = bounds.offsets or {None: range(sys.maxsize)}, {}
        for partition, in_time in (await reader.extent(bounds.since, bounds.until)).items():
            if offsets := chosen.get(partition, chosen.get(None)):
                end = min(in_time.stop, extent[partition].stop, offsets.stop)
                ranges[partition] = range(min(max(in_time.start, offsets.start), end), end)
        erased = await Erased.read(service, None if warm_up else bounds.since)
        yield TopicSource(name, is_log, reader, extent, ranges, selection, erased, warm_up)


def _size(ranges: Ranges) -> int:
    return sum(map(len, ranges.values()))
