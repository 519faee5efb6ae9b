"""Declare the `[kafka]` section: connections, logins, topics and groups."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, WithJsonSchema, field_validator, model_validator

from ctxstream.processors import ConfigError
from ctxstream.processors.settings.validation import StrictModel

_PASSWORD_LOGIN = ("username", "password", "password_file")
_OIDC_LOGIN = ("token_url", "client_id", "client_secret", "client_secret_file", "scope", "audience")
_TOKEN_SOURCES = ("token_url", "aws_region", "token_provider")

KafkaName = Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{1,249}$")]
Hours = Annotated[float, Field(gt=0, le=1_000_000)]
_TRUE_FOR_TABLE = BeforeValidator(lambda value: {} if value is True else None if value is False else value)


class SaslConfig(StrictModel):
    """OAUTHBEARER takes one of `token_url`, `aws_region` and `token_provider`. The rest take a password."""

    mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"] = "PLAIN"
    """How to log in."""
    username: str | None = Field(None, min_length=1)
    """The user, for PLAIN and SCRAM."""
    password: str | None = Field(None, repr=False, exclude=True)
    """Best given as `CTXSTREAM_KAFKA_SASL_PASSWORD`."""
    password_file: Path | None = None
    """A file that holds the password."""

    token_url: str | None = Field(None, pattern=r"^https?://\S+$")
    """An OIDC token endpoint, for OAUTHBEARER."""
    client_id: str | None = Field(None, min_length=1)
    """The OIDC client."""
    client_secret: str | None = Field(None, repr=False, exclude=True)
    """Best given as `CTXSTREAM_KAFKA_SASL_CLIENT_SECRET`."""
    client_secret_file: Path | None = None
    """A file that holds the secret."""
    scope: str | None = None
    """Sent to the token endpoint."""
    audience: str | None = None
    """Sent to the token endpoint."""
    aws_region: str | None = Field(None, pattern=r"^[a-z0-9-]+$")
    """Log in to Amazon MSK with IAM."""
    token_provider: Annotated[str | Callable[[], Any] | None, WithJsonSchema({"type": "string"})] = Field(
        None, exclude=True
    )
    """A `module:function` that returns a token."""
    extensions: dict[Annotated[str, Field(pattern=r"^[A-Za-z]+$")], Annotated[str, Field(pattern=r"^[ -~]+$")]] = {}
    """Fields to send with the token."""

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


class TlsConfig(StrictModel):
    """The broker's certificate and host name are always verified."""

    ca_file: Path | None = None
    """PEM certificates to trust in place of the system's."""
    cert_file: Path | None = None
    """The client's certificate, for mutual TLS."""
    key_file: Path | None = None
    """Its private key, unless `cert_file` holds that."""
    key_password: str | None = Field(None, repr=False, exclude=True)
    """The password of an encrypted key."""

    @model_validator(mode="after")
    def _key_has_a_certificate(self) -> Self:
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs cert_file")
        return self


class TopicNames(StrictModel):
    """A whole name, in place of `<prefix>.<topic>`."""

    turns: KafkaName | None = None
    session_log: KafkaName | None = None
    contexts: KafkaName | None = None
    summary_requests: KafkaName | None = None
    dead_letters: KafkaName | None = None
    history: KafkaName | None = None


class GroupNames(StrictModel):
    """A whole name, in place of `<prefix>.<group>`."""

    process: KafkaName | None = None
    summarize: KafkaName | None = None


@dataclass(frozen=True)
class Names:
    """These are the topics and consumer groups of one deployment."""

    turns: str
    session_log: str
    contexts: str
    summary_requests: str
    dead_letters: str
    history: str
    process_group: str
    summarize_group: str


def completed(table: str, chosen: TopicNames | GroupNames, prefix: str) -> dict[str, str]:
    """Give each role its own name, or else one after the prefix. Raises `ConfigError` if two are the same."""
    names = {role: name or f"{prefix}.{role.replace('_', '-')}" for role, name in chosen}
    for name in names.values():
        if len(roles := [role for role in names if names[role] == name]) > 1:
            raise ConfigError(f"kafka.{table}: {' and '.join(roles)} are both named {name}")
    return names


class RetentionHours(StrictModel):
    """How long a new topic keeps a record."""

    turns: Hours = 168
    session_log: Hours = 168
    contexts: Hours = 24
    """How long replies are kept. They hold whole requests."""
    summary_requests: Hours = 168
    dead_letters: Hours = 168
    history: Hours = 24
    """How long a deleted row may wait for Kafka's compaction."""


class TopicSettings(StrictModel):
    """Kafka's own settings for one new topic. `false` leaves one out."""

    all: dict[str, Any] = {}
    """Kafka's own settings for every new topic."""
    turns: dict[str, Any] = {}
    session_log: dict[str, Any] = {}
    contexts: dict[str, Any] = {}
    summary_requests: dict[str, Any] = {}
    dead_letters: dict[str, Any] = {}
    history: dict[str, Any] = {}

    @field_validator("*")
    @classmethod
    def _check(cls, table: dict[str, Any]) -> dict[str, Any]:
        settings = dict(_dotted(table))
        for key, value in settings.items():
            if key == "cleanup.policy":
                raise ValueError("cleanup.policy cannot be changed: any other would lose records")
            if value is True or not isinstance(value, str | int | float):
                raise ValueError(f'{key}: expected a number or a string (such as "true"), or false to leave it out')
            is_whole = value is False or str(value).removeprefix("-").isdecimal()
            if key.endswith((".ms", ".bytes", ".insync.replicas")) and not is_whole:
                raise ValueError(f"{key}: expected a whole number")
        return settings


def _dotted(table: dict[str, Any], under: str = "") -> Iterator[tuple[str, Any]]:
    """TOML and `--set` read `segment.ms` as a table within a table."""
    for key, value in table.items():
        yield from _dotted(value, f"{under}{key}.") if isinstance(value, dict) else [(under + key, value)]


class KafkaConfig(StrictModel):
    tls: Annotated[TlsConfig | None, _TRUE_FOR_TABLE] = None
    """A table, or `true` for TLS with the system's certificates."""
    sasl: SaslConfig | None = None

    compression: Literal["zstd", "gzip", "snappy", "lz4", "none"] = "zstd"
    """The codec for all that ctxstream writes."""
    max_message_bytes: int | None = Field(None, ge=2**14, lt=2**31)
    """The cluster's cap on a batch or request."""

    create_topics: bool = True
    """Create missing topics."""
    partitions: int = Field(6, ge=1, le=10_000)
    """Partitions of each new topic."""
    reply_partitions: int | None = Field(None, ge=1, le=10_000)
    """Another number of partitions for `contexts`."""
    replication_factor: int | None = Field(None, ge=1, le=100)
    """If unset, 3, or the number of brokers if fewer."""
    retention_hours: RetentionHours = RetentionHours()
    topic_settings: TopicSettings = TopicSettings()
    topics: TopicNames = TopicNames()
    groups: GroupNames = GroupNames()
