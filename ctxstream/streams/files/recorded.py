"""A line of an export: a Kafka record with its position and time, so that the file replays as the topic would."""

import base64
from typing import Any, NamedTuple

import orjson

from ctxstream.streams.records.wire import Record

TURNS, SESSION_LOG = "turns", "session-log"


class Recorded(NamedTuple):
    topic: str
    """`turns` or `session-log`."""
    record: Record
    line: int = 0
    warm_up: bool = False
    """It lay before the exported range, and only brings its session up to date."""

    def encode(self) -> bytes:
        record = self.record
        headers = [(name, _spell(value)) for name, value in record.headers]
        position = {"recorded": self.topic, "partition": record.partition, "offset": record.offset, "at": record.at}
        if self.warm_up:
            position["warm_up"] = True
        return orjson.dumps(position | {"key": _spell(record.key), "value": _spell(record.value), "headers": headers})

    @classmethod
    def parse(cls, fields: dict[str, Any], line: int) -> "Recorded":
        """Raises `KeyError`, `TypeError` or `ValueError`."""
        headers = [(str(name), _unspell(value)) for name, value in fields.get("headers", ())]
        partition, offset, at = (int(fields[name]) for name in ("partition", "offset", "at"))
        record = Record(partition, offset, at, _unspell(fields["key"]), _unspell(fields["value"]), headers)
        return cls(fields["recorded"], record, line, fields.get("warm_up") is True)


def is_recorded(fields: dict[str, Any]) -> bool:
    return fields.get("recorded") in (TURNS, SESSION_LOG) and "messages" not in fields


def _spell(data: bytes | None) -> Any:
    try:
        return None if data is None else data.decode()
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(data or b"").decode()}


def _unspell(value: Any) -> bytes | None:
    if value is None:
        return None
    return value.encode() if isinstance(value, str) else base64.b64decode(value["base64"])
