"""What particular servers and networks need of a call."""

import os
import sys

import pytest
from openai.types.responses.response_create_params import ResponseCreateParamsNonStreaming

from ctxstream.processors.errors import ConfigError
from ctxstream.streams.config import Configuration
from ctxstream.streams.summarizer import Summaries
from tests.support.llm_server import Failure, Raw
from tests.support.summaries import summary_request


async def test_a_responses_call_uses_the_sdks_names_and_is_not_stored(open_summaries, llm):
    assert (await (await open_summaries("openai_responses")).answer(summary_request())).text

    [call] = llm.calls
    assert call.body.keys() <= ResponseCreateParamsNonStreaming.__annotations__.keys() and call.body["store"] is False


async def test_a_refusal_in_a_response_is_no_summary(open_summaries, llm):
    parts = [{"type": "output_text", "text": "Leeks."}, {"type": "refusal", "refusal": "No."}]
    llm.script(Raw({"status": "completed", "output": [{"type": "message", "content": parts}]}))

    assert (await (await open_summaries("openai_responses")).answer(summary_request())).reason == "refused"


@pytest.mark.parametrize(
    ("key", "headers"),
    [("0a1b2c3d4e", ("0a1b2c3d4e", None)), ("eyJhbGci.eyJhdWQi.c2ln", (None, "Bearer eyJhbGci.eyJhdWQi.c2ln"))],
)
async def test_azures_deployment_routes_get_a_key_and_a_token_differently(
    open_summaries, llm, monkeypatch, key, headers
):
    monkeypatch.setenv("GARDEN_KEY", key)
    url = f"{llm.url}/openai/deployments/garden?api-version=2024-10-21"

    assert (await (await open_summaries(base_url=url, api_key_env="GARDEN_KEY")).answer(summary_request())).text

    [call] = llm.calls
    assert (call.headers.get("api-key"), call.headers.get("authorization")) == headers
    assert call.path.endswith("?api-version=2024-10-21")


@pytest.mark.parametrize(("cap", "budget"), [(None, 10_000), (12_000, 10_000), (6000, 3000), (1500, None)])
async def test_a_thinking_budget_stays_below_the_cap(open_summaries, llm, cap, budget):
    params = {"thinking": {"type": "enabled", "budget_tokens": 10_000}}

    await (await open_summaries("anthropic", request_params=params, max_output_tokens=cap)).answer(summary_request())

    body = llm.calls[0].body
    assert body.get("thinking") == (budget and {"type": "enabled", "budget_tokens": budget})
    assert body["max_tokens"] == cap if cap else body["max_tokens"] > budget


@pytest.mark.parametrize(
    "wording",
    [
        "Input is too long for requested model.",
        "This model's maximum prompt length is 131072 but the request contains 140000 tokens.",
        "Please reduce the length of the messages or completion.",
        "Your input exceeds the context window of this model.",
        "invalid params, context window exceeds limit",
        "Your request exceeded model token limit: 262144",
        "The number of tokens to keep is greater than the context length",
        "Prompt contains 40000 tokens, too large for model with 32768 maximum context length",
    ],
)
async def test_every_servers_overflow_leads_to_a_shorter_call(open_summaries, llm, wording):
    llm.script(Failure(400, "invalid_request_error", wording))

    assert (await (await open_summaries()).answer(summary_request("A long report. " * 100))).text
    assert len(llm.calls[1].prompt) < len(llm.calls[0].prompt)


@pytest.mark.parametrize(("scheme", "advice"), [("socks5", r"httpx\[socks\]"), ("gopher", "expected a proxy's URL")])
async def test_an_unusable_proxy_is_one_line_that_hides_its_password(open_summaries, llm, monkeypatch, scheme, advice):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("ALL_PROXY", f"{scheme}://ann:hunter2@127.0.0.1:{llm.port}")
    monkeypatch.setitem(sys.modules, "socksio", None)

    with pytest.raises(ConfigError, match=f"cannot use the proxy in ALL_PROXY: .*{advice}") as refusal:
        await open_summaries()

    assert "hunter2" not in str(refusal.value)
    async with Summaries(Configuration(), None) as idle:
        assert idle.summarizers == {}
