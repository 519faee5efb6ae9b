"""Run a shard in a process of its own."""

import asyncio
import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, Concatenate, ParamSpec, TypeVar

from ctxstream.processors.errors import CtxstreamError
from ctxstream.streams.replay.plan import Plan
from ctxstream.streams.replay.shard import Shard

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_hosted: tuple[asyncio.Runner, Shard]


def usable_cores() -> int:
    """How many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def collect_garbage_rarely() -> None:
    """Sessions are many long-lived objects without cycles, which the default thresholds would scan again and again."""
    gc.set_threshold(50_000, 20, 20)


class ShardHost:
    """Calls a shard's methods, in the order given, either in this process or in another."""

    def __init__(self, plan: Plan, *, own_process: bool) -> None:
        self._here = None if own_process else Shard(plan)
        self._turn = asyncio.Lock()
        # Spawned, since forking would copy the Kafka client's threads and sockets.
        context = multiprocessing.get_context("spawn")
        self._pool = ProcessPoolExecutor(1, context, _host, (plan,)) if own_process else None

    async def call(
        self,
        method: Callable[Concatenate[Shard, Arguments], Awaitable[Result]],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Run a method of `Shard` after those called before it."""
        if self._here:
            async with self._turn:
                return await method(self._here, *args, **kwargs)
        try:
            result: Result = await asyncio.get_running_loop().run_in_executor(self._pool, _call, method, args, kwargs)
        except BrokenProcessPool:
            raise CtxstreamError("a replay process died, perhaps for lack of memory; try fewer --jobs") from None
        return result

    async def close(self) -> None:
        """Close the shard and end its process."""
        try:
            await self.call(Shard.close)
        finally:
            if self._pool:
                self._pool.shutdown(cancel_futures=True)


def _host(plan: Plan) -> None:
    global _hosted
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    collect_garbage_rarely()
    _hosted = asyncio.Runner(), Shard(plan)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _call(method: Any, args: Any, kwargs: Any) -> Any:
    runner, shard = _hosted
    return runner.run(method(shard, *args, **kwargs))
