"""aiokafka's own producer, with a real broker whose answers are changed as they are read."""

import asyncio
import socket
import time

import pytest
from aiokafka.protocol.api import Response
from aiokafka.structs import BrokerMetadata

from ctxstream.streams.kafka.errors import ClusterError
from ctxstream.streams.observability.metrics import WorkerMetrics
from tests.support.topics import read_all
from tests.support.waiting import TIMEOUT

pytestmark = pytest.mark.kafka


@pytest.fixture
def next_answers(monkeypatch):
    """Append an error code and a throttle time in milliseconds for each of the coming writes."""
    answers, decode = [], Response.decode.__func__

    def decode_and_change(kind, data):
        response = decode(kind, data)
        if kind.__name__.startswith("Produce") and answers:
            code, response.throttle_time_ms = answers.pop(0)
            [(_, shares)] = response.topics
            shares[:] = [(partition, code, *rest) for partition, _, *rest in shares]
        return response

    monkeypatch.setattr(Response, "decode", classmethod(decode_and_change))
    return answers


async def write(writer, value):
    await asyncio.wait_for(await writer.write(b"key", value), TIMEOUT)


async def test_a_write_outlasts_passing_errors_and_is_stored_once(service, writer, next_answers):
    next_answers += [(code, 0) for code in (2, 8, 9, 13, 72, 74, 75, 89, 100)]
    await write(writer, b"a")
    assert next_answers == []
    assert [record.value for record in await read_all(service, writer.topic)] == [b"a"]


@pytest.mark.parametrize(("code", "blames_codec"), [(76, True), (87, False), (999, False)])
async def test_a_refusal_shows_its_code(writer, next_answers, code, blames_codec):
    next_answers.append((code, 0))
    with pytest.raises(ClusterError, match=f"Error {code}") as refusal:
        await write(writer, b"a")
    assert ("kafka.compression" in str(refusal.value)) == blames_codec


async def test_a_throttled_client_holds_off_and_counts_the_time(writer, next_answers):
    def counted():
        lines = WorkerMetrics("process").render(ready=True).splitlines()
        return next(float(line.split()[1]) for line in lines if line.startswith(b"ctxstream_kafka_throttled_seconds"))

    before, began = counted(), time.monotonic()
    next_answers.append((0, 400))
    await write(writer, b"a")
    await write(writer, b"b")
    assert time.monotonic() - began >= 0.4
    assert counted() - before == pytest.approx(0.4)


async def test_a_client_whose_brokers_have_all_moved_goes_back_to_the_configured_address(service, writer):
    client = (await writer.connect()).client
    with socket.socket() as former:
        former.bind(("127.0.0.1", 0))  # It does not listen, so it refuses connections.
        known = client.cluster._brokers
        known |= {node: BrokerMetadata(node, *former.getsockname(), None) for node in known}
        for connection in client._conns.values():
            connection.close()
        await write(writer, b"a")
    assert [record.value for record in await read_all(service, writer.topic)] == [b"a"]
