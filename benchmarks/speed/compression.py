"""Bytes and CPU for each reply under each of Kafka's codecs, sent to a real broker as the worker sends it."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import cycle
from statistics import median
from typing import NamedTuple
from unittest.mock import patch

from aiokafka import AIOKafkaProducer
from aiokafka.codec import zstd_encode
from aiokafka.producer.message_accumulator import BatchBuilder
from aiokafka.record.memory_records import MemoryRecords

from benchmarks.speed.contenders import Contender, contenders
from benchmarks.speed.measuring import Row, Run, cpu_of, require, taking_turns
from benchmarks.speed.offline import Offline
from benchmarks.speed.workloads import turn_of
from ctxstream.processors.testing import assistant, user
from ctxstream.processors.tokens import count_text
from ctxstream.streams.config import Configuration
from ctxstream.streams.kafka.connection import new_producer
from ctxstream.streams.kafka.patches import stop_producer

BATCH_BYTES = 2**22
REPLIES = {8000: 60, 100_000: 6}
"""How many replies of each size in tokens. Each has text of its own, as far as the workload reaches."""
_ENCODER = "aiokafka.record._crecords.default_records.zstd_encode"  # aiokafka has no setting for the level.


class _Codec(NamedTuple):
    name: str
    number: int
    zstd_level: int | None = None
    batched: bool = False


CODECS = [
    _Codec("none", 0),
    _Codec("gzip", 1),
    _Codec("snappy", 2),
    _Codec("lz4", 3),
    _Codec("zstd 1", 4, 1),
    _Codec("zstd 2", 4, 2),
    _Codec("zstd 3", 4, 3),
    _Codec("zstd 2, batched", 4, 2, batched=True),
    _Codec("zstd 3, batched", 4, 3, batched=True),
]


def measure(run: Run) -> list[Row]:
    messages = run.workloads.agent.messages
    # Sessions share their instructions, which would flatter a batch.
    texts = cycle(dict.fromkeys(text[:4000] for message in messages if (text := message.get("content"))))
    replies = {tokens: [_reply(texts, tokens) for _ in range(run.size(count, 2))] for tokens, count in REPLIES.items()}
    with contenders("codecs") as [lane]:
        return asyncio.run(_compare(lane, replies, run.size(7, 1)))


def _reply(texts: Iterator[str], tokens: int) -> bytes:
    messages = []
    while tokens > 0:
        text = next(texts)[: 4 * tokens]
        messages.append((user, assistant)[len(messages) % 2](text))
        tokens -= count_text(text) + 4
    offline = Offline(Configuration({"max_context_tokens": 200_000}))
    return offline.play(turn_of("s", 0, messages=messages, emit=True)).reply.value


async def _compare(lane: Contender, replies: dict[int, list[bytes]], rounds: int) -> list[Row]:
    producer, samples = new_producer(lane.service), defaultdict(list)
    try:
        await producer.start()
        await producer.partitions_for(lane.names.contexts)
        for tokens, values in replies.items():
            for _, codec in taking_turns(CODECS, 1 + rounds):
                with patch(_ENCODER, partial(zstd_encode, level=codec.zstd_level)):
                    samples[tokens, codec.name].append(await _costs(producer, lane.names.contexts, codec, values))
    finally:
        await stop_producer(producer)
    return [
        {"tokens": tokens, "codec": name, **{column: median(each[column] for each in timed) for column in warm_up}}
        for (tokens, name), (warm_up, *timed) in samples.items()
    ]


async def _costs(producer: AIOKafkaProducer, topic: str, codec: _Codec, values: list[bytes]) -> Row:
    cpu, started = time.process_time(), time.perf_counter()
    for batch in _batches(codec, values):
        await (await producer.send_batch(batch, topic, partition=0))
    cpu, waited = time.process_time() - cpu, time.perf_counter() - started
    encoded = [bytes(batch._build()) for batch in _batches(codec, values)]
    reading, read = cpu_of(lambda: [record.value for data in encoded for record in MemoryRecords(data).next_batch()])
    require(read == values, f"{codec.name} changed a reply")
    totals = {"bytes": sum(map(len, encoded)), "send_us": cpu * 1e6, "acked_us": waited * 1e6, "read_us": reading * 1e6}
    return {name: total / len(values) for name, total in totals.items()}


def _batches(codec: _Codec, values: list[bytes]) -> Iterator[BatchBuilder]:
    together = max(1, BATCH_BYTES // max(map(len, values))) if codec.batched else 1
    for start in range(0, len(values), together):
        batch = BatchBuilder(2 * BATCH_BYTES, codec.number)
        for value in values[start : start + together]:
            batch.append(timestamp=None, key=b"s", value=value)
        yield batch
