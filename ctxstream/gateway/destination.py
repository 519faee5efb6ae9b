"""Decide which provider a call is meant for. A call that leaves this in doubt is refused, since it carries a key."""

import re
from urllib.parse import unquote

from aiohttp import web
from yarl import URL

from ctxstream.gateway.access import Problem
from ctxstream.streams.config.service import Upstreams

API_PATHS = ("/v1", "/openai/", "/upload/")
"""Every path of a model API or of the turns API starts with one of these."""
_UPSTREAM_HEADER = "x-ctxstream-upstream"
_NO_SUCH_PATH = "not_found", "the ctxstream gateway has no such path; an OpenAI base URL must end in /v1"
_KEY_HEADERS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")
_KEY_PARAMETERS = ("key", "access_token")
_KEY_PREFIXES = {
    "openai": ("sk-proj-", "sk-svcacct-", "sk-admin-"),
    "anthropic": ("sk-ant-",),
    "gemini": ("AIza", "ya29."),
}
_DOMAINS = {"openai": ".openai.com", "anthropic": ".anthropic.com", "gemini": ".googleapis.com"}
_OWN_HEADERS = {
    "anthropic": ("anthropic-version",),
    "gemini": ("x-goog-api-key", "x-goog-api-client", "x-goog-user-project"),
}
_OWN_PATHS = {
    "openai": re.compile(r"/openai/|/v1/(chat|responses|deployments)(/|$)"),
    "anthropic": re.compile(r"/v1/(messages|complete)(/|$)"),
    "gemini": re.compile(
        r"/(v1beta|v1alpha|upload/)|/v1/(projects/[^/]+/locations|publishers|cachedContents|tunedModels)(/|$)"
        r"|/v1/.*:(predict|\w+(Content|Contents|Tokens|Predict))$"
    ),
}
_OPENAI_PATHS = re.compile(
    r"/v1/(assistants|audio|batches|completions|containers|conversations|embeddings|evals|files|fine_tuning|images"
    r"|models|moderations|organization|realtime|rerank|threads|uploads|vector_stores|videos)(/|$)"
)
"""Other providers have some of these too, but their clients name themselves in a header."""


def keys_in(request: web.Request) -> list[str]:
    """Return the caller's keys for the model API."""
    given = [value for name in _KEY_HEADERS for value in request.headers.getall(name, ())]
    return [key for key in (*given, *(request.query.get(name, "") for name in _KEY_PARAMETERS)) if key.strip()]


def is_for_turns_api(request: web.Request) -> bool:
    """Tell our `/v1/sessions` from Anthropic's, which has no `/turns`."""
    if not f"{request.path}/".startswith("/v1/sessions/"):
        return False
    return request.path.endswith("/turns") or not ("anthropic-version" in request.headers or _issuers(request))


def destination(request: web.Request, upstreams: Upstreams) -> tuple[str, URL]:
    """Return the provider, and its base URL with the caller's path, which cannot lead out of it. Raises `Problem`."""
    path, query = request.rel_url.raw_path, request.rel_url.raw_query_string
    if ".." in unquote(path).replace("\\", "/").replace(";", "/").split("/"):
        raise Problem("not_found", "a path may not hold ..")
    provider = _provider_of(request)
    if (base := getattr(upstreams, provider)) is None:
        raise Problem("not_found", f"the ctxstream gateway has no upstream for this; set gateway.upstreams.{provider}")
    for issuer in _issuers(request) - {provider}:
        if not _is_served_by(issuer, base, upstreams):
            raise Problem("unknown_provider", f"this call is for the {provider} upstream, but has a key for {issuer}")
    base = str(URL(base)).rstrip("/")
    if provider == "openai":
        base = _openai_root(base, path)
        path = path.removeprefix("/v1")
    return provider, URL(f"{base}{path}{'?' * bool(query)}{query}", encoded=True)


def _provider_of(request: web.Request) -> str:
    headers, path = request.headers, request.path
    if headers.get(_UPSTREAM_HEADER) in Upstreams.model_fields:
        return headers[_UPSTREAM_HEADER]
    named = {provider for provider, own in _OWN_PATHS.items() if own.match(path)}
    named |= {provider for provider, own in _OWN_HEADERS.items() if any(name in headers for name in own)}
    named |= {"gemini" for name in _KEY_PARAMETERS if name in request.query}
    if not named and _looks_like_openai(request):
        return "openai"
    if len(named := named or _issuers(request)) == 1:
        return named.pop()
    if not path.startswith(API_PATHS):
        raise Problem(*_NO_SUCH_PATH)
    doubt = f"has signs of {' and '.join(sorted(named))}" if named else "does not show which provider its key is for"
    raise Problem("unknown_provider", f"this call {doubt}; name openai, anthropic or gemini in {_UPSTREAM_HEADER}")


def _looks_like_openai(request: web.Request) -> bool:
    if "OpenAI/" in request.headers.get("user-agent", "") or not keys_in(request):
        return True
    has_its_key = "authorization" in request.headers or "api-key" in request.headers
    return has_its_key and bool(_OPENAI_PATHS.match(request.path))


def _issuers(request: web.Request) -> set[str]:
    """Return the providers that the call's keys belong to, as far as their prefixes tell."""
    keys = [key.split()[-1] for key in keys_in(request)]
    return {provider for provider, starts in _KEY_PREFIXES.items() if any(key.startswith(starts) for key in keys)}


def _is_served_by(issuer: str, base: str, upstreams: Upstreams) -> bool:
    """A provider may offer another's API, as Anthropic and Google offer OpenAI's."""
    own = getattr(upstreams, issuer)
    is_same_server = own is not None and own.removesuffix("/v1") == base.removesuffix("/v1")
    return is_same_server or (URL(base).host or "").endswith(_DOMAINS[issuer])


def _openai_root(base: str, path: str) -> str:
    """OpenAI's SDKs have `/v1` in their base URL, and Azure's add `/openai` to the resource's address."""
    if path.startswith("/v1/"):
        return base
    if path.startswith("/openai/") and URL(base).path.endswith(("/openai", "/openai/v1")):
        return base.rpartition("/openai")[0]
    raise Problem(*_NO_SUCH_PATH)
