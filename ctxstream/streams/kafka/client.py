"""Every producer, consumer and admin client of ours reaches the brokers through a `Client`, which corrects aiokafka's.

aiokafka waits out a request's whole time-out, 40 s, and meanwhile may open no connection and learn no metadata. A
shorter time-out would fail slow requests and rebalances. So a request that is overdue only makes the client ask the
other brokers, and is given up once they no longer list its broker, which is also when its partitions get new leaders.

It also goes back to the configured addresses, waits out a quota, and repeats a write after a passing error.
This uses aiokafka's private parts.
"""

import asyncio
import logging
import math
import random
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import nullcontext, suppress
from typing import Any, TypeVar

from aiokafka import errors
from aiokafka.client import AIOKafkaClient, ConnectionGroup
from aiokafka.conn import collect_hosts, create_conn
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.structs import BrokerMetadata

from ctxstream.streams.system.tasks import stop_all

log = logging.getLogger(__name__)
T = TypeVar("T")

_OVERDUE_SECONDS = 1
"""This is longer than any fetch waits for records."""
_ASK_AGAIN_SECONDS = 0.5
_PASSING_WRITE_ERRORS = {
    2: "CORRUPT_MESSAGE",
    8: "BROKER_NOT_AVAILABLE",  # Java's client gives up on this one, but Redpanda sends it while its disk is low.
    9: "REPLICA_NOT_AVAILABLE",
    13: "NETWORK_EXCEPTION",
    72: "LISTENER_NOT_FOUND",
    74: "FENCED_LEADER_EPOCH",
    75: "UNKNOWN_LEADER_EPOCH",
    89: "THROTTLING_QUOTA_EXCEEDED",
    100: "UNKNOWN_TOPIC_ID",
    103: "INCONSISTENT_TOPIC_ID",
}
"""A write should be sent again after these codes, which aiokafka takes for final."""
_WARNING_INTERVAL_SECONDS = 60
_warned_at: dict[str, float] = {}


def with_failover(owner: T) -> T:
    """Make a `Client` of aiokafka's own, alone or in a producer, consumer or admin client, before it starts."""
    client: Any = getattr(owner, "_client", None) or getattr(owner, "client", owner)
    client.__class__ = Client  # They make their own client, and take no other.
    client._connecting, client._awaited, client._throttled_until = {}, {}, {}
    return owner


