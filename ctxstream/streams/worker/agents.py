"""The two agents' work is here: `ingest_record` moves a turn to the session log, and `Sessions` applies its events.

Where a topic would not take a record, both write something smaller in its place, which is sure to fit.
"""

import logging

from msgspec.structs import replace

from ctxstream.processors.messages.json_text import dumps, loads
from ctxstream.streams.kafka.layout import partition_of
from ctxstream.streams.observability.logs import log_failure
from ctxstream.streams.observability.tracing import annotate_step, may_trace, stepping, with_trace
from ctxstream.streams.records.events import Event, RejectedEvent, TurnEvent
from ctxstream.streams.records.ingest import ingest
from ctxstream.streams.records.reply import HOLDS_HEADER, as_delta
from ctxstream.streams.records.wire import MALFORMED, DeadLetter, MalformedRecord, NewerFormat, Record, Refusal
from ctxstream.streams.session import Session, snapshot, step
from ctxstream.streams.session.outputs import OutgoingReply, Outputs
from ctxstream.streams.session.step import charge
from ctxstream.streams.storage.codec import decode_event, encode_event, encode_row
from ctxstream.streams.storage.rows import row_key
from ctxstream.streams.worker.pacer import Pacer
from ctxstream.streams.worker.services import Services
from ctxstream.streams.worker.writer import Writer

log = logging.getLogger(__name__)

_KEPT_OF_REASON = 1024
_REPLY_ENVELOPE = ("v", "session_id", "turn_id", "status", "seq", "head_id", "config", "metadata")
_INTERNAL = "internal_error"
_ANSWERED = (TurnEvent, RejectedEvent)


async def ingest_record(services: Services, writer: Writer, record: Record) -> None:
    """Validate a turn, and send it on to its session's partition of the session log."""
    topology, names = services.topology, services.topology.names
    event, letter = ingest(record, names.turns)
    if event is not None and event.reply_partition and not await topology.has_reply_partition(event.reply_partition):
        event, letter = ingest(record, names.turns, topology.partitions[names.contexts])
    if event is not None:
        topic, key, headers = names.session_log, event.session_id.encode(), event.source.headers
        if not writer.offer(topic, key, encode_event(event), headers):
            if isinstance(event, TurnEvent):
                event = event.rejected("too_large", topology.too_large(topic, "the turn", record.value or b""))
                letter = DeadLetter.of(names.turns, record, event.code, event.reason, event.session_id)
            whole, bare = encode_event(event), encode_event(replace(event, metadata=None, reason=event.reason[:1000]))
            writer.send_first(topic, key, [(whole, headers), (bare, headers), (bare, ())])
    if letter is not None:
        _dead_letter(services, writer, letter)


