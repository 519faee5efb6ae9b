"""Open a file as people have them: compressed or not, in UTF-8 or UTF-16, with or without a BOM."""

import gzip
import io
import json
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePath
from typing import IO, Any, TextIO
from zipfile import BadZipFile

from ctxstream.processors import CtxstreamError

if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

DAMAGED = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, BadZipFile)
"""Reading an open file may raise these."""

_UNPACKERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"\x28\xb5\x2f\xfd": zstd.open, b"\xfd7zXZ\0": lzma.open}
_TAR_MARK = slice(257, 265)


class DamagedFile(CtxstreamError):
    """A file's bytes cannot be read or unpacked."""


def plain_name(path: str | PurePath) -> str:
    """Return a file's name in lower case, without the ending that compression added."""
    return PurePath(path).name.lower().removesuffix(".gz").removesuffix(".zst").removesuffix(".xz")


@contextmanager
def open_text(path: str | Path, opened: Callable[[], IO[bytes]] | None = None) -> Iterator[TextIO]:
    """`-` is standard input. Lines end at LF, CRLF or CR. Bytes that are not UTF-8 come through as lone surrogates.

    `opened` opens something that is no file of its own, such as a member of an archive.
    """
    with ExitStack() as stack:
        try:
            if opened:
                stream: Any = stack.enter_context(opened())
            else:
                stream = sys.stdin.buffer if str(path) == "-" else stack.enter_context(open(path, "rb"))
            if unpack := next((one for mark, one in _UNPACKERS.items() if stream.peek(6).startswith(mark)), None):
                stream = stack.enter_context(unpack(stream))
            head = stream.peek(_TAR_MARK.stop)
            if head.startswith(b"PK\3\4") or head[_TAR_MARK] in (b"ustar\x0000", b"ustar  \0"):
                raise CtxstreamError(f"cannot read {path}: it is an archive; unpack it yourself")
            text = io.TextIOWrapper(stream, json.detect_encoding(head), errors="surrogateescape")
        except DAMAGED as error:
            raise DamagedFile(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
        stack.callback(text.detach)
        yield text


@contextmanager
def explain_write_errors(path: str | Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise CtxstreamError(f"cannot write {path}: {error.strerror or error}") from None
