"""What images and other media cost. Sizes are read from inline data; no URL is ever fetched."""

import base64
import math
from io import BytesIO

import imagesize

_HEADER_CHARACTERS = 2**19  # A JPEG's size follows its metadata, which can be long.
_ANTHROPIC_MOST = 4784
_ANTHROPIC_USUAL = 1568
_GEMINI_DEFAULT = 1120
_LARGEST_TILING = (768, 2048)


def image_tokens(url: str, detail: str | None, model: str) -> int:
    """What the model charges for an image. One of unknown size is counted as a large one."""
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


def image_size(url: str) -> tuple[int, int] | None:
    """The width and height of the image in a base64 `data:` URL. None for a link, or for data that is no image."""
    header, _, data = url[:_HEADER_CHARACTERS].partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        return None
    try:
        width, height = imagesize.get(BytesIO(base64.b64decode(data[: len(data) // 4 * 4])))
    except ValueError:
        return None
    return (width, height) if min(width, height) > 0 else None


def _tiles(width: float, height: float) -> int:
    scale = min(1, 2048 / max(width, height), 768 / min(width, height))
    return math.ceil(width * scale / 512) * math.ceil(height * scale / 512)
