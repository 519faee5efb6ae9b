"""`replay --export` writes the chosen records to a file, without what their sessions were later told to forget.

This goes by the order of the records. `admin.erased` goes by their times, which a file need not have.
"""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import closing

from ctxstream.replay.files import Recorded
from ctxstream.replay.files.recorded import SESSION_LOG, TURNS
from ctxstream.replay.plan import Purpose, ReplayItem
from ctxstream.replay.scratch import scratch_database
from ctxstream.replay.shard import event_of
from ctxstream.replay.sources import TrafficSource
from ctxstream.streams.records.events import SummaryEvent, TurnEvent, may_forget
from ctxstream.streams.system.terminal import counted

# A summary may arrive at any time after the `forget`, so none of such a session's is kept.
_KEPT = """
    SELECT line FROM lines LEFT JOIN forgotten USING (session)
    WHERE up_to IS NULL OR (lines.rowid > up_to AND NOT is_summary) ORDER BY lines.rowid
"""


class Export:
    """Nothing is written until the source has ended, since any later record may be a `forget`."""

    def __init__(self, source: TrafficSource, write: Callable[[bytes], None]) -> None:
        self._source, self._write = source, write
        self._read = self.written = 0

    async def items(self) -> AsyncIterator[ReplayItem]:
        """Pass the source's items on, and then write the file, in lines that `replay` and `send` can read."""
        tables = "lines (session TEXT, is_summary, line BLOB)", "forgotten (session TEXT PRIMARY KEY, up_to)"
        with closing(scratch_database(*tables)) as disk:
            async for item in self._source.items():
                if item.purpose in (Purpose.TRAFFIC, Purpose.WARM_UP):
                    if _is_forget(item):
                        disk.execute("REPLACE INTO forgotten VALUES (?, ?)", (item.session_id, self._read))
                    disk.execute(
                        "INSERT INTO lines VALUES (?, ?, ?)", (item.session_id, _is_summary(item), _line(item))
                    )
                    self._read += 1
                yield item
            async for item in self._source.later_items():
                if _is_forget(item):
                    disk.execute("REPLACE INTO forgotten VALUES (?, ?)", (item.session_id, self._read))
            for (line,) in disk.execute(_KEPT):
                self._write(line)
                self.written += 1

    def notes(self) -> Iterator[str]:
        """Say what was left out, once `items` has ended."""
        if left_out := self._read - self.written:
            yield f"The export leaves out {counted(left_out, 'record')} of sessions that were forgotten."


def _line(item: ReplayItem) -> bytes:
    topic = SESSION_LOG if item.from_log else TURNS
    return Recorded(topic, item.record, warm_up=item.purpose == Purpose.WARM_UP).encode() + b"\n"


def _is_forget(item: ReplayItem) -> bool:
    event = event_of(item)[0] if may_forget(item.record) else None
    return isinstance(event, TurnEvent) and event.fields.get("op") == "forget"


def _is_summary(item: ReplayItem) -> bool:
    return item.from_log and b"summary" in (item.record.value or b"") and isinstance(event_of(item)[0], SummaryEvent)
