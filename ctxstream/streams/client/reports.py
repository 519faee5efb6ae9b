"""What a model API said about the last request, as the turn fields `usage` and `overflow`."""

from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

_USAGE_NAMES = ("usage", "usage_metadata", "usageMetadata")


def usage_in(messages: Sequence[object]) -> Any:
    """The usage of the last model response among the messages, or None."""
    for message in reversed(messages):
        for name in _USAGE_NAMES:
            usage = message.get(name) if isinstance(message, Mapping) else getattr(message, name, None)
            if isinstance(usage, Mapping | BaseModel) or is_dataclass(usage):
                return usage
    return None


def plain_reports(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A turn's `usage` and `overflow` as JSON values, since SDKs give an object and an exception."""
    plain = {}
    if "usage" in fields:
        plain["usage"] = to_jsonable_python(fields["usage"], exclude_none=True, serialize_unknown=True)
    if "overflow" in fields:
        plain["overflow"] = str(fields["overflow"])
    return plain
