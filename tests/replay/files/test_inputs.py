import gzip
import json
import os
import signal
import struct
import subprocess
import zipfile

import cramjam
import pytest

from ctxstream.processors.errors import CtxstreamError
from ctxstream.replay.files import entries
from tests.replay.files.recordings import RECORDINGS, as_lines
from tests.support.commands import CTXSTREAM, clean_environment
from tests.support.waiting import TIMEOUT


def turns(count):
    return [{"session_id": "s", "id": f"t{n}", "message": {"role": "user", "content": "Hello."}} for n in range(count)]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def zipped(path, members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def declaring(path, size):
    """Rewrites the size that an archive's directory gives for its one member."""
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, data.rindex(b"PK\1\2") + 24, size)
    return write(path, bytes(data))


def test_a_folder_is_read_at_any_depth_and_other_files_are_counted(read, tmp_path):
    write(tmp_path / "logs/a/b/session.jsonl.gz", gzip.compress(as_lines(RECORDINGS["Claude Code"]).encode()))
    write(tmp_path / "logs/export.json", json.dumps(RECORDINGS["ChatGPT"]))
    write(tmp_path / "logs/user.json", '{"settings": {}}')
    write(tmp_path / "logs/photo.png", b"\x89PNG")
    write(tmp_path / "logs/.trash/old.json", json.dumps(RECORDINGS["ShareGPT"]))
    result = read(paths=tmp_path / "logs")
    assert list(result.sessions) == ["kiln", "kiln~2"]
    assert result.account == (
        "read as Claude Code sessions, ChatGPT export; 2 conversations;"
        " skipped: file in no known format (2), entry that is no message (1)"
    )


def test_an_old_codex_rollout_is_read_from_zstd_frames(read, tmp_path):
    frames = b"".join(bytes(cramjam.zstd.compress(as_lines([entry]).encode())) for entry in RECORDINGS["Codex"])
    rollout = write(tmp_path / "sessions/rollout.jsonl.zst", frames)
    assert read(paths=tmp_path / "sessions") == read(*RECORDINGS["Codex"])
    for damaged in (frames[:-9], frames + b"no frame"):
        with pytest.raises(CtxstreamError, match=r"rollout\.jsonl\.zst, line \d: cannot read further"):
            read(paths=write(rollout, damaged))


def test_a_conversation_may_run_on_through_rotated_logs(read, tmp_path):
    log = RECORDINGS["Chat Completions log"]
    paths = [write(tmp_path / f"calls.{number}", as_lines([entry])) for number, entry in enumerate(log)]
    assert read(paths=paths[::-1]).sessions == read(*log).sessions


def test_with_several_files_a_refused_turn_names_its_file(ctxstream, tmp_path):
    good, bad = ({"id": name, "messages": [{"role": name, "content": "Hi."}]} for name in ("user", "nobody"))
    write(tmp_path / "a.jsonl", as_lines([good]))
    write(tmp_path / "b.jsonl", as_lines([good, bad]))
    assert "Refused a turn on line 2 of b.jsonl: " in ctxstream("replay", "a.jsonl", "b.jsonl", "--jobs", 2).err
    assert "ctxstream: line 2 of b.jsonl: " in ctxstream("apply", ".").err


def test_a_missing_file_is_named_before_any_is_played(ctxstream, tmp_path):
    write(tmp_path / "a.jsonl", as_lines(RECORDINGS["ShareGPT"]))
    assert ctxstream("apply", "a.jsonl", "b") == (2, "", "ctxstream: cannot read b: No such file or directory\n")


def test_replies_are_not_written_where_they_would_be_read(ctxstream, tmp_path):
    write(tmp_path / "logs/a.jsonl", as_lines(RECORDINGS["ShareGPT"]))
    assert "logs/out.jsonl is among the files" in ctxstream("replay", "logs", "--output", "logs/out.jsonl").err
    assert ctxstream("replay", "logs", "--html", "logs/report.html").status == 0


def test_a_folder_with_nothing_to_read_lists_the_formats(read, tmp_path):
    write(tmp_path / "logs/notes.txt", "hello")
    with pytest.raises(CtxstreamError, match="logs holds no turns or conversations; the known formats are"):
        read(paths=tmp_path / "logs")


