import re

import pytest

from ctxstream.processors import ProcessorError, build_context
from ctxstream.processors.testing import assistant, call, result, user

NOW = 1_798_810_445_067  # Friday 1 January 2027, 13:34:05.067 UTC


def prompt(text, session_id="s", **settings):
    built = build_context([user("Hi")], {"system_prompt": f"[{text}]", **settings}, now=NOW, session_id=session_id)
    return built.messages[0]["content"][1:-1]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("date|time|datetime", "1/1/2027|10:34:05 PM|1/1/2027, 10:34:05 PM"),
        ("year|month|day|hour|minute|second|weekday", "2027|01|01|22|34|05|Friday"),
        ("iso|timestamp|timezone|locale", r"2027-01-01T13:34:05\.067Z|1798810445067|Asia/Tokyo|en-US"),
        ("username|nickname|email|language|platform|user_agent", "|||||"),
        ("random|random_int|random_digit|random_float", r"\d{1,7}|\d{1,3}|\d|\d+\.\d\d"),
        ("random_hex|random_string|uuid|uuid_short", "[0-9a-f]{6}|[0-9a-z]{13}|[0-9a-f-]{36}|[0-9a-f]{8}"),
        ("random_bool", "(?:tru)?(?:fals)?e"),
    ],
)
def test_built_in_variables(names, expected):
    text = "|".join(f"{{{{{name}}}}}" for name in names.split("|"))
    assert re.fullmatch(expected.replace("|", r"\|"), prompt(text, timezone="Asia/Tokyo"))


def test_dates_follow_the_locale():
    assert prompt("{{datetime}}", locale="de-DE") == "01.01.2027, 13:34:05"


def test_chance_is_fixed_for_a_session():
    assert prompt("{{uuid}}") == prompt("{{uuid}}") != prompt("{{uuid}}", session_id="other")


def test_an_old_message_keeps_its_time_and_its_random_values():
    settings = {"input_template": "{{iso}} {{uuid}} {{text}}"}
    first = user("a", created_at="2026-05-01T10:00:00+02:00")
    then = build_context([first], settings, now=NOW).messages
    later = build_context([first, assistant("b"), user("c", created_at=NOW)], settings, now=NOW + 10**9).messages
    assert later[0] == then[0] and then[0]["content"].startswith("2026-05-01T08:00:00.000Z")
    assert later[2]["content"].startswith("2027-01-01") and later[2]["content"][25:61] != then[0]["content"][25:61]


def test_what_a_user_typed_or_a_tool_returned_stays_text():
    messages = [user("{{email}}"), assistant("{{email}}", call("a")), result("a", "{{email}}")]
    settings = {"variables": {"email": "ines@example.com"}, "input_template": "{{email}} wrote {{text}}"}
    contents = [message["content"] for message in build_context(messages, settings).messages]
    assert contents == ["ines@example.com wrote {{email}}", "{{email}}", "{{email}}"]


def test_values_nest_to_the_set_depth_and_no_further():
    variables = {"a": "1{{b}}", "b": "2{{c}}", "c": 3}
    assert (prompt("{{a}}", variables=variables), prompt("{{a}}", variables=variables, variable_depth=3)) == (
        "12{{c}}",
        "123",
    )


def test_variables_cannot_multiply_without_bound():
    with pytest.raises(ProcessorError, match="variables expand to more than"):
        prompt("{{a}}", variables={"a": "{{a}}" * 100}, variable_depth=8)
