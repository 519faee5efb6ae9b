import asyncio

import pytest
from aiokafka import errors
from aiokafka.client import AIOKafkaClient
from aiokafka.protocol.produce import ProduceRequest

from ctxstream.streams.admin.cluster import open_cluster
from ctxstream.streams.kafka.errors import ClusterError
from ctxstream.streams.kafka.topics import survey_topics
from ctxstream.streams.worker.topology import Topology
from ctxstream.streams.worker.writer import Publisher
from tests.support.topics import read_all
from tests.support.waiting import TIMEOUT

pytestmark = pytest.mark.kafka


def records(*values):
    return [(b"key", value, ()) for value in values]


@pytest.fixture
async def topology(service):
    return Topology(service, await survey_topics(service, create=True))


@pytest.fixture
async def publisher(service, topology):
    async with Publisher(service, topology) as publisher:
        yield publisher


async def test_a_batch_whose_acknowledgement_is_lost_is_stored_once(service, topology, publisher, monkeypatch):
    send, writes, topic = AIOKafkaClient.send, [], topology.names.contexts

    async def lose_every_other_answer(client, node, request, **options):
        response = await send(client, node, request, **options)
        if isinstance(request, ProduceRequest):
            writes.append(request)
            if len(writes) % 2:
                raise errors.KafkaConnectionError
        return response

    monkeypatch.setattr(AIOKafkaClient, "send", lose_every_other_answer)
    one, other = (topic, 0), (topic, 1)
    first = await publisher.publish({one: records(b"a", b"b"), other: records(b"c")})
    second = await publisher.publish({one: records(b"d")})
    receipts = [*first[one], *first[other], *second[one]]
    assert [(receipt.offset, receipt.records) for receipt in receipts] == [(0, 2), (0, 1), (2, 1)]
    assert len(writes) >= 4
    stored = sorted((record.partition, record.offset, record.value) for record in await read_all(service, topic))
    assert stored == [(0, 0, b"a"), (0, 1, b"b"), (0, 2, b"d"), (1, 0, b"c")]


async def test_a_refusal_names_its_topic_and_is_not_tried_again(topology, publisher):
    names = topology.names
    writes = {(names.history, 0): [(None, b"a compacted topic needs keys", ())], (names.contexts, 0): records(b"a")}
    with pytest.raises(ClusterError, match=f"refused a write to {names.history}"):
        await asyncio.wait_for(publisher.publish(writes), TIMEOUT)


async def test_a_partition_that_was_added_after_the_start_is_written_to(service, topology, publisher):
    topic = topology.names.contexts
    added = topology.partitions[topic]
    async with open_cluster(service) as cluster:
        await cluster.grow([topic], added + 1)
    await publisher.publish({(topic, added): records(b"a")})
    assert [(record.partition, record.value) for record in await read_all(service, topic)] == [(added, b"a")]
