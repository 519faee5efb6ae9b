"""Three local brokers as one cluster, each a controller too."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from aiokafka.conn import create_conn
from aiokafka.errors import KafkaError
from aiokafka.protocol.metadata import MetadataRequest

from ctxstream.cli.local.broker import LocalBroker
from ctxstream.cli.local.child import LOOPBACK, free_port
from tests.support.waiting import wait_until

NODES = (1, 2, 3)
OFFSETS = "__consumer_offsets"
KAFKAS_OWN_TIMINGS = {"broker.session.timeout.ms": "9000", "broker.heartbeat.interval.ms": "2000"}


class LocalCluster:
    """`brokers` are by node id."""

    def __init__(self, folder, properties=None):
        ports = {node: (free_port(), free_port()) for node in NODES}
        shared = {
            "controller.quorum.voters": ",".join(f"{node}@{LOOPBACK}:{ports[node][1]}" for node in NODES),
            "offsets.topic.replication.factor": "3",
            "leader.imbalance.check.interval.seconds": "5",  # A broker that is back soon leads again.
            **(properties or {}),
        }
        self.brokers = {}
        for node, (port, controller) in ports.items():
            listeners = f"PLAINTEXT://{LOOPBACK}:{port},CONTROLLER://{LOOPBACK}:{controller}"
            own = shared | {"node.id": str(node), "listeners": listeners}
            cluster_id = ["--cluster-id=dGhyZWUtYnJva2Vycy0xMg"]
            self.brokers[node] = LocalBroker(folder / str(node), port, properties=own, format_arguments=cluster_id)
        self.address = ",".join(broker.address for broker in self.brokers.values())

    def start(self, nodes=NODES):
        """All at once, since none answers before there is a quorum."""
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda node: self.brokers[node].start(), nodes))
        self.await_whole()

    def kill(self):
        for broker in self.brokers.values():
            broker.kill()

    @contextmanager
    def frozen(self, node):
        os.kill(self.brokers[node].child.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(self.brokers[node].child.pid, signal.SIGCONT)

    def coordinator(self):
        """The node that coordinates every group."""
        return next(leader for topic, leader, _, _ in self._partitions(1) if topic == OFFSETS)

    def await_leaders_moved(self, away):
        """Until another broker says that every partition has a leader, and this node leads none."""
        asked = next(node for node in NODES if node != away)

        def moved():
            leaders = {leader for _, leader, _, _ in self._partitions(asked)}
            return leaders and not leaders & {away, -1}

        wait_until(moved, "the leaders to move")

    def await_whole(self):
        """Until each running broker knows the others, and with all three, every partition is as it was made."""
        running = [node for node in NODES if self.brokers[node].running]

        def is_whole(node):
            if (metadata := self._metadata(node)) is None or len(metadata.brokers) != len(running):
                return False
            return len(running) < len(NODES) or all(
                leader == replicas[0] and len(in_sync) == len(replicas)
                for _, leader, replicas, in_sync in self._partitions(node)
            )

        wait_until(lambda: all(map(is_whole, running)), "the cluster to be whole")

    def _partitions(self, node):
        """Each one's topic, leader, replicas and replicas in sync."""
        metadata = self._metadata(node)
        return [(name, *one[2:5]) for _, name, _, each in (metadata.topics if metadata else ()) for one in each]

    def _metadata(self, node):
        """From this broker alone: a client would choose its own, and perhaps the frozen one."""

        async def ask():
            connection = await create_conn(LOOPBACK, self.brokers[node].port, request_timeout_ms=5000)
            try:
                return await connection.send(MetadataRequest(None))
            finally:
                connection.close()

        try:
            return asyncio.run(ask())
        except (OSError, KafkaError):
            return None
