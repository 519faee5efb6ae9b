"""Delta replies: a sender describes the request that it holds, and gets only the part that differs.

The description is the hashes of some of that request's prefixes. So a worker needs no memory of what it sent, and every
copy of a reply is the same, whichever worker writes it. docs/deltas.md has the format.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

from ctxstream.processors.errors import CtxstreamError
from ctxstream.processors.messages.json_text import dumps

HOLDS_HEADER = "ctxstream-holds"
REQUEST_KEY = b',"request":'
"""It starts a whole reply's last field."""

_PREFIX = re.compile(rb"(\d{1,9}):([0-9a-f]{16})")
_MOST_PREFIXES = 64
_SHORTEST_CHANGE = 16


class WrongChecksum(CtxstreamError):
    """A delta does not fit the request that it was applied to."""


class HeldRequest(NamedTuple):
    """A request's JSON, with its SHA-256 and the value of `HOLDS_HEADER` that describes it."""

    json: bytes
    checksum: str
    header: bytes

    @classmethod
    def of(cls, json: bytes) -> Self:
        """Changes are mostly near the end, so each prefix leaves out twice as much as the next."""
        changes = [_SHORTEST_CHANGE << power for power in range((len(json) // _SHORTEST_CHANGE).bit_length())]
        *prefixes, (_, checksum) = _hashes(json, [*(len(json) - change for change in reversed(changes)), len(json)])
        return cls(json, checksum, ",".join([f"{length}:{digest[:16]}" for length, digest in prefixes]).encode())

    def updated(self, delta: dict[str, Any]) -> Self:
        """The request that the delta stands for. Raises `WrongChecksum`."""
        new = self.of(b"".join((memoryview(self.json)[: delta["keep"]], delta["append"].encode())))
        if new.checksum != delta["sha256"]:
            raise WrongChecksum(
                "the request that a delta gives has the wrong checksum; send the turn again with its id"
            )
        return new


def as_delta(reply: bytes, request: bytes, header: bytes) -> bytes:
    """The reply, which ends in `request`, with a delta in its place. It stays whole if a delta would save little."""
    held = {int(length): digest.decode() for length, digest in _PREFIX.findall(header)[:_MOST_PREFIXES]}
    *prefixes, (_, checksum) = _hashes(request, [*sorted(one for one in held if one < len(request)), len(request)])
    keep = max((length for length, digest in prefixes if digest.startswith(held[length])), default=0)
    while keep and request[keep] & 0xC0 == 0x80:  # The rest must start with a whole character.
        keep -= 1
    if keep < len(request) // 4:
        return reply
    delta = {"keep": keep, "append": request[keep:].decode(), "sha256": checksum}
    opening = reply[: len(reply) - len(REQUEST_KEY) - len(request) - 1]
    return b"".join((opening, b',"delta":', dumps(delta), b"}"))


def _hashes(data: bytes, lengths: Iterable[int]) -> Iterator[tuple[int, str]]:
    """The SHA-256 of each prefix, in one pass. The lengths must rise."""
    running, view, done = hashlib.sha256(), memoryview(data), 0
    for length in lengths:
        running.update(view[done:length])
        done = length
        yield length, running.hexdigest()
