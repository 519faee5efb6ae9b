"""Where ctxstream keeps what it can make again, unless it is given a directory."""

import os
from pathlib import Path


def user_cache() -> Path:
    """`ctxstream` under `XDG_CACHE_HOME`, or under `~/.cache`."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ctxstream"
