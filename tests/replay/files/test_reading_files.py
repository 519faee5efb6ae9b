import gzip
import io
import json
import subprocess
import sys
import tracemalloc
from contextlib import redirect_stderr

import pytest

from ctxstream.processors.errors import CtxstreamError
from ctxstream.replay.files import read_histories, read_traffic, read_turns
from ctxstream.replay.files.own_format import Recorded
from ctxstream.streams.records.ingest import ingest
from ctxstream.streams.records.wire import Record

MESSAGES = [{"role": "user", "content": "Où est 北京?\u2028"}, {"role": "assistant", "content": "In China."}]
TOOLS = [{"type": "function", "function": {"name": "find"}}]
CHATS = [{"id": "a", "messages": MESSAGES, "tools": TOOLS, "note": 1}, {"id": "b", "messages": MESSAGES}]
LINES = "".join(json.dumps(chat, ensure_ascii=False) + "\n" for chat in CHATS)
TURN = '{"session_id": "s", "message": {"role": "user", "content": "hi"}}'

FORMS = {
    "array": json.dumps(CHATS).encode(),
    "array with a line end": json.dumps(CHATS).encode() + b"\n",
    "pretty array": json.dumps(CHATS, indent=2).encode(),
    "unindented array": json.dumps(CHATS, indent=0).encode(),
    "pretty values": "\n".join(json.dumps(chat, indent=2) for chat in CHATS).encode(),
    "a line, then a pretty value": (json.dumps(CHATS[0]) + "\n" + json.dumps(CHATS[1], indent=1)).encode(),
    "gzip": gzip.compress(LINES.encode()),
    "bom": LINES.encode("utf-8-sig"),
    "joined files with boms": b"".join(json.dumps(chat).encode("utf-8-sig") + b"\n" for chat in CHATS),
    "utf-16": LINES.encode("utf-16"),
    "utf-16 without bom": LINES.encode("utf-16-be"),
    "utf-32": LINES.encode("utf-32"),
    "utf-32 without bom": LINES.encode("utf-32-le"),
    "gzipped utf-16": gzip.compress(LINES.encode("utf-16")),
    "crlf": LINES.replace("\n", "\r\n").encode(),
    "blank lines": ("\n  \n" + LINES.replace("\n", "\n\n")).encode(),
    "no last line end": LINES.rstrip("\n").encode(),
    "commas after lines": LINES.replace("\n", ",\n").encode(),
    "capitalised roles": LINES.replace('"user"', '"User"').replace('"assistant"', '"ASSISTANT "').encode(),
}


@pytest.fixture
def file(tmp_path):
    def write(content):
        path = tmp_path / "input"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def parsed(path):
    with redirect_stderr(io.StringIO()) as told:
        turns = [json.loads(turn.value) for turn in read_turns(path)]
    assert "ctxstream: " not in told.getvalue()
    return turns


def test_a_conversation_is_played_one_message_a_turn(file):
    turns = list(read_turns(file(LINES)))
    assert [(turn.key, turn.line) for turn in turns] == [(b"a", 1), (b"a", 1), (b"b", 2), (b"b", 2)]
    assert [json.loads(turn.value) for turn in turns[:2]] == [
        {"session_id": "a", "id": "0", "message": MESSAGES[0], "settings": {"tools": TOOLS}},
        {"session_id": "a", "id": "1", "message": MESSAGES[1]},
    ]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_like_the_clean_file(file, form):
    turns, histories = parsed(file(LINES)), [history[1:] for history in read_histories(file(LINES))]
    assert parsed(file(FORMS[form])) == turns
    assert [history[1:] for history in read_histories(file(FORMS[form]))] == histories


def test_standard_input_may_be_gzipped():
    script = "from ctxstream.replay.files import read_turns; print(len(list(read_turns('-'))))"
    assert subprocess.check_output([sys.executable, "-c", script], input=FORMS["gzip"]).strip() == b"4"


def test_messages_without_an_id_get_the_same_session_in_any_layout(file):
    layouts = [
        json.dumps({"messages": MESSAGES}, indent=2),
        json.dumps(MESSAGES),
        json.dumps(MESSAGES, indent=4, sort_keys=True),
        "\n".join(map(json.dumps, MESSAGES)),
    ]
    first, *others = (parsed(file(layout)) for layout in layouts)
    assert len(first) == 2
    assert others == [first] * 3
    assert parsed(file(json.dumps(MESSAGES[:1])))[0]["session_id"] != first[0]["session_id"]


