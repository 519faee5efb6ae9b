"""Why a turn gets an error in place of an answer."""

from ctxstream.processors.errors import ProcessorError

DEAD_LETTERED = ("invalid_turn", "too_large", "processor_failed", "internal_error")
"""The other codes are part of the protocol: the backend is expected to meet them and carry on."""
ERROR_CODES = (*DEAD_LETTERED, "history_gap", "conflict", "superseded", "cannot_fit", "aborted")


class Refusal(Exception):
    """A turn is refused with this error code and reason. The session stays as it was."""

    def __init__(self, code: str, reason: str, failure: ProcessorError | None = None) -> None:
        super().__init__(reason)
        self.code, self.reason, self.failure = code, reason, failure
