"""Forward a call to a model API, and relay its answer as it arrives."""

import socket
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any
from urllib.request import getproxies_environment, proxy_bypass

import aiohttp
from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from ctxstream.gateway.access import Problem
from ctxstream.processors.formats.reading.fields import lookup, objects_in
from ctxstream.processors.messages.json_text import JsonError, JsonObject, dumps, loads
from ctxstream.processors.tokens.calibration import holds_hosted_call

LONGEST_HEADER = 2**15
"""Some bearer tokens are longer than aiohttp's 8 KB."""
_CONNECT_SECONDS, _KEEP_ALIVE_SECONDS = 10, 60
_SLICE_BYTES, _MOST_HELD_BYTES = 2**20, 32 * 2**20
_OF_ONE_HOP = {
    *("connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection"),
    *("te", "trailer", "transfer-encoding", "upgrade", "host", "expect", "accept-encoding", "content-length"),
}
_DECODED = ("gzip", "deflate", "br", "zstd")  # By aiohttp, on the way in.
_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete", "response.failed")
_CUT_OFF = b'\n\nevent: error\ndata: {"type":"error","error":{"type":"api_error","message":"the stream broke off"}}\n\n'


class ModelAnswer:
    """It reads an answer as it passes, for its usage, its error, and whether a stream came to its end.

    Give it the body's bytes with `add`, and then call `end`. `watch` is given each event before the caller is.
    """

    def __init__(
        self,
        is_read: bool,
        content_type: str,
        at_end: Callable[["ModelAnswer"], None],
        watch: Callable[[JsonObject], None] | None = None,
    ) -> None:
        self._is_read, self._watch, self.is_stream = is_read, watch, content_type == "text/event-stream"
        self._at_end: Callable[[ModelAnswer], None] | None = at_end
        self._unread = bytearray()
        self._data: list[bytes] = []
        self.usage: JsonObject = {}
        self.error = ""
        """It is the JSON of an error that came in the place of an answer."""
        self._is_complete = False
        self.broke_off = False
        """Once the body has ended, this tells whether the model API stopped too early."""

    def add(self, chunk: bytes) -> None:
        """Take the body's next bytes. A stream is read as it comes, so only its unfinished event is held."""
        if len(self._unread) > _MOST_HELD_BYTES:
            self._is_read, self._unread = False, bytearray()
        if not self._is_read:
            return
        self._unread += chunk
        if self.is_stream and b"\n" in chunk:
            *lines, self._unread = self._unread.split(b"\n")
            for line in lines:
                if line.startswith(b"data:"):
                    self._data.append(bytes(line[5:]))
                elif not line.strip():
                    self._read(b"\n".join(self._data))
                    self._data.clear()

    def end(self, cleanly: bool) -> None:
        """The body has ended. A stream may do so cleanly and still too early."""
        if self.is_stream:
            self.add(b"\n\n")
        elif self._is_read:
            self._read(bytes(self._unread))
        self.broke_off = not cleanly or (self.is_stream and self._is_read and not self._is_complete)
        self.close()

    def close(self) -> None:
        """Hand over what is known, once. A caller may hang up as soon as it has the last event."""
        at_end, self._at_end = self._at_end, None
        if at_end:
            at_end(self)

    def _read(self, data: bytes) -> None:
        self._is_complete |= data.strip() == b"[DONE]"
        with suppress(JsonError):
            value = loads(data)
            for event in objects_in(value if isinstance(value, list) else [value]):
                if self._watch:
                    self._watch(event)
                if isinstance(usage := _usage_in(event), dict):
                    self.usage |= {name: figure for name, figure in usage.items() if figure}
                error = event if event.get("type") == "error" else event.get("error") or lookup(event, "response.error")
                self.error = dumps(error).decode() if error else self.error
                self._is_complete |= bool(error) or _ends_stream(event)


def _usage_in(event: JsonObject) -> Any:
    """Return the usage that a whole response or an event reports. Each API has it under one of these names."""
    holder = event if event.get("usage") else event.get("response") or event.get("message")
    usage = lookup(holder, "usage") or event.get("usageMetadata")
    # Anthropic's counter is the sign by which a session knows that the input of several passes was added up.
    if isinstance(usage, dict) and holds_hosted_call(lookup(holder, "output")):
        return usage | {"server_tool_use": {"hosted_calls": 1}}
    return usage


