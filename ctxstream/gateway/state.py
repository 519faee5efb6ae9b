"""The state that all calls to the gateway share."""

from ctxstream.gateway.access import Access
from ctxstream.gateway.conversations import Conversations
from ctxstream.gateway.memory import MemoryBound
from ctxstream.gateway.policy import Policy
from ctxstream.gateway.read_back import ReadBack
from ctxstream.gateway.workers import StandIn, Workers
from ctxstream.streams.client.transport import KafkaTransport, Transport
from ctxstream.streams.config import Configuration
from ctxstream.streams.observability.metrics import GatewayMetrics

_HELD_REQUEST_BYTES = 32 * 2**20
"""The requests that delta replies build on may take this much, beside `max_memory_bytes`."""


class Gateway:
    """Its sessions are behind Kafka unless it is given a transport. Raises `ConfigError` if it is unsafe to serve."""

    def __init__(self, config: Configuration, transport: Transport | None = None, secret: str | None = None) -> None:
        self.memory = MemoryBound()
        self.configure(config)
        kafka = KafkaTransport(config.service, None, _HELD_REQUEST_BYTES, self.settings.deadline_seconds)
        self.workers = Workers(transport or kafka)
        self.read_back = ReadBack(self.workers, secret)
        self.conversations = Conversations(self.workers)
        self.metrics = GatewayMetrics()

    def configure(self, config: Configuration) -> None:
        """Take a configuration into use, or raise `ConfigError` and keep the old one."""
        policies = {name: Policy(config, name) for name in {None, *config.service.gateway.profiles.values()}}
        self.access, self._policies = Access(config.service), policies
        self.config, self.settings = config, config.service.gateway
        self.stand_in = StandIn(config, {name for policy in policies.values() for name in policy.pipelines})
        self.memory.configure(self.settings)

    def policy_for(self, caller: str | None) -> Policy:
        return self._policies[self.settings.profiles.get(caller or "")]
