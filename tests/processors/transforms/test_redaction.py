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
