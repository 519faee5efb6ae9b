"""One worker on real Kafka. Its cache is off, so sessions keep being read back from disk."""

import asyncio
import base64
import json
import random
import uuid

import pytest
from confluent_kafka import Producer

from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.kafka.layout import partition_of
from tests.streams.worker.backend import Backend, assert_counted_once, error_code, metric, texts, user
from tests.support.commands import Commands
from tests.support.topics import produce_with_bad_header
from tests.support.waiting import wait_until

pytestmark = pytest.mark.kafka


@pytest.fixture(scope="module")
def stack(brokers, tmp_path_factory):
    prefix = f"test-{uuid.uuid4().hex[:10]}"
    service = ServiceConfig(brokers=brokers, prefix=prefix, kafka={"partitions": Commands.PARTITIONS})
    with Commands(tmp_path_factory.mktemp("worker"), brokers, prefix) as commands, Backend(service) as backend:
        yield backend, commands.worker("process", "--set", "worker.cache_bytes=0", "--set", "window.max_messages=40")


@pytest.fixture
def backend(stack):
    return stack[0]


@pytest.fixture
def worker(stack):
    return stack[1]


def assistant(text):
    return {"role": "assistant", "content": text}


def test_a_reply_echoes_metadata_and_headers_on_the_partition_asked_for(backend):
    for partition in (0, 1):
        reply = backend.ask("echo", "Hi", metadata={"n": 1}, reply_partition=partition, headers=[("trace", b"\xff1")])
        assert (reply["status"], reply["metadata"]) == ("ok", {"n": 1})
        assert (reply["partition"], reply["headers"]) == (partition, [("trace", b"\xff1")])


def test_sessions_evicted_while_their_writes_are_in_flight_lose_nothing(backend, worker):
    backend.send_backlog(sessions=30, turns=range(20))
    backend.reply_to("s29", "19")
    wait_until(lambda: sum(reply["turn_id"].isdigit() for reply in backend.poll()) >= 600)
    assert_counted_once([reply for reply in backend.replies if reply["turn_id"].isdigit()], 30, 20)
    backend.ask("evictor", "Hi")
    backend.await_committed()
    backend.ask("evictor", "Hi again")
    wait_until(lambda: metric(worker, "cached_sessions") == 1, "the cache to shrink")


def test_edit_delete_rewind_and_replace(backend):
    for name, message in [("a", user("one")), ("b", assistant("two")), ("c", user("three")), ("d", assistant("four"))]:
        backend.send("ops", message, id=name)
    backend.send("ops", "ONE", op="edit", message_id="a")
    assert texts(backend.ask("ops", op="delete", message_id="d", emit=True)) == ["ONE", "two", "three"]
    assert error_code(backend.ask("ops", "again", parent_id="b")) == "conflict"
    assert error_code(backend.ask("ops", "again", parent_id="unknown")) == "history_gap"
    assert texts(backend.ask("ops", "again", parent_id="b", rewind=True)) == ["ONE", "two", "again"]
    assert texts(backend.ask("ops", op="replace", messages=[user("anew")])) == ["anew"]
    assert texts(backend.ask("ops", op="replace", if_absent=True, messages=[user("no")], emit=True)) == ["anew"]


def test_a_retried_id_adds_nothing(backend):
    first = backend.ask("retry", "Hi", id="once")
    assert backend.ask("retry", "Hi", id="once")["request"] == first["request"]
    assert backend.ask("retry", "More")["seq"] == 2
    assert error_code(backend.ask("retry", "Hi", id="once")) == "superseded"


def test_parallel_results_from_different_senders_make_one_request(backend):
    calls = [{"id": name, "type": "function", "function": {"name": "f", "arguments": "{}"}} for name in "xy"]
    backend.ask("tools", "Both, please")
    backend.ask("tools", {"role": "assistant", "content": None, "tool_calls": calls}, id="calls")
    for partition, name in enumerate("xy"):
        result = {"role": "tool", "tool_call_id": name, "content": name}
        turn = {"session_id": "tools", "id": name, "parent_id": "calls", "message": result}
        backend.write(backend.names.turns, None, json.dumps(turn), partition=partition)
    first, second = sorted((backend.reply_to("tools", name) for name in "xy"), key=lambda reply: reply["seq"])
    assert (first["status"], len(first["pending_tool_call_ids"])) == ("stored", 1)
    assert sorted(texts(second)[-2:]) == ["x", "y"]


