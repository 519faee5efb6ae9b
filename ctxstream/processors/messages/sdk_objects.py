"""Convert between plain JSON and the objects of SDKs, which are recognized by shape and never imported."""

from base64 import b64encode, urlsafe_b64decode
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import date
from enum import Enum
from typing import Any

from pydantic import BaseModel

# What the SDKs' `parse` helpers add to a response, and the APIs refuse to take back.
_SDK_ADDITIONS = {"parsed", "parsed_arguments", "parsed_output"}
_USERS_JSON = ("input", "json")


def plain(value: Any) -> Any:
    """Turn Pydantic models, dataclasses and bytes into JSON values. An object's fields that are None are left out."""
    if type(value) is dict or isinstance(value, Mapping):
        return {name: item if type(item) is str else plain(item) for name, item in value.items()}
    if isinstance(value, Enum):
        return value.value
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, BaseModel):
        declared = type(value).model_fields
        return {
            (name in declared and declared[name].alias) or name: plain(item)
            for name, item in value
            if item is not None and name not in _SDK_ADDITIONS
        }
    if is_dataclass(value):
        items = ((field.name, getattr(value, field.name, None)) for field in fields(value))
        return {name.lstrip("_"): plain(item) for name, item in items if item is not None}
    if isinstance(value, bytes | bytearray):
        return b64encode(value).decode()
    return value.isoformat() if isinstance(value, date) else value


def message_in(value: Any) -> Any:
    """Take the message out of a model API's whole response. Anything else is returned as it is."""
    if not isinstance(value, dict) or "role" in value:
        return value
    match value:
        case {"choices": [{"message": dict(message)}, *_]} | {"output": {"message": dict(message)}}:
            return message
        case {"candidates": [{"content": dict(content)}, *_]}:
            return {"role": "model", "parts": [], **content}
        case {"object": "response", "output": list(items)}:
            return {"object": "response", "output": items}
        case {"response": dict(response), "type": "response.completed" | "response.incomplete"}:
            return message_in(response)
    return value


def for_sdk(request: dict[str, Any]) -> dict[str, Any]:
    """Give a Converse request real bytes, in place, since boto3 would encode base64 text a second time."""
    if "modelId" in request:
        _decode_bytes([request.get("system"), request.get("messages")])
    return request


def _decode_bytes(value: Any) -> None:
    if isinstance(value, list):
        for item in value:
            _decode_bytes(item)
    elif isinstance(value, dict):
        for name, item in value.items():
            if name in ("bytes", "redactedContent") and isinstance(item, str):
                with suppress(ValueError):  # The API names what is wrong with it.
                    value[name] = urlsafe_b64decode(item + "==")
            elif name not in _USERS_JSON:
                _decode_bytes(item)
