import asyncio
import os
import time

import pytest
from aiokafka.admin import NewPartitions, NewTopic
from confluent_kafka import Producer

from ctxstream.streams.client import Client, TooLarge
from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.kafka.connection import admin_client
from ctxstream.streams.kafka.errors import TopicError
from ctxstream.streams.kafka.layout import topic_specs
from ctxstream.streams.kafka.producer import open_writer
from ctxstream.streams.kafka.topics import ensure_topics, survey_topics
from ctxstream.streams.records.turn import MAX_TURN_BYTES
from ctxstream.streams.records.wire import MAX_RECORD_BYTES
from tests.support.topics import produce, read_all

pytestmark = pytest.mark.kafka


def with_kafka(service, **kafka):
    return ServiceConfig(brokers=service.brokers, prefix=service.prefix, kafka=kafka)


async def create(service, name, partitions=2, **configs):
    configs = {key.replace("_", "."): value for key, value in configs.items()}
    async with admin_client(service) as admin:
        await admin.create_topics([NewTopic(name, partitions, 1, topic_configs=configs)])


async def grow(service, topics, count):
    async with admin_client(service) as admin:
        await admin.create_partitions({topic: NewPartitions(count) for topic in topics})
    async with asyncio.timeout(60):
        while set((await survey_topics(service, only=topics)).partitions.values()) != {count}:
            await asyncio.sleep(0.05)


async def test_workers_that_start_together_agree_on_the_topics(service):
    results = [one.partitions for one in await asyncio.gather(*(ensure_topics(service) for _ in range(3)))]
    assert results == [{spec.name: 2 for spec in topic_specs(service)}] * 3
    report = await survey_topics(service)
    assert (report.problems, report.warnings) == ([], [])
    assert report.configs[service.names.history]["cleanup.policy"] == "compact"


async def test_the_first_writes_to_a_new_topic_are_not_overtaken(service):
    turns, partitions = service.names.turns, 60  # The more there are, the longer the broker takes to open them.
    producer = Producer({"bootstrap.servers": service.brokers, "linger.ms": 0, "log_level": 0})
    producer.list_topics(timeout=60)
    await ensure_topics(with_kafka(service, partitions=partitions), only=[turns])
    for number in range(100):
        producer.produce(turns, b"%d" % number, partition=0)
        await asyncio.sleep(0.002)
    assert producer.flush(60) == 0
    assert [int(record.value) for record in await read_all(service, turns)] == list(range(100))


async def test_the_largest_records_fit_even_if_they_do_not_compress(service):
    names = service.names
    await ensure_topics(service, only=[names.turns, names.contexts])
    for topic, size in ((names.turns, MAX_TURN_BYTES + 2**20), (names.contexts, MAX_RECORD_BYTES)):
        await produce(service, topic, [(b"s", os.urandom(size))])
        assert [len(record.value) for record in await read_all(service, topic)] == [size]


async def test_a_turn_carries_the_brokers_time_not_the_senders(service):
    turns, two_days_ago = service.names.turns, int(time.time() - 2 * 86400) * 1000
    await ensure_topics(service, only=[turns])
    await produce(service, turns, [{"value": b"{}", "timestamp_ms": two_days_ago}])
    [record] = await read_all(service, turns)
    assert record.at > two_days_ago + 86400_000


async def test_with_creation_off_missing_topics_are_named_and_none_is_made(service):
    with pytest.raises(TopicError, match=rf"missing.*{service.prefix}\.session-log.*topics print"):
        await ensure_topics(with_kafka(service, create_topics=False))
    assert (await survey_topics(service)).partitions == {}


async def test_a_changed_partition_count_is_refused_with_the_reason(service):
    await ensure_topics(service)
    with pytest.raises(TopicError, match=r"kafka\.partitions: 3.*would lose their history"):
        await ensure_topics(with_kafka(service, partitions=3))
    await grow(service, [service.names.session_log], 3)
    with pytest.raises(TopicError, match=r"session-log: 3, \S+history: 2"):
        await ensure_topics(with_kafka(service))


async def test_turns_and_contexts_may_grow(service):
    names = service.names
    await ensure_topics(service)
    await grow(service, [names.turns, names.contexts], 3)
    assert (await ensure_topics(service)).partitions[names.turns] == 3


async def test_a_history_that_expires_is_refused_and_a_small_limit_is_warned_of(service):
    names = service.names
    await create(service, names.history, cleanup_policy="compact,delete")
    await create(service, names.contexts, max_message_bytes="1000000")
    findings = await survey_topics(service, create=True, only=[names.history, names.contexts])
    assert findings.problems == [
        f"{names.history} has cleanup.policy=compact,delete, which loses records; it needs compact"
    ]
    assert any("contexts has max.message.bytes=1000000" in warning for warning in findings.warnings)


async def test_more_replicas_than_brokers_is_explained(service):
    with pytest.raises(TopicError, match=r"cannot create topic .*replication factor"):
        await ensure_topics(with_kafka(service, replication_factor=99))


@pytest.mark.parametrize(("size", "replicas", "in_sync"), [(1, 1, "1"), (2, 2, "1"), (3, 3, "2"), (9, 3, "2")])
def test_replication_follows_the_size_of_the_cluster(size, replicas, in_sync):
    specs = topic_specs(ServiceConfig(), size)
    assert {(spec.replication_factor, spec.configs["min.insync.replicas"]) for spec in specs} == {(replicas, in_sync)}


async def test_the_users_settings_replace_ours_or_leave_them_out(service):
    names = service.names
    chosen = {"all": {"segment": {"ms": 600_000}}, "contexts": {"segment.ms": False, "retention.bytes": 10**9}}
    service = with_kafka(service, partitions=1, topic_settings=chosen, max_message_bytes=2**21)
    await ensure_topics(service, only=[names.turns, names.contexts])
    report = await survey_topics(with_kafka(service), only=[names.turns, names.contexts])
    turns, contexts = report.configs[names.turns], report.configs[names.contexts]
    assert (turns["segment.ms"], turns["max.message.bytes"]) == ("600000", "2097152")
    assert (contexts["segment.ms"], contexts["retention.bytes"]) == ("604800000", "1000000000")


@pytest.mark.parametrize(
    ("table", "cause"), [({"cleanup.policy": "delete"}, "would lose records"), ({"segment.ms": "1d"}, "whole number")]
)
def test_a_wrong_topic_setting_is_refused(table, cause):
    with pytest.raises(ValueError, match=cause):
        ServiceConfig(kafka={"topic_settings": {"history": table}})


async def test_the_client_calls_a_turn_too_large_that_someone_elses_topic_refuses(service):
    names = service.names
    await create(service, names.turns, max_message_bytes="20000")
    await ensure_topics(service, only=[names.turns, names.contexts])
    async with Client(service.brokers, prefix=service.prefix) as client:
        with pytest.raises(TooLarge, match=r"max\.message\.bytes"):
            await client.send("s", os.urandom(50_000).hex())


@pytest.mark.parametrize("codec", ["gzip", "snappy", "lz4", "none"])
async def test_every_codec_is_written_and_read(service, codec):
    service, turns = with_kafka(service, partitions=1, compression=codec), service.names.turns
    await ensure_topics(service, only=[turns])
    async with open_writer(service, turns) as writer:
        await writer.deliver(b"s", b"word " * 1000)
    assert [record.value for record in await read_all(service, turns)] == [b"word " * 1000]
