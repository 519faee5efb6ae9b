"""The ingest agent's work: each record on `turns` becomes a session log event, a dead letter, or both."""

from msgspec.structs import replace

from ctxstream.streams.records.dead_letter import DeadLetter
from ctxstream.streams.records.events import RejectedEvent, TurnEvent
from ctxstream.streams.records.ingest import ingest
from ctxstream.streams.records.wire import Headers
from ctxstream.streams.runtime.feed import Batch
from ctxstream.streams.runtime.refusals import send_dead_letter, too_large_for
from ctxstream.streams.runtime.services import Services
from ctxstream.streams.runtime.topology import Topology
from ctxstream.streams.runtime.writer import Writer
from ctxstream.streams.storage.codec import encode_event


async def ingest_batch(services: Services, batch: Batch[Writer]) -> None:
    """Validate a batch of turns, and send each on to its session's partition of the session log."""
    topology, writer = services.topology, batch.sink
    names = topology.names
    async for record in batch:
        event, letter = ingest(record, names.turns)
        if event and event.reply_partition and not await topology.has_reply_partition(event.reply_partition):
            event, letter = ingest(record, names.turns, topology.partitions[names.contexts])
        if event is not None:
            key, value, headers = event.session_id.encode(), encode_event(event), event.source.headers
            if not topology.fits(names.session_log, key, value, headers):
                if isinstance(event, TurnEvent):
                    reason = too_large_for(topology, names.session_log, "the turn", len(record.value or b""))
                    event = event.rejected("too_large", reason)
                    letter = DeadLetter.of(names.turns, record, event.code, reason, event.session_id)
                value, headers = _as_much_as_fits(topology, key, event)
            writer.send(names.session_log, topology.partition_for(names.session_log, key), key, value, headers)
        if letter is not None:
            send_dead_letter(topology, writer, letter)
            services.metrics.dead_lettered(letter.code)


def _as_much_as_fits(topology: Topology, key: bytes, event: RejectedEvent) -> tuple[bytes, Headers]:
    bare = encode_event(replace(event, metadata=None, reason=event.reason[:1000]))
    for value in (encode_event(event), bare):
        if topology.fits(topology.names.session_log, key, value, event.source.headers):
            return value, event.source.headers
    return bare, ()
