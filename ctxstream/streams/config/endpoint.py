"""What every section that names an LLM has: where it is, and how to log in."""

import re
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, field_validator

from ctxstream.processors.settings.validation import StrictModel


def check_url(url: str, where_the_key_goes: str) -> str:
    """Raises `ValueError` unless this is an HTTP URL without credentials."""
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or re.search(r"[\s\x00-\x1f\x7f]", url):
        raise ValueError("expected a URL such as https://api.openai.com/v1")
    if "@" in parts.netloc:
        raise ValueError(f"put no credentials in the URL; {where_the_key_goes}")
    return url


def _check_variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("expected the name of an environment variable, not the key itself")
    return name


VariableName = Annotated[str, AfterValidator(_check_variable_name)]


class EndpointConfig(StrictModel):
    api: Literal["openai", "openai_responses", "anthropic"] = "openai"
    base_url: str | None = None
    """As the provider's SDK takes it. Unset: the provider's own."""
    model: str = Field(min_length=1)
    api_key_env: VariableName | None = None
    """The name of the environment variable that holds the key."""

    @field_validator("base_url")
    @classmethod
    def _check_url(cls, url: str | None) -> str | None:
        return url if url is None else check_url(url, "name the key's variable in api_key_env")
