"""The client against a real worker."""

import asyncio
import json
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ctxstream.streams.client import (
    Backfill,
    BlockingClient,
    Client,
    ClientClosed,
    Conflict,
    HistoryGap,
    InvalidTurn,
    OverBudget,
    Superseded,
    TooLarge,
    TopicError,
)
from tests.support.commands import clean_environment
from tests.support.topics import read_all
from tests.support.waiting import TIMEOUT

pytestmark = pytest.mark.kafka


@pytest.fixture
def address(served):
    return {"brokers": served.service.brokers, "prefix": served.service.prefix, "timeout": TIMEOUT}


@pytest.fixture
async def client(address):
    async with Client(**address) as client:
        yield client


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def texts(reply):
    return [message["content"] for message in reply.request["messages"]]


async def test_each_call_returns_its_own_turns_reply(client, session_id):
    first = await client.send(session_id, "One", settings={"model": "gpt-4o-mini"}, metadata={"trace": 7})
    stored = await client.send(session_id, assistant("Two"))
    last = await client.send(session_id, "Three", id="t3")
    assert (first.metadata, stored.status, last.turn_id, last.seq) == ({"trace": 7}, "stored", "t3", 3)
    assert (last.request["model"], texts(last)) == ("gpt-4o-mini", ["One", "Two", "Three"])


async def test_overlapping_calls_do_not_mix(client, session_id):
    replies = await asyncio.gather(*(client.send(f"{session_id}-{n}", f"text {n}", id="same") for n in range(40)))
    assert [texts(reply) for reply in replies] == [[f"text {n}"] for n in range(40)]


async def test_each_instance_is_answered_on_its_own_partition_with_its_headers(served, address, session_id):
    async with Client(**address, reply_partition=0) as left, Client(**address, reply_partition=1) as right:
        await left.send(session_id, "One", headers={"from": "left"})
        await right.send(session_id, assistant("Two"), headers={"from": b"right"})
    records = await read_all(served.service, served.service.names.contexts)
    ours = [record for record in records if record.key == session_id.encode()]
    assert {dict(record.headers)["from"]: record.partition for record in ours} == {b"left": 0, b"right": 1}


async def test_a_turn_sent_again_adds_nothing(client, session_id):
    first = await client.send(session_id, "One", id="t1")
    again = await client.send(session_id, "One", id="t1")
    assert (again.seq, again.request) == (1, first.request)
    await client.send(session_id, assistant("Two"))
    with pytest.raises(Superseded):
        await client.send(session_id, "One", id="t1")


async def test_history_is_replaced_edited_deleted_rewound_and_forgotten(client, session_id):
    history = [
        {"role": "user", "content": "A", "id": "a"},
        assistant("B", id="b"),
        {"role": "user", "content": "C", "id": "c"},
    ]
    assert texts(await client.replace(session_id, history)) == ["A", "B", "C"]
    assert texts(await client.edit(session_id, "a", "Z", emit=True)) == ["Z", "B", "C"]
    assert texts(await client.send(session_id, "D", id="d", parent_id="b", rewind=True)) == ["Z", "B", "D"]
    assert (await client.delete(session_id, "d")).head_id == "b"
    assert (await client.forget(session_id)).head_id is None


async def test_errors_are_typed_and_say_whether_the_turn_was_applied(client, session_id):
    with pytest.raises(InvalidTurn, match="role") as invalid:
        await client.send(session_id, {"role": "robot", "content": "Hi"})
    with pytest.raises(OverBudget) as over:
        await client.send(
            session_id, "One", id="t1", overrides={"system_prompt": "word " * 500, "max_context_tokens": 50}
        )
    assert (invalid.value.applied, over.value.applied, over.value.reply.turn_id) == (False, True, "t1")
    await client.send(session_id, assistant("Two"))
    with pytest.raises(Conflict):
        await client.send(session_id, "Three", parent_id="t1")
    with pytest.raises(HistoryGap):
        await client.send(session_id, "Three", parent_id="unknown")


