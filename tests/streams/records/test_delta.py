"""Deltas, checked against the manual's own code for other languages."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxstream.streams.client.transport import HeldRequests
from ctxstream.streams.records.reply import WrongChecksum, as_delta

MANUAL = {}
exec((Path(__file__).parents[3] / "docs/deltas.md").read_text().split("```python")[1].split("```")[0], MANUAL)
LONG = "窑温 is rising. " * 2000


def request(text):
    return json.dumps({"messages": [text]}, ensure_ascii=False).encode()


def reply(text, session="s", **fields):
    opening = json.dumps({"session_id": session, "status": "ok", **fields}, separators=(",", ":"))
    return opening[:-1].encode() + b',"request":' + request(text) + b"}"


@given(st.text('a窑🔥"\\\n', max_size=200), st.text(max_size=20), st.text(max_size=20))
def test_a_delta_rebuilds_the_request_exactly(common, old_end, new_end):
    held, new = request(common + old_end), common + new_end
    sent = json.loads(as_delta(reply(new), request(new), MANUAL["holds_header"](held).encode()))
    if "delta" in sent:
        assert MANUAL["apply_delta"](held, sent.pop("delta")) == request(new)
        assert sent == {"session_id": "s", "status": "ok"}
    else:
        assert sent["request"] == {"messages": [new]} and len(common.encode()) < 400


@pytest.mark.parametrize(
    "header", [b"", b"\xff", b"12:zz", b"999999999:0123456789abcdef", b"9" * 5000 + b":" + b"0" * 16]
)
def test_a_header_that_describes_nothing_gets_the_whole_reply(header):
    assert as_delta(reply(LONG), request(LONG), header) == reply(LONG)


def test_the_client_finds_the_request_beside_metadata_that_looks_like_one():
    held, metadata = HeldRequests(2**20), {"a": 1, "request": {"b": ',"request":', "request": 2}}
    held.read(reply(LONG, metadata=metadata), None)
    sent = as_delta(reply(LONG + "Now"), request(LONG + "Now"), held.get("s").header)
    assert len(sent) < 200 and held.read(sent, held.get("s"))["request"] == {"messages": [LONG + "Now"]}


def test_a_delta_for_another_request_is_refused_and_the_next_reply_is_whole():
    held = HeldRequests(2**20)
    held.read(reply("X" + LONG[1:]), None)
    sent = as_delta(reply(LONG), request(LONG), MANUAL["holds_header"](request(LONG)).encode())
    with pytest.raises(WrongChecksum):
        held.read(sent, held.get("s"))
    assert held.get("s") is None


def test_the_quietest_sessions_give_way():
    held = HeldRequests(3 * len(request(LONG)))
    for session in "abcad":
        held.read(reply(LONG, session), None)
    assert [session for session in "abcd" if held.get(session)] == ["a", "c", "d"]
