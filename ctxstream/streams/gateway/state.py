"""What every call shares."""

from ctxstream.streams.config import Configuration
from ctxstream.streams.gateway.access import Access
from ctxstream.streams.gateway.workers import Workers
from ctxstream.streams.observability.gateway_metrics import GatewayMetrics


class Gateway:
    """Raises `ConfigError` for a configuration that is unsafe to serve."""

    def __init__(self, config: Configuration) -> None:
        self.configure(config)
        self.workers = Workers(config.service)
        self.metrics = GatewayMetrics()

    def configure(self, config: Configuration) -> None:
        """Take a configuration into use, or raise `ConfigError` and keep the old one."""
        self.access = Access(config.service)
        self.settings = config.service.gateway
