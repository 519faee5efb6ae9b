"""One HTTP call to one LLM."""

import asyncio
import os
import re
from typing import Any

import httpx
import orjson

from ctxstream.processors.errors import ConfigError
from ctxstream.streams.config.summarizer import SummarizerConfig
from ctxstream.streams.summarizer.apis import APIS, Completion
from ctxstream.streams.summarizer.failure import NoSummary, Reason
from ctxstream.streams.summarizer.http_errors import classify
from ctxstream.streams.summarizer.prompt import Prompt

_MAX_RESPONSE_BYTES = 8 * 2**20
_SHORTEST_SECRET = 8  # Local servers take any key, and masking "x" would ruin a summary.


def new_http_client() -> httpx.AsyncClient:
    """Redirects are not followed, so a key goes only where it was configured to go."""
    return httpx.AsyncClient(timeout=httpx.Timeout(None, connect=10), limits=httpx.Limits(max_connections=None))


class Endpoint:
    def __init__(self, config: SummarizerConfig, client: httpx.AsyncClient, place: str = "summarizer") -> None:
        """Raises `ConfigError`, naming `place`, if the key or the URL is unusable."""
        self._config, self._client = config, client
        self._api = APIS[config.api]
        self._key = _read_key(config.api_key_env, place)
        try:
            base = httpx.URL(config.base_url or self._api.default_url)
        except httpx.InvalidURL:
            raise ConfigError(f"{place}.base_url: not a valid URL") from None
        self._url = base.copy_with(path=self._api.path(base.path.rstrip("/")))
        self.address = str(self._url.copy_with(query=None, fragment=None))
        """Fit to show: some services take a key in the query."""

    async def complete(self, prompt: Prompt, cap: int, seconds: float) -> Completion:
        """Raises `NoSummary`."""
        body = self._config.request_params | self._api.body(self._config, prompt, cap)
        try:
            async with asyncio.timeout(seconds):
                response, answer = await self._post(orjson.dumps(body))
        except TimeoutError:
            raise NoSummary(Reason.TIMEOUT, f"no answer in {seconds:.3g} s", retry=True) from None
        except httpx.HTTPError as error:
            raise NoSummary(Reason.UNAVAILABLE, type(error).__name__, retry=True, said=self._mask(str(error))) from None
        if not response.is_success or (isinstance(answer, dict) and answer.get("error")):
            failure = classify(response.status_code, response.headers, answer)
            failure.said = self._mask(failure.said)
            raise failure
        try:
            completion = self._api.read(answer)
        except (LookupError, TypeError, AttributeError):
            raise NoSummary(Reason.BAD_RESPONSE, f"the answer is not in the {self._config.api} format") from None
        return completion._replace(text=self._mask(completion.text))

    async def _post(self, content: bytes) -> tuple[httpx.Response, Any]:
        headers = {"content-type": "application/json", **self._api.headers(self._key)}
        data = bytearray()
        async with self._client.stream("POST", self._url, content=content, headers=headers) as response:
            async for chunk in response.aiter_bytes():
                data += chunk
                if len(data) > _MAX_RESPONSE_BYTES:
                    raise NoSummary(Reason.BAD_RESPONSE, f"the answer is over {_MAX_RESPONSE_BYTES} bytes")
        try:
            return response, orjson.loads(data)
        except orjson.JSONDecodeError:
            return response, data[:2000].decode(errors="replace")

    def _mask(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key and len(self._key) >= _SHORTEST_SECRET else text


def _read_key(variable: str | None, place: str) -> str | None:
    if variable is None:
        return None
    key = os.environ.get(variable, "").strip()
    if not key:
        # A name in another style may be a key, pasted here by mistake.
        shown = f"the environment variable {variable}" if variable.isupper() else "the variable that it names"
        raise ConfigError(f"{place}.api_key_env: {shown} is not set")
    if not re.fullmatch(r"[!-~]+", key):
        raise ConfigError(f"{place}.api_key_env: the key in {variable} holds spaces or characters that are not ASCII")
    return key