def test_conversations_with_one_id_stay_apart(file):
    lines = "\n".join(json.dumps({"id": name, "messages": MESSAGES[:1]}) for name in (7, "7~2", "7", 7))
    assert [turn["session_id"] for turn in parsed(file(lines))] == ["7", "7~2", "7~2~2", "7~3"]


def test_a_turn_with_several_messages_is_not_split(file):
    turn = {"session_id": "s", "id": "t", "messages": MESSAGES}
    assert parsed(file(json.dumps(turn))) == [turn]


@pytest.mark.parametrize(
    ("bad", "warning"),
    [
        ('{"session_id": "s", "mesage": {}}', None),
        ('{"id": "s", "messages": "hello"}', None),
        ('{"id": "s", "messages": [{"role": "user", "content": 5}]}', None),
        ('{"session_id": "s", "message":', "not valid JSON: it ends too early"),
        ('{"session_id": "s", "messages": [', "not valid JSON: it ends too early"),
        ('{"session_id": "s" "message": 1}', "not valid JSON: expecting ',' delimiter at column 20"),
        ('{"session_id": "s", "message": {"role": "user", "content": "caf\udce9"}}', "not UTF-8 or UTF-16 text"),
    ],
)
@pytest.mark.parametrize("before", [0, 1])
def test_a_bad_turn_travels_on_to_be_refused(file, bad, warning, before, capsys):
    path = file("\n".join([*[TURN] * before, bad, TURN, TURN]).encode(errors="surrogateescape"))
    results = [ingest(Record(0, 0, 0, turn.key, turn.value)) for turn in read_turns(path)]
    assert [result.event.session_id for result in results] == ["s"] * (3 + before)
    assert [index for index, result in enumerate(results) if result.dead_letter] == [before]
    assert capsys.readouterr().err == (f"ctxstream: {path}, line {before + 1}: {warning}\n" if warning else "")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no turns"),
        ("role,content\nuser,hi\n", "line 1: not a JSON object"),
        ('{\n  "id": "a",\n  "messages": [}\n}', "line 3: not valid JSON: expecting value at column 16"),
        (f"[\n{TURN}\n{TURN}\n]", "line 3: not valid JSON: expecting ',' or ']'"),
        (f"[\n{TURN},\n{TURN[:20]}", "line 3: not valid JSON: it ends too early"),
        (gzip.compress(LINES.encode() * 50)[:-12], "cannot read further"),
        (LINES.encode("utf-16")[:-1], "not UTF-8 or UTF-16"),
        ('{"recorded": "turns", "partition": 0, "offset": 0, "at": 1e999}', "line 1: not an exported record"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_line_and_the_cause(file, content, message):
    with pytest.raises(CtxstreamError, match=message):
        list(read_turns(file(content)))


def test_a_fault_far_into_one_line_has_its_column(file):
    start = json.dumps([{"id": "a", "messages": MESSAGES, "note": "x" * 2**19}] * 5)[:-1]
    with pytest.raises(CtxstreamError, match=f"line 1: not valid JSON: expecting value at column {len(start) + 2}$"):
        list(read_turns(file(start + ",?]")))


def test_a_file_of_our_own_loads_no_other_tool_s_reader():
    script = "import sys; from ctxstream.replay.files import read_turns; list(read_turns('-')); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], input=LINES + TURN, encoding="utf-8").split()
    assert {name.rpartition(".")[2] for name in loaded if ".files.readers." in name} == {"base", "shapes"}


def test_each_history_line_gets_one_result(file):
    good = json.dumps(CHATS[0])
    lines = ["oops", good, '{"messages": [', "[1]", '{"session_id": "x"}', '{"messages": [], "settings": 1}', good]
    histories = list(read_histories(file("\n".join(lines))))
    assert [history.problem for history in histories] == [
        "line 1: not a JSON object",
        None,
        "line 3: not valid JSON: it ends too early",
        None,
        "line 5: messages: missing",
        "line 6: settings: must be an object",
        None,
    ]
    assert histories[-1] == (7, "a", MESSAGES, {"tools": TOOLS}, None)


def test_an_exported_record_keeps_its_bytes(file):
    recorded = Recorded("turns", Record(3, 9, 1234, b"\xff", TURN.encode(), [("trace", None)]), 1)
    assert list(read_traffic(file(recorded.encode()))) == [recorded]
    assert list(read_turns(file(recorded.encode()))) == [(b"\xff", TURN.encode(), 1)]


def test_an_array_on_one_line_is_not_held_whole(file):
    turn = {"session_id": "s", "message": {"role": "user", "content": "x" * 20_000}}
    path = file(json.dumps([turn] * 1500))
    tracemalloc.start()
    count = sum(1 for _ in read_turns(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 1500
    assert peak < path.stat().st_size / 3
