"""Count what a model charges for text, media and the rest. Where a figure is uncertain, it errs high."""

import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ctxstream.processors.messages.json_text import dumps
from ctxstream.processors.settings.known_models import MediaRules
from ctxstream.processors.settings.models import model_facts
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.tokens.counter import TokenCounter
from ctxstream.processors.tokens.media import duration, image_size, inline_bytes, legible_text, office_text, pdf_pages

Size = tuple[int, int]

_LARGEST_WINDOW = 2**20  # It bounds the counting for a model whose own is not known.
_ALWAYS_EXACT = 50_000
_LARGE_IMAGE = (2048, 2048)
_DENSE_PAGE = 3000
_BYTES_PER_TOKEN = 4
_OFFICE_MARGIN = 1.25  # For the headings, list marks and cell borders that a conversion to text adds.
_UNKNOWN_SECONDS = 60
_TOKENS_PER_SECOND = {"audio": 32, "video": 32 + 263}
_LEAST_BYTES_PER_SECOND = {"audio": 2_000, "video": 30_000}
_ENCODED = re.compile(r"data:[\w/+.;=-]{0,100};base64,|[\w+/=-]{200,}\Z", re.ASCII)
_TEXT_KEYS = ("text", "content", "thinking")
_SCHEMA_KEYS = re.compile(r"(response_?|output_?|text)?format|response_?(json_?)?schema|functions", re.IGNORECASE)
_HOLD_SCHEMAS = ("text", "config", "generationConfig", "output_config", "outputConfig", "extra_body")


def _tiles(base: int, per_tile: int, size: Size | None, detail: str) -> int:
    width, height = size or (768, 2048)  # The shape with the most tiles.
    scale = min(1, 2048 / max(width, height), 768 / min(width, height))
    return base if detail == "low" else base + per_tile * _squares(512, width * scale, height * scale)


def _patches(most_by_default: int, most_at_original: int, size: Size | None, detail: str) -> int:
    most = {"low": 256, "high": 2500, "original": most_at_original}.get(detail, most_by_default)
    return math.ceil(1.2 * min(_squares(32, *(size or _LARGE_IMAGE)), most))


def _claude(most: int, size: Size | None, _detail: str) -> int:
    return min(_squares(28, *(size or _LARGE_IMAGE)), most)


def _squares(side: int, width: float, height: float) -> int:
    return math.ceil(width / side) * math.ceil(height / side)


_RATES: dict[MediaRules, tuple[Callable[[Size | None, str], int], int]] = {
    "gpt-4o": (partial(_tiles, 85, 170), 765),
    "gpt-4o-mini": (partial(_tiles, 2833, 5667), 25_501),
    "gpt-5.2": (partial(_patches, 2500, 2500), 1600),
    "gpt-5.4": (partial(_patches, 2500, 10_000), 1600),
    "gpt-5.5": (partial(_patches, 10_000, 10_000), 1600),
    "gpt-5.6": (partial(_patches, 30_000, 30_000), 1600),
    "claude-4": (partial(_claude, 1568), 1600),
    "claude-5": (partial(_claude, 4784), 1600),
    "gemini": (lambda _, detail: 2240 if "ultra" in detail.lower() else 1120, 560),
}
"""Each rule prices an image by its size and detail, and the picture of a PDF page, whose text comes on top."""


