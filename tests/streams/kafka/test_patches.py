from types import SimpleNamespace

import pytest
from aiokafka import TopicPartition
from aiokafka.errors import GroupLoadInProgressError
from aiokafka.protocol.commit import OffsetFetchRequest

from ctxstream.streams.kafka.patches import GroupMember
from ctxstream.streams.kafka.topics import ensure_topics


@pytest.mark.kafka
async def test_a_coordinator_that_is_still_loading_does_not_read_as_nothing_committed(service):
    await ensure_topics(service)
    tp = TopicPartition(f"{service.prefix}.turns", 0)
    async with GroupMember(
        bootstrap_servers=service.brokers, group_id=service.prefix, enable_auto_commit=False
    ) as member:
        member.assign([tp])
        await member.commit({tp: 7})
        send, loading = member._client.send, [True, True]

        async def send_as_just_after_a_restart(node, request, **options):
            if isinstance(request, OffsetFetchRequest) and loading and loading.pop():
                return SimpleNamespace(topics=[], error_code=GroupLoadInProgressError.errno)
            return await send(node, request, **options)

        member._client.send = send_as_just_after_a_restart
        assert (await member.committed_offsets([tp]))[tp].offset == 7
        assert not loading
