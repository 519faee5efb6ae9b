"""What is written in place of a record that its topic would not take. Each is sure to fit."""

import base64

from ctxstream.processors.messages.json_text import dumps, loads
from ctxstream.streams.records.dead_letter import DeadLetter
from ctxstream.streams.runtime.topology import Topology
from ctxstream.streams.runtime.writer import Writer
from ctxstream.streams.session.outputs import OutgoingReply

_KEPT_BYTES = 1024
_REPLY_ENVELOPE = ("v", "session_id", "turn_id", "status", "seq", "head_id", "config", "metadata")


def too_large_for(topology: Topology, topic: str, what: str, size: int) -> str:
    """The reason to give for a record that `topic` would not take."""
    return f"{what} has {size} bytes, more than {topic} takes (its max.message.bytes is {topology.limits[topic]})"


def send_dead_letter(topology: Topology, writer: Writer, letter: DeadLetter) -> None:
    """Add the dead letter, truncated if its topic would not take it whole."""
    topic = topology.names.dead_letters
    key = letter.session_id.encode() if letter.session_id else None
    if not topology.fits(topic, key, value := letter.encode()):
        kept = {"key": _clip(letter.key), "value": _clip(letter.value), "reason": letter.reason[:_KEPT_BYTES]}
        value = letter.model_copy(update=kept | {"headers": [], "truncated": True}).encode()
    partition = topology.partition_for(topic, key) if key else letter.partition % topology.partitions[topic]
    writer.send(topic, partition, key, value)


def refuse_reply(topology: Topology, key: bytes, reply: OutgoingReply, applied: bool) -> OutgoingReply:
    """A `too_large` error with the reply's place in the session. Metadata and headers go too if they must."""
    topic = topology.names.contexts
    whole = loads(reply.value)
    message = too_large_for(topology, topic, "the reply", len(reply.value))
    fields = {name: whole[name] for name in _REPLY_ENVELOPE if name in whole}
    applied = whole["error"]["applied"] if whole.get("error") else applied
    fields |= {"status": "error", "error": {"code": "too_large", "message": message, "applied": applied}}
    if not topology.fits(topic, key, dumps(fields), reply.headers):
        fields.pop("metadata", None)
    value = dumps(fields)
    headers = reply.headers if topology.fits(topic, key, value, reply.headers) else ()
    return OutgoingReply(value, reply.partition, headers, "error", "too_large")


def _clip(encoded: str | None) -> str | None:
    return encoded and base64.b64encode(base64.b64decode(encoded)[:_KEPT_BYTES]).decode()
