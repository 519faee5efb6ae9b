"""Get a model's answers to a set of requests, within a cap on spending. A cache makes a second run free."""

import asyncio
import hashlib
import sqlite3
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ctxstream.processors.errors import CtxstreamError
from ctxstream.processors.formats.reading.fields import lookup
from ctxstream.processors.messages.json_text import canonical, decoder, dumps, loads
from ctxstream.processors.messages.message import arguments_text
from ctxstream.processors.settings.known_models import ModelFacts
from ctxstream.replay.probe.cases import BuiltRequest, ProbeAnswer, ToolUse
from ctxstream.streams.config.service import ProbeConfig
from ctxstream.streams.summarizer.endpoint import Endpoint
from ctxstream.streams.summarizer.failure import ModelCallFailed, Reason
from ctxstream.streams.system.tasks import stop_all
from ctxstream.streams.system.terminal import counted, dollars, note, progress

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


def body_of(request: BuiltRequest, probe: ProbeConfig, suffix: str = "") -> Body:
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


def open_cache(directory: Path) -> sqlite3.Connection:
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


class Asker:
    """This asks one model. `spent` counts its `calls`, `cached` answers, `input_tokens` and `output_tokens`."""

    def __init__(self, probe: ProbeConfig, model: ModelFacts, endpoint: Endpoint, cache: sqlite3.Connection) -> None:
        self.spent = Counter(calls=0, cached=0, input_tokens=0, output_tokens=0)
        self.endpoint, self._probe, self._model, self._cache = endpoint, probe, model, cache
        self._committed = 0
        """These tokens were spent, or may be by the calls under way."""

    async def ask(self, bodies: Sequence[Body]) -> list[ProbeAnswer | ModelCallFailed]:
        """Say what it will cost, and then get each body's answer or its rejection. Equal requests are sent once."""
        keys = [hashlib.sha256(canonical([self.endpoint.address, body.fields])).digest() for body in bodies]
        known: dict[bytes, ProbeAnswer | ModelCallFailed] = {}
        for key in keys:
            if row := self._cache.execute("SELECT answer FROM answers WHERE key = ?", (key,)).fetchone():
                known[key] = loads(row[0], _read_answer)
        missing = {key: body for key, body in zip(keys, bodies, strict=True) if key not in known}
        self.spent["cached"] = len(known)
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

    def cost(self, input_tokens: int, output_tokens: int) -> float | None:
        """Return dollars at list price, with nothing off for a prompt cache, or None if the prices are not known."""
        if self._model.input_price is None or self._model.output_price is None:
            return None
        return (input_tokens * self._model.input_price + output_tokens * self._model.output_price) / 1e6

    def _announce(self, bodies: Sequence[Body]) -> None:
        if not bodies:
            note(f"Probe: all {counted(self.spent['cached'], 'answer')} came from the cache.")
            return
        sent, allowed = sum(body.input_tokens for body in bodies), sum(body.output_tokens for body in bodies)
        price = "" if (cost := self.cost(sent, allowed)) is None else f", at most {dollars(cost)}"
        note(
            f"Probe: {counted(len(bodies), 'call')} to {self._probe.model} at {self.endpoint.address}, with about "
            f"{sent:,} tokens in and up to {allowed:,} out{price}. Already cached: {self.spent['cached']:,}."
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
                    raise _stopped(self.endpoint.explain(failure)) from None
            attempt += 1

    async def _call(self, body: Body) -> ProbeAnswer:
        # The model may count more tokens than was estimated, so the cap is checked again at each call.
        most = body.input_tokens + body.output_tokens
        if self._committed + most > self._probe.max_total_tokens:
            raise _stopped(f"the next call could exceed probe.max_total_tokens ({self._probe.max_total_tokens:,})")
        self._committed += most
        try:
            completion, whole = await self.endpoint.call(body.fields, self._probe.timeout_seconds)
        except ModelCallFailed as failure:
            self._committed -= 0 if failure.reason is Reason.TIMEOUT else most  # That one may still be billed.
            raise
        used_in, used_out = completion.input_tokens or body.input_tokens, completion.output_tokens or body.output_tokens
        self._committed += used_in + used_out - most
        self.spent.update(calls=1, input_tokens=used_in, output_tokens=used_out)
        try:
            return ProbeAnswer(completion.text, _calls_in(whole, self._probe.api), completion.flaw is Reason.CUT_OFF)
        except (LookupError, TypeError, AttributeError):
            raise ModelCallFailed(Reason.BAD_RESPONSE, f"a tool call is not in the {self._probe.api} format") from None


def _calls_in(body: Any, api: str) -> tuple[ToolUse, ...]:
    """Raises `LookupError`, `TypeError` or `AttributeError` for a body of another shape."""
    if api == "anthropic":
        calls = [(part["name"], part.get("input")) for part in body["content"] if part["type"] == "tool_use"]
    elif api == "openai_responses":
        calls = [(item["name"], item.get("arguments")) for item in body["output"] if item["type"] == "function_call"]
    else:
        functions = [call["function"] for call in body["choices"][0]["message"].get("tool_calls") or ()]
        calls = [(function["name"], function.get("arguments")) for function in functions]
    return tuple(ToolUse(str(name), arguments_text(arguments)) for name, arguments in calls)


def _stopped(cause: str) -> CtxstreamError:
    return CtxstreamError(f"the probe stopped, with its answers so far cached: {cause}")
