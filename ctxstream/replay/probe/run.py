"""Ask the model about a sample, within a cap on spending. A cache makes a second run free."""

import asyncio
import hashlib
import sqlite3
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from ctxstream.processors import CannotFit, ConfigError, CtxstreamError, Memory, RenderCache
from ctxstream.processors.formats.reading import read_new
from ctxstream.processors.formats.reading.fields import Unreadable, lookup
from ctxstream.processors.messages.json_text import canonical, decoder, dumps, loads
from ctxstream.processors.messages.sdk_objects import message_in
from ctxstream.processors.settings.known_models import call_price
from ctxstream.processors.settings.models import input_budget, model_facts
from ctxstream.replay.probe.cases import SIDES, BuiltRequest, Case, Judged, ProbeAnswer, Sample, ToolUse, is_compacted
from ctxstream.replay.probe.marks import marks_of, means, totals
from ctxstream.streams.config import Configuration
from ctxstream.streams.config.service import ProbeConfig, user_cache
from ctxstream.streams.summarizer.endpoint import Endpoint
from ctxstream.streams.summarizer.failure import ModelCallFailed, Reason
from ctxstream.streams.system.http_client import new_http_client
from ctxstream.streams.system.tasks import stop_all
from ctxstream.streams.system.terminal import counted, dollars, note, progress

_UNLIMITED = {"max_context_tokens": 2**31, "context_compression_threshold": 1, "max_turns": None, "history_count": None}
_KEPT_SECONDS = 30 * 24 * 3600
_NOT_SENT = {
    *("extra_body", "extra_headers", "extra_query", "timeout", "betas"),  # Arguments of the SDKs, and not of the APIs.
    *("stream", "stream_options", "background", "n", "max_tokens", "max_completion_tokens", "max_output_tokens"),
    *("store", "conversation", "previous_response_id", "container", "mcp_servers"),  # They act beyond the one call.
}
_FAULTS_OF_THE_REQUEST = (Reason.OVERFLOW, Reason.BAD_REQUEST)
_LONGEST_WAIT = 60
_CAP_FIELDS = {"anthropic": "max_tokens", "openai_responses": "max_output_tokens"}
_read_answer = decoder(ProbeAnswer)


class Body(NamedTuple):
    """`fields` are posted, and the call should take no more tokens than these."""

    fields: dict[str, Any]
    input_tokens: int
    output_tokens: int


@asynccontextmanager
async def open_probe(config: Configuration) -> AsyncIterator["Probe"]:
    """Open it before the replay, so that a missing section or key is reported at once. It calls nothing yet."""
    if (probe := config.service.probe) is None:
        raise ConfigError("--probe needs a [probe] section that names the model to ask")
    async with new_http_client() as client:
        endpoint, data_dir = Endpoint(probe, client, "probe"), config.service.data_dir
        with closing(_open_cache(data_dir.expanduser() if data_dir else user_cache() / "probe")) as cache:
            yield Probe(config, probe, endpoint, cache)


