"""A file is read rightly, or refused with its cause."""

import io
import json
import tarfile
import zipfile

import pytest

from ctxstream.processors.errors import CtxstreamError
from ctxstream.replay.files import read_histories, read_turns
from tests.replay.files.recordings import as_lines

ASKED, ANSWERED = {"role": "user", "content": "Is bed 3 dry?"}, {"role": "assistant", "content": "It is."}
CHAT = {"id": "beds", "messages": [ASKED, ANSWERED]}
TYPED = [{"id": "1", "type": "user", "content": "Dry?"}, {"id": "2", "type": "robot", "content": "Yes."}]
RESULT = {"type": "tool_result", "tool_use_id": "c1", "content": {"output": "dry"}}


def table(column, *values):
    rows = (f"{value},{('user', 'assistant')[index % 2]},Line {index}" for index, value in enumerate(values))
    return "\n".join([f"{column},role,content", *rows])


def in_session(**fields):
    return as_lines([{"type": "user", "uuid": "u1", "parentUuid": None, "sessionId": "s", **fields}])


FOREIGN = {
    "typed.json": (json.dumps({"started": 1, "messages": TYPED}), "role: missing"),
    "typed.jsonl": (as_lines(TYPED), "role: missing"),
    "events.jsonl": (as_lines([{"type": "start", "id": "0"}, {"type": "said", "id": "1", "message": ASKED}]), "role"),
    "authors.json": (json.dumps([{"by": who, "parts": [{"text": "Dry?"}]} for who in "ab"]), "role: missing"),
    "senders.json": (json.dumps({"messages": [{"sender": "me", "text": "Dry?"}]}), "role: Field required"),
    "bots.json": (json.dumps([ASKED, {"role": "bot", "content": "Yes."}]), "messages.1.role"),
    "steps.json": (json.dumps({"session_id": "run", "steps": [{"source": "user"}]}), "steps: unknown field|missing"),
    "speakers.json": (json.dumps({"conversations": [{"from": "amy", "value": "Dry?"}]}), "unreadable conversation"),
    "parts.jsonl": (in_session(message={"role": "user", "parts": [{"text": "Dry?"}]}), "holds no turns"),
    "results.jsonl": (in_session(message={"role": "user", "content": [RESULT]}), "not Claude Code's"),
    "unnamed.csv": (table("ticket", 7, 7, 8), "`ticket` shows"),
    "tickets.jsonl": (as_lines([ASKED | {"case": 1}, ANSWERED | {"case": 1}, ASKED | {"case": 2}]), "`case` shows"),
    "dates.csv": (table("timestamp", "01/02/2026 09:00"), "line 2: the time `01/02/2026 09:00` is ambiguous"),
    "staff.csv": ("name,role\nAmy,admin", "holds no turns"),
    "people.csv": ("chat_id,sender,text\n1,Amy,Dry?\n1,Bo,Yes.", "unreadable conversation"),
}


@pytest.mark.parametrize("read_all", [read_turns, read_histories])
@pytest.mark.parametrize("name", FOREIGN)
def test_a_foreign_file_is_refused_before_anything_is_played(tmp_path, name, read_all):
    content, cause = FOREIGN[name]
    (tmp_path / name).write_text(content)
    with pytest.raises(CtxstreamError, match=cause):
        next(read_all(tmp_path / name))


@pytest.mark.parametrize("command", [["replay"], ["apply"], ["inspect", "beds", "--file"]])
def test_each_command_then_ends_with_status_2(ctxstream, tmp_path, command):
    (tmp_path / "typed.json").write_text(FOREIGN["typed.json"][0])
    result = ctxstream(*command, tmp_path / "typed.json")
    assert result.status == 2 and "typed.json, line 1: messages.0.role: missing" in result.err


def test_a_replay_that_gives_no_request_fails(ctxstream, tmp_path):
    (tmp_path / "answers.json").write_text(json.dumps([ANSWERED]))
    result = ctxstream("replay", tmp_path / "answers.json", "--output", "-")
    assert result.status == 2 and "no request" in result.err


def test_in_a_folder_a_foreign_file_is_named_and_skipped(read, tmp_path):
    (tmp_path / "a.json").write_text(FOREIGN["typed.json"][0])
    result = read(CHAT, paths=tmp_path)
    assert result.messages == CHAT["messages"] and "a.json, line 1" in result.warnings[0]


def test_a_lone_invalid_turn_on_standard_input_is_played_to_get_its_reply(monkeypatch):
    turn = json.dumps({"session_id": "s", "mesage": ASKED}).encode()
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(turn))))
    assert [one.value for one in read_turns("-")] == [turn]


def test_a_later_entry_is_not_misread_either(read, tmp_path):
    with pytest.raises(CtxstreamError, match=r"line 2: messages\.0\.role: missing"):
        read(CHAT, {"messages": TYPED})
    assert [one.problem for one in read_histories(tmp_path / "log.jsonl")] == [None, "line 2: messages.0.role: missing"]


@pytest.mark.parametrize(
    "content", [table("chat_id", *"aaaa"), table("id", *"abcd"), table("model", *"aabb"), table("tokens", 5, 5, 3, 9)]
)
def test_a_table_of_one_conversation_is_read(read, tmp_path, content):
    (tmp_path / "one.csv").write_text(content)
    assert read(paths=tmp_path / "one.csv").contents == [["Line 0", "Line 1", "Line 2", "Line 3"]]


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_zip_with_any_one_byte_damaged_is_read_rightly_or_refused(tmp_path, method):
    with zipfile.ZipFile(path := tmp_path / "chats.zip", "w", method) as archive:
        archive.writestr("é.jsonl", as_lines([CHAT]))
    whole, turns, refused = path.read_bytes(), [turn.value for turn in read_turns(path)], 0
    for index in range(len(whole)):
        path.write_bytes(whole[:index] + bytes([whole[index] ^ 0xFF]) + whole[index + 1 :])
        try:
            assert [turn.value for turn in read_turns(path)] == turns
        except CtxstreamError:
            refused += 1
    assert refused > len(whole) / 2


def test_a_damaged_member_is_not_passed_over_for_a_sound_one(read, tmp_path):
    with zipfile.ZipFile(path := tmp_path / "chats.zip", "w") as archive:
        archive.writestr("a.jsonl", as_lines([CHAT | {"id": "pond"}]))
        archive.writestr("b.jsonl", as_lines([CHAT]))
    path.write_bytes(path.read_bytes().replace(b"pond", b"pony"))
    with pytest.raises(CtxstreamError, match=r"a\.jsonl: Bad CRC"):
        read(paths=path)


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_tar_archive_is_not_taken_for_lines(read, tmp_path, mode):
    member, content = tarfile.TarInfo("a.jsonl"), as_lines([CHAT] * 3).encode()
    member.size = len(content)
    with tarfile.open(tmp_path / "chats", mode) as archive:
        archive.addfile(member, io.BytesIO(content))
    with pytest.raises(CtxstreamError, match="it is an archive"):
        read(paths=tmp_path / "chats")
