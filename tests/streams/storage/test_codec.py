"""The bytes below are stored in users' topics and on their disks, so every later release must read them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from ctxstream.processors.messages.json_text import hold
from ctxstream.processors.messages.message import StoredMessage
from ctxstream.processors.state.agent import Excerpt
from ctxstream.processors.state.memory import Item, Pending, Summary
from ctxstream.processors.tokens.calibration import Calibration
from ctxstream.streams.records.events import (
    ExpireEvent,
    ForgetRequest,
    RejectedEvent,
    SummaryEvent,
    SummaryRequest,
    TurnEvent,
    decode_summary_record,
)
from ctxstream.streams.records.wire import DeadLetter, MalformedRecord, NewerFormat, Record, Refusal
from ctxstream.streams.storage import codec
from ctxstream.streams.storage.rows import (
    Aborted,
    Base,
    Checkpoint,
    CommitNote,
    Move,
    Row,
    Snippets,
    Status,
    row_key,
    row_prefix,
    split_row_key,
)

MESSAGE = StoredMessage(position=4, id="m", at=50, kind="user", pinned=True, json=b'{"role":"user"}')
STORED_MESSAGE = '[4,"m",50,"user",true,{"role":"user"}]'
NOTE, CALL, KEYWORD, IDENTIFIER = (Item(text=text, position=2, weight=1.5) for text in "ncki")
SUMMARY = Summary(
    prose="p", prose_through=3, notes=(NOTE,), calls=(CALL,), keywords=(KEYWORD,), identifiers=(IDENTIFIER,)
)

ROW_FIELDS = [
    ({}, ""),
    ({"ended": "expired"}, ',"ended":"expired"'),
    ({"source": (1, 2), "turn_id": "t"}, ',"source":[1,2],"turn_id":"t"'),
    ({"rewind_to": 0, "delete": 0}, ',"rewind_to":0,"delete":0'),
    ({"append": (MESSAGE,), "edit": MESSAGE}, f',"append":[{STORED_MESSAGE}],"edit":{STORED_MESSAGE}'),
    ({"settings": b'{"model":"m"}'}, ',"settings":{"model":"m"}'),
    (
        {"snippets": Snippets(knowledge=(Excerpt(text="k", id="i", source="s"),), memories=(Excerpt(text="m"),))},
        ',"snippets":[[["k","i","s"]],[["m",null,null]]]',
    ),
    (
        {"base": Base(floor=1, first=2, kept=(MESSAGE,), next_position=5, sources=((0, 6),), turns=(("t", 0),))},
        f',"base":{{"floor":1,"first":2,"kept":[{STORED_MESSAGE}],"next_position":5,"sources":[[0,6]],'
        '"turns":[["t",0]]}',
    ),
]
MEMORY_FIELDS = [
    ({"cut": 1, "held": 2, "cleared": 3}, '"cut":1,"held":2,"cleared":3'),
    ({"clips": ((1, 2),), "tail_clip": (3, 4)}, '"clips":[[1,2]],"tail_clip":[3,4]'),
    ({"floor": 1, "covered_tokens": 2}, '"floor":1,"covered_tokens":2'),
    (
        {"summary": SUMMARY},
        '"summary":["p",3,[["n",2,1.5,""]],[["c",2,1.5,""]],[["k",2,1.5,""]],[["i",2,1.5,""]],[],[],[],[]]',
    ),
    ({"kept": (1,), "notes_cut": 2}, '"kept":[1],"notes_cut":2'),
    ({"cleared_results": ((5, 0, 1),), "active_at": 9}, '"cleared_results":[[5,0,1]],"active_at":9'),
    ({"summary_room": 1, "source": "llm", "reason": "r"}, '"summary_room":1,"source":"llm","reason":"r"'),
    (
        {"pending": Pending(id="i", through=1, requested_at=2, deadline=3, text="t", failure="f")},
        '"pending":["i",1,2,3,"t","f"]',
    ),
    ({"tail_clip": None, "pending": None}, '"tail_clip":null,"pending":null'),
    ({"asked_through": 1, "budget": 2, "policy": "p"}, '"asked_through":1,"budget":2,"policy":"p"'),
    ({"reasoning_floor": 1, "sent": (2, 3)}, '"reasoning_floor":1,"sent":[2,3]'),
]
ROW_FIELDS += [({"memory": fields}, f',"memory":{{{stored}}}') for fields, stored in MEMORY_FIELDS]
ROW_FIELDS += [({"calibration": (Calibration(1, 2, 3, 1.5, 4, 5),)}, ',"calibration":[[1,2,3,1.5,4,5]]')]
ROW_FIELDS += [({"masks": ()}, ',"masks":[]'), ({"masks": ("secrets",)}, ',"masks":["secrets"]')]
ROW_FIELDS += [({"counts": "AAAAAAAAAAAAAAAH"}, ',"counts":"AAAAAAAAAAAAAAAH"')]
ROW_FIELDS += [
    ({"owner": "o"}, ',"owner":"o"'),
    ({"edit": replace(MESSAGE, format="gemini")}, f',"edit":{STORED_MESSAGE[:-1]},"gemini"]'),
    ({"resends": True}, ',"resends":true'),
    ({"erased_at": 5}, ',"erased_at":5'),
    ({"aborted": (Aborted(position=1, digest="d", seq=2),)}, ',"aborted":[[1,"d",2]]'),
]


def source(value, key=b"s"):
    return Record(partition=1, offset=2, at=3, key=key, value=value)


EVENTS = [
    (
        TurnEvent("s", source(b'{"emit": true}'), {"emit": True}),
        b'{"v":3,"kind":"turn","partition":1,"offset":2,"at":3,"turn":{"emit": true}}',
    ),
    (
        TurnEvent("s", source(b'{"session_id":"s"}', key=b"k"), {"session_id": "s"}),
        b'{"v":3,"kind":"turn","partition":1,"offset":2,"at":3,"key":"aw==","turn":{"session_id":"s"}}',
    ),
    (
        TurnEvent("s", source(b'{"owner":"ann"}'), {"owner": "ann"}),
        b'{"v":3,"kind":"turn","partition":1,"offset":2,"at":3,"turn":{"owner":"ann"}}',
    ),
    (
        RejectedEvent("s", source(None), turn_id="t", code="c", reason="r", metadata=[4], reply_partition=5),
        b'{"v":3,"kind":"rejected","partition":1,"offset":2,"at":3,"turn_id":"t","code":"c","reason":"r",'
        b'"metadata":[4],"reply_partition":5}',
    ),
    (
        SummaryEvent("s", request_id="i", at=3, text="t", reason="r"),
        b'{"v":3,"kind":"summary","request_id":"i","at":3,"text":"t","reason":"r"}',
    ),
    (ExpireEvent("s", newest_offset=2, at=3), b'{"v":3,"kind":"expire","newest_offset":2,"at":3}'),
]


@pytest.mark.parametrize(("fields", "stored"), ROW_FIELDS)
def test_rows(fields, stored):
    row, value = Row(offset=7, active_at=8, seq=9, **fields), f'{{"v":3,"active_at":8,"seq":9{stored}}}'.encode()
    assert codec.encode_row(row) == value
    assert repr(codec.decode_row(7, value)) == repr(row)  # A named tuple would equal a plain one.


@pytest.mark.parametrize(("event", "value"), EVENTS)
def test_session_log_events(event, value):
    assert codec.encode_event(event) == value
    assert repr(codec.decode_event(Record(0, 0, 0, b"s", value))) == repr(event)


@pytest.mark.parametrize(
    ("checkpoint", "value"),
    [
        (Checkpoint(), b'{"v":3,"position":0,"last_record":null,"log_offset":-1,"current_at":0}'),
        (
            Checkpoint(position=1, last_record=(2, 3, "ab"), log_offset=4, current_at=5.5),
            b'{"v":3,"position":1,"last_record":[2,3,"ab"],"log_offset":4,"current_at":5.5}',
        ),
    ],
)
def test_checkpoints(checkpoint, value):
    assert (codec.encode_checkpoint(checkpoint), codec.decode_checkpoint(value)) == (value, checkpoint)


def test_commit_notes():
    note, text = (
        CommitNote(partitions=1, changelog=2, turns=(3, 4)),
        '{"v":3,"partitions":1,"changelog":2,"turns":[3,4]}',
    )
    assert (codec.encode_note(note), codec.decode_note(text)) == (text, note)
    marked = replace(note, worker="w"), text.replace("}", ',"worker":"w"}')
    assert (codec.decode_note(marked[1]), codec.encode_note(marked[0])) == marked
    note = replace(note, move=Move(log_end=5, copied=False))
    text = '{"v":3,"partitions":1,"changelog":2,"turns":[3,4],"move":{"log_end":5,"copied":false}}'
    assert (codec.encode_note(note), codec.decode_note(text)) == (text, note)
    assert codec.decode_note("") is None


@pytest.mark.parametrize(
    ("record", "value"),
    [
        (ForgetRequest(session_id="s", at=1), b'{"v":3,"session_id":"s","kind":"forget","at":1,"source":null}'),
        (
            SummaryRequest(
                session_id="s",
                id="i",
                profile="p",
                previous="b",
                transcript=[{"role": "user", "text": "t"}],
                max_tokens=1,
                requested_at=2,
                deadline=3,
            ),
            b'{"v":3,"session_id":"s","kind":"summarize","id":"i","profile":"p","previous":"b",'
            b'"transcript":[{"role":"user","text":"t"}],"max_tokens":1,"requested_at":2,"deadline":3}',
        ),
    ],
)
def test_summary_requests(record, value):
    assert (record.encode(), decode_summary_record(value)) == (value, record)


def test_dead_letters():
    letter = DeadLetter.of("t", replace(source(b"v", key=b"k"), headers=[("h", b"x")]), "c", "r", "s")
    value = (
        b'{"v":3,"code":"c","reason":"r","session_id":"s","topic":"t","partition":1,"offset":2,"at":3,"key":"aw==",'
        b'"value":"dg==","headers":[["h","eA=="]],"truncated":false}'
    )
    assert (letter.encode(), DeadLetter.model_validate_json(value)) == (value, letter)


def test_row_keys():
    assert (row_key("会话", 7), split_row_key("6:会话/0000000000000007".encode())) == (
        "6:会话/0000000000000007".encode(),
        ("会话", 7),
    )


def test_no_sessions_prefix_covers_anothers_rows():
    ids = ["a", "a/", "a/0", "1:a", "会话"]
    for session_id in ids:
        assert split_row_key(row_key(session_id, 7)) == (session_id, 7)
        assert [other for other in ids if row_key(other, 7).startswith(row_prefix(session_id))] == [session_id]


def test_a_row_from_a_later_release_is_not_misread():
    with pytest.raises(NewerFormat, match="upgrade"):
        codec.decode_row(0, b'{"v": 99}')


@pytest.mark.parametrize("owner", [None, "ann", 'a,"source":[{'])
@pytest.mark.parametrize("source", [None, (1, 2)])
def test_peeking_gives_the_status_whatever_the_rest_of_the_row_holds(owner, source):
    message = replace(MESSAGE, json=b'{"role":"user","source":[1],"owner":"bob"}')
    row = Row(offset=9, active_at=50, seq=3, ended="expired", owner=owner, source=source, append=(message,))
    assert codec.peek(codec.encode_row(row)) == Status(50, 3, "expired", owner)


texts = st.text(max_size=8) | st.just("long " * 300)
numbers = st.integers() | st.floats(allow_nan=False, allow_infinity=False)
stored_messages = st.builds(
    StoredMessage,
    st.integers(0, 2**40),
    texts,
    st.none() | st.integers(0, 2**50),
    texts,
    st.booleans(),
    st.dictionaries(texts, texts | numbers, max_size=3).map(hold),
    st.sampled_from([None, "gemini"]),
)
plain_fields = st.fixed_dictionaries(
    {},
    optional={
        "owner": texts,
        "source": st.just((1, 2)),
        "turn_id": texts,
        "append": st.lists(stored_messages, max_size=3).map(tuple),
        "calibration": st.sampled_from([(), (Calibration(1, 2, 3),), (Calibration(1, 2, 3, 1.031, 4, 5),) * 2]),
        "counts": st.just("AAAAAAAAAAAAAAAH"),
    },
)


@given(plain_fields)
def test_a_row_reads_back_as_it_was_written(fields):
    row = Row(8, 9, offset=7, **fields)
    assert codec.decode_row(7, codec.encode_row(row)) == row


def test_a_field_that_memory_no_longer_has_is_skipped():
    assert codec.decode_row(0, b'{"v":2,"active_at":8,"seq":9,"memory":{"retired":[1],"cut":2}}').memory == {"cut": 2}


def test_a_float_that_a_plugin_left_in_memory_is_kept():
    row = Row(8, 9, memory={"cleared": 2.5})
    assert codec.decode_row(0, codec.encode_row(row)).memory == {"cleared": 2.5}


@pytest.mark.parametrize("fields", [{"memory": {"clips": ((1, "all"),)}}, {"calibration": (Calibration(1, 2.5, 3),)}])
def test_a_row_that_could_not_be_read_back_is_not_written(fields):
    with pytest.raises(Refusal, match="cannot be stored: Expected `int`"):
        codec.encode_row(Row(8, 9, **fields))


@pytest.mark.parametrize("value", [b"", b'{"v":3,"seq":9}', b'{"v":3,"active_at":8,"seq":9,"memory":{"sent":[]}}'])
def test_a_damaged_row_is_malformed(value):
    with pytest.raises(MalformedRecord):
        codec.decode_row(0, value)