async def test_what_could_never_be_answered_is_refused_at_once(client, session_id):
    with pytest.raises(TooLarge):
        await client.send(session_id, "x" * 2**23)
    with pytest.raises(InvalidTurn, match="session_id"):
        await client.send("", "Hi")
    with pytest.raises(InvalidTurn, match="JSON"):
        await client.send(session_id, "Hi", metadata=object())


async def test_half_an_emoji_is_mended(client, session_id):
    reply = await client.send(session_id, "half an emoji \ud83d")
    assert reply.request["messages"][-1]["content"] == "half an emoji \ufffd"


async def test_a_gap_is_backfilled_with_settings_and_the_turn_tried_again(address, session_id):
    stored = [
        {"role": "user", "content": "A", "id": "a"},
        assistant("B", id="b"),
        {"role": "user", "content": "C", "id": "c"},
    ]

    async def load(asked):
        assert asked == session_id
        return Backfill(stored, {"model": "gpt-4o-mini"})

    async with Client(**address, load_history=load) as client:
        reply = await client.send(session_id, "C", id="c", parent_id="b")
    assert (texts(reply), reply.request["model"]) == (["A", "B", "C"], "gpt-4o-mini")


async def test_a_backfill_repairs_a_session_that_fell_behind(address, session_id):
    stored = [{"role": "user", "content": "A", "id": "a"}, assistant("B", id="b")]
    async with Client(**address, load_history=lambda _: stored) as client:
        await client.send(session_id, stored[0])
        assert texts(await client.send(session_id, "C", parent_id="b")) == ["A", "B", "C"]


async def test_a_backfill_does_not_overwrite_that_of_a_quicker_backend(address, client, session_id):
    stored = [{"role": "user", "content": "A", "id": "a"}, assistant("B", id="b")]

    async def load_slowly(_):
        await client.replace(session_id, [*stored, "from the other backend"])
        return stored

    async with Client(**address, load_history=load_slowly) as slow:
        with pytest.raises(Conflict):
            await slow.send(session_id, "C", parent_id="b")
    assert texts(await client.send(session_id, emit=True)) == ["A", "B", "from the other backend"]


@pytest.mark.parametrize("loaded", [None, ["a history without the parent"]])
async def test_a_gap_that_the_loader_cannot_fill_is_raised(address, session_id, loaded):
    async with Client(**address, load_history=lambda _: loaded) as client:
        with pytest.raises(HistoryGap):
            await client.send(session_id, "C", parent_id="b")


async def test_a_reply_of_megabytes_arrives_whole(client, session_id):
    image = "data:image/png;base64," + random.Random(1).randbytes(2 * 2**20).hex()
    content = [{"type": "text", "text": "What is this?"}, {"type": "image_url", "image_url": {"url": image}}]
    reply = await client.send(session_id, {"role": "user", "content": content})
    assert image in json.dumps(reply.request)


async def test_a_wrong_prefix_or_partition_is_named(address):
    with pytest.raises(TopicError, match=r"no topic absent\.turns"):
        await Client(**address | {"prefix": "absent"}).connect()
    with pytest.raises(TopicError, match="no partition 2"):
        await Client(**address, reply_partition=2).connect()


def test_threads_share_a_blocking_client_until_it_is_closed(address, session_id):
    with BlockingClient(**address) as client, ThreadPoolExecutor(4) as threads:
        replies = list(threads.map(lambda n: client.send(f"{session_id}-{n}", f"text {n}"), range(12)))
        with pytest.raises(HistoryGap):
            client.send(session_id, "Hi", parent_id="unknown")
    assert [texts(reply) for reply in replies] == [[f"text {n}"] for n in range(12)]
    with pytest.raises(ClientClosed):
        client.forget(session_id)


