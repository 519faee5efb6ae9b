"""The client when the worker or the broker is away."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from ctxstream.cli.local.broker import LocalBroker
from ctxstream.cli.local.child import free_port
from ctxstream.streams.client import BlockingClient, BrokerUnreachable, Client, ClientClosed, ReplyTimeout
from ctxstream.streams.kafka.topics import ensure_topics
from tests.support.commands import Commands
from tests.support.topics import produce, read_until
from tests.support.waiting import TIMEOUT

pytestmark = pytest.mark.kafka


@pytest.fixture
async def unserved(service):
    names = service.names
    await ensure_topics(service, only=[names.turns, names.contexts])
    async with Client(service.brokers, prefix=service.prefix, reply_partition=0, timeout=TIMEOUT) as client:
        yield client


async def test_no_broker_is_said_at_once():
    with pytest.raises(BrokerUnreachable, match="Connection refused"):
        await Client(f"127.0.0.1:{free_port()}").send("s", "Hi")


@pytest.fixture
def silent():
    """Accepts connections, and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server


def test_the_time_out_covers_connecting_and_callers_share_one_attempt(silent):
    client = BlockingClient(f"127.0.0.1:{silent.getsockname()[1]}", timeout=0.3)
    with ThreadPoolExecutor(5) as threads:
        calls = [threads.submit(client.send, "s", "Hi") for _ in range(5)]
    client.close()
    for call in calls:
        assert isinstance(call.exception(), BrokerUnreachable) and "no answer in 0.3 s" in str(call.exception())
    silent.accept()[0].close()
    silent.setblocking(False)
    with pytest.raises(BlockingIOError):
        silent.accept()


async def test_closing_ends_a_call_that_is_still_connecting(silent):
    client = Client(f"127.0.0.1:{silent.getsockname()[1]}", timeout=TIMEOUT)
    waiting = asyncio.create_task(client.send("s", "Hi"))
    await asyncio.sleep(0)
    await client.close()
    with pytest.raises(ClientClosed):
        await waiting


async def test_a_time_out_names_the_turn(unserved):
    with pytest.raises(ReplyTimeout, match=r"no reply to turn \w+ in 0\.2 s") as raised:
        await unserved.send("s", "Hi", timeout=0.2)
    assert isinstance(raised.value, TimeoutError)
    assert raised.value.turn_id in str(raised.value)


async def test_closing_ends_the_calls_that_wait(service, unserved):
    waiting = asyncio.create_task(unserved.send("s", "Hi"))
    await read_until(service, service.names.turns, 1)
    await unserved.close()
    with pytest.raises(ClientClosed):
        await waiting


async def test_copies_of_an_earlier_reply_and_junk_are_dropped(service, unserved):
    names = service.names

    def answer(turn, seq):
        value = b'{"session_id":"s","turn_id":"t","status":"stored","seq":%d,"head_id":null,"config":""}' % seq
        return {"key": b"s", "value": value, "headers": list(turn.headers), "partition": 0}

    call = asyncio.create_task(unserved.send("s", "Hi", id="t"))
    [first] = await read_until(service, names.turns, 1)
    await produce(service, names.contexts, [{"value": b"junk", "partition": 0}, answer(first, 1), answer(first, 1)])
    assert (await call).seq == 1
    call = asyncio.create_task(unserved.send("s", "Hi", id="t"))
    [_, second] = await read_until(service, names.turns, 2)
    await produce(service, names.contexts, [answer(first, 1), answer(second, 2)])
    assert (await call).seq == 2


@pytest.mark.slow
async def test_turns_sent_during_a_broker_restart_are_applied_once(tmp_path):
    with LocalBroker(tmp_path / "kafka") as broker, Commands(tmp_path, broker.address, "ctx") as commands:
        commands.worker("process")
        async with Client(broker.address, timeout=TIMEOUT) as client:
            await client.send("s", "One")
            await asyncio.to_thread(broker.kill)
            with pytest.raises(ReplyTimeout, match="has not acknowledged") as raised:
                await client.send("s", {"role": "assistant", "content": "Two"}, timeout=1)
            again = client.send("s", {"role": "assistant", "content": "Two"}, id=raised.value.turn_id)
            await asyncio.gather(again, asyncio.to_thread(broker.start))
            reply = await client.send("s", "Three")
            assert [message["content"] for message in reply.request["messages"]] == ["One", "Two", "Three"]

            await asyncio.to_thread(broker.kill)
            with pytest.raises(ReplyTimeout):
                await client.send("s", "Never acknowledged", timeout=1)
            await asyncio.wait_for(client.close(), TIMEOUT)
