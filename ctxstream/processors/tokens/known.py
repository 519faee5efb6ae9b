"""Token counts that were made before. A session stores them with its rows, so loading it tokenizes nothing."""

import hashlib
import struct
from binascii import a2b_base64, b2a_base64
from functools import cache
from itertools import starmap
from pathlib import Path

import ctxstream

_ENTRY = struct.Struct(">8sI")
_BYTES_PER_ENTRY = 120


class KnownCounts:
    """Counts are found by a hash of the text and the way of counting, so no text is held and none goes stale."""

    __slots__ = ("_earlier", "_tokens", "_unsaved")

    def __init__(self) -> None:
        self._tokens: dict[bytes, int] = {}
        self._earlier: dict[bytes, int] = {}
        self._unsaved = bytearray()

    def __len__(self) -> int:
        return len(self._tokens)

    @property
    def weight(self) -> int:
        """Estimate the bytes that the counts take in memory."""
        return _BYTES_PER_ENTRY * (len(self._tokens) + len(self._earlier))

    def get(self, key: bytes) -> int | None:
        tokens = self._tokens.get(key)
        if tokens is None and (tokens := self._earlier.get(key)) is not None:
            self.add(key, tokens)
        return tokens

    def add(self, key: bytes, tokens: int) -> None:
        self._tokens[key] = tokens
        self._unsaved += _ENTRY.pack(key, tokens)

    def start_over(self) -> None:
        """Keep only what is asked for from now until the next call, and treat that as unsaved."""
        self._earlier, self._tokens, self._unsaved = self._tokens, {}, bytearray()

    def take_unsaved(self) -> str | None:
        """Return the counts added since the last call, as text for `load`."""
        unsaved, self._unsaved = self._unsaved, bytearray()
        return b2a_base64(unsaved, newline=False).decode() if unsaved else None

    def all_saved(self) -> str:
        """Return all counts, as text for `load`."""
        return b2a_base64(b"".join(starmap(_ENTRY.pack, self._tokens.items())), newline=False).decode()

    def load(self, saved: str) -> None:
        self._tokens.update(_ENTRY.iter_unpack(a2b_base64(saved)))


class CountKeys:
    """Makes the keys for one way of counting. The `repr` of `rules` must tell apart any two that count differently."""

    def __init__(self, tokenizer: str, rules: object) -> None:
        self._start = hashlib.sha256(_fingerprint(tokenizer) + repr(rules).encode()).digest()

    def key(self, text: bytes) -> bytes:
        return hashlib.sha256(self._start + text).digest()[:8]


def source_hash(*patterns: str) -> bytes:
    """Hash the package's files that match any of these glob patterns."""
    files = sorted(file for pattern in patterns for file in Path(ctxstream.__file__).parent.glob(pattern))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).digest()


@cache
def _fingerprint(tokenizer: str) -> bytes:
    """Hash the tokenizer and the code that counts, so that an upgrade which changes either counts all anew."""
    vocabulary = Path(tokenizer).expanduser().read_bytes() if tokenizer.endswith(".json") else b""
    code = source_hash("processors/tokens/*.py", "processors/formats/*.py")
    return hashlib.sha256(vocabulary + code).digest() + tokenizer.encode()
