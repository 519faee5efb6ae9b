"""Long work on one session, such as counting a huge history, pauses so that other sessions are served meanwhile.

The engine is plain synchronous code, so it pauses by way of a greenlet. On a thread, plugins would have to be
thread-safe, and a stuck one could not be interrupted.
"""

import asyncio
import inspect
import threading
import time
import traceback
from collections.abc import Awaitable, Callable
from typing import TypeVar

import greenback

from ctxstream.processors.pausing import pause_hook

T = TypeVar("T")

_REST_ITERATIONS = 24
"""This many iterations of the event loop take another turn to its next trip to Kafka. Idle ones cost little."""
_OWN_PACKAGES = ("ctxstream", "contextlib")
"""A context manager that decorates one of our functions puts a frame of `contextlib` between ours."""
FIRST_SLICE_SECONDS, _LONGEST_SLICE_SECONDS = 0.004, 0.032


def next_slice(seconds: float) -> float:
    """Return how long to work before the next write. It grows, because a backlog is cheaper in large writes."""
    return min(2 * seconds, _LONGEST_SLICE_SECONDS)


async def rest() -> None:
    loop = asyncio.get_running_loop()
    rested = asyncio.Event()

    def count_down(iterations: int) -> None:
        loop.call_soon(count_down, iterations - 1) if iterations else rested.set()

    count_down(_REST_ITERATIONS)
    await rested.wait()


class Pacer:
    """This makes pieces of long work take turns, with a rest before each. `paused` counts those under way."""

    def __init__(self) -> None:
        self.paused = 0
        self.slice_seconds = FIRST_SLICE_SECONDS
        """Work runs for this long between pauses."""
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()
        self._turn = asyncio.Lock()
        self._pause_at: float | None = None
        self._will_reset = False

    async def run(self, work: Callable[..., Awaitable[None]], *arguments: object) -> None:
        """Run a task's work, in which `paced` may then be used."""
        pause_hook.set(self._pause_if_due)
        await greenback.with_portal_run(work, *arguments)

    async def paced(self, work: Awaitable[T]) -> T:
        """Await one piece of work, pausing it at `may_pause` whenever it has used up a slice."""
        self._pause_at = None
        return await work

    def _pause_if_due(self) -> None:
        if (pause_at := self._pause_at) is not None and time.monotonic() < pause_at:
            return
        if threading.get_ident() != self._thread:  # `asyncio.to_thread` hands the hook on.
            return
        if pause_at is None:
            self._pause_at = time.monotonic() + self.slice_seconds
            if not self._will_reset:  # Time spent awaiting something is not work.
                self._will_reset = True
                self._loop.call_soon(self._reset)
        else:
            self._pause_at = None
            if _is_own_stack():
                greenback.await_(self._rest())

    def _reset(self) -> None:
        self._pause_at, self._will_reset = None, False

    async def _rest(self) -> None:
        self.paused += 1
        try:
            async with self._turn:
                await rest()
        finally:
            self.paused -= 1


def _is_own_stack() -> bool:
    """Only paced work may pause, and never inside a plugin, which may be holding a lock while it calls the engine."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code is Pacer.paced.__code__:
            return True
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _OWN_PACKAGES:
            break
    return False
