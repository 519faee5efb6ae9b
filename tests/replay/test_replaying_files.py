import gzip
import json
import os
import pty
import sqlite3
import subprocess

import pytest

from ctxstream.replay.files.own_format import Recorded
from ctxstream.replay.plan import Plan, Side
from ctxstream.replay.run import replay
from ctxstream.replay.sources import SessionFilter
from ctxstream.replay.sources.file import FileSource
from ctxstream.streams.config import Configuration
from ctxstream.streams.records.events import ExpireEvent, TurnEvent
from ctxstream.streams.records.wire import Record
from ctxstream.streams.storage.codec import encode_event
from tests.replay.traffic import BUDGET, interleaved_turns, read_lines, say, write_lines
from tests.support.commands import CTXSTREAM, clean_environment
from tests.support.llm_server import Failure, LlmServer


def test_every_turn_gets_its_reply_in_order(ctxstream, chats, tmp_path):
    ran = ctxstream("replay", chats, *BUDGET, "--output", "out.jsonl")
    replies = read_lines(tmp_path / "out.jsonl")
    expected = [(chat["id"], str(index)) for chat in read_lines(chats) for index in range(len(chat["messages"]))]
    assert [(reply["session_id"], reply["turn_id"]) for reply in replies] == expected
    assert [reply["status"] for reply in replies[:5]] == ["stored", "ok", "stored", "ok", "stored"]
    assert replies[47]["summary"]["source"] == "local"
    assert ran == (0, "", f"{chats}: 103 turns in 3 sessions; 50 requests, 0 errors\n")


def test_several_processes_give_what_one_gives(ctxstream, tmp_path):
    turns = write_lines(tmp_path / "turns.jsonl", interleaved_turns("abcdefghijklmnopqrst"))
    summaries = [
        ctxstream("replay", turns, *BUDGET, "--jobs", jobs, "--output", f"{jobs}.jsonl", "--json").json["new"]
        for jobs in (1, 3)
    ]
    assert (tmp_path / "1.jsonl").read_bytes() == (tmp_path / "3.jsonl").read_bytes()
    assert len({(each["requests"], each["tokens"], each["cost"]) for each in summaries}) == 1


async def test_sessions_that_wait_on_disk_go_on_unchanged(tmp_path, monkeypatch):
    turns = interleaved_turns("abcdefghijklmnopqrst")
    turns[390:390] = [{"session_id": "a", "op": "forget"}, {"session_id": "b", "op": "delete", "message_id": "4"}]
    file = write_lines(tmp_path / "turns.jsonl", turns)
    config = Configuration({"max_context_tokens": 1200, "recall": True, "window": {"max_messages": 24}})

    async def play(cache_bytes):
        lines = []

        async def sink(session_id, line, headers):
            lines.append(line)

        monkeypatch.setattr("ctxstream.replay.shard.MEMORY_BYTES", cache_bytes)
        plan = Plan((Side("new", config),), scored=True, detailed=True)
        totals = await replay(plan, FileSource(file).items(), [sink])
        return lines, totals.counts, totals.sides[0].counts, totals.details

    assert await play(cache_bytes=1) == await play(cache_bytes=2**30)


@pytest.mark.parametrize("jobs", [1, 2])
async def test_each_session_gets_the_totals_that_it_would_have_alone(tmp_path, jobs):
    file = write_lines(tmp_path / "turns.jsonl", interleaved_turns("ad"))
    sides = tuple(Side(str(size), Configuration({"max_context_tokens": size})) for size in (800, 1200, 9000))
    plan = Plan(sides, scored=True)
    totals = await replay(plan._replace(by="session"), FileSource(file).items(), jobs=jobs)
    together = await replay(plan, FileSource(file).items())
    assert [side.counts for side in totals.sides] == [side.counts for side in together.sides]
    assert totals.groups.keys() == {"a", "d"}
    for name, sums in totals.groups.items():
        alone = await replay(plan, FileSource(file, SessionFilter(frozenset([name]))).items())
        assert [side.counts for side in sums] == [side.counts for side in alone.sides]
        assert 0 < sums[0].counts["tokens"] < sums[2].counts["tokens"]


def test_the_clock_does_not_reach_a_reply(ctxstream, tmp_path):
    file = write_lines(tmp_path / "turns.jsonl", [say("s", "1", "Hello")])
    reply = ctxstream("replay", file, "--set", "system_prompt=It is {{iso}}.", "--output", "-").json
    assert "2026-01-01T00:00:00" in reply["request"]["messages"][0]["content"]


