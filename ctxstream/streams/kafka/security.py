"""TLS and SASL settings, as aiokafka takes them."""

import ssl
from typing import Any

from ctxstream.processors.errors import ConfigError
from ctxstream.streams.config.kafka import KafkaConfig, TlsConfig
from ctxstream.streams.kafka.token_sources import read_secret
from ctxstream.streams.kafka.tokens import token_provider


def security_options(kafka: KafkaConfig) -> dict[str, Any]:
    """Keyword arguments for any client. Raises `ConfigError` if a certificate or password cannot be loaded."""
    transport = "SSL" if kafka.tls else "PLAINTEXT"
    options: dict[str, Any] = {"security_protocol": f"SASL_{transport}" if kafka.sasl else transport}
    if kafka.tls:
        options["ssl_context"] = _ssl_context(kafka.tls)
    if sasl := kafka.sasl:
        options["sasl_mechanism"] = sasl.mechanism
        if sasl.mechanism == "OAUTHBEARER":
            options["sasl_oauth_token_provider"] = token_provider(sasl)
        else:
            password = read_secret("password_file", sasl.password_file) if sasl.password_file else sasl.password
            options |= {"sasl_plain_username": sasl.username, "sasl_plain_password": password}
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
