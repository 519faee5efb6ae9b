"""Serve `/metrics`, `/healthz` and `/readyz` from a thread, so that a stuck event loop can be reported."""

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
from ctxstream.streams.observability.metrics import WorkerMetrics

Probe = Callable[[], str | None]
"""A probe returns None if all is well, or else a few words on what is not. The server's thread calls it."""

METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Pulse:
    """This liveness probe fails when the event loop that runs `beat` has not turned for `patience` seconds."""

    def __init__(self, patience: float = 60) -> None:
        self._patience = patience
        self._last = time.monotonic()

    async def beat(self) -> None:
        while True:
            self._last = time.monotonic()
            await asyncio.sleep(min(1, self._patience / 4))

    def __call__(self) -> str | None:
        silence = time.monotonic() - self._last
        return f"the event loop has been stuck for {silence:.0f} s" if silence > self._patience else None


@contextmanager
def serve_http(host: str, port: int | None, metrics: WorkerMetrics, live: Probe, ready: Probe) -> Iterator[int | None]:
    """Yields the port, which the system picks if `port` is 0. With None, nothing listens."""
    if port is None:
        yield None
        return
    try:
        server = _Server(host, port, metrics, live, ready)
    except (OSError, UnicodeError) as error:
        raise cannot_listen(host, port, error) from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), name="http", daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def cannot_listen(host: str, port: int, error: Exception) -> CtxstreamError:
    number = getattr(error, "errno", None) or 0
    cause = os.strerror(number).lower() if number > 0 else "no such host"
    return CtxstreamError(f"cannot listen on {host}:{port}: {cause} (see --http-port and http_host)")


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, host: str, port: int, metrics: WorkerMetrics, live: Probe, ready: Probe) -> None:
        self._metrics, self._live, self._ready = metrics, live, ready
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)

    def answer(self, path: str) -> tuple[int, bytes]:
        if path not in ("/metrics", "/healthz", "/readyz"):
            return 404, b"try /metrics, /healthz or /readyz\n"
        problem = self._live() or (None if path == "/healthz" else self._ready())
        if path == "/metrics":
            return 200, self._metrics.render(ready=problem is None)
        return 503 if problem else 200, f"{problem or 'ok'}\n".encode()


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def handle(self) -> None:
        with suppress(ConnectionError):  # Probes hang up as soon as they have the status.
            super().handle()

    def do_GET(self) -> None:
        status, body = self.server.answer(self.path.partition("?")[0])
        self.send_response(status)
        self.send_header("Content-Type", METRICS_TYPE)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """Scrapes and probes would drown the log."""
