"""The files that a replay writes."""

import gzip
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ctxstream.processors.errors import CtxstreamError
from ctxstream.streams.records.wire import Headers


class OutputFile:
    """A stream whose failures name its path."""

    def __init__(self, path: str, stream: Any) -> None:
        self._path, self._stream = path, stream

    def write(self, data: bytes) -> None:
        """Raises `CtxstreamError` if the bytes cannot be written."""
        with _explained(self._path):
            self._stream.write(data)

    async def write_reply(self, session_id: str, reply: bytes, headers: Headers) -> None:
        """A `Sink` that writes one reply a line."""
        self.write(reply + b"\n")


@contextmanager
def open_output(path: str) -> Iterator[OutputFile]:
    """`-` is standard output, and `.gz` compresses. A replay that fails leaves an existing file as it was."""
    if path == "-":
        yield OutputFile(path, sys.stdout.buffer)
        sys.stdout.buffer.flush()
        return
    target = Path(path)
    in_place = target.is_symlink() or (target.exists() and not target.is_file())
    partial = target if in_place else target.with_name(f".{target.name}.{os.getpid()}.part")
    with ExitStack() as cleanup:
        if not in_place:
            cleanup.callback(partial.unlink, missing_ok=True)
        with _explained(path):
            stream: Any = cleanup.enter_context(partial.open("wb", buffering=2**18))
        files = [gzip.GzipFile("", "wb", 3, stream, mtime=0), stream] if target.suffix == ".gz" else [stream]
        cleanup.callback(files[0].close)
        yield OutputFile(path, files[0])
        with _explained(path):
            for file in files:
                file.close()
            if not in_place:
                partial.replace(target)


@contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise CtxstreamError(f"cannot write {path}: {error.strerror or error}") from None
