"""These functions find the processor that is to blame for a poison turn, and answer the turn."""

import asyncio
import json
import re
import signal
import traceback
from collections.abc import Iterable
from contextvars import ContextVar
from types import FrameType

from ctxstream.processors.engine.plan import is_built_in
from ctxstream.processors.plugin.base import BaseProcessor
from ctxstream.streams.config import Configuration
from ctxstream.streams.observability.logs import RecordedFailure, places, stack_of
from ctxstream.streams.records.events import TurnEvent
from ctxstream.streams.records.wire import DeadLetter
from ctxstream.streams.session import Session, step
from ctxstream.streams.session.step import Stepped

ENGINE = "the engine"
"""This is blamed if no processor was running."""
_CODE = "processor_failed"
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)

in_turn: ContextVar[bool] = ContextVar("in_turn", default=False)
"""This is true in a turn's step, and in the tasks that its plugins start. Nothing else is ever interrupted."""


class Stuck(BaseException):
    """This is raised in code that does not return. It passes `except Exception`, and so `on_error = "skip"` too."""


class Poisoned(RecordedFailure):
    """A processor hung, or ended its process, or tried to."""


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


def cause_of_death(status: int, patience: float, dumped: str, noted: bytes) -> Poisoned:
    """Work out why a sandbox ended, from its exit status, the stacks that it dumped and the plugin that it noted."""
    name, stack = json.loads(noted) if noted else (ENGINE, [])
    # The last stack is the main thread's, and each begins with its innermost frame.
    frames = _DUMPED_FRAME.findall(dumped.rpartition("most recent call first")[2])[::-1]
    stack = places([traceback.FrameSummary(file, int(line), function) for file, line, function in frames]) or stack
    if dumped.startswith("Timeout"):
        return Poisoned(name, f"did not return within {patience:g} s", "Stuck", stack)
    how = f"with status {status}" if status >= 0 else f"by signal {-status} ({signal.strsignal(-status)})"
    return Poisoned(name, f"ended its process {how}", "ProcessEnded", stack)
