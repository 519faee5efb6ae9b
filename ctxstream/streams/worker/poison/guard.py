"""Decide where a turn runs: in the worker, under the watchdog, or in a sandbox if it may be poison.

A worker that dies leaves no word of the turn that it was running, and may just as well have been killed from outside.
So no turn is blamed for that. All that it left unanswered run in a sandbox. If that dies too, the turns that were in it
run again in a narrower one, and only a turn that ends a sandbox on its own is set aside.
"""

import logging
import math
import secrets
import time
from pathlib import Path

from ctxstream.streams.config import Configuration
from ctxstream.streams.config.service import WorkerConfig
from ctxstream.streams.records.events import Event, TurnEvent
from ctxstream.streams.records.wire import Record
from ctxstream.streams.session import Session, step
from ctxstream.streams.session.step import Stepped
from ctxstream.streams.worker.poison.blame import Poisoned, set_aside, step_or_set_aside
from ctxstream.streams.worker.poison.sandbox import CannotStart, Died, Sandbox

log = logging.getLogger(__name__)

_QUARANTINE_SECONDS = 3600
"""A poison turn may be sent again, or the poison may be in the history. So its session stays in the sandbox."""
_RETRY_START_SECONDS = 60


class Guard:
    """A worker has one guard for its whole life."""

    def __init__(self, limits: WorkerConfig, folder: Path) -> None:
        self.worker_id = secrets.token_hex(8)
        self.suspect_below: dict[int, int] = {}
        """In these partitions of the session log, a dead worker may have been running the turns below this offset."""
        self._quarantined: dict[str, float] = {}
        self._no_sandbox_until = 0.0
        widest = limits.concurrent_sessions
        # The death of a shared sandbox condemns no turn, so those can be impatient.
        shared = [Sandbox(width, limits.stuck_seconds / 2, folder) for width in (widest, math.isqrt(widest))]
        self._sandboxes = [*(one for one in shared if one.width > 1), Sandbox(1, limits.stuck_seconds, folder)]

    async def step(self, session: Session, record: Record, event: Event, config: Configuration) -> Stepped:
        """Run the pure step. A turn that hangs or ends its process gets `processor_failed`."""
        offset = record.offset
        if not isinstance(event, TurnEvent) or offset <= session.offset:
            return await step(session, offset, event, config)
        if self._quarantined and time.monotonic() < self._quarantined.get(session.id, 0):
            stepped = await self._step_apart(self._sandboxes[-1:], session, offset, event, config)
        elif offset < self.suspect_below.get(record.partition, 0):
            stepped = await self._step_apart(self._sandboxes, session, offset, event, config)
        else:
            stepped = await step_or_set_aside(session, offset, event, config)
        if isinstance(stepped[1].failure, Poisoned):
            now = time.monotonic()
            self._quarantined = {name: until for name, until in self._quarantined.items() if until > now}
            self._quarantined[session.id] = now + _QUARANTINE_SECONDS
        return stepped

    async def close(self) -> None:
        for sandbox in self._sandboxes:
            await sandbox.close()

    async def _step_apart(
        self, sandboxes: list[Sandbox], session: Session, offset: int, turn: TurnEvent, config: Configuration
    ) -> Stepped:
        """Run the step in the first sandbox, in narrower ones if that dies, or in the worker if none can start."""
        while time.monotonic() > self._no_sandbox_until:
            try:
                return await sandboxes[0].step(session, offset, turn, config)
            except CannotStart as problem:
                if time.monotonic() > self._no_sandbox_until:
                    log.error("a sandbox cannot start, so its turns run in the worker", extra={"cause": str(problem)})
                    self._no_sandbox_until = time.monotonic() + _RETRY_START_SECONDS
            except Died as death:
                if len(sandboxes) == 1:
                    return await set_aside(session, offset, turn, config, death.failure)
                sandboxes = [one for one in sandboxes[1:] if one.width < death.turns] or sandboxes[-1:]
        return await step_or_set_aside(session, offset, turn, config)
