"""A reply is what a backend reads from `contexts`: a whole request, or a delta to one that the backend holds.

To get a delta, a sender describes its request by the hashes of some of its prefixes. So a worker needs no memory of
what it sent, and every copy of a reply is the same, whichever worker writes it. docs/deltas.md has the format.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

from pydantic import field_serializer
from pydantic.json_schema import SkipJsonSchema

from ctxstream.processors import CtxstreamError
from ctxstream.processors.messages.json_text import dumps
from ctxstream.processors.messages.sdk_objects import plain
from ctxstream.streams.records.wire import Tolerant

REPLY_VERSION = 1
HOLDS_HEADER = "ctxstream-holds"
REQUEST_KEY = b',"request":'
"""These bytes start the last field of a reply that has a whole request."""

_PREFIX = re.compile(rb"(\d{1,9}):([0-9a-f]{16})")
_MOST_PREFIXES = 64
_SHORTEST_CHANGE = 16


class Tokens(Tolerant):
    """The size of the request, in tokens."""

    context: int
    """The request's input."""
    history: int
    """What the request would hold without compaction."""
    budget: int


class SummaryInfo(Tolerant):
    """Who wrote the latest part of the request's summary."""

    source: Literal["llm", "local"]
    reason: str | None = None
    """Why the LLM's summary is missing or incomplete, if one was wanted."""


class ErrorInfo(Tolerant):
    """Why the turn got no request."""

    code: str
    """`invalid_turn`, `too_large`, `history_gap`, `conflict`, `superseded`, `cannot_fit`, `processor_failed`,
    `aborted`, `internal_error`, or one added later."""
    message: str
    applied: bool
    """Whether the history changed."""


class TraceEntry(Tolerant):
    """What one processor did, if `include_context_trace` is on."""

    processor: str
    duration_ms: float
    tokens_before: int
    tokens_after: int
    counters: dict[str, int] = {}
    """What the processor did."""
    error: str | None = None
    """Why it was skipped, under the `skip` error policy."""


class StoredHistory(Tolerant):
    """What a session holds, or the newest part of it."""

    state: Literal["active", "expired", "forgotten", "unknown"]
    """`unknown` if the session has never had a turn applied, or ended too long ago to be remembered."""
    messages: list[dict[str, Any]]
    """Oldest first, as they were sent or last edited, each with its `id`. They are not redacted."""
    more: bool
    """Whether older messages are stored. To get them, read again with the first one's id as `before`."""
    trimmed: bool
    """Whether the session has outgrown its window, so that its oldest messages are no longer stored."""
    owner: str | None
    settings: dict[str, Any]
    """Those that its turns have set. Empty with `before`."""
    active_at: int | None
    """When it last applied a turn, or ended, in epoch milliseconds."""


class Delta(Tolerant):
    """A request's JSON, as a change to the one that the turn's sender holds."""

    keep: int
    """How many bytes of the held request it starts with."""
    append: str
    """The rest of it."""
    sha256: str
    """The checksum of all its bytes."""


class Outline(Tolerant):
    """What a session holds, by hashes. It answers a `sync` whose omitted part does not match."""

    ids: list[str]
    """The ids of the messages in the window, after the system prompt."""
    compacted: int
    """How many of those, from the oldest, cannot be dropped without undoing compaction."""
    system: str
    settings: str
    aborted: list[str] = []
    """The hashes of the messages that a guard has aborted."""


class Edits(Tolerant):
    """A request, as edits of the messages that the turn's sender holds. Only the gateway asks for it."""

    digest: str
    """It is empty if nothing is edited. If it is the one that the turn named, only `room` comes with it."""
    room: int
    """The same edits hold for a history that has grown by fewer bytes than this."""
    fixed_tokens: int = 0
    """What the system prompt and the tools take."""
    system: list[dict[str, Any]] | None = None
    """The system prompt as the target writes it, if it differs from the sender's."""
    messages: list[tuple[str | None, str | None] | dict[str, Any]] | None = None
    """Messages of ours, and runs of the sender's by their first and last ids. Null is the history's start or end."""
    changes: dict[str, list[list[Any]]] = {}
    """The changes to each message by its id, as `session.edits` describes them."""
    stops_thinking: bool = False

    @cached_property
    def size(self) -> int:
        return len(self.model_dump_json())


