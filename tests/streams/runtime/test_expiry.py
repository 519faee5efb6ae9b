"""Idle sessions end, on partitions that nothing else is written to, and never ahead of a turn that was in time."""

import json
import time

import pytest
from confluent_kafka import Producer

from tests.streams.runtime.backend import error_code, metric, texts, user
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

    config.write_text("window.idle_seconds = 1\nwindow.ended_seconds = 1")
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
