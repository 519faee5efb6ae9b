"""This is a sandbox's own process. It runs the step for its worker, and touches neither Kafka nor the disk."""

import asyncio
import faulthandler
import json
import logging
import os
import resource
import signal
import socket
import sys
import traceback
from contextlib import suppress
from types import FrameType
from typing import Any, NoReturn

from msgspec.structs import replace

from ctxstream.processors import BaseProcessor
from ctxstream.processors.engine.plan import is_built_in
from ctxstream.processors.tokens import load_tokenizer
from ctxstream.streams.config import Configuration
from ctxstream.streams.observability.logs import RecordedFailure, configure_logging, places
from ctxstream.streams.worker.cache import SessionCache
from ctxstream.streams.worker.pacer import Pacer
from ctxstream.streams.worker.poison.sandbox import Channel, Setup, Task, version_of
from ctxstream.streams.worker.poison.watchdog import step_or_set_aside

log = logging.getLogger("ctxstream.streams.worker.poison.host")

_BEAT_SECONDS = 0.25


async def _serve(channel: Channel, config: Configuration) -> None:
    """Answer tasks until the worker hangs up or dies."""
    pacer, sessions = Pacer(), SessionCache(config.service.worker.cache_bytes // 4)

    async def answer(task: Task) -> None:
        session = task.session or sessions.use(task.copy)
        sessions.drop(task.copy)
        if session is None or version_of(session) != task.version:
            return channel.send((task.number, None))
        try:
            row, outputs = await pacer.paced(step_or_set_aside(session, task.offset, task.turn, config))
            # What a plugin raises or leaves in the metadata may not pickle.
            outputs.result = outputs.result and replace(outputs.result, metadata={})
            outputs.failure = outputs.failure and RecordedFailure.of(outputs.failure)
            session.apply(row, outputs.obsolete)
            channel.send((task.number, (row, outputs)))
        except Exception as error:
            log.error("a turn could not be applied in the sandbox", exc_info=error)
            channel.send((task.number, type(error).__name__))
        else:
            sessions.add(task.copy, session, partition=0)
            sessions.release(task.copy, write_batch=0)
            sessions.shrink(stored_batch=0)

    running: set[asyncio.Task[None]] = set()
    with suppress(EOFError):
        while True:
            running.add(answering := asyncio.create_task(pacer.run(answer, await channel.receive())))
            answering.add_done_callback(running.discard)
            await asyncio.sleep(0)  # One new turn at a time, or many slow ones together would look stuck.


def _dump_stack_at_death(dump: int) -> None:
    """Write the stack at a fatal signal, and at `os._exit`. Nothing can be written at SIGKILL."""
    faulthandler.enable(dump, all_threads=False)
    leave = os._exit

    def dump_and_leave(status: int) -> NoReturn:
        faulthandler.dump_traceback(dump, all_threads=False)
        leave(status)

    os._exit = dump_and_leave


def _note_each_plugin_entered(note: int) -> None:
    """This slows all Python code down, so it is only for a turn that is likely to end the process."""
    last: object = None

    def on_event(frame: FrameType, event: str, _: object) -> None:
        nonlocal last
        if event == "call" and frame.f_code.co_varnames[:1] == ("self",):
            own: Any = frame.f_locals.get("self")
            if issubclass(type(own), BaseProcessor) and last != (id(own), frame.f_code):
                last = id(own), frame.f_code
                if not is_built_in(own) and not frame.f_globals["__name__"].startswith("ctxstream."):
                    os.pwrite(note, f"{json.dumps([own.name, places(traceback.extract_stack(frame))])}\n".encode(), 0)

    sys.setprofile(on_event)


async def _run(end: int, dump: int, note: int) -> None:
    channel = Channel(*await asyncio.open_connection(sock=socket.socket(fileno=end)))
    setup: Setup = await channel.receive()
    service = setup.config.service
    configure_logging(service.log_level)
    if limit := service.worker.sandbox_bytes:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    _ = setup.config.engines
    load_tokenizer("o200k_base")
    _dump_stack_at_death(dump)
    if setup.is_solitary:
        _note_each_plugin_entered(note)

    def beat() -> None:
        faulthandler.dump_traceback_later(setup.patience, exit=True, file=dump)
        asyncio.get_running_loop().call_later(_BEAT_SECONDS, beat)

    beat()
    channel.send(None)
    await _serve(channel, setup.config)
    os._exit(0)  # A plugin's task or thread may refuse to end.


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # They are meant for the worker, and no turn must be blamed for them.
    with suppress(EOFError):
        asyncio.run(_run(*map(int, sys.argv[1:])))
