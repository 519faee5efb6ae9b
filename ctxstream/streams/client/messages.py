"""Messages as backends hold them, made plain. The SDKs are recognised by shape, and never imported."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel

MessageLike = str | Mapping[str, Any] | BaseModel
"""A user's text, a dict, an SDK's message, or a whole `ChatCompletion` or Anthropic `Message`."""

# What the SDKs' `parse` helpers add to a response, and the APIs refuse to take back.
_SDK_ADDITIONS = {"parsed", "parsed_arguments", "parsed_output"}


def is_one_message(value: MessageLike | Iterable[MessageLike]) -> bool:
    """False for a list or other iterable of messages."""
    return isinstance(value, str | Mapping | BaseModel) or not isinstance(value, Iterable)


def plain_message(message: Any) -> Any:
    """Anything unrecognised is passed on, for the worker to say what is wrong with it."""
    if isinstance(message, str):
        return {"role": "user", "content": message}
    fields = _plain(message)
    if not isinstance(fields, dict):
        return fields
    if "role" not in fields and fields.get("choices"):  # Compatible servers may leave out `object`.
        return fields["choices"][0].get("message")
    if fields.get("type") == "message" and "usage" in fields:
        return {"role": fields.get("role"), "content": fields.get("content")}
    return fields


def _plain(value: Any) -> Any:
    if isinstance(value, BaseModel):
        declared = type(value).model_fields
        return {
            (name in declared and declared[name].alias) or name: _plain(item)
            for name, item in value
            if item is not None and name not in _SDK_ADDITIONS
        }
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value
