import pytest

from ctxstream.streams.records.wire import caller_of, proxied_id, scope_of


@pytest.mark.parametrize(
    ("session_id", "caller"),
    [
        ("gateway:token:support:s1", "support"),
        (scope_of("ada") + "gateway:token:bob:s1", "ada"),
        (proxied_id("ada", "9f2c"), "ada"),
        (proxied_id(None, "9f2c"), None),
        ("gateway:proxy:9f2c", None),
        ("shop:token:ada:s1", None),
    ],
)
def test_a_sessions_id_tells_its_caller(session_id, caller):
    assert caller_of(session_id) == caller
