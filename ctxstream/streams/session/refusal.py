"""Why a turn gets an error in place of an answer."""

DEAD_LETTERED = ("invalid_turn", "too_large", "processor_failed")
"""The other codes are part of the protocol: the backend is expected to meet them and carry on."""


class Refusal(Exception):
    def __init__(self, code: str, reason: str, processor: str | None = None) -> None:
        super().__init__(reason)
        self.code, self.reason, self.processor = code, reason, processor
