import asyncio
from unittest.mock import AsyncMock, Mock

import pytest
from aiokafka.errors import RequestTimedOutError
from aiokafka.protocol.fetch import FetchRequest

from ctxstream.streams.kafka.client import Client, with_failover
from ctxstream.streams.kafka.connection import client_options
from ctxstream.streams.kafka.fetcher import Fetcher

pytestmark = pytest.mark.kafka


@pytest.fixture
async def client(service, writer):
    client = with_failover(Client(**client_options(service), request_timeout_ms=2000))
    await client.bootstrap()
    await client.set_topics([writer.topic])
    yield client
    await client.close()


async def news(fetcher, offsets):
    shares = await fetcher.fetch(fetcher.leader(0), offsets, wait_ms=50)
    return {share.tp.partition: [record.value for record in share] for share in shares}


async def test_each_fetch_starts_at_the_offsets_that_the_caller_names(client, writer):
    for value in (b"a", b"b"):
        await (await writer.write(b"k", value, partition=0))
    await (await writer.write(b"k", b"c", partition=1))
    fetcher = Fetcher(client, writer.topic)
    assert await news(fetcher, {0: 1}) == {0: [b"b"]}
    assert await news(fetcher, {0: 1}) == {0: [b"b"]}
    assert await news(fetcher, {0: 0}) == {0: [b"a", b"b"]}
    assert await news(fetcher, {0: 2, 1: 0}) == {0: [], 1: [b"c"]}
    assert await news(fetcher, {0: 2}) == {0: []}


async def test_a_fetch_that_gets_no_answer_times_out_and_the_next_one_connects_again(client, writer):
    fetcher = Fetcher(client, writer.topic)
    endless = FetchRequest(600_000, 1, 1024, 1, [(writer.topic, [(0, 0, 1024)])])
    with pytest.raises(RequestTimedOutError):
        await asyncio.wait_for(client.send(fetcher.leader(0), endless, group=writer.topic), 60)
    assert await news(fetcher, {0: 0}) == {0: []}


async def test_a_failed_fetch_asks_who_leads_before_it_pauses():
    client = Mock(send=AsyncMock(side_effect=RequestTimedOutError))
    fetching = asyncio.create_task(Fetcher(client, "turns").fetch(0, {0: 0}, wait_ms=0))
    await asyncio.sleep(0)
    assert client.force_metadata_update.called
    assert not fetching.done()
    assert await fetching == []
