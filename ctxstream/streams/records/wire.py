"""All topics share these: the format number, a record, its dead letter, the errors, and the ids of callers."""

import base64
from collections.abc import Sequence
from typing import Any, Self

from msgspec import Struct
from pydantic import BaseModel, ConfigDict

from ctxstream.processors import CtxstreamError, ProcessorError
from ctxstream.processors.messages.json_text import JsonError, loads

FORMAT = 3
"""Every internal record is written with this number as `v`. All formats up to it are read."""
MAX_RECORD_BYTES = 32 * 2**20
"""No record on a topic other than `turns` is larger than this before compression."""

Headers = Sequence[tuple[str, bytes | None]]
DEAD_LETTERED = ("invalid_turn", "too_large", "processor_failed", "internal_error")
"""Turns with these errors are dead-lettered. A backend is expected to meet the other codes and carry on."""
ERROR_CODES = (*DEAD_LETTERED, "history_gap", "conflict", "superseded", "cannot_fit", "aborted")
MALFORMED = "malformed_record"
"""This code marks a record on an internal topic that ctxstream did not write."""
SCOPED = "gateway:"
"""This starts the id of every session that the gateway names. No caller can name such an id."""
_MAX_KEPT_BYTES = MAX_RECORD_BYTES // 2  # Base64 adds a third.


class Record(Struct, frozen=True):
    """This is a Kafka record as it was read. `at` is its time in epoch milliseconds."""

    partition: int
    offset: int
    at: int
    key: bytes | None
    value: bytes | None
    headers: Headers = ()

    @classmethod
    def of(cls, read: Any) -> Self:
        """Convert aiokafka's `ConsumerRecord`."""
        return cls(read.partition, read.offset, read.timestamp, read.key, read.value, read.headers)


class MalformedRecord(CtxstreamError):
    """An internal topic holds something that ctxstream did not write. It is dead-lettered."""


class NewerFormat(CtxstreamError):
    """A later release wrote this. Skipping it would lose data, so the reader stops."""


class Refusal(Exception):
    """A turn is refused with this error code and reason. The session stays as it was."""

    def __init__(self, code: str, reason: str, failure: ProcessorError | None = None) -> None:
        super().__init__(reason)
        self.code, self.reason, self.failure = code, reason, failure


def load_versioned(value: bytes | None) -> dict[str, Any]:
    """Parse an internal record. Raises `MalformedRecord` or `NewerFormat`."""
    try:
        fields = loads(value or b"")
    except JsonError as error:
        raise MalformedRecord(f"not JSON: {error}") from None
    if not isinstance(fields, dict) or not isinstance(fields.get("v"), int):
        raise MalformedRecord("v: the format version is missing")
    if fields["v"] > FORMAT:
        raise NewerFormat(f"found a record of format {fields['v']}, but this release reads {FORMAT}: upgrade")
    return fields


class Tolerant(BaseModel):
    """Later releases add fields, so unknown ones are ignored."""

    model_config = ConfigDict(frozen=True, extra="ignore", use_attribute_docstrings=True)


class Versioned(Tolerant):
    v: int = FORMAT

    def encode(self) -> bytes:
        return self.model_dump_json().encode()


class DeadLetter(Versioned):
    """A record that could not be used, with the reason. `key`, `value` and header values are in base64."""

    code: str
    reason: str
    session_id: str | None
    topic: str
    partition: int
    offset: int
    at: int
    key: str | None
    value: str | None
    headers: list[tuple[str, str | None]]
    truncated: bool = False
    """The record was too large to keep. It is still at its position in `topic`."""

    @classmethod
    def of(
        cls, topic: str, record: Record, code: str, reason: str, session_id: str | None = None, truncate: bool = False
    ) -> Self:
        """Make the letter for a record of `topic`. With `truncate`, or if it is too large, only its start is kept."""
        parts = [record.key, record.value, *(name.encode() + (value or b"") for name, value in record.headers)]
        truncated = truncate or sum(len(part or b"") + 16 for part in parts) > _MAX_KEPT_BYTES
        kept = slice(1024 if truncated else None)
        return cls(
            code=code,
            reason=reason,
            session_id=session_id,
            topic=topic,
            partition=record.partition,
            offset=record.offset,
            at=record.at,
            key=_encode(record.key and record.key[kept]),
            value=_encode(record.value and record.value[kept]),
            headers=[] if truncated else [(name, _encode(value)) for name, value in record.headers],
            truncated=truncated,
        )

    def original(self) -> Record:
        headers = [(name, _decode(value)) for name, value in self.headers]
        return Record(self.partition, self.offset, self.at, _decode(self.key), _decode(self.value), headers)


def _encode(data: bytes | None) -> str | None:
    return None if data is None else base64.b64encode(data).decode()


def _decode(text: str | None) -> bytes | None:
    return None if text is None else base64.b64decode(text)


def scope_of(caller: str | None) -> str:
    """Return what the gateway puts before the ids that this caller gives. None stands for a gateway with no tokens."""
    return "" if caller is None else f"{SCOPED}token:{caller}:"


def proxied_id(caller: str | None, digest: str) -> str:
    return f"{SCOPED}proxy:{digest}" if caller is None else f"{SCOPED}proxy:{caller}:{digest}"


def caller_of(session_id: str) -> str | None:
    """Return the name of a session's token. One that came over Kafka, or through a proxy before 0.3.0, has none."""
    match session_id.split(":", 3):
        case ["gateway", "token" | "proxy", caller, _]:
            return caller
    return None
