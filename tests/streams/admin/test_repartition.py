import asyncio
import json
import time
from contextlib import suppress

import pytest
from aiokafka import AIOKafkaProducer
from confluent_kafka.admin import NewPartitions

from ctxstream.streams.admin.cluster import Cluster
from ctxstream.streams.admin.repartition import repartition
from ctxstream.streams.client import BlockingClient
from ctxstream.streams.kafka.topics import await_leaders
from ctxstream.streams.records.events import ExpireEvent, SummaryEvent
from ctxstream.streams.records.ingest import ingest
from ctxstream.streams.storage.codec import encode_event
from ctxstream.streams.storage.rows import split_row_key
from tests.streams.worker.backend import assert_counted_once, error_code, last_words, texts
from tests.support.histories import chat
from tests.support.sessions import WITH_LLM
from tests.support.topics import produce
from tests.support.waiting import wait_until

pytestmark = pytest.mark.kafka
SESSIONS = 12


def partitions(count):
    return {"CTXSTREAM_KAFKA_PARTITIONS": str(count)}


def log_unfinished(backend, events):
    """As ingest and the LLM worker leave them when the session agent has not got that far."""
    records = [(event.session_id.encode(), encode_event(event)) for event in events]
    asyncio.run(produce(backend.service, backend.names.session_log, records))


def ingested(backend, numbers):
    backend.send_backlog(SESSIONS, numbers)
    events = (ingest(record).event for record in backend.read(backend.names.turns))
    return [event for event in events if event.turn_id in map(str, numbers)]


class Killed(Exception):
    pass


@pytest.mark.slow
def test_runs_that_die_at_ever_later_writes_lose_nothing_while_backends_go_on(backend, commands, monkeypatch):
    worker = commands.worker("process")
    backend.send_backlog(SESSIONS, range(3))
    backend.await_answers(SESSIONS * 3)
    worker.stop()
    log_unfinished(backend, ingested(backend, range(3, 5)))

    def mortal(method):
        async def call(*arguments, **options):
            nonlocal writes_left
            if (writes_left := writes_left - 1) < 0:
                raise Killed
            return await method(*arguments, **options)

        return call

    for kind, name in ((AIOKafkaProducer, "send"), (Cluster, "commit"), (Cluster, "grow")):
        monkeypatch.setattr(kind, name, mortal(getattr(kind, name)))
    turns = 5
    for limit in range(1, 200, 3):
        writes_left = limit
        with suppress(Killed):
            asyncio.run(repartition(backend.service, 5))
            break
        backend.send_backlog(SESSIONS, [turns])
        turns += 1
        if limit == 10:
            assert "is unfinished" in last_words(commands.worker("process", env=partitions(5), ready=False))
            assert "--partitions 5" in commands.run("repartition", "--partitions", 6).stderr
    assert turns > 15

    commands.worker("process", env=partitions(5), data_dir=worker.data_dir, ready=False)
    commands.worker("process", env=partitions(5))
    backend.await_answers(SESSIONS * turns)
    assert_counted_once(backend.replies, SESSIONS, turns)
    assert backend.dead_letters() == []
    rows = {(record.partition, record.key): record.value for record in backend.read(backend.names.history)}
    homes = {(split_row_key(key)[0], partition) for (partition, key), value in rows.items() if value}
    assert len(homes) == SESSIONS and len({partition for _, partition in homes}) > 2

    replayed = commands.run("replay", "--topic", "session-log", "--output", "-", "--jobs", 1)
    replies = list(map(json.loads, replayed.stdout.splitlines()))
    assert_counted_once(replies, SESSIONS, turns)
    assert len(replies) == SESSIONS * turns


@pytest.mark.slow
def test_waiting_summaries_and_expiry_ticks_and_ended_sessions_survive(backend, commands):
    options = ("--set", "max_context_tokens=600", "--set", f"summarizer={json.dumps(WITH_LLM['summarizer'])}")
    names, worker = [f"s{number}" for number in range(4)], commands.worker("process", *options)
    for name in names:
        backend.ask(f"summarized-{name}", op="replace", messages=chat(20))
        backend.ask(f"idle-{name}", "Hello", owner=name)
        backend.ask(f"forgotten-{name}", "SECRET", id="first")
        backend.ask(f"forgotten-{name}", op="forget")
    refused = commands.run("repartition", "--partitions", 7)
    assert refused.returncode == 2 and "stop every `process` worker" in refused.stderr
    worker.stop()
    requests = [json.loads(record.value) for record in backend.read(backend.names.summary_requests)]
    answers = [SummaryEvent(one["session_id"], one["id"], 0, "PROSE") for one in requests if "id" in one]
    assert len(answers) == len(names)
    newest = dict(split_row_key(record.key) for record in backend.read(backend.names.history))
    next_month = int(time.time() + 30 * 86400) * 1000
    ticks = [ExpireEvent(f"idle-{name}", newest[f"idle-{name}"], next_month) for name in names]
    log_unfinished(backend, [*answers, *ticks])

    done = commands.run("repartition", "--partitions", 7)
    assert done.returncode == 0 and "now have 7 partitions" in done.stdout and "partition 1: moved" in done.stderr
    assert "already have 7" in commands.run("repartition", "--partitions", 7).stdout
    assert "cannot remove" in commands.run("repartition", "--partitions", 6).stderr
    commands.worker("process", *options, env=partitions(7))
    for name in names:
        assert "PROSE" in str(texts(backend.ask(f"summarized-{name}", messages=chat(4)[2:])))
        assert error_code(backend.ask(f"idle-{name}", "Still there?", owner=name)) == "history_gap"
        assert backend.ask(f"idle-{name}", op="read", owner=name)["history"]["owner"] == name
        assert error_code(backend.ask(f"forgotten-{name}", "SECRET", id="first")) == "superseded"


def test_a_new_partition_of_contexts_takes_replies_at_once(backend, commands):
    commands.worker("process")
    backend.ask("s", "Hello")
    backend.admin.create_partitions([NewPartitions(backend.names.contexts, 4)])[backend.names.contexts].result()
    asyncio.run(await_leaders(backend.service, {backend.names.contexts: 4}))
    with BlockingClient(backend.service.brokers, prefix=backend.service.prefix, reply_partition=3) as client:
        assert client.send("s", "Again").seq == 2
    backend.send("s", "Nowhere", reply_partition=4)
    assert "has no partition 4" in wait_until(backend.dead_letters)[0]["reason"]
