"""Read and write JSON as real traffic has it, and hold it in memory in a form that nothing can change.

Integers beyond 64 bits stay exact. Text that was cut in the middle of an emoji ends with half of a surrogate pair,
which is not valid Unicode. Such a half becomes U+FFFD.
"""

import gc
import re
import sys
from collections.abc import Callable
from functools import partial
from itertools import repeat
from typing import Any, NoReturn, TypeVar

import msgspec

T = TypeVar("T")
JsonObject = dict[str, Any]

MAX_DEPTH = 254
"""Values that nest deeper are not taken in, so that code which walks them stays within Python's recursion limit."""
_REFUSED = (ValueError, RecursionError)
_WORTH_SHARING = 1024
"""Below this many bytes, the dicts and lists would take more memory than a second copy of the text."""
_COPIES_OF_SHORT_TEXT = 3
"""A short text is in memory as it is stored, as strings and as it is rendered."""
_ESCAPE = re.compile(rb"\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f][0-9a-f]{2})|\\.", re.IGNORECASE)


class JsonError(ValueError):
    """A text is not JSON, or a value cannot be written as JSON."""

    def __init__(self, cause: Exception | str) -> None:
        self.too_deep = isinstance(cause, RecursionError)
        super().__init__("it is nested too deeply" if self.too_deep else str(cause).removeprefix("JSON is malformed: "))


def _as_base_type(value: Any) -> str | int:
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int(value)
    raise TypeError(f"JSON has no {type(value).__name__}")


_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder(enc_hook=_as_base_type).encode
_encode_sorted = msgspec.json.Encoder(enc_hook=_as_base_type, order="sorted").encode
_copied = partial(msgspec.to_builtins, enc_hook=_as_base_type)
"""Copies a value's dicts and lists, and shares its strings."""


def loads(text: bytes | str, decode: Callable[[bytes | str], Any] = _decode) -> Any:
    """Parse JSON into plain values, or into what a `decoder` gives. Raises `JsonError`."""
    try:
        return decode(text)
    except _REFUSED:
        text = _without_lone_surrogates(text.encode(errors="backslashreplace") if isinstance(text, str) else text)
    try:
        return decode(text)
    except _REFUSED as error:
        raise JsonError(error) from None


def decoder(kind: type[T]) -> Callable[[bytes | str], T]:
    """Make the argument with which `loads` checks a text against a type, and returns a value of that type."""
    return msgspec.json.Decoder(kind).decode


def dumps(value: Any, *, mend: bool = True) -> bytes:
    """Write compact JSON. Raises `JsonError`, also for a lone surrogate if `mend` is off."""
    try:
        try:
            return _encode(value)
        except UnicodeEncodeError:
            if not mend:
                raise
        return _encode(_mended(value))
    except (TypeError, ValueError, RecursionError) as error:
        raise JsonError(error) from None


def checked_dumps(value: Any) -> bytes:
    """Write a user's value. Bytes, sets and keys that are not text are refused, where `dumps` would convert them."""
    _refuse_conversions(value, MAX_DEPTH)
    return dumps(value)


def canonical(value: Any) -> bytes:
    """Write compact JSON with sorted keys. Hashes of it are stored, so its bytes must not change."""
    try:
        return _encode_sorted(value)
    except (TypeError, ValueError, RecursionError):
        return _encode_sorted(loads(dumps(value)))


def json_to_keep(value: Any) -> bytes:
    """Write JSON that stays in memory for long. What `dumps` returns may take half as much again as its length."""
    return memoryview(dumps(value)).tobytes()


def object_in(text: str) -> JsonObject | None:
    """Parse the text if it is a JSON object that may go into a request, which adds six levels around it."""
    try:
        value = loads(text)
    except JsonError:
        return None
    may_be_deep = len(text) > MAX_DEPTH
    return value if isinstance(value, dict) and not (may_be_deep and nests_deeper(value, MAX_DEPTH - 6)) else None


def indented(value: Any) -> str:
    return msgspec.json.format(dumps(value), indent=2).decode()


