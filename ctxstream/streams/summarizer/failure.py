"""Why a request got no summary."""

from enum import StrEnum


class Reason(StrEnum):
    """These words reach records, logs and metric labels. Nothing that a server said does."""

    # No call was made.
    NOT_CONFIGURED = "not_configured"
    EMPTY_INPUT = "empty_input"
    OVERDUE = "overdue"
    CIRCUIT_OPEN = "circuit_open"
    DAILY_LIMIT = "daily_limit"
    FORGOTTEN = "forgotten"
    # The call failed.
    UNAVAILABLE = "unavailable"
    TIMEOUT = "timeout"
    RATE_LIMITED = "rate_limited"
    AUTH = "auth"
    QUOTA = "quota"
    OVERFLOW = "overflow"
    BAD_REQUEST = "bad_request"
    BAD_RESPONSE = "bad_response"
    # The model answered, but not with a summary.
    BLANK = "blank"
    CUT_OFF = "cut_off"
    REFUSED = "refused"
    TOO_LONG = "too_long"
    # A fault in ctxstream.
    INTERNAL = "internal"


UNUSABLE_ANSWERS = frozenset({Reason.BLANK, Reason.CUT_OFF, Reason.REFUSED, Reason.TOO_LONG})


class NoSummary(Exception):
    def __init__(
        self, reason: Reason, detail: str = "", *, retry: bool = False, wait: float | None = None, said: str = ""
    ) -> None:
        super().__init__(reason)
        self.reason = reason
        self.detail = detail
        """In our own words, so fit for a log."""
        self.retry = retry
        self.wait = wait
        """Seconds, if the server asked for a pause."""
        self.said = said
        """The server's message. It may quote the conversation, so it is never logged."""
