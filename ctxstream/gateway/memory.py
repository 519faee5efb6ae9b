"""Bound the memory that calls take, however many there are and whatever their bodies hold.

There are three allowances. A body counts against the first from its arrival until the model API answers, and a call
that finds no room there is refused at once. Parsed JSON, which can weigh a hundred times its text, counts against the
second. That is held only while the workers are asked, so a call waits for room there. The third is for the calls that
were forwarded before their turns were sent.
"""

import asyncio
import ctypes
import io
import platform
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager

from aiohttp import web
from aiohttp.http import HttpProcessingError

from ctxstream.gateway.access import Problem
from ctxstream.streams.config.service import GatewayConfig

STALL_SECONDS = 10.0
_SLOWEST_BYTES_PER_SECOND = 2**13
_SLICE_BYTES = 2**16
# These cover the parsed value and the copies that are made to hash it and to write it out.
_PER_CONTAINER, _PER_ITEM, _PER_ASCII_BYTE, _PER_WIDE_BYTE = 320, 80, 4, 7
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b"[{,:"))
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_TOO_HEAVY = "too_large", "the request's JSON would take more memory than gateway.max_memory_bytes allows"
_OVERLOADED = "overloaded", "other calls fill the ctxstream gateway's memory (gateway.max_memory_bytes); try again"


class Allowance:
    """All calls share these bytes."""

    def __init__(self) -> None:
        self.size = self.taken = 0
        self.freed = asyncio.Event()


class Share(AbstractContextManager["Share"]):
    """This is what one call has taken of an allowance. Leaving its `with` block gives all of it back."""

    def __init__(self, allowance: Allowance) -> None:
        self._allowance, self._taken = allowance, 0

    def __exit__(self, *_: object) -> None:
        self._allowance.taken -= self._taken
        self._allowance.freed.set()

    def has_room_for(self, size: int) -> bool:
        """Small calls may overdraw the allowance by an eighth, so that a few huge ones cannot shut them out."""
        most = self._allowance.size
        is_small = self._taken + size <= most // 64
        return self._allowance.taken + size <= (most + most // 8 if is_small else most)

    def take(self, size: int) -> None:
        if not self.has_room_for(size):
            raise Problem(*_OVERLOADED)
        self._taken += size
        self._allowance.taken += size


class MemoryBound:
    def __init__(self) -> None:
        self.bodies, self.parsed, self.unsent = Allowance(), Allowance(), Allowance()

    def configure(self, settings: GatewayConfig) -> None:
        """Calls under way keep what they have taken."""
        self.bodies.size = settings.max_memory_bytes // 3
        self.parsed.size, self.unsent.size = settings.max_memory_bytes // 2, settings.max_memory_bytes // 6
        self._largest_body = min(settings.max_body_bytes, self.bodies.size)

    def require_room_for_text(self, size: int) -> None:
        """Raises `Problem` unless JSON of this length can be parsed now. Let go of the value before any `await`."""
        if size > _SLICE_BYTES and not Share(self.parsed).has_room_for(size * _PER_ASCII_BYTE):
            raise Problem(*(_TOO_HEAVY if size * (_PER_ASCII_BYTE + 2) > self.parsed.size else _OVERLOADED))

    async def read_body(self, request: web.Request, share: Share, limit: int | None = None) -> bytes:
        """Return the body, decompressed. Only bytes that have arrived are taken, so a promise of more holds nothing."""
        limit, declared = min(limit or self._largest_body, self._largest_body), request.content_length or 0
        _check_size(declared, limit)
        if not share.has_room_for(declared):
            raise Problem(*_OVERLOADED)
        now = asyncio.get_running_loop().time
        try:
            with io.BytesIO() as body:
                async with asyncio.timeout_at(due := now() + STALL_SECONDS) as patience:
                    async for chunk in request.content.iter_any():
                        _check_size(body.tell() + len(chunk), limit)
                        share.take(body.write(chunk))
                        # Each byte earns a little time, so a trickle runs out of it as silence does.
                        due = min(due + len(chunk) / _SLOWEST_BYTES_PER_SECOND, now() + STALL_SECONDS)
                        patience.reschedule(due)
                return body.getvalue()
        except TimeoutError:
            request.content.feed_eof()  # aiohttp would otherwise wait for the rest before it closes the connection.
            raise Problem("stalled", "the request's body stopped arriving, or came too slowly") from None
        except (HttpProcessingError, web.RequestPayloadError):
            raise Problem("invalid_turn", "the request's body does not match its length or encoding") from None

    @asynccontextmanager
    async def room_to_parse(self, body: bytes, seconds: float, by_message: bool = False) -> AsyncIterator[float]:
        """Wait for room, and yield how many of the seconds are left. Let go of the parsed value within the block.

        With `by_message`, the body's text is only copied, and `require_room_for_text` covers each part that is parsed.
        """
        allowance, now = self.parsed, asyncio.get_running_loop().time
        due, weight = now() + seconds, _split_weight(body, allowance.size) if by_message else parsed_weight(body)
        if weight > allowance.size:
            raise Problem(*_TOO_HEAVY)
        with Share(allowance) as share:
            try:
                while not share.has_room_for(weight):
                    allowance.freed.clear()
                    async with asyncio.timeout_at(due):
                        await allowance.freed.wait()
            except TimeoutError:
                raise Problem(*_OVERLOADED) from None
            share.take(weight)
            yield due - now()


def parsed_weight(text: bytes) -> int:
    """Estimate from above how many bytes it takes to work on this JSON, without parsing it."""
    # One wide character makes Python store its whole string with up to four bytes for each character.
    per_byte = _PER_ASCII_BYTE if text.isascii() and b"\\u" not in text else _PER_WIDE_BYTE
    return len(text) * per_byte + _structure_weight(text)


def _split_weight(text: bytes, most: int) -> int:
    """Counting the punctuation within strings too is several times quicker, and mostly near enough."""
    rough = _punctuation_weight(text)
    return len(text) + (rough if rough < most // 8 else _structure_weight(text))


def _punctuation_weight(text: bytes) -> int:
    marks = text.translate(None, _NOT_PUNCTUATION)
    return _PER_CONTAINER * sum(map(marks.count, b"[{")) + _PER_ITEM * sum(map(marks.count, b",:"))


def _structure_weight(text: bytes) -> int:
    weight, in_string, open_escape = 0, 0, b""
    for start in range(0, len(text), _SLICE_BYTES):
        plain = (open_escape + text[start : start + _SLICE_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        pieces = plain.split(b'"')
        weight += _punctuation_weight(b"".join(pieces[in_string::2]))
        in_string, open_escape = (in_string + len(pieces) - 1) % 2, b"\\" * plain.endswith(b"\\")
    return weight


def return_large_blocks() -> None:
    """Make glibc give freed bodies back. It would learn to keep blocks of up to 32 MiB in a heap full of holes."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 4 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 16 * 2**20)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise Problem("too_large", f"the request's body is over the ctxstream gateway's limit of {limit} bytes")
