"""The same client for code without an event loop, and the loops on threads of their own that make it possible."""

import asyncio
import functools
import os
import sys
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from ctxstream.streams.client.client import Client
from ctxstream.streams.client.errors import ClientClosed
from ctxstream.streams.client.transport import KafkaTransport

P = ParamSpec("P")
T = TypeVar("T")

_loops: dict[tuple[str, int], asyncio.AbstractEventLoop] = {}
_this_thread = threading.local()
_open: set[tuple[int, Client]] = set()
"""Only the process that made a client lets go of it. A child that collected it would close its parent's sockets."""


def submit(thread: str, work: Coroutine[Any, Any, T]) -> Future[T]:
    """Start the work on the event loop of the thread with this name. A forked process starts threads of its own."""
    if (key := (thread, os.getpid())) not in _loops:
        # No lock guards this, since a thread that a forked process lacks may have held it.
        if _loops.setdefault(key, loop := asyncio.new_event_loop()) is loop:
            threading.Thread(target=_serve, args=[key, _open], name=thread, daemon=True).start()
        else:
            loop.close()
    return asyncio.run_coroutine_threadsafe(work, _loops[key])


def run_blocking(thread: str, work: Coroutine[Any, Any, T]) -> T:
    """Wait for `submit`. The loop's own thread is refused, since it would wait for itself."""
    if getattr(_this_thread, "key", None) == (thread, os.getpid()):
        work.close()
        raise RuntimeError(
            "a blocking call on ctxstream's own event loop would wait for ever: "
            "in an `async def load_history`, await a `Client`, or make it a plain function"
        )
    result = submit(thread, work)
    try:
        return result.result()
    finally:
        result.cancel()  # Ctrl-C must end the work too.


def _serve(key: tuple[str, int], _kept_alive: object) -> None:
    """A loop holds its tasks only weakly, so the thread keeps their clients from being collected, even at exit."""
    _this_thread.key = key
    _loops[key].run_forever()


def _blocking(
    method: Callable[Concatenate[Client, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["BlockingClient", P], T]:
    @functools.wraps(method)
    def call(self: "BlockingClient", /, *arguments: P.args, **options: P.kwargs) -> T:
        if self._is_closed or sys.is_finalizing():
            raise ClientClosed("the client is closed")
        return run_blocking("ctxstream-client", method(self._client, *arguments, **options))

    return call


def _constructor(like: Callable[P, Client]) -> Callable[Concatenate["BlockingClient", P], None]:
    def initialize(self: "BlockingClient", /, *arguments: P.args, **options: P.kwargs) -> None:
        self._client = client = like(*arguments, **options)
        self.transport = client.transport
        _open.add((os.getpid(), client))

    return functools.wraps(Client.__init__)(initialize)


class BlockingClient:
    """It runs a `Client` on another thread. Threads may share one, and a forked process gets its own connection."""

    _client: Client
    transport: KafkaTransport
    _is_closed = False

    __init__ = _constructor(Client)
    connect = _blocking(Client.connect)
    send = _blocking(Client.send)
    replace = _blocking(Client.replace)
    sync = _blocking(Client.sync)
    edit = _blocking(Client.edit)
    delete = _blocking(Client.delete)
    forget = _blocking(Client.forget)
    history = _blocking(Client.history)
    sessions = _blocking(Client.sessions)
    forget_owner = _blocking(Client.forget_owner)

    def __enter__(self) -> Self:
        try:
            self.connect()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Disconnect for good. Calls that are waiting raise `ClientClosed`."""
        self._is_closed = True
        if not sys.is_finalizing():  # By then the thread has stopped, and would never answer.
            run_blocking("ctxstream-client", self._client.close())
            _open.discard((os.getpid(), self._client))
