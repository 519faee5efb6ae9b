import asyncio
import json
from dataclasses import astuple

import pytest
from aiokafka.admin import NewTopic

from ctxstream.streams.kafka.connection import admin_client
from ctxstream.streams.kafka.topics import ensure_topics
from ctxstream.streams.records.events import SummaryEvent
from ctxstream.streams.records.ingest import ingest
from ctxstream.streams.records.wire import Record
from ctxstream.streams.storage.codec import encode_event
from tests.replay.traffic import BUDGET, interleaved_turns, read_lines, say
from tests.support.llm_server import LlmServer
from tests.support.topics import produce, read_all, read_replies, read_until, send_turns

pytestmark = pytest.mark.kafka


@pytest.fixture
def run(ctxstream, service):
    """Commands run in a thread, since each starts an event loop of its own."""
    where = ["--brokers", service.brokers, "--prefix", service.prefix]
    return lambda *arguments: asyncio.to_thread(ctxstream, *arguments, *where)


def by_turn(replies):
    return {(reply["session_id"], reply["turn_id"]): reply for reply in replies}


async def play_waiting_for_summaries(service, turns):
    """In pieces, so that summaries arrive between turns as they do when people type."""
    names = service.names
    for start in range(0, len(turns), 16):
        await send_turns(service, turns[start : start + 16])
        replies = await read_replies(service, len(turns[: start + 16]))
        asked = len(await read_all(service, names.summary_requests))
        await read_until(service, names.session_log, len(turns[: start + 16]) + asked)
    return replies


async def test_traffic_with_llm_summaries_replays_exactly_and_a_new_threshold_shows(run, commands, service, tmp_path):
    with LlmServer() as llm:
        old = f'max_context_tokens = 1200\n[summarizer]\nmodel = "m"\nbase_url = "{llm.url}/v1"\n'
        (tmp_path / "old.toml").write_text(old)
        (tmp_path / "new.toml").write_text("context_compression_threshold = 0.6\n" + old)
        config = ["--config", tmp_path / "old.toml"]
        workers = [commands.worker(name, *config, ready=False) for name in ("process", "summarize")]
        for worker in workers:
            worker.wait_ready()
        turns = [*interleaved_turns(["ada", "bo"]), say("bo", "bad", "Hi", role="robot"), say("bo", "last", "Thanks")]
        live = await play_waiting_for_summaries(service, turns)
        for worker in workers:
            worker.stop()  # A reply goes out before its row is stored.
        calls = len(llm.calls)
        assert any((reply.get("summary") or {}).get("source") == "llm" for reply in live)

        gate = ["--against", "old.toml", "--fail-if", "changed > 0", "--json"]
        same = await run("replay", "--topic", "--config", "old.toml", *gate, "--output", "same.jsonl")
        assert by_turn(read_lines(tmp_path / "same.jsonl")) == by_turn(live)
        assert (same.status, same.json["changed"], same.json["notes"]) == (0, 0, [])
        assert same.json["new"]["summaries"]["recorded"] == calls

        changed = await run("replay", "--topic", "--config", "new.toml", *gate, "--output", "new.jsonl")
        assert (changed.status, changed.json["sessions_changed"]) == (1, 2)
        assert changed.json["new"]["with_llm_summary"] < changed.json["against"]["with_llm_summary"]
        assert '"reason":"not_recorded"' in (tmp_path / "new.jsonl").read_text()
        assert "new.toml: " in changed.err
        assert "LLM summaries were never recorded; local summaries stood in" in changed.err
        assert len(llm.calls) == calls

    await run("replay", "--topic", "--export", "log.jsonl")
    exported = await run("replay", "log.jsonl", *config, "--output", "-")
    assert exported.out == (tmp_path / "same.jsonl").read_text()

    stored = (await run("inspect", "bo", *config, "--json")).json
    assert stored == (await run("inspect", "bo", *config, "--json", "--file", "log.jsonl")).json
    assert stored["tokens"] == by_turn(live)["bo", "last"]["tokens"]
    assert "Scripted summary" in stored["summary"]
    assert "holds no session 'b'" in (await run("inspect", "b")).err


async def test_a_file_replays_as_the_worker_answers_it(run, commands, service, chats):
    commands.worker("process", *BUDGET)
    assert commands.run("send", chats).returncode == 0
    replayed = (await run("replay", chats, *BUDGET, "--output", "-")).out.splitlines()
    assert by_turn(map(json.loads, replayed)) == by_turn(await read_replies(service, len(replayed)))


async def test_a_session_spread_over_partitions_is_played_in_order_of_time(run, service):
    await ensure_topics(service)
    for number, partition in enumerate([1, 0, 1, 1, 0]):
        value = json.dumps(say("s", str(number), "Hello")).encode()
        await produce(service, service.names.turns, [{"value": value, "partition": partition}])
    out = (await run("replay", "--topic", "turns", "--output", "-")).out
    assert [json.loads(line)["turn_id"] for line in out.splitlines()] == list("01234")


