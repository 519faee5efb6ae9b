"""A worker's directory, held under a lock that the system releases when the process ends, however it ends."""

import fcntl
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from ctxstream.processors.errors import CtxstreamError
from ctxstream.streams.system.user_cache import user_cache


@contextmanager
def claim_data_dir(chosen: Path | None, prefix: str) -> Iterator[Path]:
    """With no directory chosen, take the first free one in the user's cache, so that a restart finds a warm disk."""
    defaults = (user_cache() / "process" / f"{prefix}-{slot}" for slot in itertools.count())
    for path in [chosen.expanduser()] if chosen else defaults:
        if lock := _try_lock(path):
            with lock:
                yield path
            return
    raise CtxstreamError(f"{chosen} is in use by another worker: give each worker its own --data-dir")


def _try_lock(path: Path) -> IO[str] | None:
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)  # It will hold chat text.
        lock = (path / "process.lock").open("w")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
            return None
    except OSError as error:
        raise CtxstreamError(f"cannot use {path} as the data directory: {error.strerror} (see --data-dir)") from None
    return lock
