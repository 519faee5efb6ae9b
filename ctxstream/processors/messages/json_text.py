"""Read and write JSON with integers of any length. On its own, orjson rounds or refuses those beyond 64 bits."""

import json
from contextlib import suppress
from typing import Any

import orjson

_DIGITS_AS_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_LONG_NUMBER = b"0" * 19


def loads(text: bytes | str) -> Any:
    """Raises `orjson.JSONDecodeError`."""
    value = orjson.loads(text)
    if _LONG_NUMBER in (text.encode() if isinstance(text, str) else text).translate(_DIGITS_AS_ZERO):
        with suppress(RecursionError):  # Too deep to be written again in any case.
            return json.loads(text)
    return value


def dumps(value: Any) -> bytes:
    """Compact JSON. Raises `orjson.JSONEncodeError`."""
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:
        return orjson.dumps(_writable(value, 256))


def json_to_keep(value: Any) -> bytes:
    """`dumps` for bytes that live long: orjson returns its whole work buffer, a kilobyte or more."""
    return bytes(memoryview(dumps(value)))


def _writable(value: Any, depth: int) -> Any:
    if depth and isinstance(value, dict):
        return {name: _writable(item, depth - 1) for name, item in value.items()}
    if depth and isinstance(value, list | tuple):
        return [_writable(item, depth - 1) for item in value]
    return orjson.Fragment(str(value)) if type(value) is int else value
