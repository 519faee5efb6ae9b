"""`ctxstream demo` plays conversations through a local stack."""

import asyncio
import itertools
from collections.abc import Iterable, Iterator
from contextlib import aclosing, nullcontext
from pathlib import Path
from typing import BinaryIO

import click

from ctxstream.cli.local.demo import ReplyTotals, TurnByTurn, outage_turns
from ctxstream.cli.local.stack import Stack, local_stack
from ctxstream.cli.options import FORMAT, command
from ctxstream.cli.traffic import play
from ctxstream.processors import CtxstreamError
from ctxstream.replay.files import FileTurn, read_turns
from ctxstream.replay.files.inputs import is_among
from ctxstream.streams.config import Configuration
from ctxstream.streams.system.tasks import first_of, interrupt_on_termination
from ctxstream.streams.system.terminal import note, progress, table

REPLY_TIMEOUT_SECONDS = 300


@command()
@click.argument("files", metavar="[FILE]...", nargs=-1)
@FORMAT
@click.option("--output", metavar="FILE", type=Path, help="write every reply here, one a line")
def demo(config: Configuration, files: tuple[str, ...], format: str | None, output: Path | None) -> None:
    """Play a conversation through a local stack and show what happens. FILE holds your own; - is standard input."""
    interrupt_on_termination()
    turns, report = (_opened(files, format), ReplyTotals()) if files else (outage_turns(config), TurnByTurn())
    with _created(output, files) if output else nullcontext() as replies, local_stack(config) as stack:
        asyncio.run(first_of(_play(stack, turns, report, replies), stack.watch()))
    print("", *table(report.rows()), sep="\n")


def _opened(paths: tuple[str, ...], format: str | None) -> Iterator[FileTurn]:
    """A file that cannot be read is reported before Kafka starts."""
    turns = read_turns(paths, format=format, tell=note)
    return itertools.chain(list(itertools.islice(turns, 1)), turns)


def _created(path: Path, played: tuple[str, ...]) -> BinaryIO:
    if is_among(path, played):
        raise CtxstreamError(f"--output {path} would overwrite the file being played")
    try:
        return path.open("wb")
    except OSError as error:
        raise CtxstreamError(f"cannot write {path}: {error.strerror}") from None


async def _play(stack: Stack, turns: Iterable[FileTurn], report: ReplyTotals, output: BinaryIO | None) -> None:
    # One partition keeps the file's order, and gives a turn without an id the one that `replay` gives it.
    playing = play(stack.config.service, turns, in_flight=report.in_flight, partition=0, timeout=REPLY_TIMEOUT_SECONDS)
    with progress("turns answered", shown=not isinstance(report, TurnByTurn)) as advance:
        async with aclosing(playing):
            async for played in playing:
                advance()
                report.add(played)
                if output and played.reply:
                    output.write(played.reply + b"\n")
