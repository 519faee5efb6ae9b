"""TLS, mutual TLS, SASL and ACLs, against a real broker that has them all."""

import json
import re

import pytest
import trustme
from confluent_kafka import admin

from ctxstream.processors.errors import ConfigError
from ctxstream.streams.client import AccessRefused, BlockingClient, BrokerUnreachable, Client
from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.kafka.connection import check_connection
from ctxstream.streams.kafka.topics import ensure_topics
from tests.support.commands import Commands, run_ctxstream
from tests.support.secured import ADMIN, KEY_PASSWORD, PASSWORD, SecuredBroker
from tests.support.topics import read_all, send_turns
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.kafka, pytest.mark.slow]


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    broker = SecuredBroker(tmp_path_factory.mktemp("secured"))
    broker.start()
    yield broker
    broker.kill()


def sasl(secured, mechanism="PLAIN", username=ADMIN, password=PASSWORD):
    login = {"mechanism": mechanism, "username": username, "password": password}
    return {"tls": {"ca_file": secured.ca_file}, "sasl": login}


def mutual_tls(secured, key_password=KEY_PASSWORD):
    files = {"ca_file": secured.ca_file, "cert_file": secured.cert_file, "key_file": secured.key_file}
    return {"tls": {**files, "key_password": key_password}}


@pytest.mark.parametrize("way", ["TLS", "MTLS", "PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"])
async def test_records_are_written_and_read_over(secured, prefix, way):
    kafka = {"TLS": {"tls": {"ca_file": secured.ca_file}}, "MTLS": mutual_tls(secured)}.get(way) or sasl(secured, way)
    service = ServiceConfig(brokers=secured.addresses.get(way, secured.addresses["SASL"]), prefix=prefix, kafka=kafka)
    turns = service.names.turns
    await ensure_topics(service, only=[turns])
    await send_turns(service, [{"session_id": "s"}])
    assert [record.key for record in await read_all(service, turns)] == [b"s"]


async def test_the_password_can_come_from_a_mounted_file(secured, tmp_path):
    (tmp_path / "password").write_text(PASSWORD + "\n")
    kafka = sasl(secured) | {"sasl": {"username": ADMIN, "password_file": tmp_path / "password"}}
    service = ServiceConfig(brokers=secured.addresses["SASL"], kafka=kafka)
    await check_connection(service)
    (tmp_path / "password").write_text("another")
    with pytest.raises(AccessRefused):
        await check_connection(service)


async def test_a_broker_signed_by_another_authority_is_refused(secured, tmp_path):
    trustme.CA().cert_pem.write_to_path(tmp_path / "other.pem")
    service = ServiceConfig(brokers=secured.addresses["TLS"], kafka={"tls": {"ca_file": tmp_path / "other.pem"}})
    with pytest.raises(AccessRefused, match="is not trusted"):
        await check_connection(service)


async def test_a_certificate_for_another_host_is_refused(secured):
    address = secured.addresses["TLS"].replace("127.0.0.1", "localhost")
    with pytest.raises(AccessRefused, match="Hostname mismatch"):
        await check_connection(ServiceConfig(brokers=address, kafka={"tls": {"ca_file": secured.ca_file}}))


@pytest.mark.parametrize(("listener", "tls"), [("TLS", False), ("MTLS", True), ("SASL", True), ("PLAINTEXT", True)])
async def test_settings_that_do_not_match_the_listener_are_pointed_out(secured, listener, tls):
    kafka = {"tls": {"ca_file": secured.ca_file}} if tls else {}
    service = ServiceConfig(brokers=secured.addresses.get(listener, secured.address), kafka=kafka)
    with pytest.raises((AccessRefused, BrokerUnreachable), match=r"kafka\.tls"):
        await check_connection(service)


async def test_a_wrong_key_password_names_the_files(secured):
    service = ServiceConfig(brokers=secured.addresses["MTLS"], kafka=mutual_tls(secured, "wrong"))
    with pytest.raises(ConfigError, match=r"key\.pem.*its password is wrong"):
        await check_connection(service)


@pytest.mark.parametrize(
    ("command", "mechanism"),
    [
        ("topics", "SCRAM-SHA-256"),
        ("tail", "SCRAM-SHA-512"),
        ("send -", "PLAIN"),
        ("dead-letters", "PLAIN"),
        ("inspect s", "PLAIN"),
        ("replay --topic", "PLAIN"),
        ("process", "SCRAM-SHA-512"),
        ("summarize", "PLAIN"),
    ],
)
def test_a_wrong_password_gives_one_line(secured, tmp_path, command, mechanism):
    env = secured.env(mechanism=mechanism, password="not-this-one") | {"CTXSTREAM_DATA_DIR": str(tmp_path)}
    result = run_ctxstream(*command.split(), env=env)
    assert result.returncode == 2
    [line] = [line for line in result.stderr.splitlines() if '"level": "info"' not in line]
    assert re.fullmatch(r"ctxstream: Kafka at \S+ refused the user name or password of 'admin'", line)


