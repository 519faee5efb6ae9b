"""One call through the proxy: what is forwarded in its place, and what its session learns from the answer.

It is forwarded with the caller's own key, and only to the operator's upstreams.
"""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from urllib.parse import quote

from aiohttp import ClientResponse, ClientSession, web

from ctxstream.gateway.access import GATEWAY_FAILED, Problem, owner_of
from ctxstream.gateway.conversations import Visit
from ctxstream.gateway.destination import destination, keys_in
from ctxstream.gateway.edits import edited
from ctxstream.gateway.memory import Share
from ctxstream.gateway.read_back import Offer
from ctxstream.gateway.resent import SESSION_HEADER, Resent, api_of
from ctxstream.gateway.state import Gateway
from ctxstream.gateway.upstream import ModelAnswer, forward, read_start, relay
from ctxstream.processors.messages.json_text import dumps, loads
from ctxstream.processors.tokens.calibration import is_overflow, read_usage
from ctxstream.streams.observability.tracing import annotate, calling_model, fail, may_trace
from ctxstream.streams.records.reply import Edits

log = logging.getLogger(__name__)

_MAY_BE_OVERFLOW = (400, 413, 422)
_MOST_RETRIES = 8
"""An error that gives no figures takes off only a quarter, so this many reach a tenth."""
_ERROR_BYTES, _LONGEST_ERROR, _LONGEST_MODEL = 2**16, 10_000, 256
_LONGEST_WARNINGS = 2000  # Reverse proxies commonly allow 4 KB for all of a response's headers.
_NEVER_FORWARDED = ("aborted", "overloaded")
"""A client retries after an overload, but may give up if the model API refuses its whole history."""


