"""This module makes clients for the configured cluster, with its TLS and SASL, and explains their failures."""

import asyncio
import logging
import os
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, errors
from aiokafka.admin import AIOKafkaAdminClient

from ctxstream.processors import ConfigError
from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.config.kafka import KafkaConfig, TlsConfig
from ctxstream.streams.kafka.client import first_answer, with_failover
from ctxstream.streams.kafka.errors import AccessRefused, BrokerUnreachable, ClusterError, RecordTooLarge
from ctxstream.streams.kafka.oauth import NoToken, read_secret, token_provider
from ctxstream.streams.kafka.patches import (
    CheckedConnection,
    MetadataRequest,
    collect_hosts,
    limit_requests,
    stop_consumer,
)
from ctxstream.streams.records.wire import MAX_RECORD_BYTES

MAX_BATCH_BYTES = MAX_RECORD_BYTES + 2 * 2**20
"""This is the largest record, with room for its key and headers."""
_CONNECT_TIMEOUT_MS = 10_000
RETRY_SECONDS = 0.2
_IDLE_MS = 180_000
"""Azure silently drops a connection that has been idle for 240 s, so ours are closed or used before that."""
_UNSUPPORTED_CODEC = (errors.UnsupportedForMessageFormatError.errno, 76)  # 76 is UNSUPPORTED_COMPRESSION_TYPE.
_NOT_ALLOWED = (
    errors.TopicAuthorizationFailedError,
    errors.GroupAuthorizationFailedError,
    errors.ClusterAuthorizationFailedError,
)

# Where logging is not set up, aiokafka's every retry would reach stderr beside our one line.
logging.getLogger("aiokafka").addHandler(logging.NullHandler())


def client_options(service: ServiceConfig, **options: Any) -> dict[str, Any]:
    usual = {"client_id": "ctxstream", "connections_max_idle_ms": _IDLE_MS, "metadata_max_age_ms": _IDLE_MS}
    return {"bootstrap_servers": listed_brokers(service), **usual, **_security_options(service.kafka), **options}


