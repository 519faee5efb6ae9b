"""Inspect and change the workers' consumer groups and topics from outside the groups."""

import asyncio
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

from aiokafka import AIOKafkaConsumer, TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient, NewPartitions
from aiokafka.structs import OffsetAndMetadata

from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.kafka.connection import RETRY_SECONDS, admin_client, open_consumer
from ctxstream.streams.kafka.errors import BrokerUnreachable, ClusterError
from ctxstream.streams.kafka.topics import await_leaders, partition_counts
from ctxstream.streams.system.terminal import counted

Partition = TypeVar("Partition")

_ATTEMPTS = 150
_COORDINATOR_IS_BUSY = (
    errors.GroupCoordinatorNotAvailableError,
    errors.GroupLoadInProgressError,
    errors.NotCoordinatorForGroupError,
)


class Cluster:
    """Offsets are by partition number, and commits are those of the `process` workers."""

    def __init__(self, service: ServiceConfig, admin: AIOKafkaAdminClient, consumer: AIOKafkaConsumer) -> None:
        self.service, self.names = service, service.names
        self._admin, self._consumer = admin, consumer

    async def require_stopped(self, *workers: str) -> None:
        """Raise `ClusterError` if a worker of one of these kinds, `process` or `summarize`, is in its group."""
        for worker in workers:
            if members := await _member_count(self._admin, group := getattr(self.names, f"{worker}_group")):
                raise ClusterError(
                    f"stop every `{worker}` worker first: the group {group} has {counted(members, 'member')}. "
                    "One that was killed counts until its session times out, some seconds later"
                )

    async def extent(self, topic: str) -> dict[int, range]:
        """Return the offsets that each partition holds now."""
        partitions = await self._partitions(topic)
        starts, ends = await self._consumer.beginning_offsets(partitions), await self._consumer.end_offsets(partitions)
        return {tp.partition: range(starts[tp], ends[tp]) for tp in partitions}

    async def committed(self, topic: str) -> dict[int, OffsetAndMetadata]:
        """Return the commits of those partitions that have one."""
        found = await committed_offsets(self._admin, self.names.process_group, await self._partitions(topic))
        return {tp.partition: commit for tp, commit in found.items() if commit.offset >= 0}

    async def lost(self, topic: str) -> dict[int, range]:
        """Return the offsets that Kafka deleted before the workers had finished them."""
        beginnings = {partition: held.start for partition, held in (await self.extent(topic)).items()}
        return gaps(await self.committed(topic), beginnings)

    async def commit(self, topic: str, offsets: Mapping[int, OffsetAndMetadata]) -> None:
        """Commit all of the offsets or none. Kafka accepts this only while the group has no member."""
        by_partition = {TopicPartition(topic, number): commit for number, commit in offsets.items()}
        self._consumer.assign(list(by_partition))
        self._consumer.pause(*by_partition)
        try:
            await self._consumer.commit(by_partition)
        except errors.CommitFailedError:
            raise ClusterError("a `process` worker has started: stop it, and run this again") from None

    async def grow(self, topics: Collection[str], count: int) -> None:
        """Give each topic at least `count` partitions, and wait until they take writes."""
        counts = await partition_counts(self.service, *topics)
        if short := {topic: NewPartitions(count) for topic in topics if counts[topic] < count}:
            await self._admin.create_partitions(short)
        while min((await partition_counts(self.service, *topics)).values()) < count:
            await asyncio.sleep(RETRY_SECONDS)
        await await_leaders(self.service, dict.fromkeys(topics, count))

    async def _partitions(self, topic: str) -> list[TopicPartition]:
        return [TopicPartition(topic, number) for number in range((await partition_counts(self.service, topic))[topic])]


@asynccontextmanager
async def open_cluster(service: ServiceConfig) -> AsyncIterator[Cluster]:
    """Connect for the length of the block, inside which Kafka's failures become `ClusterError`."""
    group = service.names.process_group  # The consumer never subscribes, so it commits for this without joining.
    async with admin_client(service) as admin, open_consumer(service, group_id=group) as consumer:
        yield Cluster(service, admin, consumer)


def gaps(committed: Mapping[Partition, OffsetAndMetadata], offsets: Mapping[Partition, int]) -> dict[Partition, range]:
    """Return the uncommitted range below each of the offsets, for the partitions that have one.

    A partition with no commit counts as unread, because Kafka also deletes the commits of a group that is away.
    """
    below = {one: range(committed[one].offset if one in committed else 0, offset) for one, offset in offsets.items()}
    return {partition: gap for partition, gap in below.items() if gap}


async def committed_offsets(
    admin: AIOKafkaAdminClient, group: str, partitions: Collection[TopicPartition]
) -> dict[TopicPartition, OffsetAndMetadata]:
    """Return the group's commits, with offset -1 where there is none. It waits a while for a busy coordinator."""
    for _ in range(_ATTEMPTS):
        with suppress(*_COORDINATOR_IS_BUSY):
            found = await admin.list_consumer_group_offsets(group, partitions=list(partitions))
            # A coordinator that is still loading lists no partition, which must not be read as "start again".
            if len(found) == len(partitions):
                return dict(found)
        await asyncio.sleep(RETRY_SECONDS)
    raise BrokerUnreachable(f"the coordinator of the group {group} does not answer")


async def _member_count(admin: AIOKafkaAdminClient, group: str) -> int:
    for _ in range(_ATTEMPTS):
        with suppress(*_COORDINATOR_IS_BUSY):
            [response] = await admin.describe_consumer_groups([group])
            [(code, *_, members)] = [description[:6] for description in response.groups]
            if code:
                raise errors.for_code(code)(group)
            return len(members)
        await asyncio.sleep(RETRY_SECONDS)
    raise BrokerUnreachable(f"the coordinator of the group {group} does not answer")
