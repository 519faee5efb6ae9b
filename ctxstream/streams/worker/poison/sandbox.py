"""A sandbox is a child process that runs turns in the worker's place, so that a poison turn ends only that.

A worker that dies leaves no word of the turn that it was running, and may just as well have been killed from outside.
So no turn is blamed for that. All that it left unanswered run in a sandbox. If that dies too, the turns that were in it
run again in a narrower one, and only a turn that ends a sandbox on its own is set aside.
"""

import asyncio
import copy
import itertools
import json
import logging
import math
import os
import pickle
import re
import secrets
import signal
import socket
import sys
import time
import traceback
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

from ctxstream.streams.config import Configuration
from ctxstream.streams.config.service import WorkerConfig
from ctxstream.streams.observability.logs import places
from ctxstream.streams.records.events import Event, TurnEvent
from ctxstream.streams.records.wire import Record
from ctxstream.streams.session import Session, step
from ctxstream.streams.session.step import Stepped
from ctxstream.streams.system.tasks import first_of, stop_all
from ctxstream.streams.worker.poison.watchdog import ENGINE, Poisoned, set_aside, step_or_set_aside

log = logging.getLogger(__name__)

_QUARANTINE_SECONDS = 3600
"""A poison turn may be sent again, or the poison may be in the history. So its session stays in the sandbox."""
_RETRY_START_SECONDS = 60
_START_SECONDS = 120
_IDLE_SECONDS = 10
_EXIT_SECONDS = 1
_LENGTH_BYTES = 8
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_numbers = itertools.count()


class Setup(NamedTuple):
    """This is the first message. The sandbox answers None once its plugins are loaded."""

    config: Configuration
    patience: float
    """The sandbox exits if its event loop is stuck for this long."""
    is_solitary: bool
    """A solitary sandbox gets one turn at a time, and must leave word of which plugin is running."""


class Task(NamedTuple):
    """The answer has the task's number, and the step's result, or None to ask for `session`, or an error's name."""

    number: int
    offset: int
    turn: TurnEvent
    copy: bytes
    """This names one `Session` object of the worker's, of which the sandbox may have kept a copy."""
    version: tuple[int, ...]
    session: Session | None = None


def version_of(session: Session) -> tuple[int, ...]:
    """Two copies of a session are equal if they have taken the same rows, which this tells."""
    return session.offset, session.seq, len(session.rows), session.stored_bytes


