"""One broker of three is silent, or away when the topics are made."""

import pytest

from ctxstream.streams.client import BlockingClient
from tests.streams.worker.backend import Backend
from tests.support.cluster import LocalCluster
from tests.support.commands import Commands
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.kafka, pytest.mark.slow]
SESSIONS = 12
SOONER_THAN_AIOKAFKA = 30
"""Its requests time out after 40 s."""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = LocalCluster(tmp_path_factory.mktemp("cluster"), {"broker.session.timeout.ms": "4000"})
    try:
        cluster.start(nodes=(1, 2))
        yield cluster
    finally:
        cluster.kill()


def test_topics_made_while_a_broker_is_away_are_warned_of_and_fail_verification(cluster, tmp_path):
    with Commands(tmp_path, cluster.address, "early") as commands:
        made = commands.run("topics", "create")
        assert made.returncode == 0 and "shows only 2 brokers" in made.stderr

        cluster.start(nodes=[3])
        verified = commands.run("topics", "verify")
        assert verified.returncode == 1
        assert "2 replicas, not 3" in verified.stderr and "min.insync.replicas=1, not 2" in verified.stderr
        assert commands.service.names.history in verified.stderr
        assert "2 replicas, not 3" in commands.worker("process").output()
        assert commands.run("topics", "verify", "--set", "kafka.replication_factor=2").returncode == 0


def test_workers_and_clients_leave_a_silent_coordinator_and_start_without_it(cluster, tmp_path):
    if not cluster.brokers[3].running:
        cluster.start(nodes=[3])
    with Commands(tmp_path, cluster.address, "whole", partitions=3) as commands, Backend(commands.service) as backend:
        assert commands.run("topics", "verify").returncode == 0
        commands.worker("process")
        options = {"prefix": "whole", "timeout": SOONER_THAN_AIOKAFKA}

        def ask_all(client):
            return {client.send(f"s{number}", "Hi").seq for number in range(SESSIONS)}

        with BlockingClient(cluster.address, **options) as client:
            assert ask_all(client) == {1}
            silent = cluster.coordinator()
            with cluster.frozen(silent):
                assert ask_all(client) == {2}
                with BlockingClient(f"{cluster.brokers[silent].address},{cluster.address}", **options) as newcomer:
                    assert ask_all(newcomer) == {3}
            cluster.await_whole()
            assert ask_all(client) == {4}
        wait_until(lambda: backend.lag(backend.names.session_log) == 0)
