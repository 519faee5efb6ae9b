from io import BytesIO

import pytest
from aiokafka.protocol import types
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.protocol.produce import ProduceRequest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctxstream.streams.kafka.packing import packed

REQUESTS = (*FetchRequest._CLASSES, *ProduceRequest._CLASSES)
BITS = {types.Int8: 7, types.Int16: 15, types.Int32: 31, types.Int64: 63}


def values_of(field):
    if isinstance(field, types.Schema):
        return st.tuples(*map(values_of, field.fields))
    if isinstance(field, types.Array):
        return st.none() | st.lists(values_of(field.array_of), max_size=2)
    if field in BITS:
        return st.integers(-(2 ** BITS[field]), 2 ** BITS[field] - 1)
    return st.none() | (st.binary() if field is types.Bytes else st.text())


@pytest.mark.parametrize("kind", [*REQUESTS, *(request.RESPONSE_TYPE for request in REQUESTS)])
@settings(max_examples=10)
@given(st.data())
def test_a_packed_schema_writes_and_reads_what_aiokafka_does(kind, data):
    value = data.draw(values_of(kind.SCHEMA))
    written = kind.SCHEMA.encode(value)
    assert packed(kind.SCHEMA).encode(value) == written
    assert packed(kind.SCHEMA).decode(BytesIO(written)) == value