def nests_deeper(value: Any, depth: int) -> bool:
    """Tell whether a parsed value has more than `depth` levels of lists and dicts."""
    level = [value]
    for _ in range(depth):
        if not (level := gc.get_referents(*level)):  # This gives the items of them all, with no loop in Python.
            return False
    return any(type(item) in (dict, list) for item in level)


def _without_lone_surrogates(text: bytes) -> bytes:
    if b"\\ud" not in text and b"\\uD" not in text:
        return text
    mended = bytearray(text)  # `re.sub` would hold a hundred bytes for every escape.
    for escape in _ESCAPE.finditer(text):
        if escape[1]:
            mended[escape.start() : escape.end()] = rb"\ufffd"
    return bytes(mended)


def _mended(value: Any) -> Any:
    if isinstance(value, dict):
        return {_mended(name): _mended(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_mended, value))
    return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace") if isinstance(value, str) else value


def _refuse_conversions(value: Any, depth: int) -> None:
    if isinstance(value, (dict, list, tuple)):
        if not depth:
            raise JsonError(RecursionError())
        if isinstance(value, dict) and not all(map(isinstance, value, repeat(str))):
            raise JsonError("a key is not text")
        for item in value.values() if isinstance(value, dict) else value:
            if type(item) is not str:
                _refuse_conversions(item, depth - 1)
    elif isinstance(value, bytes | bytearray | memoryview | set | frozenset):
        raise JsonError(f"JSON has no {type(value).__name__}")


class _Parsed(msgspec.Struct, eq=False):
    """Values whose JSON, separated by commas, is a long text of `size` bytes."""

    values: list[Any]
    size: int
    weight: int = 0
    """It is 0 for rendered values, since the stored ones whose strings they share are weighed for them."""

    def __len__(self) -> int:
        return self.size

    def __bytes__(self) -> bytes:
        return b",".join(map(dumps, self.values))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Parsed | bytes) and len(self) == len(other) and bytes(self) == bytes(other)

    def __hash__(self) -> int:
        return hash(bytes(self))


HeldJson = bytes | _Parsed
"""Call `bytes` on it to get its compact JSON, and `len` to get the length of that."""


def hold(value: Any) -> HeldJson:
    """Hold a value in memory. A long one stays parsed, so that all that is read from it shares its strings."""
    text = json_to_keep(value)
    return text if len(text) < _WORTH_SHARING else _weighed(_copied(value), text)


def hold_text(text: bytes) -> HeldJson:
    """Hold the value of this compact JSON."""
    return text if len(text) < _WORTH_SHARING else _weighed(loads(text), text)


def hold_items(items: list[Any], text: bytes) -> HeldJson:
    """Hold values whose compact JSON, separated by commas, is `text`. Their strings are not copied."""
    return text if len(text) < _WORTH_SHARING * len(items) else _Parsed(_copied(items), len(text))


def _weighed(value: Any, text: bytes) -> _Parsed:
    # Beyond ASCII, a string is as wide as its widest character, and keeps its UTF-8 too once it has been written.
    wide = 0 if text.isascii() else sys.getsizeof(text.decode())
    return _Parsed([value], len(text), _WORTH_SHARING + len(text) + wide)


def weight_of(held: HeldJson) -> int:
    """Estimate the bytes that its text takes in memory, once it has been read and rendered."""
    return _COPIES_OF_SHORT_TEXT * len(held) if isinstance(held, bytes) else held.weight


def value_of(held: HeldJson) -> Any:
    """Return the value with dicts and lists of its own, which the caller may change."""
    return loads(held) if isinstance(held, bytes) else _copied(held.values[0])


def _refuse(*_: object, **__: object) -> NoReturn:
    raise TypeError("this value is shared, and so read-only: change a copy")


class FrozenDict(dict[Any, Any]):
    """A read-only dict, for a value that sessions share. A copy of it is an ordinary dict."""

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class FrozenList(list[Any]):
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)