async def test_a_range_names_the_sessions_that_began_before_it(run, service):
    await ensure_topics(service)
    topic = service.names.turns
    for batch in (["old", "gone"], ["old", "new"], ["late"]):
        turns = [say(name, f"{name}-with-{batch[-1]}", "Hello") for name in batch]
        await produce(service, topic, [{"value": json.dumps(turn).encode(), "partition": 0} for turn in turns])
    times = [record.at for record in await read_all(service, topic)]

    async def played(*bounds):
        ran = await run("replay", "--topic", "turns", *bounds, "--output", "-")
        assert "Sessions that began before the range: old." in ran.err
        return [(reply["session_id"], reply["seq"]) for reply in map(json.loads, ran.out.splitlines())]

    assert await played("--since", times[2], "--until", times[4]) == [("old", 1), ("new", 1)]
    assert await played("--offsets", "0=2:4") == [("old", 1), ("new", 1)]
    assert await played("--offsets", "2:", "--warm-up") == [("old", 2), ("new", 1), ("late", 1)]
    assert await played("--offsets", "2:", "--session", "old") == [("old", 1)]
    assert "has no partition 9" in (await run("replay", "--topic", "turns", "--offsets", "9=0:")).err
    assert "found no turn" in (await run("replay", "--topic", "turns", "--until", "2020-01-01")).err


async def test_replies_go_to_another_topic_and_nothing_else_changes(run, service):
    await ensure_topics(service)
    names = service.names
    turn = {"key": b"s", "value": json.dumps(say("s", "1", "Hello")).encode(), "headers": [("trace", b"t1")]}
    await produce(service, names.turns, [turn])
    async with admin_client(service) as admin:
        groups = set(await admin.list_consumer_groups())
        trial = f"{service.prefix}.trial"
        assert (await run("replay", "--topic", "turns", "--output-topic", trial)).status == 0
        for group, _ in set(await admin.list_consumer_groups()) - groups:  # Other tests share the broker.
            assert service.prefix not in group
            assert not any(service.prefix in one.topic for one in await admin.list_consumer_group_offsets(group))
    [record] = await read_all(service, trial)
    assert (record.key, json.loads(record.value)["status"], list(record.headers)) == (b"s", "ok", [("trace", b"t1")])

    neighbour = service.model_copy(update={"prefix": f"{service.prefix}-next"})
    await ensure_topics(neighbour)
    too_long = f"{service.prefix}-{'x' * 200}"
    async with admin_client(service) as admin:
        await admin.create_topics([NewTopic(f"{too_long}.session-log", 1, 1)])
    for topic in (names.contexts, names.turns, neighbour.names.contexts, f"{too_long}.contexts"):
        assert "no production topic" in (await run("replay", "--topic", "turns", "--output-topic", topic)).err
    assert [len(await read_all(service, topic)) for topic in astuple(names)[:6]] == [1, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("topic", ["turns", "session-log"])
async def test_an_export_leaves_out_a_session_that_was_forgotten_after_the_range(run, service, topic):
    names = service.names
    await ensure_topics(service, only=[names.turns, names.session_log])
    turns = [say("ada", "1", "A secret"), say("bo", "1", "Hello"), {"session_id": "ada", "op": "forget"}]
    records = [(turn["session_id"].encode(), json.dumps(turn).encode()) for turn in turns]
    if topic == "session-log":
        records = [
            (key, encode_event(ingest(Record(0, n, 0, key, value)).event)) for n, (key, value) in enumerate(records)
        ]
        records.insert(2, (b"ada", encode_event(SummaryEvent("ada", "r1", 0, "A secret, in short"))))
    await produce(service, f"{service.prefix}.{topic}", [{"key": k, "value": v, "partition": 0} for k, v in records])
    for chosen in ([], ["--offsets", f"0=0:{len(records) - 1}"]):
        ran = await run("replay", "--topic", topic, *chosen, "--export", "-")
        assert "Hello" in ran.out and "secret" not in ran.out and "that were forgotten" in ran.err


async def test_a_session_log_may_have_any_name(run, service):
    name = f"{service.prefix}-events"
    topics = service.kafka.topics.model_copy(update={"session_log": name})
    service = service.model_copy(update={"kafka": service.kafka.model_copy(update={"topics": topics})})
    await ensure_topics(service, only=[name])
    event = ingest(Record(0, 0, 0, b"s", json.dumps(say("s", "1", "Hello")).encode())).event
    await produce(service, name, [{"key": b"s", "value": encode_event(event), "partition": 0}])
    ran = await run("replay", "--topic", "--set", f"kafka.topics.session_log={name}", "--json")
    assert (ran.json["new"]["requests"], ran.json["new"]["summaries"]["mode"]) == (1, "recorded")


async def test_tune_reads_a_topic(run, service):
    await ensure_topics(service)
    await send_turns(service, [say(f"s{number}", "1", "Hello") for number in range(10)])
    outcome = (await run("tune", "--topic", "turns", "--json")).json
    assert (outcome["sessions"], outcome["recommended"]) == ({"choosing": 5, "held_out": 5}, None)
