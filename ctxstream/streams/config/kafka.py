"""The `[kafka]` section: connections, topics and groups."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from ctxstream.processors.settings.validation import StrictModel

KafkaName = Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{1,249}$")]
Hours = Annotated[float, Field(gt=0, le=1_000_000)]


class TlsConfig(StrictModel):
    """The broker's certificate and host name are always verified."""

    ca_file: Path | None = None
    """PEM certificates to trust. Unset: the system's."""
    cert_file: Path | None = None
    """This client's PEM certificate, for mutual TLS."""
    key_file: Path | None = None
    """Its private key, unless `cert_file` holds that too."""
    key_password: str | None = Field(None, repr=False, exclude=True)

    @model_validator(mode="after")
    def _key_has_a_certificate(self) -> Self:
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs cert_file")
        return self


class SaslConfig(StrictModel):
    mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] = "PLAIN"
    username: str = Field(min_length=1)
    password: str | None = Field(None, repr=False, exclude=True)
    """Best given as `CTXSTREAM_KAFKA_SASL_PASSWORD`."""
    password_file: Path | None = None

    @model_validator(mode="after")
    def _has_one_password(self) -> Self:
        if (self.password is None) == (self.password_file is None):
            raise ValueError("set either password (CTXSTREAM_KAFKA_SASL_PASSWORD) or password_file")
        return self


class TopicNames(StrictModel):
    """Whole names, for topics that are not to be called `<prefix>.<topic>`."""

    turns: KafkaName | None = None
    session_log: KafkaName | None = None
    contexts: KafkaName | None = None
    summary_requests: KafkaName | None = None
    dead_letters: KafkaName | None = None
    history: KafkaName | None = None


class GroupNames(StrictModel):
    """Whole names, for consumer groups that are not to be called `<prefix>.<group>`."""

    process: KafkaName | None = None
    summarize: KafkaName | None = None


class RetentionHours(StrictModel):
    """How long each topic that ctxstream creates keeps a record."""

    turns: Hours = 168
    session_log: Hours = 168
    contexts: Hours = 24
    """Each reply holds a whole request, so this is by far the largest topic."""
    summary_requests: Hours = 168
    dead_letters: Hours = 168
    history: Hours = 24
    """`history` is compacted: this is how long a deleted row may wait for that."""


class KafkaConfig(StrictModel):
    tls: TlsConfig | None = None
    """A table, or `true` for TLS with the system's certificates."""
    sasl: SaslConfig | None = None

    create_topics: bool = True
    """Whether workers create missing topics."""
    partitions: int = Field(6, ge=1, le=10_000)
    """For each topic that ctxstream creates."""
    reply_partitions: int | None = Field(None, ge=1, le=10_000)
    """For `contexts`, if it is to have another number."""
    replication_factor: int | None = Field(None, ge=1, le=100)
    """Unset: 3, or the number of brokers if there are fewer."""
    retention_hours: RetentionHours = RetentionHours()
    topics: TopicNames = TopicNames()
    groups: GroupNames = GroupNames()

    @field_validator("tls", mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        return ({} if value else None) if isinstance(value, bool) else value
