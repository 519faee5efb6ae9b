"""These tell which records are erased. Kafka keeps a forgotten session's text for days, so readers ask first."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import ValidationError

from ctxstream.processors.messages.json_text import JsonError, loads
from ctxstream.streams.admin.cluster import open_cluster
from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.kafka.errors import TopicError
from ctxstream.streams.kafka.layout import HOUR_MS
from ctxstream.streams.kafka.reader import read_topic
from ctxstream.streams.records.events import (
    ExpireEvent,
    ForgetRequest,
    SummaryEvent,
    TurnEvent,
    decode_summary_record,
    may_forget,
)
from ctxstream.streams.records.ingest import ingest, unframed
from ctxstream.streams.records.reply import Reply
from ctxstream.streams.records.wire import DeadLetter, MalformedRecord, Record
from ctxstream.streams.storage.codec import decode_event, peek
from ctxstream.streams.storage.rows import Status, parse_row_key
from ctxstream.streams.system.terminal import warn

_CLOCK_SKEW_MS = HOUR_MS


class _Forget(NamedTuple):
    at: int
    place: tuple[int, int] | None = None
    """This orders the records of one millisecond. It is a turn's partition and offset, or 0 and a reply's `seq`."""

    def follows(self, at: int, place: tuple[int, int]) -> bool:
        if at == self.at and self.place and self.place[0] == place[0]:
            return place < self.place
        return at <= self.at


class Erased:
    """This tells which records of `turns`, the session log and `dead-letters` a `forget` has followed."""

    def __init__(self) -> None:
        self._latest: dict[str, _Forget] = {}

    @classmethod
    async def read(cls, service: ServiceConfig, since: int | None = None) -> "Erased":
        """This needs the operator's rights. The result holds for the records from the time `since` on."""
        erased = cls()
        for source in (_confirmed, _marked, _queued):
            with suppress(TopicError):  # No worker has run under this prefix yet.
                async for session_id, forget in source(service, since and since - _CLOCK_SKEW_MS):
                    _note(erased._latest, session_id, forget)
        return erased

    def note(self, session_id: str, status: Status) -> None:
        """Learn from a row that was written after `read`."""
        if at := _forgotten_at(status):
            _note(self._latest, session_id, _Forget(at))

    def holds(self, session_id: str, record: Record, from_log: bool = False) -> bool:
        """Say whether this record of `turns` or the session log is erased. Later ones under the same id are not."""
        if (forget := self._latest.get(session_id)) is None:
            return False
        if from_log:
            try:
                event = decode_event(record)
            except MalformedRecord:
                return True
            if isinstance(event, SummaryEvent):
                return True  # A summary of the erased text may arrive at any time after the `forget`.
            if isinstance(event, ExpireEvent):
                return event.at <= forget.at
            record = event.source
        return forget.follows(record.at, (record.partition, record.offset))


async def erased_replies(service: ServiceConfig) -> Callable[[Record], bool]:
    """Return a test of whether a reply that is on `contexts` now is erased. A backend's rights are enough for this."""
    latest: dict[str, _Forget] = {}
    async for record in read_topic(service, service.names.contexts):
        if b'"forgotten":true' in (record.value or b"") and (done := reply_in(record)) and done.forgotten:
            _note(latest, done.session_id, _Forget(record.at, (0, done.seq)))
    oldest = int(time.time() * 1000 - service.kafka.retention_hours.contexts * HOUR_MS)

    def is_erased(record: Record) -> bool:
        if record.at < oldest:  # It has outlived the retention, and another partition may have dropped its `forget`.
            return True
        forget = latest.get((record.key or b"").decode(errors="replace"))
        return forget is not None and forget.follows(record.at, (0, reply.seq if (reply := reply_in(record)) else 0))

    return is_erased


async def read_letters(service: ServiceConfig) -> AsyncIterator[DeadLetter]:
    """Yield the dead letters that are not erased. Each comes once, although a crash may have written it twice."""
    names, seen, erased = service.names, set(), None
    async for record in read_topic(service, names.dead_letters):
        try:
            letter = DeadLetter.model_validate_json(record.value or b"")
        except ValidationError:
            warn(f"record {record.partition}:{record.offset} is not a dead letter")
            continue
        erased = erased or await Erased.read(service)
        place = (letter.topic, letter.partition, letter.offset, letter.at)
        from_log = letter.topic != names.turns
        if place not in seen and not erased.holds(letter.session_id or "", letter.original(), from_log):
            seen.add(place)
            yield letter


def turn_in(letter: DeadLetter) -> dict[str, Any]:
    """Return the fields of the letter's turn, or none if it is not a JSON object."""
    try:
        fields = loads(unframed(letter.original()).value or b"")
    except JsonError:
        return {}
    return fields if isinstance(fields, dict) else {}


async def being_forgotten(service: ServiceConfig) -> set[str]:
    """Return the sessions with a `forget` that no worker has taken yet."""
    return {session_id async for session_id, _ in _queued(service, None)}


async def _confirmed(service: ServiceConfig, since: int | None) -> AsyncIterator[tuple[str, _Forget]]:
    """A worker tells the LLM workers of each `forget` that it applies, whether or not any are running."""
    async for record in read_topic(service, service.names.summary_requests, since=since):
        with suppress(MalformedRecord):
            request = decode_summary_record(record.value) if b'"forget"' in (record.value or b"") else None
            if isinstance(request, ForgetRequest):
                yield request.session_id, _Forget(request.at, request.source)


async def _marked(service: ServiceConfig, since: int | None) -> AsyncIterator[tuple[str, _Forget]]:
    """A session's rows say when it was last forgotten, and by default they last longer than any text."""
    async for record in read_topic(service, service.names.history, since=since):
        with suppress(MalformedRecord):
            if record.value and (key := parse_row_key(record.key)) and (at := _forgotten_at(peek(record.value))):
                yield key[0], _Forget(at)


def _forgotten_at(status: Status) -> int | None:
    return status.active_at if status.ended == "forgotten" else status.erased_at


async def _queued(service: ServiceConfig, since: int | None) -> AsyncIterator[tuple[str, _Forget]]:
    """A `forget` that no worker has taken yet is assumed to succeed, so that nothing is resent behind it."""
    topic = service.names.turns
    async with open_cluster(service) as cluster:
        starts = {partition: commit.offset for partition, commit in (await cluster.committed(topic)).items()}
    async for record in read_topic(service, topic, starts=starts):
        event = ingest(record).event if may_forget(record) else None
        if isinstance(event, TurnEvent) and event.fields.get("op") == "forget":
            yield event.session_id, _Forget(record.at, (record.partition, record.offset))


def _note(latest: dict[str, _Forget], session: str, forget: _Forget) -> None:
    known = latest.get(session)
    if known is None or forget.at > known.at or (forget.place and not known.follows(forget.at, forget.place)):
        latest[session] = forget


def reply_in(record: Record) -> Reply | None:
    try:
        return Reply.model_validate_json(record.value or b"")
    except ValidationError:
        return None
