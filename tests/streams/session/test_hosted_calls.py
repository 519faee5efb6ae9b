"""The usage of a response in which OpenAI ran a tool adds up several passes, so it must teach nothing."""

import json

import pytest

from ctxstream.gateway.upstream import ModelAnswer
from ctxstream.processors import build_context
from ctxstream.processors.testing import user
from tests.support.sessions import Driver

SEARCH = {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search", "query": "kiln"}}
TEXT = {"type": "message", "id": "msg_1", "role": "assistant", "content": [{"type": "output_text", "text": "Cone 6."}]}
QUESTION = user("Which cone? " * 200)
SETTINGS = {"target": "openai_responses", "max_context_tokens": 8000}
with_and_without_a_search = pytest.mark.parametrize(("output", "learns"), [([SEARCH, TEXT], False), ([TEXT], True)])


@with_and_without_a_search
def test_in_the_library(output, learns):
    first = build_context([QUESTION], SETTINGS)
    usage = {"input_tokens": 3 * first.tokens.context}
    second = build_context([QUESTION, *output, user("Why?")], SETTINGS, memory=first.memory, usage=usage)
    assert (second.tokens.context > 2 * first.tokens.context) is learns


@with_and_without_a_search
def test_in_a_turn(output, learns):
    driver = Driver(**SETTINGS)
    first = driver.send(QUESTION).tokens.context
    response = {"object": "response", "output": output}
    reply = driver.send(messages=[response, user("Why?")], usage={"input_tokens": 3 * first})
    assert (reply.tokens.context > 2 * first) is learns


@with_and_without_a_search
@pytest.mark.parametrize("streams", [False, True])
def test_through_the_proxy(output, learns, streams):
    driver = Driver(**SETTINGS)
    first = driver.send(QUESTION).tokens.context
    response = {"output": output, "usage": {"input_tokens": 3 * first}}
    event = f"data: {json.dumps({'type': 'response.completed', 'response': response})}\n\n"
    answer = ModelAnswer(True, "text/event-stream" if streams else "application/json", lambda _: None)
    answer.add((event if streams else json.dumps(response)).encode())
    answer.end(cleanly=True)
    assert (driver.send(user("Why?"), usage=answer.usage).tokens.context > 2 * first) is learns