class Client(AIOKafkaClient):  # type: ignore[misc]
    throttled_seconds = 0.0
    """The class adds up how long brokers have told all clients of this process to hold off."""
    _bootstrap_servers: list[str]
    _connecting: dict[tuple[int, Any], asyncio.Task[Any]]
    _awaited: dict[object, tuple[int, float]]
    """This maps each request under way to its broker and the time when it was sent."""
    _throttled_until: dict[tuple[int, Any], float]
    _will_look = False
    _get_conn_lock = nullcontext()
    """aiokafka holds one lock for all brokers while it connects to any. `_connecting` takes its place."""

    async def bootstrap(self) -> None:
        servers = self._bootstrap_servers
        if len(servers) > 1 and (awake := await first_answer(self._greet, random.sample(servers, len(servers)))):
            self._bootstrap_servers = [awake]
        try:
            await super().bootstrap()
        finally:
            self._bootstrap_servers = servers

    async def close(self) -> None:
        for connecting in self._connecting.values():
            connecting.cancel()
        for node in self._overdue:
            self._hang_up(node)
        task: Any = asyncio.current_task()
        cancellations = task.cancelling()
        await super().close()
        if task.cancelling() > cancellations:  # aiokafka has swallowed it, and whoever cancelled would wait for ever.
            raise asyncio.CancelledError

    def get_random_node(self) -> int | None:
        return next(iter(self._brokers_to_ask()), None)

    async def send(self, node_id: int, request: Any, *, group: Any = ConnectionGroup.DEFAULT) -> Any:
        # A broker reads nothing from a connection that it throttles. Waiting here keeps that out of the time-out.
        if (wait := self._throttled_until.get((node_id, group), 0) - time.monotonic()) > 0:
            await asyncio.sleep(wait)
        response = await self._watched(node_id, super().send(node_id, request, group=group))
        if (seconds := getattr(response, "throttle_time_ms", 0) / 1000) > 0:
            _warn("Kafka is throttling this client, which is over a quota", seconds=seconds)
            Client.throttled_seconds += seconds
            self._throttled_until[node_id, group] = time.monotonic() + seconds
        if isinstance(request, ProduceRequest) and request.required_acks:
            _correct_write_errors(response)
        return response

    async def _get_conn(self, node_id: int, *, group: Any = ConnectionGroup.DEFAULT, no_hint: bool = False) -> Any:
        key = node_id, group
        if (connection := self._conns.get(key)) is not None and connection.connected():
            return connection
        if (connecting := self._connecting.get(key)) is None or connecting.done():
            connecting = asyncio.create_task(self._watched(node_id, super()._get_conn(node_id, group=group)))
            self._connecting[key] = connecting
        await asyncio.wait([connecting])
        return None if connecting.cancelled() else connecting.result()

    async def _metadata_update(self, cluster_metadata: Any, topics: Any) -> bool:
        if not self.cluster.brokers():  # Only the bootstrap connection is there to ask.
            return bool(await super()._metadata_update(cluster_metadata, topics))

        async def ask(node: Any) -> Any:
            with suppress(errors.KafkaError):
                return await self.send(node, MetadataRequest(list(topics) if topics else None))

        # Once all known brokers have moved, only the configured addresses lead to the cluster.
        configured = {
            f"bootstrap {host}:{port}": BrokerMetadata(None, host, port, None) for host, port, _ in self.hosts
        }
        self.cluster._bootstrap_brokers = configured
        if (metadata := await first_answer(ask, [*self._brokers_to_ask(), *configured])) is None:
            cluster_metadata.failed_update(None)
        elif metadata.brokers:
            cluster_metadata.update_metadata(metadata)
            for name in ("bootstrap", *configured):
                if spare := self._conns.pop((name, ConnectionGroup.DEFAULT), None):
                    spare.close()
            return True
        return False

    def _brokers_to_ask(self) -> list[int]:
        nodes, overdue = [broker.nodeId for broker in self.cluster.brokers()], self._overdue
        return sorted(nodes, key=lambda node: (node in overdue, random.random()))

    async def _greet(self, server: str) -> str | None:
        """Return the address if a broker answers there. That takes no login."""
        [(host, port, _)] = collect_hosts([server])
        protocol = "SSL" if self._security_protocol.endswith("SSL") else "PLAINTEXT"
        try:
            connection = await create_conn(host, port, ssl_context=self._ssl_context, security_protocol=protocol)
        except (OSError, errors.KafkaError):
            return None
        connection.close()
        return server

    @property
    def _overdue(self) -> set[int]:
        due = time.monotonic() - _OVERDUE_SECONDS
        return {node for node, sent_at in self._awaited.values() if sent_at < due}

    async def _watched(self, node: int, work: Awaitable[T]) -> T:
        self._awaited[work] = node, time.monotonic()
        if not self._will_look:
            self._look()
        try:
            return await work
        finally:
            del self._awaited[work]

    def _look(self) -> None:
        """One timer serves all requests, and stops when there are none."""
        self._will_look = bool(self._awaited)
        if self._will_look:
            self._loop.call_later(_ASK_AGAIN_SECONDS, self._look)
        for node in self._overdue:
            if self.cluster.broker_metadata(node) is None:
                self._hang_up(node)
            elif len(self.cluster.brokers()) > 1:
                self.force_metadata_update()

    def _hang_up(self, node: int) -> None:
        """The broker's requests fail as after any lost connection, and are sent again to its successor."""
        for (target, _), connecting in self._connecting.items():
            if target == node:
                connecting.cancel()
        for (target, _), connection in self._conns.items():
            if target == node and (writer := connection._writer) is not None:
                connection.close()
                writer.transport.abort()  # Closing alone waits until what is unsent has gone.


async def first_answer(
    ask: Callable[[Any], Awaitable[T | None]], candidates: Iterable[Any], patience: float = _ASK_AGAIN_SECONDS
) -> T | None:
    """Ask one after another, waiting up to `patience` seconds between them, until one gives other than None."""
    unasked, waiting = list(candidates), set[asyncio.Task[Any]]()
    try:
        while unasked or waiting:
            if unasked:
                waiting.add(asyncio.ensure_future(ask(unasked.pop(0))))
            timeout = patience if unasked else None
            done, waiting = await asyncio.wait(waiting, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                if (answer := task.result()) is not None:
                    return answer  # type: ignore[no-any-return]
        return None
    finally:
        await stop_all(*waiting)


def _correct_write_errors(response: Any) -> None:
    """Change a produce response so that aiokafka retries what may pass, and shows the number of what it does not know.

    aiokafka's own classes are left as they are, since the program that imports our client may use them too.
    """
    for topic, partitions in response.topics:
        for index, (partition, code, *rest) in enumerate(partitions):
            if name := _PASSING_WRITE_ERRORS.get(code):
                _warn(f"a write failed with {name} and is sent again", topic=topic, partition=partition, code=code)
                partitions[index] = (partition, errors.LeaderNotAvailableError.errno, *rest)
            elif code not in errors.kafka_errors:
                errors.kafka_errors[code] = type("UnknownError", (errors.UnknownError,), {"errno": code})


def _warn(message: str, **details: object) -> None:
    now = time.monotonic()
    if now - _warned_at.get(message, -math.inf) > _WARNING_INTERVAL_SECONDS:
        _warned_at[message] = now
        log.warning(message, extra=details)
