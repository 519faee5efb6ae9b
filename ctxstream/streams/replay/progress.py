"""A progress bar on standard error, if that is a terminal."""

import asyncio
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ctxstream.streams.replay.sources.source import Source

_WIDTH = 24
_REDRAW_SECONDS = 0.2
_ERASE_LINE = "\r\x1b[K"


@contextmanager
def progress_bar(source: Source) -> Iterator[None]:
    if not sys.stderr.isatty():
        yield
        return
    drawing = asyncio.create_task(_draw(source))
    try:
        yield
    finally:
        drawing.cancel()
        print(_ERASE_LINE, end="", file=sys.stderr, flush=True)


async def _draw(source: Source) -> None:
    started = time.monotonic()
    while True:
        print(_ERASE_LINE + _describe(source, time.monotonic() - started), end="", file=sys.stderr, flush=True)
        await asyncio.sleep(_REDRAW_SECONDS)


def _describe(source: Source, seconds: float) -> str:
    counted = f"{source.done:,} records read in {seconds:.0f} s"
    if not source.total:
        return counted
    share = min(source.done / source.total, 1)
    return f"{('█' * round(share * _WIDTH)).ljust(_WIDTH, '░')} {share:4.0%}  {counted}"
