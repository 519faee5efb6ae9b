"""Make conversations of a log of calls, each of which repeats the history so far.

The calls are kept on disk as a prefix tree of their messages, so each message is stored once and the calls may come in
any order. System prompts stay outside the tree, since they often hold the time. A call that no other continues ends a
conversation. Within one session, an app may also carry on from a history that it has changed; such calls are joined.
"""

import hashlib
import json
import pickle
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, groupby, takewhile
from typing import Any, NamedTuple

from cachetools import LRUCache

from ctxstream.replay.files.conversations import to_json
from ctxstream.replay.files.readers.base import Chat, JsonObject, LoggedCall, Skipped, dated
from ctxstream.streams.session.sync import message_digest

_SCHEMA = """
CREATE TABLE nodes (id BLOB PRIMARY KEY, parent BLOB, digest BLOB, message BLOB);
CREATE TABLE calls (
    id BLOB PRIMARY KEY, node BLOB, session BLOB, trace BLOB, response BLOB, is_outer INT, at INT, call BLOB
);
CREATE INDEX children ON nodes (parent);
CREATE INDEX calls_at_node ON calls (node);
CREATE INDEX calls_of_session ON calls (session);
CREATE INDEX calls_of_trace ON calls (trace, is_outer);
CREATE INDEX calls_by_response ON calls (response, session);
"""

_ADD_CALL = """
INSERT INTO calls VALUES (:id, :node, :session, :trace, :response, :is_outer, :at, :call)
ON CONFLICT DO UPDATE SET response = :response, call = :call WHERE :is_answered
"""

_LAST_CALLS = """
SELECT node, call FROM calls AS last
WHERE NOT EXISTS (SELECT 1 FROM nodes WHERE parent = last.node)
AND NOT (is_outer AND EXISTS (SELECT 1 FROM calls WHERE trace = last.trace AND NOT is_outer))
ORDER BY coalesce((SELECT min(rowid) FROM calls WHERE session = last.session), rowid), at, rowid
"""

_MAX_KNOWN_MESSAGES = 100_000
_MAX_OPEN_DIALOGUES = 8
"""A session's calls are mixed with others, such as a sub-agent's or one that writes a title."""


class _Node(NamedTuple):
    """A node holds one message on the way to a call."""

    digest: bytes
    message: Any
    call: LoggedCall | None
    """This is the first call whose history ends here. Its `messages` hold only its system prompt."""


class CallTree:
    """Add every call, then read the `last_calls`."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("", check_same_thread=False)  # Spills to disk when it grows.
        self._db.executescript(_SCHEMA)
        self._digests: LRUCache[bytes, bytes] = LRUCache(_MAX_KNOWN_MESSAGES)

    def add(self, call: LoggedCall) -> bool:
        """Return False if the call follows a response that is not in the log. A retry's answer replaces the first."""
        system = list(takewhile(_is_system, call.messages[:-1]))
        session = _key(call.session)
        followed, answer = self._response(call.follows, session)
        node = self._extend(followed or _key([call.session, call.is_outer]), [*answer, *call.messages[len(system) :]])
        row = {
            "id": _key([node.hex(), system, call.name, call.is_outer and call.trace]),
            "node": node,
            "session": session,
            "trace": _key(call.trace),
            "response": _key(call.response_id),
            "is_outer": call.is_outer,
            "at": call.at,
            "call": pickle.dumps(call._replace(messages=system)),
            "is_answered": bool(call.answer),
        }
        self._db.execute(_ADD_CALL, row)
        return bool(followed or not call.follows)

    def last_calls(self) -> Iterator[tuple[LoggedCall, list[_Node]]]:
        """Yield each call that no other continues, with its history. A session's calls come together, in time order."""
        for node, call in self._db.execute(_LAST_CALLS):
            yield pickle.loads(call), self._path(node)

    def digest(self, message: Any) -> bytes:
        """Hash the message without what changes when it is sent again, such as its cache mark."""
        exact = _hash(to_json(message))  # Most messages recur word for word, and are looked up.
        if exact not in self._digests:
            self._digests[exact] = message_digest(message).encode() if isinstance(message, dict) else exact
        return self._digests[exact]

    def close(self) -> None:
        self._db.close()

    def _response(self, response_id: Any, session: bytes | None) -> tuple[bytes | None, list[Any]]:
        """Return the node of the call that got this response, and its answer."""
        query = "SELECT node, call FROM calls WHERE response = ? AND session IS ?"
        row = self._db.execute(query, (_key(response_id), session)).fetchone()
        return (row[0], pickle.loads(row[1]).answer) if row else (None, [])

    def _extend(self, start: Any, messages: list[Any]) -> bytes:
        """Add the messages below a node, as far as they are new. Returns the last one's node."""
        digests = list(map(self.digest, messages))
        nodes: list[bytes] = list(accumulate(digests, lambda parent, digest: _hash(parent + digest), initial=start))
        for index in reversed(range(len(messages))):
            row = nodes[index + 1], nodes[index], digests[index], to_json(messages[index])
            if not self._db.execute("INSERT OR IGNORE INTO nodes VALUES (?, ?, ?, ?)", row).rowcount:
                break
        return nodes[-1]

    def _path(self, node: bytes) -> list[_Node]:
        path = []
        while row := self._db.execute("SELECT parent, digest, message FROM nodes WHERE id = ?", (node,)).fetchone():
            first = self._db.execute("SELECT call FROM calls WHERE node = ? ORDER BY at, rowid", (node,)).fetchone()
            node, digest, message = row
            path.append(_Node(digest, json.loads(message), first and pickle.loads(first[0])))
        return path[::-1]


