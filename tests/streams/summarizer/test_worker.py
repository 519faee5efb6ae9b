"""`ctxstream summarize` as a process, on real Kafka."""

import json
import signal
import socket

import pytest
from aiokafka import TopicPartition
from aiokafka.admin import NewPartitions, RecordsToDelete
from aiokafka.partitioner import DefaultPartitioner

from ctxstream.cli.local.broker import LocalBroker
from ctxstream.cli.local.child import free_port
from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.kafka.connection import admin_client
from ctxstream.streams.kafka.topics import ensure_topics
from ctxstream.streams.records.events import ForgetRequest
from ctxstream.streams.records.wire import DeadLetter
from ctxstream.streams.storage.codec import decode_event
from ctxstream.streams.summarizer.member import read_checkpoints
from tests.support.commands import Commands
from tests.support.llm_server import Failure, Text
from tests.support.summaries import metric, now_ms, summary_request
from tests.support.topics import produce, read_all, read_until
from tests.support.waiting import wait_until

pytestmark = pytest.mark.kafka


def partition_of(session):
    return DefaultPartitioner()(session.encode(), [0, 1], [0, 1])


SESSIONS = [next(name for name in map("plot-{}".format, range(20)) if partition_of(name) == side) for side in (0, 1)]


async def ask(service, *requests):
    await produce(service, service.names.summary_requests, [(r.session_id.encode(), r.encode()) for r in requests])


async def answers(service, count):
    events = map(decode_event, await read_until(service, service.names.session_log, count))
    return {event.request_id: event.text or event.reason for event in events}


async def checkpoint(service, session):
    partition = TopicPartition(service.names.summary_requests, partition_of(session))
    return (await read_checkpoints(service, [partition]))[partition]


def on_disk(worker, text):
    return any(text.encode() in file.read_bytes() for file in worker.data_dir.iterdir())


def owned_partitions(worker):
    return worker.get("/metrics").text.count("ctxstream_consumer_lag{")


async def test_every_record_ends_in_an_answer_or_a_dead_letter(service, commands, llm):
    key, names = "sk-do-not-show-this-key", service.names
    llm.default = lambda call: (
        Failure(401, message=f"{key} {call.prompt}") if "aphids" in call.prompt else Text("Sown.")
    )
    worker = commands.worker(
        "summarize", *llm.arguments(api_key_env="KEY"), "--set", "log_level=debug", env={"KEY": key}
    )
    good, refused = summary_request(session=SESSIONS[0]), summary_request("aphids again", session=SESSIONS[1])
    overdue = summary_request(seconds=-1)
    broken = [b"{", b"", None, b'{"v": 1, "kind": "summarize"}', summary_request(session="").encode()]

    await produce(service, names.summary_requests, [(b"k", value) for value in broken])
    await ask(service, good, refused, overdue)

    assert await answers(service, 3) == {good.id: "Sown.", refused.id: "auth", overdue.id: "overdue"}
    letters = [DeadLetter.model_validate_json(r.value) for r in await read_until(service, names.dead_letters, 5)]
    assert [letter.original().value for letter in sorted(letters, key=lambda letter: letter.offset)] == broken
    records = await read_all(service, names.session_log)
    assert all(record.partition == partition_of(record.key.decode()) for record in records)
    wait_until(lambda: metric(worker.get("/metrics").text, "dead_letters_total", reason="malformed_record") == 5)
    shown = worker.get("/metrics").text + repr(records)
    assert worker.stop() == 0
    assert all(json.loads(line)["message"] for line in worker.output().splitlines())
    assert not any(secret in shown + worker.output() for secret in (key, "aphids"))


@pytest.mark.slow
async def test_it_idles_without_a_summarizer_until_a_reload_brings_one(service, commands, llm, tmp_path):
    file = tmp_path / "ctxstream.toml"
    file.write_text("")
    worker = commands.worker("summarize", "--config", file)
    before, after = summary_request(), summary_request()
    await ask(service, before)
    await answers(service, 1)

    file.write_text(f'[summarizer]\nbase_url = "{llm.url}/v1"\nmodel = "scripted"\n')
    worker.send_signal(signal.SIGHUP)
    wait_until(lambda: "configuration reloaded" in worker.output())
    await ask(service, after)

    assert await answers(service, 2) == {before.id: "not_configured", after.id: "Scripted summary 1."}


async def test_sigterm_finishes_the_call_under_way_and_leaves_the_queued_one(service, commands, llm):
    worker = commands.worker("summarize", *llm.arguments(concurrency=1))
    started, queued = summary_request(), summary_request()
    llm.hold()
    await ask(service, started, queued)
    llm.wait_for_calls(1)

    worker.send_signal(signal.SIGTERM)
    wait_until(lambda: not worker.is_ready())
    llm.release()

    assert worker.wait(60) == 0
    assert await answers(service, 1) == {started.id: "Scripted summary 1."}
    assert (await checkpoint(service, "greenhouse")).offset == 1
    assert len(llm.calls) == 1


@pytest.mark.slow
async def test_after_a_kill_only_unfinished_work_is_done_again_even_on_a_new_disk(service, commands, llm):
    llm.default = lambda call: Text("Late.", delay=600) if "compost" in call.prompt else Text("Quick.")
    worker = commands.worker("summarize", *llm.arguments())
    slow, quick = summary_request("Turn the compost."), summary_request("Shut the vents.")
    await ask(service, slow, quick)
    while '"finished":[1]' not in (stored := await checkpoint(service, "greenhouse")).metadata:
        assert worker.running and now_ms() < slow.deadline
    assert stored.offset == 0

    worker.kill()
    llm.default = Text("Done again.")
    commands.worker("summarize", *llm.arguments())

    assert await answers(service, 2) == {quick.id: "Quick.", slow.id: "Done again."}
    assert sum("vents" in call.prompt for call in llm.calls) == 1


