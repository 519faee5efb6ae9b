"""Keep the messages that a guard plugin aborted away from the model.

They stay in the stored history, so that a sender can still name, delete or resend them, but the engine is not given
them. Each is also known by a hash, because a sender that keeps its own history will send it again.
"""

from collections.abc import Sequence
from itertools import islice, takewhile

from ctxstream.processors.formats.reading import read
from ctxstream.processors.messages.message import StoredMessage
from ctxstream.streams.session.ops import Change, Fields
from ctxstream.streams.session.sync import message_digest
from ctxstream.streams.storage.rows import NOWHERE, Aborted

_REMEMBERED_BEYOND_HISTORY = 100


def hide_repeats(change: Change) -> None:
    """Hide what the turn wrote if it was aborted before. A hidden message that is edited to other words shows again."""
    row, seqs = change.row, {one.digest: one.seq for one in change.aborted}
    written = {one.position: _digest(one) for one in (*row.append, *([row.edit] if row.edit else []))}
    earlier = [one._replace(position=NOWHERE) if one.position in written else one for one in change.aborted]
    repeats = [Aborted(position, digest, seqs[digest]) for position, digest in written.items() if digest in seqs]
    _keep(change, [*earlier, *repeats])


def reveal_if_asked_again(change: Change, turn: Fields) -> list[Aborted]:
    """If the turn asks for an answer to hidden messages, show them to the guard again, and return their marks."""
    is_retry = change.row.turn_id is None
    if not (is_retry or change.row.append or turn.get("parent_id") or turn.get("op") in ("replace", "sync")):
        return []
    first = change.row.append[0].position if change.row.append else 0
    marks = {one.position: one for one in change.aborted if one.position >= first}
    hidden = [marks[one.position] for one in takewhile(lambda one: one.position in marks, reversed(change.history))]
    again = list(takewhile(lambda one: one.seq == hidden[0].seq, hidden))
    change.aborted = tuple(one for one in change.aborted if one not in again)
    return again


def allow(change: Change, again: Sequence[Aborted]) -> None:
    """The guard has let these through, so their words are no longer held against a later message."""
    digests = {one.digest for one in again}
    _keep(change, [one._replace(digest="") if one.digest in digests else one for one in change.aborted])


def hide_newest(change: Change) -> None:
    """Hide what the aborted request was to answer: the turn's last questions, or tool results with their calls."""
    history, new = change.shown_history, {one.position for one in change.row.append}
    unanswered = list(takewhile(lambda one: one.kind not in ("assistant", "head"), reversed(history)))
    chosen = [one for one in unanswered if one.position in new] or list(islice(reversed(history), 1))
    if any(message.role == "tool" for one in chosen for message in read(one)):
        calls = takewhile(_is_call, islice(reversed(history), len(unanswered), None))
        chosen = [*unanswered, *calls]
    if earlier := {one.position for one in chosen} - new:
        change.memory = change.memory.after_change(min(earlier))
    _keep(change, [*change.aborted, *(Aborted(one.position, _digest(one), change.row.seq) for one in chosen)])


def _keep(change: Change, marks: list[Aborted]) -> None:
    stored = {one.position for one in change.history}
    held = [one for one in marks if one.position in stored]
    known = {"", *(one.digest for one in held)}
    gone = {one.digest: one for one in marks if one.digest not in known}
    change.aborted = (*list(gone.values())[-_REMEMBERED_BEYOND_HISTORY:], *held)


def _is_call(message: StoredMessage) -> bool:
    """Reasoning that is stored apart from its call counts too."""
    return message.kind == "assistant" and any(one.tool_calls or not one.text for one in read(message))


def _digest(message: StoredMessage) -> str:
    return message_digest(message.fields())
