"""Write a replay's files: its replies, its report, and the export of its records."""

import gzip
import os
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ctxstream.replay.files.own_format import SESSION_LOG, TURNS, Recorded
from ctxstream.replay.plan import Purpose, ReplayItem
from ctxstream.replay.scratch import ScratchDatabase
from ctxstream.replay.sources import TrafficSource
from ctxstream.streams.records.events import SummaryEvent, TurnEvent, may_forget
from ctxstream.streams.system.terminal import counted
from ctxstream.streams.system.textfile import explain_write_errors

# A summary may arrive at any time after the `forget`, so none of such a session's is kept.
_EXPORTED = """
    SELECT line FROM lines LEFT JOIN forgotten USING (session)
    WHERE up_to IS NULL OR (lines.rowid > up_to AND NOT is_summary) ORDER BY lines.rowid
"""


@contextmanager
def open_output(path: str) -> Iterator[Callable[[bytes], object]]:
    """Yield a writer. `-` is standard output, `.gz` compresses, and a failure leaves an existing file as it was."""
    if path == "-":
        yield explain_write_errors(path)(sys.stdout.buffer.write)
        sys.stdout.buffer.flush()
        return
    target = Path(path)
    in_place = target.is_symlink() or (target.exists() and not target.is_file())
    draft = target if in_place else target.with_name(f".{target.name}.{os.getpid()}.part")
    with ExitStack() as cleanup:
        if not in_place:
            cleanup.callback(draft.unlink, missing_ok=True)
        with explain_write_errors(path):
            file: Any = cleanup.enter_context(draft.open("wb", buffering=2**18))
            if not in_place and target.exists():  # It holds chat text, so its owner may have made it private.
                draft.chmod(target.stat().st_mode)
        stream = cleanup.enter_context(gzip.GzipFile("", "wb", 3, file, mtime=0)) if target.suffix == ".gz" else file
        yield explain_write_errors(path)(stream.write)
        with explain_write_errors(path):
            stream.close()
            file.close()
            if not in_place:
                draft.replace(target)


class Export:
    """An export holds a source's records, without what their sessions were later told to forget.

    This goes by the order of the records. `admin.erased` goes by their times, which a file need not have.
    """

    def __init__(self, source: TrafficSource, write: Callable[[bytes], object]) -> None:
        self._source, self._write = source, write
        self.written = 0
        self.notes: list[str] = []

    async def items(self) -> AsyncIterator[ReplayItem]:
        """Pass the source's items on. The file is written at their end, since any later record may be a `forget`."""
        disk = ScratchDatabase("lines (session TEXT, is_summary, line)", "forgotten (session TEXT PRIMARY KEY, up_to)")
        read = 0

        def note_forget(item: ReplayItem) -> None:
            event = item.event()[0] if may_forget(item.record) else None
            if isinstance(event, TurnEvent) and event.fields.get("op") == "forget":
                disk.execute("REPLACE INTO forgotten VALUES (?, ?)", (item.session_id, read))

        async for item in self._source.items():
            if item.purpose in (Purpose.TRAFFIC, Purpose.WARM_UP):
                note_forget(item)
                may_be_summary = item.from_log and b"summary" in (item.record.value or b"")
                is_summary = may_be_summary and isinstance(item.event()[0], SummaryEvent)
                topic = SESSION_LOG if item.from_log else TURNS
                line = Recorded(topic, item.record, warm_up=item.purpose == Purpose.WARM_UP).encode() + b"\n"
                disk.execute("INSERT INTO lines VALUES (?, ?, ?)", (item.session_id, is_summary, line))
                read += 1
            yield item
        async for item in self._source.later_items():
            note_forget(item)
        for (line,) in disk.execute(_EXPORTED):
            self._write(line)
            self.written += 1
        if left_out := read - self.written:
            self.notes.append(f"The export leaves out {counted(left_out, 'record')} of sessions that were forgotten.")
