"""Call one LLM over HTTP, with the request and the answer in the format of its API."""

import asyncio
import os
import re
from typing import Any, NamedTuple

import httpx

from ctxstream.processors import ConfigError
from ctxstream.processors.messages.json_text import JsonError, dumps, loads
from ctxstream.streams.config.service import EndpointConfig, SummarizerConfig
from ctxstream.streams.observability.tracing import annotate, calling_model, fail
from ctxstream.streams.summarizer.failure import ModelCallFailed, Reason, classify
from ctxstream.streams.summarizer.prompt import Prompt
from ctxstream.streams.system.http_client import new_http_client

_NATURAL_ENDS = {"", "stop", "completed", "end_turn", "stop_sequence", "eos", "eos_token"}
_REFUSALS = {"content_filter", "refusal", "safety", "tool_calls", "function_call", "tool_use"}

_MAX_RESPONSE_BYTES = 8 * 2**20
_SHORTEST_SECRET = 8  # Local servers take any key, and masking "x" would ruin a summary.
_LEAST_THINKING_BUDGET = 1024
_MEANINGS = {
    Reason.AUTH: "refused the key",
    Reason.QUOTA: "says that the account is out of credit",
    Reason.RATE_LIMITED: "is limiting the rate of calls",
    Reason.UNAVAILABLE: "is not available",
    Reason.TIMEOUT: "is too slow",
    Reason.BAD_RESPONSE: "cannot be understood",
}


class Completion(NamedTuple):
    """In an LLM's answer, `flaw` is what the API reports as wrong. A count that it does not give is None."""

    text: str
    flaw: Reason | None
    input_tokens: int | None
    output_tokens: int | None


