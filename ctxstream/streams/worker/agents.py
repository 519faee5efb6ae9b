"""The two agents' work is here: `ingest_batch` moves turns to the session log, and `Sessions` applies its events.

Where a topic would not take a record, both write something smaller in its place, which is sure to fit.
"""

import base64
import logging

from msgspec.structs import replace

from ctxstream.processors.messages.json_text import dumps, loads
from ctxstream.streams.observability.logs import log_failure
from ctxstream.streams.observability.tracing import annotate_step, may_trace, stepping, with_trace
from ctxstream.streams.records.events import Event, RejectedEvent, TurnEvent
from ctxstream.streams.records.ingest import ingest
from ctxstream.streams.records.reply import HOLDS_HEADER, as_delta
from ctxstream.streams.records.wire import MALFORMED, DeadLetter, Headers, MalformedRecord, NewerFormat, Record, Refusal
from ctxstream.streams.session import Session, step
from ctxstream.streams.session.outputs import OutgoingReply, Outputs
from ctxstream.streams.session.step import Stepped, charge
from ctxstream.streams.storage.codec import decode_event, encode_event, encode_row
from ctxstream.streams.storage.rows import Row, row_key
from ctxstream.streams.worker.feed import Batch
from ctxstream.streams.worker.pacer import Pacer
from ctxstream.streams.worker.services import Services
from ctxstream.streams.worker.topology import Topology
from ctxstream.streams.worker.writer import Writer

log = logging.getLogger(__name__)


_KEPT_BYTES = 1024
_REPLY_ENVELOPE = ("v", "session_id", "turn_id", "status", "seq", "head_id", "config", "metadata")
_INTERNAL = "internal_error"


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
                    reason = _too_large_for(topology, names.session_log, "the turn", len(record.value or b""))
                    event = event.rejected("too_large", reason)
                    letter = DeadLetter.of(names.turns, record, event.code, reason, event.session_id)
                value, headers = _as_much_as_fits(topology, key, event)
            writer.send(names.session_log, topology.partition_for(names.session_log, key), key, value, headers)
        if letter is not None:
            _send_dead_letter(topology, writer, letter)
            services.metrics.dead_letters.add(letter.code)