class Channel(NamedTuple):
    """A worker and its sandbox exchange pickled messages, each after its length, over a socket pair of their own."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    def send(self, message: object) -> None:
        """Send without waiting. If the other side has gone, `receive` tells."""
        data = pickle.dumps(message)
        if not self.writer.is_closing():
            self.writer.write(len(data).to_bytes(_LENGTH_BYTES) + data)

    async def receive(self) -> Any:
        """Return the next message. It raises `EOFError` once the other side has gone."""
        try:
            length = int.from_bytes(await self.reader.readexactly(_LENGTH_BYTES))
            return pickle.loads(await self.reader.readexactly(length))
        except ConnectionError:
            raise EOFError from None


class Died(Exception):
    """The sandbox ended with this many turns under way. `failure` is to be trusted only if it takes one at a time."""

    def __init__(self, turns: int, failure: Poisoned) -> None:
        self.turns, self.failure = turns, failure


class CannotStart(Exception):
    """The sandbox ended before it was given any turn."""


class Sandbox:
    """This runs up to `width` turns at once. Its process starts when it is needed, and ends when it is idle."""

    def __init__(self, width: int, patience: float, folder: Path) -> None:
        self.width, self._patience, self._folder = width, patience, folder
        self._room = asyncio.Semaphore(width)
        self._processes: list[_Process] = []

    async def step(self, session: Session, offset: int, turn: TurnEvent, config: Configuration) -> Stepped:
        """Run the pure step in the child. It raises `Died` or `CannotStart`."""
        await self._room.acquire()
        self._processes = [one for one in self._processes if one.end is None]
        if not self._processes or self._processes[-1].setup.config is not config:
            self._processes.append(_Process(Setup(config, self._patience, self.width == 1), self._folder))
        # A turn that is abandoned still runs there, and keeps its place until it ends.
        process = self._processes[-1]
        process.was_used = True
        asking = asyncio.create_task(process.step(session, offset, turn))
        asking.add_done_callback(self._leave)
        return await asyncio.shield(asking)

    async def close(self) -> None:
        await stop_all(*(one.life for one in self._processes))

    def _leave(self, asking: asyncio.Task[Stepped]) -> None:
        self._room.release()
        if not asking.cancelled():
            asking.exception()  # There may be nobody left to take it.


class _Process:
    def __init__(self, setup: Setup, folder: Path) -> None:
        self.setup, self._folder = setup, folder
        self._ready = asyncio.Event()
        self._copies: WeakKeyDictionary[Session, bytes] = WeakKeyDictionary()
        self._awaited: dict[int, asyncio.Future[Any]] = {}
        self.end: Exception | None = None
        self.was_used = True
        self.life = asyncio.create_task(self._live())

    async def step(self, session: Session, offset: int, turn: TurnEvent) -> Stepped:
        await self._ready.wait()
        is_known = session in self._copies
        name = self._copies.setdefault(session, b"%d" % next(_numbers))
        task = Task(next(_numbers), offset, turn, name, version_of(session))
        if not is_known or (answer := await self._ask(task)) is None:
            (bare := copy.copy(session)).drop_caches()
            answer = await self._ask(task._replace(version=version_of(bare), session=bare))
        if isinstance(answer, str):
            raise RuntimeError(f"{answer} in the sandbox")
        return cast(Stepped, answer)

    async def _ask(self, task: Task) -> Any:
        if self.end is not None:
            raise self.end
        self._channel.send(task)
        self.was_used = True
        answer = self._awaited[task.number] = asyncio.get_running_loop().create_future()
        return await answer

    async def _live(self) -> None:
        end: Exception = CannotStart("it was closed")
        try:
            with ExitStack() as files:
                end = await self._run(files)
        except OSError as error:  # Includes a start that takes too long.
            end = CannotStart(error.strerror or "it did not get ready")
        finally:
            self.end = end
            self._ready.set()
            for answer in self._awaited.values():
                if not answer.done():
                    answer.set_exception(end)

    async def _run(self, files: ExitStack) -> Exception:
        dump, note = (files.enter_context(TemporaryFile(dir=self._folder)) for _ in range(2))  # noqa: SIM115
        ours, theirs = map(files.enter_context, socket.socketpair())
        given = [theirs.fileno(), dump.fileno(), note.fileno()]
        # Spawned, since a fork would share the plugins' connections and lose their threads.
        command = sys.executable, "-P", "-m", "ctxstream.streams.worker.poison.host", *map(str, given)
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        process = await asyncio.create_subprocess_exec(*command, pass_fds=given, env=environment)
        try:
            theirs.close()
            self._channel = Channel(*await asyncio.open_connection(sock=ours))
            files.callback(self._channel.writer.transport.abort)
            with suppress(EOFError):
                await first_of(self._take_answers(), process.wait(), self._until_idle())
            if self.end is None:
                await first_of(process.wait(), asyncio.sleep(_EXIT_SECONDS))
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            status = await process.wait()
        if not self._ready.is_set():
            return CannotStart(f"it exited with status {status}")
        dump.seek(0)
        note.seek(0)
        failure = _cause_of_death(status, self.setup.patience, dump.read().decode(errors="replace"), note.readline())
        return Died(len(self._awaited), failure)

    async def _take_answers(self) -> None:
        self._channel.send(self.setup)
        await asyncio.wait_for(self._channel.receive(), _START_SECONDS)
        self._ready.set()
        while True:
            number, answer = await self._channel.receive()
            if not (awaited := self._awaited.pop(number)).done():
                awaited.set_result(answer)

    async def _until_idle(self) -> None:
        await self._ready.wait()
        while self.was_used or self._awaited:
            self.was_used = False
            await asyncio.sleep(_IDLE_SECONDS)
        self.end = CannotStart("it was idle")  # From here on, turns go to a new process.


def _cause_of_death(status: int, patience: float, dumped: str, noted: bytes) -> Poisoned:
    """Work out why a sandbox ended, from its exit status, the stacks that it dumped and the plugin that it noted."""
    name, stack = json.loads(noted) if noted else (ENGINE, [])
    # The last stack is the main thread's, and each begins with its innermost frame.
    frames = _DUMPED_FRAME.findall(dumped.rpartition("most recent call first")[2])[::-1]
    stack = places([traceback.FrameSummary(file, int(line), function) for file, line, function in frames]) or stack
    if dumped.startswith("Timeout"):
        return Poisoned(name, f"did not return within {patience:g} s", "Stuck", stack)
    how = f"with status {status}" if status >= 0 else f"by signal {-status} ({signal.strsignal(-status)})"
    return Poisoned(name, f"ended its process {how}", "ProcessEnded", stack)


class Guard:
    """This decides where a turn runs: in the worker, under the watchdog, or in a sandbox if it may be poison."""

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