def _ends_stream(event: JsonObject) -> bool:
    answers = objects_in(event.get("choices") or event.get("candidates"))
    is_finished = any(one.get("finish_reason") or one.get("finishReason") for one in answers)
    return is_finished or event.get("type") in _LAST_EVENTS or bool(lookup(event, "promptFeedback.blockReason"))


def open_session() -> aiohttp.ClientSession:
    """Every caller's calls share it, so it keeps no cookies. A call lasts as long as its caller waits."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, socket_factory=_socket_kept_alive),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
        skip_auto_headers=("accept", "content-type", "user-agent"),
        max_field_size=LONGEST_HEADER,
    )


async def forward(
    session: aiohttp.ClientSession, request: web.Request, url: URL, body: bytes
) -> aiohttp.ClientResponse:
    """Send the body, and return the response once its headers have come. Release it after use. Raises `Problem`."""
    headers = _passed_on(request.headers, "x-ctxstream-")
    headers["accept-encoding"] = "identity"  # A compressor would hold events back.
    if body:
        headers["content-length"] = str(len(body))
    data = _slices(body) if len(body) > _SLICE_BYTES else body or None
    proxy = _https_proxy(f"{url.host}:{url.port}") if url.scheme == "https" else None
    try:
        return await session.request(
            request.method, url, data=data, headers=headers, allow_redirects=False, proxy=proxy
        )
    except (aiohttp.ClientError, TimeoutError) as error:
        # Not the error's text, which may hold the URL and so a key.
        raise Problem("upstream_unreachable", f"no answer from {url.origin()}: {type(error).__name__}") from None


async def read_start(upstream: aiohttp.ClientResponse, most: int) -> bytes:
    """Read up to about `most` bytes of the body. If it breaks off, `relay` finds that too."""
    start = b""
    with suppress(aiohttp.ClientError):
        while len(start) < most and (chunk := await upstream.content.readany()):
            start += chunk
    return start


async def relay(
    request: web.Request,
    upstream: aiohttp.ClientResponse,
    start: bytes,
    own_headers: Mapping[str, str],
    answer: ModelAnswer,
) -> web.StreamResponse:
    """`start` has been read already. The answer ends before its last bytes go out, and so before the next call."""
    response = web.StreamResponse(status=upstream.status, reason=upstream.reason, headers=_passed_on(upstream.headers))
    response.headers.update(own_headers)
    if not answer.is_stream and "content-encoding" not in upstream.headers:
        response.content_length = upstream.content_length
    chunk, is_connected = start, True
    with suppress(ConnectionError):  # The caller has gone.
        await response.prepare(request)
        answer.add(chunk)
        while is_connected and not upstream.content.at_eof():
            await response.write(chunk)
            try:
                answer.add(chunk := await upstream.content.readany())
            except aiohttp.ClientError:
                chunk, is_connected = b"", False
        answer.end(cleanly=is_connected)
        await response.write(chunk)
        if answer.broke_off:
            # The SDKs take a stream that ends cleanly for complete. HTTP/1.0 has no other kind of end.
            await response.write(_CUT_OFF if answer.is_stream and request.version < aiohttp.HttpVersion11 else b"")
            if request.transport:
                request.transport.close()
    return response


def _socket_kept_alive(address: aiohttp.AddrInfoType) -> socket.socket:
    """A model may be silent for an hour, and a NAT drops a flow that is idle for minutes."""
    opened = socket.socket(*address[:3])
    opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name in ("TCP_KEEPIDLE", "TCP_KEEPALIVE", "TCP_KEEPINTVL"):  # The second is macOS's name for the first.
        if hasattr(socket, name):
            opened.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEP_ALIVE_SECONDS)
    return opened


@lru_cache
def _https_proxy(address: str) -> str | None:
    """aiohttp's `trust_env` would also add the operator's logins from `.netrc` to the callers' requests."""
    proxy = getproxies_environment().get("https")
    if not proxy or proxy_bypass(address):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


async def _slices(body: bytes) -> AsyncIterator[bytes]:
    """Written at once, the whole body would be copied into the connection's buffer."""
    for start in range(0, len(body), _SLICE_BYTES):
        yield body[start : start + _SLICE_BYTES]


def _passed_on(headers: CIMultiDictProxy[str], *own_prefixes: str) -> CIMultiDict[str]:
    dropped = _OF_ONE_HOP | {name.strip() for name in headers.get("connection", "").lower().split(",")}
    dropped |= {name for name in map(str.lower, headers) if name.startswith(own_prefixes)}
    if headers.get("content-encoding", "").lower() in _DECODED:
        dropped.add("content-encoding")
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in dropped)