class Costs:
    """Token counts for one session's model. Each is meant to go through `counter.scaled`, like a count of text."""

    def __init__(self, settings: SessionConfig) -> None:
        model = model_facts(settings)
        self.counter = TokenCounter.shared(model.tokenizer, model.token_safety_factor)
        budget = settings.max_context_tokens
        self.exact_up_to = max(min(budget, model.context_window or _LARGEST_WINDOW), _ALWAYS_EXACT)
        """A text with more tokens than this cannot go whole into any request."""
        self._image, self._page = _RATES[model.counts_media_like]
        self._file_tokens: dict[int, int] = {}

    def text(self, text: str) -> int:
        """Count any text that can be sent whole exactly. A longer one will be cut, so its middle is only sampled."""
        return self.counter.count(text, self.exact_up_to)

    def media(self, media_type: str, data: str | None, detail: str | None = None) -> int:
        """Count an image, a document or a recording. `data` is base64 or a URL; `media_type` may be just `audio`."""
        data = data or ""
        kind = (media_type or data[:20].removeprefix("data:")).partition("/")[0].lower()
        if (size := image_size(data)) or kind == "image":
            return self._unscaled(self._image(size, detail or ""))
        # Compaction counts a message many times while it looks for a size that fits, and opening a file is slow.
        if (key := hash((kind, data))) not in self._file_tokens:
            if len(self._file_tokens) >= 256:
                self._file_tokens.clear()
            content = inline_bytes(data)
            is_recording = kind in _TOKENS_PER_SECOND
            self._file_tokens[key] = self._recording(kind, content) if is_recording else self._document(kind, content)
        return self._file_tokens[key]

    def reasoning(self, text: str, opaque: str = "") -> int:
        """Count reasoning that is sent back. The signature or ciphertext, `opaque`, holds all of it, shown or not."""
        return max(self.counter.count(text), self._unscaled(len(opaque) * 3 / 4 / _BYTES_PER_TOKEN))

    def json(self, value: Any) -> int:
        """Count a block that has no rule of its own as JSON, and any base64 in it as what that encodes."""
        encoded: list[str] = []
        tokens = self.counter.count(dumps(_without_encoded(value, encoded)).decode())
        return tokens + sum(self.media("", one) if inline_bytes(one) else self.reasoning("", one) for one in encoded)

    def response_schema(self, request_params: Mapping[str, Any]) -> int:
        """Count the schemas among a request's parameters, which model APIs put into the prompt."""
        tokens = 0
        for name, value in request_params.items():
            if isinstance(value, dict | list) and _SCHEMA_KEYS.fullmatch(name):
                tokens += self.counter.count_cached(dumps(value).decode())
            elif isinstance(value, dict) and name in _HOLD_SCHEMAS:
                tokens += self.response_schema(value)
        return tokens

    def _recording(self, kind: str, content: bytes | None) -> int:
        seconds = (duration(content) or len(content) / _LEAST_BYTES_PER_SECOND[kind]) if content else _UNKNOWN_SECONDS
        return self._unscaled(math.ceil(seconds) * _TOKENS_PER_SECOND[kind])

    def _document(self, kind: str, content: bytes | None) -> int:
        page = self._unscaled(self._page)
        if content is None:
            return page + self._unscaled(_DENSE_PAGE)
        if b"%PDF-" in content[:1024]:
            pages, texts = pdf_pages(content)
            unread = self._unscaled(min(_DENSE_PAGE, len(content) / pages))  # Compressed, a token takes over a byte.
            sizes = [unread if text is None else self.counter.count(text) for text in texts]
            return pages * (page + math.ceil(sum(sizes) / len(sizes)))
        if office := office_text(content):
            sample, times = office
            return math.ceil(self.counter.count(sample) * times * _OFFICE_MARGIN)
        try:
            return self.counter.count(content.decode())
        except UnicodeDecodeError:
            if kind == "application":
                return self._unscaled(_DENSE_PAGE) + self.text(legible_text(content))
            return self._unscaled(len(content) / _BYTES_PER_TOKEN)

    def _unscaled(self, tokens: float) -> int:
        """Offset the safety factor, for a figure that is already in the model's own tokens."""
        return math.ceil(tokens / self.counter.safety_factor)


def _without_encoded(value: Any, encoded: list[str], is_text: bool = False) -> Any:
    """Copy the value with its base64 moved to `encoded`. Text that only looks like base64 stays."""
    if isinstance(value, dict):
        holds_text = value.get("type") == "text"
        return {key: _without_encoded(item, encoded, holds_text or key in _TEXT_KEYS) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_encoded(item, encoded, is_text) for item in value]
    if isinstance(value, str) and not is_text and _ENCODED.match(value):
        encoded.append(value)
        return ""
    return value
