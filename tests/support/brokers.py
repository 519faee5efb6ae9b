"""The broker that the tests share."""

import os
from contextlib import closing, contextmanager

from ctxstream.cli.local.broker import LocalBroker, data_folder
from ctxstream.cli.local.child import LOOPBACK, free_port

BROKERS_VARIABLE = "CTXSTREAM_TEST_BROKERS"
IMAGE = "confluentinc/cp-kafka:7.9.0"


@contextmanager
def running_broker():
    """Yield the address in `CTXSTREAM_TEST_BROKERS`, else a container's if Docker answers, else a local broker's."""
    if given := os.environ.get(BROKERS_VARIABLE):
        yield given
    elif docker_answers():
        with container_broker() as address:
            yield address
    else:
        with data_folder(None) as folder:
            broker = LocalBroker(folder)
            broker.start()
            try:
                yield broker.address
            finally:
                broker.kill()


def listening_on(port, others):
    """Return the properties of a broker with a plain `port`, and more listeners given as `name: (protocol, port)`."""
    listeners = {"PLAINTEXT": ("PLAINTEXT", port), **others, "CONTROLLER": ("PLAINTEXT", free_port())}
    return {
        "controller.quorum.voters": f"1@{LOOPBACK}:{listeners['CONTROLLER'][1]}",
        "listeners": ",".join(f"{name}://{LOOPBACK}:{number}" for name, (_, number) in listeners.items()),
        "listener.security.protocol.map": ",".join(f"{name}:{kind}" for name, (kind, _) in listeners.items()),
    }


def docker_answers():
    import docker

    try:
        with closing(docker.from_env(timeout=5)) as engine:
            return engine.ping()
    except (docker.errors.DockerException, OSError):
        return False


@contextmanager
def container_broker():
    from testcontainers.kafka import KafkaContainer

    container = (
        KafkaContainer(IMAGE)
        .with_kraft()
        .with_env("KAFKA_AUTO_CREATE_TOPICS_ENABLE", "false")
        .with_env("KAFKA_GROUP_MIN_SESSION_TIMEOUT_MS", "1000")
        .with_env("KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR", "1")
        .with_env("KAFKA_TRANSACTION_STATE_LOG_MIN_ISR", "1")
    )
    with container:
        yield container.get_bootstrap_server()
