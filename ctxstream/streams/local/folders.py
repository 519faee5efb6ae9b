"""Where a local stack keeps its data."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def data_folder(chosen: Path | None) -> Iterator[Path]:
    """The chosen folder, which stays, or else a temporary one."""
    if chosen:
        yield chosen
        return
    with tempfile.TemporaryDirectory(prefix="ctxstream-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)
