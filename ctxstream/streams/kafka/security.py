"""TLS and SASL settings, as aiokafka takes them."""

import ssl
from typing import Any

from ctxstream.processors.errors import ConfigError
from ctxstream.streams.config.kafka import KafkaConfig, SaslConfig, TlsConfig


def security_options(kafka: KafkaConfig) -> dict[str, Any]:
    """Keyword arguments for any client. Raises `ConfigError` if a certificate or password cannot be loaded."""
    transport = "SSL" if kafka.tls else "PLAINTEXT"
    options: dict[str, Any] = {"security_protocol": f"SASL_{transport}" if kafka.sasl else transport}
    if kafka.tls:
        options["ssl_context"] = _ssl_context(kafka.tls)
    if kafka.sasl:
        options["sasl_mechanism"] = kafka.sasl.mechanism
        options["sasl_plain_username"] = kafka.sasl.username
        options["sasl_plain_password"] = _password(kafka.sasl)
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


def _password(sasl: SaslConfig) -> str | None:
    if sasl.password_file is None:
        return sasl.password
    try:
        return sasl.password_file.read_text(encoding="utf-8-sig").rstrip("\r\n")
    except (OSError, UnicodeDecodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "not UTF-8 text"
        raise ConfigError(f"kafka.sasl.password_file: cannot read {sasl.password_file}: {reason}") from None


def _reason(error: OSError) -> str | None:
    return "not a PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