class Sessions:
    """For each event, this loads the session, runs the pure step, and hands the result to the writer."""

    def __init__(self, services: Services, writer: Writer, pacer: Pacer) -> None:
        self._services, self._writer, self._pacer = services, writer, pacer
        self._cache, self._limits = services.cache, services.config.service.worker

    @property
    def overfill_cache(self) -> bool:
        """Tell whether the sessions that cannot be dropped yet take so much memory that no other should be loaded."""
        return self._cache.bytes > self._limits.cache_bytes + self._limits.in_flight_bytes and len(self._cache) > 1

    async def shrink_cache(self) -> None:
        """Wait for the writes in flight, so that their sessions can be dropped."""
        await self._writer.flush()
        self._cache.shrink(self._limits.cache_bytes, self._writer.stored_batch)

    async def apply(self, record: Record) -> None:
        """Apply an event whose session's earlier ones have finished. If this is cancelled, the session is unchanged."""
        topology = self._services.topology
        try:
            event = decode_event(record)
            if topology.partition_for(topology.names.session_log, record.key or b"") != record.partition:
                raise MalformedRecord("key: belongs in another partition; the session log is partitioned by murmur2")
        except MalformedRecord as error:
            self._dead_letter(DeadLetter.of(topology.names.session_log, record, MALFORMED, str(error)))
            return
        self._cache.in_use.add(event.session_id)
        try:
            if may_trace(record.headers):
                with stepping(topology.names, record, event) as span:
                    await self._apply_or_refuse(record, event, span.is_recording())
            else:
                await self._apply_or_refuse(record, event, is_traced=False)
        finally:
            self._cache.in_use.remove(event.session_id)
        self._cache.shrink(self._limits.cache_bytes, self._writer.stored_batch)

    async def _apply_or_refuse(self, record: Record, event: Event, is_traced: bool) -> None:
        try:
            await self._apply(record, event, is_traced)
        except Refusal as problem:
            await self._refuse(record, event, problem, is_traced)

    async def _apply(self, record: Record, event: Event, is_traced: bool) -> None:
        partition, session_id, writer = record.partition, event.session_id, self._writer
        if isinstance(event, TurnEvent | RejectedEvent) and event.reply_partition:
            # Another worker may have ingested it.
            await self._services.topology.has_reply_partition(event.reply_partition)
        if (session := self._cache.get(session_id)) is None:
            session = await self._pacer.paced(self._load(partition, event))
            self._cache.put(session_id, session, partition, writer.open_batch)
        seq = session.seq
        row, outputs = await self._step(session, record, event)

        # The row and its outputs are added with no pause between them, so they land in the same write batch.
        await self._keep(session, record, row, outputs.obsolete)
        self._send(record.key or b"", event, outputs, is_traced, applied=session.seq != seq)
        self._services.metrics.stepped(outputs, charge(session, event, outputs))
        self._cache.put(session_id, session, partition, writer.open_batch)

    async def _step(self, session: Session, record: Record, event: Event) -> Stepped:
        services = self._services
        try:
            row, outputs = await self._pacer.paced(services.guard.step(session, record, event, services.config))
            if row is not None:
                encode_row(row)
        except BaseException as error:
            session.drop_caches()  # They may be half made.
            if isinstance(error, Exception):
                raise _failed(record, error) from None
            raise
        return row, outputs

    async def _keep(self, session: Session, record: Record, row: Row | None, obsolete: tuple[int, ...]) -> None:
        """Apply the row and queue it for writing. This pauses only if it fails."""
        topology, key, value = self._services.topology, row_key(session.id, record.offset), row and encode_row(row)
        if value and not topology.fits(changelog := topology.names.history, key, value):
            raise Refusal("too_large", _too_large_for(topology, changelog, "the stored row", len(value)))
        try:
            session.apply(row, obsolete)
        except Exception as error:
            self._cache.drop(session.id)  # It may be half changed, and must be read again once the disk is current.
            await self._writer.flush()
            raise _failed(record, error) from None
        if value:
            self._writer.put_row(record.partition, key, record.offset, value)
        for offset in obsolete:
            self._writer.delete_row(record.partition, session.id, offset)

    async def _load(self, partition: int, event: Event) -> Session:
        session_id = event.session_id
        rows = list(self._services.store.rows(partition, session_id))
        try:
            return Session(session_id).load(rows)
        except NewerFormat:
            raise
        except Exception as error:
            if not isinstance(event, TurnEvent) or event.fields.get("op") not in ("replace", "forget"):
                problem = f"a stored row of the session cannot be read ({type(error).__name__})"
                raise Refusal(_INTERNAL, f"{problem}; send op replace or forget") from None
            for offset, _ in rows:
                self._writer.delete_row(partition, session_id, offset)
            return Session(session_id)

    def _send(self, key: bytes, event: Event, outputs: Outputs, is_traced: bool, applied: bool) -> None:
        topology, writer = self._services.topology, self._writer
        names = topology.names
        if (reply := outputs.reply) is not None:
            reply.headers = with_trace(reply.headers) if is_traced else reply.headers
            if not topology.fits(names.contexts, key, reply.value, reply.headers):
                reply = outputs.reply = _refuse_reply(topology, key, reply, applied)
                outputs.result = None
            partition = reply.partition
            if partition is None or partition not in range(topology.partitions[names.contexts]):
                partition = topology.partition_for(names.contexts, key)
            value = reply.value
            if outputs.result and reply.headers and (held := dict(reply.headers).get(HOLDS_HEADER)):
                value = as_delta(value, outputs.result.request_json, held)
            writer.send(names.contexts, partition, key, value, reply.headers)
            if isinstance(event, TurnEvent | RejectedEvent):
                writer.note_reply(event.source.at, outputs.variant)
        if outputs.summary_request is not None:
            topic, request, headers = names.summary_requests, outputs.summary_request.encode(), with_trace()
            if topology.fits(topic, key, request, headers):
                writer.send(topic, topology.partition_for(topic, key), key, request, headers)
            else:
                log.warning("a summary request is too large for its topic, so the summary stays local")
        if outputs.failure is not None:
            log_failure(outputs.failure)
        if outputs.dead_letter is not None:
            _send_dead_letter(topology, writer, outputs.dead_letter)
        if is_traced:
            annotate_step(outputs)

    async def _refuse(self, record: Record, event: Event, problem: Refusal, is_traced: bool) -> None:
        names, code, reason = self._services.topology.names, problem.code, problem.reason
        if not isinstance(event, TurnEvent):
            self._dead_letter(DeadLetter.of(names.session_log, record, code, reason, event.session_id))
            return
        self._dead_letter(DeadLetter.of(names.turns, event.source, code, reason, event.session_id))
        rejected = event.rejected(code, reason)
        try:
            await self._apply(record, rejected, is_traced)
        except Refusal:
            # The session itself is unreadable. Its sender is still owed an answer.
            _, outputs = await step(Session(event.session_id), record.offset, rejected, self._services.config)
            self._send(record.key or b"", rejected, outputs, is_traced, applied=False)
            self._services.metrics.stepped(outputs)

    def _dead_letter(self, letter: DeadLetter) -> None:
        _send_dead_letter(self._services.topology, self._writer, letter)
        self._services.metrics.dead_letters.add(letter.code)


