"""Most turns add one message of text, calls or a result. Telling that takes a tenth of the work of checking any turn.

This may accept only what `Turn` and the message's own check accept. Whatever it does not accept goes to those.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct, json

from ctxstream.processors.messages.json_text import REFUSED
from ctxstream.processors.messages.schema import MAX_ID_LENGTH

_Identifier = Annotated[str, Meta(min_length=1, max_length=MAX_ID_LENGTH)]
_Scalar = str | float | bool | None


class _Closed(Struct, forbid_unknown_fields=True):
    pass


class _Function(_Closed):
    name: str
    arguments: str


class _Call(_Closed):
    id: str
    function: _Function
    type: Literal["function"] = "function"


class _Message(_Closed):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | None
    name: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    id: _Identifier | None = None
    created_at: str | float | None = None
    pinned: bool | None = None


class _Turn(_Closed):
    message: _Message
    session_id: _Identifier | None = None
    id: _Identifier | None = None
    op: Literal["append"] = "append"
    parent_id: _Identifier | None = None
    emit: bool | None = None
    metadata: dict[str, _Scalar] | _Scalar = None
    reply_partition: Annotated[int, Meta(ge=0)] | None = None


_decode = json.Decoder(_Turn).decode


def is_plain_turn(value: bytes) -> bool:
    """True only for a valid turn."""
    try:
        _decode(value)
    except REFUSED:
        return False
    return True
