"""Users' text on a terminal stays text: it cannot move the cursor, change colours or reorder a line."""

import re
import sys

__all__ = ["print_json_line", "printable"]

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """One line, with control characters spelled as in JSON."""
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def print_json_line(value: bytes) -> None:
    """Byte for byte into a pipe or a file. JSON leaves some control characters bare, so a terminal gets escapes."""
    if sys.stdout.isatty():
        value = printable(value.decode(errors="surrogateescape")).encode()
    sys.stdout.flush()
    sys.stdout.buffer.write(value + b"\n")
    sys.stdout.buffer.flush()
