"""Bring one partition's disk up to the end of its changelog.

Faust's own recovery takes a few hundred microseconds a row, holds every partition until the last is done, logs a
failed write and goes on, and waits for ever if the changelog's last record has been compacted away.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterator

from aiokafka import TopicPartition
from msgspec.structs import astuple, replace

from ctxstream.streams.kafka.connection import RETRY_SECONDS
from ctxstream.streams.kafka.errors import TopicError
from ctxstream.streams.kafka.fetcher import Fetched, Fetcher
from ctxstream.streams.storage.rows import Checkpoint, parse_row_key
from ctxstream.streams.worker.services import Services
from ctxstream.streams.worker.store import Change

log = logging.getLogger(__name__)

_WRITE_BYTES = 2**19
_PATIENCE_SECONDS = 10
"""Fetches must stay empty this long before that is believed. A new leader can take a moment to know its log."""


async def restore(services: Services, partition: int, at_least: int, report: Callable[[int], None]) -> None:
    """Restore a partition whose changelog is known to have reached `at_least`. `report` gets the records left."""
    fetcher = Fetcher(services.client, services.topology.names.history)
    store = services.store
    if reason := await _why_unusable(services, fetcher, partition, store.open(partition)):
        services.cache.drop_partitions(partition)
        store.wipe(partition, reason)
    while True:
        fetched = await _fetch_next(services, fetcher, partition, at_least)
        for changes, checkpoint in _writes(fetched, store.checkpoints[partition]):
            services.cache.drop_partitions(partition)
            store.write(partition, changes, checkpoint)
            services.metrics.restored.value += len(changes)
            report(max(0, fetched.high_water - checkpoint.position))
            await asyncio.sleep(0)
        if store.checkpoints[partition].position >= max(fetched.high_water, at_least):
            break
    store.write(partition, (), replace(store.checkpoints[partition], current_at=time.time()))


async def _why_unusable(services: Services, fetcher: Fetcher, partition: int, checkpoint: Checkpoint) -> str | None:
    if checkpoint.last_record is None:
        return None if checkpoint.position == 0 else "it holds no record by which to recognize its changelog"
    if time.time() - checkpoint.current_at > services.topology.tombstone_seconds * 0.9:
        return "it is so old that it may have missed deletions"
    # One test for another cluster, another topic, and a changelog that was truncated or created again.
    record = next(iter(await fetcher.fetch_one(partition, checkpoint.last_record[0])), None)
    if record is None or (record.offset, record.at, (record.key or b"").hex()) != checkpoint.last_record:
        return "the changelog does not hold the last record that it applied"
    return None


async def _fetch_next(services: Services, fetcher: Fetcher, partition: int, at_least: int) -> Fetched:
    """Fetch the next records. The result is empty only if the changelog has none left, and then starts at its end."""
    position, place = services.store.checkpoints[partition].position, {"topic": fetcher.topic, "partition": partition}
    last_view, believe_at = None, math.inf
    while not (fetched := await fetcher.fetch_one(partition, position)).data:
        if not fetched.out_of_range and position >= max(fetched.high_water, at_least):
            break
        if (view := (position, fetched.high_water, fetched.stable)) != last_view:
            last_view, believe_at = view, time.monotonic() + _PATIENCE_SECONDS
        if fetched.out_of_range:
            tp = TopicPartition(fetcher.topic, partition)
            position = max(position, (await services.group.beginnings([tp]))[tp])
        elif time.monotonic() > believe_at:
            if position >= fetched.high_water:
                names = services.topology.names
                raise TopicError(
                    f"partition {partition} of {names.history} ends at {position}, but {at_least} records were written "
                    f"to it: sessions would silently lose history. To rebuild them from what {names.session_log} still "
                    f"holds, reset the offsets of the group {names.process_group} on that topic to the earliest; or "
                    "move to a new prefix"
                )
            if fetched.stable >= fetched.high_water:
                log.warning("the changelog's last records were compacted away", extra=place | {"offset": position})
                return replace(fetched, start=fetched.high_water)
            log.warning("an open transaction hides the end of the changelog; waiting for it", extra=place)
            believe_at = math.inf
        await asyncio.sleep(RETRY_SECONDS)
    return fetched


def _writes(fetched: Fetched, before: Checkpoint) -> Iterator[tuple[list[Change], Checkpoint]]:
    """Split the rows among the records into writes to the disk, each with the checkpoint that it reaches."""
    position, last, log_offset, current_at = astuple(before)
    changes: list[Change] = []
    size = 0
    for record in fetched:
        last = record.offset, record.at, (record.key or b"").hex()
        if key := parse_row_key(record.key):
            log_offset = max(log_offset, key[1])
            changes.append((record.key or b"", record.value))
            if (size := size + len(record.value or b"") + 100) > _WRITE_BYTES:
                yield changes, Checkpoint(position := record.offset + 1, last, log_offset, current_at)
                changes, size = [], 0
    if fetched.end > position:
        yield changes, Checkpoint(fetched.end, last, log_offset, current_at)
