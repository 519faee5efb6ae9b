"""The one event loop on which adapters work, so that sync code, threads and any number of loops can share one."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

_loops: dict[int, asyncio.AbstractEventLoop] = {}  # By process, because threads do not survive a fork.


async def run(work: Coroutine[Any, Any, T]) -> T:
    """Await work that is done on that loop."""
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, _loop()))


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """Like `run`, for code without an event loop."""
    result = asyncio.run_coroutine_threadsafe(work, _loop())
    try:
        return result.result()
    finally:
        result.cancel()  # After Ctrl-C.


def _loop() -> asyncio.AbstractEventLoop:
    if (process := os.getpid()) not in _loops:
        loop = asyncio.new_event_loop()
        if _loops.setdefault(process, loop) is loop:
            threading.Thread(target=loop.run_forever, name="ctxstream-adapters", daemon=True).start()
        else:
            loop.close()
    return _loops[process]
