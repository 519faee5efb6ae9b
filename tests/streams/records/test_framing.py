"""Turns as Schema Registry's serializers write them."""

import pytest

from ctxstream.streams.records.ingest import ingest
from ctxstream.streams.records.wire import Record
from ctxstream.streams.storage.codec import decode_event, encode_event

TURN = b'{"id": "t1", "message": {"role": "user", "content": "Hi"}}'


def framed(payload, schema_id=100_123):
    return b"\0" + schema_id.to_bytes(4) + payload


@pytest.mark.parametrize("schema_id", [1, ord("{"), 2**31 - 1])
@pytest.mark.parametrize("key", [b"chat-1", framed(b'"chat-1"')])
def test_framed_json_is_logged_as_the_plain_turn_is(key, schema_id):
    event, letter = ingest(Record(0, 7, 1000, key, framed(TURN, schema_id)))
    logged = encode_event(event)
    assert letter is None and logged == encode_event(ingest(Record(0, 7, 1000, b"chat-1", TURN)).event)
    assert decode_event(Record(0, 0, 0, b"chat-1", logged)).fields["message"]["content"] == "Hi"


@pytest.mark.parametrize("payload", [b"\x04t1\x08user\x04Hi", b"\x00\x0a\x02t1", b""], ids=["avro", "protobuf", "none"])
def test_other_payloads_are_answered_with_the_name_of_the_framing(payload):
    event, letter = ingest(Record(0, 7, 1000, b"chat-1", framed(payload)))
    assert (event.session_id, event.code) == ("chat-1", "invalid_turn")
    assert "Schema Registry's framing (schema id 100123)" in event.reason and "Avro and Protobuf" in event.reason
    assert letter.original().value == framed(payload)


def test_a_wrong_framed_turn_is_answered_under_its_own_ids_and_kept_as_it_came():
    record = Record(0, 7, 1000, None, framed(b'{"session_id": "s", "id": "t1", "mesage": {}}'), [])
    event, letter = ingest(record)
    assert (event.session_id, event.turn_id) == ("s", "t1") and "mesage" in event.reason
    assert letter.original() == record
