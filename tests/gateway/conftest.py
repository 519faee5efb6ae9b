import asyncio
import json
import uuid
from contextlib import AsyncExitStack

import httpx
import pytest

from ctxstream.gateway.server import serve
from ctxstream.gateway.state import Gateway
from ctxstream.streams.config import Configuration
from tests.support.commands import Commands
from tests.support.local_workers import LocalWorkers
from tests.support.model_apis import model_apis
from tests.support.topics import read_all
from tests.support.waiting import TIMEOUT


@pytest.fixture(scope="session")
def served(brokers, tmp_path_factory):
    """A worker whose budget is small, since a proxied call cannot choose its own."""
    with Commands(tmp_path_factory.mktemp("served"), brokers, f"test-{uuid.uuid4().hex[:10]}") as commands:
        commands.worker("process", "--set", "max_context_tokens=1500")
        yield commands


@pytest.fixture
async def serve_gateway():
    """Serves a `Gateway` in this process, and returns an HTTP client for it."""
    async with AsyncExitStack() as stack:

        async def start(gateway):
            port = await stack.enter_async_context(serve(gateway, "127.0.0.1", 0))
            # It is plain HTTP, and loading the certificates would take longer than most tests.
            client = httpx.AsyncClient(
                base_url=f"http://127.0.0.1:{port}", timeout=TIMEOUT, trust_env=False, verify=False
            )
            start.gateways.append(gateway)
            return await stack.enter_async_context(client)

        start.gateways = []
        yield start


@pytest.fixture
def settled(serve_gateway):
    """Waits until the turns of the calls that were forwarded at once have been answered."""
    return lambda: asyncio.gather(*(one.workers.settled(TIMEOUT) for one in serve_gateway.gateways))


@pytest.fixture
def start_gateway(served, serve_gateway):
    """Starts one with the shared worker's topics and budget."""

    async def start(gateway=None, **values):
        shared = served.service.model_dump(include={"brokers", "prefix"}) | {"max_context_tokens": 1500}
        values = shared | values | {"gateway": {"deadline_seconds": TIMEOUT, **(gateway or {})}}
        return await serve_gateway(
            Gateway(Configuration({name: one for name, one in values.items() if one is not None}))
        )

    return start


@pytest.fixture
def start_local(serve_gateway, model):
    """Starts a gateway in front of `model`, with no Kafka. Its client has the `LocalWorkers` as `workers`."""

    async def start(gateway=None, workers=None, **values):
        gateway = {"upstreams": model.upstreams, "deadline_seconds": TIMEOUT, **(gateway or {})}
        config = Configuration({"max_context_tokens": 1500, "gateway": gateway} | values)
        workers = workers or LocalWorkers(config)
        http = await serve_gateway(Gateway(config, workers))
        http.workers = workers
        return http

    return start


@pytest.fixture
async def model():
    async with model_apis() as stub:
        yield stub


@pytest.fixture
def start_proxy(start_gateway, model, key):
    """A gateway in front of `model`. Its client sends a key of this test's own, which keeps its sessions apart."""

    async def start(gateway=None, **values):
        http = await start_gateway({"upstreams": model.upstreams, **(gateway or {})}, **values)
        http.headers["authorization"] = f"Bearer {key}"
        return http

    return start


@pytest.fixture
def key():
    return f"sk-{uuid.uuid4().hex}"


@pytest.fixture
def turns_of(served, settled):
    """The turns on Kafka of the session that a response names."""

    async def read(response):
        await settled()
        records = await read_all(served.service, served.service.names.turns)
        return [json.loads(one.value) for one in records if one.key.decode() == response.headers["x-ctxstream-session"]]

    return read