def _failed(record: Record, error: Exception) -> Refusal:
    place = {"partition": record.partition, "offset": record.offset}
    log.error("a session log event could not be applied", exc_info=error, extra=place)
    return Refusal(_INTERNAL, f"the event could not be applied: {type(error).__name__}")


def _as_much_as_fits(topology: Topology, key: bytes, event: RejectedEvent) -> tuple[bytes, Headers]:
    bare = encode_event(replace(event, metadata=None, reason=event.reason[:1000]))
    for value in (encode_event(event), bare):
        if topology.fits(topology.names.session_log, key, value, event.source.headers):
            return value, event.source.headers
    return bare, ()


def _too_large_for(topology: Topology, topic: str, what: str, size: int) -> str:
    return f"{what} has {size} bytes, more than {topic} takes (its max.message.bytes is {topology.limits[topic]})"


def _send_dead_letter(topology: Topology, writer: Writer, letter: DeadLetter) -> None:
    """Add the dead letter, truncated if its topic would not take it whole."""
    topic = topology.names.dead_letters
    key = letter.session_id.encode() if letter.session_id else None
    if not topology.fits(topic, key, value := letter.encode()):
        kept = {"key": _clip(letter.key), "value": _clip(letter.value), "reason": letter.reason[:_KEPT_BYTES]}
        value = letter.model_copy(update=kept | {"headers": [], "truncated": True}).encode()
    partition = topology.partition_for(topic, key) if key else letter.partition % topology.partitions[topic]
    writer.send(topic, partition, key, value)


def _refuse_reply(topology: Topology, key: bytes, reply: OutgoingReply, applied: bool) -> OutgoingReply:
    """Make a `too_large` error with the reply's place in the session. Metadata and headers go too if they must."""
    topic = topology.names.contexts
    whole = loads(reply.value)
    message = _too_large_for(topology, topic, "the reply", len(reply.value))
    fields = {name: whole[name] for name in _REPLY_ENVELOPE if name in whole}
    applied = whole["error"]["applied"] if whole.get("error") else applied
    fields |= {"status": "error", "error": {"code": "too_large", "message": message, "applied": applied}}
    if not topology.fits(topic, key, dumps(fields), reply.headers):
        fields.pop("metadata", None)
    value = dumps(fields)
    headers = reply.headers if topology.fits(topic, key, value, reply.headers) else ()
    return OutgoingReply(value, reply.partition, headers, "error", "too_large")


def _clip(encoded: str | None) -> str | None:
    return encoded and base64.b64encode(base64.b64decode(encoded)[:_KEPT_BYTES]).decode()
