"""Run `ctxstream gateway`: listen, route each call, and stop in order."""

import asyncio
import gc
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from aiohttp import ClientSession, web
from aiohttp.typedefs import Handler
from opentelemetry.context import Context
from opentelemetry.trace import SpanKind

from ctxstream.gateway.access import Problem, json_response, listen, response_of
from ctxstream.gateway.destination import API_PATHS, is_for_turns_api
from ctxstream.gateway.memory import return_large_blocks
from ctxstream.gateway.proxy import ProxiedCall
from ctxstream.gateway.state import Gateway
from ctxstream.gateway.turns import TurnsApi, openapi_document
from ctxstream.gateway.upstream import LONGEST_HEADER, open_session
from ctxstream.streams.config import Configuration
from ctxstream.streams.config.reload import watch_config
from ctxstream.streams.config.service import DEFAULT_PORT
from ctxstream.streams.in_process import InProcess
from ctxstream.streams.observability.http import METRICS_TYPE, PROBE_PATHS, answer_probe
from ctxstream.streams.observability.tracing import annotate, fail, may_trace, span, trace_in
from ctxstream.streams.system.tasks import first_of, stop_all, stop_signal

log = logging.getLogger(__name__)

DRAIN_SECONDS = 30
_TRACED_HEADERS = {
    "x-ctxstream-outcome": "ctxstream.outcome",
    "x-ctxstream-reason": "ctxstream.reason",
    "x-ctxstream-session": "gen_ai.conversation.id",
}


async def run_gateway(config: Configuration, in_process: bool) -> None:
    """Serve until SIGTERM or SIGINT, and then until the calls under way have ended or had `DRAIN_SECONDS`."""
    sessions = InProcess(config) if in_process else None
    gateway, stop, service = Gateway(config, sessions), stop_signal(), config.service

    def configure(new: Configuration) -> None:
        if sessions:
            InProcess(new)  # Whatever either part would refuse must be found before the other has changed.
        gateway.configure(new)
        if sessions:
            sessions.configure(new)

    gc.freeze()  # A parsed history is thousands of short-lived objects, and each collection would walk the modules.
    gc.set_threshold(20_000, 20, 50)
    return_large_blocks()
    wanted = DEFAULT_PORT if service.http_port is None else service.http_port
    async with serve(gateway, service.http_host, wanted) as port:
        log.info("gateway started", extra={"http_host": service.http_host, "http_port": port})
        await first_of(stop.wait(), watch_config(config, configure, gateway.metrics.configured))
    log.info("gateway stopped")


@asynccontextmanager
async def serve(gateway: Gateway, host: str, port: int | socket.socket) -> AsyncIterator[int]:
    """Yield the port, which the system picks if `port` is 0. It may also be given as a socket that listens."""
    async with AsyncExitStack() as stack:
        stack.push_async_callback(gateway.workers.close)
        stack.push_async_callback(stop_all, asyncio.create_task(gateway.workers.connect()))
        app = _application(gateway, await stack.enter_async_context(open_session()))
        listening = listen(
            app,
            host,
            port,
            shutdown_timeout=DRAIN_SECONDS / 2,  # aiohttp waits this long twice before it cancels a call.
            read_bufsize=2**16,  # What a connection buffers is outside the bound on memory.
            max_field_size=LONGEST_HEADER,
        )
        yield await stack.enter_async_context(listening)


def _application(gateway: Gateway, session: ClientSession) -> web.Application:
    async def proxy(request: web.Request) -> web.StreamResponse:
        return await ProxiedCall(gateway, request).answer(session)

    async def probe(request: web.Request) -> web.Response:
        status, body = answer_probe(request.path, gateway.metrics, lambda: gateway.workers.why_not_ready)
        return web.Response(status=status, body=body, headers={"content-type": METRICS_TYPE})

    async def openapi(_: web.Request) -> web.Response:
        return json_response(openapi_document())

    async def mcp(request: web.Request) -> web.Response:
        try:
            from ctxstream.gateway.mcp import answer
        except ImportError:
            raise Problem("not_found", "/mcp needs an extra: in a clone of ctxstream, pip install '.[mcp]'") from None
        return await answer(gateway, request)

    @web.middleware
    async def answer(request: web.Request, handler: Handler) -> web.StreamResponse:
        """Count and trace each call but probes and scrapes."""
        if not request.path.startswith(API_PATHS):
            return await response_of(handler, request)
        is_turn = is_for_turns_api(request)  # Anthropic's own API shares a path with it.
        response = await _traced(handler if is_turn else proxy, request)
        gateway.metrics.responses.add("turns" if is_turn else "proxy", str(response.status))
        return response

    app = web.Application(middlewares=[answer])
    app.add_routes([*(web.get(path, probe) for path in PROBE_PATHS), web.get("/openapi.json", openapi)])
    app.add_routes([web.route("*", "/mcp", mcp), *TurnsApi(gateway).routes(), web.route("*", "/{path:.*}", proxy)])
    return app


async def _traced(handler: Handler, request: web.Request) -> web.StreamResponse:
    """The span names the route, since the URL may hold a key."""
    headers = [(name.decode("latin-1"), value) for name, value in request.raw_headers]
    route = request.match_info.route.resource
    if route is None or not may_trace(headers):
        return await response_of(handler, request)
    attributes = {"http.request.method": request.method, "http.route": route.canonical}
    with span(f"{request.method} {route.canonical}", SpanKind.SERVER, attributes, trace_in(headers, Context())):
        response = await response_of(handler, request)
        told = {attribute: response.headers.get(header) for header, attribute in _TRACED_HEADERS.items()}
        annotate({"http.response.status_code": response.status, **told})
        if response.status >= 500:
            fail(str(response.status))
        return response
