"""`ctxstream demo [FILE]`."""

import asyncio
import itertools
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from contextlib import aclosing, contextmanager
from pathlib import Path
from typing import BinaryIO

from ctxstream.processors.errors import CtxstreamError
from ctxstream.streams.client.playing import play
from ctxstream.streams.config import Configuration
from ctxstream.streams.files import FileTurn, read_turns
from ctxstream.streams.local.demo.conversation import incident_turns
from ctxstream.streams.local.demo.report import Summary, TurnByTurn
from ctxstream.streams.local.stack import Stack, local_stack
from ctxstream.streams.local.stopping import interrupt_on_termination

REPLY_TIMEOUT_SECONDS = 300


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", nargs="?", help="your turns or conversations; - is standard input")
    parser.add_argument("--output", metavar="FILE", type=Path, help="write every reply here, one a line")


def run(arguments: Namespace, config: Configuration) -> int:
    interrupt_on_termination()
    if arguments.file:
        turns, report = _opened(arguments.file), Summary()
    else:
        turns, report = incident_turns(config), TurnByTurn()
    with _output(arguments.output, arguments.file) as output, local_stack(config) as stack:
        asyncio.run(_watched(stack, turns, report, output))
    report.finish()
    return 0


def _opened(path: str) -> Iterator[FileTurn]:
    """A file that cannot be read is reported before Kafka starts."""
    turns = read_turns(path)
    return itertools.chain(list(itertools.islice(turns, 1)), turns)


@contextmanager
def _output(path: Path | None, played: str | None) -> Iterator[BinaryIO | None]:
    if path is None:
        yield None
        return
    if played and path.exists() and Path(played).exists() and path.samefile(played):
        raise CtxstreamError(f"--output {path} would overwrite the file being played")
    try:
        file = path.open("wb")
    except OSError as error:
        raise CtxstreamError(f"cannot write {path}: {error.strerror}") from None
    with file:
        yield file


async def _watched(stack: Stack, turns: Iterable[FileTurn], report: Summary, output: BinaryIO | None) -> None:
    playing = asyncio.create_task(_play(stack, turns, report, output))
    try:
        while not playing.done():
            stack.check()
            await asyncio.wait([playing], timeout=0.5)
    finally:
        # Left to `asyncio.run`, it would be cancelled together with the tasks that it needs in order to close.
        playing.cancel()
        await asyncio.wait([playing])
    playing.result()


async def _play(stack: Stack, turns: Iterable[FileTurn], report: Summary, output: BinaryIO | None) -> None:
    # One partition keeps the file's order, and gives a turn without an id the one that `replay` gives it.
    playing = play(stack.config.service, turns, in_flight=report.in_flight, partition=0, timeout=REPLY_TIMEOUT_SECONDS)
    async with aclosing(playing):
        async for played in playing:
            report.add(played)
            if output and played.reply:
                output.write(played.reply + b"\n")