def _is_system(message: Any) -> bool:
    return isinstance(message, dict) and message.get("role") in ("system", "developer")


def _key(value: Any) -> bytes | None:
    return None if value is None else _hash(to_json(value))


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]


class _Said(NamedTuple):
    digest: bytes
    message: Any
    usage: Any = None
    """This is the usage of the call that the message answers."""
    call_held_all: bool = True
    """If that call did not hold the whole history, its usage must not correct any count."""

    def turn_fields(self) -> JsonObject:
        if self.call_held_all:
            return {"usage": self.usage | {"uncompacted": True}}
        return {"metadata": {"usage": self.usage}}


class _Dialogue(NamedTuple):
    """A dialogue is a conversation up to its latest call."""

    call: LoggedCall
    history: list[_Said]
    answer: list[_Said]

    def chat(self) -> Chat:
        call, said = self.call, self.history + self.answer
        fields = {index: one.turn_fields() for index, one in enumerate(said, len(call.messages)) if one.usage}
        messages = [*call.messages, *(one.message for one in said)]
        return Chat(call.session or call.name, messages, call.tools, fields, line=call.line)


def chats_in(tree: CallTree, skipped: Skipped) -> Iterator[Chat]:
    """Yield the conversations, each with its last call's system prompt."""
    dialogues = (_dialogue(tree, call, path) for call, path in tree.last_calls())
    for _, session in groupby(dialogues, lambda dialogue: dialogue.call.session or object()):
        yield from (dialogue.chat() for dialogue in _joined(session, skipped))


def _dialogue(tree: CallTree, last: LoggedCall, path: list[_Node]) -> _Dialogue:
    """A message has the time of the first call that held it, and the usage of the call that it answers."""
    history: list[_Said] = []
    answered, tools, start = None, None, 0
    for end, node in enumerate(path, 1):
        if call := last if end == len(path) else node.call:
            history += _said([(one.digest, one.message) for one in path[start:end]], call.at, answered)
            answered, tools, start = call, call.tools or tools, end
    answer = _said([(tree.digest(message), message) for message in last.answer], last.at, last)
    return _Dialogue(last._replace(tools=tools), history, answer)


def _said(messages: Sequence[tuple[bytes, Any]], at: int | None, answered: LoggedCall | None) -> list[_Said]:
    usage = answered.usage if answered and isinstance(answered.usage, dict) else None
    return [_Said(digest, dated(one, at), None if index else usage) for index, (digest, one) in enumerate(messages)]


def _joined(dialogues: Iterable[_Dialogue], skipped: Skipped) -> Iterator[_Dialogue]:
    unfinished: list[_Dialogue] = []
    for dialogue in dialogues:
        for index in reversed(range(len(unfinished))):
            if history := _carried_on(unfinished[index], dialogue, skipped):
                del unfinished[index]
                dialogue = dialogue._replace(history=history, answer=_from_partial_calls(dialogue.answer))
                break
        unfinished.append(dialogue)
        if len(unfinished) > _MAX_OPEN_DIALOGUES:
            yield unfinished.pop(0)
    yield from sorted(unfinished, key=lambda dialogue: -len(dialogue.history))  # The first gets the session's own name.


def _carried_on(earlier: _Dialogue, later: _Dialogue, skipped: Skipped) -> list[_Said] | None:
    """Return the whole history if the later call carries on from the earlier one."""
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
    """Count the messages that both end the first list and start the second."""
    sizes = range(min(len(before), len(after) - 1), 0, -1)
    return next((size for size in sizes if before[-size] == after[0] and before[-size:] == after[:size]), 0)


def _digests(said: list[_Said]) -> list[bytes]:
    return [one.digest for one in said]


def _from_partial_calls(said: list[_Said]) -> list[_Said]:
    return [one._replace(call_held_all=False) for one in said]
