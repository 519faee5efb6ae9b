"""Make conversations of a log of calls, each of which repeats the history so far.

A call that no other continues ends a conversation. Within one session, an app may also carry on from a history that
it has changed, and those calls are joined here.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from ctxstream.streams.files.call_tree import CallTree, Node
from ctxstream.streams.files.readers.base import Call, Chat, JsonObject, Skipped, dated

_MAX_OPEN_THREADS = 8
"""Of one session. Between its calls come others, such as a sub-agent's or one that writes a title."""


class _Said(NamedTuple):
    digest: bytes
    message: Any
    usage: Any = None
    """Of the call that this message answers."""
    call_held_all: bool = True
    """Whether that call held the whole history. If not, its usage must not correct any count."""

    def turn_fields(self) -> JsonObject:
        if self.call_held_all:
            return {"usage": self.usage | {"uncompacted": True}}
        return {"metadata": {"usage": self.usage}}


class _Thread(NamedTuple):
    """A conversation up to its latest call."""

    call: Call
    history: list[_Said]
    answer: list[_Said]

    def chat(self) -> Chat:
        call, said = self.call, self.history + self.answer
        fields = {index: one.turn_fields() for index, one in enumerate(said, len(call.messages)) if one.usage}
        messages = [*call.messages, *(one.message for one in said)]
        return Chat(call.session or call.name, messages, call.tools, fields, line=call.line)


def chats_in(tree: CallTree, skipped: Skipped) -> Iterator[Chat]:
    """The conversations, each with its last call's system prompt."""
    threads = (_thread(tree, call, path) for call, path in tree.last_calls())
    for _, session in groupby(threads, lambda thread: thread.call.session or object()):
        yield from (thread.chat() for thread in _joined(session, skipped))


def _thread(tree: CallTree, last: Call, path: list[Node]) -> _Thread:
    """A message has the time of the first call that held it, and the usage of the call that it answers."""
    history: list[_Said] = []
    answered, tools, start = None, None, 0
    for end, node in enumerate(path, 1):
        if call := last if end == len(path) else node.call:
            history += _said([(one.digest, one.message) for one in path[start:end]], call.at, answered)
            answered, tools, start = call, call.tools or tools, end
    answer = _said([(tree.digest(message), message) for message in last.answer], last.at, last)
    return _Thread(last._replace(tools=tools), history, answer)


def _said(messages: Sequence[tuple[bytes, Any]], at: int | None, answered: Call | None) -> list[_Said]:
    usage = answered.usage if answered and isinstance(answered.usage, dict) else None
    return [_Said(digest, dated(one, at), None if index else usage) for index, (digest, one) in enumerate(messages)]


def _joined(threads: Iterable[_Thread], skipped: Skipped) -> Iterator[_Thread]:
    unfinished: list[_Thread] = []
    for thread in threads:
        for index in reversed(range(len(unfinished))):
            if history := _carried_on(unfinished[index], thread, skipped):
                del unfinished[index]
                thread = thread._replace(history=history, answer=_from_partial_calls(thread.answer))
                break
        unfinished.append(thread)
        if len(unfinished) > _MAX_OPEN_THREADS:
            yield unfinished.pop(0)
    yield from sorted(unfinished, key=lambda thread: -len(thread.history))  # The first gets the session's own name.


def _carried_on(earlier: _Thread, later: _Thread, skipped: Skipped) -> list[_Said] | None:
    """The whole history, if the later call carries on from the earlier."""
    before, after = _digests(earlier.history), _digests(later.history)
    if shared := _overlap(before, after):  # The app drops its oldest messages.
        return earlier.history + _from_partial_calls(later.history[shared:])
    if later.call.is_outer:  # The app's trace holds only the new question.
        return earlier.history + earlier.answer + _from_partial_calls(later.history)
    kept = len(before) - 1
    has_answer = bool(earlier.answer) and after[kept + 1 : kept + 2] == _digests(earlier.answer[:1])
    if len(after) > len(before) and after[:kept] == before[:kept] and (kept or has_answer):
        skipped["message that a later call rewrote"] += 1  # Such as a question that was sent once with search results.
        return earlier.history[:kept] + later.history[kept:]
    return None


def _overlap(before: list[bytes], after: list[bytes]) -> int:
    """The most messages that end the one list and start the other."""
    sizes = range(min(len(before), len(after) - 1), 0, -1)
    return next((size for size in sizes if before[-size] == after[0] and before[-size:] == after[:size]), 0)


def _digests(said: list[_Said]) -> list[bytes]:
    return [one.digest for one in said]


def _from_partial_calls(said: list[_Said]) -> list[_Said]:
    return [one._replace(call_held_all=False) for one in said]
