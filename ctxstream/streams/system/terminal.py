"""Print to a terminal. Users' text stays text: it cannot move the cursor, change colours or reorder a line.

rich is imported where it is used, so that the commands that need none of it start sooner.
"""

import math
import re
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import starmap, zip_longest

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Return the text as one line, with control characters spelled as in JSON."""
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def print_json_line(value: bytes) -> None:
    """Print the bytes as they are, except to a terminal, which gets escapes for the controls that JSON leaves bare."""
    if sys.stdout.isatty():
        value = printable(value.decode(errors="surrogateescape")).encode()
    sys.stdout.flush()
    sys.stdout.buffer.write(value + b"\n")
    sys.stdout.buffer.flush()


def note(*lines: str) -> None:
    for line in lines:
        print(printable(line), file=sys.stderr)


def warn(*problems: str) -> None:
    note(*(f"ctxstream: {problem}" for problem in problems))


def counted(count: int, noun: str) -> str:
    """Return a phrase such as `1 turn` or `1,200 turns`."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def dollars(amount: float) -> str:
    """Round to the cent, or to three figures below a dollar."""
    decimals = min(2 - math.floor(math.log10(abs(amount))), 9) if 0 < abs(amount) < 1 else 2
    return f"{'-' * (amount < 0)}${abs(amount):,.{decimals}f}"


def iso_time(at: int) -> str:
    """Format epoch milliseconds as UTC, to the second."""
    return f"{datetime.fromtimestamp(at / 1000, UTC):%Y-%m-%dT%H:%M:%SZ}"


def table(rows: Iterable[Sequence[str]], right: Container[int] = ()) -> list[str]:
    """Align the rows in columns, without wrapping. `right` numbers the columns that hold figures."""
    from rich.cells import cell_len  # Its `Table` takes seconds for ten thousand rows.

    grid = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip_longest(*grid, fillvalue="")]

    def padded(number: int, cell: str) -> str:
        padding = " " * (widths[number] - cell_len(cell))
        return padding + cell if number in right else cell + padding

    return ["  ".join(starmap(padded, enumerate(row))).rstrip() for row in grid]


@contextmanager
def progress(label: str, total: int | None = None, *, shown: bool = True) -> Iterator[Callable[[], None]]:
    """Show a bar on standard error, if that is a terminal. Call the result once for each thing done."""
    if not (shown and sys.stderr.isatty()):
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

    columns = BarColumn(), TaskProgressColumn(), "{task.completed:,} {task.description}", TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total)
        yield lambda: bar.advance(task)
