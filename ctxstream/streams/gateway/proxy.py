"""The drop-in proxy: every path that is not the gateway's own goes to a model API."""

from contextlib import ExitStack, closing

import aiohttp
from aiohttp import web

from ctxstream.streams.gateway.access import read_body
from ctxstream.streams.gateway.answers import Answer
from ctxstream.streams.gateway.call import Call
from ctxstream.streams.gateway.state import Gateway
from ctxstream.streams.gateway.tracing import annotate_status
from ctxstream.streams.gateway.upstream import forward, provider_of, read_start, relay, url_for
from ctxstream.streams.observability.tracing import calling_model

_MAY_BE_OVERFLOW = (400, 413, 422)
_ERROR_BYTES = 2**16


class Proxy:
    """Forwards with the caller's own key, and only to the operator's upstreams."""

    def __init__(self, gateway: Gateway, session: aiohttp.ClientSession) -> None:
        self._gateway, self._session = gateway, session

    def routes(self) -> list[web.RouteDef]:
        """Add them last."""
        return [web.route("*", "/{path:.*}", self._handle)]

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        call = Call(self._gateway, request)
        with self._gateway.metrics.open_call(), ExitStack() as spans:
            upstream, start = await self._ask_model(request, call, spans)
            if call.api and not call.only_counts:
                annotate_status(upstream.status, failing_from=400)
            # Leaving the block closes an unfinished response, so the model stops when its caller hangs up.
            async with upstream:
                answer = Answer(call.api if upstream.status == 200 else None, upstream.content_type, call.learn_from)
                with closing(answer):
                    return await relay(request, upstream, start, call.headers, answer)

    async def _ask_model(
        self, request: web.Request, call: Call, spans: ExitStack
    ) -> tuple[aiohttp.ClientResponse, bytes]:
        """The response, and what has been read of it. The bodies are not held beyond this."""
        settings = self._gateway.settings
        url = url_for(request, settings.upstreams, call.api.provider if call.api else provider_of(request))
        body = await read_body(request, settings.max_body_bytes)
        try:
            prepared = await call.prepare(body)
            if call.api and not call.only_counts:
                spans.enter_context(calling_model(call.api.provider, call.model, url.host))
            upstream = await forward(self._session, request, url, prepared)
            if upstream.status not in _MAY_BE_OVERFLOW:
                return upstream, b""
            with ExitStack() as unless_relayed:
                unless_relayed.callback(upstream.close)
                error = await read_start(upstream, _ERROR_BYTES)
                if (smaller := await call.smaller(body, error)) is None:
                    unless_relayed.pop_all()
                    return upstream, error
            return await forward(self._session, request, url, smaller), b""
        finally:
            call.count()
