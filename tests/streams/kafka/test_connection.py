import socket
import threading

import pytest

from ctxstream.cli.local.child import free_port
from ctxstream.processors.errors import ConfigError
from ctxstream.streams.config import ConfigSources, Configuration, ServiceConfig
from ctxstream.streams.kafka.connection import check_connection, client_options
from ctxstream.streams.kafka.errors import BrokerUnreachable


async def test_a_closed_port_is_named():
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(BrokerUnreachable, match=f"^cannot reach Kafka at {address}: Connection refused$"):
        await check_connection(ServiceConfig(brokers=address))


async def test_a_server_that_hangs_up_is_not_taken_for_a_broker():
    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=lambda: server.accept()[0].close()).start()
        with pytest.raises(BrokerUnreachable, match="closed the connection"):
            await check_connection(ServiceConfig(brokers=f"127.0.0.1:{server.getsockname()[1]}"))


@pytest.mark.kafka
async def test_one_live_broker_among_dead_ones_is_enough(brokers):
    assert await check_connection(ServiceConfig(brokers=f"127.0.0.1:{free_port()}, {brokers}")) is None


@pytest.mark.parametrize("brokers", ["", " , ", "localhost:kafka", "localhost:99999", "kafka://localhost:9092", ":1"])
def test_a_malformed_address_is_refused(brokers):
    with pytest.raises(ConfigError, match="expected HOST:PORT"):
        client_options(ServiceConfig(brokers=brokers))


def test_a_missing_certificate_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"kafka.tls.ca_file: cannot load .*absent.pem: No such file"):
        client_options(ServiceConfig(kafka={"tls": {"ca_file": tmp_path / "absent.pem"}}))


def test_a_password_from_the_environment_stays_text_and_is_never_shown():
    environ = {
        "CTXSTREAM_KAFKA_SASL_USERNAME": "u",
        "CTXSTREAM_KAFKA_SASL_PASSWORD": "31337",
        "CTXSTREAM_KAFKA_TLS": "true",
    }
    service = Configuration.load(ConfigSources(environ=environ)).service
    options = client_options(service)
    assert (options["security_protocol"], options["sasl_plain_password"]) == ("SASL_SSL", "31337")
    assert "31337" not in repr(service) + service.model_dump_json()


def test_names_follow_the_prefix_unless_set():
    names = ServiceConfig(prefix="a", kafka={"topics": {"turns": "in"}, "groups": {"summarize": "llm"}}).names
    assert (names.turns, names.session_log) == ("in", "a.session-log")
    assert (names.process_group, names.summarize_group) == ("a.process", "llm")


def test_two_topics_cannot_share_a_name():
    with pytest.raises(ConfigError, match=r"turns and contexts are both named ctx\.turns"):
        _ = ServiceConfig(kafka={"topics": {"contexts": "ctx.turns"}}).names
