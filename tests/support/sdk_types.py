"""Check a request against the official SDKs' parameter types."""

import inspect
from collections.abc import Iterator
from functools import cache

import anthropic
import openai
from anthropic.types.message_create_params import MessageCreateParamsNonStreaming
from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming
from pydantic import ConfigDict, TypeAdapter

_TYPES = {"openai": CompletionCreateParamsNonStreaming, "anthropic": MessageCreateParamsNonStreaming}
_METHODS = {"openai": openai.resources.chat.Completions.create, "anthropic": anthropic.resources.Messages.create}


@cache
def _adapter(target):
    return TypeAdapter(list[_TYPES[target]], config=ConfigDict(arbitrary_types_allowed=True))


def assert_sdk_accepts(request, target):
    """Validation drops fields that the types do not know, so it must give back all that it was given."""
    inspect.signature(_METHODS[target]).bind(None, **request)
    assert _forced(_adapter(target).validate_python([request])) == [request]


def _forced(value):
    """Pydantic validates an `Iterable` only as it is read."""
    if isinstance(value, dict):
        return {name: _forced(item) for name, item in value.items()}
    return [_forced(item) for item in value] if isinstance(value, list | Iterator) else value
