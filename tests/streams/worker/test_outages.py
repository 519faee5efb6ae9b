"""Brokers that are down, slow or restarted."""

import json
import os
import signal

import pytest

from tests.streams.worker.backend import QUICK_FAILOVER, Backend, metric, texts
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.kafka, pytest.mark.slow]


def warnings(worker):
    lines = map(json.loads, worker.output().splitlines())
    return [line["message"] for line in lines if line["level"] != "info" and "going back" not in line["message"]]


def test_a_worker_waits_unready_for_its_broker_and_says_so_once(own_cluster):
    broker, service, commands = own_cluster
    worker = commands.worker("process", ready=False)
    wait_until(lambda: "waiting for it" in worker.output())
    assert (worker.get("/healthz").status_code, worker.get("/readyz").status_code) == (200, 503)
    broker.start()
    worker.wait_ready()
    assert len(warnings(worker)) == 1

    with Backend(service) as backend:
        backend.ask("s", "one")
        backend.await_committed()
        broker.kill()
        wait_until(lambda: not worker.is_ready(), "the worker to notice")
        assert worker.get("/healthz").status_code == 200
        broker.start()
        assert texts(backend.ask("s", "two")) == ["one", "two"]
        assert len(backend.read(backend.names.session_log)) == 2  # The group was not rewound.
    assert len(warnings(worker.wait_ready())) == 2


def test_intake_stops_while_writes_are_not_acknowledged_and_sigterm_still_works(own_cluster):
    broker, service, commands = own_cluster
    broker.start()
    with Backend(service) as backend:
        worker = commands.worker("process", *QUICK_FAILOVER, "--set", "worker.in_flight_bytes=65536")
        backend.send_backlog(20, range(400))
        wait_until(lambda: metric(worker, "turns_total") > 0)
        os.kill(broker.child.pid, signal.SIGSTOP)
        stepped = metric(worker, "turns_total")
        wait_until(lambda: not worker.is_ready(), "the worker to notice")
        assert metric(worker, "turns_total") - stepped < 300
        assert worker.stop() == 0
        os.kill(broker.child.pid, signal.SIGCONT)
