"""One call through the proxy: what is forwarded in its place, and what its session learns from the answer."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import quote

from aiohttp import web

from ctxstream.gateway.access import Problem, owner_of
from ctxstream.gateway.apis import APIS, ModelApi
from ctxstream.gateway.conversations import Visit
from ctxstream.gateway.destination import keys_in
from ctxstream.gateway.editing import edited
from ctxstream.gateway.read_back import Offer
from ctxstream.gateway.resent import SESSION_HEADER, CallReader, Resent
from ctxstream.gateway.state import Gateway
from ctxstream.gateway.tracing import annotate_answer
from ctxstream.gateway.upstream import ModelAnswer
from ctxstream.processors.messages.json_text import dumps, loads
from ctxstream.processors.tokens.calibration import is_overflow, read_usage
from ctxstream.streams.records.reply import Edits

log = logging.getLogger(__name__)

_LONGEST_ERROR, _LONGEST_MODEL = 10_000, 256
_LONGEST_WARNINGS = 2000  # Reverse proxies commonly allow 4 KB for all of a response's headers.
_NO_BODY = "no_body"
_NEVER_FORWARDED = ("aborted", "overloaded")
"""A client retries after an overload, but may give up if the model API refuses its whole history."""
_BYTES_PER_TURN, _BYTES_PER_MESSAGE = 8192, 200


class ProxiedCall:
    """It holds no text, since it lasts as long as the answer's stream."""

    def __init__(self, gateway: Gateway, request: web.Request) -> None:
        self._gateway, self._request, self._caller = gateway, request, gateway.access.caller(request)
        self._settings, self._policy = gateway.settings, gateway.policy_for(self._caller)
        self._owner = owner_of(request)
        self.api, self._in_path = _api_of(request)
        self.only_counts = bool(self._in_path.get("count"))
        self.model: str | None = None
        """It is None until the body has been read."""
        self._reason = "disconnected"
        """Why the call is forwarded unchanged, if it is."""
        self._visit: Visit | None = None
        self.offer: Offer | None = None
        """It is set if the request offers `read_history`."""

    @property
    def outcome(self) -> str:
        """`managed`, `observed`, `unchanged` or `refused`."""
        if self._visit:
            return "managed" if self._settings.mode == "manage" else "observed"
        is_refused = self._reason in _NEVER_FORWARDED and self._settings.mode == "manage"
        return "refused" if is_refused or (self._policy.why_closed and self._reason != _NO_BODY) else "unchanged"

    @property
    def headers(self) -> dict[str, str]:
        """The headers that the gateway adds to the response."""
        if (visit := self._visit) is None:
            return {"x-ctxstream-outcome": self.outcome, "x-ctxstream-reason": self._reason}
        tokens = visit.tokens or visit.estimate
        headers = {
            "x-ctxstream-outcome": self.outcome,
            "x-ctxstream-reason": visit.why_decided_here,
            SESSION_HEADER: visit.session_id,
            "x-ctxstream-tokens-before": str(tokens.history),
            "x-ctxstream-tokens-after": str(tokens.context),
            "x-ctxstream-warnings": self.outcome == "managed" and _as_header(visit.warnings),
        }
        return {name: str(value) for name, value in headers.items() if value}

    async def prepare(self, body: bytes) -> bytes:
        """Return the request to forward. Raises `Problem` if it cannot be edited, and may not go as it came."""
        started = time.monotonic()
        if self.api is None and not body:
            self._reason = _NO_BODY
            return body
        try:
            return await self._built(body)
        except Problem as problem:
            failure = Problem(problem.code, problem.message)  # The traceback would keep the parsed body alive.
        except Exception:
            log.exception("a request could not be managed")
            failure = Problem("internal_error", "the ctxstream gateway failed; its log has the stack")
        finally:
            if self.api:
                self._gateway.metrics.wait.observe(time.monotonic() - started)
        self._reason = failure.code
        if self.outcome == "refused":
            raise self._refusal(failure)
        if self.api:
            self._gateway.workers.note_failure(failure, "a request was forwarded unchanged")
        return body

    async def smaller(self, body: bytes, error: bytes) -> bytes | None:
        """Return another request, if the model API's error says that the first was too long."""
        text = error.decode(errors="replace")
        if self.outcome != "managed" or self.only_counts or not is_overflow(text):
            return None
        self._gateway.metrics.upstream_faults.add("overflow")
        with suppress(Problem):
            return await self._built(body, overflow=self._without_keys(text))
        return None

    def count(self) -> None:
        """Add the call to the metrics, unless it asks for no answer. Do this once."""
        if self.api is None or self.only_counts:
            return
        metrics, visit, outcome = self._gateway.metrics, self._visit, self.outcome
        metrics.calls.add(self.api.target, outcome, visit.why_decided_here if visit else self._reason)
        if visit:
            visit.when_answered(lambda: metrics.sized(outcome, visit.tokens))

    def learn_from(self, answer: ModelAnswer) -> None:
        """Tell the session what the model API made of its request, without waiting."""
        annotate_answer(answer)
        if answer.broke_off:
            self._gateway.metrics.upstream_faults.add("broken_answer")
        if self._visit is None or self.only_counts:
            return
        conversations, seconds = self._gateway.conversations, self._settings.deadline_seconds
        if self.outcome == "managed" and is_overflow(answer.error):
            # It is too late to try again, but the caller may.
            conversations.report_overflow(self._visit, self._without_keys(answer.error), seconds)
        elif counted := read_usage(answer.usage):
            usage = answer.usage | ({"uncompacted": True} if self.outcome == "observed" else {})
            conversations.report_usage(self._visit, usage, counted.input_tokens, seconds)

    async def _built(self, body: bytes, **report: str) -> bytes:
        if self.api is None:
            raise Problem("other_path", "ctxstream does not read requests to this path")
        memory, policy, observes = self._gateway.memory, self._policy, self._settings.mode == "observe"
        patience = 0 if observes else self._settings.deadline_seconds
        async with memory.room_to_parse(body, patience, by_message=True) as seconds:
            resent = CallReader(self.api, policy, memory).read(
                body, self._request, self._caller, self._owner, self._in_path
            )
            self.model = resent.model[:_LONGEST_MODEL]
            if resent.offers_history and not self.only_counts:
                self.offer = self._gateway.read_back.offered(self._request, self._caller)
            visit = self._gateway.conversations.arrive(resent, policy)
            if not observes:
                body = edited(resent, await self._edits(resent, visit, seconds, report), policy.marks_cache) or body
            elif not self._send_later(resent, visit, None):
                raise Problem("overloaded", "the turns that are still to be sent fill their share of the memory")
            del resent
        if policy.why_closed:
            # The workers never see most fields. And a field that is given twice must leave as the one that they saw.
            async with memory.room_to_parse(body, seconds):
                body = dumps(await policy.masked(loads(body)))
        self._visit = visit
        if self.offer:
            self.offer.follow(visit)
        return body

    async def _edits(self, resent: Resent, visit: Visit, seconds: float, report: dict[str, str]) -> Edits:
        conversations = self._gateway.conversations
        edits = None if report else conversations.sure_edits(resent, visit, self._policy)
        if edits and self._send_later(resent, visit, edits):
            return edits
        fields = {**report, "dry_run": True} if self.only_counts else report
        # Only the workers know which of the earlier messages a guard has aborted.
        stand_in = None if self._policy.guards else self._gateway.stand_in
        return await conversations.decide(resent, visit, stand_in, seconds, **fields)

    def _send_later(self, resent: Resent, visit: Visit, edits: Edits | None) -> bool:
        """Return False if there is no room to keep the turn."""
        if self.only_counts:
            return True
        history = resent.history
        copies = sum(map(len, (*history.settings.values(), *history.system)))
        size = _BYTES_PER_TURN + len(resent.body) + copies + _BYTES_PER_MESSAGE * len(history.ids)
        if share := self._gateway.memory.unsent_share(size):
            self._gateway.conversations.send_later(resent, visit, edits, self._settings.deadline_seconds, share)
        return share is not None

    def _refusal(self, failure: Problem) -> Problem:
        if failure.code in _NEVER_FORWARDED:
            return failure
        code = "unavailable" if failure.code in ("timeout", "unavailable") else "unredacted"
        why = self._policy.why_closed
        return Problem(code, f"{why}, so ctxstream does not forward this as it came: {failure.message}")

    def _without_keys(self, error: str) -> str:
        for key in keys_in(self._request):
            error = error.replace(key.split()[-1], "[key]") if len(key) > len("Bearer none") else error
        return error[:_LONGEST_ERROR]


def _api_of(request: web.Request) -> tuple[ModelApi | None, dict[str, str | None]]:
    for api in APIS if request.method == "POST" else ():
        if path := api.path.fullmatch(request.path.removesuffix("/")):
            return api, path.groupdict()
    return None, {}


def _as_header(warnings: Sequence[str]) -> str:
    """Percent-encode them, since one may hold a file's name. Losses to the budget come first, to be sure of room."""
    listed: list[str] = []
    room = _LONGEST_WARNINGS
    for warning in sorted(warnings, key=lambda one: "beyond" not in one and "summarized" not in one):
        if len(item := quote(warning, safe=" :#,'", errors="replace")) <= room:
            listed.append(item)
            room -= len(item) + 2
    unlisted = len(warnings) - len(listed)
    return "; ".join([*listed, *[f"{unlisted} more"] * bool(unlisted)])
