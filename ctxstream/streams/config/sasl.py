"""The `[kafka.sasl]` section: a password, or a source of OAUTHBEARER tokens."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, WithJsonSchema, model_validator

from ctxstream.processors.settings.validation import StrictModel

_PASSWORD_LOGIN = ("username", "password", "password_file")
_OIDC_LOGIN = ("token_url", "client_id", "client_secret", "client_secret_file", "scope", "audience")
_TOKEN_SOURCES = ("token_url", "aws_region", "token_provider")


class SaslConfig(StrictModel):
    """OAUTHBEARER takes one of `token_url`, `aws_region` and `token_provider`. The rest take a password."""

    mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"] = "PLAIN"
    username: str | None = Field(None, min_length=1)
    password: str | None = Field(None, repr=False, exclude=True)
    """Best given as `CTXSTREAM_KAFKA_SASL_PASSWORD`."""
    password_file: Path | None = None

    token_url: str | None = Field(None, pattern=r"^https?://\S+$")
    """An OIDC token endpoint, which is asked with client credentials."""
    client_id: str | None = Field(None, min_length=1)
    client_secret: str | None = Field(None, repr=False, exclude=True)
    """Best given as `CTXSTREAM_KAFKA_SASL_CLIENT_SECRET`."""
    client_secret_file: Path | None = None
    scope: str | None = None
    audience: str | None = None
    aws_region: str | None = Field(None, pattern=r"^[a-z0-9-]+$")
    """Log in to Amazon MSK with IAM, as the AWS SDK's default identity. Needs the `msk` extra."""
    token_provider: Annotated[str | Callable[[], Any] | None, WithJsonSchema({"type": "string"})] = Field(
        None, exclude=True
    )
    """`module:function`, plain or async. It returns a token, or a token and its expiry in epoch seconds."""
    extensions: dict[Annotated[str, Field(pattern=r"^[A-Za-z]+$")], Annotated[str, Field(pattern=r"^[ -~]+$")]] = {}
    """Sent with the token, such as Confluent's `logicalCluster` and `identityPoolId`."""

    @model_validator(mode="after")
    def _is_one_whole_login(self) -> Self:
        if self.mechanism != "OAUTHBEARER":
            self._refuse((*_OIDC_LOGIN, *_TOKEN_SOURCES, "extensions"), 'needs mechanism = "OAUTHBEARER"')
            self._require("username", "password")
            return self
        self._refuse(_PASSWORD_LOGIN, "does not go with OAUTHBEARER")
        if sum(getattr(self, name) is not None for name in _TOKEN_SOURCES) != 1:
            raise ValueError("OAUTHBEARER needs exactly one of token_url, aws_region and token_provider")
        if self.token_url:
            self._require("client_id", "client_secret")
        else:
            self._refuse(_OIDC_LOGIN, "needs token_url")
        return self

    def _refuse(self, names: tuple[str, ...], why: str) -> None:
        for name in names:
            if getattr(self, name):
                raise ValueError(f"{name} {why}")

    def _require(self, user: str, secret: str) -> None:
        if getattr(self, user) is None:
            raise ValueError(f"{user} is required")
        if (getattr(self, secret) is None) == (getattr(self, f"{secret}_file") is None):
            raise ValueError(f"set either {secret} (CTXSTREAM_KAFKA_SASL_{secret.upper()}) or {secret}_file")
