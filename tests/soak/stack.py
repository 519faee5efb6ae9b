"""A broker and real worker processes, under one folder."""

import asyncio
import shutil
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

from confluent_kafka import Consumer, KafkaException, TopicPartition

from ctxstream.cli.local.broker import LocalBroker
from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.kafka.topics import ensure_topics
from tests.support.cluster import KAFKAS_OWN_TIMINGS, LocalCluster
from tests.support.commands import Commands
from tests.support.waiting import wait_until

PREFIX = "soak"
PARTITIONS = 6


class Stack:
    """A running broker with its topics. `commands` starts workers on them."""

    def __init__(self, folder, broker, commands):
        self.folder, self.broker, self.commands = folder, broker, commands
        self.service = ServiceConfig(brokers=broker.address, prefix=PREFIX)
        self.names = self.service.names
        self.ends_before_repartition = []
        asyncio.run(ensure_topics(self.service))

    def consumer(self, group="soak-observer"):
        """Never subscribes, so it can look at a group without joining it."""
        options = {"enable.auto.commit": False, "fetch.wait.max.ms": 100, "fetch.queue.backoff.ms": 10, "log_level": 0}
        return Consumer({"bootstrap.servers": self.broker.address, "group.id": group, **options})

    def ends(self, topic):
        """The end offset of each partition."""
        with closing(self.consumer()) as consumer:
            numbers = sorted(consumer.list_topics(topic, 60).topics[topic].partitions)
            return [consumer.get_watermark_offsets(TopicPartition(topic, one), timeout=60)[1] for one in numbers]

    def await_caught_up(self, timeout=600):
        """Until the workers have committed all that is on `turns` now, and all that this put in the session log."""
        consumer = self.consumer(self.names.process_group)
        for topic in (self.names.turns, self.names.session_log):
            ends = self.ends(topic)
            partitions = [TopicPartition(topic, number) for number in range(len(ends))]
            wait_until(lambda p=partitions, e=ends: _reached(consumer, p, e), f"the workers to finish {topic}", timeout)
        consumer.close()


def _reached(consumer, partitions, ends):
    try:
        committed = consumer.committed(partitions, timeout=10)
    except KafkaException:
        return False
    return all(max(partition.offset, 0) >= end for partition, end in zip(committed, ends, strict=True))


@contextmanager
def running_stack(three_brokers=False):
    """The folder, with every log and topic, is kept if something fails."""
    folder = Path(tempfile.mkdtemp(prefix="ctxstream-soak-"))
    kafka = folder / "kafka"
    broker = LocalCluster(kafka, KAFKAS_OWN_TIMINGS) if three_brokers else LocalBroker(kafka, quick_start=False)
    commands = Commands(folder, broker.address, PREFIX, PARTITIONS)
    try:
        broker.start()
        yield Stack(folder, broker, commands)
    except BaseException:
        print(f"logs and topics are kept in {folder}")
        raise
    else:
        shutil.rmtree(folder, ignore_errors=True)
    finally:
        for child in commands._children:
            child.kill()
        broker.kill()
