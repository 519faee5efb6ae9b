"""JSON that is kept in memory for long, in a form that nothing can change."""

import sys
from typing import Any

from ctxstream.processors.messages.json_text import dumps, json_to_keep, loads

_WORTH_SHARING = 1024
"""Below this many bytes, the dicts and lists would take more memory than a second copy of the text."""
_COPIES_OF_SHORT_TEXT = 3
"""As stored, as strings and as rendered."""


class _Parsed:
    __slots__ = ("_size", "_value", "weight")

    def __init__(self, value: Any, text: bytes) -> None:
        self._value, self._size = value, len(text)
        # Beyond ASCII, a string is as wide as its widest character, and keeps its UTF-8 too once it has been written.
        self.weight = _WORTH_SHARING + len(text) + (0 if text.isascii() else sys.getsizeof(text.decode()))

    def value(self) -> Any:
        return _copied(self._value)

    def __len__(self) -> int:
        return self._size

    def __bytes__(self) -> bytes:
        return dumps(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Parsed | bytes) and len(self) == len(other) and bytes(self) == bytes(other)

    def __hash__(self) -> int:
        return hash(bytes(self))


class _ParsedItems(_Parsed):
    __slots__ = ()

    def __bytes__(self) -> bytes:
        return b",".join(map(dumps, self._value))


HeldJson = bytes | _Parsed
"""`bytes` gives its compact JSON, and `len` the length of that."""


def hold(value: Any) -> HeldJson:
    """A long value stays parsed, so that all that is read from it shares its strings."""
    text = json_to_keep(value)
    return text if len(text) < _WORTH_SHARING else _Parsed(_copied(value), text)


def hold_text(text: bytes) -> HeldJson:
    """`hold` for the value of this compact JSON."""
    return text if len(text) < _WORTH_SHARING else _Parsed(loads(text), text)


def hold_items(items: list[Any], text: bytes) -> HeldJson:
    """`hold` for values whose compact JSON, separated by commas, is `text`. Their strings are not copied."""
    return text if len(text) < _WORTH_SHARING * len(items) else _ParsedItems(_copied(items), text)


def weight_of(held: HeldJson) -> int:
    """Roughly the bytes that its text takes in memory, once it has been read and rendered."""
    return _COPIES_OF_SHORT_TEXT * len(held) if isinstance(held, bytes) else held.weight


def value_of(held: HeldJson) -> Any:
    """With dicts and lists of its own, which the caller may change."""
    return loads(held) if isinstance(held, bytes) else held.value()


def _copied(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: item if type(item) is str else _copied(item) for name, item in value.items()}
    return list(map(_copied, value)) if isinstance(value, list) else value
