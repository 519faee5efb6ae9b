"""Load a vocabulary from the package, so that nothing is downloaded.

Each consists of its ranks and the pattern that splits text for them. Both are tiktoken's: see `vocab/LICENSE`.
"""

import hashlib
import lzma
from binascii import a2b_base64
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING

from ctxstream.processors.errors import CtxstreamError

if TYPE_CHECKING:
    import tiktoken

_FOLDER = files(__package__) / "vocab"


def load_vocabulary(name: str = "o200k_base") -> "tiktoken.Encoding":
    return _load(name)  # `cache` would take a default and the same name spelled out for different calls.


@cache
def _load(name: str) -> "tiktoken.Encoding":
    import tiktoken  # Here, since a backend that only uses the client never counts.

    ranks, pattern = read_vocabulary(name)
    return tiktoken.Encoding(name, pat_str=_grouped(pattern), mergeable_ranks=ranks, special_tokens={})


def read_vocabulary(name: str) -> tuple[dict[bytes, int], str]:
    """The ranks and the pattern, as tiktoken publishes them."""
    file = f"{name}.tiktoken"
    try:
        data = lzma.decompress((_FOLDER / f"{file}.xz").read_bytes())
    except (OSError, lzma.LZMAError) as error:
        raise CtxstreamError(f"the vocabulary {name} cannot be read ({error}): reinstall ctxstream") from None
    if f"{hashlib.sha256(data).hexdigest()}  {file}" not in (_FOLDER / "SHA256SUMS").read_text().splitlines():
        raise CtxstreamError(f"the vocabulary {name} does not match its SHA-256 sum: reinstall ctxstream")
    words = data.split()
    ranks = dict(zip(map(a2b_base64, words[::2]), map(int, words[1::2]), strict=True))
    return ranks, (_FOLDER / f"{name}.pattern").read_text().rstrip("\r\n")


def _grouped(pattern: str) -> str:
    """The same pattern. tiktoken tries the alternatives beside a look-ahead one by one, but a group of them at once."""
    plain, look_ahead, rest = pattern.partition(r"|\s+(?!\S)")
    return f"(?:{plain}){look_ahead}{rest}"
