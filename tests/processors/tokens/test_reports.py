import pytest

from ctxstream.processors.tokens.calibration import is_overflow, read_overflow, read_usage

ANTHROPIC = {"input_tokens": 100, "cache_creation_input_tokens": 200, "cache_read_input_tokens": 700}
USAGES = {
    "chat": {"prompt_tokens": 1000, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 700}},
    "deepseek": {"prompt_tokens": 1000, "prompt_cache_hit_tokens": 700, "prompt_tokens_details": None},
    "responses": {"input_tokens": 1000, "input_tokens_details": {"cached_tokens": 700}, "output_tokens": 5},
    "anthropic": ANTHROPIC | {"server_tool_use": {"web_search_requests": 0}},
    "anthropic with server tools": {
        "input_tokens": 9000,
        "server_tool_use": {"web_search_requests": 2},
        "iterations": [{"type": "message", "input_tokens": 50}, {"type": "message", **ANTHROPIC}, {"type": "other"}],
    },
    "anthropic through a gateway": {"prompt_tokens": 1000, "cache_read_input_tokens": 700},
    "gemini": {"promptTokenCount": 1000, "cachedContentTokenCount": 700, "thoughtsTokenCount": 9},
    "gemini's SDK": {"prompt_token_count": 1000, "cached_content_token_count": 700},
    "bedrock": {"inputTokens": 100, "cacheReadInputTokens": 700, "cacheWriteInputTokens": 200},
    "langchain": {"input_tokens": 1000, "input_token_details": {"cache_read": 700}},
    "vercel": {"inputTokens": 1000, "inputTokenDetails": {"cacheReadTokens": 700}},
}


@pytest.mark.parametrize("usage", USAGES.values(), ids=USAGES)
def test_usage_gives_the_whole_input_and_its_cached_part(usage):
    assert read_usage(usage)[:2] == (1000, 700)


def test_usage_tells_a_cache_miss_from_silence_about_the_cache():
    assert read_usage({"prompt_tokens": 10}) == (10, None, None)
    assert read_usage({"prompt_tokens": 10, "prompt_tokens_details": {"cached_tokens": 0}}) == (10, 0, None)
    assert read_usage({"input_tokens": 10, "cache_creation_input_tokens": 5}) == (15, 0, 5)


@pytest.mark.parametrize(
    "usage",
    [
        {},
        {"completion_tokens": 5},
        *({"prompt_tokens": value} for value in (0, -1, "12", True, None, [12], 10**30)),
        {"input_tokens": 9000, "server_tool_use": {"web_search_requests": 2}},
        {"iterations": [None, 7]},
    ],
)
def test_usage_without_the_size_of_one_request_is_none(usage):
    assert read_usage(usage) is None


@pytest.mark.parametrize(
    ("error", "figures"),
    [
        ("maximum context length is 8192 tokens. Your messages resulted in 9001 tokens.", (9001, 8192)),
        ("context_length_exceeded: configured limit of 272,000; resulted in 301,555 tokens", (301_555, 272_000)),
        ("Your input exceeds the context window of this model.", (0, 0)),
        ("Error code: 400 - {'message': 'prompt is too long: 210000 tokens > 200000 maximum'}", (210_000, 200_000)),
        ("input length and `max_tokens` exceed context limit: 198000 + 4096 > 200000", (198_000, 200_000)),
        ("The input token count (40000) exceeds the maximum number of tokens allowed (32768).", (40_000, 32_768)),
        ("The input token count exceeds the maximum number of tokens allowed 32768.", (0, 32_768)),
        ("ValidationException: Input is too long for requested model.", (0, 0)),
        ("maximum context length is 4096 tokens. Your prompt contains at least 4097 input tokens", (0, 4096)),
        ("maximum context length is 4096. Requested 5100 (5000 in the messages, 100 in the completion)", (5000, 4096)),
        ('{"type": "exceed_context_size_error", "n_prompt_tokens": 5000, "n_ctx": 4096}', (5000, 4096)),
        ("request (5000 tokens) exceeds the available context size (4096 tokens), try increasing it", (5000, 4096)),
        ("Prompt contains 40000 tokens, too large for model with 32768 maximum context length", (40_000, 32_768)),
    ],
)
def test_overflow_errors_are_recognised_with_their_figures(error, figures):
    assert is_overflow(error) and read_overflow(error) == figures
