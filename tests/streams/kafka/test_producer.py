import asyncio
import os
import signal

import pytest

from ctxstream.cli.local.broker import LocalBroker
from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.kafka.producer import open_writer
from ctxstream.streams.kafka.topics import ensure_topics
from tests.support.topics import read_all
from tests.support.waiting import TIMEOUT

pytestmark = [pytest.mark.kafka, pytest.mark.slow]


async def test_a_delivery_outlasts_the_producer_that_it_was_queued_on(tmp_path):
    with LocalBroker(tmp_path) as broker:
        service = ServiceConfig(brokers=broker.address, kafka={"partitions": 1})
        turns = service.names.turns
        await ensure_topics(service, only=[turns])
        async with open_writer(service, turns) as writer:
            await writer.deliver(b"s", b"first")
            os.kill(broker.child.pid, signal.SIGSTOP)
            try:
                delivery = asyncio.create_task(writer.deliver(b"s", b"second"))
                await asyncio.sleep(0.1)
                await writer.close()  # As when another write has failed.
            finally:
                os.kill(broker.child.pid, signal.SIGCONT)
            await asyncio.wait_for(delivery, TIMEOUT)
        assert {record.value for record in await read_all(service, turns)} == {b"first", b"second"}
