"""A local broker with a managed service's limits and OAUTHBEARER, and an identity provider that it trusts."""

import base64
import json
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote_plus

from ctxstream.cli.local.broker import LocalBroker, java_command
from ctxstream.cli.local.child import free_port
from tests.support.brokers import listening_on

CAP = 2**20
CLIENT_ID, CLIENT_SECRET = "ctxstream", "s3cret+/:é"


def unsigned_jwt(lifetime, scope="kafka"):
    """Kafka's default validator checks the scope and the times, and no signature."""
    claims = {"sub": CLIENT_ID, "scope": scope, "iat": time.time() - 1, "exp": time.time() + lifetime}
    parts = [base64.urlsafe_b64encode(json.dumps(part).encode()).rstrip(b"=") for part in ({"alg": "none"}, claims)]
    return b".".join([*parts, b""]).decode()


class IdentityProvider(ThreadingHTTPServer):
    """Grants client credentials. `requests` has the forms that it got; `answer` overrides its status and body."""

    def __init__(self, lifetime=600):
        super().__init__(("127.0.0.1", 0), _TokenEndpoint)
        self.lifetime, self.answer, self.requests = lifetime, None, []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def login(self, **changes):
        """The `[kafka.sasl]` table."""
        url = f"http://127.0.0.1:{self.server_port}/token"
        login = {"token_url": url, "client_id": CLIENT_ID, "client_secret": CLIENT_SECRET, "scope": "kafka"}
        return {"mechanism": "OAUTHBEARER"} | login | changes


class _TokenEndpoint(BaseHTTPRequestHandler):
    def do_POST(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        self.server.requests.append(form)
        login = base64.b64decode(self.headers["Authorization"].removeprefix("Basic ")).decode().split(":")
        status, body = 401, {"error": "invalid_client"}
        if [*map(unquote_plus, login), form["grant_type"]] == [CLIENT_ID, CLIENT_SECRET, "client_credentials"]:
            token = unsigned_jwt(self.server.lifetime, form.get("scope"))
            status, body = 200, {"access_token": token, "token_type": "Bearer", "expires_in": self.server.lifetime}
        status, body = self.server.answer or (status, body)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


class ManagedBroker(LocalBroker):
    """`address` is a plain listener for tests to look through; `oauth_address` takes tokens. It needs `javac`."""

    def __init__(self, folder):
        source = Path(__file__).with_name("ManagedPolicy.java")
        subprocess.run(["javac", "-proc:none", "-cp", java_command()[-1], "-d", folder / "policy", source], check=True)
        port = free_port()
        self.oauth_address = f"127.0.0.1:{port}"
        module = "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule"
        jaas = f'{module} required unsecuredLoginStringClaim_sub="broker" unsecuredValidatorRequiredScope="kafka";'
        properties = {
            "create.topic.policy.class.name": "ManagedPolicy",
            "message.max.bytes": str(CAP),
            "socket.request.max.bytes": str(CAP + 2**14),
            "connections.max.reauth.ms": "3600000",  # Any value makes it close a connection when its token expires.
            "listener.name.oauth.sasl.enabled.mechanisms": "OAUTHBEARER",
            "listener.name.oauth.oauthbearer.sasl.jaas.config": jaas,
        }
        properties |= listening_on(plain_port := free_port(), {"OAUTH": ("SASL_PLAINTEXT", port)})
        super().__init__(folder / "kafka", plain_port, properties=properties)
        self._policy = folder / "policy"

    def prepare(self):
        java = super().prepare()
        java[java.index("-cp") + 1] += f":{self._policy}"
        return java
