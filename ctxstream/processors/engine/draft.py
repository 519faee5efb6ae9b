"""What both ways of running a pipeline hand to the last stage."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ctxstream.processors.engine.result import Step
from ctxstream.processors.formats.base import Format
from ctxstream.processors.ledger.ledger import Frame, Ledger
from ctxstream.processors.messages.message import Message
from ctxstream.processors.plugin.base import Compactor


@dataclass(slots=True)
class Draft:
    """A ledger of processed exchanges, not yet compacted."""

    ledger: Ledger
    frame: Frame
    compactors: tuple[Compactor, ...]
    steps: dict[str, Step]
    metadata: Mapping[str, Any]
    abort_reason: str | None = None
    counted_tokens: int | None = None
    """The total from which the steps' token changes were taken, if they add up to one."""


def frame_of(
    head: Iterable[Message], others: Iterable[Message], repairs_ends: bool, target: Format, known: Mapping[bytes, int]
) -> Frame:
    """`others` are the messages that processors put between the head and the conversation, or in the tail."""
    others = list(others)
    return Frame(
        target.rendered(tuple(head), known, head=True),
        target.rendered(tuple(message for message in others if message.origin.kind != "tail"), known),
        target.rendered(tuple(message for message in others if message.origin.kind == "tail"), known),
        repairs_ends,
    )
