from contextlib import AsyncExitStack

import pytest

from ctxstream.processors.tokens import count_text
from ctxstream.streams.config import Configuration
from ctxstream.streams.summarizer import Summaries
from tests.support.llm_server import LlmServer


@pytest.fixture
def llm():
    with LlmServer() as server:
        yield server


@pytest.fixture(params=["openai", "openai_responses", "anthropic"])
def api(request):
    return request.param


@pytest.fixture
async def open_summaries(llm, tmp_path):
    """Makes `Summaries` for the scripted server, with these summarizer settings and a cache in `tmp_path`."""
    count_text("Loading the vocabulary must not eat into a test's deadline.")
    async with AsyncExitStack() as stack:

        async def make(api="openai", **settings):
            config = Configuration({"summarizer": llm.settings(api, **{"backoff_seconds": 0.001} | settings)})
            return await stack.enter_async_context(Summaries(config, tmp_path))

        yield make
