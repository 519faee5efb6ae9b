"""Wait for a condition, with a time-out long enough for a loaded machine."""

import time

TIMEOUT = 120


def wait_until(condition, what="the condition", timeout=TIMEOUT):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.05)
    return value
