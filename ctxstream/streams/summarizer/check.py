"""Trying a summarizer's endpoint, key, model and parameters with one call of a few tokens."""

import time

from ctxstream.processors.errors import ConfigError
from ctxstream.streams.config.summarizer import SummarizerConfig
from ctxstream.streams.summarizer.endpoint import Endpoint, new_http_client
from ctxstream.streams.summarizer.failure import NoSummary, Reason
from ctxstream.streams.summarizer.prompt import Prompt

_OUTPUT_TOKENS = 16
_SECONDS = 20
_MEANINGS = {
    Reason.AUTH: "refused the key",
    Reason.QUOTA: "says that the account is out of credit",
    Reason.RATE_LIMITED: "is limiting the rate of calls",
    Reason.UNAVAILABLE: "is not available",
    Reason.TIMEOUT: "is too slow",
    Reason.BAD_RESPONSE: "cannot be understood",
}


async def check_summarizer(config: SummarizerConfig, place: str = "summarizer") -> str:
    """Returns a line saying what answered, or raises `ConfigError` with one that begins with `place`."""
    # Anthropic refuses a thinking budget that is above the cap.
    params = {name: value for name, value in config.request_params.items() if name != "thinking"}
    async with new_http_client() as client:
        endpoint = Endpoint(config.model_copy(update={"request_params": params}), client, place)
        started = time.monotonic()
        try:
            await endpoint.complete(Prompt("Be brief.", "Say OK."), _OUTPUT_TOKENS, config.timeout_seconds or _SECONDS)
        except NoSummary as failure:
            raise ConfigError(f"{place}: {endpoint.address} {_explain(failure)}") from None
    return f"{config.model} answered at {endpoint.address} in {time.monotonic() - started:.1f} s"


def _explain(failure: NoSummary) -> str:
    line = f"{_MEANINGS.get(failure.reason, 'rejected the call')} ({failure.detail})"
    if failure.said and failure.reason is not Reason.AUTH:  # Providers quote part of a wrong key.
        line += ": " + "".join(letter if letter.isprintable() else " " for letter in failure.said[:200])
    return line
