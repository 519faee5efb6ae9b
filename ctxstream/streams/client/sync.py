"""Make a session equal to a history that the caller holds whole, and send only the part that the session lacks.

Each turn carries hashes of what it leaves out, and the worker applies it only if they match. So a wrong guess about a
session costs a round trip or some compaction, and can never put another conversation's words into a request.
"""

from bisect import bisect_right
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

from ctxstream.processors.messages.json_text import JsonObject, dumps
from ctxstream.processors.messages.message import SYSTEM_ROLES
from ctxstream.streams.client.errors import TooLarge
from ctxstream.streams.records.reply import Outline, Reply
from ctxstream.streams.records.turn import MAX_TURN_BYTES, MAX_TURN_MESSAGES
from ctxstream.streams.session.sync import system_digest

Ask = Callable[[JsonObject], Awaitable[Reply]]
"""It sends a turn, and raises as `Transport.ask` does."""
_FULL_TURN = MAX_TURN_BYTES * 7 // 8


class Held(NamedTuple):
    """These are the hashes of what a session is taken to hold. Whatever has no hash here is sent."""

    through: str | None = None
    """This is the id of its last message."""
    system: str | None = None
    settings: str | None = None


@dataclass(frozen=True)
class WholeHistory:
    """This is a conversation as one model call has it. `roles` and `ids` have one item for each of `messages`."""

    format: str
    settings: JsonObject
    system: Sequence[JsonObject]
    messages: Sequence[JsonObject]
    roles: Sequence[str | None]
    ids: Sequence[str]
    """They come from `session.sync.chained_ids`."""
    settings_digest: str | None = None
    """Without it, every turn repeats the settings."""
    sizes: Sequence[int] = ()
    """If each message's length as JSON is known, a long history is split without being written out."""

    @cached_property
    def hashes(self) -> Held:
        """A session holds these once it has taken this history."""
        return Held(self.ids[-1] if self.ids else None, system_digest(map(dumps, self.system)), self.settings_digest)

    @cached_property
    def last_answer(self) -> int:
        """This is the index at which the model's last answer starts, or 0."""
        index = len(self.roles)
        for wanted in (False, True):
            while index and (self.roles[index - 1] == "assistant") is wanted:
                index -= 1
        return index

    def previous_call(self) -> Held:
        """Guess that the session holds all that came before the model's last answer."""
        return self.hashes._replace(through=self.ids[self.last_answer - 1]) if self.last_answer else Held()

    def compare(self, outline: Outline) -> tuple[int, list[str]]:
        """Return how many of the messages the session holds, and the ids of those that it holds beyond them."""
        counts = {one: count for count, one in enumerate(self.ids, 1)}
        shared = next((at + 1 for at in reversed(range(len(outline.ids))) if outline.ids[at] in counts), 0)
        return counts[outline.ids[shared - 1]] if shared else 0, outline.ids[shared:]


async def sync(
    ask: Ask,
    history: WholeHistory,
    held: Held,
    fields: Mapping[str, Any],
    may_rewind: Callable[[Outline], bool] = lambda _: True,
) -> Reply:
    """Return the reply with the request, or else with the outline of a session that `may_rewind` has spared.

    `held` is the first guess. `fields`, which name the session, are added to the turns.
    """
    rewind = False
    while True:
        reply = await _send(ask, history, held, {**fields, "rewind": rewind})
        if (outline := reply.outline) is None or not may_rewind(outline):
            return reply
        kept, _ = history.compare(outline)
        found = Held(history.ids[kept - 1] if kept else None, outline.system, outline.settings)
        # If a rewind has failed already, the session must start anew, and a turn that leaves nothing out cannot miss.
        held, rewind = Held() if rewind else found, True
        fields = {**fields, "usage": None}  # It belongs to a request that is not the session's last.


async def _send(ask: Ask, history: WholeHistory, held: Held, fields: JsonObject) -> Reply:
    """Send one turn, or several if one would be too large."""
    count, most = len(history.ids), MAX_TURN_MESSAGES - len(history.system)
    start = next(end for end in range(count, 0, -1) if history.ids[end - 1] == held.through) if held.through else 0
    while held.system != history.hashes.system and 0 < start < count and history.roles[start] in SYSTEM_ROLES:
        start -= 1  # It would be taken for a part of the system prompt.
    while True:
        fitting = bisect_right(list(accumulate(history.sizes[start:])), _FULL_TURN) if history.sizes else most
        end = min(count, start + min(most, max(fitting, 1)))
        if end < count and fields.get("dry_run"):
            raise TooLarge("the messages that are new do not fit into one turn")
        ending = {"emit": True} if end == count else {"emit": False, "usage": None, "overflow": None}
        given = {name: value for name, value in (fields | ending).items() if value is not None}
        try:
            reply = await ask(_turn(history, held, start, end) | given)
        except TooLarge as error:
            if error.reply or (most := (end - start) // 2) < 1:
                raise
            continue
        if end == count or reply.outline:
            return reply
        start, held = end, history.hashes


def _turn(history: WholeHistory, held: Held, start: int, end: int) -> JsonObject:
    turn: JsonObject = {"op": "sync", "format": history.format, "messages": history.messages[start:end]}
    omitted = turn["omitted"] = {"through": history.ids[start - 1]} if start else {}
    if held.system == history.hashes.system:
        omitted["system"] = held.system
    else:
        turn["messages"] = [*history.system, *turn["messages"]]
    if held.settings and held.settings == history.settings_digest:
        omitted["settings"] = held.settings
    else:
        turn["settings"] = history.settings
    return turn
