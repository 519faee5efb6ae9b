"""Each SDK's example, run against a local model that thinks, calls a tool and then answers."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from ctxstream.processors.testing import violations
from tests.support.commands import clean_environment
from tests.support.llm_server import LlmServer, Raw
from tests.support.waiting import TIMEOUT

EXAMPLES = Path(__file__).parents[2] / "examples/sdks"
ANSWER, CITY = "Take an umbrella.", {"city": "Lisbon"}
SIGNATURE = "c2lnbmVkIGJ5IHRoZSBtb2RlbA=="
FUNCTION = {"name": "weather", "arguments": json.dumps(CITY)}


def chat_completion(**fields):
    message = {"role": "assistant", "content": None, "refusal": None, "annotations": [], **fields}
    return {"object": "chat.completion", "choices": [{"message": message}], "usage": {"prompt_tokens": 90}}


def response(*output):
    return {"id": "resp_1", "object": "response", "output": output, "usage": {"input_tokens": 90}}


def message(*content):
    return {"id": "msg_1", "type": "message", "role": "assistant", "content": content, "usage": {"input_tokens": 90}}


def candidate(*parts):
    return {"candidates": [{"content": {"role": "model", "parts": parts}}], "usageMetadata": {"promptTokenCount": 90}}


def converse(*content):
    return {"output": {"message": {"role": "assistant", "content": content}}, "usage": {"inputTokens": 90}}


SCRIPTS = {
    "chat_completions": (
        chat_completion(
            tool_calls=[{"id": "c1", "type": "function", "function": FUNCTION}], reasoning_content=SIGNATURE
        ),
        chat_completion(content=ANSWER),
    ),
    "responses": (
        response(
            {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": SIGNATURE},
            {"type": "function_call", "id": "fc_1", "call_id": "c1", **FUNCTION},
        ),
        response({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": ANSWER}]}),
    ),
    "claude": (
        message(
            {"type": "thinking", "thinking": "", "signature": SIGNATURE},
            {"type": "tool_use", "id": "c1", "name": "weather", "input": CITY},
        ),
        message({"type": "text", "text": ANSWER}),
    ),
    "gemini": (
        candidate({"functionCall": {"name": "weather", "args": CITY}, "thoughtSignature": SIGNATURE}),
        candidate({"text": ANSWER}),
    ),
    "bedrock": (
        converse(
            {"reasoningContent": {"redactedContent": SIGNATURE}},
            {"toolUse": {"toolUseId": "c1", "name": "weather", "input": CITY}},
        ),
        converse({"text": ANSWER}),
    ),
}


def pointing_at(url):
    keys = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GOOGLE_API_KEY", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
    addresses = dict.fromkeys(("ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL", "AWS_ENDPOINT_URL"), url)
    aws = {"AWS_DEFAULT_REGION": "eu-west-1", "AWS_EC2_METADATA_DISABLED": "true"}
    return dict.fromkeys(keys, "scripted") | addresses | aws | {"OPENAI_BASE_URL": f"{url}/v1"}


@pytest.mark.slow
@pytest.mark.kafka
@pytest.mark.parametrize("name", [path.stem for path in sorted(EXAMPLES.glob("*.py"))])
def test_the_loop_answers_a_call_and_returns_the_reasoning(served, name):
    with LlmServer() as llm:
        llm.script(*map(Raw, SCRIPTS[name]))
        env = clean_environment(**served.env, **pointing_at(llm.url))
        printed = subprocess.check_output(
            [sys.executable, EXAMPLES / f"{name}.py"], env=env, text=True, timeout=TIMEOUT
        )
    first, second = llm.calls
    assert printed == f"{ANSWER}\n" and "Tomorrow's weather." in json.dumps(first.body)
    assert violations(second.body, second.api) == []
    assert f'"{SIGNATURE}"' in json.dumps(second.body) and "Rain in Lisbon." in json.dumps(second.body)
