"""Count and shorten text of any length, with one of tiktoken's encodings or a Hugging Face `tokenizer.json`."""

import math
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache
from itertools import cycle
from pathlib import Path
from typing import Any, Literal, TypeVar

from ctxstream.processors.errors import ConfigError
from ctxstream.processors.messages.json_text import dumps, loads
from ctxstream.processors.pausing import may_pause
from ctxstream.processors.settings.texts import fill

T = TypeVar("T")
Side = Literal["start", "end"]

_CHUNK = 8192
"""At most this many characters are tokenized at once. tiktoken panics on long runs of one kind of character."""
_FIRST_WORD_BREAK, _LAST_WORD_BREAK = re.compile(r"\S(?= \w)"), re.compile(r".*\S(?= \w)", re.DOTALL)
_LONGEST_LINE = 120
_MAX_CACHED_COUNTS = 16_384
_SAMPLES, _SAMPLE_LENGTH = 64, 512

_remembered: ContextVar[dict[tuple[object, str], Any] | None] = ContextVar("remembered", default=None)


@contextmanager
def remembering_counts() -> Iterator[None]:
    """Within it, a text or a chunk of one is tokenized once, however often it is clipped and counted."""
    outer = _remembered.get()
    token = _remembered.set({} if outer is None else outer)
    try:
        yield
    finally:
        _remembered.reset(token)