def test_forget_leaves_no_text_in_the_table_and_tells_the_summarizer(backend):
    backend.ask("private", "my secret")
    wait_until(lambda: b"my secret" in b"".join(backend.stored_rows("private")))
    backend.ask("private", op="forget")
    wait_until(lambda: b"my secret" not in b"".join(backend.stored_rows("private")), "the tombstones")
    requests = [json.loads(record.value) for record in backend.read(backend.names.summary_requests)]
    assert ("private", "forget") in [(request["session_id"], request["kind"]) for request in requests]


def test_the_window_deletes_the_rows_that_it_trims(backend):
    for number in range(100):
        last = backend.send("long", f"message {number}")
    assert texts(backend.reply_to("long", last))[-1] == "message 99"
    backend.await_committed()
    assert len(backend.stored_rows("long")) <= 41


@pytest.mark.parametrize(
    "value", [b"{broken", b"", None, b'{"message": {"role": "king"}}', b'{"settings": {"model": 7}}', b"[" * 100_000],
    ids=["broken", "empty", "null", "role", "settings", "deep"],
)  # fmt: skip
def test_a_bad_turn_is_answered_and_kept_and_changes_nothing(backend, value):
    session = f"bad-{uuid.uuid4()}"
    backend.write(backend.names.turns, session, value)
    assert backend.reply_to(session)["status"] == "error"
    [letter] = wait_until(lambda: backend.dead_letters(session))
    assert letter["topic"] == backend.names.turns
    assert letter["value"] == (None if value is None else base64.b64encode(value).decode())
    assert backend.ask(session, "Hi")["seq"] == 1


def test_a_header_name_that_is_not_utf8_does_not_stall_its_partition(backend):
    turns = [json.dumps({"id": f"h{number}", "message": user("Hi")}).encode() for number in range(3)]
    asyncio.run(produce_with_bad_header(backend.service, backend.names.turns, b"header", turns))
    assert backend.reply_to("header", "h2")["seq"] == 3
    assert backend.reply_to("header", "h1")["headers"] == [("bad\ufffd", b"v")]


def test_foreign_records_on_the_session_log_are_set_aside(backend):
    home = partition_of(b"foreign", 2)
    envelope = {"v": 1, "kind": "turn", "partition": 99, "offset": 0, "at": 1}
    strays = [
        (b"not JSON", home),
        (None, home),
        (json.dumps(envelope | {"turn": {"message": user("misplaced")}}), 1 - home),
        (json.dumps(envelope | {"turn": {"messages": 7}}, separators=(",", ":")), home),
    ]
    before = len(backend.dead_letters())
    for value, partition in strays:
        backend.write(backend.names.session_log, "foreign", value, partition=partition)
    wait_until(lambda: len(backend.dead_letters()) == before + len(strays), "the dead letters")
    assert texts(backend.ask("foreign", "Hi")) == ["Hi"]


def test_aborted_transactions_are_not_read_and_markers_are_committed_past(backend):
    producer = Producer(backend.client | {"transactional.id": backend.service.prefix})
    producer.init_transactions(60)
    for text, finish in [("aborted", producer.abort_transaction), ("kept", producer.commit_transaction)] * 2:
        producer.begin_transaction()
        producer.produce(backend.names.turns, json.dumps({"message": user(text)}), "transactional")
        producer.flush()
        finish()
    assert texts(backend.ask("transactional", "last")) == ["kept", "kept", "last"]
    producer.begin_transaction()
    producer.produce(backend.names.turns, b"aborted", "transactional")
    producer.flush()
    producer.abort_transaction()
    backend.await_committed()


@pytest.mark.slow
def test_a_million_token_context_is_delivered(backend):
    chance = random.Random(1)
    messages = [user(" ".join(str(chance.randrange(10**6)) for _ in range(17_000))) for _ in range(20)]
    reply = backend.ask("huge", messages=messages, settings={"model": "unlisted", "max_context_tokens": 2_000_000})
    assert reply["tokens"]["context"] > 1_000_000
    assert texts(reply) == [message["content"] for message in messages]


def test_health_and_gauges(backend, worker):
    backend.ask("health", "Hi")
    assert worker.get("/healthz").status_code == worker.get("/readyz").status_code == 200
    wait_until(lambda: metric(worker, "live_sessions") > 0 and metric(worker, "consumer_lag") == 0)
    assert metric(worker, "turn_latency_seconds_count") == metric(worker, "turns_total") > 0
    assert all(json.loads(line)["logger"].startswith("ctxstream") for line in worker.output().splitlines())
