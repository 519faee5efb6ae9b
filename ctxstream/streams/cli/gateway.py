"""`ctxstream gateway`: the HTTP server."""

from ctxstream.streams.cli.options import KAFKA, command, shorthand
from ctxstream.streams.config import Configuration
from ctxstream.streams.config.gateway import DEFAULT_PORT
from ctxstream.streams.gateway.server import run_gateway
from ctxstream.streams.kafka.packing import speed_up_protocol
from ctxstream.streams.observability.logs import configure_logging


@command(
    *KAFKA, shorthand("--http-port", "PORT", f"serves the APIs, /metrics and the probes (default {DEFAULT_PORT})", int)
)
async def gateway(config: Configuration) -> None:
    """Run the HTTP gateway."""
    configure_logging(config.service.log_level)
    speed_up_protocol()
    await run_gateway(config)
