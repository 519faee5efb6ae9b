"""The gateway's part of a trace."""

from aiohttp import web
from aiohttp.typedefs import Handler
from opentelemetry.context import Context
from opentelemetry.trace import SpanKind

from ctxstream.streams.observability.tracing import annotate, fail, span, trace_in


@web.middleware
async def traced(request: web.Request, handler: Handler) -> web.StreamResponse:
    """A span for each call but probes and scrapes. It gives the route and not the URL, which may hold a key."""
    resource = request.match_info.route.resource
    if resource is None or not request.path.startswith("/v1"):
        return await handler(request)
    attributes = {"http.request.method": request.method, "http.route": resource.canonical}
    parent = trace_in([(name.decode("latin-1"), value) for name, value in request.raw_headers], Context())
    with span(f"{request.method} {resource.canonical}", SpanKind.SERVER, attributes, parent):
        response = await handler(request)
        annotate({"http.response.status_code": response.status})
        if response.status >= 500:
            fail(str(response.status))
        return response
