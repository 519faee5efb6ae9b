"""An assignment reads and commits its offsets here, with a mark by which a successor can tell that this worker died.

The metadata of the session log's offsets also says how far the other topics had come, so that a worker can tell when
one has been truncated or created again.
"""

import asyncio
import logging
from collections.abc import Mapping

from aiokafka import TopicPartition
from aiokafka.structs import OffsetAndMetadata

from ctxstream.streams.config.pipelines import names_plugins
from ctxstream.streams.kafka.connection import RETRY_SECONDS
from ctxstream.streams.kafka.errors import TopicError
from ctxstream.streams.storage.codec import decode_note, encode_note
from ctxstream.streams.storage.rows import CommitNote
from ctxstream.streams.worker.lanes import most_records
from ctxstream.streams.worker.services import Services
from ctxstream.streams.worker.writer import Writer

log = logging.getLogger(__name__)

_LENGTH_ATTEMPTS = 5  # A new leader can take a moment to know its end.


class Offsets:
    """This knows where each input goes on, which is at its commit and never where some earlier fetch stopped."""

    def __init__(self, services: Services, writer: Writer) -> None:
        self._services, self._writer, self._names = services, writer, services.topology.names
        self._committed: dict[TopicPartition, tuple[int, str | None]] = {}
        """For each input, this holds the committed position and the worker that its note names."""
        self._served: set[TopicPartition] = set()
        self._one_at_a_time = asyncio.Lock()

    @property
    def positions(self) -> dict[TopicPartition, int]:
        """Return, for each input, the position below which every write is complete."""
        return {tp: position for tp, (position, _) in self._committed.items()} | self._writer.written

    async def take_over(self, ends: Mapping[TopicPartition, int]) -> dict[TopicPartition, CommitNote]:
        """Read the commits of the inputs that end at `ends`, and return their notes. Changed topics raise."""
        services, topology, guard = self._services, self._services.topology, self._services.guard
        partitions = {*ends, *topology.partitions_of(self._names.session_log)}
        commits = dict.fromkeys(partitions, OffsetAndMetadata(0, "")) | await services.group.committed(partitions)
        unknown = CommitNote(topology.session_partitions, changelog=0, turns=None)
        notes = {tp: decode_note(commit.metadata) or unknown for tp, commit in commits.items()}
        for note in notes.values():
            if note.move:
                command = f"ctxstream repartition --partitions {note.partitions}"
                raise TopicError(f"`{command}` is unfinished: let it run to its end")
            topology.require_session_partitions(note.partitions)
        for partition, position in {note.turns for note in notes.values() if note.turns}:
            await require_length(services, TopicPartition(self._names.turns, partition), position)
        self._committed = {tp: (commits[tp].offset, notes[tp].worker) for tp in ends}
        orphaned = [tp for tp in ends if notes[tp].worker not in (None, guard.worker_id)]
        guard.suspect_below = {tp.partition: ends[tp] for tp in orphaned if ends[tp] > commits[tp].offset}
        if guard.suspect_below:
            about = {"partitions": sorted(guard.suspect_below)}
            log.info("the last worker did not hand over, so the turns that it left run in a sandbox", extra=about)
        return notes

    async def serve(self, tp: TopicPartition) -> None:
        """Mark a restored partition of the session log as this worker's. Call it before the partition is read."""
        services, suspect_below = self._services, self._services.guard.suspect_below
        answered, position = services.store.checkpoints[tp.partition].log_offset + 1, self._committed[tp][0]
        if answered > position:
            await require_length(services, tp, answered)
        if tp.partition in suspect_below:
            # The dead worker cannot have read further than its lanes held. The rest of a backlog is spared the sandbox.
            reach = max(answered, position) + most_records(services.config.service.worker)
            suspect_below[tp.partition] = min(suspect_below[tp.partition], reach)
        self._served.add(tp)
        while not await self.commit():
            await asyncio.sleep(RETRY_SECONDS)

    async def commit(self, handing_over: bool = False) -> bool:
        """Commit what is finished, and return whether that worked."""
        services = self._services
        is_marked = not handing_over and names_plugins(services.config.service.pipelines)
        async with self._one_at_a_time:
            positions, own = self.positions, services.guard.worker_id if is_marked else None
            wanted = {tp: (position, self._worker_at(tp, position, own)) for tp, position in positions.items()}
            due = {tp: progress for tp, progress in wanted.items() if progress != self._committed[tp]}
            offsets = {tp: OffsetAndMetadata(at, self._note(tp, worker)) for tp, (at, worker) in due.items()}
            if due and not await services.group.try_commit(offsets):
                return False
            self._committed |= due
            return True

    def _note(self, tp: TopicPartition, worker: str | None) -> str:
        if tp.topic != self._names.session_log:
            return ""
        turns = [(each.partition, at) for each, at in self.positions.items() if each.topic == self._names.turns]
        furthest = max(turns, key=lambda place: place[1], default=None)
        changelog = self._services.store.checkpoints[tp.partition].position
        return encode_note(CommitNote(self._services.topology.session_partitions, changelog, furthest, worker=worker))

    def _worker_at(self, tp: TopicPartition, position: int, own: str | None) -> str | None:
        """A dead worker's mark stays until the turns that it left are answered, whoever answers them."""
        is_ours = tp in self._served and position >= self._services.guard.suspect_below.get(tp.partition, 0)
        return own if is_ours else self._committed[tp][1]


async def require_length(services: Services, tp: TopicPartition, length: int) -> None:
    """Sessions skip the offsets that they have passed, so on a topic that began again they would ignore new turns."""
    for _ in range(_LENGTH_ATTEMPTS):
        if tp.partition < services.topology.partitions[tp.topic] and (await services.group.ends([tp]))[tp] >= length:
            return
        await asyncio.sleep(1)
    raise TopicError(
        f"partition {tp.partition} of {tp.topic} no longer holds the {length} records that were read from it: it was "
        "truncated or created again, and sessions would skip new turns. Move to a new prefix and let backends backfill"
    )
