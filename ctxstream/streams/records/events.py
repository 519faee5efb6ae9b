"""The session log: a session's turns, finished summaries and expiry ticks in one order, keyed by session.

A turn's Kafka headers travel as the headers of its log record.
"""

import base64
from typing import Any, NamedTuple

import orjson

from ctxstream.streams.records.wire import FORMAT_VERSION, MalformedRecord, Record, load_versioned

_TURN_FIELD = b',"turn":'


class TurnEvent(NamedTuple):
    """A valid turn. `source` is the record on `turns` and `fields` its parsed value."""

    session_id: str
    source: Record
    fields: dict[str, Any]

    @property
    def turn_id(self) -> str:
        return self.fields.get("id") or default_turn_id(self.source)

    def encode(self) -> bytes:
        source = self.source
        envelope = _envelope("turn", source)
        if source.key != self.session_id.encode():
            envelope["key"] = None if source.key is None else base64.b64encode(source.key).decode()
        # The turn goes in last and byte for byte, so that a dead letter can still carry the original.
        return b"".join((orjson.dumps(envelope)[:-1], _TURN_FIELD, source.value or b"{}", b"}"))


class RejectedEvent(NamedTuple):
    """An invalid turn, already dead-lettered. It passes through the log so that its reply keeps its place."""

    session_id: str
    source: Record
    turn_id: str
    code: str
    reason: str
    metadata: Any = None
    reply_partition: int | None = None

    def encode(self) -> bytes:
        details = dict(zip(self._fields[2:], self[2:], strict=True))
        return orjson.dumps(_envelope("rejected", self.source) | details)


class SummaryEvent(NamedTuple):
    """The LLM worker's answer to a request: `text`, or else `reason`, one of a fixed set of short words."""

    session_id: str
    request_id: str
    at: int
    text: str | None = None
    reason: str | None = None

    def encode(self) -> bytes:
        return _encode_flat("summary", self)


class ExpireEvent(NamedTuple):
    """The session looked idle at time `at`. Ignored if its newest row is no longer the one at `newest_offset`."""

    session_id: str
    newest_offset: int
    at: int

    def encode(self) -> bytes:
        return _encode_flat("expire", self)


Event = TurnEvent | RejectedEvent | SummaryEvent | ExpireEvent


def default_turn_id(source: Record) -> str:
    return f"{source.partition}-{source.offset}"


def decode_event(record: Record) -> Event:
    """Read a session log record. Raises `MalformedRecord` or `NewerFormat`."""
    fields = load_versioned(record.value)
    try:
        session_id = (record.key or b"").decode()
        if not session_id:
            raise MalformedRecord("the record has no key")
        match fields["kind"]:
            case "turn":
                value = (record.value or b"").partition(_TURN_FIELD)[2][:-1]
                return TurnEvent(session_id, _source(fields, record, value), dict(fields["turn"]))
            case "rejected":
                details = [fields[name] for name in RejectedEvent._fields[2:]]
                return RejectedEvent(session_id, _source(fields, record, None), *details)
            case "summary":
                text, reason = _optional_text(fields["text"]), _optional_text(fields["reason"])
                return SummaryEvent(session_id, str(fields["request_id"]), int(fields["at"]), text, reason)
            case "expire":
                return ExpireEvent(session_id, int(fields["newest_offset"]), int(fields["at"]))
    except (KeyError, TypeError, ValueError) as error:
        raise MalformedRecord(f"not a session log event: {type(error).__name__}: {error}") from None
    raise MalformedRecord("kind: not a kind of session log event")


def _envelope(kind: str, source: Record) -> dict[str, Any]:
    return {"v": FORMAT_VERSION, "kind": kind, "partition": source.partition, "offset": source.offset, "at": source.at}


def _encode_flat(kind: str, event: SummaryEvent | ExpireEvent) -> bytes:
    return orjson.dumps({"v": FORMAT_VERSION, "kind": kind, **dict(zip(event._fields[1:], event[1:], strict=True))})


def _source(fields: dict[str, Any], record: Record, value: bytes | None) -> Record:
    key = record.key
    if "key" in fields:
        key = None if fields["key"] is None else base64.b64decode(fields["key"])
    return Record(int(fields["partition"]), int(fields["offset"]), int(fields["at"]), key, value, record.headers)


def _optional_text(value: object) -> str | None:
    if value is None or isinstance(value, str):
        return value
    raise TypeError("expected text or null")
