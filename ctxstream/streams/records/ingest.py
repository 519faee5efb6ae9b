"""Validate a record from `turns`, and make it an event of the session log. This does no I/O."""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace
from pydantic import ValidationError

from ctxstream.processors import InvalidMessage
from ctxstream.processors.formats.reading import check
from ctxstream.processors.messages.json_text import JsonError, dumps, loads, nests_deeper
from ctxstream.processors.messages.schema import MAX_ID_LENGTH
from ctxstream.processors.settings.validation import describe
from ctxstream.streams.records.events import RejectedEvent, TurnEvent, default_turn_id, messages_of
from ctxstream.streams.records.turn import MAX_NESTING, MAX_TURN_BYTES, MAX_TURN_MESSAGES, Turn, is_plain_turn
from ctxstream.streams.records.wire import DeadLetter, Record, Refusal

_FRAME_BYTES = 5
"""Schema Registry puts a zero byte and a four-byte schema id in front of the payload."""
_MAX_ENVELOPE_BYTES = 2**20
_SURROGATE = re.compile("[\ud800-\udfff]")


class Ingested(NamedTuple):
    event: TurnEvent | RejectedEvent | None
    """It is None only if the record names no session."""
    dead_letter: DeadLetter | None = None


def ingest(record: Record, topic: str = "turns", reply_partitions: int | None = None) -> Ingested:
    """Check one record. `reply_partitions` is the number of partitions of `contexts`, if there is such a topic."""
    plain = unframed(record)
    try:
        fields = _validate(plain)
        if (partition := fields.get("reply_partition")) is not None and not _is_partition(partition, reply_partitions):
            raise Refusal("invalid_turn", f"reply_partition: the contexts topic has no partition {partition}")
        if not (session_id := fields.get("session_id") or _key_as_id(plain.key)):
            reason = f"session_id: missing, and the record's key is not 1 to {MAX_ID_LENGTH} characters of UTF-8"
            raise Refusal("invalid_turn", reason)
    except Refusal as refusal:
        return _reject(record, topic, refusal, reply_partitions)
    return Ingested(TurnEvent(session_id, plain, fields))


def unframed(record: Record) -> Record:
    """Remove Schema Registry's framing. No registry is asked, so only JSON can be unwrapped."""
    if not (value := record.value) or value[0]:
        return record
    key, payload = record.key, value[_FRAME_BYTES:]
    with suppress(JsonError):
        if key and not key[0] and isinstance(text := loads(key[_FRAME_BYTES:]), str):
            key = text.encode()
    return replace(record, key=key, value=payload if payload.lstrip().startswith(b"{") else value)


def _validate(record: Record) -> dict[str, Any]:
    if not (value := record.value):
        raise Refusal("invalid_turn", "the record has no value")
    if len(value) > MAX_TURN_BYTES:
        raise Refusal("too_large", f"the turn has {len(value)} bytes; the limit is {MAX_TURN_BYTES}")
    if _envelope_bytes(record) > _MAX_ENVELOPE_BYTES:
        raise Refusal("too_large", f"headers: with the key, more than {_MAX_ENVELOPE_BYTES} bytes")
    try:
        fields: dict[str, Any] = loads(value)
    except JsonError as error:
        raise _explain_bad_json(value, error) from None
    if not is_plain_turn(fields):
        _check_fields(fields)
    if "\ufffd" in f"{fields.get('session_id', '')}{fields.get('id', '')}{fields.get('owner', '')}":
        # In text a lone surrogate becomes U+FFFD. In a name, that could make two sessions or owners one.
        as_sent = _salvage(value)
        for name in ("session_id", "id", "owner"):
            if _SURROGATE.search(str(as_sent.get(name))):
                raise Refusal("invalid_turn", f"{name}: holds a lone surrogate, which is not valid Unicode")
    return fields


def _check_fields(fields: Any) -> None:
    if not isinstance(fields, dict):
        raise Refusal("invalid_turn", "a turn must be a JSON object")
    if isinstance(messages := fields.get("messages"), list) and len(messages) > MAX_TURN_MESSAGES:
        raise Refusal("too_large", f"messages: {len(messages)} in one turn; the limit is {MAX_TURN_MESSAGES}")
    for name, value in fields.items():
        if nests_deeper(value, MAX_NESTING - 1):
            raise Refusal("too_large", f"{name[:100]}: nested deeper than {MAX_NESTING}")
    try:
        turn = Turn.model_validate(fields)
        for index, (message, format) in enumerate(messages_of(fields)):
            check(message, format, "message" if turn.message is not None else f"messages.{index}")
    except ValidationError as error:
        raise Refusal("invalid_turn", "; ".join(describe(error, Turn)[:3])) from None
    except InvalidMessage as error:
        raise Refusal("invalid_turn", str(error)) from None


def _envelope_bytes(record: Record) -> int:
    size = len(record.key or b"")
    for name, value in record.headers:
        size += len(name) + len(value or b"") + 8
    return size


def _explain_bad_json(value: bytes, error: JsonError) -> Refusal:
    if not value[0] and len(value) >= _FRAME_BYTES:
        return Refusal(
            "invalid_turn",
            f"the value has Schema Registry's framing (schema id {int.from_bytes(value[1:_FRAME_BYTES])}), but no JSON "
            "object inside it: Avro and Protobuf are not read, so send JSON, with or without the framing",
        )
    if error.too_deep:
        return Refusal("too_large", f"the turn is nested deeper than {MAX_NESTING}")
    return Refusal("invalid_turn", f"not valid JSON: {error}")


def _salvage(value: bytes | None) -> dict[str, Any]:
    """Parse a bad turn leniently, so that its sender can still be answered."""
    try:
        fields = json.loads((value or b"").decode("utf-8-sig", "surrogateescape"), strict=False)
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}


def _reject(record: Record, topic: str, refusal: Refusal, reply_partitions: int | None) -> Ingested:
    plain = unframed(record)
    fields = _salvage(plain.value)
    session_id = _as_id(fields.get("session_id")) or _key_as_id(plain.key)
    letter = DeadLetter.of(topic, record, refusal.code, refusal.reason, session_id)
    if session_id is None:
        return Ingested(None, letter)
    partition = fields.get("reply_partition")
    event = RejectedEvent(
        session_id,
        replace(record, headers=()) if _envelope_bytes(record) > _MAX_ENVELOPE_BYTES else record,
        _as_id(fields.get("id")) or default_turn_id(record),
        refusal.code,
        refusal.reason,
        _echoable(fields.get("metadata")),
        partition if _is_partition(partition, reply_partitions) else None,
    )
    return Ingested(event, letter)


def _is_partition(value: object, count: int | None) -> bool:
    return type(value) is int and 0 <= value < (2**31 if count is None else count)


def _echoable(metadata: Any) -> Any:
    with suppress(JsonError):
        if not nests_deeper(metadata, MAX_NESTING - 1) and len(dumps(metadata, mend=False)) <= MAX_TURN_BYTES:
            return metadata
    return None


def _key_as_id(key: bytes | None) -> str | None:
    return _as_id(key.decode(errors="surrogateescape")) if key else None


def _as_id(value: object) -> str | None:
    text = value if isinstance(value, str) else ""
    return text if 0 < len(text) <= MAX_ID_LENGTH and not _SURROGATE.search(text) else None
