"""Keep a log's calls on disk as a prefix tree of their messages.

Each message is stored once, however many calls repeat it, and the calls may come in any order. System prompts stay
outside the tree, since they often hold the time.
"""

import hashlib
import json
import pickle
import sqlite3
from collections.abc import Iterator
from itertools import accumulate, takewhile
from typing import Any, NamedTuple

from ctxstream.streams.files.conversations import to_json
from ctxstream.streams.files.readers.base import Call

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
_VARIES_BETWEEN_CALLS = {"cache_control", "cachePoint", "finish_reason", "providerOptions"}
_MAX_KNOWN_MESSAGES = 100_000


class Node(NamedTuple):
    """A message on the way to a call. Messages that an app would call the same have the same `digest`."""

    digest: bytes
    message: Any
    call: Call | None
    """The first call whose history ends here. Its `messages` are only its system prompt."""


class CallTree:
    """Add every call, then read the `last_calls`."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("", check_same_thread=False)  # Spills to disk when it grows.
        self._db.executescript(_SCHEMA)
        self._digests: dict[bytes, bytes] = {}

    def add(self, call: Call) -> bool:
        """False if the call follows a response that no earlier one gave. Of retries, the last answer is kept."""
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

    def last_calls(self) -> Iterator[tuple[Call, list[Node]]]:
        """Each call that no other continues, with its history. A session's come together, in order of time."""
        for node, call in self._db.execute(_LAST_CALLS):
            yield pickle.loads(call), self._path(node)

    def digest(self, message: Any) -> bytes:
        """Ignores what changes when a message is sent again, such as its cache mark."""
        exact = _hash(to_json(message))  # Most messages recur word for word, and are looked up.
        if exact not in self._digests:
            if len(self._digests) >= _MAX_KNOWN_MESSAGES:
                self._digests.clear()
            self._digests[exact] = _hash(json.dumps(_essence(message), sort_keys=True).encode())
        return self._digests[exact]

    def close(self) -> None:
        """Delete what is on disk."""
        self._db.close()

    def _response(self, response_id: Any, session: bytes | None) -> tuple[bytes | None, list[Any]]:
        """The node of the call that got this response, and its answer."""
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

    def _path(self, node: bytes) -> list[Node]:
        path = []
        while row := self._db.execute("SELECT parent, digest, message FROM nodes WHERE id = ?", (node,)).fetchone():
            first = self._db.execute("SELECT call FROM calls WHERE node = ? ORDER BY at, rowid", (node,)).fetchone()
            node, digest, message = row
            path.append(Node(digest, json.loads(message), first and pickle.loads(first[0])))
        return path[::-1]


def _essence(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _essence(one) for name, one in value.items() if one and name not in _VARIES_BETWEEN_CALLS}
    if not isinstance(value, list):
        return value
    match items := [one for one in map(_essence, value) if one != {}]:
        case [{"type": "text", "text": text}]:
            return text
    return items


def _is_system(message: Any) -> bool:
    return isinstance(message, dict) and message.get("role") in ("system", "developer")


def _key(value: Any) -> bytes | None:
    return None if value is None else _hash(to_json(value))


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]
