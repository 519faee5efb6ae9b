"""These functions find the processor that a stack is in, and answer a turn that had to be stopped."""

import asyncio
import traceback
from collections.abc import Iterable
from types import FrameType

from ctxstream.processors.engine.plan import is_built_in
from ctxstream.processors.plugin.base import BaseProcessor
from ctxstream.streams.config import Configuration
from ctxstream.streams.kafka.names import Names
from ctxstream.streams.observability.logs import RecordedFailure, stack_of
from ctxstream.streams.records.events import TurnEvent
from ctxstream.streams.records.wire import DeadLetter
from ctxstream.streams.session import Session, step
from ctxstream.streams.session.step import Stepped

ENGINE = "the engine"
"""This is blamed if no processor was running."""
_CODE = "processor_failed"


class Stuck(BaseException):
    """This is raised in code that does not return. It passes `except Exception`, and so `on_error = "skip"` too."""


class Poisoned(RecordedFailure):
    """A processor hung, or ended its process, or tried to."""


def processor_in(frames: Iterable[FrameType]) -> str | None:
    """Name the innermost plugin, or else the innermost built-in processor. `frames` begin with the outermost."""
    running = [one for frame in frames if isinstance(one := frame.f_locals.get("self"), BaseProcessor)]
    suspects = [one for one in running if not is_built_in(one)] or running
    return suspects[-1].name if suspects else None


def poisoned_by(error: BaseException) -> Poisoned | None:
    """Blame a plugin for `error`. Return None if it is no plugin's doing, or if the step deals with it itself."""
    task = asyncio.current_task()
    is_cancelled = isinstance(error, asyncio.CancelledError) and task is not None and task.cancelling()
    if is_cancelled or isinstance(error, Exception | GeneratorExit):
        return None
    name = processor_in(frame for frame, _ in traceback.walk_tb(error.__traceback__))
    reason = str(error) if isinstance(error, Stuck) else f"raised {type(error).__name__}"
    return Poisoned(name or ENGINE, reason, type(error).__name__, stack_of(error))


async def set_aside(
    session: Session, offset: int, turn: TurnEvent, config: Configuration, failure: Poisoned
) -> Stepped:
    """Run the step as for a turn whose processor has failed."""
    session.drop_caches()  # They may be half made.
    row, outputs = await step(session, offset, turn.rejected(_CODE, str(failure)), config)
    outputs.failure = failure
    outputs.dead_letter = DeadLetter.of(Names.of(config.service).turns, turn.source, _CODE, str(failure), session.id)
    return row, outputs
