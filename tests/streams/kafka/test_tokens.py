"""Getting OAUTHBEARER tokens, with no broker."""

import asyncio
import base64
import os
import sys
import time
from urllib.parse import parse_qs, urlsplit

import pytest

from ctxstream.processors.errors import ConfigError
from ctxstream.streams.config import ConfigSources, Configuration
from ctxstream.streams.config.kafka import SaslConfig
from ctxstream.streams.kafka.oauth import NoToken, TokenProvider
from tests.support.managed import CLIENT_SECRET, IdentityProvider


@pytest.fixture
def idp():
    with IdentityProvider(lifetime=100) as server:
        yield server


@pytest.fixture
def wait(monkeypatch):
    """Moves the clock on."""

    def move_on(seconds):
        later = time.time() + seconds
        monkeypatch.setattr(time, "time", lambda: later)

    return move_on


def provider(**login):
    return TokenProvider(SaslConfig(**{"mechanism": "OAUTHBEARER"} | login))


async def test_a_token_is_reused_for_half_its_life(idp, wait):
    tokens = provider(**idp.login(audience="cluster-1"))
    first = await tokens.token()
    wait(30)
    assert await tokens.token() == first
    wait(30)
    assert await tokens.token() != first
    assert idp.requests == [{"grant_type": "client_credentials", "scope": "kafka", "audience": "cluster-1"}] * 2


async def test_the_last_token_serves_through_an_outage_until_it_expires(idp, wait, caplog):
    tokens = provider(**idp.login())
    first = await tokens.token()
    idp.answer = (503, "<h1>Back soon</h1>")
    wait(60)
    assert [await tokens.token() for _ in range(3)] == [first] * 3
    assert len(idp.requests) == 2 and "cannot renew the token" in caplog.text
    wait(60)
    with pytest.raises(NoToken, match="status 503") as raised:
        await tokens.token()
    assert raised.value.retriable and not raised.value.refused
    idp.answer = None
    wait(2)
    assert await tokens.token() != first


@pytest.mark.parametrize("scheme", ["socks5", "gopher"])
async def test_an_unusable_proxy_is_named_as_the_cause_without_its_password(idp, monkeypatch, scheme):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    login = idp.login()
    monkeypatch.setenv("ALL_PROXY", f"{scheme}://ann:hunter2@{urlsplit(login['token_url']).netloc}")
    monkeypatch.setitem(sys.modules, "socksio", None)
    with pytest.raises(NoToken, match="cannot use the proxy in ALL_PROXY") as raised:
        await provider(**login).token()
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("name", ["missing.pem", "empty.pem"])
async def test_an_unusable_certificate_file_is_named_as_the_cause(idp, monkeypatch, tmp_path, name):
    (tmp_path / "empty.pem").touch()
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / name))
    with pytest.raises(NoToken, match="cannot load the certificates that SSL_CERT_FILE names"):
        await provider(**idp.login()).token()


async def test_a_rotated_secret_file_is_read_again(idp, wait, tmp_path):
    (tmp_path / "secret").write_text("outdated\n")
    tokens = provider(**idp.login(client_secret=None, client_secret_file=tmp_path / "secret"))
    with pytest.raises(NoToken, match=r"status 401\): invalid_client") as raised:
        await tokens.token()
    assert raised.value.refused and "outdated" not in str(raised.value)
    (tmp_path / "secret").write_text(CLIENT_SECRET + "\r\n")
    wait(2)
    assert await tokens.token()


async def test_a_provider_of_ones_own_may_be_plain_or_async_and_may_give_an_expiry():
    numbers = iter(range(9))

    async def lasting():
        await asyncio.sleep(0)
        return f"t{next(numbers)}", time.time() + 600

    each_time, cached = provider(token_provider=lambda: f"t{next(numbers)}"), provider(token_provider=lasting)
    assert [await tokens.token() for tokens in (each_time, each_time, cached, cached)] == ["t0", "t1", "t2", "t2"]
    assert await provider(token_provider="sys:getdefaultencoding").token() == "utf-8"


@pytest.mark.parametrize(("function", "cause"), [(lambda: 1 / 0, "ZeroDivisionError"), (dict, "must return a token")])
async def test_a_failing_provider_is_named(function, cause):
    with pytest.raises(NoToken, match=f"token_provider.*{cause}"):
        await provider(token_provider=function).token()


@pytest.fixture
def aws(monkeypatch, tmp_path):
    """An environment in which the SDK can find only what the test gives it, and asks no metadata service."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "none"))
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "MADEUPKEY")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "made-up-secret")


async def test_an_msk_token_is_a_request_signed_for_the_region(aws, monkeypatch):
    tokens = provider(aws_region="eu-west-1")
    token = await tokens.token()
    url = urlsplit(base64.urlsafe_b64decode(token + "===").decode())
    query = parse_qs(url.query)
    assert (url.hostname, query["Action"]) == ("kafka.eu-west-1.amazonaws.com", ["kafka-cluster:Connect"])
    assert query["X-Amz-Credential"][0].startswith("MADEUPKEY/")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "ANOTHERKEY")
    assert await tokens.token() == token


def test_what_cannot_be_loaded_is_a_configuration_error(monkeypatch):
    with pytest.raises(ConfigError, match="cannot load nowhere:token"):
        provider(token_provider="nowhere:token")
    monkeypatch.setitem(sys.modules, "aws_msk_iam_sasl_signer", None)
    with pytest.raises(ConfigError, match="`msk` extra"):
        provider(aws_region="eu-west-1")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("mechanism=OAUTHBEARER", "exactly one of token_url, aws_region and token_provider"),
        ("mechanism=OAUTHBEARER token_url=https://id.example/token client_id=c", "set either client_secret"),
        ("mechanism=OAUTHBEARER aws_region=eu-west-1 username=u", "username does not go with OAUTHBEARER"),
        ("mechanism=OAUTHBEARER aws_region=eu-west-1 scope=s", "scope needs token_url"),
        ("aws_region=eu-west-1", 'aws_region needs mechanism = "OAUTHBEARER"'),
        ("password=p", "username is required"),
    ],
)
def test_half_a_login_is_refused(settings, cause):
    with pytest.raises(ConfigError, match=cause):
        Configuration.load(ConfigSources(None, tuple(f"kafka.sasl.{each}" for each in settings.split()), {}))
