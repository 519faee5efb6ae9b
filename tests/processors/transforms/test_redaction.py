import json

import pytest

from ctxstream.processors import build_context
from ctxstream.processors.testing import ScriptedSummarizer, assistant, call, play, result, user
from tests.support.histories import chat

SECRET = "Zq7" * 8


@pytest.mark.parametrize(
    "text",
    [
        f"key sk-{SECRET} here",
        f"ghp_{SECRET}",
        f"Authorization: Bearer {SECRET}",
        f"postgres://app:{SECRET}@db/shop",
        f'DB_PASSWORD = "{SECRET}"',
        f"eyJ{SECRET}.{SECRET}.{SECRET}",
        f"-----BEGIN RSA PRIVATE KEY-----\nProc-Type: 4\n{SECRET}\n-----END RSA PRIVATE KEY-----",
    ],
)
def test_secrets_are_masked_wherever_they_stand(text):
    files = [{"name": "env", "content": text}]
    messages = [user(text, fileList=files), assistant(text, call("a", env=[text], password=SECRET)), result("a", text)]
    built = build_context(messages, {"redact": True}, knowledge=[text])
    assert b"Zq7" not in built.request_json
    assert json.loads(built.messages[2]["tool_calls"][0]["function"]["arguments"])["password"] == "[redacted]"


def test_ordinary_text_is_left_alone_and_so_is_everything_by_default():
    plain = [user("I forgot my password. The risk-assessment-for-the-new-kiln is at https://example.com:8080/a@b")]
    assert build_context(plain, {"redact": True}).messages == plain
    assert SECRET.encode() in build_context([user(f"sk-{SECRET}")]).request_json


def test_configured_patterns_are_masked_before_any_summary_is_made():
    summarizer = ScriptedSummarizer("Slots were reserved.")
    requests = list(play(chat(30), {"max_context_tokens": 500, "redact_patterns": [r"KS-\d+"]}, summarizer=summarizer))
    assert "[redacted]" in str(summarizer.tasks) and "KS-0" not in str(summarizer.tasks)
    assert not any(b"KS-0" in built.request_json for built in requests)


KEY = f"sk-{SECRET}"
KEY_PART = {"type": "text", "text": KEY}
CITATION = {"type": "char_location", "document_index": 0, "start_char_index": 0, "end_char_index": 9, "cited_text": KEY}


@pytest.mark.parametrize(
    "message",
    [
        user([{"type": "search_result", "source": "wiki", "title": KEY, "content": [KEY_PART]}]),
        user([{"type": "document", "source": {"type": "content", "content": [KEY_PART]}, "context": KEY}]),
        assistant([{"type": "text", "text": "See the manual.", "citations": [CITATION]}]),
        assistant(
            [
                {"type": "server_tool_use", "id": "s1", "name": "run", "input": {"code": KEY, "password": SECRET}},
                {"type": "code_execution_tool_result", "tool_use_id": "s1", "content": {"stdout": KEY}},
            ]
        ),
    ],
)
def test_secrets_are_masked_in_nested_blocks(message):
    built = build_context([user("Hi"), message, user("And?")], {"redact": True, "target": "anthropic"})
    assert b"Zq7" not in built.request_json and b"[redacted]" in built.request_json


@pytest.mark.parametrize(
    ("value", "masked"),
    [
        ({"password": 48291057, "port": 22}, {"password": "[redacted]", "port": 22}),
        ({"password": "correct horse battery"}, {"password": "[redacted]"}),
        ({"password": {"value": "hunter2", "set": True}}, {"password": {"value": "[redacted]", "set": True}}),
        ({"body": '{"api_key":"hunter2"}'}, {"body": '{"api_key":"[redacted]"}'}),
        ({"order": 10**25 + 1, "secret": "x"}, {"order": 10**25 + 1, "secret": "[redacted]"}),
    ],
)
def test_json_in_calls_and_results_is_masked_by_value_and_stays_json(value, masked):
    messages = [user("Go on."), assistant(None, call("a", **value)), result("a", json.dumps(value))]
    _, caller, answer = build_context(messages, {"redact": True}).messages
    assert json.loads(caller["tool_calls"][0]["function"]["arguments"]) == json.loads(answer["content"]) == masked


@pytest.mark.parametrize("first", [f'"note": "{KEY}"', f'"password": "{SECRET}"'])
def test_a_secret_is_masked_though_a_later_value_has_the_same_key(first):
    text = f'[{{{first}, "note": "", "password": ""}}]'
    assert b"Zq7" not in build_context([user(text)], {"redact": True}).request_json


def test_json_with_a_repeated_key_and_no_secret_stays_as_it_was():
    messages = [user('{"port": 22, "port": 80}')]
    assert build_context(messages, {"redact": True}).messages == messages


@pytest.mark.parametrize("value", ["correct horse battery", {"value": "horse"}, json.dumps({"secret": "a horse"})])
def test_json_that_a_log_line_quotes_is_masked(value):
    line = "sent " + json.dumps(json.dumps({"password": value}))
    assert b"horse" not in build_context([user(line)], {"redact": True}).request_json
