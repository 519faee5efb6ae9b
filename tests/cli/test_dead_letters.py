import asyncio
import json

import pytest

from ctxstream.cli import main
from ctxstream.streams.kafka.topics import ensure_topics
from ctxstream.streams.records.wire import DeadLetter, Record
from tests.support.topics import produce, read_all, read_until, send_turns

pytestmark = pytest.mark.kafka


@pytest.fixture
async def letters(service):
    """Two turns, one of them dead-lettered twice, a turn too large to keep, an internal record, and junk."""
    names = service.names
    await ensure_topics(service, only=[names.turns, names.dead_letters])
    keyed = Record(1, 7, 1000, b"a", b'{"mesage":\n 1}', [("trace", b"\x00\xff")])
    found = [
        DeadLetter.of(names.turns, keyed, "invalid_turn", "mesage: unknown field", "a"),
        DeadLetter.of(names.turns, keyed, "invalid_turn", "mesage: unknown field", "a"),
        DeadLetter.of(names.turns, Record(0, 3, 2000, None, b"\xff"), "invalid_turn", "bad \x1b[31m"),
        DeadLetter.of(names.turns, Record(0, 4, 3000, b"b", b"x"), "too_large", "big", "b").model_copy(
            update={"truncated": True}
        ),
        DeadLetter.of(names.session_log, Record(0, 0, 4000, b"c", b"?"), "malformed", "not JSON"),
    ]
    values = [*(letter.encode() for letter in found), b"junk"]
    await produce(service, names.dead_letters, [{"value": value, "partition": 0} for value in values])
    return keyed


@pytest.fixture
def dead_letters(letters, service, capsys):
    def run(*arguments):
        status = main(["dead-letters", *arguments, "--brokers", service.brokers, "--prefix", service.prefix])
        return status, *capsys.readouterr()

    return run


def test_each_is_listed_once_as_text_and_can_be_picked_out(dead_letters, prefix):
    _, listed, notes = dead_letters()
    assert listed.splitlines()[:2] == [
        f"1970-01-01T00:00:01Z  {prefix}.turns 1:7  a  invalid_turn  mesage: unknown field",
        f"1970-01-01T00:00:02Z  {prefix}.turns 0:3  -  invalid_turn  bad \\u001b[31m",
    ]
    assert (listed.count("\n"), notes) == (4, "ctxstream: record 0:5 is not a dead letter\n")
    _, chosen, _ = dead_letters("--json", "--code", "invalid_turn", "--since", "1970-01-01T00:00:02")
    assert json.loads(chosen)["offset"] == 3


def test_an_export_names_the_session_that_only_the_key_did(dead_letters):
    assert dead_letters("export", "--session", "a")[:2] == (0, '{"mesage":1,"session_id":"a"}\n')


def test_resending_adds_only_an_id_and_says_what_it_left_out(dead_letters, letters, service):
    assert dead_letters("resend")[0] == 2
    status, _, notes = dead_letters("resend", "--all")
    assert status == 1 and "too large to have been kept" in notes and "not a turn" in notes
    resent = {record.key: record for record in asyncio.run(read_all(service, service.names.turns))}
    assert {key: record.value for key, record in resent.items()} == {b"a": b'{"mesage":1,"id":"1-7"}', None: b"\xff"}
    assert (resent[b"a"].partition, list(resent[b"a"].headers)) == (1, letters.headers)


@pytest.mark.slow
async def test_a_turn_that_the_configuration_refused_is_applied_once_that_is_mended(commands, service, tmp_path):
    turn = {"session_id": "s", "message": {"role": "user", "content": "Hi"}, "settings": {"profile": "new"}}
    worker = commands.worker("process")
    await send_turns(service, [turn])
    await read_until(service, service.names.contexts, 1)
    worker.stop()
    commands.worker("process", "--set", "profiles.new.model=gpt-4o-mini")
    assert "no such profile" in commands.run("dead-letters").stdout
    for _ in range(2):
        assert commands.run("dead-letters", "resend", "--session", "s").returncode == 0
    records = await read_until(service, service.names.contexts, 3)
    request = json.loads(records[-1].value)["request"]
    assert (request["model"], request["messages"]) == ("gpt-4o-mini", [turn["message"]])
