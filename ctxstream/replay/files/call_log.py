"""Make conversations of a log of calls, each of which repeats the history so far.

The calls are kept on disk as a prefix tree of their messages, so each message is stored once and the calls may come in
any order. System prompts stay outside the tree, since they often hold the time. A call that no other continues ends a
conversation. Within one session, an app may also carry on from a history that it has changed; such calls are joined.
"""

import hashlib
import json
import pickle
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate, groupby, takewhile
from typing import Any, NamedTuple

from cachetools import LRUCache
from msgspec.structs import replace

from ctxstream.processors.formats.reading.fields import lookup
from ctxstream.replay.files.own_format import to_json
from ctxstream.replay.files.readers.base import Chat, JsonObject, LoggedCall
from ctxstream.replay.files.readers.shapes import dated
from ctxstream.replay.scratch import ScratchDatabase
from ctxstream.streams.session.sync import message_digest

_SCHEMA = """
CREATE TABLE nodes (id BLOB PRIMARY KEY, parent BLOB, digest BLOB, message BLOB);
CREATE TABLE calls (id BLOB PRIMARY KEY, node, session, trace, response, is_outer, at, call);
CREATE INDEX children ON nodes (parent);
CREATE INDEX calls_at_node ON calls (node);
CREATE INDEX calls_of_session ON calls (session);
CREATE INDEX calls_of_trace ON calls (trace, is_outer);
CREATE INDEX calls_by_response ON calls (response, session);
"""
_ADD_CALL = """
INSERT INTO calls VALUES (?, ?, ?, ?, ?, ?, ?, ?)
ON CONFLICT DO UPDATE SET response = excluded.response, call = excluded.call WHERE ?
"""
_LAST_CALLS = """
SELECT node, call FROM calls AS last
WHERE NOT EXISTS (SELECT 1 FROM nodes WHERE parent = last.node)
AND NOT (is_outer AND EXISTS (SELECT 1 FROM calls WHERE trace = last.trace AND NOT is_outer))
ORDER BY coalesce((SELECT min(rowid) FROM calls WHERE session = last.session), rowid), at, rowid
"""
_NODE = """
SELECT parent, digest, message, (SELECT call FROM calls WHERE node = ?1 ORDER BY at, rowid) FROM nodes WHERE id = ?1
"""
_MAX_KNOWN_MESSAGES = 100_000
_MAX_OPEN_DIALOGUES = 8
"""A session's calls are mixed with others, such as a sub-agent's or one that writes a title."""


class _Said(NamedTuple):
    digest: bytes
    message: Any
    usage: Any = None
    """This is the usage of the call that the message answers."""
    call_held_all: bool = True
    """If that call did not hold the whole history, its usage must not correct any count."""

    def turn_fields(self) -> JsonObject:
        usage = self.usage
        return {"usage": usage | {"uncompacted": True}} if self.call_held_all else {"metadata": {"usage": usage}}


class _Dialogue(NamedTuple):
    """A dialogue is a conversation up to its latest call, whose `messages` hold only its system prompt."""

    call: LoggedCall
    history: list[_Said]
    answer: list[_Said]


