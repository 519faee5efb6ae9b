"""What holds for every format."""

import copy
import gzip
import json
import zipfile
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ctxstream.processors.errors import CtxstreamError
from ctxstream.replay.files import read_histories
from tests.replay.files import recordings
from tests.replay.files.recordings import RECORDINGS, as_lines

FORMS = {
    "crlf": lambda entries: as_lines(entries).replace("\n", "\r\n").encode(),
    "cr": lambda entries: as_lines(entries).replace("\n", "\r").encode(),
    "bom": lambda entries: as_lines(entries).encode("utf-8-sig"),
    "utf-16": lambda entries: as_lines(entries).encode("utf-16"),
    "blank lines": lambda entries: ("\n \n" + as_lines(entries).replace("\n", "\n\n")).encode(),
    "gzip": lambda entries: gzip.compress(as_lines(entries).encode()),
    "array": lambda entries: json.dumps(entries).encode(),
    "pretty array": lambda entries: json.dumps(entries, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
    "pretty values": lambda entries: "\n".join(json.dumps(entry, indent=2) for entry in entries).encode(),
}


def text_of(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


@pytest.mark.parametrize("name", RECORDINGS)
def test_a_recording_replays_as_its_conversation(ctxstream, tmp_path, name):
    (tmp_path / "log").write_text(as_lines(RECORDINGS[name]))
    ran = ctxstream("replay", "log", "--output", "-")
    assert "; 1 conversation" in ran.err
    assert ran.err.endswith("in 1 session; 3 requests, 0 errors\n")
    request = [reply["request"] for reply in map(json.loads, ran.out.splitlines()) if reply["status"] == "ok"][-1]
    *prompt, question, call, result, answer, order = request["messages"]
    assert list(map(text_of, prompt)) == ([] if name in recordings.WITHOUT_PROMPT else [recordings.PROMPT])
    assert list(map(text_of, (question, answer, order))) == [recordings.QUESTION, recordings.ANSWER, recordings.ORDER]
    (called,) = call["tool_calls"]
    assert (called["function"]["name"], called["id"]) == (recordings.TOOL, result["tool_call_id"])
    assert json.loads(called["function"]["arguments"]) == recordings.ARGUMENTS
    assert recordings.RESULT in text_of(result)
    tools = [tool["function"]["name"] for tool in request.get("tools", ())]
    assert tools == ([] if name in recordings.WITHOUT_TOOLS else [recordings.TOOL])


@pytest.mark.parametrize("name", RECORDINGS)
def test_apply_and_inspect_read_it_too(ctxstream, tmp_path, name):
    (tmp_path / "log").write_text(as_lines(RECORDINGS[name]))
    applied = ctxstream("apply", "log")
    assert applied.status == 0
    assert recordings.ORDER in applied.out.splitlines()[-1]
    session = json.loads(ctxstream("replay", "log", "--output", "-").out.splitlines()[0])["session_id"]
    assert recordings.ORDER in ctxstream("inspect", session, "--file", "log").out


@pytest.mark.parametrize("name", RECORDINGS)
def test_every_form_reads_like_the_clean_file(read, tmp_path, name):
    clean, saved = read(*RECORDINGS[name]), tmp_path / "saved"
    for form, encode in FORMS.items():
        saved.write_bytes(encode(RECORDINGS[name]))
        assert read(paths=saved) == clean, form
    with zipfile.ZipFile(saved, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("logs/today.jsonl", FORMS["bom"](RECORDINGS[name]))
    assert read(paths=saved) == clean


def places(value):
    """Every container inside a value, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize("name", RECORDINGS)
@settings(max_examples=20, suppress_health_check=list(HealthCheck))
@given(data=st.data(), wrong=st.sampled_from([None, 7, True, "", "[{", [], [None], [[]], {}, {"type": []}]))
def test_a_field_of_another_type_is_never_a_crash(read, tmp_path, name, data, wrong):
    entries = json.loads(json.dumps(RECORDINGS[name]))
    holder, key = data.draw(st.sampled_from(list(places(entries))))
    holder[key] = copy.deepcopy(wrong)
    with suppress(CtxstreamError):
        result = read(*entries)
        assert result.sessions or result.warnings or "skipped" in result.account
        list(read_histories(tmp_path / "log.jsonl"))


def test_a_malformed_entry_is_named_and_the_rest_go_on(read):
    good = RECORDINGS["Claude.ai"][0]
    result = read(good, {"chat_messages": [{"text": "no sender"}]}, "text", good)
    assert list(result.sessions) == ["kiln", "kiln~2"]
    assert [warning.partition(", ")[2] for warning in result.warnings] == [
        "line 2: not in the format claude-ai: it lacks 'sender'",
        "line 3: not a JSON object",
    ]
    assert result.account == "read as Claude.ai export; 2 conversations; skipped: malformed entry (2)"


def test_an_unknown_file_gets_one_line_with_the_known_formats(ctxstream, tmp_path):
    (tmp_path / "log").write_text('{"level": "info", "message": "started"}\n')
    for command in ("replay", "apply"):
        assert ctxstream(command, "log") == (
            2,
            "",
            "ctxstream: log, line 1: not recognised; the known formats are"
            " ctxstream, atif, chatgpt, claude-ai, claude-code, codex, gemini-cli, langfuse, librechat,"
            " open-webui, opencode, otel, pi, requests, sharegpt, swe-agent, table\n",
        )


def test_format_names_the_reader(ctxstream, tmp_path):
    (tmp_path / "log").write_text(as_lines({"messages": history} for history, _ in recordings.calls(recordings.CHAT)))
    assert ctxstream("replay", "log", "--json").json["sessions"] == 3
    assert ctxstream("replay", "log", "--json", "--format", "requests").json["sessions"] == 1
    assert "--format: expected one of ctxstream, atif" in ctxstream("replay", "log", "--format", "xml").err
