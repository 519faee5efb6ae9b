"""This runs `ctxstream console`. It has the routes, and decides who may use them."""

import asyncio
import logging
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from ctxstream.console.follower import STARTING, Follower
from ctxstream.console.index import FILTERS, SessionIndex
from ctxstream.console.playback import replay_session
from ctxstream.gateway.access import Access, Problem, is_local, json_response, listen, response_of
from ctxstream.processors import CtxstreamError
from ctxstream.processors.messages.json_text import dumps
from ctxstream.replay.report import VIEWER_SCRIPTS, asset
from ctxstream.streams.admin.erased import being_forgotten
from ctxstream.streams.config import Configuration
from ctxstream.streams.config.reload import watch_config
from ctxstream.streams.config.service import DEFAULT_CONSOLE_PORT
from ctxstream.streams.system.tasks import first_of, stop_signal

log = logging.getLogger(__name__)

_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-store",
}
_MOST_LISTED, _MOST_WORDS, _MOST_WAITING = 1000, 200, 4


class Console:
    """A console refuses, with `ConfigError`, a configuration that would leave it open to a network by accident."""

    def __init__(self, config: Configuration) -> None:
        self._access, self._follower = Access(config.service), Follower(config)
        self._is_outdated = asyncio.Event()
        self._replaying, self._waiting = asyncio.Lock(), 0

    def configure(self, config: Configuration) -> None:
        """Take a configuration into use. One that may mask or replay otherwise needs a new index."""
        self._access, old = Access(config.service), self._follower.index.config
        if (config.digest, config.service.gateway.mode) != (old.digest, old.service.gateway.mode):
            self._follower = Follower(config)
            self._is_outdated.set()

    async def follow(self) -> None:
        while True:
            self._is_outdated.clear()
            await first_of(self._follower.run(), self._is_outdated.wait())

    def application(self) -> web.Application:
        """The page itself holds no data, so anyone may load it. It then asks for a token if one is needed."""
        own = {kind: asset(f"console.{kind}", __package__) for kind in ("html", "css", "js")}
        routes = {
            "/": _constant(own["html"], "text/html"),
            "/console.css": _constant(asset("report.css") + own["css"], "text/css"),
            "/console.js": _constant("\n".join([*map(asset, VIEWER_SCRIPTS), own["js"]]), "text/javascript"),
            "/healthz": _constant("ok\n", "text/plain"),
            "/readyz": self._readyz,
            "/api/sessions": self._sessions,
            "/api/session": self._session,
        }
        app = web.Application(middlewares=[_answer])
        app.add_routes(web.get(path, handler) for path, handler in routes.items())
        return app

    async def _readyz(self, _: web.Request) -> web.Response:
        return web.Response(text="not ready\n", status=503) if self._follower.problem else web.Response(text="ok\n")

    async def _sessions(self, request: web.Request) -> web.Response:
        caller, query = self._caller(request), request.query
        filters = {name: query[name] for name in FILTERS if query.get(name)}
        limit = query.get("limit", "50")
        if not (limit.isdecimal() and len(limit) < 10):
            raise Problem("invalid_turn", "limit: expected a whole number")
        found = self._index().search(caller, _words(request, "search"), filters, min(int(limit), _MOST_LISTED))
        return json_response(dumps(found | {"viewer": caller, "is_counting": self._follower.is_counting}))

    async def _session(self, request: web.Request) -> web.Response:
        caller, session_id, words = self._caller(request), request.query.get("id", ""), _words(request, "find")
        if self._waiting >= _MOST_WAITING:
            raise Problem("overloaded", "The console is busy replaying other sessions.")
        self._waiting += 1
        try:
            async with self._replaying:  # One at a time bounds the memory.
                return json_response(dumps(await self._replay(session_id, caller, words)))
        except CtxstreamError as error:
            raise Problem("unavailable", f"The session cannot be replayed: {error}.") from None
        finally:
            self._waiting -= 1

    async def _replay(self, session_id: str, caller: str | None, words: str) -> dict[str, Any]:
        index = self._index()
        if (entry := index.entries.get(session_id)) and index.is_visible(entry, caller):
            replayed = await replay_session(index, entry, words)
            # A `forget` may have come meanwhile.
            is_going = session_id in await being_forgotten(index.config.service)
            if not is_going and self._index().entries.get(session_id) is entry:
                return replayed
        raise Problem("not_found", "It may have expired or been forgotten, or its id may be mistyped.")

    def _caller(self, request: web.Request) -> str | None:
        # Unlike the gateway, the console lists every session, so not even `allow_anonymous` lets a web site reach it.
        if (caller := self._access.caller(request, or_bearer=True)) is None and not is_local(request):
            raise Problem("forbidden", "With no tokens, the console answers only as localhost. Set gateway.token_env.")
        return caller

    def _index(self) -> SessionIndex:
        if problem := self._follower.problem:
            raise Problem("unavailable", problem, is_starting=problem == STARTING)
        return self._follower.index


async def run_console(config: Configuration) -> None:
    console, stop, service = Console(config), stop_signal(), config.service
    wanted = DEFAULT_CONSOLE_PORT if service.http_port is None else service.http_port
    async with listen(console.application(), service.http_host, wanted, shutdown_timeout=1) as port:
        log.info("console started", extra={"http_host": service.http_host, "http_port": port})
        await first_of(stop.wait(), console.follow(), watch_config(config, console.configure))


@web.middleware
async def _answer(request: web.Request, handler: Handler) -> web.StreamResponse:
    response = await response_of(handler, request, "The console failed. Its log has the stack.")
    response.headers.update(_HEADERS)
    return response


def _constant(text: str, content_type: str) -> Handler:
    async def answer(_: web.Request) -> web.Response:
        return web.Response(text=text, content_type=content_type)

    return answer


def _words(request: web.Request, name: str) -> str:
    if len(words := request.query.get(name, "")) > _MOST_WORDS:
        raise Problem("too_large", f"A search may have {_MOST_WORDS} characters at most.")
    return words