class TokenCounter:
    """Counts and shortens text, in which control tokens are only text. It keeps none, so all sessions can share it."""

    def __init__(self, tokenizer: str = "o200k_base", safety_factor: float = 1.0) -> None:
        self.safety_factor = safety_factor
        self._count, self._encoding = load_tokenizer(tokenizer)
        self._counts: dict[int, int] = {}

    @staticmethod
    @lru_cache(maxsize=16)
    def shared(tokenizer: str = "o200k_base", safety_factor: float = 1.0) -> "TokenCounter":
        return TokenCounter(tokenizer, safety_factor)

    def count(self, text: str, exact_up_to: float = math.inf) -> int:
        """Count the tokens of `text`, without the safety factor. A count above `exact_up_to` is an estimate."""
        if len(text) <= _CHUNK:
            return _tokenized(self._count, text)
        tokens, counted = 0, [0, 0]  # Characters at the start, and at the end.
        for number, chunk in enumerate(_chunks(text, "start", "end")):
            tokens += _tokenized(self._count, chunk)
            counted[number % 2] += len(chunk)
            if tokens > exact_up_to and sum(counted) < len(text):
                return tokens + self._estimate(text, counted[0], len(text) - counted[1])
        return tokens

    def count_cached(self, text: str) -> int:
        """Count text that recurs, such as roles, tool names and system prompts."""
        key = hash(text) + len(text)  # Python hashes a string's bytes, so "ab" and "\u6261" differ only in length.
        if (tokens := self._counts.get(key)) is None:
            if len(self._counts) >= _MAX_CACHED_COUNTS:
                self._counts.clear()
            tokens = self._counts[key] = self.count(text)
        return tokens

    def scaled(self, tokens: int) -> int:
        return tokens if self.safety_factor == 1 else math.ceil(tokens * self.safety_factor)

    def clip(self, text: str, tokens: int, mark: str) -> str:
        """Keep about `tokens` of the start and end, and put `mark`, with its `{characters}` slot, between them."""
        if len(text) * 4 <= tokens:
            return text
        start = self.edge(text, (tokens + 1) // 2)
        end = self.edge(text[len(start) :], tokens // 2, "end")
        # An unfinished line goes if it is a small part of its edge, since half of a number or a name would mislead.
        if (line_end := start.rfind("\n", _least_kept(start))) >= 0:
            start = start[:line_end]
        end = end[end.find("\n", 0, len(end) - _least_kept(end)) + 1 :]
        missing = len(text) - len(start) - len(end)
        filled = fill(mark, characters=missing)
        if missing <= 8 * len(filled) and self.count(text[len(start) : len(start) + missing]) <= self.count(filled):
            return text
        return start + filled + end

    def edge(self, text: str, tokens: int, side: Side = "start") -> str:
        """Return as much of that side of `text` as fits in `tokens`."""
        if tokens <= 0:
            return ""
        # Long runs of spaces or dashes are few tokens, and not worth keeping at any length.
        *outer, last = _chunks(_side_of(text, tokens * 12, side), side)
        kept = []
        for chunk in outer:
            may_pause()
            if (size := _tokenized(self._count, chunk)) > tokens:
                last = chunk
                break
            kept.append(chunk)
            tokens -= size
        kept.append(self._edge_of_chunk(last, tokens, side) if tokens else "")
        return "".join(kept if side == "start" else reversed(kept))

    def _edge_of_chunk(self, chunk: str, tokens: int, side: Side) -> str:
        if self._encoding:
            encoded = _tokenized(self._encoding.encode_ordinary, chunk)
            kept: bytes = self._encoding.decode_bytes(encoded[:tokens] if side == "start" else encoded[-tokens:])
            return kept.decode(errors="ignore")  # This drops a character that was split.
        # A `tokenizer.json` may normalize its input, so decoding would not give the text back.
        size = bisect_right(range(1, len(chunk) + 1), tokens, key=lambda size: self._count(_side_of(chunk, size, side)))
        return _side_of(chunk, size, side)

    def _estimate(self, text: str, start: int, end: int) -> int:
        """Estimate from samples spread over the span, since the middle of a log or a diff is often unlike its ends."""
        stride = max((end - start) // _SAMPLES, _SAMPLE_LENGTH)
        samples = [text[at : min(at + _SAMPLE_LENGTH, end)] for at in range(start, end, stride)]
        return sum(map(self.count, samples)) * (end - start) // sum(map(len, samples))


def count_text(text: str) -> int:
    """Count the tokens of `text` in `o200k_base`."""
    return TokenCounter.shared().count(text)


@cache
def load_tokenizer(name: str, /) -> tuple[Callable[[str], int], Any]:
    """Return a function that counts, and the encoding unless `name` is a `.json` file. Raises `ConfigError`."""
    if name.endswith(".json"):
        return _counter_from(Path(name).expanduser()), None
    if name in ("o200k_base", "cl100k_base"):  # toktok has these built in, and is several times as fast as tiktoken.
        # Its public functions cannot cut from the end, and each call costs as much as counting 2,500 characters.
        from toktok import _encoding  # Here, since a backend that only uses the client never counts.

        return _encoding(name).count, _encoding(name)
    import tiktoken

    if name not in (known := tiktoken.list_encoding_names()):
        raise ConfigError(f"tokenizer: {name} is neither a .json file nor one of {', '.join(known)}")
    try:
        encoding = tiktoken.get_encoding(name)
    except (OSError, ValueError) as error:
        raise ConfigError(f"tokenizer: tiktoken cannot download {name} ({type(error).__name__})") from None
    return lambda text: len(encoding.encode_ordinary(text)), encoding


def _counter_from(file: Path) -> Callable[[str], int]:
    try:
        import tokenizers
    except ImportError:
        raise ConfigError(
            "tokenizer: a tokenizer.json needs an extra: in a clone of ctxstream, pip install '.[tokenizers]'"
        ) from None
    try:
        encode = tokenizers.Tokenizer.from_file(file).compile().encode
    except (OSError, ValueError) as error:
        raise ConfigError(f"tokenizer: cannot load {file}: {error}") from None
    return lambda text: len(
        encode(text, add_special_tokens=False, encode_special_tokens=True, padding=None, truncation=None)
    )


def _tokenized(function: Callable[[str], T], chunk: str) -> T:
    try:
        if (results := _remembered.get()) is None:
            return function(chunk)
        result: T = results.get((function, chunk)) or results.setdefault((function, chunk), function(chunk))
    except UnicodeEncodeError:  # Half of a surrogate pair is sent as U+FFFD.
        return function(loads(dumps(chunk)))
    return result


def _chunks(text: str, *sides: Side) -> Iterator[str]:
    """Split long text, before a word where possible: no token spans such a place, so the counts add up.

    Chunks are taken from these sides in turn, so texts that start or end alike have the same chunks there.
    """
    start, end, turns = 0, len(text), cycle(sides)
    while end - start > _CHUNK:
        may_pause()
        if next(turns) == "end":
            word_break = _FIRST_WORD_BREAK.search(text, end - _CHUNK, end - _CHUNK // 2)
            cut = word_break.end() if word_break else end - _CHUNK
            yield text[cut:end]
            end = cut
        else:
            word_break = _LAST_WORD_BREAK.match(text, start + _CHUNK // 2, start + _CHUNK)
            cut = word_break.end() if word_break else start + _CHUNK
            yield text[start:cut]
            start = cut
    yield text[start:end]


def _side_of(text: str, characters: int, side: Side) -> str:
    return text[:characters] if side == "start" else text[max(len(text) - characters, 0) :]


def _least_kept(edge: str) -> int:
    return max(len(edge) * 3 // 4, len(edge) - _LONGEST_LINE)
