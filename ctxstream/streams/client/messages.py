"""Messages as backends hold them, made plain. The SDKs are recognised by shape, and never imported."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel

from ctxstream.processors.messages.sdk_objects import message_in, plain

MessageLike = str | Mapping[str, Any] | BaseModel | Any
"""A user's text, a dict, an SDK's or a framework's message, or a model API's whole response."""


def is_one_message(value: MessageLike | Iterable[MessageLike]) -> bool:
    """False for a list or other iterable of messages."""
    return isinstance(value, str | Mapping | BaseModel) or not isinstance(value, Iterable)


def plain_message(message: Any) -> Any:
    """Anything unrecognised is passed on, for the worker to say what is wrong with it."""
    if isinstance(message, str):
        return {"role": "user", "content": message}
    match fields := message_in(plain(message)):
        case {"type": "message", "usage": _, "role": role, "content": content}:
            paused = {"stop_reason": "pause_turn"} if fields.get("stop_reason") == "pause_turn" else {}
            return {"role": role, "content": content, **paused}
    return fields
