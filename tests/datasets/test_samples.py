"""Public files in other tools' formats give what `expected.json` says, however they were saved."""

import gzip
import json
import lzma
import os
from pathlib import Path

import pytest

from ctxstream.processors.errors import CtxstreamError
from ctxstream.replay.files import read_turns

DATA = Path(os.environ["CTXSTREAM_CHECK_DATA"])
REFUSED = "more-samples/iflow-session.jsonl"
EXPECTED = {
    f"{folder}/{name}": expected
    for folder in ("samples", "more-samples")
    for name, expected in json.loads((DATA / folder / "expected.json").read_text()).items()
    if f"{folder}/{name}" != REFUSED
}
FORMS = {
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "cr": lambda data: data.replace(b"\n", b"\r"),
    "bom": lambda data: b"\xef\xbb\xbf" + data,
    "blank lines": lambda data: b"\n" + data.replace(b"\n", b"\n\n"),
    "gzip": gzip.compress,
    "xz": lzma.compress,
}


def is_the_user_s(message):
    """The engine adds user messages too: after a last answer, and to carry the images of tool results."""
    content = message.get("content")
    first = content[0].get("text") if isinstance(content, list) else content
    return message["role"] == "user" and first not in ("(Continue.)", "Images from the messages above:")


def last_requests(output):
    """Of each session."""
    replies = list(map(json.loads, output.splitlines()))
    assert [reply["error"] for reply in replies if reply["status"] == "error"] == []
    return list({reply["session_id"]: reply["request"] for reply in replies if reply["status"] == "ok"}.values())


@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.parametrize("command", [["apply"], ["replay", "--output", "-"]], ids=["apply", "replay"])
def test_a_sample_gives_what_is_expected(ctxstream, name, command):
    requests = last_requests(ctxstream(*command, DATA / name))
    messages = [message for request in requests for message in request["messages"]]
    assert sum(map(is_the_user_s, messages)) == EXPECTED[name]["user_messages"]
    assert [text for text in EXPECTED[name]["holds"] if text not in json.dumps(requests)] == []
    assert [text for text in EXPECTED[name].get("omits", ()) if text in json.dumps(requests[-1])] == []


def test_a_session_that_only_resembles_claude_code_s_is_refused():
    with pytest.raises(CtxstreamError, match="not Claude Code's"):
        list(read_turns(DATA / REFUSED))


@pytest.mark.parametrize("target", ["openai", "openai_responses", "anthropic", "gemini", "bedrock"])
def test_all_samples_give_valid_requests(ctxstream, target):
    figures = json.loads(
        ctxstream("replay", *(DATA / name for name in EXPECTED), "--set", f"target={target}", "--json")
    )
    assert figures["sessions"] >= len(EXPECTED)
    assert (figures["new"]["errors"], figures["new"]["invalid"]) == (0, 0)


@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.parametrize("form", FORMS)
def test_another_form_reads_the_same(tmp_path, name, form, capsys):
    if (form, Path(name).name) == ("blank lines", "chat-table.csv"):
        pytest.skip("the blank line would fall inside a cell")
    copy = tmp_path / Path(name).name
    copy.write_bytes(FORMS[form]((DATA / name).read_bytes()))
    saved, clean = ([turn.value for turn in read_turns(path)] for path in (copy, DATA / name))
    assert saved == clean and "ctxstream: " not in capsys.readouterr().err
