"""Load a vocabulary from the package, so that nothing is downloaded.

Each consists of its ranks and the pattern that splits text for them. Both are tiktoken's: see `vocab/LICENSE`.
"""

import lzma
from binascii import a2b_base64
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING

from ctxstream.processors.errors import CtxstreamError

if TYPE_CHECKING:
    import tiktoken

SHIPPED = ("o200k_base", "cl100k_base")
_FOLDER = files(__package__) / "vocab"


@cache
def load_vocabulary(name: str, /) -> "tiktoken.Encoding":
    """One of `SHIPPED`. The first call for each takes a moment."""
    import tiktoken  # Here, since a backend that only uses the client never counts.

    ranks, pattern = read_vocabulary(name)
    # tiktoken tries the alternatives beside a look-ahead one by one, but a group of them at once, which is faster.
    plain, look_ahead, rest = pattern.partition(r"|\s+(?!\S)")
    return tiktoken.Encoding(name, pat_str=f"(?:{plain}){look_ahead}{rest}", mergeable_ranks=ranks, special_tokens={})


def read_vocabulary(name: str) -> tuple[dict[bytes, int], str]:
    """The ranks and the pattern, as tiktoken publishes them."""
    try:
        words = lzma.decompress((_FOLDER / f"{name}.tiktoken.xz").read_bytes()).split()  # xz verifies a checksum.
    except (OSError, lzma.LZMAError) as error:
        raise CtxstreamError(f"the vocabulary {name} cannot be read ({error}): reinstall ctxstream") from None
    ranks = dict(zip(map(a2b_base64, words[::2]), map(int, words[1::2]), strict=True))
    return ranks, (_FOLDER / f"{name}.pattern").read_text().rstrip("\r\n")
