"""What travels between a client and the workers: a turn as JSON, and its reply, whole or as a delta."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager
from typing import Any

from cachetools import LRUCache

from ctxstream.processors.messages.json_text import JsonError, checked_dumps, dumps, loads
from ctxstream.processors.messages.schema import MAX_ID_LENGTH
from ctxstream.streams.client.errors import ClientClosed, InvalidTurn, TooLarge
from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.kafka.connection import RETRY_SECONDS
from ctxstream.streams.kafka.errors import BrokerUnreachable
from ctxstream.streams.kafka.names import Names
from ctxstream.streams.kafka.reader import TopicReader, open_reader
from ctxstream.streams.records.reply import REQUEST_KEY, HeldRequest
from ctxstream.streams.records.turn import MAX_TURN_BYTES
from ctxstream.streams.records.wire import Headers

CALL_HEADER = "ctxstream-call"
_WORTH_HOLDING = 16 * 2**10


def with_id(turn: Mapping[str, Any]) -> Mapping[str, Any]:
    """Give the turn an id if it has none, so that it is applied once however often it is written."""
    return {**turn, "id": uuid.uuid4().hex} if turn.get("id") is None else turn


def encode_turn(turn: Mapping[str, Any]) -> bytes:
    """Write the turn as JSON. Raises `TurnError` for one that a worker could not answer, or Kafka not carry."""
    session_id = turn["session_id"]
    if not isinstance(session_id, str) or not 0 < len(session_id) <= MAX_ID_LENGTH:
        raise InvalidTurn(f"session_id: must be a string of 1 to {MAX_ID_LENGTH} characters")
    try:
        value = checked_dumps(turn)
    except JsonError as error:
        raise InvalidTurn(f"the turn cannot be written as JSON: {error}") from None
    if len(value) > MAX_TURN_BYTES:
        raise TooLarge(f"the turn has {len(value)} bytes; the limit is {MAX_TURN_BYTES}")
    return value


class Inbox:
    """Each reply goes to the call that waits for it, which is found by a header that the worker passes on.

    So other backends' replies are never parsed, and a late copy of an earlier answer to the same turn id (such as the
    `history_gap` before a backfill) cannot be taken for this one.
    """

    def __init__(self) -> None:
        self._waiting: dict[bytes | None, asyncio.Future[bytes]] = {}

    def expect(self) -> tuple[Headers, asyncio.Future[bytes]]:
        """Return the headers to send a turn with, and its reply to come. Cancel that to stop waiting."""
        call = uuid.uuid4().hex.encode()
        reply = self._waiting[call] = asyncio.get_running_loop().create_future()
        reply.add_done_callback(lambda _: self._forget(call))
        return [(CALL_HEADER, call)], reply

    async def deliver(self, reader: TopicReader) -> None:
        """Read replies until cancelled. A failure other than an outage goes to the waiting calls."""
        while True:
            try:
                records = await reader.poll(timeout_ms=60_000)
            except Exception as error:
                if not isinstance(error, BrokerUnreachable):
                    self.fail_all(error)
                await asyncio.sleep(RETRY_SECONDS)
                continue
            for record in records:
                reply = self._waiting.get(dict(record.headers).get(CALL_HEADER))
                if reply and not reply.done():
                    reply.set_result(record.value or b"")

    def fail_all(self, error: Exception) -> None:
        """Raise this in every waiting call."""
        for reply in self._waiting.values():
            if not reply.done():
                reply.set_exception(error)

    def _forget(self, call: bytes) -> None:
        reply = self._waiting.pop(call)
        if not reply.cancelled():
            reply.exception()  # Its caller may have left with an error of its own; asyncio need not log this one.


@asynccontextmanager
async def open_inbox(service: ServiceConfig, partitions: Collection[int] | None = None) -> AsyncIterator[Inbox]:
    """Receive the replies written from now on to these partitions, by default all."""
    async with open_reader(service, Names.of(service).contexts, partitions) as reader:
        await reader.seek_to_end()
        inbox = Inbox()
        delivery = asyncio.create_task(inbox.deliver(reader))
        try:
            yield inbox
        finally:
            delivery.cancel()
            inbox.fail_all(ClientClosed("the client was closed before the reply came"))
            await asyncio.wait([delivery])


class HeldRequests:
    """The last request of each recent session is kept, up to `most_bytes` in all, so the next can come as a delta."""

    def __init__(self, most_bytes: int) -> None:
        self._requests = LRUCache[str, HeldRequest](most_bytes, lambda held: len(held.json))

    def get(self, session_id: str) -> HeldRequest | None:
        """Return the request to name in the session's next turn."""
        return self._requests.get(session_id)

    def drop(self, session_id: str) -> None:
        self._requests.pop(session_id, None)

    def read(self, reply: bytes, named: HeldRequest | None) -> dict[str, Any]:
        """Return the reply's fields, with its whole request. `named` is the request that its turn named."""
        fields: dict[str, Any] = loads(reply)
        if fields["status"] == "ok":
            self.drop(fields["session_id"])
        if named and "delta" in fields:
            held = named.updated(fields.pop("delta"))
            fields["request"] = loads(held.json)
            if len(held.json) <= self._requests.maxsize:
                self._requests[fields["session_id"]] = held
        elif "request" in fields and _WORTH_HOLDING <= len(reply) <= self._requests.maxsize:
            self._requests[fields["session_id"]] = HeldRequest.of(_request_in(reply, fields))
        return fields


def _request_in(reply: bytes, fields: dict[str, Any]) -> bytes:
    # The sender's own `metadata` comes first, and may have keys of the same name.
    earlier = dumps(fields | {"request": None}).count(REQUEST_KEY) - 1
    return reply.split(REQUEST_KEY, earlier + 1)[-1][:-1]
