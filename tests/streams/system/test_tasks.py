import asyncio
from contextlib import suppress

import pytest

from ctxstream.streams.system.tasks import first_of, stop_all


async def test_a_task_is_stopped_even_at_the_moment_that_its_own_timeout_fires():
    async def poll():
        for seconds in (0, 0.5):
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await asyncio.Event().wait()

    task = asyncio.create_task(poll())
    while not task.cancelling():
        await asyncio.sleep(0)
    await stop_all(task)
    assert task.cancelled()


async def test_a_failure_outranks_a_result_and_comes_out_of_its_group():
    async def fail():
        raise ExceptionGroup("tasks", [KeyError("cause")])

    async def succeed():
        return 1

    with pytest.raises(KeyError):
        await first_of(succeed(), fail())
