"""JSON that is kept in memory for long, in a form that nothing can change."""

from typing import Any

from ctxstream.processors.messages.json_text import dumps, json_to_keep, loads

_WORTH_SHARING = 1024
"""Below this many bytes, the dicts and lists would take more memory than a second copy of the text."""


class _Parsed:
    __slots__ = ("_size", "_value")

    def __init__(self, value: Any, size: int) -> None:
        self._value, self._size = value, size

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


HeldJson = bytes | _Parsed
"""`bytes` gives its compact JSON, and `len` the length of that."""


def hold(value: Any) -> HeldJson:
    """A long value stays parsed, so that all that is read from it shares its strings."""
    text = json_to_keep(value)
    return text if len(text) < _WORTH_SHARING else _Parsed(_copied(value), len(text))


def hold_text(text: bytes) -> HeldJson:
    """`hold` for the value of this compact JSON."""
    return text if len(text) < _WORTH_SHARING else _Parsed(loads(text), len(text))


def value_of(held: HeldJson) -> Any:
    """With dicts and lists of its own, which the caller may change."""
    return loads(held) if isinstance(held, bytes) else held.value()


def _copied(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: item if type(item) is str else _copied(item) for name, item in value.items()}
    return list(map(_copied, value)) if isinstance(value, list) else value
