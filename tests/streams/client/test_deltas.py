"""The client asks for deltas by itself, and its caller sees no difference."""

import json

import pytest

from ctxstream.streams.client import Client
from tests.support.histories import chat
from tests.support.waiting import TIMEOUT

pytestmark = pytest.mark.kafka


@pytest.mark.parametrize("target", ["openai", "anthropic"])
async def test_kafka_carries_only_what_changed_and_the_caller_gets_the_whole_request(served, session_id, target):
    async def requests(session, **options):
        async with Client(served.service.brokers, prefix=served.service.prefix, timeout=TIMEOUT, **options) as client:
            replies = [await client.send(session, [*chat(1000), "窑温?"], settings={"target": target})]
            for number in range(3):
                await client.send(session, {"role": "assistant", "content": f"Cone {number}."}, id=f"answer{number}")
                replies.append(await client.send(session, "And now?"))
            replies.append(await client.delete(session, "answer0", emit=True))
            replies.append(await client.send(session, "Shorter?", settings={"max_context_tokens": 2000}))
        return [reply.request for reply in replies]

    def on_topic(session):
        lines = served.run("tail", "--no-follow", "--session", session).stdout.splitlines()
        return [line for line in lines if json.loads(line)["status"] == "ok"]

    assert await requests(session_id) == await requests(f"{session_id}-whole", delta_bytes=0)
    first, *later, compacted = on_topic(session_id)
    assert len(later) == 4 and max(map(len, later)) < len(first) / 100 and "request" in json.loads(compacted)
    assert all("request" in json.loads(line) for line in on_topic(f"{session_id}-whole"))
