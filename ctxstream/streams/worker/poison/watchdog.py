"""The watchdog notices when one turn holds the event loop and interrupts it, and that turn is then set aside."""

import asyncio
import faulthandler
import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType

from ctxstream.processors import BaseProcessor
from ctxstream.processors.engine.plan import is_built_in
from ctxstream.streams.config import Configuration
from ctxstream.streams.observability.logs import RecordedFailure, places, stack_of
from ctxstream.streams.records.events import TurnEvent
from ctxstream.streams.records.wire import DeadLetter
from ctxstream.streams.session import Session, step
from ctxstream.streams.session.step import Stepped

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.25
_UNREADY_SECONDS = 2
_GRACE_SECONDS = 2
_GRACE_SECONDS_WITHOUT_GIL = 10
_INTERRUPT = signal.SIGURG  # Plugins may use SIGALRM themselves.
ENGINE = "the engine"
"""This is blamed if no processor was running."""
_CODE = "processor_failed"

in_turn: ContextVar[bool] = ContextVar("in_turn", default=False)
"""This is true in a turn's step, and in the tasks that its plugins start. Nothing else is ever interrupted."""


class Stuck(BaseException):
    """This is raised in code that does not return. It passes `except Exception`, and so `on_error = "skip"` too."""


class Poisoned(RecordedFailure):
    """A processor hung, or ended its process, or tried to."""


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


def processor_in(frames: Iterable[FrameType]) -> str | None:
    """Name the innermost plugin, or else the innermost built-in processor. `frames` begin with the outermost."""
    running = [one for frame in frames if isinstance(one := frame.f_locals.get("self"), BaseProcessor)]
    suspects = [one for one in running if not is_built_in(one)] or running
    return suspects[-1].name if suspects else None


async def step_or_set_aside(session: Session, offset: int, turn: TurnEvent, config: Configuration) -> Stepped:
    """Run the step. The turn is set aside if it is interrupted, or if a plugin exits or cancels it."""
    token = in_turn.set(True)
    try:
        return await step(session, offset, turn, config)
    except BaseException as error:
        task = asyncio.current_task()
        is_cancelled = isinstance(error, asyncio.CancelledError) and task is not None and task.cancelling()
        if is_cancelled or isinstance(error, Exception | GeneratorExit):
            raise
        name = processor_in(frame for frame, _ in traceback.walk_tb(error.__traceback__))
        reason = str(error) if isinstance(error, Stuck) else f"raised {type(error).__name__}"
        failure = Poisoned(name or ENGINE, reason, type(error).__name__, stack_of(error))
    finally:
        in_turn.reset(token)
    return await set_aside(session, offset, turn, config, failure)


async def set_aside(
    session: Session, offset: int, turn: TurnEvent, config: Configuration, failure: Poisoned
) -> Stepped:
    """Run the step as for a turn whose processor has failed."""
    session.drop_caches()  # They may be half made.
    row, outputs = await step(session, offset, turn.rejected(_CODE, str(failure)), config)
    outputs.failure = failure
    outputs.dead_letter = DeadLetter.of(config.service.names.turns, turn.source, _CODE, str(failure), session.id)
    return row, outputs