def test_the_client_raises_on_a_wrong_password(secured):
    with pytest.raises(AccessRefused, match="password"):
        BlockingClient(secured.addresses["SASL"], kafka=sasl(secured, password="not-this-one")).__enter__()


def allow(broker, grants):
    bindings = [
        admin.AclBinding(
            grant["kind"],
            grant["name"],
            "literal",
            f"User:ctxstream-{role}",
            "*",
            operation.replace("Configs", "_Configs"),
            "allow",
        )
        for role in grants
        for grant in grants[role]
        for operation in grant["operations"]
    ]
    client = admin.AdminClient({"bootstrap.servers": broker.address})
    for created in client.create_acls(bindings).values():
        created.result()


async def test_a_locked_down_cluster_works_with_the_printed_acls_and_no_more(secured, prefix, tmp_path):
    names = {
        "CTXSTREAM_KAFKA_CREATE_TOPICS": "false",
        "CTXSTREAM_KAFKA_TOPICS_TURNS": f"chat-in-{prefix}",
        "CTXSTREAM_KAFKA_TOPICS_HISTORY": f"chat-state-{prefix}",
        "CTXSTREAM_KAFKA_GROUPS_PROCESS": f"chat-workers-{prefix}",
    }
    process, summarize, operator, backend = (
        secured.env(f"ctxstream-{role}") | names for role in ("process", "summarize", "operator", "backend")
    )
    with Commands(tmp_path, secured.address, prefix) as commands:
        assert "cannot create topic" in commands.run("topics", "create", env=operator).stderr
        allow(secured, json.loads(commands.run("topics", "acls", "--json", env=names).stdout))
        wait_until(lambda: commands.run("topics", "create", env=operator).returncode == 0)
        workers = [commands.worker("process", env=process), commands.worker("summarize", env=summarize)]

        kafka = sasl(secured, username="ctxstream-backend") | {"topics": {"turns": f"chat-in-{prefix}"}}
        async with Client(secured.addresses["SASL"], prefix=prefix, kafka=kafka) as client:
            assert (await client.send("s", "Hello")).request["messages"][-1]["content"] == "Hello"
        bad_turn = '{"session_id": "s", "mesage": 1}'
        assert "invalid_turn" in commands.run("send", "-", "--wait", input=bad_turn, env=backend).stdout
        assert commands.run("tail", "--no-follow", env=backend).stdout.count("\n") == 2
        assert commands.run("dead-letters", env=backend).returncode == 2

        assert "mesage" in commands.run("dead-letters", env=operator).stdout
        assert "Hello" in commands.run("inspect", "s", env=operator).stdout
        for command in ("check", "replay --topic", "dead-letters resend --all", "sessions", "forget --owner nobody"):
            result = commands.run(*command.split(), env=operator)
            assert result.returncode == 0, result.stderr

        console = commands.worker("console", env=secured.env("ctxstream-console") | names)
        assert "Hello" in str(console.get("/api/session?id=s").json()["lines"])

        for worker in workers:
            worker.stop()
        moved = commands.run("repartition", "--partitions", 3, env=secured.env("ctxstream-repartition") | names)
        assert moved.returncode == 0, moved.stderr
        commands.env["CTXSTREAM_KAFKA_PARTITIONS"] = "3"
        commands.worker("process", env=process)  # It restores the session from `history`.
        async with Client(secured.addresses["SASL"], prefix=prefix, kafka=kafka) as client:
            assert "Hello" in json.dumps((await client.send("s", "Again")).request)
        assert not any(PASSWORD in worker.output() or "Authorization" in worker.output() for worker in workers)


async def test_the_worker_and_the_client_use_mutual_tls(secured, prefix, tmp_path):
    env = {f"CTXSTREAM_KAFKA_TLS_{name.upper()}": str(value) for name, value in mutual_tls(secured)["tls"].items()}
    with Commands(tmp_path, secured.addresses["MTLS"], prefix) as commands:
        commands.worker("process", env=env)
        async with Client(secured.addresses["MTLS"], prefix=prefix, kafka=mutual_tls(secured)) as client:
            assert (await client.send("s", "Hello")).status == "ok"