class Endpoint:
    """An endpoint is one LLM's URL and key. If either is bad, a `ConfigError` names the section `place`."""

    def __init__(self, config: EndpointConfig, client: httpx.AsyncClient, place: str) -> None:
        self._config, self._client = config, client
        default_url, route, self._read = _APIS[config.api]
        self._key = _read_key(config.api_key_env, place)
        try:
            base = httpx.URL(config.base_url or default_url)
        except httpx.InvalidURL:
            raise ConfigError(f"{place}.base_url: not a valid URL") from None
        path = base.path.rstrip("/").removesuffix(route)
        path = path.removesuffix("/v1") if route.startswith("/v1/") else path
        self._url = base.copy_with(path=path + route)
        self.address = str(self._url.copy_with(query=None, fragment=None))
        """This is the URL without its query, where some services take a key."""

    async def call(self, body: dict[str, Any], seconds: float) -> tuple[Completion, Any]:
        """Make one call, in at most `seconds`. Returns the answer, and its whole body. Raises `ModelCallFailed`."""
        try:
            async with asyncio.timeout(seconds):
                response, answer = await self._post(dumps(body))
        except TimeoutError:
            raise ModelCallFailed(Reason.TIMEOUT, f"no answer in {seconds:.3g} s", retry=True) from None
        except httpx.HTTPError as error:
            said = self._mask(str(error))
            raise ModelCallFailed(Reason.UNAVAILABLE, type(error).__name__, retry=True, said=said) from None
        if not response.is_success or (isinstance(answer, dict) and answer.get("error")):
            failure = classify(response.status_code, response.headers, answer)
            failure.said = self._mask(failure.said)
            raise failure
        try:
            completion = self._read(answer)
        except (LookupError, TypeError, AttributeError):
            raise ModelCallFailed(Reason.BAD_RESPONSE, f"the answer is not in the {self._config.api} format") from None
        return completion._replace(text=self._mask(completion.text)), answer

    async def complete(self, config: SummarizerConfig, prompt: Prompt, cap: int, seconds: float) -> Completion:
        """Send a summarizer's prompt, allowing `cap` output tokens and `seconds` of time. Raises `ModelCallFailed`."""
        with calling_model(config.api.removesuffix("_responses"), config.model, self._url.host):
            completion, _ = await self.call(_summary_body(config, prompt, cap), seconds)
            annotate({"gen_ai.usage.input_tokens": completion.input_tokens})
            annotate({"gen_ai.usage.output_tokens": completion.output_tokens})
            if completion.flaw:
                fail(completion.flaw.value)
        return completion

    def explain(self, failure: ModelCallFailed) -> str:
        """Describe a failed call in one line for a terminal. It quotes the server, so it is not for a log."""
        line = f"{self.address} {_MEANINGS.get(failure.reason, 'rejected the call')} ({failure.detail})"
        if failure.said and failure.reason is not Reason.AUTH:  # Model APIs quote part of a wrong key.
            line += ": " + "".join(letter if letter.isprintable() else " " for letter in failure.said[:200])
        return line

    async def _post(self, content: bytes) -> tuple[httpx.Response, Any]:
        headers = {"content-type": "application/json", **self._api_headers()}
        data = bytearray()
        async with self._client.stream("POST", self._url, content=content, headers=headers) as response:
            async for chunk in response.aiter_bytes():
                data += chunk
                if len(data) > _MAX_RESPONSE_BYTES:
                    raise ModelCallFailed(Reason.BAD_RESPONSE, f"the answer is over {_MAX_RESPONSE_BYTES} bytes")
        try:
            return response, loads(bytes(data))
        except JsonError:
            return response, data[:2000].decode(errors="replace")

    def _api_headers(self) -> dict[str, str]:
        if self._config.api == "anthropic":
            return {"anthropic-version": "2023-06-01"} | ({"x-api-key": self._key} if self._key else {})
        if not self._key:
            return {}
        # Azure's older routes take only Entra tokens, which are JWTs, as Bearer.
        is_azure = re.search(r"/openai/(deployments/|responses$)", self._url.path) and not self._key.startswith("eyJ")
        return {"api-key": self._key} if is_azure else {"authorization": f"Bearer {self._key}"}

    def _mask(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key and len(self._key) >= _SHORTEST_SECRET else text


async def check_summarizer(config: SummarizerConfig, place: str) -> None:
    """Try the endpoint with a call of a few tokens. Raises `ConfigError` if that fails."""
    async with new_http_client() as client:
        endpoint, prompt = Endpoint(config, client, place), Prompt("Be brief.", "Say OK.")
        try:
            await endpoint.complete(config, prompt, cap=16, seconds=config.timeout_seconds or 20)
        except ModelCallFailed as failure:
            raise ConfigError(f"{place}: {endpoint.explain(failure)}") from None


def _read_key(variable: str | None, place: str) -> str | None:
    if variable is None:
        return None
    if not (key := os.environ.get(variable, "").strip()):
        # A name in another style may be a key, pasted here by mistake.
        shown = f"the environment variable {variable}" if variable.isupper() else "the variable that it names"
        raise ConfigError(f"{place}.api_key_env: {shown} is not set")
    if not re.fullmatch(r"[!-~]+", key):
        raise ConfigError(f"{place}.api_key_env: the key in {variable} holds spaces or characters that are not ASCII")
    return key


def _summary_body(config: SummarizerConfig, prompt: Prompt, cap: int) -> dict[str, Any]:
    body: dict[str, Any] = config.request_params | {"model": config.model}
    if config.thinking_budget >= cap:  # Anthropic refuses a thinking budget that is not below the cap.
        thinking = body.pop("thinking")
        if cap // 2 >= _LEAST_THINKING_BUDGET:
            body["thinking"] = thinking | {"budget_tokens": cap // 2}
    instructions, material = prompt
    question = {"role": "user", "content": material}
    if config.api == "anthropic":
        return body | {"system": instructions, "messages": [question], "max_tokens": cap}
    if config.api == "openai":
        system = {"role": "system", "content": instructions}
        return body | {"messages": [system, question], config.max_tokens_field: cap}
    # Unless told otherwise, OpenAI would keep the conversation, out of the reach of `forget`.
    return {"store": False} | body | {"instructions": instructions, "input": material, "max_output_tokens": cap}


def _read_chat(body: Any) -> Completion:
    choice = body["choices"][0]
    message = choice["message"]
    declined = message.get("refusal") or message.get("tool_calls") or message.get("function_call")
    flaw = Reason.REFUSED if declined else _flaw_of(choice.get("finish_reason"))
    text = _text_of(message.get("content"))
    return Completion(text, flaw, _count(body, "prompt_tokens"), _count(body, "completion_tokens"))


def _read_responses(body: Any) -> Completion:
    parts = [part for item in body["output"] if item["type"] == "message" for part in item["content"]]
    text = "".join(part["text"] for part in parts if part["type"] == "output_text")
    declined = any(one["type"] == "refusal" or one["type"].endswith("_call") for one in (*body["output"], *parts))
    ending = (body.get("incomplete_details") or {}).get("reason") or body.get("status")
    flaw = Reason.REFUSED if declined else _flaw_of(ending)
    return Completion(text, flaw, _count(body, "input_tokens"), _count(body, "output_tokens"))


def _read_anthropic(body: Any) -> Completion:
    text, flaw = _text_of(body["content"]), _flaw_of(body.get("stop_reason"))
    input_tokens = _count(body, "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    return Completion(text, flaw, input_tokens, _count(body, "output_tokens"))


_APIS = {
    "openai": ("https://api.openai.com/v1", "/chat/completions", _read_chat),
    "openai_responses": ("https://api.openai.com/v1", "/responses", _read_responses),
    "anthropic": ("https://api.anthropic.com", "/v1/messages", _read_anthropic),
}
"""Each API has a default URL, a route and a reader, which raises what Python does on a body of another shape."""


def _text_of(content: Any) -> str:
    """Only text parts count, since reasoning must never stand in for the summary."""
    if content is None or isinstance(content, str):
        return content or ""
    return "".join(part["text"] for part in content if part.get("type") == "text")


def _flaw_of(finish: Any) -> Reason | None:
    if (finish := (finish or "").lower()) in _NATURAL_ENDS:
        return None
    return Reason.REFUSED if finish in _REFUSALS else Reason.CUT_OFF


def _count(body: Any, *names: str) -> int | None:
    usage = body.get("usage")
    counts = [usage.get(name) for name in names] if isinstance(usage, dict) else []
    return sum(count for count in counts if isinstance(count, int) and count > 0) or None
