"""One turn there and its reply back."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import orjson

from ctxstream.processors.messages.json_text import dumps
from ctxstream.processors.messages.schema import MAX_ID_LENGTH
from ctxstream.processors.messages.sdk_objects import for_sdk
from ctxstream.streams.client.errors import InvalidTurn, ReplyTimeout, TooLarge, raise_for_error
from ctxstream.streams.client.held import DEFAULT_DELTA_BYTES, HeldRequests
from ctxstream.streams.client.inbox import Inbox, open_inbox
from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.kafka.errors import RecordTooLarge
from ctxstream.streams.kafka.names import Names
from ctxstream.streams.kafka.topics import partition_counts
from ctxstream.streams.kafka.writing import TopicWriter, open_writer
from ctxstream.streams.observability.tracing import sending, with_trace
from ctxstream.streams.records.delta import HOLDS_HEADER
from ctxstream.streams.records.reply import Reply
from ctxstream.streams.records.turn import MAX_TURN_BYTES
from ctxstream.streams.records.wire import Headers


@dataclass
class Link:
    """A client's open connections."""

    service: ServiceConfig
    writer: TopicWriter
    inbox: Inbox
    reply_partition: int
    held: HeldRequests

    async def ask(self, turn: Mapping[str, Any], headers: Headers, timeout: float, spent: float = 0) -> Reply:
        """Raises `TurnError` for an error reply. `spent` is how much of the time-out went on connecting."""
        key, value = _encode({**turn, "reply_partition": self.reply_partition})
        with sending(self.writer.topic, turn["session_id"], str(turn["id"]), headers):
            return await self._exchange(turn, key, value, with_trace(headers), timeout, spent)

    async def _exchange(
        self, turn: Mapping[str, Any], key: bytes, value: bytes, headers: Headers, timeout: float, spent: float
    ) -> Reply:
        call_headers, reply = self.inbox.expect()
        if turn.get("op") == "forget":
            self.held.drop(turn["session_id"])
        if named := self.held.get(turn["session_id"]):
            call_headers = [*call_headers, (HOLDS_HEADER, named.header)]
        writing = asyncio.create_task(self._write(key, value, [*headers, *call_headers], reply))
        try:
            async with asyncio.timeout(timeout and timeout - spent):
                fields = self.held.read(await reply, named)
                for_sdk(fields.get("request") or {})
                return raise_for_error(Reply.model_validate(fields))
        except TimeoutError:
            raise self._timeout(turn, timeout, written=writing.done()) from None
        finally:
            writing.cancel()

    async def _write(self, key: bytes, value: bytes, headers: Headers, reply: asyncio.Future[bytes]) -> None:
        """Writing again is safe, because the turn has an id."""
        try:
            await self.writer.deliver(key, value, headers)
        except Exception as error:
            if not reply.done():
                reply.set_exception(TooLarge(str(error)) if isinstance(error, RecordTooLarge) else error)

    def _timeout(self, turn: Mapping[str, Any], seconds: float, written: bool) -> ReplyTimeout:
        cause = (
            f"it is on {Names.of(self.service).turns}; is `ctxstream process` running?"
            if written
            else f"Kafka at {self.service.brokers} has not acknowledged it"
        )
        return ReplyTimeout(f"no reply to turn {turn['id']} in {seconds:g} s: {cause}", turn["session_id"], turn["id"])


@asynccontextmanager
async def open_link(
    service: ServiceConfig, reply_partition: int | None, delta_bytes: int = DEFAULT_DELTA_BYTES
) -> AsyncIterator[Link]:
    """Connect. Replies come on `reply_partition`, by default one at random."""
    names = Names.of(service)
    counts = await partition_counts(service, names.turns, names.contexts)
    if reply_partition is None:
        # Not `random`: forked or seeded backends would all choose alike.
        reply_partition = secrets.randbelow(counts[names.contexts])
    async with open_writer(service, names.turns) as writer, open_inbox(service, [reply_partition]) as inbox:
        yield Link(service, writer, inbox, reply_partition, HeldRequests(delta_bytes))


def _encode(turn: Mapping[str, Any]) -> tuple[bytes, bytes]:
    """Refuses what the worker could not answer, or Kafka not carry."""
    session_id = turn["session_id"]
    if not isinstance(session_id, str) or not 0 < len(session_id) <= MAX_ID_LENGTH:
        raise InvalidTurn(f"session_id: must be a string of 1 to {MAX_ID_LENGTH} characters")
    try:
        value = dumps(turn)
    except orjson.JSONEncodeError as error:
        raise InvalidTurn(f"the turn cannot be written as JSON: {error}") from None
    if len(value) > MAX_TURN_BYTES:
        raise TooLarge(f"the turn has {len(value)} bytes; the limit is {MAX_TURN_BYTES}")
    return session_id.encode(), value
