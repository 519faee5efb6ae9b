"""A local broker as a locked-down cluster has it: TLS, mutual TLS, SASL over TLS, and ACLs that deny by default."""

import trustme
from cryptography.hazmat.primitives import serialization

from ctxstream.cli.local.broker import LocalBroker
from ctxstream.cli.local.child import free_port
from tests.support.brokers import listening_on

ADMIN = "admin"
PASSWORD = "correct-horse"
KEY_PASSWORD = "battery-staple"
PLAIN_USERS = (
    ADMIN,
    *(f"ctxstream-{role}" for role in ("backend", "process", "summarize", "operator", "console", "repartition")),
)


class SecuredBroker(LocalBroker):
    """`address` is a plain listener with every right, for tests to set things up. `addresses` has the others."""

    def __init__(self, folder):
        self.authority = trustme.CA()
        self.ca_file, self.cert_file, self.key_file = (folder / name for name in ("ca.pem", "cert.pem", "key.pem"))
        self.authority.cert_pem.write_to_path(self.ca_file)
        self._write_client_certificate()
        server = self.authority.issue_cert("127.0.0.1")
        (folder / "server.pem").write_bytes(_pkcs8(server) + server.cert_chain_pems[0].bytes())
        listeners = {"TLS": ("SSL", free_port()), "MTLS": ("SSL", free_port()), "SASL": ("SASL_SSL", free_port())}
        self.addresses = {name: f"127.0.0.1:{port}" for name, (_, port) in listeners.items()}
        super().__init__(
            folder / "kafka",
            plain_port := free_port(),
            properties=self._security(folder) | listening_on(plain_port, listeners),
            format_arguments=[
                f"--add-scram=SCRAM-SHA-{bits}=[name={ADMIN},password={PASSWORD}]" for bits in (256, 512)
            ],
        )

    def env(self, user=ADMIN, mechanism="PLAIN", password=PASSWORD):
        """The variables that take a command through SASL over TLS."""
        return {
            "CTXSTREAM_BROKERS": self.addresses["SASL"],
            "CTXSTREAM_KAFKA_TLS_CA_FILE": str(self.ca_file),
            "CTXSTREAM_KAFKA_SASL_MECHANISM": mechanism,
            "CTXSTREAM_KAFKA_SASL_USERNAME": user,
            "CTXSTREAM_KAFKA_SASL_PASSWORD": password,
        }

    def _write_client_certificate(self):
        client = self.authority.issue_cert("backend.example", common_name=ADMIN)
        client.cert_chain_pems[0].write_to_path(self.cert_file)
        self.key_file.write_bytes(_pkcs8(client, KEY_PASSWORD))

    def _security(self, folder):
        users = " ".join(f'user_{user}="{PASSWORD}"' for user in PLAIN_USERS)
        scram = "org.apache.kafka.common.security.scram.ScramLoginModule required;"
        return {
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": str(folder / "server.pem"),
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": str(self.ca_file),
            "ssl.principal.mapping.rules": "RULE:^.*CN=([^,]*).*$/$1/,DEFAULT",
            "listener.name.mtls.ssl.client.auth": "required",
            "listener.name.sasl.sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
            "listener.name.sasl.plain.sasl.jaas.config": (
                f"org.apache.kafka.common.security.plain.PlainLoginModule required {users};"
            ),
            "listener.name.sasl.scram-sha-256.sasl.jaas.config": scram,
            "listener.name.sasl.scram-sha-512.sasl.jaas.config": scram,
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": f"User:ANONYMOUS;User:{ADMIN}",
        }


def _pkcs8(certificate, password=None):
    key = serialization.load_pem_private_key(certificate.private_key_pem.bytes(), None)
    encryption = serialization.BestAvailableEncryption(password.encode()) if password else serialization.NoEncryption()
    return key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption)
