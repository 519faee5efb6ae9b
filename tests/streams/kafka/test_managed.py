"""A real broker that refuses what managed services refuse, and takes only tokens."""

import asyncio
import json
import os
import random
import shutil
import time
from pathlib import Path

import pytest

from ctxstream.cli import demo
from ctxstream.streams.client import AccessRefused, BrokerUnreachable, Client, TooLarge
from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.kafka.connection import check_connection
from ctxstream.streams.kafka.errors import TopicError
from ctxstream.streams.kafka.topics import ensure_topics
from tests.support.commands import Commands
from tests.support.managed import CAP, IdentityProvider, ManagedBroker, unsigned_jwt
from tests.support.waiting import TIMEOUT

pytestmark = [pytest.mark.kafka, pytest.mark.slow]


@pytest.fixture(scope="module")
def managed(tmp_path_factory):
    if not shutil.which("javac") and not os.environ.get("CI"):
        pytest.skip("needs javac, to compile the broker's policy")
    broker = ManagedBroker(tmp_path_factory.mktemp("managed"))
    broker.start()
    yield broker
    broker.kill()


@pytest.fixture
def idp():
    with IdentityProvider() as server:
        yield server


@pytest.fixture
def kafka(idp):
    return {"sasl": idp.login(), "compression": "gzip", "max_message_bytes": CAP}


@pytest.fixture
def commands(managed, kafka, prefix, tmp_path):
    with Commands(tmp_path, managed.oauth_address, prefix) as commands:
        commands.env |= {f"CTXSTREAM_KAFKA_SASL_{name.upper()}": value for name, value in kafka["sasl"].items()}
        commands.env |= {"CTXSTREAM_KAFKA_COMPRESSION": "gzip", "CTXSTREAM_KAFKA_MAX_MESSAGE_BYTES": str(CAP)}
        yield commands


def noise(size, seed=0):
    """Compresses to a little over half."""
    return random.Random(seed).randbytes(size // 2).hex()


def codecs_on_disk(broker, topic):
    """The low bits of each record batch's attributes, from Kafka's own files."""
    found = set()
    for segment in broker.data_dir.glob(f"log/{topic}-[0-9]*/*.log"):
        data = segment.read_bytes()
        while data:
            found.add(data[22] & 7)
            data = data[12 + int.from_bytes(data[8:12]) :]
    return found


def test_the_demos_conversation_runs_with_gzip_and_tokens(managed, commands, prefix):
    commands.worker("process")
    commands.worker("summarize")
    file = Path(demo.__file__).with_name("outage.json")
    sent, replayed = commands.run("send", file, "--wait"), commands.run("replay", file, "--output", "-")
    live, offline = ([json.loads(line).get("request") for line in ran.stdout.splitlines()] for ran in (sent, replayed))
    assert (sent.returncode, live) == (0, offline) and len(live) > 30
    assert codecs_on_disk(managed, f"{prefix}.turns") == {1}
    assert codecs_on_disk(managed, f"{prefix}.contexts") - {0} == {1}


def test_topics_get_what_the_cluster_allows_and_the_consequences_are_said(commands, prefix):
    del commands.env["CTXSTREAM_KAFKA_MAX_MESSAGE_BYTES"]
    ran = commands.run("topics")
    assert (ran.returncode, ran.stdout.count("created")) == (0, 6)
    assert "A turn may take a little under 1,048,576 bytes once compressed" in ran.stderr
    assert f"leaves {prefix}.contexts within 8 days" in ran.stderr
    assert f"leaves {prefix}.history by no deadline, since max.compaction.lag.ms is unlimited" in ran.stderr


async def test_a_setting_of_the_users_own_is_not_dropped(managed, prefix):
    service = ServiceConfig(
        brokers=managed.address, prefix=prefix, kafka={"topic_settings": {"all": {"segment.ms": 9000}}}
    )
    with pytest.raises(TopicError, match=r"does not allow segment\.ms=9000"):
        await ensure_topics(service)


async def test_large_turns_are_served_up_to_the_cap_and_refused_beyond_it(managed, commands, kafka, prefix):
    worker = commands.worker("process")
    async with Client(managed.oauth_address, prefix=prefix, kafka=kafka, timeout=TIMEOUT) as client:
        with pytest.raises(TooLarge, match="max_message_bytes"):
            await client.send("huge", noise(3 * CAP))
        # Together these are far more than one request may hold.
        calls = [client.send(f"s{n}", "Hi", metadata=noise(3 * CAP // 2, n)) for n in range(6)]
        assert [reply.metadata for reply in await asyncio.gather(*calls)] == [noise(3 * CAP // 2, n) for n in range(6)]
        for n in range(4):  # And so is this session.
            await client.send("long", "Hi", emit=False)
            await client.send("long", {"role": "assistant", "content": "Hi", "attachment": noise(CAP, n)})
        assert (await client.send("long", "And?")).status == "ok"
    assert "going back" not in worker.output()


async def test_traffic_goes_on_while_tokens_expire(managed, commands, idp, kafka, prefix):
    idp.lifetime = 3
    worker, texts = commands.worker("process"), []
    async with Client(managed.oauth_address, prefix=prefix, kafka=kafka, timeout=TIMEOUT) as client:
        asked, end = len(idp.requests), time.monotonic() + 3 * idp.lifetime
        while time.monotonic() < end:
            texts.append(str(len(texts)))
            reply = await client.send("s", texts[-1])
            await asyncio.sleep(0.05)
    assert [message["content"] for message in reply.request["messages"]] == texts
    assert len(idp.requests) >= asked + 4 and worker.running


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"client_secret": "wrong"}, AccessRefused, "gave no token to client 'ctxstream'.*invalid_client"),
        ({"scope": "mail"}, AccessRefused, "refused the token.*insufficient_scope"),
        ({}, BrokerUnreachable, "status 503"),
    ],
)
async def test_a_failed_login_says_which_side_refused(managed, idp, changes, error, cause):
    idp.answer = (503, {}) if error is BrokerUnreachable else None
    with pytest.raises(error, match=cause):
        await check_connection(ServiceConfig(brokers=managed.oauth_address, kafka={"sasl": idp.login(**changes)}))


async def test_a_provider_of_ones_own_logs_in_with_extensions(managed, prefix):
    login = {"token_provider": lambda: unsigned_jwt(60), "extensions": {"logicalCluster": "lkc-1"}}
    kafka = {"sasl": {"mechanism": "OAUTHBEARER"} | login, "partitions": 1}
    report = await ensure_topics(ServiceConfig(brokers=managed.oauth_address, prefix=prefix, kafka=kafka))
    assert len(report.partitions) == 6
