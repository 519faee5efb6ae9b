"""Idle sessions end, on partitions that nothing else is written to, and never ahead of a turn that was in time."""

import json
import time

import pytest
from confluent_kafka import Producer

from ctxstream.streams.kafka.layout import partition_of
from tests.streams.worker.backend import error_code, metric, texts, user
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.kafka, pytest.mark.slow]


def test_a_session_expires_after_a_restart_and_is_purged_later(backend, commands, tmp_path):
    first = commands.worker("process")
    backend.ask("s", "my secret")
    first.stop()

    config = tmp_path / "ctxstream.toml"
    config.write_text("window.idle_seconds = 1")
    worker = commands.worker("process", "--config", config)
    wait_until(lambda: b"my secret" not in b"".join(backend.stored_rows("s")), "the session to expire")
    assert error_code(backend.ask("s", "Still there?")) == "history_gap"
    assert metric(worker, "sessions_ended_total") == 1

    config.write_text("window.idle_seconds = 1\nwindow.expired_seconds = 1")
    wait_until(lambda: not backend.stored_rows("s"), "the session to be purged")


def test_no_tick_overtakes_a_turn_that_is_still_in_the_backlog(backend, commands):
    """An open transaction holds the turn back on `turns`, while the worker's session log is idle and caught up."""
    producer = Producer(backend.client | {"transactional.id": backend.service.prefix})
    producer.init_transactions(60)
    backend.send("s", "one")
    producer.begin_transaction()
    producer.produce(backend.names.turns, json.dumps({"id": "late", "message": user("two")}), "s")
    producer.flush()

    worker = commands.worker("process", "--set", "window.idle_seconds=3")
    backend.reply_to("s")
    time.sleep(6)
    assert metric(worker, "sessions_ended_total") == 0
    producer.commit_transaction()
    assert texts(backend.reply_to("s", "late")) == ["one", "two"]
    wait_until(lambda: metric(worker, "sessions_ended_total") == 1, "the session to expire after all")


def test_a_session_is_not_purged_while_ingest_could_repeat_its_last_turn(backend, commands):
    """The sweep is held up at partition 0. Meanwhile an ended session in partition 1 gets a turn, and refuses it."""
    early, late = (next(id for id in map(str, range(99)) if partition_of(id.encode(), 2) == n) for n in (0, 1))
    first = commands.worker("process", "--set", "window.idle_seconds=1")
    backend.ask(early, "Hi"), backend.ask(late, "Hi")
    wait_until(lambda: metric(first, "sessions_ended_total") == 2, "both to expire")
    first.stop()
    producer = Producer(backend.client | {"transactional.id": backend.service.prefix})
    producer.init_transactions(60)
    producer.begin_transaction()
    producer.produce(backend.names.turns, b"held", partition=0)
    producer.flush()

    commands.worker("process", "--set", "window.expired_seconds=0.1")
    time.sleep(0.5)
    backend.write(backend.names.turns, late, json.dumps({"id": "refused", "message": user("Back")}), partition=1)
    assert error_code(backend.reply_to(late, "refused")) == "history_gap"
    producer.abort_transaction()
    wait_until(lambda: not backend.stored_rows(late), "the purge")
    events = [json.loads(record.value) for record in backend.read(backend.names.session_log) if record.partition == 1]
    refused_at = max(event["at"] for event in events if event["kind"] == "turn")
    assert events[-1]["at"] > refused_at  # The tick is from a pass that began after the turn, and so waited for it.
