"""A line of an export is a Kafka record with its position and time, so that the file replays as the topic would."""

import base64
from typing import Any, NamedTuple

from ctxstream.processors.errors import CtxstreamError
from ctxstream.processors.messages.json_text import dumps
from ctxstream.replay.files.entries import FileEntry
from ctxstream.streams.records.wire import Record

TURNS, SESSION_LOG = "turns", "session-log"


class Recorded(NamedTuple):
    topic: str
    """The topic is `turns` or `session-log`."""
    record: Record
    line: int = 0
    warm_up: bool = False
    """Such a record lay before the exported range, and only brings its session up to date."""

    def encode(self) -> bytes:
        """Write one line of JSON. Bytes that are not UTF-8 are written in base64."""
        record = self.record
        headers = [(name, _to_json(value)) for name, value in record.headers]
        position = {"recorded": self.topic, "partition": record.partition, "offset": record.offset, "at": record.at}
        if self.warm_up:
            position["warm_up"] = True
        return dumps(position | {"key": _to_json(record.key), "value": _to_json(record.value), "headers": headers})

    @classmethod
    def parse(cls, entry: FileEntry) -> "Recorded":
        fields = entry.fields
        try:
            headers = [(str(name), _from_json(value)) for name, value in fields.get("headers", ())]
            partition, offset, at = (int(fields[name]) for name in ("partition", "offset", "at"))
            record = Record(partition, offset, at, _from_json(fields["key"]), _from_json(fields["value"]), headers)
        except (KeyError, TypeError, ValueError) as error:
            raise CtxstreamError(f"{entry.place}: not an exported record: {type(error).__name__}: {error}") from None
        return cls(fields["recorded"], record, entry.line, fields.get("warm_up") is True)


def is_recorded(fields: dict[str, Any]) -> bool:
    return fields.get("recorded") in (TURNS, SESSION_LOG) and "messages" not in fields


def _to_json(data: bytes | None) -> Any:
    try:
        return None if data is None else data.decode()
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(data or b"").decode()}


def _from_json(value: Any) -> bytes | None:
    if value is None:
        return None
    return value.encode() if isinstance(value, str) else base64.b64decode(value["base64"])
