"""Schema Registry's framing: a zero byte and a four-byte schema id in front of the payload."""

from contextlib import suppress

import orjson
from msgspec.structs import replace

from ctxstream.streams.records.refusal import Refusal
from ctxstream.streams.records.wire import Record

_FRAME_BYTES = 5


def unframed(record: Record) -> Record:
    """The record as a plain producer would have written it. No registry is asked, so only JSON can be unwrapped."""
    payload = _payload(record.value)
    if payload is None:
        return record
    key = record.key
    with suppress(orjson.JSONDecodeError):
        if (framed_key := _payload(key)) and isinstance(text := orjson.loads(framed_key), str):
            key = text.encode()
    return replace(record, key=key, value=payload if payload.lstrip().startswith(b"{") else record.value)


def refuse_framed(value: bytes) -> None:
    """Raise `Refusal` for a value that `unframed` left in its frame."""
    if _payload(value) is not None:
        raise Refusal(
            "invalid_turn",
            f"the value has Schema Registry's framing (schema id {int.from_bytes(value[1:_FRAME_BYTES])}), but no JSON "
            "object inside it: Avro and Protobuf are not read, so send JSON, with or without the framing",
        )


def _payload(data: bytes | None) -> bytes | None:
    return data[_FRAME_BYTES:] if data and data[0] == 0 and len(data) >= _FRAME_BYTES else None
