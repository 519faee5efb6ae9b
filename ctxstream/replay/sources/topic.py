"""Read traffic from a range of `turns` or of the session log."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing
from sqlite3 import Connection

from ctxstream.processors.errors import CtxstreamError
from ctxstream.replay.files.recorded import SESSION_LOG, TURNS
from ctxstream.replay.plan import Purpose, ReplayItem
from ctxstream.replay.scratch import scratch_database
from ctxstream.replay.sources import SessionFilter, TrafficSource, session_of
from ctxstream.replay.sources.bounds import Bounds
from ctxstream.streams.admin.erased import Erased
from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.kafka.names import Names
from ctxstream.streams.kafka.reader import Ranges, TopicReader, open_reader, require_partitions

_MAX_NAMED_SESSIONS = 10_000
_NAMED_IN_A_NOTE = 10


class TopicSource(TrafficSource):
    """Reads ranges of a topic, without what was forgotten, and finds the sessions that began before them."""

    def __init__(
        self,
        name: str,
        is_log: bool,
        reader: TopicReader,
        extent: Ranges,
        ranges: Ranges,
        selection: SessionFilter,
        erased: Erased,
        warm_up: bool,
    ) -> None:
        super().__init__(name, is_log)
        self._reader, self._ranges, self._selection = reader, ranges, selection
        self._erased, self._warms_up = erased, warm_up
        self._earlier = {partition: range(extent[partition].start, part.start) for partition, part in ranges.items()}
        self._later = {
            partition: range(ranges[partition].stop, whole.stop) if partition in ranges else whole
            for partition, whole in extent.items()
        }
        self._left_out = False
        self.start_is_gone = any(extent[partition].start for partition in ranges)
        self.total = _size(ranges) * (2 if _size(self._earlier) else 1) + _size(self._earlier)

    async def items(self) -> AsyncIterator[ReplayItem]:
        if _size(self._earlier):
            with closing(scratch_database("sessions (id TEXT PRIMARY KEY, began_before) WITHOUT ROWID")) as sessions:
                async for item in self._earlier_items(sessions):
                    if self._warms_up:
                        yield item._replace(purpose=Purpose.WARM_UP)
        async for item in self._read(self._ranges):
            yield item

    async def later_items(self) -> AsyncIterator[ReplayItem]:
        async for item in self._read(self._later):
            yield item

    def notes(self) -> Iterator[str]:
        if count := self.began_before_count:
            named = ", ".join(self.began_before[:_NAMED_IN_A_NOTE])
            rest = f" and {count - _NAMED_IN_A_NOTE:,} more" if count > _NAMED_IN_A_NOTE else ""
            effect = (
                "Their earlier records were played first, unscored."
                if self._warms_up
                else "They lack their earlier messages and settings; `--warm-up` plays those first."
            )
            yield f"Sessions that began before the range: {named}{rest}. {effect}"
        if self.start_is_gone:
            yield f"Kafka has deleted the oldest records of {self.name}. Sessions that began in them lack their start."
        if self._left_out:
            yield "Records of sessions that were forgotten are left out."

    async def _earlier_items(self, sessions: Connection) -> AsyncIterator[ReplayItem]:
        """Yield what the range's sessions did before it. Finding those sessions takes one more pass over the range."""
        async for item in self._read(self._ranges):
            if item.session_id:
                sessions.execute("INSERT OR IGNORE INTO sessions VALUES (?, 0)", (item.session_id,))
        async for item in self._read(self._earlier):
            if found := sessions.execute("SELECT began_before FROM sessions WHERE id = ?", item[:1]).fetchone():
                if not found[0]:
                    sessions.execute("UPDATE sessions SET began_before = 1 WHERE id = ?", item[:1])
                    self.began_before_count += 1
                    if len(self.began_before) < _MAX_NAMED_SESSIONS:
                        self.began_before.append(item.session_id)
                yield item

    async def _read(self, ranges: Ranges) -> AsyncIterator[ReplayItem]:
        async for record in self._reader.read(ranges):
            self.advance()
            session_id = session_of(record, self.is_log)
            if not self._selection.keeps(session_id):
                continue
            if self._erased.holds(session_id, record, self.is_log):
                self._left_out = True
            else:
                yield ReplayItem(session_id, record, self.is_log)


@asynccontextmanager
async def open_topic(
    service: ServiceConfig, topic: str, bounds: Bounds, selection: SessionFilter, warm_up: bool = False
) -> AsyncIterator[TopicSource]:
    """`topic` is `turns`, `session-log` or a full name. The range ends where the topic does now, at the latest."""
    names = Names.of(service)
    name = {TURNS: names.turns, SESSION_LOG: names.session_log}.get(topic, topic)
    if name in (names.contexts, names.summary_requests, names.dead_letters, names.history):
        raise CtxstreamError(f"--topic {topic}: only turns and the session log can be replayed")
    is_log = name == names.session_log or name.endswith(f".{SESSION_LOG}")
    if name not in (names.turns, names.session_log) and name.endswith((f".{TURNS}", f".{SESSION_LOG}")):
        service = service.model_copy(update={"prefix": name.rpartition(".")[0]})  # It is another deployment's topic.
    async with open_reader(service, name, allow_gaps=False) as reader:
        extent = await reader.extent()
        require_partitions(name, [each.partition for each in bounds.offsets if each.partition is not None], len(extent))
        ranges = {}
        for partition, in_time in (await reader.extent(bounds.since, bounds.until)).items():
            if offsets := bounds.offsets_in(partition):
                end = min(in_time.stop, extent[partition].stop, offsets.end or in_time.stop)
                ranges[partition] = range(min(max(in_time.start, offsets.start), end), end)
        erased = await Erased.read(service, None if warm_up else bounds.since)
        yield TopicSource(name, is_log, reader, extent, ranges, selection, erased, warm_up)


def _size(ranges: Ranges) -> int:
    return sum(map(len, ranges.values()))
