"""What a call can raise, beside `ClusterError` and `ConfigError`.

CtxstreamError
├── TurnError             the turn was answered with an error; one class for each code
│   ├── InvalidTurn
│   ├── TooLarge
│   ├── HistoryGap
│   ├── Conflict
│   ├── Superseded
│   ├── OverBudget
│   └── ProcessorFailed
├── ReplyTimeout          no answer in time; the turn may yet be applied
└── ClientClosed
"""

from ctxstream.processors import CtxstreamError
from ctxstream.streams.records.reply import Reply


class TurnError(CtxstreamError):
    """It is raised itself for a code that has no class. `reply` is None if the client refused to send the turn."""

    code = "error"

    def __init__(self, message: str, reply: Reply | None = None) -> None:
        super().__init__(message)
        self.reply = reply
        self.applied = bool(reply and reply.error and reply.error.applied)
        """It tells whether the history changed all the same."""
        if reply and reply.error:
            self.code = reply.error.code


class InvalidTurn(TurnError):
    """A field of the turn is wrong; the message names it."""

    code = "invalid_turn"


class TooLarge(TurnError):
    """The turn, or the reply to it, is larger than a record may be."""

    code = "too_large"


class HistoryGap(TurnError):
    """The session has expired, or does not hold `parent_id`. It needs its history again."""

    code = "history_gap"


class Conflict(TurnError):
    """`parent_id` is no longer the latest message, or the turn does not name the session's `owner`."""

    code = "conflict"


class Superseded(TurnError):
    """This id was applied earlier, and the session has moved on since."""

    code = "superseded"


class OverBudget(TurnError):
    """Even the smallest request exceeds `max_context_tokens`."""

    code = "cannot_fit"


class ProcessorFailed(TurnError):
    """A processor raised an exception. The turn is among the dead letters."""

    code = "processor_failed"


class ReplyTimeout(CtxstreamError, TimeoutError):
    """To try again without adding the message twice, send it with `id=error.turn_id`."""

    def __init__(self, message: str, session_id: str = "", turn_id: str = "") -> None:
        super().__init__(message)
        self.session_id, self.turn_id = session_id, turn_id


class ClientClosed(CtxstreamError):
    """The client was closed before the call, or while it waited."""


_BY_CODE = {kind.code: kind for kind in TurnError.__subclasses__()}


def raise_for_error(reply: Reply) -> Reply:
    """Return the reply, or raise the `TurnError` for its code."""
    if reply.error:
        raise _BY_CODE.get(reply.error.code, TurnError)(reply.error.message, reply)
    return reply
