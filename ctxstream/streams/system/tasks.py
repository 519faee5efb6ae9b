"""Run coroutines side by side, and stop them."""

import asyncio
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any, TypeVar

_Item = TypeVar("_Item")


async def first_of(*work: asyncio.Task[Any] | Coroutine[Any, Any, Any]) -> Any:
    """Return the first result, or raise the first failure. The other coroutines are cancelled, but tasks run on."""
    own = [asyncio.create_task(each) for each in work if not isinstance(each, asyncio.Task)]
    try:
        given = [each for each in work if isinstance(each, asyncio.Task)]
        done, _ = await asyncio.wait([*given, *own], return_when=asyncio.FIRST_COMPLETED)
    finally:
        await stop_all(*own)
    for task in done:
        if (error := task.exception()) is not None:
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            raise error
    return done.pop().result()


async def stop_all(*tasks: asyncio.Task[Any]) -> None:
    for task in tasks:
        task.cancel()  # Even if it is being cancelled already: that may be a time-out, which it will catch.
    await asyncio.gather(*tasks, return_exceptions=True)


def stop_signal() -> asyncio.Event:
    """Return an event that SIGTERM and SIGINT set."""
    event = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, event.set)
    return event


def interrupt_on_termination() -> None:
    """Let `kill` and a closed terminal end this process as Ctrl-C does: in order, and cleaning up."""

    def interrupt(*_: object) -> None:
        # Inside `asyncio.run`, the handler of SIGINT cancels the main task where a bare exception would strand it.
        handler = signal.getsignal(signal.SIGINT)
        (handler if callable(handler) else signal.default_int_handler)(signal.SIGINT, None)

    if threading.current_thread() is not threading.main_thread():
        return  # Signals belong to the program that runs the command in a thread.
    signal.signal(signal.SIGTERM, interrupt)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # As under `nohup`.
        signal.signal(signal.SIGHUP, interrupt)


@contextmanager
def on_interrupt(handler: Callable[..., object]) -> Iterator[None]:
    """Handle Ctrl-C another way for a while, unless it is ignored or this is not the main thread."""
    with ExitStack() as swap:
        if callable(usual := signal.getsignal(signal.SIGINT)) and threading.current_thread() is threading.main_thread():
            swap.callback(signal.signal, signal.SIGINT, usual)
            signal.signal(signal.SIGINT, handler)
        yield


def interruptible(items: Iterator[_Item], at_once: int = 1) -> Iterator[_Item]:
    """Let Ctrl-C end a long wait for the next item. `asyncio.run` would put it off until the next `await`.

    Swapping the handler costs more than reading a short line, so `at_once` items can be fetched for each swap.
    """
    while True:
        fetched: list[_Item] = []
        try:
            with on_interrupt(signal.default_int_handler):
                fetched.extend(islice(items, at_once))
        except Exception:
            yield from fetched  # The caller may stop before it gets to the fault.
            raise
        if not fetched:
            return
        yield from fetched