class Probe:
    def __init__(self, config: Configuration, probe: ProbeConfig, endpoint: Endpoint, cache: sqlite3.Connection):
        self._config, self._probe, self._endpoint, self._cache = config, probe, endpoint, cache
        own = {"model": probe.model, "max_output_tokens": probe.max_output_tokens, "request_params": {}}
        settings = config.settings().model_copy(update=_UNLIMITED | own)
        self._model, self._window = model_facts(settings), input_budget(settings, probe.context_window)
        self._spent = Counter(calls=0, cached=0, input_tokens=0, output_tokens=0)
        self._is_priced = None not in (self._model.input_price, self._model.output_price)
        self._dollars = 0.0
        """This is the list price of the calls so far, with nothing off for a prompt cache."""
        self._committed = 0
        """These tokens were spent, or may be by the calls under way."""

    async def run(self, sample: Sample, summary: dict[str, Any]) -> list[Judged]:
        """Add the scores and notes to `summary`, and return the answers for the report."""
        notes = [f"The probe leaves out {kind}." for kind in sorted(sample.left_out)]
        if not (cases := sample.cases):
            cause = "--probe found no compacted request that a recorded tool call or a question of `qa` can judge."
            raise CtxstreamError(" ".join([cause, *notes]))
        bodies = [await self._bodies(case) for case in cases]
        replies = iter(await self._ask([body for sides in bodies for body in sides.values()]))
        judged, rejections = [], []
        for case, sides in zip(cases, bodies, strict=True):
            answers = {}
            for side, reply in zip(sides, replies, strict=False):
                if isinstance(reply, ProbeAnswer):
                    answers[side] = reply
                elif side != "whole" or reply.reason is not Reason.OVERFLOW:
                    rejections.append(self._endpoint.explain(reply))
            if sides.keys() - answers.keys() <= {"whole"}:
                judged.append(Judged(case, answers, {side: marks_of(case, one) for side, one in answers.items()}))
        if not judged:
            raise CtxstreamError(f"the probe got no request answered for every side: {rejections[0]}")
        marks = [each.marks for each in judged]
        for side in marks[0].keys() - {"whole"}:
            summary[side] |= means(marks, side)
        cost = round(self._dollars, 9) if self._is_priced else None
        summary["probe"] = {"model": self._probe.model, **totals(marks), **self._spent, "dollars": cost}
        if len(cases) < sample.size:
            notes.append(f"The traffic has only {counted(len(cases), 'request')} that the probe can judge.")
        if rejections:
            scored = f"the probe scores {len(judged):,} turns of {len(cases):,}. The first: {rejections[0]}"
            notes.append(f"The endpoint rejected {counted(len(rejections), 'request')}, and {scored}")
        if cut := sum(answer.cut_off for each in judged for answer in each.answers.values()):
            notes.append(f"Answers that stopped at probe.max_output_tokens, and were scored as they stood: {cut:,}.")
        summary["notes"] += notes
        return judged

    async def _bodies(self, case: Case) -> dict[str, Body]:
        """The whole history is masked but not compacted. It is sent only if it fits this model and the session's."""
        requests = dict(zip(SIDES, case.requests, strict=False))
        if case.history_tokens <= self._window:
            state = case.state._replace(settings=case.state.settings.model_copy(update=_UNLIMITED))
            with suppress(CannotFit):
                whole = await self._config.engines[state.settings.pipeline].run(state, Memory(), RenderCache())
                if not is_compacted(whole) and whole.abort_reason is None:
                    requests["whole"] = BuiltRequest(whole.request_json, whole.tokens.context)
        suffix = "" if case.calls else self._probe.question_suffix
        return {side: _body_of(request, self._probe, suffix) for side, request in requests.items()}

    async def _ask(self, bodies: Sequence[Body]) -> list[ProbeAnswer | ModelCallFailed]:
        """Say what it will cost, and then get each body's answer or its rejection. Equal requests are sent once."""
        keys = [hashlib.sha256(canonical([self._endpoint.address, body.fields])).digest() for body in bodies]
        known: dict[bytes, ProbeAnswer | ModelCallFailed] = {}
        for key in keys:
            if row := self._cache.execute("SELECT answer FROM answers WHERE key = ?", (key,)).fetchone():
                known[key] = loads(row[0], _read_answer)
        missing = {key: body for key, body in zip(keys, bodies, strict=True) if key not in known}
        self._spent["cached"] = len(known)
        self._announce(list(missing.values()))
        waiting = iter(missing.items())

        async def work() -> None:
            for key, body in waiting:
                known[key] = answer = await self._answer(body)
                if isinstance(answer, ProbeAnswer):
                    self._cache.execute("REPLACE INTO answers VALUES (?, ?, ?)", (key, time.time(), dumps(answer)))
                advance()

        with progress("answers", len(missing)) as advance:
            workers = [asyncio.create_task(work()) for _ in range(min(self._probe.concurrency, len(missing)))]
            try:
                await asyncio.gather(*workers)
            finally:
                await stop_all(*workers)
        return [known[key] for key in keys]

    def _announce(self, bodies: Sequence[Body]) -> None:
        if not bodies:
            note(f"Probe: all {counted(self._spent['cached'], 'answer')} came from the cache.")
            return
        sent, allowed = sum(body.input_tokens for body in bodies), sum(body.output_tokens for body in bodies)
        cost = sum(call_price(self._model, body.input_tokens, body.output_tokens) or 0 for body in bodies)
        price = f", at most {dollars(cost)}" if self._is_priced else ""
        note(
            f"Probe: {counted(len(bodies), 'call')} to {self._probe.model} at {self._endpoint.address}, with about "
            f"{sent:,} tokens in and up to {allowed:,} out{price}. Already cached: {self._spent['cached']:,}."
        )
        if sent + allowed > self._probe.max_total_tokens:
            raise CtxstreamError(
                f"the probe could take {sent + allowed:,} tokens, and probe.max_total_tokens is "
                f"{self._probe.max_total_tokens:,}, so it sent nothing; raise that, or lower --probe"
            )

    async def _answer(self, body: Body) -> ProbeAnswer | ModelCallFailed:
        attempt = 0
        while True:
            try:
                return await self._call(body)
            except ModelCallFailed as failure:
                if failure.retry and attempt + 1 < self._probe.max_attempts:
                    await asyncio.sleep(min(2**attempt if failure.wait is None else failure.wait, _LONGEST_WAIT))
                elif failure.reason in _FAULTS_OF_THE_REQUEST:
                    return failure
                else:
                    raise _stopped(self._endpoint.explain(failure)) from None
            attempt += 1

    async def _call(self, body: Body) -> ProbeAnswer:
        # The model may count more tokens than was estimated, so the cap is checked again at each call.
        most = body.input_tokens + body.output_tokens
        if self._committed + most > self._probe.max_total_tokens:
            raise _stopped(f"the next call could exceed probe.max_total_tokens ({self._probe.max_total_tokens:,})")
        self._committed += most
        try:
            completion, whole = await self._endpoint.call(body.fields, self._probe.timeout_seconds)
        except ModelCallFailed as failure:
            self._committed -= 0 if failure.reason is Reason.TIMEOUT else most  # That one may still be billed.
            raise
        used_in, used_out = completion.input_tokens or body.input_tokens, completion.output_tokens or body.output_tokens
        self._committed += used_in + used_out - most
        self._spent.update(calls=1, input_tokens=used_in, output_tokens=used_out)
        self._dollars += call_price(self._model, used_in, used_out) or 0
        try:
            return ProbeAnswer(completion.text, _calls_in(whole, self._probe.api), completion.flaw is Reason.CUT_OFF)
        except (LookupError, TypeError, AttributeError, Unreadable):
            raise ModelCallFailed(Reason.BAD_RESPONSE, f"a tool call is not in the {self._probe.api} format") from None


