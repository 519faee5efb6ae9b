"""The client passes on what the model API says about each request."""

import httpx
import openai
import pytest
from openai.types.chat import ChatCompletion

from ctxstream.processors.tokens.calibration import read_usage
from ctxstream.streams.client import Client
from ctxstream.streams.client.client import plain_reports, usage_in
from tests.support.counting import tokens_of_request
from tests.support.histories import chat
from tests.support.waiting import TIMEOUT


def completion(tokens):
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "Celadon."}}
    usage = {"prompt_tokens": tokens, "completion_tokens": 2, "total_tokens": tokens + 2}
    return ChatCompletion(id="c", object="chat.completion", created=1, model="m", choices=[choice], usage=usage)


@pytest.mark.parametrize(
    "response", [completion(70), {"usageMetadata": {"promptTokenCount": 70}}, {"usage": {"inputTokens": 70}}]
)
def test_usage_is_taken_from_the_last_response_in_a_list(response):
    usage = usage_in([completion(5), response, {"role": "tool", "content": "4"}, "Thanks"])
    assert read_usage(plain_reports({"usage": usage})["usage"]).input_tokens == 70


@pytest.mark.kafka
async def test_a_whole_response_corrects_the_count_and_an_sdks_error_shrinks_the_request(served, session_id):
    async with Client(served.service.brokers, prefix=served.service.prefix, timeout=TIMEOUT) as client:
        first = await client.send(session_id, [*chat(40), "Which glaze?"], settings={"max_context_tokens": 9000})
        await client.send(session_id, completion(2 * first.tokens.context))
        second = await client.send(session_id, "Why?")
        assert second.tokens.context == pytest.approx(2 * tokens_of_request(second.request), rel=0.05)

        refusal = httpx.Response(400, request=httpx.Request("POST", "http://127.0.0.1"))
        error = openai.BadRequestError("maximum context length is 2000 tokens", response=refusal, body=None)
        third = await client.send(session_id, overflow=error)
        assert 2 * tokens_of_request(third.request) <= third.tokens.budget < 2000
