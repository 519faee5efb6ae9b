"""`ctxstream repartition`."""

from functools import partial

import click

from ctxstream.streams.admin import repartition as moving
from ctxstream.streams.cli.options import KAFKA, command
from ctxstream.streams.config import Configuration
from ctxstream.streams.system.terminal import counted, note, progress


@command(*KAFKA)
@click.option("--partitions", metavar="N", type=click.IntRange(1, 10_000), required=True, help="the new, larger count")
async def repartition(config: Configuration, partitions: int) -> None:
    """Move all sessions to a larger number of partitions.

    Stop the workers first; backends may go on writing. If it is interrupted, run it again.
    """
    if await moving.repartition(config.service, partitions, partial(progress, "records"), _report):
        print(f"The sessions now have {counted(partitions, 'partition')}.")
    else:
        print(f"The sessions already have {counted(partitions, 'partition')}.")
    print(f"If the workers' configuration sets kafka.partitions, make that {partitions}. Then start them.")


def _report(moved: moving.Moved) -> None:
    queued = f", and queued {counted(moved.events, 'waiting event')} again" if moved.events else ""
    note(f"partition {moved.partition}: moved {counted(moved.sessions, 'session')}{queued}")
