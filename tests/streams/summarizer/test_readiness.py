"""The worker's `/readyz`, with a real broker whose answers to fetches are changed as they are read."""

import asyncio
from contextlib import suppress

import httpx
import pytest
from aiokafka.protocol.api import Response

from ctxstream.cli.local.child import free_port
from ctxstream.streams.config import Configuration
from ctxstream.streams.summarizer.worker import run_worker
from tests.support.waiting import TIMEOUT

pytestmark = pytest.mark.kafka


async def test_a_lasting_fetch_error_makes_the_worker_unready_until_it_ends(service, tmp_path, monkeypatch):
    codes, decode, port = {}, Response.decode.__func__, free_port()

    def decode_and_change(kind, data):
        response = decode(kind, data)
        if kind.__name__.startswith("FetchResponse"):
            for _, shares in response.topics:
                shares[:] = [(partition, codes.get(partition, code), *rest) for partition, code, *rest in shares]
        return response

    async def await_readyz(status, text):
        async with asyncio.timeout(TIMEOUT), httpx.AsyncClient(trust_env=False) as client:
            while True:
                with suppress(httpx.ConnectError):
                    response = await client.get(f"http://127.0.0.1:{port}/readyz")
                    if (response.status_code, response.text.strip()) == (status, text):
                        return
                await asyncio.sleep(0.05)

    monkeypatch.setattr(Response, "decode", classmethod(decode_and_change))
    monkeypatch.setattr("ctxstream.streams.kafka.fetcher._LASTING_SECONDS", 0.3)
    settings = {"brokers": service.brokers, "prefix": service.prefix, "data_dir": tmp_path, "http_port": port}
    worker = asyncio.create_task(run_worker(Configuration(settings | {"kafka": {"partitions": 2}})))
    try:
        await await_readyz(200, "ok")
        codes[1] = 2
        topic = service.names.summary_requests
        await await_readyz(503, f"cannot read partition 1 of {topic}: error 2 (CORRUPT_MESSAGE)")
        codes.clear()
        await await_readyz(200, "ok")
    finally:
        worker.cancel()
        await asyncio.gather(worker, return_exceptions=True)
