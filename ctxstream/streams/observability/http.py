"""Answer `/metrics`, `/healthz` and `/readyz`. A worker does so on a thread, which can report a stuck event loop."""

import asyncio
import os
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from typing import Any

from ctxstream.processors import CtxstreamError
from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.observability.metrics import WorkerMetrics

Probe = Callable[[], str | None]
"""A probe returns None if all is well, or else a few words on what is not. Any thread may call it."""

PROBE_PATHS = ("/metrics", "/healthz", "/readyz")
METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
STUCK_SECONDS = 60


def answer_probe(path: str, metrics: WorkerMetrics, ready: Probe, stuck: str | None = None) -> tuple[int, bytes]:
    """Return a status and a body. A process that is stuck is not ready either."""
    if path not in PROBE_PATHS:
        return 404, b"try /metrics, /healthz or /readyz\n"
    problem = stuck or (None if path == "/healthz" else ready())
    if path == "/metrics":
        return 200, metrics.render(ready=problem is None)
    return 503 if problem else 200, f"{problem or 'ok'}\n".encode()


@contextmanager
def serve_http(service: ServiceConfig, metrics: WorkerMetrics, ready: Probe) -> Iterator[int | None]:
    """Watch the running loop, and yield the port. The system picks one for 0, and with None nothing listens."""
    if service.http_port is None:
        yield None
        return
    with _Server(service.http_host, service.http_port, metrics, ready) as server:
        beating = asyncio.create_task(server.beat())
        threading.Thread(target=server.serve_forever, args=(0.1,), name="http", daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            beating.cancel()
            server.shutdown()


@contextmanager
def naming_address(host: str, port: int) -> Iterator[None]:
    """Turn a failure to listen into an error that names the address and the cause."""
    try:
        yield
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number).lower() if number > 0 else "no such host"
        raise CtxstreamError(f"cannot listen on {host}:{port}: {cause} (see --http-port and http_host)") from None


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, host: str, port: int, metrics: WorkerMetrics, ready: Probe) -> None:
        self.metrics, self.ready, self.last_beat = metrics, ready, time.monotonic()
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with naming_address(host, port):
            super().__init__((host, port), _Handler)

    async def beat(self) -> None:
        while True:
            self.last_beat = time.monotonic()
            await asyncio.sleep(STUCK_SECONDS / 60)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def handle(self) -> None:
        with suppress(ConnectionError):  # Probes hang up as soon as they have the status.
            super().handle()

    def do_GET(self) -> None:
        silence = time.monotonic() - self.server.last_beat
        stuck = f"the event loop has been stuck for {silence:.0f} s" if silence > STUCK_SECONDS else None
        status, body = answer_probe(self.path.partition("?")[0], self.server.metrics, self.server.ready, stuck)
        self.send_response(status)
        self.send_header("Content-Type", METRICS_TYPE)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """Scrapes and probes would drown the log."""
