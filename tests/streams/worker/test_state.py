"""State that does not match its topics is rebuilt or refused, never trusted."""

import json
import time

import pytest
from confluent_kafka.admin import NewPartitions
from rocksdict import Options, Rdict

from ctxstream.streams.config import ServiceConfig
from tests.streams.worker.backend import Backend, error_code, last_words, metric, texts, user
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.kafka, pytest.mark.slow]


@pytest.fixture
def disk(backend, commands):
    """Of a worker that has answered one turn of session `s`, and stopped."""
    worker = commands.worker("process")
    backend.ask("s", "one")
    worker.stop()
    return worker.data_dir


def test_a_restart_on_the_same_disk_restores_only_what_it_missed(backend, commands, disk):
    other = commands.worker("process")
    assert texts(backend.ask("s", "two")) == ["one", "two"]
    other.stop()
    worker = commands.worker("process", data_dir=disk)
    assert texts(backend.ask("s", "three")) == ["one", "two", "three"]
    assert metric(worker, "restored_records_total") == 1


def test_a_long_session_goes_on_from_its_snapshot_and_leaves_none_when_it_is_forgotten(backend, commands):
    def copies_on_disk():
        stored = [Rdict(str(path), Options(raw_mode=True)) for path in worker.data_dir.glob("*.db")]
        copies = sum(b"word 0" in value for database in stored for value in database.values())
        for database in stored:
            database.close()
        return copies

    words = [f"word {number}" for number in range(300)]
    worker = commands.worker("process")
    backend.ask("s", op="replace", messages=list(map(user, words)))
    backend.ask("s", "later")
    worker.stop()
    assert copies_on_disk() == 2
    worker = commands.worker("process", data_dir=worker.data_dir)
    assert texts(backend.ask("s", "again")) == [*words, "later", "again"]
    backend.ask("s", op="forget")
    worker.stop()
    assert copies_on_disk() == 0


def test_a_disk_from_other_topics_is_rebuilt(service, commands, disk):
    prefix = service.prefix + "-other"
    with Backend(ServiceConfig(brokers=service.brokers, prefix=prefix, kafka=service.kafka)) as backend:
        first = commands.worker("process", "--prefix", prefix)
        backend.ask("s", "elsewhere")  # The same key at the same offset as on that disk.
        first.stop()
        commands.worker("process", "--prefix", prefix, data_dir=disk)
        assert texts(backend.ask("s", "two")) == ["elsewhere", "two"]


def test_a_disk_older_than_the_changelogs_tombstones_is_rebuilt(backend, commands, disk):
    backend.configure(backend.names.history, "delete.retention.ms", 500)
    time.sleep(0.5)
    worker = commands.worker("process", data_dir=disk)
    assert "may have missed deletions" in worker.output()
    assert texts(backend.ask("s", "two")) == ["one", "two"]


def test_a_damaged_disk_is_rebuilt(backend, commands, disk):
    for manifest in disk.glob("*/MANIFEST-*"):
        manifest.write_bytes(b"garbage" * 100)
    commands.worker("process", data_dir=disk)
    assert texts(backend.ask("s", "two")) == ["one", "two"]


def add_partitions(backend, *topics):
    for added in backend.admin.create_partitions([NewPartitions(topic, 3) for topic in topics]).values():
        added.result()


def test_a_changed_partition_count_is_refused_while_running_and_at_start(backend, commands):
    env = {"CTXSTREAM_KAFKA_PARTITIONS": "null"}
    worker = commands.worker("process", env=env)
    backend.ask("s", "one")
    backend.await_committed()
    add_partitions(backend, backend.names.session_log, backend.names.history)
    assert "sessions would lose their history" in last_words(worker)
    assert "changed from 2 to 3" in last_words(commands.worker("process", env=env, ready=False))


def test_partitions_added_to_turns_are_read_within_seconds(backend, commands):
    commands.worker("process")
    add_partitions(backend, backend.names.turns)
    with Backend(backend.service) as informed:
        informed.write(backend.names.turns, "s", json.dumps({"message": user("Hi")}), partition=2)
        assert texts(informed.reply_to("s")) == ["Hi"]


@pytest.mark.parametrize("topic", ["turns", "session_log"])
def test_an_input_that_was_created_again_is_refused(backend, commands, disk, topic):
    backend.recreate(getattr(backend.names, topic))
    assert "created again" in last_words(commands.worker("process", ready=False))


def test_a_changelog_that_was_created_again_is_refused(backend, commands, disk):
    backend.recreate(backend.names.history)
    assert "would silently lose history" in last_words(commands.worker("process", data_dir=disk, ready=False))


def test_a_record_from_a_later_release_stops_the_worker_and_is_not_skipped(backend, commands):
    backend.write(backend.names.session_log, "s", b'{"v": 99, "kind": "turn"}')
    assert "format 99" in last_words(commands.worker("process", ready=False))
    assert (backend.lag(backend.names.session_log), backend.dead_letters()) == (1, [])


def test_an_unreadable_row_fails_its_own_session_alone(backend, commands, disk):
    [row] = backend.read(backend.names.history)
    backend.write(backend.names.history, row.key, b"garbage", partition=row.partition)
    commands.worker("process", data_dir=disk)
    assert error_code(backend.ask("s", "two")) == "internal_error"
    backend.send_backlog(10, range(1))
    backend.await_answers(12)
    assert "cannot be read" in wait_until(backend.dead_letters)[0]["reason"]
    backend.ask("s", op="replace", messages=[user("anew")])
    assert texts(backend.ask("s", "two")) == ["anew", "two"]
