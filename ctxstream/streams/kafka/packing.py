"""Quicker stand-ins for parts of aiokafka's protocol code. They read and write the same messages."""

import struct
import sys
from collections.abc import Sequence
from functools import partial
from io import BytesIO
from itertools import takewhile
from typing import Any

from aiokafka.protocol.fetch import FetchRequest
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.protocol.types import Array, Bytes, Int8, Int16, Int32, Int64, Schema
from aiokafka.record import default_records

from ctxstream.streams.system.textfile import zstd

_INTEGERS = {Int8: "b", Int16: "h", Int32: "i", Int64: "q"}
_LENGTH = struct.Struct(">i")
_ZSTD_LEVEL = 2
"""Against aiokafka's 3, it takes about a fifth less CPU for a twentieth more bytes."""


def speed_up_protocol() -> None:
    """Only for commands: it affects the whole process."""
    for request in (*FetchRequest._CLASSES, *ProduceRequest._CLASSES):
        for kind in (request, request.RESPONSE_TYPE):
            kind.SCHEMA = packed(kind.SCHEMA)
    # aiokafka starts a new compressor for each batch.
    compress = partial(zstd.ZstdCompressor(_ZSTD_LEVEL).compress, mode=zstd.ZstdCompressor.FLUSH_FRAME)
    sys.modules[default_records.DefaultRecordBatchBuilder.__module__].zstd_encode = compress  # type: ignore[attr-defined]


def packed(field: Any) -> Any:
    """The same field with fewer calls: aiokafka makes four for each integer."""
    if isinstance(field, Array):
        return _PackedArray(field)
    return _PackedSchema(field) if isinstance(field, Schema) else _PackedBytes if field is Bytes else field


class _PackedSchema(Schema):  # type: ignore[misc]
    def __init__(self, schema: Schema) -> None:
        self.names, self.fields = schema.names, tuple(map(packed, schema.fields))
        codes = [_INTEGERS[field] for field in takewhile(_INTEGERS.__contains__, self.fields)]
        self._integers, self._count = struct.Struct(f">{''.join(codes)}"), len(codes)
        self._rest = self.fields[len(codes) :]

    def encode(self, item: Sequence[Any]) -> bytes:
        if not self._rest:
            return self._integers.pack(*item)
        parts = [self._integers.pack(*item[: self._count])]
        for index, field in enumerate(self._rest, self._count):
            parts.append(field.encode(item[index]))
        return b"".join(parts)

    def decode(self, data: BytesIO) -> tuple[Any, ...]:
        values = self._integers.unpack(data.read(self._integers.size))
        for field in self._rest:
            values += (field.decode(data),)
        return values


class _PackedArray(Array):  # type: ignore[misc]
    def __init__(self, array: Array) -> None:
        self.array_of = packed(array.array_of)

    def encode(self, items: Sequence[Any] | None) -> bytes:
        if items is None:
            return _LENGTH.pack(-1)
        return b"".join([_LENGTH.pack(len(items)), *map(self.array_of.encode, items)])

    def decode(self, data: BytesIO) -> list[Any] | None:
        [length] = _LENGTH.unpack(data.read(_LENGTH.size))
        return None if length < 0 else list(map(self.array_of.decode, [data] * length))


class _PackedBytes(Bytes):  # type: ignore[misc]
    @classmethod
    def decode(cls, data: BytesIO) -> bytes | None:
        [length] = _LENGTH.unpack(data.read(_LENGTH.size))
        if length < 0:
            return None
        if len(value := data.read(length)) < length:
            raise ValueError("the response ends in the middle of a field")
        return value
