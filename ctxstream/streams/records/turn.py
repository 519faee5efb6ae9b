"""A turn is what a backend writes to `turns`."""

from typing import Annotated, Any, Literal, Self

from msgspec import Meta, Struct, convert
from pydantic import ConfigDict, Field, SkipValidation, WithJsonSchema, model_validator
from pydantic.json_schema import SkipJsonSchema

from ctxstream.processors.messages.schema import MAX_ID_LENGTH, FormatName, Identifier, MessageShape
from ctxstream.processors.settings.validation import StrictModel

MAX_TURN_BYTES = 8 * 2**20
MAX_TURN_MESSAGES = 10_000
MAX_NESTING = 64
_READ_FIELDS = {"session_id", "id", "op", "owner", "limit", "before", "lookup", "metadata", "reply_partition"}
_ONLY_FOR = {"read": ("limit", "before"), "replace": ("if_absent",), "sync": ("dry_run", "omitted", "edits", "aborted")}

_OTHER_SHAPES = {
    "type": "object",
    "description": "A message in another of the formats that `format` names.",
    "properties": {"role": {"enum": ["system", "developer", "user", "assistant", "model", "tool", "function", None]}},
}
AnyMessage = Annotated[MessageShape | Annotated[dict[str, Any], WithJsonSchema(_OTHER_SHAPES)], SkipValidation]
"""Ingest checks each message by its own format."""
_Identifier = Annotated[str, Meta(min_length=1, max_length=MAX_ID_LENGTH)]
_Scalar = str | float | bool | None


class Snippet(StrictModel):
    """A piece of knowledge or a memory, shown until the next user message."""

    text: str
    id: str | None = None
    source: str | None = None


class Omitted(StrictModel):
    """What the sender leaves out of a `sync`, since the session should hold it. See `session.sync`."""

    through: Identifier | None = None
    """The id of the last message that is left out."""
    system: Identifier | None = None
    settings: Identifier | None = None


class HeldEdits(StrictModel):
    """The edits that the gateway has for the session. See `reply.Edits`."""

    digest: str = Field(max_length=MAX_ID_LENGTH)
    forwarded: bool
    """Whether it has already sent this turn's request to the model with them."""
    called_at: int | None = None
    """When the call came, in epoch milliseconds, if its turn is sent afterwards."""


