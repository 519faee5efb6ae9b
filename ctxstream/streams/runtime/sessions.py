"""The session agent's work: load the session, run the pure step, and hand what it gives to the writer."""

import logging

from ctxstream.streams.observability.logs import log_failure
from ctxstream.streams.records.dead_letter import MALFORMED, DeadLetter
from ctxstream.streams.records.events import Event, RejectedEvent, TurnEvent
from ctxstream.streams.records.refusal import Refusal
from ctxstream.streams.records.wire import MalformedRecord, NewerFormat, Record
from ctxstream.streams.runtime.errors import StoreError
from ctxstream.streams.runtime.feed import Batch
from ctxstream.streams.runtime.refusals import refuse_reply, reject, send_dead_letter, too_large_for
from ctxstream.streams.runtime.services import Services
from ctxstream.streams.runtime.writer import Writer
from ctxstream.streams.session import Session, fold, step
from ctxstream.streams.session.outputs import Outputs
from ctxstream.streams.storage.codec import decode_event, decode_row, encode_row
from ctxstream.streams.storage.rows import row_key

log = logging.getLogger(__name__)

_INTERNAL = "internal_error"


async def answer(services: Services, batch: Batch) -> None:
    """Apply a batch of the session log, in order."""
    writer, cache, limits = batch.writer, services.cache, services.config.service.worker
    async for record in batch:
        try:
            event = _decode(services, record)
        except MalformedRecord as error:
            _dead_letter(
                services, writer, DeadLetter.of(services.topology.names.session_log, record, MALFORMED, str(error))
            )
            continue
        try:
            await _apply(services, writer, record, event)
        except Refusal as problem:
            await _refuse(services, writer, record, event, problem)
        if cache.bytes > limits.cache_bytes:
            cache.shrink(limits.cache_bytes, writer.stored_batch)
            if cache.bytes > limits.cache_bytes + limits.in_flight_bytes and len(cache) > 1:
                await writer.flush()


def _decode(services: Services, record: Record) -> Event:
    event = decode_event(record)
    if services.topology.partition_for(services.topology.names.session_log, record.key or b"") != record.partition:
        raise MalformedRecord("key: belongs in another partition; the session log is partitioned by murmur2")
    return event


async def _apply(services: Services, writer: Writer, record: Record, event: Event) -> None:
    partition, offset, session_id = record.partition, record.offset, event.session_id
    if isinstance(event, TurnEvent | RejectedEvent) and event.reply_partition:
        await services.topology.has_reply_partition(event.reply_partition)  # Another worker may have ingested it.
    session = services.cache.get(session_id)
    if session is None:
        session = _load(services, writer, partition, event)
    seq = session.seq
    try:
        row, outputs = await step(session, offset, event, services.config)
        encoded = None if row is None else encode_row(row)
    except Exception as error:
        raise _failed(record, error) from None

    # The row and its outputs are added with no pause between them, so they land in the same write batch.
    if row is not None and encoded is not None:
        key, changelog = row_key(session_id, offset), services.topology.names.history
        if not services.topology.fits(changelog, key, encoded):
            raise Refusal("too_large", too_large_for(services.topology, changelog, "the stored row", len(encoded)))
        try:
            fold(session, row)
        except Exception as error:
            await writer.flush()
            services.cache.drop(session_id)  # It may be half changed.
            raise _failed(record, error) from None
        writer.put_row(partition, key, offset, encoded)
    if outputs.obsolete:
        session.discard(outputs.obsolete)
        for obsolete in outputs.obsolete:
            writer.delete_row(partition, session_id, obsolete)
    _send(services, writer, record.key or b"", event, outputs, applied=session.seq != seq)
    services.cache.put(session_id, session, partition, writer.open_batch)


def _failed(record: Record, error: Exception) -> Refusal:
    place = {"partition": record.partition, "offset": record.offset}
    log.error("a session log event could not be applied", exc_info=error, extra=place)
    return Refusal(_INTERNAL, f"the event could not be applied: {type(error).__name__}")


def _load(services: Services, writer: Writer, partition: int, event: Event) -> Session:
    session_id = event.session_id
    session = Session(session_id)
    try:
        for offset, value in services.store.rows(partition, session_id):
            fold(session, decode_row(offset, value))
    except (NewerFormat, StoreError):
        raise
    except Exception as error:
        if not isinstance(event, TurnEvent) or event.fields.get("op") not in ("replace", "forget"):
            reason = f"a stored row of the session cannot be read ({type(error).__name__}); send op replace or forget"
            raise Refusal(_INTERNAL, reason) from None
        for offset, _ in services.store.rows(partition, session_id):
            writer.delete_row(partition, session_id, offset)
        return Session(session_id)
    return session


def _send(services: Services, writer: Writer, key: bytes, event: Event, outputs: Outputs, applied: bool) -> None:
    topology = services.topology
    names = topology.names
    if (reply := outputs.reply) is not None:
        if not topology.fits(names.contexts, key, reply.value, reply.headers):
            reply = outputs.reply = refuse_reply(topology, key, reply, applied)
            outputs.result = None
        partition = reply.partition
        if partition is None or partition not in range(topology.partitions[names.contexts]):
            partition = topology.partition_for(names.contexts, key)
        writer.send(names.contexts, partition, key, reply.value, reply.headers)
        if isinstance(event, TurnEvent | RejectedEvent):
            writer.note_reply(event.source.at, outputs.variant)
    if outputs.summary_request is not None:
        if topology.fits(names.summary_requests, key, request := outputs.summary_request.encode()):
            writer.send(names.summary_requests, topology.partition_for(names.summary_requests, key), key, request)
        else:
            log.warning("a summary request is too large for its topic, so the summary stays local")
    if outputs.failure is not None:
        log_failure(outputs.failure)
    if outputs.dead_letter is not None:
        send_dead_letter(topology, writer, outputs.dead_letter)
    services.metrics.stepped(outputs)


async def _refuse(services: Services, writer: Writer, record: Record, event: Event, problem: Refusal) -> None:
    names, code, reason = services.topology.names, problem.code, problem.reason
    if not isinstance(event, TurnEvent):
        _dead_letter(services, writer, DeadLetter.of(names.session_log, record, code, reason, event.session_id))
        return
    _dead_letter(services, writer, DeadLetter.of(names.turns, event.source, code, reason, event.session_id))
    rejected = reject(event, code, reason)
    try:
        await _apply(services, writer, record, rejected)
    except Refusal:
        # The session itself is unreadable. Its sender is still owed an answer.
        _, outputs = await step(Session(event.session_id), record.offset, rejected, services.config)
        _send(services, writer, record.key or b"", rejected, outputs, applied=False)


def _dead_letter(services: Services, writer: Writer, letter: DeadLetter) -> None:
    send_dead_letter(services.topology, writer, letter)
    services.metrics.dead_lettered(letter.code)