def _body_of(request: BuiltRequest, probe: ProbeConfig, suffix: str = "") -> Body:
    """Adapt the request to the probe's model. `suffix` is added to its last message."""
    built = loads(request.body)
    built |= built.get("extra_body") or {}
    fields = {name: value for name, value in built.items() if name not in _NOT_SENT}
    if probe.api == "openai_responses":
        fields["store"] = False  # Unless told otherwise, OpenAI would keep the conversation.
    fields |= probe.request_params
    if suffix:
        last = fields["input" if probe.api == "openai_responses" else "messages"][-1]
        part = {"type": "input_text" if probe.api == "openai_responses" else "text", "text": suffix}
        last["content"] += f"\n\n{suffix}" if isinstance(last["content"], str) else [part]
    thinking = lookup(fields, "thinking.budget_tokens")  # Anthropic refuses a cap that is not above this.
    cap = probe.max_output_tokens + (thinking if isinstance(thinking, int) else 0)
    cap_field = _CAP_FIELDS.get(probe.api, probe.max_tokens_field)
    return Body(fields | {"model": probe.model, cap_field: cap}, request.tokens, cap)


def _open_cache(directory: Path) -> sqlite3.Connection:
    """The cache keeps answers by a hash of what was asked, and holds no request. Each write is committed at once."""
    file = directory / "probe-v1.sqlite3"
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        file.touch(0o600)
        cache = sqlite3.connect(file, isolation_level=None)
        cache.execute("PRAGMA secure_delete = ON")
        cache.execute("CREATE TABLE IF NOT EXISTS answers (key BLOB PRIMARY KEY, at REAL, answer BLOB)")
        cache.execute("DELETE FROM answers WHERE at < ?", (time.time() - _KEPT_SECONDS,))
    except (OSError, sqlite3.Error) as error:
        cause = getattr(error, "strerror", None) or error
        raise CtxstreamError(f"cannot keep the probe's answers in {file}: {cause}") from None
    return cache


def _calls_in(body: Any, api: str) -> tuple[ToolUse, ...]:
    """Read the answer as a recorded one is read, so that calls of every kind can be compared."""
    fields = body | {"object": "response"} if api == "openai_responses" else message_in(body) | {"role": "assistant"}
    return tuple(ToolUse(str(call.name), call.arguments) for one in read_new(fields, api) for call in one.tool_calls)


def _stopped(cause: str) -> CtxstreamError:
    return CtxstreamError(f"the probe stopped, with its answers so far cached: {cause}")