class Sessions:
    """For each event, this loads the session, runs the pure step, and hands the result to the writer."""

    def __init__(self, services: Services, writer: Writer, pacer: Pacer) -> None:
        self._services, self._writer, self._pacer = services, writer, pacer
        self._cache, self._topology, self._names = services.cache, services.topology, services.topology.names
        self._most_bytes = services.cache.budget + services.config.service.worker.in_flight_bytes

    @property
    def overfill_cache(self) -> bool:
        """Tell whether the sessions that cannot be dropped yet take so much memory that no other should be loaded."""
        return self._cache.bytes > self._most_bytes and len(self._cache) > 1

    async def shrink_cache(self) -> None:
        """Wait for the writes in flight, so that their sessions can be dropped."""
        await self._writer.flush()
        self._cache.shrink(self._writer.stored_batch)

    def release(self, key: bytes) -> None:
        """Call this after a run of one session's events, during which the session stays in memory."""
        self._cache.release(key, self._writer.open.number)
        self._cache.shrink(self._writer.stored_batch)

    async def apply(self, record: Record) -> None:
        """Apply an event whose session's earlier ones have finished. If this is cancelled, the session is unchanged."""
        try:
            event = decode_event(record)
            if partition_of(record.key, self._topology.session_partitions) != record.partition:
                raise MalformedRecord("key: belongs in another partition; the session log is partitioned by murmur2")
        except MalformedRecord as error:
            letter = DeadLetter.of(self._names.session_log, record, MALFORMED, str(error))
            _dead_letter(self._services, self._writer, letter)
            return
        if may_trace(record.headers):
            with stepping(self._names, record, event) as span:
                await self._apply_or_refuse(record, event, span.is_recording())
        else:
            await self._apply_or_refuse(record, event, is_traced=False)

    async def _apply_or_refuse(self, record: Record, event: Event, is_traced: bool) -> None:
        try:
            await self._apply(record, event, is_traced)
            return
        except Refusal as problem:
            code, reason = problem.code, problem.reason
        services, names = self._services, self._names
        topic, source = (names.turns, event.source) if isinstance(event, TurnEvent) else (names.session_log, record)
        _dead_letter(services, self._writer, DeadLetter.of(topic, source, code, reason, event.session_id))
        if isinstance(event, TurnEvent):
            rejected = event.rejected(code, reason)
            try:
                await self._apply(record, rejected, is_traced)
            except Refusal:
                # The session itself is unreadable. Its sender is still owed an answer.
                _, outputs = await step(Session(event.session_id), record.offset, rejected, services.config)
                self._send(record.key or b"", rejected, outputs, is_traced, applied=False)
                services.metrics.stepped(outputs)

    async def _apply(self, record: Record, event: Event, is_traced: bool) -> None:
        services, writer, key, partition = self._services, self._writer, record.key or b"", record.partition
        if isinstance(event, _ANSWERED) and event.reply_partition:
            await self._topology.has_reply_partition(event.reply_partition)  # Another worker may have ingested it.
        if (session := self._cache.use(key)) is None:
            session = await self._pacer.paced(self._load(partition, event))
            self._cache.add(key, session, partition)
        try:
            row, outputs = await self._pacer.paced(services.guard.step(session, record, event, services.config))
            value = None if row is None else encode_row(row)
        except BaseException as error:
            session.drop_caches()  # They may be half made.
            if isinstance(error, Exception):
                raise _failed(record, error) from None
            raise
        stored_key, seq = row_key(session.id, record.offset), session.seq
        if value and not self._topology.fits(self._names.history, stored_key, value):
            raise Refusal("too_large", self._topology.too_large(self._names.history, "the stored row", value))
        try:
            session.apply(row, outputs.obsolete)
        except Exception as error:
            self._cache.drop(key)  # It may be half changed, and must be read again once the disk is current.
            await writer.flush()
            raise _failed(record, error) from None

        # Nothing has paused since the session changed, so the row and its outputs land in the same write batch.
        if value:
            writer.put_row(partition, stored_key, value, record.offset)
        for offset in outputs.obsolete:
            writer.put_row(partition, row_key(session.id, offset), None)
        self._send(key, event, outputs, is_traced, applied=session.seq != seq)
        services.metrics.stepped(outputs, charge(session, outputs))
        if snapshot.is_due(session, outputs):
            try:
                writer.put_snapshot(partition, session.id, snapshot.take(session))
            except Exception:  # It only saves work, so the turn stands.
                log.exception("a snapshot could not be taken")

    async def _load(self, partition: int, event: Event) -> Session:
        session_id, store = event.session_id, self._services.store
        session = snapshot.restore(session_id, store.snapshot(partition, session_id))
        rows = list(store.rows(partition, session_id, after=session.offset))
        try:
            return session.load(rows)
        except NewerFormat:
            raise
        except Exception as error:
            if not isinstance(event, TurnEvent) or event.fields.get("op") not in ("replace", "forget"):
                problem = f"a stored row of the session cannot be read ({type(error).__name__})"
                raise Refusal(_INTERNAL, f"{problem}; send op replace or forget") from None
            for offset, _ in store.rows(partition, session_id):
                self._writer.put_row(partition, row_key(session_id, offset), None)
            return Session(session_id)

    def _send(self, key: bytes, event: Event, outputs: Outputs, is_traced: bool, applied: bool) -> None:
        writer, topic = self._writer, self._names.contexts
        if (reply := outputs.reply) is not None:
            value, headers = reply.value, with_trace(reply.headers) if is_traced else reply.headers
            held = dict(headers).get(HOLDS_HEADER) if headers else None
            if held and outputs.result and self._topology.fits(topic, key, value, headers):
                value = as_delta(value, outputs.result.request_json, held)
            if not writer.offer(topic, key, value, headers, reply.partition):
                whole, bare = _refusals(value, self._topology.too_large(topic, "the reply", value), applied)
                writer.send_first(topic, key, [(whole, headers), (bare, headers), (bare, ())], reply.partition)
                outputs.reply, outputs.result = OutgoingReply(bare, reply.partition, (), "error", "too_large"), None
            if isinstance(event, _ANSWERED):
                writer.open.turn_times.append((event.source.at, outputs.variant))
        request = outputs.summary_request
        if request is not None and not writer.offer(self._names.summary_requests, key, request.encode(), with_trace()):
            log.warning("a summary request is too large for its topic, so the summary stays local")
        if outputs.failure is not None:
            log_failure(outputs.failure)
        if outputs.dead_letter is not None:
            _dead_letter(self._services, writer, outputs.dead_letter, is_counted=True)
        if is_traced:
            annotate_step(outputs)


def _failed(record: Record, error: Exception) -> Refusal:
    place = {"partition": record.partition, "offset": record.offset}
    log.error("a session log event could not be applied", exc_info=error, extra=place)
    return Refusal(_INTERNAL, f"the event could not be applied: {type(error).__name__}")


def _refusals(reply: bytes, message: str, applied: bool) -> tuple[bytes, bytes]:
    """Return a `too_large` error that has the reply's place in the session, with its metadata and without."""
    whole = loads(reply)
    error = {"code": "too_large", "message": message, "applied": (whole.get("error") or {}).get("applied", applied)}
    fields = {name: whole[name] for name in _REPLY_ENVELOPE if name in whole} | {"status": "error", "error": error}
    return dumps(fields), dumps({name: value for name, value in fields.items() if name != "metadata"})


def _dead_letter(services: Services, writer: Writer, letter: DeadLetter, is_counted: bool = False) -> None:
    """Write the dead letter, truncated if its topic would not take it whole."""
    topic, key = services.topology.names.dead_letters, letter.session_id.encode() if letter.session_id else None
    partition = None if key else letter.partition % services.topology.partitions[topic]
    if not writer.offer(topic, key, letter.encode(), (), partition):
        reason = letter.reason[:_KEPT_OF_REASON]
        short = DeadLetter.of(letter.topic, letter.original(), letter.code, reason, letter.session_id, truncate=True)
        writer.send_first(topic, key, [(short.encode(), ())], partition)
    if not is_counted:
        services.metrics.dead_letters.add(letter.code)
