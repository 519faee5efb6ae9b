from contextlib import AsyncExitStack

import httpx
import pytest

from ctxstream.streams.config import Configuration
from ctxstream.streams.gateway.server import serve
from ctxstream.streams.gateway.state import Gateway
from tests.support.waiting import TIMEOUT


@pytest.fixture
async def start_gateway(served):
    """Starts one in this process, on the shared worker's topics, and returns an HTTP client for it."""
    async with AsyncExitStack() as stack:

        async def start(gateway=None, **values):
            service = served.service.model_dump(include={"brokers", "prefix"})
            config = Configuration(service | values | {"gateway": {"deadline_seconds": TIMEOUT, **(gateway or {})}})
            port = await stack.enter_async_context(serve(Gateway(config), "127.0.0.1", 0))
            client = httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=TIMEOUT, trust_env=False)
            return await stack.enter_async_context(client)

        yield start
