"""OAUTHBEARER tokens come from an OIDC endpoint, from AWS's signer, or from a function of the user's own.

aiokafka asks for a token at every new connection, and never logs in again on an open one. The broker closes that when
its token expires, and aiokafka's retry opens a new one. So surviving expiry takes only a fresh token at that moment.
"""

import asyncio
import inspect
import logging
import pkgutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote_plus

from aiokafka.abc import AbstractTokenProvider
from aiokafka.errors import KafkaConnectionError

from ctxstream.processors import ConfigError
from ctxstream.streams.config.kafka import SaslConfig

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 10
_WRONG_CREDENTIALS = (400, 401, 403)
_MAX_REUSE_SECONDS = 300
"""With this limit, a token that the broker has stopped accepting is soon replaced."""
_RETRY_SECONDS = 1


class Token(NamedTuple):
    """`expires_at` is in epoch seconds. A token without one is used for one connection only."""

    value: str
    expires_at: float = 0


class NoToken(KafkaConnectionError):  # type: ignore[misc]
    """aiokafka takes it for a failed connection and tries again, where any other error would end its tasks."""

    def __init__(self, cause: str, refused: bool = False) -> None:
        super().__init__(cause)
        self.cause = cause
        self.refused = refused
        """The credentials are wrong, so waiting will not help."""


class TokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    """This reuses a token for half its life. It has no lock, so any thread, event loop or forked child may use it."""

    def __init__(self, sasl: SaslConfig) -> None:
        """This raises `ConfigError` at once for a source of tokens that cannot be loaded."""
        self.sasl = sasl
        if sasl.token_url:
            read_secret(sasl, "client_secret")
            self._fetch = partial(_ask_endpoint, sasl)
        elif sasl.aws_region:
            self._fetch = partial(_call, "AWS's signer", _msk_signer(sasl.aws_region))
        else:
            self._fetch = partial(_call, "kafka.sasl.token_provider", _own_function(sasl.token_provider))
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
    """Return the one provider that all of this process's connections with this login share."""
    for provider in _providers:
        if provider.sasl == sasl:
            return provider
    _providers.append(provider := TokenProvider(sasl))
    del _providers[:-16]
    return provider


def read_secret(sasl: SaslConfig, setting: str) -> str:
    """Return the setting's value, or the text of the file that `<setting>_file` names, without its line end."""
    file: Path | None = getattr(sasl, f"{setting}_file")
    try:
        return file.read_text(encoding="utf-8-sig").rstrip("\r\n") if file else getattr(sasl, setting) or ""
    except (OSError, UnicodeDecodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "not UTF-8 text"
        raise ConfigError(f"kafka.sasl.{setting}_file: cannot read {file}: {reason}") from None


async def _ask_endpoint(sasl: SaslConfig) -> Token:
    """Use the client credentials grant of RFC 6749. The secret's file is read each time, so it may be rotated."""
    import httpx

    from ctxstream.streams.system.http_client import new_http_client

    fields = {"grant_type": "client_credentials", "scope": sasl.scope, "audience": sasl.audience}
    form = {name: text for name, text in fields.items() if text}
    asked_at = time.time()
    try:
        login = quote_plus(sasl.client_id or ""), quote_plus(read_secret(sasl, "client_secret"))
        async with new_http_client() as http:
            response = await http.post(str(sasl.token_url), data=form, auth=login, timeout=_TIMEOUT_SECONDS)
    except (httpx.HTTPError, httpx.InvalidURL, ConfigError) as error:
        raise NoToken(f"cannot ask {sasl.token_url} for a token: {str(error) or type(error).__name__}") from None
    try:
        body = dict(response.json())
    except (ValueError, TypeError):
        body = {}
    if response.is_success and isinstance(token := body.get("access_token"), str):
        lifetime = str(body.get("expires_in"))
        return Token(token, asked_at + int(lifetime) if lifetime.isdecimal() else 0)
    said = ": ".join(str(body[name]) for name in ("error", "error_description") if name in body)[:300]
    cause = f"{sasl.token_url} gave no token to client {sasl.client_id!r} (status {response.status_code})"
    raise NoToken(f"{cause}: {said}" if said else cause, refused=response.status_code in _WRONG_CREDENTIALS)


def _msk_signer(region: str) -> Callable[[], Token]:
    try:
        from aws_msk_iam_sasl_signer import MSKAuthTokenProvider
    except ImportError:
        raise ConfigError(
            "kafka.sasl.aws_region needs the `msk` extra: in a clone of ctxstream, pip install '.[msk]'"
        ) from None

    def sign() -> Token:
        try:
            token, expires_at_ms = MSKAuthTokenProvider.generate_auth_token(region)
        except AttributeError:  # The signer reads the key of credentials that it did not find.
            raise LookupError("the AWS SDK found no credentials") from None
        return Token(token, expires_at_ms / 1000)

    return sign


def _own_function(named: Any) -> Callable[[], Any]:
    try:
        function: Callable[[], Any] = pkgutil.resolve_name(named) if isinstance(named, str) else named
    except Exception as error:
        raise ConfigError(f"kafka.sasl.token_provider: cannot load {named}: {type(error).__name__}: {error}") from None
    if not callable(function):
        raise ConfigError(f"kafka.sasl.token_provider: {named} is not a function")
    return function


async def _call(name: str, function: Callable[[], Any]) -> Token:
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            result = await asyncio.to_thread(function)  # A plain function may wait for the network.
            result = await result if inspect.isawaitable(result) else result
    except Exception as error:
        raise NoToken(f"{name} gave no token: {type(error).__name__}: {error}".removesuffix(": ")) from None
    match result:
        case str():
            return Token(result)
        case (str(value), int(expires_at) | float(expires_at)):
            return Token(value, expires_at)
    raise NoToken(f"{name} must return a token, or a token and its expiry in epoch seconds", refused=True)
