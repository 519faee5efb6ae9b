"""A circuit breaker: while an endpoint keeps failing, requests fall back at once instead of waiting on it."""

import time
from enum import IntEnum


class BreakerState(IntEnum):
    CLOSED = 0
    HALF_OPEN = 1
    OPEN = 2


class Breaker:
    def __init__(self, failures: int, seconds: float) -> None:
        self._threshold, self._seconds = failures, seconds
        self._failures = 0
        self._next_trial = 0.0

    @property
    def state(self) -> BreakerState:
        if self._failures < self._threshold:
            return BreakerState.CLOSED
        return BreakerState.HALF_OPEN if time.monotonic() >= self._next_trial else BreakerState.OPEN

    def admit(self) -> bool:
        """Once open, it admits one request in each period, until a call succeeds."""
        state = self.state
        if state is BreakerState.HALF_OPEN:
            self._next_trial = time.monotonic() + self._seconds
        return state is not BreakerState.OPEN

    def succeeded(self) -> None:
        self._failures = 0

    def failed(self) -> None:
        self._failures += 1
        self._next_trial = time.monotonic() + self._seconds