class Turn(StrictModel):
    """One change to a session: usually a new message."""

    model_config = ConfigDict(strict=True)

    session_id: Identifier | None = None
    """Defaults to the record's key."""
    id: Identifier | None = None
    """Names the turn, so that sending it again adds nothing. Defaults to the record's position."""
    op: Literal["append", "replace", "sync", "edit", "delete", "forget", "read"] = "append"
    owner: Identifier | None = None
    """Whose session this is. The first one given lasts until `forget`, and every later turn must name it."""
    message: AnyMessage | None = None
    messages: list[AnyMessage] | None = Field(None, max_length=MAX_TURN_MESSAGES)
    format: FormatName | None = None
    """The format of the turn's messages. Unset: each one's is recognized."""
    message_id: Identifier | None = None
    """The message to edit or delete."""
    if_absent: bool = False
    """With `replace`: leave an existing history alone."""
    dry_run: bool = False
    """With `sync`: answer, and leave the session as it was."""
    omitted: SkipJsonSchema[Omitted | None] = None
    """With it, `sync` drops stored messages only with `rewind`, and answers any mismatch with an `outline`."""
    edits: SkipJsonSchema[HeldEdits | None] = None
    """With it, `sync` is answered with `edits` instead of a request."""
    aborted: SkipJsonSchema[list[Identifier] | None] = Field(None, max_length=MAX_TURN_MESSAGES)
    """With `sync`: the `aborted` of the outline of a session from which this one has forked."""
    limit: int | None = Field(None, ge=1, le=2**31)
    """With `read`: the most messages to return, counted from the newest."""
    before: Identifier | None = None
    """With `read`: return only messages that precede this one."""
    lookup: SkipJsonSchema[dict[str, Any] | None] = None
    """With `read`: the arguments of a call to `read_history`. The reply has its `page`, and no history."""
    parent_id: Identifier | None = None
    """The message that this turn follows."""
    rewind: bool = False
    """Drop whatever came after `parent_id`."""
    settings: dict[str, Any] | None = None
    """Lasting settings, merged by top-level key. Null resets one."""
    overrides: dict[str, Any] | None = None
    """Settings for this reply alone."""
    knowledge: list[Snippet] | None = None
    memories: list[Snippet] | None = None
    usage: dict[str, Any] | None = None
    """The model API's usage object for the session's previous request, as it came."""
    overflow: str | None = Field(None, min_length=1)
    """The model API's error, if it refused the previous request as too long. The reply is a smaller request."""
    emit: bool | None = None
    """Forces or suppresses the request."""
    metadata: Any = None
    """Echoed in the reply."""
    reply_partition: int | None = Field(None, ge=0)

    @model_validator(mode="after")
    def _fields_suit_the_op(self) -> Self:
        op, has_messages = self.op, self.message is not None or self.messages is not None
        given = {name for name in self.model_fields_set if getattr(self, name)}
        if op == "read" and (extra := given - _READ_FIELDS):
            raise ValueError(f"{min(extra)}: read takes none")
        for only, names in _ONLY_FOR.items():
            if op != only and (extra := given.intersection(names)):
                raise ValueError(f"{min(extra)}: applies to {only} only")
        if self.message is not None and self.messages is not None:
            raise ValueError("message: give message or messages, not both")
        if (op in ("edit", "delete")) != (self.message_id is not None):
            raise ValueError("message_id: needed by edit and delete, and by no other op")
        if op == "edit" and self.message is None:
            raise ValueError("message: edit needs the new message")
        if op in ("replace", "sync") and not has_messages:
            raise ValueError(f"messages: {op} needs the whole history")
        if op == "sync" and self.parent_id is not None:
            raise ValueError("parent_id: sync takes none")
        if op in ("delete", "forget") and has_messages:
            raise ValueError(f"message: {op} takes none")
        if op == "forget" and given & {"settings", "knowledge", "memories", "emit"}:
            raise ValueError("op: forget takes no settings, knowledge, memories or emit")
        if self.rewind and not self.omitted and (self.parent_id is None or op != "append"):
            raise ValueError("rewind: needs op append and a parent_id")
        if self.overflow and (op == "forget" or self.emit is False):
            raise ValueError("overflow: asks for a request, which this turn rules out")
        has_work = given & {"message", "messages", "rewind", "emit", "settings", "overflow"}
        if op == "append" and not has_work and (self.knowledge, self.memories, self.usage, self.owner) == (None,) * 4:
            raise ValueError("message: the turn has no message, and nothing else to do")
        return self


class _Function(Struct, forbid_unknown_fields=True):
    name: str
    arguments: str


class _Call(Struct, forbid_unknown_fields=True):
    id: str
    function: _Function
    type: Literal["function"] = "function"


class _Message(Struct, forbid_unknown_fields=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | None
    name: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    id: _Identifier | None = None
    created_at: str | float | None = None
    pinned: bool | None = None


class _Turn(Struct, forbid_unknown_fields=True):
    message: _Message
    session_id: _Identifier | None = None
    id: _Identifier | None = None
    op: Literal["append"] = "append"
    parent_id: _Identifier | None = None
    emit: bool | None = None
    metadata: dict[str, _Scalar] | _Scalar = None
    reply_partition: Annotated[int, Meta(ge=0)] | None = None


def is_plain_turn(fields: object) -> bool:
    """Tell quickly whether a turn only adds one message of text, calls or a result, as most turns do.

    This takes a tenth of the work of the full check. It must accept only what `Turn` and a message's own check accept.
    """
    try:
        convert(fields, _Turn)
    except ValueError:
        return False
    return True
