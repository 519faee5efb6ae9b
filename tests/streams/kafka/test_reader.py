import time

import pytest

from ctxstream.streams.kafka.connection import new_producer
from ctxstream.streams.kafka.errors import TopicError
from ctxstream.streams.kafka.reader import open_reader, read_topic
from ctxstream.streams.kafka.topics import ensure_topics
from tests.support.topics import produce, produce_with_bad_header, read_until

pytestmark = pytest.mark.kafka


@pytest.fixture
async def topic(service):
    name = service.names.session_log
    await ensure_topics(service, only=[name])
    return name


async def values(service, topic, **bounds):
    return sorted([record.value async for record in read_topic(service, topic, **bounds)])


async def test_a_range_of_time_and_partitions_is_read_and_then_reading_ends(service, topic):
    assert await values(service, topic) == []
    start = int(time.time() * 1000) - 10
    await produce(
        service, topic, [{"value": b"%d" % n, "timestamp_ms": start + n, "partition": n % 2} for n in range(6)]
    )
    async with open_reader(service, topic) as reader:
        ranges = await reader.extent(since=start + 1, until=start + 4)
        assert [record.value async for record in reader.read(ranges)] == [b"1", b"2", b"3"]
    assert await values(service, topic, starts={0: 2, 1: 2}) == [b"4", b"5"]
    assert await values(service, topic, partitions=[1]) == [b"1", b"3", b"5"]
    assert await values(service, topic, since=start + 6) == []


async def test_aborted_records_are_skipped_and_a_trailing_marker_does_not_hang(service, topic):
    async with new_producer(service, transactional_id=topic) as producer:
        for value, end in ((b"aborted", producer.abort_transaction), (b"kept", producer.commit_transaction)):
            await producer.begin_transaction()
            await producer.send_and_wait(topic, value, partition=0)
            await end()
    await read_until(service, topic, 1)
    assert await values(service, topic) == [b"kept"]


async def test_a_header_name_that_is_not_utf8_is_read_as_a_worker_reads_it(service, topic):
    await produce_with_bad_header(service, topic, b"s", [b"a", b"b", b"c"])
    await produce(service, topic, [{"value": b"d", "partition": 0}])
    read = [(record.value, list(record.headers)) async for record in read_topic(service, topic)]
    assert read == [(b"a", []), (b"b", [("bad\ufffd", b"v")]), (b"c", []), (b"d", [])]
    async with open_reader(service, topic) as reader:
        assert [record.value async for record in reader.read({0: range(1, 2)})] == [b"b"]


async def test_a_missing_topic_or_partition_is_named(service, topic):
    with pytest.raises(TopicError, match="there is no topic absent"):
        await values(service, "absent")
    with pytest.raises(TopicError, match="has no partition 2"):
        await values(service, topic, partitions=[2])
