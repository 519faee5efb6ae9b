"""Make the HTTP client for calls to an LLM or a token endpoint, with the environment's proxy and certificates."""

import os

import httpx

from ctxstream.processors import ConfigError

_PROXY_VARIABLES = ("all_proxy", "http_proxy", "https_proxy", "no_proxy")


def new_http_client() -> httpx.AsyncClient:
    """Make a client that follows no redirect, so a key goes only to its own URL. Raises `ConfigError`."""
    try:
        return httpx.AsyncClient(timeout=httpx.Timeout(None, connect=10), limits=httpx.Limits(max_connections=None))
    except OSError as error:
        raise ConfigError(f"cannot load the certificates that SSL_CERT_FILE names: {error.strerror}") from None
    except ImportError:
        problem = "a SOCKS proxy needs `pip install 'httpx[socks]'`"
    except (ValueError, httpx.InvalidURL):  # Their text quotes the URL, which may hold a password.
        problem = "expected a proxy's URL, such as http://proxy:3128"
    names = [name for name, value in sorted(os.environ.items()) if value and name.lower() in _PROXY_VARIABLES]
    raise ConfigError(f"cannot use the proxy in {' or '.join(names) or 'the system settings'}: {problem}")