def test_a_bad_turn_is_answered_and_the_rest_go_on(ctxstream, tmp_path):
    lines = [json.dumps(say("s", "1", "Hi", role="robot")), "oops", json.dumps(say("s", "2", "Hi"))]
    (tmp_path / "turns.jsonl").write_text("\n".join(lines))
    ran = ctxstream("replay", "turns.jsonl", "--output", "-")
    assert [json.loads(line)["status"] for line in ran.out.splitlines()] == ["error", "ok"]
    assert "turns.jsonl, line 2: not a JSON object" in ran.err
    assert "Refused a turn on line 1: message.role: " in ran.err
    assert "1 error (invalid_turn 1)" in ran.err
    assert "got no reply: 1" in ran.err


def test_a_sample_keeps_whole_sessions_and_grows_by_adding(ctxstream, tmp_path):
    file = write_lines(tmp_path / "turns.jsonl", [say(f"s{n}", turn, "Hi") for turn in "12" for n in range(200)])

    def sampled(share):
        out = ctxstream("replay", file, "--sample", share, "--output", "-").out
        return [json.loads(line)["session_id"] for line in out.splitlines()]

    small, large = sampled("10%"), sampled("0.5")
    assert 10 <= len(set(small)) == len(small) / 2 <= 30
    assert set(small) < set(large)


def test_an_export_replays_like_its_source(ctxstream, chats, tmp_path):
    ctxstream("replay", chats, "--session", "bo", "--export", "bo.jsonl.gz")
    assert len(gzip.decompress((tmp_path / "bo.jsonl.gz").read_bytes()).splitlines()) == 49
    direct = ctxstream("replay", chats, *BUDGET, "--session", "bo", "--output", "-")
    assert ctxstream("replay", "bo.jsonl.gz", *BUDGET, "--output", "-").out == direct.out != ""


@pytest.mark.parametrize(("newest_offset", "status"), [(70, "error"), (60, "ok")])
def test_a_recorded_expiry_holds_unless_the_session_had_moved_on(ctxstream, tmp_path, newest_offset, status):
    def turn(number):
        fields = say("s", str(number), "Hello")
        return encode_event(TurnEvent("s", Record(0, number, 1000, b"s", json.dumps(fields).encode()), fields))

    log = {
        60: turn(1),
        70: turn(2),
        80: encode_event(ExpireEvent("s", newest_offset, 10**12)),
        85: b"junk",
        90: turn(3),
    }
    lines = [Recorded("session-log", Record(0, offset, 0, b"s", value)).encode() for offset, value in log.items()]
    (tmp_path / "log.jsonl").write_bytes(b"\n".join(lines))
    ran = ctxstream("replay", "log.jsonl", "--output", "-")
    assert [json.loads(line)["status"] for line in ran.out.splitlines()] == ["ok", "ok", status]
    assert "got no reply: 1" in ran.err


def test_a_failed_replay_leaves_the_earlier_output(ctxstream, tmp_path):
    (tmp_path / "out.jsonl").write_text("earlier")
    (tmp_path / "cut.json").write_text(json.dumps(interleaved_turns("abcdefghij"), indent=1)[:-9])
    ran = ctxstream("replay", "cut.json", "--output", "out.jsonl")
    assert (ran.status, (tmp_path / "out.jsonl").read_text()) == (2, "earlier")
    assert sorted(os.listdir(tmp_path)) == ["cut.json", "out.jsonl"]


@pytest.mark.parametrize("option", ["--output", "--export", "--html"])
def test_a_private_file_stays_private_when_it_is_written_again(ctxstream, chats, tmp_path, option):
    (tmp_path / "private").touch(0o600)
    assert ctxstream("replay", chats, option, "private").status == 0
    written = (tmp_path / "private").stat()
    assert written.st_size and written.st_mode & 0o777 == 0o600


def test_a_finished_replay_has_closed_its_working_files(ctxstream, chats, monkeypatch):
    opened, connect = [], sqlite3.connect

    def remembered(*arguments, **options):
        opened.append(connect(*arguments, **options))
        return opened[-1]

    monkeypatch.setattr(sqlite3, "connect", remembered)
    assert ctxstream("replay", chats, "--html", "report.html", "--export", "export.jsonl").status == 0
    assert opened
    for connection in opened:
        with pytest.raises(sqlite3.ProgrammingError, match="closed"):
            connection.execute("SELECT 1")


