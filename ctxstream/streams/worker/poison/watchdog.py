"""The watchdog is a thread that notices when one turn holds the event loop, and frees it."""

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

from ctxstream.streams.observability.logs import places
from ctxstream.streams.worker.poison.blame import ENGINE, Stuck, in_turn, processor_in

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.25
_UNREADY_SECONDS = 2
_GRACE_SECONDS = 2
_GRACE_SECONDS_WITHOUT_GIL = 10
_INTERRUPT = signal.SIGURG  # Plugins may use SIGALRM themselves.


class Watchdog:
    """This watches the main thread's event loop. `problem` says what holds the loop, for other threads to read.

    1. After `patience` seconds, a signal raises `Stuck` in the turn.
    2. If the turn carries on all the same, as native code does, the process exits.
    3. Native code that keeps the GIL stops this thread too, so two timers outside the interpreter stand in for it.
       One counts CPU time and sends a signal, which a regular expression heeds. If `has_plugins`, the other prints
       the stacks and exits.
    """

    def __init__(self, patience: float, has_plugins: Callable[[], bool]) -> None:
        self._patience, self._has_plugins = patience, has_plugins
        self._is_excused = self._was_interrupted = False
        self._beats = 0
        self._seen: object = None
        self._held = self._held_since = self._give_up_at = 0.0
        self._condemned: object = None
        self._stopping = threading.Event()
        self.problem: str | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._loop, self._loop_thread = asyncio.get_running_loop(), threading.get_ident()
        faulthandler.enable()
        signal.signal(_INTERRUPT, self._interrupt)
        signal.signal(signal.SIGVTALRM, self._look_for_starved_thread)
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
        while not self._stopping.wait(_LOOK_SECONDS):
            signal.setitimer(signal.ITIMER_VIRTUAL, 2 * _LOOK_SECONDS, _LOOK_SECONDS)
            if self._has_plugins() and not self._is_excused:
                faulthandler.dump_traceback_later(self._patience + _GRACE_SECONDS_WITHOUT_GIL, exit=True)
            else:
                faulthandler.cancel_dump_traceback_later()
            # Looks are counted and no clock is read, so that time in which the process was frozen does not count.
            self._look(self._held + _LOOK_SECONDS)

    def _look_for_starved_thread(self, *_: object) -> None:
        """The process is using CPU time, so it is not frozen."""
        self._look(time.monotonic() - self._held_since)

    def _look(self, held: float) -> None:
        """`held` is for how long the loop has been stuck, unless it has moved since the last look."""
        if (progress := self._progress()) != self._seen or self._is_excused:
            self._held_since, self._held, self._seen = time.monotonic(), 0.0, progress
            self.problem, self._was_interrupted = None, False
            self._loop.call_soon_threadsafe(self._beat)
            return
        self._held = held
        if held >= min(_UNREADY_SECONDS, self._patience):
            self._act(progress, held)

    def _act(self, progress: object, held: float) -> None:
        stack = list(traceback.walk_stack(sys._current_frames()[self._loop_thread]))[::-1]  # noqa: SLF001
        name = processor_in(frame for frame, _ in stack)
        self.problem = f"the event loop has been stuck for {held:.0f} s" + (f", in {name}" if name else "")
        if self._condemned != progress:
            if held >= self._patience:
                self._give_up_at, self._condemned = held + _GRACE_SECONDS, progress
                signal.pthread_kill(self._loop_thread, _INTERRUPT)
        elif held >= self._give_up_at and (name or self._was_interrupted):
            about = {"processor": name or ENGINE, "stack": places(traceback.StackSummary.extract(stack))}
            log.critical("a processor cannot be interrupted, so the worker exits", extra=about)
            os._exit(1)

    def _progress(self) -> object:
        """The result stays the same for as long as one task holds the loop."""
        return self._beats, id(asyncio.current_task(self._loop))

    def _beat(self) -> None:
        self._beats += 1

    def _interrupt(self, *_: object) -> None:
        if in_turn.get() and self._condemned == self._progress():
            self._was_interrupted = True
            raise Stuck(f"did not return within {self._patience:g} s")
