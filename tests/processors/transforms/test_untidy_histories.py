import pytest

from ctxstream.processors import build_context
from ctxstream.processors.testing import assistant, call, result, user, violations
from tests.support.sdk_types import assert_sdk_accepts

HISTORIES = {
    "unanswered call": [user("KEEP1"), assistant(None, call("a", q="KEEP2")), user("KEEP3")],
    "partly answered": [user("KEEP1"), assistant("", call("a"), call("b")), result("b", "KEEP2"), user("KEEP3")],
    "orphan result": [result("gone", "KEEP1"), user("KEEP2"), result("", "KEEP3")],
    "late result": [user("KEEP1"), assistant(None, call("a")), assistant("KEEP2"), result("a", "KEEP3")],
    "early result": [user("KEEP1"), result("a", "KEEP2"), assistant("KEEP3", call("a"))],
    "repeated result": [user("KEEP1"), assistant(None, call("a")), result("a", "KEEP2"), result("a", "KEEP3")],
    "reused id": [user("KEEP1"), *(m for n in "23" for m in (assistant(None, call("a")), result("a", f"KEEP{n}")))],
    "one id twice": [user("KEEP1"), assistant(None, call(""), call("")), result("", "KEEP2"), result("", "KEEP3")],
    "long id, odd name": [user("KEEP1"), assistant("KEEP2", call("é" * 70, "a.b")), result("é" * 70, "KEEP3")],
    "blanks": [
        user(" "),
        assistant(""),
        user("KEEP1"),
        assistant("KEEP2", call("a")),
        result("a", None),
        user("KEEP3"),
    ],
    "greeting": [assistant("KEEP1"), user("KEEP2"), assistant(None, refusal="KEEP3", tool_calls=[])],
}


@pytest.mark.parametrize("target", ["openai", "anthropic"])
@pytest.mark.parametrize("supports_tools", [True, False])
@pytest.mark.parametrize("messages", HISTORIES.values(), ids=HISTORIES)
def test_the_request_is_valid_and_nothing_useful_is_dropped(messages, target, supports_tools):
    built = build_context(messages, {"target": target, "supports_tools": supports_tools})
    assert violations(built.request, target) == []
    assert_sdk_accepts(built.request, target)
    assert all(f"KEEP{number}".encode() in built.request_json for number in (1, 2, 3))


@pytest.mark.parametrize("messages", HISTORIES.values(), ids=HISTORIES)
def test_the_rule_check_finds_fault_with_the_history_as_it_came(messages):
    assert violations({"messages": messages})


def test_each_call_of_a_reused_id_keeps_its_own_result():
    _, first, first_result, second, second_result = build_context(HISTORIES["reused id"]).messages
    assert first_result == result(first["tool_calls"][0]["id"], "KEEP2") == result("a", "KEEP2")
    assert second_result == result(second["tool_calls"][0]["id"], "KEEP3")


def test_a_rewritten_id_that_comes_back_as_history_is_not_issued_again():
    echoed = build_context(HISTORIES["reused id"]).messages
    assert violations(build_context([*echoed, assistant(None, call("a")), result("a", "again")]).request) == []
