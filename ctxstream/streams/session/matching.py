"""Recognize a message that is sent again, by its content. The op `sync` and the gateway share these hashes."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from typing import Any

import orjson

from ctxstream.processors.formats.reading import opens_with, stored_message
from ctxstream.processors.pausing import may_pause

_INCIDENTAL = {
    *("cache_control", "cachePoint", "prompt_cache_breakpoint"),
    *("annotations", "logprobs", "finish_reason", "index", "parsed", "parsed_arguments", "parsed_output"),
    *("provider_specific_fields", "providerOptions"),
}
_HOLD_PARTS = ("content", "output", "parts", "tool_calls")
"""Anything else, such as a call's arguments, is the sender's own and is compared as it is."""
_TEXT_TYPES = ("text", "input_text", "output_text")
_OWN_DIGITS = 8


def digest(data: bytes) -> str:
    """96 bits of SHA-256, in hexadecimal."""
    return hashlib.sha256(data).hexdigest()[:24]


def message_digest(fields: dict[str, Any]) -> str:
    """Equal for messages that differ only in cache marks, annotations, empty fields, or text as a string or a block."""
    essence = _essence(fields)
    if "role" in essence and essence.pop("type", None) is None:
        essence.pop("id", None)  # An application's own, which the model API never sees.
    try:
        return digest(orjson.dumps(essence, option=orjson.OPT_SORT_KEYS))
    except orjson.JSONEncodeError:  # An integer beyond 64 bits.
        return digest(json.dumps(essence, sort_keys=True).encode())


def chained_ids(messages: Iterable[dict[str, Any]], after: str = "") -> list[str]:
    """For each message, a hash of it and all before it. `after` is the id of the one that precedes them."""
    ids = []
    for fields in messages:
        may_pause()
        own = message_digest(fields)
        ids.append(after := digest((after + own).encode()) + own[:_OWN_DIGITS])
    return ids


def same_message(one_id: str, other_id: str) -> bool:
    """Whether two ids are of the same message, whatever came before it."""
    return one_id[-_OWN_DIGITS:] == other_id[-_OWN_DIGITS:]


def system_length(messages: Sequence[tuple[dict[str, Any], str | None]]) -> int:
    """How many of these valid messages, each with its format, make up the system prompt that opens them."""
    opens = (opens_with(stored_message(fields, format, 0, "", None, True)) for fields, format in messages)
    return next((index for index, does in enumerate(opens) if not does), len(messages))


def system_digest(bodies: Iterable[bytes]) -> str:
    """Of the system messages as JSON. They must agree byte for byte, since a change costs the session nothing."""
    return digest(b",".join(bodies))


def _essence(fields: dict[str, Any]) -> dict[str, Any]:
    essence = {}
    for name, value in fields.items():
        if name in _HOLD_PARTS and type(value) is list:
            value = _essence_of_parts(value)
        is_default = (name, value) == ("status", "completed") or not (value or type(value) in (int, float))
        if not is_default and name not in _INCIDENTAL:
            essence[name] = value
    return essence


def _essence_of_parts(given: list[Any]) -> Any:
    parts = [part for one in given if (part := _essence(one) if type(one) is dict else one) != {}]
    match parts:
        case [{"type": kind, "text": text} as only] if len(only) == 2 and kind in _TEXT_TYPES:
            return text
    return parts
