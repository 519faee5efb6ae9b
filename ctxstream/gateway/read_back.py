"""Tie a call of `read_history`, which comes over MCP and names no conversation, to the one that it was made in.

1. Headers show which client calls. It may reach only conversations that were sent with the same ones.
2. A client has several conversations, such as its sub-agents'. The proxy sees the model's answers pass, so it knows
   in which of them the tool was called with these arguments.
3. If that leaves more than one conversation, or none, the call is refused.
"""

import asyncio
import hmac
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from ctxstream.gateway.access import Problem, owner_of
from ctxstream.gateway.conversations import Visit
from ctxstream.gateway.destination import keys_in
from ctxstream.gateway.resent import SESSION_HEADER
from ctxstream.gateway.workers import Workers
from ctxstream.processors.messages.exchanges import HISTORY_TOOL_NAME
from ctxstream.processors.messages.json_text import dumps, object_in
from ctxstream.streams.session.sync import digest

_MOST_CALLS, _LONGEST_ARGUMENTS = 10_000, 2000
_UNKNOWN = (
    "No conversation of this client is known here. MCP calls must reach the same gateway as the model calls, "
    f"with the same key, token and {SESSION_HEADER}."
)
_IN_DOUBT = "It is not clear which conversation this call belongs to. Call the tool again, with other arguments."


@dataclass(slots=True)
class Offer:
    """This is a model call that offered the tool."""

    client: str
    name: str | None
    owner: str | None
    session_id: str | None = None
    """It is None while the workers have not taken the call."""
    turn: asyncio.Task[None] | None = None
    asked: list[str] = field(default_factory=list)
    """These are the arguments, as JSON, of the answer's calls to the tool that have not been served yet."""
    _is_in_call: bool = False

    def follow(self, visit: Visit) -> None:
        """Learn the session from the call's turn, which may still be under way."""

        def note() -> None:
            is_with_workers = visit.tokens and not visit.why_decided_here
            self.session_id, self.turn = visit.session_id if is_with_workers else None, None

        self.turn = visit.turn
        visit.when_answered(note)

    def watch(self, event: dict[str, Any]) -> None:
        """Take an answer, or an event of its stream. In every API, a call's arguments follow its name."""
        for part in _objects(event):
            if name := part.get("name"):
                self._is_in_call = str(name).endswith(HISTORY_TOOL_NAME)
                self.asked += [""] * self._is_in_call
            if self._is_in_call and self.asked and len(self.asked[-1]) < _LONGEST_ARGUMENTS:
                piece = part.get("arguments") or part.get("partial_json") or part.get("input") or part.get("args") or ""
                self.asked[-1] += piece if isinstance(piece, str) else dumps(piece).decode()


class ReadBack:
    """With a `secret`, the gateway serves one client alone, and that client's MCP calls carry the secret."""

    def __init__(self, workers: Workers, secret: str | None) -> None:
        self._workers, self._secret = workers, secret
        self._offers = deque[Offer](maxlen=_MOST_CALLS)

    def offered(self, request: web.Request, caller: str | None) -> Offer:
        self._offers.append(Offer(_client(request, caller), request.headers.get(SESSION_HEADER), owner_of(request)))
        return self._offers[-1]

    async def page(self, request: web.Request, caller: str | None, arguments: dict[str, Any], seconds: float) -> str:
        """Return the tool's result. Raises `Problem` with words for the model."""
        offers = self._reachable(request, caller)
        if turns := [one.turn for one in offers if one.turn]:
            await asyncio.wait(turns, timeout=seconds)
        newest = list({one.session_id: one for one in offers}.values())
        asking = [one for one in newest if arguments in map(object_in, one.asked)]
        match asking or newest:
            case [offer] if offer.session_id:
                offer.asked[:] = [text for text in offer.asked if object_in(text) != arguments]
            case [] | [_]:
                raise Problem("not_found", _UNKNOWN)
            case _:
                raise Problem("conflict", _IN_DOUBT)
        turn = {"session_id": offer.session_id, "op": "read", "owner": offer.owner, "lookup": arguments}
        reply = await self._workers.ask(turn, seconds)
        if reply.error:
            raise Problem(reply.error.code, reply.error.message)
        return reply.page or ""

    def _reachable(self, request: web.Request, caller: str | None) -> list[Offer]:
        if self._secret:
            given = request.headers.get("authorization", "").encode(errors="replace")
            return list(self._offers) if hmac.compare_digest(given, f"Bearer {self._secret}".encode()) else []
        # Many people may share a token and a key, so those alone do not make a client.
        client, name = _client(request, caller), request.headers.get(SESSION_HEADER)
        return [one for one in self._offers if name and one.client == client and name in (one.name, one.session_id)]


def _client(request: web.Request, caller: str | None) -> str:
    keys = sorted({key.split()[-1] for key in keys_in(request)})
    return digest(ascii([caller, keys, owner_of(request)]).encode())


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    """Yield the objects in order, without those in a call's arguments, or in the tools that an answer echoes."""
    if isinstance(value, dict):
        yield value
        value = [inner for key, inner in value.items() if key not in ("tools", "input", "args")]
    for inner in value if isinstance(value, list) else ():
        yield from _objects(inner)
