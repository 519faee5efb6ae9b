"""Write and read topics directly, as a backend in any language would."""

import asyncio
import json

from aiokafka import TopicPartition
from aiokafka.client import AIOKafkaClient
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.record.default_records import _DefaultRecordBatchBuilderPy

from ctxstream.streams.kafka.connection import new_producer
from ctxstream.streams.kafka.reader import open_reader, read_topic
from tests.support.waiting import TIMEOUT


async def produce(service, topic, records):
    """Each record is `(key, value)` in bytes, or a dict of the producer's `send` arguments. Returns their positions."""
    async with new_producer(service) as producer:
        sends = [record if isinstance(record, dict) else {"key": record[0], "value": record[1]} for record in records]
        return await asyncio.gather(*[await producer.send(topic, **send) for send in sends])


async def send_turns(service, turns):
    """Turns as dicts, each keyed by its `session_id`."""
    records = [(turn["session_id"].encode(), json.dumps(turn).encode()) for turn in turns]
    return await produce(service, service.names.turns, records)


async def read_all(service, topic):
    """Every `Record` that the topic holds now."""
    return [record async for record in read_topic(service, topic)]


async def read_until(service, topic, enough, timeout=TIMEOUT):
    """Records from the beginning, until there are `enough`: a count, or a function of the list so far."""
    satisfied = enough if callable(enough) else lambda records: len(records) >= enough
    records = []
    async with open_reader(service, topic) as reader:
        deadline = asyncio.get_running_loop().time() + timeout
        while not satisfied(records):
            assert asyncio.get_running_loop().time() < deadline, f"only {len(records)} on {topic} after {timeout} s"
            records += await reader.poll()
    return records


async def read_replies(service, count, timeout=TIMEOUT):
    """Replies as dicts, copies included, once `count` different turns have been answered."""
    answered = set()
    replies = []

    def enough(records):
        for record in records[len(replies) :]:
            replies.append(json.loads(record.value))
            answered.add((replies[-1]["session_id"], replies[-1]["turn_id"]))
        return len(answered) >= count

    await read_until(service, service.names.contexts, enough, timeout)
    return replies


async def produce_with_bad_header(service, topic, key, values):
    """Writes one batch to partition 0. Its second record has a header whose name is not UTF-8."""

    class Name(str):
        def encode(self, *_):
            return b"bad\xff"

    batch = _DefaultRecordBatchBuilderPy(2, 0, 0, -1, -1, -1, 2**20)
    for offset, value in enumerate(values):
        batch.append(offset, None, key, value, [(Name("1234"), b"v")] if offset == 1 else [])
    client = AIOKafkaClient(bootstrap_servers=service.brokers)
    await client.bootstrap()
    await client.set_topics([topic])
    leader = client.cluster.leader_for_partition(TopicPartition(topic, 0))
    topics = [(topic, [(0, bytes(batch.build()))])]
    await client.send(leader, ProduceRequest(transactional_id=None, required_acks=-1, timeout=30_000, topics=topics))
    await client.close()
