"""What earlier releases stored. The files in `recorded/` are never regenerated: a new format adds a file of its own."""

import json
from pathlib import Path

import pytest

from ctxstream.streams.records.events import decode_summary_record
from ctxstream.streams.records.wire import DeadLetter, Record
from ctxstream.streams.storage import codec
from ctxstream.streams.storage.rows import Checkpoint, CommitNote, Move, split_row_key
from tests.support.sessions import START, Driver

RETENTION = "tool_response_retention_strategy"
FORMAT_1, FORMAT_2 = (
    json.loads(Path(__file__).with_name("recorded").joinpath(f"format-{n}.json").read_bytes()) for n in (1, 2)
)
FORMAT_1["config"]["token_safety_factor"] = 1.25  # That release had this factor for every Claude.
SESSIONS = {"format-1": FORMAT_1} | {f"format-2-{name}": session for name, session in FORMAT_2["sessions"].items()}


@pytest.fixture(params=SESSIONS)
def recorded(request):
    return SESSIONS[request.param]


def as_stored(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def opened(recorded):
    driver = Driver(**recorded["config"])
    driver.rows = {split_row_key(key.encode())[1]: as_stored(row) for key, row in recorded["rows"].items()}
    driver.offset, driver.now = max(driver.rows), recorded["now"]
    driver.restart()
    return driver


def test_a_recorded_session_opens_whole(recorded):
    session = opened(recorded).session
    assert [[one.id, json.loads(one.body)] for one in session.history] == recorded["messages"]
    assert (session.owner, session.ended) == (recorded.get("owner"), recorded.get("ended"))
    assert json.loads(session.settings).items() >= recorded.get("settings", {}).items()


@pytest.mark.parametrize("name", [name for name, session in SESSIONS.items() if "request" in session])
def test_a_recorded_session_gives_the_same_messages_and_all_of_its_summary(name):
    driver = opened(SESSIONS[name])
    request, summary = apart(driver.send(emit=True, owner=driver.session.owner).request)
    recorded_request, recorded_summary = apart(SESSIONS[name]["request"])
    assert request == recorded_request
    assert set(recorded_summary) - {"Said, in order:", "Calls:", "Latest output:"} <= set(summary)


def apart(request):
    """Return the request without the text of its summary, and the lines of that text."""
    before, _, rest = json.dumps(request, sort_keys=True).partition("<summary>")
    summary, _, after = rest.partition("</summary>")
    return before + after, summary.split("\\n")


def without_empty_ends(value):
    """Today's arrays spell out the later fields that earlier formats left off while they were empty."""
    if isinstance(value, dict):
        return {name: without_empty_ends(item) for name, item in value.items()}
    if not isinstance(value, list):
        return value
    items = list(map(without_empty_ends, value))
    while items and items[-1] in ("", []):
        items.pop()
    return items


def test_every_key_of_a_recorded_row_is_read(recorded):
    for stored in recorded["rows"].values():
        row = codec.decode_row(0, as_stored(stored))
        row.encoded = None
        if "memory" in stored:  # Results are no longer condensed, so they are shown whole.
            stored = stored | {"memory": {name: one for name, one in stored["memory"].items() if name != "condensed"}}
        assert without_empty_ends(json.loads(codec.encode_row(row))) == without_empty_ends(stored | {"v": 3})


def test_recorded_records_of_the_other_topics_are_read(recorded):
    for event in recorded["log"]:
        read = codec.decode_event(Record(0, 0, 0, b"s", as_stored(event)))
        assert json.loads(codec.encode_event(read)) == event | {"v": 3}
    for request in recorded["summary_requests"]:
        assert decode_summary_record(as_stored(request)).model_dump().items() >= request.items()
    for letter in recorded.get("dead_letters", ()):
        assert json.loads(DeadLetter.model_validate_json(as_stored(letter)).encode()).items() >= letter.items()


@pytest.mark.parametrize(
    ("stored", "kept"),
    [
        *(
            ({"texts": {name: "Themes:", "opening": "(Hello.)"}}, {"texts": {"opening": "(Hello.)"}})
            for name in ("summary_keywords", "repeated_line", "summary_calls", "summary_results")
        ),
        ({RETENTION: {"stages": [0.5, 1], "turns": 2}}, {RETENTION: {"turns": 2}}),
        ({RETENTION: "keep_all", "variables": {"stages": 3}}, {RETENTION: "keep_all", "variables": {"stages": 3}}),
    ],
)
def test_a_session_that_stored_retired_settings_goes_on(stored, kept):
    driver = Driver()
    driver.rows, driver.offset = {0: as_stored({"v": 2, "active_at": START, "seq": 1, "settings": stored})}, 0
    driver.restart()
    assert driver.send({"role": "user", "content": "Hi"}).status == "ok"
    assert json.loads(driver.session.settings) == kept


def test_recorded_progress_is_read():
    last_record = (60, START, b"1:s/0000000000000060".hex())
    assert codec.decode_checkpoint(as_stored(FORMAT_2["checkpoint"])) == Checkpoint(
        61, last_record, 60, START / 1000 + 0.5
    )
    note = codec.decode_note(as_stored(FORMAT_2["commit_note"]).decode())
    assert note == CommitNote(4, 61, (0, 59), Move(log_end=61, copied=False), "w1")
