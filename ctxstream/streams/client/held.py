"""The last request of each recent session, so that the next can come as a delta."""

from collections import OrderedDict
from typing import Any

from ctxstream.processors.messages.json_text import dumps, loads
from ctxstream.streams.records.delta import REQUEST_KEY, HeldRequest

DEFAULT_DELTA_BYTES = 128 * 2**20
_WORTH_HOLDING = 16 * 2**10


class HeldRequests:
    """Takes at most `most_bytes`. The session that has been quiet longest goes first."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self._bytes = most_bytes, 0
        self._requests: OrderedDict[str, HeldRequest] = OrderedDict()

    def get(self, session_id: str) -> HeldRequest | None:
        """The request to name in the session's next turn."""
        return self._requests.get(session_id)

    def drop(self, session_id: str) -> None:
        """Forget the session's request."""
        if (held := self._requests.pop(session_id, None)) is not None:
            self._bytes -= len(held.json)

    def read(self, reply: bytes, named: HeldRequest | None) -> dict[str, Any]:
        """The reply's fields, with its whole request. `named` is the one that its turn named."""
        fields: dict[str, Any] = loads(reply)
        if fields["status"] == "ok":
            self.drop(fields["session_id"])
        if named and "delta" in fields:
            held = named.updated(fields.pop("delta"))
            fields["request"] = loads(held.json)
            self._keep(fields["session_id"], held)
        elif "request" in fields and _WORTH_HOLDING <= len(reply) <= self._most_bytes:
            self._keep(fields["session_id"], HeldRequest.of(_request_in(reply, fields)))
        return fields

    def _keep(self, session_id: str, held: HeldRequest) -> None:
        self._requests[session_id] = held
        self._bytes += len(held.json)
        while self._bytes > self._most_bytes:
            self.drop(next(iter(self._requests)))


def _request_in(reply: bytes, fields: dict[str, Any]) -> bytes:
    # The sender's own `metadata` comes first, and may have keys of the same name.
    earlier = dumps(fields | {"request": None}).count(REQUEST_KEY) - 1
    return reply.split(REQUEST_KEY, earlier + 1)[-1][:-1]
