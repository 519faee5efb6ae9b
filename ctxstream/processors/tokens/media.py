"""What images and other media cost. Sizes are read from inline data; no URL is ever fetched."""

import base64
import binascii
import math
import struct

Size = tuple[int, int]

_HEADER_CHARACTERS = 2**19  # A JPEG's size follows its metadata, which can be long.
_ANTHROPIC_MOST = 4784
_ANTHROPIC_USUAL = 1568
_GEMINI_DEFAULT = 1120
_LARGEST_TILING = (768, 2048)
_JPEG_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


def image_tokens(url: str, detail: str | None, model: str) -> int:
    """By each provider's rule. An image of unknown size costs as a large one does."""
    size = image_size(url)
    if "claude" in model:
        return min(math.ceil(size[0] * size[1] / 750), _ANTHROPIC_MOST) if size else _ANTHROPIC_USUAL
    if "gemini" in model:
        return _GEMINI_DEFAULT
    base, per_tile = (2833, 5667) if model.startswith("gpt-4o-mini") else (85, 170)
    return base if detail == "low" else base + per_tile * _tiles(*(size or _LARGEST_TILING))


def opaque_media_tokens(characters: int) -> int:
    """A rough allowance for audio, video and PDFs, for which no provider gives a rule that works offline."""
    return max(1500, characters // 64)


def image_size(url: str) -> Size | None:
    header, comma, data = url[:_HEADER_CHARACTERS].partition(",")
    if not (comma and header.startswith("data:") and header.endswith(";base64")):
        return None
    try:
        size = _size_in(base64.b64decode(data[: len(data) // 4 * 4]))
    except (binascii.Error, ValueError, struct.error):
        return None
    return size if size and all(size) else None


def _tiles(width: float, height: float) -> int:
    scale = min(1, 2048 / max(width, height), 768 / min(width, height))
    return math.ceil(width * scale / 512) * math.ceil(height * scale / 512)


def _size_in(data: bytes) -> Size | None:
    if data.startswith(b"\x89PNG"):
        return struct.unpack_from(">II", data, 16)
    if data.startswith(b"GIF8"):
        return struct.unpack_from("<HH", data, 6)
    if data.startswith(b"\xff\xd8"):
        return _jpeg_size(data)
    return _webp_size(data) if data[8:12] == b"WEBP" else None


def _jpeg_size(data: bytes) -> Size:
    offset = 2
    while True:
        marker, length = struct.unpack_from(">xBH", data, offset)
        if marker in _JPEG_FRAME_MARKERS:
            height, width = struct.unpack_from(">HH", data, offset + 5)
            return width, height
        offset += 2 + length


def _webp_size(data: bytes) -> Size:
    if data[12:16] == b"VP8X":
        return int.from_bytes(data[24:27], "little") + 1, int.from_bytes(data[27:30], "little") + 1
    if data[12:16] == b"VP8L":
        (bits,) = struct.unpack_from("<I", data, 21)
        return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    width, height = struct.unpack_from("<HH", data, 26)
    return width & 0x3FFF, height & 0x3FFF
