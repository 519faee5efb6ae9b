import asyncio
import time

import pytest
from aiokafka import TopicPartition, errors
from aiokafka.protocol.produce import ProduceRequest

from ctxstream.streams.kafka.names import Names
from ctxstream.streams.kafka.patches import RecordBatch
from ctxstream.streams.kafka.producing import BatchProducer, BatchRefused
from ctxstream.streams.kafka.topics import ensure_topics
from tests.support.topics import read_all

pytestmark = pytest.mark.kafka


def batch_of(*values):
    batch = RecordBatch(2**20, codec=0)
    for value in values:
        assert batch.add(int(time.time() * 1000), b"key", value, ())
    return batch


@pytest.fixture
async def topic(service):
    await ensure_topics(service, only=[Names.of(service).contexts])
    return Names.of(service).contexts


@pytest.fixture
async def producer(service, topic):
    producer = BatchProducer(service)
    await producer.start()
    yield producer
    await producer.close()


async def test_a_batch_whose_acknowledgement_is_lost_is_stored_once(service, topic, producer, monkeypatch):
    send, writes = type(producer._client).send, []

    async def lose_every_other_answer(client, node, request, **options):
        response = await send(client, node, request, **options)
        if isinstance(request, ProduceRequest):
            writes.append(request)
            if len(writes) % 2:
                raise errors.KafkaConnectionError
        return response

    monkeypatch.setattr(type(producer._client), "send", lose_every_other_answer)
    one, other = TopicPartition(topic, 0), TopicPartition(topic, 1)
    first = await producer.send({one: batch_of(b"a", b"b"), other: batch_of(b"c")})
    second = await producer.send({one: batch_of(b"d")})
    assert (first[one].offset, first[other].offset, second[one].offset) == (0, 0, 2)
    assert len(writes) >= 4
    stored = sorted((record.partition, record.offset, record.value) for record in await read_all(service, topic))
    assert stored == [(0, 0, b"a"), (0, 1, b"b"), (0, 2, b"d"), (1, 0, b"c")]


async def test_a_refusal_names_its_topic_and_is_not_tried_again(service, producer):
    history = Names.of(service).history
    await ensure_topics(service, only=[history])
    without_key = RecordBatch(2**20, codec=0)
    without_key.add(int(time.time() * 1000), None, b"a compacted topic needs keys", ())
    with pytest.raises(BatchRefused) as refusal:
        await asyncio.wait_for(producer.send({TopicPartition(history, 0): without_key}), 30)
    assert refusal.value.topic == history