class CallLog:
    """Add every call, and then read the `chats`."""

    def __init__(self, skipped: Counter[str]) -> None:
        self._skipped, self._db = skipped, ScratchDatabase()
        self._db.executescript(_SCHEMA)
        self._digests: LRUCache[bytes, bytes] = LRUCache(_MAX_KNOWN_MESSAGES)

    def add(self, call: LoggedCall) -> bool:
        """Return False if the call follows a response that is not in the log. A retry's answer replaces the first."""
        system = list(takewhile(lambda one: lookup(one, "role") in ("system", "developer"), call.messages[:-1]))
        start, messages, session = _key([call.session, call.is_outer]), call.messages[len(system) :], _key(call.session)
        query = "SELECT node, call FROM calls WHERE response = ? AND session IS ?"
        if followed := self._db.execute(query, (_key(call.follows), session)).fetchone():
            start, messages = followed[0], [*pickle.loads(followed[1]).answer, *messages]
        node = self._extend(start, messages)
        identity = _key([node.hex(), system, call.name, call.is_outer and call.trace])
        row = identity, node, session, _key(call.trace), _key(call.response_id), call.is_outer, call.at
        kept = replace(call, messages=system, usage=call.usage if isinstance(call.usage, dict) else None)
        self._db.execute(_ADD_CALL, (*row, pickle.dumps(kept), bool(call.answer)))
        return bool(followed or not call.follows)

    def chats(self) -> Iterator[Chat]:
        """Yield the conversations, each with its last call's system prompt. A session's calls come in time order."""
        dialogues = (self._dialogue(node, pickle.loads(call)) for node, call in self._db.execute(_LAST_CALLS))
        for _, session in groupby(dialogues, lambda dialogue: dialogue.call.session or object()):
            for call, history, answer in self._joined(session):
                said = history + answer
                fields = {index: one.turn_fields() for index, one in enumerate(said, len(call.messages)) if one.usage}
                messages = [*call.messages, *(one.message for one in said)]
                yield Chat(call.session or call.name, messages, call.tools, turn_fields=fields, line=call.line)

    def _digest(self, message: Any) -> bytes:
        """Hash the message without what changes when it is sent again, such as its cache mark."""
        exact = _hash(to_json(message))  # Most messages recur word for word, and are looked up.
        if exact not in self._digests:
            self._digests[exact] = message_digest(message).encode() if isinstance(message, dict) else exact
        return self._digests[exact]

    def _extend(self, start: Any, messages: list[Any]) -> bytes:
        """Add the messages below a node, as far as they are new. Returns the last one's node."""
        digests = list(map(self._digest, messages))
        nodes: list[bytes] = list(accumulate(digests, lambda parent, digest: _hash(parent + digest), initial=start))
        for index in reversed(range(len(messages))):
            row = nodes[index + 1], nodes[index], digests[index], to_json(messages[index])
            if not self._db.execute("INSERT OR IGNORE INTO nodes VALUES (?, ?, ?, ?)", row).rowcount:
                break
        return nodes[-1]

    def _dialogue(self, node: bytes, last: LoggedCall) -> _Dialogue:
        """A message has the time of the first call that held it, and the usage of the call that it answers."""
        history: list[_Said] = []
        at, tools = last.at, last.tools
        while row := self._db.execute(_NODE, (node,)).fetchone():  # From the last message back to the first.
            node, digest, message, call = row
            if call and history:
                call = pickle.loads(call)
                at, tools, history[-1] = call.at, tools or call.tools, history[-1]._replace(usage=call.usage)
            history.append(_Said(digest, dated(json.loads(message), at)))
        answer = [
            _Said(self._digest(message), dated(message, last.at), None if index else last.usage)
            for index, message in enumerate(last.answer)
        ]
        return _Dialogue(replace(last, tools=tools), history[::-1], answer)

    def _joined(self, dialogues: Iterable[_Dialogue]) -> Iterator[_Dialogue]:
        """Join one session's dialogues. The longest comes first, and so gets the session's own name."""
        unfinished: list[_Dialogue] = []
        for dialogue in dialogues:
            for index in reversed(range(len(unfinished))):
                if history := self._carried_on(unfinished[index], dialogue):
                    del unfinished[index]
                    dialogue = _Dialogue(dialogue.call, history, _of_partial_calls(dialogue.answer))
                    break
            unfinished.append(dialogue)
            if len(unfinished) > _MAX_OPEN_DIALOGUES:
                yield unfinished.pop(0)
        yield from sorted(unfinished, key=lambda dialogue: -len(dialogue.history))

    def _carried_on(self, earlier: _Dialogue, later: _Dialogue) -> list[_Said] | None:
        """Return the whole history if the later call carries on from the earlier one."""
        before, after = ([one.digest for one in dialogue.history] for dialogue in (earlier, later))
        for shared in range(min(len(before), len(after) - 1), 0, -1):
            if before[-shared] == after[0] and before[-shared:] == after[:shared]:  # The app drops its oldest messages.
                return earlier.history + _of_partial_calls(later.history[shared:])
        if later.call.is_outer:  # The app's trace holds only the new question.
            return earlier.history + earlier.answer + _of_partial_calls(later.history)
        kept = len(before) - 1
        if len(after) <= len(before) or after[:kept] != before[:kept]:
            return None
        if not kept and not (earlier.answer and after[1] == earlier.answer[0].digest):
            return None
        self._skipped["message that a later call rewrote"] += 1  # Such as a question sent once with search results.
        return earlier.history[:kept] + later.history[kept:]


def _of_partial_calls(said: list[_Said]) -> list[_Said]:
    return [one._replace(call_held_all=False) for one in said]


def _key(value: Any) -> bytes | None:
    return None if value is None else _hash(to_json(value))


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]
