"""Tell whether a request starts with the previous one, at a cost only for what is new in it."""

import zlib

from ctxstream.processors.messages.held_json import HeldJson

Stamp = tuple[int, int]
"""The length and the CRC-32 of a request's parts, joined by commas."""


class Checksums:
    """Serves one session. It remembers the last parts that it stamped."""

    __slots__ = ("_parts", "_stamp")

    def __init__(self) -> None:
        self._parts: list[HeldJson] = []
        self._stamp: Stamp | None = None

    def starts_with(self, parts: list[HeldJson], earlier: Stamp) -> bool:
        """Whether the parts begin with the bytes that got this stamp."""
        if earlier == self._stamp and self._are_continued_by(parts):
            return True
        return zlib.crc32(memoryview(_joined(parts))[: earlier[0]]) == earlier[1]

    def stamp(self, parts: list[HeldJson]) -> Stamp:
        """`parts` must not be changed afterwards."""
        if self._stamp and self._are_continued_by(parts):
            (length, checksum), new = self._stamp, _joined([b"", *parts[len(self._parts) :]])
        else:
            (length, checksum), new = (0, 0), _joined(parts)
        self._parts, self._stamp = parts, (length + len(new), zlib.crc32(new, checksum))
        return self._stamp

    def _are_continued_by(self, parts: list[HeldJson]) -> bool:
        return parts[: len(self._parts)] == self._parts


def _joined(parts: list[HeldJson]) -> bytes:
    return b",".join(map(bytes, parts))
