"""Let calls in, for the gateway and the console: listen, decide who may call, and refuse the rest."""

import hashlib
import ipaddress
import logging
import os
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler

from ctxstream.processors import ConfigError
from ctxstream.processors.messages.json_text import dumps
from ctxstream.processors.messages.schema import MAX_ID_LENGTH
from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.observability.http import naming_address

log = logging.getLogger(__name__)

TOKEN_HEADER = "x-ctxstream-token"
OWNER_HEADER = "x-ctxstream-owner"
ERROR_CODES = {
    400: ("invalid_turn", "unknown_provider"),
    401: ("unauthorized",),
    403: ("forbidden",),
    404: ("not_found",),
    405: ("method_not_allowed",),
    408: ("stalled",),
    409: ("conflict", "history_gap", "superseded"),
    413: ("too_large",),
    422: ("cannot_fit", "aborted", "unredacted"),
    426: ("no_websocket",),
    500: ("processor_failed", "internal_error"),
    502: ("upstream_unreachable",),
    503: ("unavailable", "overloaded"),
    504: ("timeout",),
}
_STATUSES = {code: status for status, codes in ERROR_CODES.items() for code in codes}
GATEWAY_FAILED = "the ctxstream gateway failed; its log has the stack"
_HEADERS = {"unauthorized": {"www-authenticate": "Bearer"}, "overloaded": {"retry-after": "1"}}


class Problem(Exception):
    """It ends a call with the status of its code, in the shape of an error reply, where the SDKs find its message."""

    def __init__(self, code: str, message: str, **fields: Any) -> None:
        super().__init__(message)
        self.code, self.message, self.fields = code, message, fields

    def response(self) -> web.Response:
        error = {"code": self.code, "message": self.message.encode(errors="replace").decode()}
        response = json_response(dumps({"status": "error", **self.fields, "error": error}), self.code)
        if self.code == "stalled":
            response.force_close()
        return response


def json_response(body: bytes, error_code: str | None = None) -> web.Response:
    """An unknown code, which a newer worker may send, gets the status 500."""
    status = _STATUSES.get(error_code, 500) if error_code else 200
    headers = _HEADERS.get(error_code or "")
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")


@asynccontextmanager
async def listen(app: web.Application, host: str, port: int | socket.socket, **options: Any) -> AsyncIterator[int]:
    """Yield the port, which the system picks if `port` is 0. A caller that hangs up ends its call."""
    logging.getLogger("aiohttp.server").disabled = True  # Like the access log, it would quote keys and searches.
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, **options)
    await runner.setup()
    try:
        if isinstance(port, socket.socket):
            await web.SockSite(runner, port, backlog=1024).start()
        else:
            with naming_address(host, port):
                await web.TCPSite(runner, host, port, backlog=1024).start()
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


async def response_of(handler: Handler, request: web.Request, failed: str = GATEWAY_FAILED) -> web.StreamResponse:
    """Answer a `Problem` with its response. Any other failure is logged, and the caller is told only `failed`."""
    try:
        return await handler(request)
    except Problem as problem:
        return problem.response()
    except web.HTTPException:
        raise
    except Exception:
        log.exception("a call failed")
        return Problem("internal_error", failed).response()


class Access:
    """Raises `ConfigError` if the configured tokens leave the gateway open to a network by accident."""

    def __init__(self, service: ServiceConfig) -> None:
        gateway = service.gateway
        if unknown := sorted(gateway.profiles.keys() - gateway.token_env.keys()):
            raise ConfigError(f"gateway.profiles.{unknown[0]}: gateway.token_env has no such caller")
        self._anonymous = gateway.allow_anonymous
        self._callers: dict[bytes, str] = {}
        for caller, variable in gateway.token_env.items():
            if not (token := os.environ.get(variable, "").strip()):
                raise ConfigError(f"gateway.token_env: the variable for the caller {caller} is unset or empty")
            if self._callers.setdefault(_digest(token), caller) != caller:
                raise ConfigError(f"gateway.token_env: {self._callers[_digest(token)]} and {caller} have one token")
        if not (self._callers or self._anonymous or _is_loopback(service.http_host)):
            raise ConfigError(
                f"http_host: anyone who can reach {service.http_host or 'this machine'} could use this server; "
                "set gateway.token_env, or gateway.allow_anonymous = true"
            )

    def caller(self, request: web.Request, or_bearer: bool = False) -> str | None:
        """Return the name of the request's token, or None if no tokens are configured. Raises `Problem`."""
        if not self._callers:
            if not (self._anonymous or is_local(request)):
                raise Problem(
                    "forbidden",
                    "with no token, the ctxstream gateway serves only calls from and to localhost; "
                    "set gateway.token_env, or gateway.allow_anonymous = true",
                )
            return None
        token = request.headers.get(TOKEN_HEADER, "")
        if or_bearer and not token:
            scheme, _, value = request.headers.get("authorization", "").partition(" ")
            token = value if scheme.lower() == "bearer" else ""
        # Looked up by hash, so the time taken says nothing of the token.
        if (caller := self._callers.get(_digest(token.strip()))) is None:
            where = "as a bearer token" if or_bearer else f"in the header {TOKEN_HEADER}"
            raise Problem("unauthorized", f"send the ctxstream gateway's token {where}")
        return caller


def owner_of(request: web.Request) -> str | None:
    owner = request.headers.get(OWNER_HEADER, "")
    if len(owner) > MAX_ID_LENGTH or not owner.isprintable():
        raise Problem("invalid_turn", f"{OWNER_HEADER}: expected at most {MAX_ID_LENGTH} printable characters in UTF-8")
    return owner or None


def is_local(request: web.Request) -> bool:
    """A browser lets any site post to loopback, and read from it too once the site's name resolves there."""
    origin = request.headers.get("origin", "")
    is_site = origin == "null" or (origin.startswith(("http:", "https:")) and not _leads_to_loopback(origin))
    return not is_site and _leads_to_loopback(f"//{request.headers.get('host', 'localhost')}")


@lru_cache(maxsize=16)
def _leads_to_loopback(url: str) -> bool:
    try:
        return _is_loopback(urlsplit(url).hostname or "")
    except ValueError:
        return False


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="surrogateescape")).digest()