def new_producer(service: ServiceConfig, **options: Any) -> AIOKafkaProducer:
    """Make a producer, which the caller starts. It is idempotent, and partitions by murmur2 like Java's."""
    codec, cap = service.kafka.compression, service.kafka.max_message_bytes
    defaults = {
        "enable_idempotence": True,
        "compression_type": None if codec == "none" else codec,
        "max_request_size": MAX_BATCH_BYTES,
        "max_batch_size": min(512 * 2**10, (cap or MAX_BATCH_BYTES) // 2),
    }
    producer = with_failover(AIOKafkaProducer(**client_options(service) | defaults | options))
    if cap:
        limit_requests(producer, sure_to_fit(cap))
    return producer


def sure_to_fit(cap: int) -> int:
    """Return how many bytes stay under the cap with their framing, even if compression adds to them."""
    return cap - cap // 64


async def check_connection(service: ServiceConfig) -> None:
    """Return if a broker accepts us. Otherwise raise `BrokerUnreachable` or `AccessRefused` with the cause.

    aiokafka's own bootstrap reports a wrong password and a closed port alike.
    """
    security, failures = _security_options(service.kafka), []

    async def greet(server: str) -> Any:
        [(host, port, _)] = collect_hosts([server])
        try:
            connection = CheckedConnection(host, port, request_timeout_ms=_CONNECT_TIMEOUT_MS, **security)
            await connection.connect()
            with closing(connection):
                return await connection.send(MetadataRequest([]))
        except (OSError, ValueError, errors.KafkaError) as error:
            failures.append(_diagnose(error, server, service))

    if await first_answer(greet, listed_brokers(service), patience=0) is None:
        raise next((failure for failure in failures if isinstance(failure, AccessRefused)), failures[0])


@asynccontextmanager
async def admin_client(service: ServiceConfig) -> AsyncIterator[AIOKafkaAdminClient]:
    """Open an admin client for the block. Failures inside the block become `ClusterError`."""
    await check_connection(service)
    admin = with_failover(AIOKafkaAdminClient(**client_options(service)))
    try:
        with explained(service):
            await admin.start()
            yield admin
    finally:
        await admin.close()


@asynccontextmanager
async def open_consumer(service: ServiceConfig, **options: Any) -> AsyncIterator[AIOKafkaConsumer]:
    """Start a consumer that commits only when told to. Failures inside the block become `ClusterError`."""
    consumer = with_failover(AIOKafkaConsumer(**client_options(service, enable_auto_commit=False, **options)))
    try:
        with explained(service):
            await consumer.start()
            yield consumer
    finally:
        with suppress(TimeoutError):  # With the brokers down, there is nobody to tell that we are leaving.
            async with asyncio.timeout(3):
                await stop_consumer(consumer)


@contextmanager
def explained(service: ServiceConfig) -> Iterator[None]:
    """Turn aiokafka's exceptions inside the block into `ClusterError`."""
    try:
        yield
    except errors.KafkaError as error:
        raise explanation(service, error) from None


def explanation(service: ServiceConfig, error: errors.KafkaError, request: str = "a request") -> ClusterError:
    """Return our own error for one of aiokafka's. `BrokerUnreachable` means that trying again may help."""
    if isinstance(error, _NOT_ALLOWED):
        return AccessRefused(f"Kafka's ACLs do not allow this: {error}")
    if isinstance(error, errors.MessageSizeTooLargeError | errors.RecordListTooLargeError):
        return RecordTooLarge("the record is larger, once compressed, than its topic's max.message.bytes")
    if isinstance(error, errors.OutOfOrderSequenceNumber | errors.UnknownProducerId | errors.ProducerFenced):
        return BrokerUnreachable(f"a write to Kafka at {service.brokers} was interrupted: {error}")
    if error.retriable or isinstance(error, errors.KafkaTimeoutError):
        return BrokerUnreachable(f"Kafka at {service.brokers} is unavailable: {error}")
    hint = f"; if the cluster lacks {service.kafka.compression}, set kafka.compression"
    lacks_codec = getattr(error, "errno", None) in _UNSUPPORTED_CODEC
    return ClusterError(f"Kafka refused {request}: {error}{hint if lacks_codec else ''}")


def _security_options(kafka: KafkaConfig) -> dict[str, Any]:
    """Return the TLS and SASL options. This raises `ConfigError` if a certificate or password cannot be loaded."""
    transport = "SSL" if kafka.tls else "PLAINTEXT"
    options: dict[str, Any] = {"security_protocol": f"SASL_{transport}" if kafka.sasl else transport}
    if kafka.tls:
        options["ssl_context"] = _ssl_context(kafka.tls)
    if sasl := kafka.sasl:
        options["sasl_mechanism"] = sasl.mechanism
        if sasl.mechanism == "OAUTHBEARER":
            options["sasl_oauth_token_provider"] = token_provider(sasl)
        else:
            options |= {"sasl_plain_username": sasl.username, "sasl_plain_password": read_secret(sasl, "password")}
    return options


def _ssl_context(tls: TlsConfig) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=tls.ca_file)
    except OSError as error:
        raise ConfigError(f"kafka.tls.ca_file: cannot load {tls.ca_file}: {_reason(error)}") from None
    if tls.cert_file:
        try:
            # Given no password at all, OpenSSL would prompt for one.
            context.load_cert_chain(tls.cert_file, tls.key_file, tls.key_password or "")
        except OSError as error:
            files = " with ".join(str(file) for file in (tls.cert_file, tls.key_file) if file)
            hint = ", or the key or its password is wrong" if isinstance(error, ssl.SSLError) else ""
            raise ConfigError(f"kafka.tls.cert_file: cannot load {files}: {_reason(error)}{hint}") from None
    return context


def _reason(error: OSError) -> str | None:
    return "not a PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror


def listed_brokers(service: ServiceConfig) -> list[str]:
    servers = [server.strip() for server in service.brokers.split(",") if server.strip()]
    try:
        valid = all(host and "/" not in host and 0 < port < 2**16 for host, port, _ in collect_hosts(servers))
    except ValueError:
        valid = False
    if not servers or not valid:
        raise ConfigError(f"brokers: expected HOST:PORT, separated by commas, not {service.brokers!r}")
    return servers


def _diagnose(error: Exception, server: str, service: ServiceConfig) -> ClusterError:
    sasl = service.kafka.sasl
    match error:
        case ssl.SSLCertVerificationError():
            return AccessRefused(f"the certificate of Kafka at {server} is not trusted: {error.verify_message}")
        case NoToken():
            return (AccessRefused if error.refused else BrokerUnreachable)(error.cause)
        case errors.SaslAuthenticationFailed() if sasl and sasl.mechanism == "OAUTHBEARER":
            return AccessRefused(f"Kafka at {server} refused the token: {error.args[0]}")
        case errors.SaslAuthenticationFailed() if sasl:
            return AccessRefused(f"Kafka at {server} refused the user name or password of {sasl.username!r}")
        case errors.UnsupportedSaslMechanismError() | errors.IllegalSaslStateError() if sasl:
            return AccessRefused(f"Kafka at {server} does not offer SASL {sasl.mechanism}")
        case TimeoutError():
            reason = f"no answer in {_CONNECT_TIMEOUT_MS // 1000} s"
        case OSError(errno=int(number)) if not isinstance(error, ssl.SSLError | ConnectionResetError):
            reason = os.strerror(number) if number > 0 else str(error.strerror)
        case _:
            # A broker that is stopping hangs up too, so this is no proof of a wrong setting.
            reason = "it closed the connection; check that kafka.tls and kafka.sasl match its listener"
    return BrokerUnreachable(f"cannot reach Kafka at {server}: {reason}")
