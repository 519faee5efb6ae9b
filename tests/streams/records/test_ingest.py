import json

import pytest

from ctxstream.processors.testing import user
from ctxstream.streams.records.events import RejectedEvent
from ctxstream.streams.records.ingest import ingest
from ctxstream.streams.records.wire import DeadLetter, MalformedRecord, Record
from ctxstream.streams.storage.codec import decode_event, encode_event


def turn(**fields):
    return json.dumps({"message": user("x")} | fields).encode()


def record(value, key=b"s"):
    return Record(2, 7, 1000, key, value, [("trace", b"\xff")])


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


BAD = {
    "null value": (None, "invalid_turn", "no value"),
    "empty": (b"", "invalid_turn", "no value"),
    "broken JSON": (b'{"message": ', "invalid_turn", "not valid JSON"),
    "not UTF-8": (b"\xff\xfe", "invalid_turn", "not valid JSON"),
    "not an object": (b"[]", "invalid_turn", "JSON object"),
    "nothing to do": (b"{}", "invalid_turn", "message:"),
    "unknown field": (turn(setings={}), "invalid_turn", "setings: unknown field (did you mean settings?)"),
    "wrong type": (turn(emit="yes"), "invalid_turn", "emit:"),
    "unknown role": (turn(message={"role": "wizard"}), "invalid_turn", "message.role:"),
    "wrong content": (turn(message=user(5)), "invalid_turn", "message.content:"),
    "bad call": (turn(message={"role": "assistant", "tool_calls": [{}]}), "invalid_turn", "tool_calls.0: a tool"),
    "lone surrogate": (turn(id="\ud83d"), "invalid_turn", "id: holds a lone surrogate"),
    "edit of nothing": (turn(op="edit"), "invalid_turn", "message_id:"),
    "edit to nothing": (turn(op="edit", message_id="a", message=None), "invalid_turn", "edit needs the new message"),
    "one and several": (turn(messages=[user("y")]), "invalid_turn", "give message or messages, not both"),
    "delete with a message": (turn(op="delete", message_id="a"), "invalid_turn", "message: delete takes none"),
    "forget with settings": (turn(op="forget", message=None, settings={"model": "m"}), "invalid_turn", "no settings"),
    "rewind to nowhere": (turn(rewind=True), "invalid_turn", "rewind:"),
    "no such partition": (turn(reply_partition=6), "invalid_turn", "reply_partition:"),
    "too many bytes": (turn(message=user("x" * 2**23)), "too_large", "the limit is 8388608"),
    "too many messages": (turn(message=None, messages=[user("x")] * 10_001), "too_large", "messages: 10001"),
    "too deep": (turn(metadata=nested(64)), "too_large", "metadata: nested deeper than 64"),
    "far too deep": (b"[" * 100_000 + b"]" * 100_000, "too_large", "nested deeper"),
}


@pytest.mark.parametrize(("value", "code", "reason"), BAD.values(), ids=BAD)
def test_a_bad_turn_is_dead_lettered_whole_and_its_session_is_told(value, code, reason):
    event, letter = ingest(record(value), "ctx.turns", reply_partitions=6)
    letter = DeadLetter.model_validate_json(letter.encode())
    assert (letter.code, letter.original()) == (code, record(value)) and reason in letter.reason
    logged = decode_event(record(encode_event(event)))
    assert isinstance(logged, RejectedEvent) and (logged.code, logged.reply_partition) == (code, None)


def test_headers_that_are_too_large_are_refused_and_kept_out_of_the_reply():
    event, letter = ingest(Record(0, 0, 0, b"s", turn(), [("trace", b"x" * 2**20)]))
    assert (event.code, event.source.headers) == ("too_large", ()) and letter.reason.startswith("headers:")


@pytest.mark.parametrize(
    "value", [turn(metadata=nested(63)), turn(message=None, messages=[user("x")] * 10_000)], ids=["deep", "long"]
)
def test_a_turn_at_a_limit_is_accepted(value):
    assert ingest(record(value)).dead_letter is None


def test_the_sender_of_a_bad_turn_can_match_the_reply():
    event = ingest(record(turn(session_id="a", id="t", metadata=[1], reply_partition=1, message=user(5)), None)).event
    assert (event.session_id, event.turn_id, event.metadata, event.reply_partition) == ("a", "t", [1], 1)


@pytest.mark.parametrize("key", [None, b"", b"\xff"])
def test_a_turn_without_a_session_is_only_dead_lettered(key):
    event, letter = ingest(record(turn(), key))
    assert event is None and letter.reason.startswith("session_id:")


@pytest.mark.parametrize("key", [None, b"other", b"s"])
def test_the_log_keeps_the_original_record(key):
    original = record(b" " + turn(session_id="s", metadata={"turn": 1}) + b"\n", key)
    event = decode_event(record(encode_event(ingest(original).event)))
    assert (event.session_id, event.turn_id, event.source) == ("s", "2-7", original)


@pytest.mark.parametrize("value", [None, b"x", b"{}", b'{"v":1}', b'{"v":1,"kind":"turn"}', b'{"v":1,"kind":"other"}'])
def test_foreign_records_on_the_log_are_recognised(value):
    with pytest.raises(MalformedRecord):
        decode_event(record(value))


@pytest.mark.parametrize("missing", ["partition", "offset", "at", "turn"])
def test_a_logged_turn_that_lacks_a_part_is_malformed(missing):
    logged = {"v": 3, "kind": "turn", "partition": 0, "offset": 0, "at": 0, "turn": {"emit": True}}
    assert decode_event(record(json.dumps(logged).encode())).fields == {"emit": True}
    del logged[missing]
    with pytest.raises(MalformedRecord):
        decode_event(record(json.dumps(logged).encode()))


@pytest.mark.parametrize(
    ("field", "value", "op"),
    [("before", "m", "read"), ("if_absent", True, "replace"), ("dry_run", True, "sync"), ("aborted", ["d"], "sync")],
)
def test_a_field_of_another_op_is_refused_by_name(field, value, op):
    assert ingest(record(turn(**{field: value}))).dead_letter.reason == f"{field}: applies to {op} only"