def test_a_terminated_replay_leaves_no_files(chats, tmp_path):
    folder = tmp_path / "work"
    folder.mkdir()
    with LlmServer() as llm:
        llm.hold()
        options = [*BUDGET, *llm.arguments(), "--summaries", "live", "--output", folder / "out.jsonl"]
        environment = clean_environment(TMPDIR=str(folder), CTXSTREAM_DATA_DIR=str(tmp_path / "data"))
        with subprocess.Popen([*CTXSTREAM, "replay", chats, *options], env=environment, cwd=tmp_path) as replaying:
            llm.wait_for_calls(1)
            assert os.listdir(folder)
            replaying.terminate()
            llm.release()
    assert (replaying.returncode, os.listdir(folder)) == (130, [])


def test_the_llm_is_asked_only_for_live_summaries_and_only_once(ctxstream, chats):
    with LlmServer() as llm:
        command = ["replay", chats, *BUDGET, *llm.arguments(), "--json"]
        local = ctxstream(*command)
        assert not llm.calls
        assert f"Local summaries stood in for all {local.json['new']['summaries_requested']} LLM" in local.err

        compared = ctxstream(*command, "--summaries", "live", "--against-summaries", "local").json
        assert compared["new"]["summaries"]["live"] == len(llm.calls) > 0
        assert compared["changed"] >= compared["new"]["with_llm_summary"] > compared["against"]["with_llm_summary"] == 0
        assert llm.url not in json.dumps(compared)

        again = ctxstream(*command, "--summaries", "live").json
        assert (again["new"]["tokens"], len(llm.calls)) == (
            compared["new"]["tokens"],
            again["new"]["summaries"]["live"],
        )


def test_a_failed_live_summary_is_reported_with_its_stand_in(ctxstream, chats):
    with LlmServer(Failure(401)) as llm:
        ran = ctxstream("replay", chats, *BUDGET, *llm.arguments(), "--summaries", "live")
    assert ran.status == 0
    assert "LLM summaries failed (auth " in ran.err
    assert "local summaries stood in" in ran.err


def test_a_terminal_is_shown_progress(tmp_path):
    file = write_lines(tmp_path / "turns.jsonl", [say("s", "1", "Hello")])
    screen, terminal = pty.openpty()
    environment = clean_environment(TERM="xterm")
    subprocess.run([*CTXSTREAM, "replay", file, "--output", "-"], stderr=terminal, env=environment, check=True)
    assert b"records read" in os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either a FILE or --topic"),
        (["missing.jsonl"], "cannot read missing.jsonl"),
        (["chats.jsonl", "--output", "./chats.jsonl"], "would be overwritten"),
        (["chats.jsonl", "--output", "no/folder.jsonl"], "cannot write no/folder.jsonl"),
        (["chats.jsonl", "--output", "-", "--json"], "only one result"),
        (["chats.jsonl", "--since", "1h"], "--since needs --topic"),
        (["chats.jsonl", "--session", "nobody"], "found no turn to replay"),
        (["chats.jsonl", "--summaries", "recorded"], "only a session log"),
        (["chats.jsonl", "--summaries", "live"], "need a [summarizer]"),
        (["chats.jsonl", "--against-set", "modle=x"], "--against: modle: unknown setting (did you mean model?)"),
        (["--topic", "--since", "lately"], "--since lately: expected a time"),
        (["--topic", "--since", "1h", "--until", "2h"], "is not before"),
        (["--topic", "--offsets", "7"], "expected START:END"),
    ],
)
def test_a_mistake_gets_one_line(ctxstream, chats, arguments, message):
    ran = ctxstream("replay", *arguments)
    assert (ran.status, ran.err.count("\n")) == (2, 1)
    assert message in ran.err


def test_an_export_leaves_out_what_was_forgotten_later(ctxstream, tmp_path):
    forget = {"session_id": "ada", "op": "forget"}
    turns = [say("ada", "1", "A secret"), say("bo", "1", "Do not forget me"), forget, say("ada", "2", "Afresh")]
    ran = ctxstream("replay", write_lines(tmp_path / "turns.jsonl", turns), "--export", "-")
    assert [json.loads(json.loads(line)["value"]) for line in ran.out.splitlines()] == turns[1:]
    assert "Exported 3 records" in ran.err and "leaves out 1 record of sessions that were forgotten" in ran.err
