"""Drive one session through ingest and the step, as a worker does, keeping its rows in a dict."""

import json

from ctxstream.processors.engine.engine import run_blocking
from ctxstream.streams.config import Configuration
from ctxstream.streams.records.ingest import ingest
from ctxstream.streams.records.reply import Reply
from ctxstream.streams.records.wire import Record
from ctxstream.streams.session import Session, step
from ctxstream.streams.storage.codec import decode_event, encode_event, encode_row

START = 1_800_000_000_000
WITH_LLM = {"summarizer": {"model": "small", "base_url": "http://127.0.0.1:9/v1"}}


def restore(rows, session_id="s"):
    return Session(session_id).load(sorted(rows.items()))


def stored_state(session):
    """Return all of a session that its rows hold, as a comparable value."""
    names = "offset seq active_at ended owner resends erased_at next_position floor settings masks snippets memory"
    state = {name: getattr(session, name) for name in [*names.split(), "aborted", "sources"]}
    return state | {"history": list(session.history), "turns": list(session.turns.items())}


class Driver:
    def __init__(self, **config):
        self.config = Configuration(config)
        self.session = Session("s")
        self.rows, self.offset, self.now = {}, -1, START
        self.outputs = self.event = None
        self.summary_requests = []
        self.written = self.sent = 0

    def send(self, message=None, **turn):
        value = json.dumps(turn | ({"message": message} if message else {})).encode()
        self.now, self.sent = self.now + 1000, max(self.sent, self.offset + 1) + 1
        return self.deliver(ingest(Record(0, self.sent - 1, self.now, b"s", value)).event)

    def play(self, messages):
        return [self.send(message, id=f"t{self.offset + 1}") for message in messages]

    def deliver(self, event):
        self.offset += 1
        self.event = event
        logged = decode_event(Record(0, self.offset, self.now, b"s", encode_event(event)))
        may_suspend = any(one.is_async for engine in self.config.engines.values() for one in engine.processors)
        row, self.outputs = run_blocking(step(self.session, self.offset, logged, self.config), may_suspend)
        if row is not None:
            self.rows[self.offset] = encode_row(row)
            self.written += len(encode_row(row))
        self.session.apply(row, self.outputs.obsolete)
        for offset in self.outputs.obsolete:
            del self.rows[offset]
        if self.outputs.summary_request:
            self.summary_requests.append(self.outputs.summary_request)
        return self.outputs.reply and Reply.model_validate_json(self.outputs.reply.value)

    def restart(self):
        self.session = restore(self.rows)

    def stored_text(self):
        return b"".join(self.rows.values()).decode()


def texts(reply):
    return [message["content"] for message in reply.request["messages"]]
