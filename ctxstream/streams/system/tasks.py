"""Small tools for running coroutines side by side."""

import asyncio
from collections.abc import Coroutine
from typing import Any


async def first_of(*work: asyncio.Task[Any] | Coroutine[Any, Any, Any]) -> Any:
    """The result of whichever ends first; a failure outranks a result. Coroutines are cancelled, tasks run on."""
    own = [asyncio.create_task(each) for each in work if not isinstance(each, asyncio.Task)]
    try:
        given = [each for each in work if isinstance(each, asyncio.Task)]
        done, _ = await asyncio.wait([*given, *own], return_when=asyncio.FIRST_COMPLETED)
    finally:
        await stop_all(*own)
    for task in done:
        if (error := task.exception()) is not None:
            raise _first_cause(error)
    return done.pop().result()


async def stop_all(*tasks: asyncio.Task[Any]) -> None:
    """Cancel them, and wait until they have ended."""
    for task in tasks:
        task.cancel()  # Even if it is being cancelled already: that may be a time-out, which it will catch.
    await asyncio.gather(*tasks, return_exceptions=True)


def _first_cause(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
