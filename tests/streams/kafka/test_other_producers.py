"""Turns from producers that know nothing of ctxstream, with their default settings and partitioners."""

import json
import shutil
import subprocess

import pytest
from confluent_kafka import Producer

from tests.support.topics import read_until
from tests.support.waiting import TIMEOUT

pytestmark = pytest.mark.kafka
TEXTS = ["One", "Two", "Three"]


def conversations(session_id):
    for role, text in zip(("user", "assistant", "user"), TEXTS, strict=True):
        for number in range(8):
            yield f"{session_id}-{number}", json.dumps({"message": {"role": role, "content": text}})


async def final_requests(service, session_id):
    def finals(records):
        replies = [json.loads(record.value) for record in records if record.key.startswith(session_id.encode())]
        return [reply["request"] for reply in replies if reply["seq"] == len(TEXTS)]

    records = await read_until(service, service.names.contexts, lambda records: len(finals(records)) >= 8)
    return [[message["content"] for message in request["messages"]] for request in finals(records)]


async def test_confluent_kafka(served, session_id):
    producer = Producer({"bootstrap.servers": served.service.brokers})
    for key, turn in conversations(session_id):
        producer.produce(served.service.names.turns, turn, key)
    assert producer.flush(TIMEOUT) == 0
    assert await final_requests(served.service, session_id) == [TEXTS] * 8


@pytest.mark.skipif(not shutil.which("kcat"), reason="kcat is not installed")
async def test_kcat(served, session_id):
    names, kcat = served.service.names, ["kcat", "-b", served.service.brokers]
    lines = "".join(f"{key}|{turn}\n" for key, turn in conversations(session_id))
    subprocess.run([*kcat, "-P", "-t", names.turns, "-K", "|"], input=lines, text=True, check=True, timeout=TIMEOUT)
    assert await final_requests(served.service, session_id) == [TEXTS] * 8
    keys = subprocess.check_output([*kcat, "-C", "-t", names.contexts, "-e", "-q", "-f", "%k\n"], timeout=TIMEOUT)
    assert keys.count(session_id.encode()) == 8 * len(TEXTS)
