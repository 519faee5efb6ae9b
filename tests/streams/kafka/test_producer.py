import asyncio
import os
import signal
from contextlib import ExitStack

import pytest

from ctxstream.cli.local.broker import LocalBroker
from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.kafka.errors import BrokerUnreachable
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


async def test_a_flush_fails_while_the_cluster_is_away(tmp_path, monkeypatch):
    monkeypatch.setattr("ctxstream.streams.kafka.producer._PATIENCE_SECONDS", 0.1)
    with ExitStack() as running:
        broker = running.enter_context(LocalBroker(tmp_path))
        service = ServiceConfig(brokers=broker.address, kafka={"partitions": 1})
        await ensure_topics(service, only=[service.names.turns])
        async with open_writer(service, service.names.turns) as writer:
            await writer.deliver(b"s", b"first")
            running.close()
            await writer.add(b"s", b"second")
            with pytest.raises(BrokerUnreachable, match="cannot reach Kafka"):
                await asyncio.wait_for(writer.flush(), TIMEOUT)
