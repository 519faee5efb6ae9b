"""Read and write JSON as real traffic has it.

On its own, orjson rounds or refuses integers beyond 64 bits, and refuses half of a surrogate pair, which is what text
that was cut in the middle of an emoji ends with. Here integers stay exact, and such a half becomes U+FFFD.
"""

import json
import re
from contextlib import suppress
from typing import Any

import orjson

_DIGITS_AS_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_LONG_NUMBER = b"0" * 19
_ESCAPE = re.compile(rb"\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f][0-9a-f]{2})|\\.", re.IGNORECASE)


def loads(text: bytes | str) -> Any:
    """Raises `orjson.JSONDecodeError`."""
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError:
        text = text.encode(errors="backslashreplace") if isinstance(text, str) else text
        value = orjson.loads(text := without_lone_surrogates(text))
    if _LONG_NUMBER in (text.encode() if isinstance(text, str) else text).translate(_DIGITS_AS_ZERO):
        with suppress(RecursionError):  # Too deep to be written again in any case.
            return json.loads(text)
    return value


def without_lone_surrogates(text: bytes) -> bytes:
    """The same JSON, with U+FFFD for each escaped surrogate that lacks its other half."""
    if b"\\ud" not in text and b"\\uD" not in text:
        return text
    return _ESCAPE.sub(lambda escape: rb"\ufffd" if escape[1] else escape[0], text)


def dumps(value: Any) -> bytes:
    """Compact JSON. Raises `orjson.JSONEncodeError`."""
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:
        return orjson.dumps(_writable(value, 256))


def json_to_keep(value: Any) -> bytes:
    """`dumps` for bytes that live long: orjson returns its whole work buffer, a kilobyte or more."""
    return memoryview(dumps(value)).tobytes()


def _writable(value: Any, depth: int) -> Any:
    if depth and isinstance(value, dict):
        return {_mended(name): _writable(item, depth - 1) for name, item in value.items()}
    if depth and isinstance(value, list | tuple):
        return [_writable(item, depth - 1) for item in value]
    return orjson.Fragment(str(value)) if type(value) is int else _mended(value)


def _mended(value: Any) -> Any:
    return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace") if type(value) is str else value