def test_a_blocking_call_from_an_async_load_history_raises_where_it_would_wait_for_itself(address, session_id):
    async def load_history(session_id):
        return other.history(session_id).messages

    with BlockingClient(**address) as other, BlockingClient(**address, load_history=load_history) as client:
        with pytest.raises(RuntimeError, match=r"would wait for ever.*load_history"):
            client.send(session_id, "Hi", parent_id="unknown")
        assert texts(other.send(session_id, "Hi")) == ["Hi"]


def output_of(program, served, session_id):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", program, session_id]
    result = subprocess.run(
        command, env=clean_environment(**served.env), capture_output=True, text=True, timeout=TIMEOUT
    )
    assert result.returncode == 0, result.stderr
    return result.stdout, result.stderr


FORKING_BACKEND = """
import os, sys
from ctxstream.streams.client import BlockingClient
client = BlockingClient(timeout=120)
client.send(sys.argv[1], "before")
if os.fork() == 0:
    print(client.send(sys.argv[1], "child").seq, flush=True)
    os._exit(0)
os.wait()
print(client.send(sys.argv[1], "parent").seq)
print([name for name in ("faust", "tiktoken", "toktok") if name in sys.modules])
"""


def test_a_backend_may_fork_and_exit_without_closing_and_loads_no_worker_code(served, session_id):
    assert output_of(FORKING_BACKEND, served, session_id) == ("2\n3\n[]\n", "")


FORK_DURING_A_CALL = """
import asyncio, os, signal, sys, threading
from ctxstream.streams.client import BlockingClient

client, paused, forked = BlockingClient(), threading.Event(), threading.Event()

def pause_while_handing_over(frame, event, _):
    if event == "call" and frame.f_code is asyncio.run_coroutine_threadsafe.__code__:
        paused.set()
        forked.wait()

def send():
    sys.setprofile(pause_while_handing_over)
    print(client.send(sys.argv[1], "parent").seq)

client.connect()
threading.Thread(target=send).start()
paused.wait()
if os.fork() == 0:
    signal.alarm(30)
    print(client.send(sys.argv[1], "child").seq, flush=True)
    os._exit(0)
os.wait()
forked.set()
"""


def test_a_child_forked_while_another_thread_is_inside_a_call_can_send(served, session_id):
    assert output_of(FORK_DURING_A_CALL, served, session_id) == ("1\n2\n", "")


CHILDREN_THAT_CLEAN_UP = """
import gc, multiprocessing, os, sys
from ctxstream.streams.client import BlockingClient

def work():
    global client
    with client:
        print(client.send(sys.argv[1], "child").seq, flush=True)
    client = None
    gc.collect()

client = BlockingClient()
client.send(sys.argv[1], "before")
child = multiprocessing.get_context("fork").Process(target=work)
child.start()
child.join()
if os.fork() == 0:
    sys.exit(work())
os.wait()
print(client.send(sys.argv[1], "parent").seq)
"""


def test_a_child_that_closes_its_client_and_exits_leaves_the_parents_connection_alone(served, session_id):
    assert output_of(CHILDREN_THAT_CLEAN_UP, served, session_id) == ("2\n3\n4\n", "")


CLOSED_BY_A_FINALIZER = """
import signal, sys
from ctxstream.streams.client import BlockingClient

class Backend:
    def __init__(self):
        self.client = BlockingClient()

    def __del__(self):
        self.client.close()

backend = Backend()
print(backend.client.send(sys.argv[1], "Hi").seq)
signal.alarm(20)
"""


def test_a_program_exits_although_it_closes_its_client_while_python_shuts_down(served, session_id):
    assert output_of(CLOSED_BY_A_FINALIZER, served, session_id) == ("1\n", "")


def test_a_client_works_in_one_event_loop_after_another_and_leaves_no_socket_open(address, session_id):
    client, open_before = Client(**address), len(os.listdir("/dev/fd"))
    assert [asyncio.run(client.send(session_id, text)).seq for text in ("One", "Two", "Three")] == [1, 2, 3]
    assert len(os.listdir("/dev/fd")) <= open_before
    asyncio.run(client.close())
    with pytest.raises(ClientClosed):
        asyncio.run(client.send(session_id, "Four"))
