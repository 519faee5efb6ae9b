"""The write order, which is the whole argument that no turn is lost.

The agents add to an open round. Rounds then pass through these steps, one round after another:

1. Outputs are acknowledged by Kafka. A crash here repeats them, unchanged.
2. Rows are acknowledged by the changelog. From here on the event is skipped if it comes again, which is safe
   because its outputs are out.
3. Rows go to RocksDB, in one write with the changelog's position. So the disk is never ahead of Kafka.
4. The input's position becomes fit to commit.

Nothing lingers before step 1: a round is as large as what arrived while the last one was on the wire.
"""

import asyncio
import itertools
import math
import time
from collections import defaultdict

from aiokafka import TopicPartition

from ctxstream.streams.records.wire import Headers
from ctxstream.streams.runtime.errors import StartOver
from ctxstream.streams.runtime.parts import Parts
from ctxstream.streams.runtime.publisher import Destination, Outgoing, Publisher, Receipt
from ctxstream.streams.storage.progress import Checkpoint
from ctxstream.streams.storage.rows import row_key

_ROWS_LINGER_SECONDS = 0.025
"""No reply waits for its row, so rows can wait for company."""
_RECORD_OVERHEAD = 200
_round_numbers = itertools.count(1)


class _Round:
    __slots__ = ("log_offsets", "number", "output_bytes", "outputs", "positions", "row_bytes", "rows", "turn_times")

    def __init__(self) -> None:
        self.number = next(_round_numbers)
        self.outputs: defaultdict[Destination, list[Outgoing]] = defaultdict(list)
        self.rows: defaultdict[int, list[Outgoing]] = defaultdict(list)
        self.log_offsets: dict[int, int] = {}
        self.positions: dict[TopicPartition, int] = {}
        self.turn_times: list[int] = []
        self.output_bytes = self.row_bytes = 0


class Writer:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._budget = parts.config.service.worker.in_flight_bytes
        self._open = _Round()
        self._answered: list[_Round] = []
        self._opened_work, self._answered_work, self._progress = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._bytes = 0
        self.stopped = False
        self._waiting_since: dict[str, float] = {}
        self.stored_round = self._open.number - 1
        self.written: dict[TopicPartition, int] = {}
        """For each input, the position below which every write is complete."""

    @property
    def round(self) -> int:
        return self._open.number

    @property
    def full(self) -> bool:
        return self._bytes > self._budget

    @property
    def stalled_seconds(self) -> float:
        return time.monotonic() - min(self._waiting_since.copy().values(), default=math.inf)

    def send(self, topic: str, partition: int, key: bytes | None, value: bytes, headers: Headers = ()) -> None:
        size = len(value) + _RECORD_OVERHEAD
        for name, header in headers:
            size += len(name) + len(header or b"") + _RECORD_OVERHEAD
        self._open.outputs[topic, partition].append((key, value, headers))
        self._open.output_bytes += size
        self._bytes += size

    def note_reply(self, turn_time: int) -> None:
        self._open.turn_times.append(turn_time)

    def put_row(self, partition: int, key: bytes, log_offset: int, value: bytes) -> None:
        self._change_row(partition, key, value)
        self._open.log_offsets[partition] = log_offset

    def delete_row(self, partition: int, session_id: str, log_offset: int) -> None:
        self._change_row(partition, row_key(session_id, log_offset), None)

    def advance(self, source: TopicPartition, position: int) -> None:
        """Everything that the records below `position` call for has been added."""
        self._open.positions[source] = position
        self._opened_work.set()

    async def make_room(self) -> None:
        """Set what has been added moving, let other tasks run, and wait while too much is in flight."""
        if self._open.outputs:
            self._opened_work.set()
        await asyncio.sleep(0)
        while self.full and not self.stopped:
            await self._next_progress()

    async def flush(self) -> None:
        """Wait until all that has been added is stored, or this writer has stopped."""
        target = self.round
        self._opened_work.set()
        while self.stored_round < target and not self.stopped:
            await self._next_progress()

    async def run(self) -> None:
        """Ends only by failing or being cancelled. What is still unwritten is then dropped."""
        parts = self._parts
        try:
            async with Publisher(parts.config.service, parts.topology) as publisher, asyncio.TaskGroup() as stages:
                stages.create_task(self._write_outputs(publisher))
                stages.create_task(self._write_rows(publisher))
        finally:
            self.stopped = True
            self._progress.set()

    async def _write_outputs(self, publisher: Publisher) -> None:
        while await self._opened_work.wait():
            self._opened_work.clear()
            round, self._open = self._open, _Round()
            await self._publish(publisher, "outputs", round.outputs)
            round.outputs.clear()
            self._parts.metrics.replied(round.turn_times)
            self._answered.append(round)
            self._answered_work.set()
            self._release(round.output_bytes)

    async def _write_rows(self, publisher: Publisher) -> None:
        changelog = self._parts.topology.names.history
        while await self._answered_work.wait():
            await asyncio.sleep(_ROWS_LINGER_SECONDS)
            self._answered_work.clear()
            rounds, self._answered = self._answered, []
            rows: defaultdict[Destination, list[Outgoing]] = defaultdict(list)
            log_offsets: dict[int, int] = {}
            for round in rounds:
                log_offsets |= round.log_offsets
                for partition, changes in round.rows.items():
                    rows[changelog, partition] += changes
            for (_, partition), receipts in (await self._publish(publisher, "rows", rows)).items():
                self._store(partition, rows[changelog, partition], receipts, log_offsets.get(partition, -1))
            for round in rounds:
                self.written |= round.positions
            self.stored_round = rounds[-1].number
            self._release(sum(round.row_bytes for round in rounds))

    async def _publish(
        self, publisher: Publisher, stage: str, records: dict[Destination, list[Outgoing]]
    ) -> dict[Destination, list[Receipt]]:
        if not records:
            return {}
        self._waiting_since[stage] = time.monotonic()
        # A worker that was frozen or cut off may have been replaced. It must hear from the group before it writes.
        await self._parts.group.until_standing_is(True)
        receipts = await publisher.publish(records)
        del self._waiting_since[stage]
        return receipts

    def _store(self, partition: int, rows: list[Outgoing], receipts: list[Receipt], log_offset: int) -> None:
        store = self._parts.store
        before = store.checkpoints[partition]
        position = before.position
        for receipt in receipts:
            if receipt.offset != position:
                raise StartOver(f"another writer added to partition {partition} of the changelog")
            position += receipt.records
        last_record = (position - 1, receipts[-1].at, (rows[-1][0] or b"").hex())
        checkpoint = Checkpoint(position, last_record, max(log_offset, before.log_offset), time.time())
        store.write(partition, ((key or b"", value) for key, value, _ in rows), checkpoint)

    def _change_row(self, partition: int, key: bytes, value: bytes | None) -> None:
        size = len(key) + len(value or b"") + _RECORD_OVERHEAD
        self._open.rows[partition].append((key, value, ()))
        self._open.row_bytes += size
        self._bytes += size

    def _release(self, size: int) -> None:
        self._bytes -= size
        self._progress.set()

    async def _next_progress(self) -> None:
        self._progress.clear()
        await self._progress.wait()
