"""Deal traffic out to shards in batches, and gather their replies back into the order of the input.

Replies are far larger than turns, so they travel in files and not through pipes. Only a few batches are in flight,
which bounds both memory and disk.
"""

import asyncio
import gc
import multiprocessing
import os
import pickle
import signal
import threading
import zlib
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent import futures
from contextlib import AsyncExitStack, ExitStack
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ctxstream.processors import CtxstreamError
from ctxstream.replay.plan import Plan, ReplayItem, Sink
from ctxstream.replay.shard import Numbered, Shard
from ctxstream.replay.totals import Totals
from ctxstream.streams.system.tasks import stop_all

ShardCall = Callable[..., asyncio.Future[Any]]
"""This starts a method of `Shard` with some arguments, in whichever process the shard is."""

_hosted: tuple[asyncio.Runner, Shard]
_BATCH_ITEMS, _BATCH_BYTES = 400, 2**20
_BATCHES_WORTH_PROCESSES = 8  # Less than this is over before a new process has loaded its vocabulary.
_BATCHES_IN_FLIGHT_PER_SHARD = 4


async def replay(
    plan: Plan, items: AsyncIterator[ReplayItem], sinks: Sequence[Sink] = (), jobs: int | None = None
) -> Totals:
    """Play the items under each of the plan's sides, hand the first side's replies to the sinks, and add it all up.

    `jobs` is the number of processes. By default there is one for each core, unless the traffic is short.
    """
    batches, ahead = _batches(items), deque[list[ReplayItem]]()
    while len(ahead) < _BATCHES_WORTH_PROCESSES and (more := await anext(batches, None)):
        ahead.append(more)
    if plan.calls_llm:
        jobs = 1  # The summarizer's rate limits are per process.
    jobs = jobs or (cores() if len(ahead) == _BATCHES_WORTH_PROCESSES else 1)
    in_flight: deque[tuple[list[Path], Any]] = deque()
    try:
        async with AsyncExitStack() as stack:
            scratch = Path(stack.enter_context(TemporaryDirectory(prefix="ctxstream-replay-")))
            shards = [_start_shard(plan, stack, own_process=jobs > 1) for _ in range(jobs)]
            stack.push_async_callback(lambda: stop_all(*(played for _, played in in_flight)))
            while batch := (ahead.popleft() if ahead else await anext(batches, None)):
                if jobs == 1 and sinks and not plan.calls_llm:
                    await shards[0](Shard.play_in_order, batch, sinks)
                    continue
                paths = [scratch / os.urandom(8).hex() for _ in shards if sinks]
                in_flight.append((paths, _deal(batch, shards, paths)))
                await asyncio.sleep(0)  # For Ctrl-C.
                if jobs == 1 or len(in_flight) > _BATCHES_IN_FLIGHT_PER_SHARD * jobs:
                    await _deliver(*in_flight.popleft(), sinks)
            while in_flight:
                await _deliver(*in_flight.popleft(), sinks)
            totals: list[Totals] = await asyncio.gather(*(call(Shard.finish) for call in shards))
    except futures.BrokenExecutor:
        raise CtxstreamError("a replay process died, perhaps for lack of memory; try fewer --jobs") from None
    for other in totals[1:]:
        totals[0].merge(other)
    return totals[0]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


async def _batches(items: AsyncIterator[ReplayItem]) -> AsyncIterator[list[ReplayItem]]:
    batch: list[ReplayItem] = []
    size = 0
    async for item in items:
        batch.append(item)
        size += len(item.record.value or b"")
        if len(batch) == _BATCH_ITEMS or size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _deal(batch: list[ReplayItem], shards: list[ShardCall], paths: list[Path]) -> asyncio.Future[Any]:
    shares: list[list[Numbered]] = [[] for _ in shards]
    for number, item in enumerate(batch):
        shares[zlib.crc32(item.session_id.encode()) % len(shards)].append((number, item))
    return asyncio.gather(*(call(Shard.play, share, path) for call, share, path in zip_longest(shards, shares, paths)))


async def _deliver(paths: list[Path], played: asyncio.Future[Any], sinks: Sequence[Sink]) -> None:
    with ExitStack() as stack:
        replies = []
        for path, starts in zip(paths, await played, strict=False):
            stack.callback(path.unlink)
            file = stack.enter_context(path.open("rb"))
            replies += [(number, start, file) for number, start in starts]
        for _, start, file in sorted(replies):
            file.seek(start)
            reply = pickle.load(file)
            for sink in sinks:
                await sink(*reply)


def _start_shard(plan: Plan, stack: AsyncExitStack, *, own_process: bool) -> ShardCall:
    if not own_process:
        stack.push_async_exit((shard := Shard(plan)).resources)
        return lambda method, *arguments: asyncio.create_task(method(shard, *arguments))
    # Spawned, since forking would copy the Kafka client's threads and sockets.
    pool = futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _host, (plan, gc.get_threshold()))
    stack.callback(pool.shutdown, cancel_futures=True)
    return lambda *call: asyncio.wrap_future(pool.submit(_call, *call))


def _host(plan: Plan, gc_thresholds: tuple[int, int, int]) -> None:
    global _hosted
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    gc.set_threshold(*gc_thresholds)
    _hosted = asyncio.Runner(), Shard(plan)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _call(method: Any, *arguments: Any) -> Any:
    runner, shard = _hosted
    return runner.run(method(shard, *arguments))