@pytest.mark.parametrize("name", ["ChatGPT", "Claude.ai"])
def test_of_an_export_only_the_conversations_are_read(read, tmp_path, name):
    chats, upload = json.dumps(RECORDINGS[name]), json.dumps(RECORDINGS["ShareGPT"])
    members = {"conversations-000.json": chats, "conversations-001.json": chats, "file-upload.json": upload}
    result = read(paths=zipped(tmp_path / "export.zip", members | {"__MACOSX/conversations.json": b"\0"}))
    assert list(result.sessions) == ["kiln", "kiln~2"]


def test_an_oversized_archive_is_refused_by_its_directory(read, tmp_path):
    path = declaring(zipped(tmp_path / "big.zip", {"conversations.json": "[]"}), 3 * 2**30)
    with pytest.raises(CtxstreamError, match=r"big\.zip is too large: it would unpack to 3,072 MiB"):
        read(paths=path)


def test_an_archive_gives_no_more_than_it_declares(read, tmp_path):
    lines = as_lines(RECORDINGS["ShareGPT"]) * 1000
    with pytest.raises(CtxstreamError, match="Bad CRC"):
        read(paths=declaring(zipped(tmp_path / "big.zip", {"a.jsonl": lines}), len(lines) // 10))


def test_what_an_archive_cannot_give_is_named(read, tmp_path):
    lines = as_lines(RECORDINGS["ShareGPT"])
    path = zipped(tmp_path / "mixed.zip", {"a.jsonl": lines, "inner.zip": b"PK"})
    with zipfile.ZipFile(path, "a", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("b.jsonl", lines)
    result = read(paths=path)
    assert result.warnings == [f"cannot read {path}/b.jsonl: it is not compressed with deflate; unpack it yourself"]
    assert result.account.endswith(
        "1 conversation; skipped: file in no known format (1), archive inside an archive (1)"
    )


def test_an_archive_that_was_cut_short_is_refused(read, tmp_path):
    path = zipped(tmp_path / "cut.zip", {"a.jsonl": as_lines(RECORDINGS["ShareGPT"])})
    with pytest.raises(CtxstreamError, match=r"cannot read .*cut\.zip"):
        read(paths=write(path, path.read_bytes()[:-40]))


def test_blanks_that_never_end_are_refused(read, tmp_path):
    with pytest.raises(CtxstreamError, match="line 1: over 1 MiB of nothing but blanks"):
        read(paths=write(tmp_path / "big.gz", gzip.compress(b" " * 2**22)))


@pytest.mark.parametrize(("command", "number"), [("replay", signal.SIGTERM), ("apply", signal.SIGINT)])
def test_a_signal_ends_a_command_that_is_still_reading(tmp_path, command, number):
    os.mkfifo(tmp_path / "log")
    with (
        subprocess.Popen([*CTXSTREAM, command, tmp_path / "log"], env=clean_environment()) as process,
        open(tmp_path / "log", "w"),  # Returns once the command has opened the other end.
    ):
        process.send_signal(number)
        assert process.wait(TIMEOUT) == 130


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_replay_that_waits_for_more_turns(tmp_path, number):
    os.mkfifo(tmp_path / "log")
    command = [*CTXSTREAM, "replay", tmp_path / "log", "--export", tmp_path / "out"]
    with subprocess.Popen(command, env=clean_environment()) as process, open(tmp_path / "log", "w") as log:
        print(as_lines(turns(3000)), file=log, flush=True)  # More than a pipe holds, so most have been read.
        process.send_signal(number)
        assert process.wait(TIMEOUT) == 130


def test_the_signal_handler_is_not_swapped_for_each_turn(ctxstream, tmp_path, monkeypatch):
    swaps, swap = [], signal.signal
    monkeypatch.setattr(signal, "signal", lambda *arguments: swaps.append(arguments) or swap(*arguments))
    assert ctxstream("replay", write(tmp_path / "log", as_lines(turns(1000))), "--export", "out").status == 0
    assert len(swaps) < 100


def test_a_turn_just_before_damage_can_be_inspected(ctxstream, tmp_path):
    file = write(tmp_path / "cut.json", json.dumps(turns(3))[:-20])
    assert ctxstream("inspect", "s", "--file", file, "--turn", "t1", "--json").json["seq"] == 2
    assert "it ends too early" in ctxstream("inspect", "s", "--file", file, "--turn", "t2").err


def test_one_value_that_never_ends_is_refused(read, tmp_path, monkeypatch):
    monkeypatch.setattr(entries, "MAX_VALUE_CHARACTERS", 2**20)
    with pytest.raises(CtxstreamError, match="line 1: one value is over 1 MiB"):
        read(paths=write(tmp_path / "big.gz", gzip.compress(b'{"messages": "' + b"x" * 2**23)))
