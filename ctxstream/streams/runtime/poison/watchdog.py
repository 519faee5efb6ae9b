"""A thread that notices when one turn keeps the event loop from turning, and frees it."""

import asyncio
import faulthandler
import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ctxstream.streams.observability.logs import places
from ctxstream.streams.runtime.poison.blame import ENGINE, Stuck, processor_in

log = logging.getLogger(__name__)

in_turn: ContextVar[bool] = ContextVar("in_turn", default=False)
"""True in a turn's step, and in the tasks that its plugins start. Nothing else is ever interrupted."""

_LOOK_SECONDS = 0.25
_UNREADY_SECONDS = 2
_GRACE_SECONDS = 2
_GRACE_SECONDS_WITHOUT_GIL = 10
_INTERRUPT = signal.SIGURG  # Plugins may use SIGALRM themselves.


class Watchdog:
    """Watches the main thread's event loop. `problem` says what holds the loop, for other threads to read.

    1. After `patience` seconds, a signal raises `Stuck` in the turn.
    2. If the turn carries on all the same, as native code does, the process exits.
    3. Native code that keeps the GIL stops this thread too, so two timers outside the interpreter stand in for it.
       One sends a signal, which a regular expression heeds. If `has_plugins`, the other prints the stacks and exits.
    """

    def __init__(self, patience: float, has_plugins: Callable[[], bool]) -> None:
        self._patience, self._has_plugins = patience, has_plugins
        self._is_excused = False
        self._beats = 0
        self._looked_at = time.monotonic()
        self._condemned: object = None
        self._was_interrupted = False
        self._stopping = threading.Event()
        self.problem: str | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watch for the length of the block."""
        self._loop, self._loop_thread = asyncio.get_running_loop(), threading.get_ident()
        faulthandler.enable()
        signal.signal(_INTERRUPT, self._interrupt_if_condemned)
        signal.signal(signal.SIGVTALRM, self._interrupt_if_starved)
        thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stopping.set()
            thread.join()
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            faulthandler.cancel_dump_traceback_later()

    @contextmanager
    def excusing(self) -> Iterator[None]:
        """Let the block hold the loop for as long as it likes, as a plugin may while it is loaded."""
        self._is_excused = True
        faulthandler.cancel_dump_traceback_later()
        try:
            yield
        finally:
            self._beat()
            self._is_excused = False

    def _watch(self) -> None:
        # Looks are counted and no clock is read, so that time in which the whole process was frozen does not count.
        last: object = None
        held = 0.0
        while not self._stopping.wait(_LOOK_SECONDS):
            self._set_timers()
            if (progress := self._progress()) != last or self._is_excused:
                last, held, self.problem, self._was_interrupted = progress, 0, None, False
                self._loop.call_soon_threadsafe(self._beat)
            elif (held := held + _LOOK_SECONDS) >= min(_UNREADY_SECONDS, self._patience):
                self._act(progress, held)

    def _set_timers(self) -> None:
        self._looked_at = time.monotonic()
        signal.setitimer(signal.ITIMER_VIRTUAL, 2 * _LOOK_SECONDS, _LOOK_SECONDS)  # CPU time stands still in a freeze.
        if self._has_plugins() and not self._is_excused:
            faulthandler.dump_traceback_later(self._patience + _GRACE_SECONDS_WITHOUT_GIL, exit=True)
        else:
            faulthandler.cancel_dump_traceback_later()

    def _act(self, progress: object, held: float) -> None:
        stack = list(traceback.walk_stack(sys._current_frames()[self._loop_thread]))[::-1]  # noqa: SLF001
        name = processor_in(frame for frame, _ in stack)
        self.problem = f"the event loop has been stuck for {held:.0f} s" + (f", in {name}" if name else "")
        if held >= self._patience + _GRACE_SECONDS and (name or self._was_interrupted):
            about = {"processor": name or ENGINE, "stack": places(traceback.StackSummary.extract(stack))}
            log.critical("a processor cannot be interrupted, so the worker exits", extra=about)
            os._exit(1)
        if held >= self._patience and self._condemned != progress:
            self._condemned = progress
            signal.pthread_kill(self._loop_thread, _INTERRUPT)

    def _progress(self) -> object:
        """The same for as long as one task holds the loop."""
        return self._beats, id(asyncio.current_task(self._loop))

    def _beat(self) -> None:
        self._beats += 1

    def _interrupt_if_condemned(self, *_: object) -> None:
        if self._condemned == self._progress():
            self._interrupt()

    def _interrupt_if_starved(self, *_: object) -> None:
        if time.monotonic() - self._looked_at >= self._patience:
            self._looked_at = time.monotonic()
            self._interrupt()

    def _interrupt(self) -> None:
        if in_turn.get():
            self._was_interrupted = True
            raise Stuck(f"did not return within {self._patience:g} s")