@pytest.mark.slow
async def test_the_daily_limit_follows_the_partitions_to_a_new_worker(service, commands, llm):
    llm.default = Text("Sown.", usage=(900, 50))
    arguments = llm.arguments(tokens_per_day=1000)
    first = commands.worker("summarize", *arguments)
    await ask(service, summary_request())
    await answers(service, 1)
    first.stop()

    commands.worker("summarize", *arguments)
    await ask(service, late := summary_request(session=SESSIONS[1]))

    assert (await answers(service, 2))[late.id] == "daily_limit"


@pytest.mark.slow
async def test_forget_reaches_a_cache_whose_partition_has_moved_to_another_worker(service, commands, llm):
    llm.default = Text("The key is under the fern.")
    first = commands.worker("summarize", *llm.arguments())
    await ask(service, *(summary_request(session=session) for session in SESSIONS))
    await answers(service, 2)
    second = commands.worker("summarize", *llm.arguments())
    wait_until(lambda: owned_partitions(first) == owned_partitions(second) == 1)
    assert on_disk(first, "under the fern")

    await ask(service, *(ForgetRequest(session_id=session, at=now_ms()) for session in SESSIONS))

    wait_until(lambda: not on_disk(first, "under the fern"), "the summaries to leave the disk")


@pytest.mark.slow
@pytest.mark.parametrize("deleted_meanwhile", [False, True])
async def test_a_worker_that_was_stopped_catches_up_on_what_was_forgotten(service, commands, llm, deleted_meanwhile):
    llm.default = Text("The key is under the fern.")
    absent = commands.worker("summarize", *llm.arguments())
    await ask(service, summary_request())
    await answers(service, 1)
    absent.stop()
    stand_in = commands.worker("summarize", *llm.arguments())
    await ask(service, ForgetRequest(session_id="greenhouse", at=now_ms()), summary_request(seconds=-1))
    await answers(service, 2)
    stand_in.stop()
    if deleted_meanwhile:
        async with admin_client(service) as admin:
            partition = TopicPartition(service.names.summary_requests, partition_of("greenhouse"))
            await admin.delete_records({partition: RecordsToDelete(3)})
    assert on_disk(absent, "under the fern")

    back = commands.worker("summarize", *llm.arguments(), data_dir=absent.data_dir)

    wait_until(lambda: not on_disk(back, "under the fern"), "the summary to leave the disk")
    assert back.is_ready()


@pytest.mark.slow
async def test_it_waits_unready_while_the_broker_is_down_at_the_start_and_later(prefix, llm, tmp_path):
    broker = LocalBroker(tmp_path / "kafka", free_port())
    service = ServiceConfig(brokers=broker.address, prefix=prefix)
    with Commands(tmp_path, broker.address, prefix) as commands:
        worker = commands.worker("summarize", *llm.arguments(), ready=False)
        wait_until(lambda: "waiting for it" in worker.output())
        assert (worker.get("/healthz").status_code, worker.get("/readyz").status_code) == (200, 503)
        try:
            for count in (1, 2):
                broker.start()
                worker.wait_ready()
                await ask(service, summary_request())
                assert len(await answers(service, count)) == count
                broker.kill()
                wait_until(lambda: not worker.is_ready())
        finally:
            broker.kill()

        assert worker.get("/healthz").status_code == 200
        assert worker.stop() == 0
        assert len(llm.calls) == 2
        assert len(worker.output().splitlines()) < 40


@pytest.mark.slow
async def test_partitions_added_while_it_runs_are_served_and_their_sessions_can_be_forgotten(service, commands, llm):
    llm.default = Text("The key is under the fern.")
    topic, worker = service.names.summary_requests, commands.worker("summarize", *llm.arguments())
    async with admin_client(service) as admin:
        await admin.create_partitions({topic: NewPartitions(3)})
    wait_until(lambda: "joining again" in worker.output() and owned_partitions(worker) == 3)

    await produce(service, topic, [{"value": summary_request().encode(), "partition": 2}])
    await answers(service, 1)
    assert on_disk(worker, "under the fern")
    await produce(
        service, topic, [{"value": ForgetRequest(session_id="greenhouse", at=now_ms()).encode(), "partition": 2}]
    )

    wait_until(lambda: not on_disk(worker, "under the fern"), "the summary to leave the disk")


@pytest.mark.slow
async def test_a_record_from_a_later_release_stops_the_worker_uncommitted(service, commands):
    await ensure_topics(service)
    await produce(service, service.names.summary_requests, [(b"greenhouse", b'{"v": 99}')])

    result = commands.run("summarize", "--data-dir", commands.folder / "data")

    assert result.returncode == 2
    assert result.stderr.splitlines()[-1].startswith("ctxstream: found a record of format 99")
    assert (await checkpoint(service, "greenhouse")).offset <= 0


def test_a_taken_port_is_one_line(commands):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = commands.run("summarize", "--http-port", port, "--data-dir", commands.folder / "data")

    assert result.returncode == 2
    [line] = result.stderr.splitlines()
    assert f"127.0.0.1:{port}: address already in use" in line