class Reply(Tolerant):
    """The answer to one turn: a request for the model (`ok`), an acknowledgement (`stored`), or an `error`."""

    v: int = REPLY_VERSION
    session_id: str
    turn_id: str
    status: Literal["ok", "stored", "error"]
    seq: int
    """How many turns the session has applied."""
    head_id: str | None
    """The session's latest message."""
    config: str
    """A digest of the worker's configuration."""
    metadata: Any = None
    request: dict[str, Any] | None = None
    """Keyword arguments for the provider's SDK."""
    delta: Delta | None = None
    """In place of `request`, only for a turn with the header `ctxstream-holds`. The Python client applies it itself."""
    profile: str | None = None
    """The profile under which the request was built, whether chosen, the default or a canary."""
    tokens: Tokens | None = None
    summary: SummaryInfo | None = None
    warnings: list[str] = []
    """What the request lacks or has in another form, because the target would not take it as it came."""
    trace: list[TraceEntry] | None = None
    pending_tool_call_ids: list[str] = []
    forgotten: bool = False
    """True in the answer to the op `forget`."""
    history: StoredHistory | None = None
    """The answer to the op `read`."""
    page: SkipJsonSchema[str | None] = None
    """The answer to a `read` with a `lookup`."""
    outline: SkipJsonSchema[Outline | None] = None
    """The answer to a `sync` that was not applied, because the session does not match its `omitted`."""
    edits: SkipJsonSchema[Edits | None] = None
    """In place of `request`, for a turn that has `edits`."""
    error: ErrorInfo | None = None

    @field_serializer("request", when_used="json-unless-none")
    def _with_base64(self, request: dict[str, Any]) -> dict[str, Any]:
        """The client gives a Converse request real bytes. Pydantic would write them in the wrong alphabet."""
        return dict(plain(request)) if "modelId" in request else request


class WrongChecksum(CtxstreamError):
    """A delta does not fit the request that it was applied to."""


class HeldRequest(NamedTuple):
    """A request's JSON, with its SHA-256 and the value of `HOLDS_HEADER` that describes it."""

    json: bytes
    checksum: str
    header: bytes

    @classmethod
    def of(cls, json: bytes) -> Self:
        """Changes are mostly near the end, so each prefix leaves out twice as much as the next."""
        changes = [_SHORTEST_CHANGE << power for power in range((len(json) // _SHORTEST_CHANGE).bit_length())]
        *prefixes, (_, checksum) = _hashes(json, [*(len(json) - change for change in reversed(changes)), len(json)])
        return cls(json, checksum, ",".join([f"{length}:{digest[:16]}" for length, digest in prefixes]).encode())

    def updated(self, delta: dict[str, Any]) -> Self:
        """Return the request that the delta stands for. Raises `WrongChecksum`."""
        new = self.of(b"".join((memoryview(self.json)[: delta["keep"]], delta["append"].encode())))
        if new.checksum != delta["sha256"]:
            raise WrongChecksum(
                "the request that a delta gives has the wrong checksum; send the turn again with its id"
            )
        return new


def as_delta(reply: bytes, request: bytes, header: bytes) -> bytes:
    """Put a delta in the place of the `request` that ends the reply, unless a delta would save little."""
    held = {int(length): digest.decode() for length, digest in _PREFIX.findall(header)[:_MOST_PREFIXES]}
    *prefixes, (_, checksum) = _hashes(request, [*sorted(one for one in held if one < len(request)), len(request)])
    keep = max((length for length, digest in prefixes if digest.startswith(held[length])), default=0)
    while keep and request[keep] & 0xC0 == 0x80:  # The rest must start with a whole character.
        keep -= 1
    if keep < len(request) // 4:
        return reply
    delta = {"keep": keep, "append": request[keep:].decode(), "sha256": checksum}
    opening = reply[: len(reply) - len(REQUEST_KEY) - len(request) - 1]
    return b"".join((opening, b',"delta":', dumps(delta), b"}"))


def _hashes(data: bytes, lengths: Iterable[int]) -> Iterator[tuple[int, str]]:
    """Yield the SHA-256 of each prefix, in one pass. The lengths must rise."""
    running, view, done = hashlib.sha256(), memoryview(data), 0
    for length in lengths:
        running.update(view[done:length])
        done = length
        yield length, running.hexdigest()
