"""OAUTHBEARER tokens for aiokafka, which asks for one at every new connection.

It never logs in again on an open connection. The broker closes that when its token expires, and aiokafka's retry
opens a new one. So surviving expiry takes only a fresh token at that moment.
"""

import logging
import time

from aiokafka.abc import AbstractTokenProvider

from ctxstream.streams.config.sasl import SaslConfig
from ctxstream.streams.kafka.token_sources import NoToken, Token, token_source

log = logging.getLogger(__name__)

_MAX_REUSE_SECONDS = 300
"""So that a token which the broker has stopped accepting is soon replaced."""
_RETRY_SECONDS = 1


class TokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    """Reuses a token for half its life. It holds no lock, so any thread, event loop or forked child may use it."""

    def __init__(self, sasl: SaslConfig) -> None:
        self.sasl = sasl
        self._fetch = token_source(sasl)
        self._token = Token("")
        self._failure: NoToken | None = None
        self._renew_at = 0.0

    async def token(self) -> str:
        """While its source is failing, the last token serves until it expires. After that this raises `NoToken`."""
        if time.time() >= self._renew_at:
            await self._renew()
        if self._failure and time.time() >= self._token.expires_at:
            raise NoToken(self._failure.cause, self._failure.refused)
        return self._token.value

    def extensions(self) -> dict[str, str]:
        """What is sent beside the token."""
        return self.sasl.extensions

    async def _renew(self) -> None:
        try:
            self._token, self._failure = await self._fetch(), None
        except NoToken as failure:
            if self._token.value and not self._failure:  # At the start, the caller reports it.
                log.warning("cannot renew the token for Kafka: %s", failure.cause)
            self._failure, self._renew_at = failure, time.time() + _RETRY_SECONDS
        else:
            now = time.time()
            self._renew_at = now + min((self._token.expires_at - now) / 2, _MAX_REUSE_SECONDS)


_providers: list[TokenProvider] = []


def token_provider(sasl: SaslConfig) -> TokenProvider:
    """The one provider that all of this process's connections with this login share."""
    for provider in _providers:
        if provider.sasl == sasl:
            return provider
    _providers.append(provider := TokenProvider(sasl))
    del _providers[:-16]
    return provider