class ProxiedCall:
    """It holds no text, since it lasts as long as the answer's stream."""

    def __init__(self, gateway: Gateway, request: web.Request) -> None:
        self._gateway, self._request, self._caller = gateway, request, gateway.access.caller(request)
        self._settings, self._policy = gateway.settings, gateway.policy_for(self._caller)
        self._owner, self._observes = owner_of(request), gateway.settings.mode == "observe"
        self._api, self._in_path = api_of(request)
        self._wants_answer = self._api is not None and not self._in_path.get("count")
        self._outcome, self._reason = "unchanged", ""
        """The outcome is `managed` or `observed` once there is a visit, or else `unchanged` or `refused`."""
        self._model: str | None = None
        self._visit: Visit | None = None
        self._offer: Offer | None = None

    async def answer(self, session: ClientSession) -> web.StreamResponse:
        if self._request.headers.get("upgrade", "").lower() == "websocket":
            raise Problem("no_websocket", "the ctxstream gateway does not forward WebSockets; use HTTP")
        memory = self._gateway.memory
        with self._gateway.metrics.open_call(), ExitStack() as spans:
            # An edited request takes the room in which its body was parsed.
            with Share(memory.bodies) as for_body, Share(memory.parsed) as for_edited:
                upstream, start = await self._ask_model(session, for_body, for_edited, spans)
            if self._wants_answer:
                annotate({"http.response.status_code": upstream.status})
                if upstream.status >= 400:
                    fail(str(upstream.status))
            is_read = self._api is not None and upstream.status == 200
            watch = self._offer.watch if self._offer else None
            # Leaving the block closes an unfinished response, so the model stops when its caller hangs up.
            async with upstream:
                with closing(ModelAnswer(is_read, upstream.content_type, self._learn_from, watch)) as answer:
                    return await relay(self._request, upstream, start, self._added_headers(), answer)

    async def _ask_model(
        self, session: ClientSession, for_body: Share, for_edited: Share, spans: ExitStack
    ) -> tuple[ClientResponse, bytes]:
        """Return the response, and what has been read of it. The bodies are not held beyond this."""
        provider, url = destination(self._request, self._settings.upstreams)
        body = await self._gateway.memory.read_body(self._request, for_body)
        try:
            prepared = await self._prepared(body)
            for_edited.take(0 if prepared is body else len(prepared))
            if self._wants_answer and may_trace(()):
                spans.enter_context(calling_model(provider, self._model, url.host))
            upstream = await forward(session, self._request, url, prepared)
            for _ in range(_MOST_RETRIES):
                if upstream.status not in _MAY_BE_OVERFLOW:
                    break
                with ExitStack() as unless_relayed:
                    unless_relayed.callback(upstream.close)
                    error = await read_start(upstream, _ERROR_BYTES)
                    smaller = await self._smaller(body, error.decode(errors="replace"))
                    if smaller is None or smaller == prepared:
                        unless_relayed.pop_all()
                        return upstream, error
                prepared = smaller  # It takes the other's place in the share.
                upstream = await forward(session, self._request, url, prepared)
            return upstream, b""
        finally:
            self._count()

    async def _prepared(self, body: bytes) -> bytes:
        """Return the request to forward. Raises `Problem` if it cannot be edited, and may not go as it came."""
        if self._api is None and not body:
            self._reason = "no_body"
            return body
        started, why_closed = time.monotonic(), self._policy.why_closed
        # This stands if the caller hangs up meanwhile.
        self._outcome, self._reason = "refused" if why_closed else "unchanged", "disconnected"
        try:
            return await self._built(body)
        except Problem as problem:
            failure = Problem(problem.code, problem.message)  # The traceback would keep the parsed body alive.
        except Exception:
            log.exception("a request could not be managed")
            failure = Problem("internal_error", GATEWAY_FAILED)
        finally:
            if self._api:
                self._gateway.metrics.wait.observe(time.monotonic() - started)
        self._reason = failure.code
        if failure.code in _NEVER_FORWARDED and not self._observes:
            self._outcome = "refused"
            raise failure
        if why_closed:
            code = "unavailable" if failure.code in ("timeout", "unavailable") else "unredacted"
            raise Problem(code, f"{why_closed}, so ctxstream does not forward this as it came: {failure.message}")
        if self._api:
            self._gateway.workers.note_failure(failure, "a request was forwarded unchanged")
        return body

    async def _smaller(self, body: bytes, error: str) -> bytes | None:
        """Return another request, if the model API's error says that the first was too long."""
        if self._outcome == "managed" and self._wants_answer and is_overflow(error):
            self._gateway.metrics.upstream_faults.add("overflow")
            with suppress(Problem):
                return await self._built(body, overflow=self._without_keys(error))
        return None

    async def _built(self, body: bytes, **report: str) -> bytes:
        if self._api is None:
            raise Problem("other_path", "ctxstream does not read requests to this path")
        memory, policy = self._gateway.memory, self._policy
        patience = 0 if self._observes else self._settings.deadline_seconds
        async with memory.room_to_parse(body, patience, by_message=True) as seconds:
            resent = Resent(self._api, body, self._in_path, policy, memory)
            resent.identify(self._request, self._caller, self._owner)
            self._model = resent.model[:_LONGEST_MODEL]
            if resent.offers_history and self._wants_answer:
                self._offer = self._gateway.read_back.offered(self._request, self._caller)
            visit = self._gateway.conversations.arrive(resent)
            if not self._observes:
                body = edited(resent, await self._edits(resent, visit, seconds, report))
            elif not self._send_later(resent, visit, None):
                raise Problem("overloaded", "the turns that are still to be sent fill their share of the memory")
            del resent
        if policy.why_closed:
            # The workers never see most fields. And a field that is given twice must leave as the one that they saw.
            async with memory.room_to_parse(body, seconds):
                body = dumps(await policy.masked(loads(body)))
        self._visit, self._reason = visit, visit.why_decided_here
        self._outcome = "observed" if self._observes else "managed"
        if self._offer:
            self._offer.follow(visit)
        return body

    async def _edits(self, resent: Resent, visit: Visit, seconds: float, report: dict[str, str]) -> Edits:
        conversations = self._gateway.conversations
        edits = None if report else conversations.sure_edits(resent, visit)
        if edits and self._send_later(resent, visit, edits):
            return edits
        # Only the workers know which of the earlier messages a guard has aborted.
        stand_in = None if self._policy.guards else self._gateway.stand_in
        fields = report if self._wants_answer else {"dry_run": True}
        return await conversations.decide(resent, visit, stand_in, seconds, **fields)

    def _send_later(self, resent: Resent, visit: Visit, edits: Edits | None) -> bool:
        """Return False if there is no room to keep the turn."""
        if self._wants_answer:
            share, size = Share(self._gateway.memory.unsent), resent.weight
            if not share.has_room_for(size):
                return False
            share.take(size)
            self._gateway.conversations.send_later(resent, visit, edits, self._settings.deadline_seconds, share)
        return True

    def _count(self) -> None:
        metrics, visit, outcome = self._gateway.metrics, self._visit, self._outcome
        if self._api and self._wants_answer:
            metrics.calls.add(self._api.target, outcome, self._reason)
            if visit:
                visit.when_answered(lambda: metrics.sized(outcome, visit.tokens))

    def _added_headers(self) -> dict[str, str]:
        headers: dict[str, object] = {"x-ctxstream-outcome": self._outcome, "x-ctxstream-reason": self._reason}
        if visit := self._visit:
            tokens = visit.tokens or visit.estimate
            headers |= {
                SESSION_HEADER: visit.session_id,
                "x-ctxstream-tokens-before": str(tokens.history),
                "x-ctxstream-tokens-after": str(tokens.context),
                "x-ctxstream-warnings": not self._observes and _as_header(visit.warnings),
            }
        return {name: str(value) for name, value in headers.items() if value}

    def _learn_from(self, answer: ModelAnswer) -> None:
        """Tell the span and the session what the model API made of the request, without waiting."""
        if counted := read_usage(answer.usage):
            whole, cached = counted.input_tokens, counted.cache_read or 0
            annotate({"gen_ai.usage.input_tokens": whole, "gen_ai.usage.cache_read.input_tokens": cached})
        if answer.broke_off or answer.error:
            fail("broken_answer" if answer.broke_off else "model_error")
        if answer.broke_off:
            self._gateway.metrics.upstream_faults.add("broken_answer")
        if self._visit is None or not self._wants_answer:
            return
        conversations, seconds = self._gateway.conversations, self._settings.deadline_seconds
        if answer.error and not self._observes and is_overflow(answer.error):
            # It is too late to try again, but the caller may.
            conversations.report_overflow(self._visit, self._without_keys(answer.error), seconds)
        elif counted:
            usage = answer.usage | ({"uncompacted": True} if self._observes else {})
            conversations.report_usage(self._visit, usage, counted.input_tokens, seconds)

    def _without_keys(self, error: str) -> str:
        for key in keys_in(self._request):
            error = error.replace(key.split()[-1], "[key]") if len(key) > len("Bearer none") else error
        return error[:_LONGEST_ERROR]


def _as_header(warnings: Sequence[str]) -> str:
    """Percent-encode them, since one may hold a file's name. Losses to the budget come first, to be sure of room."""
    listed: list[str] = []
    room = _LONGEST_WARNINGS
    for warning in sorted(warnings, key=lambda one: "beyond" not in one and "summarized" not in one):
        if len(item := quote(warning, safe=" :#,'", errors="replace")) <= room:
            listed.append(item)
            room -= len(item) + 2
    unlisted = len(warnings) - len(listed)
    return "; ".join([*listed, f"{unlisted} more"] if unlisted else listed)
