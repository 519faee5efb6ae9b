"""`ctxstream tune` reads traffic, searches for settings, and shows the outcome."""

from contextlib import AsyncExitStack, closing

import click
from click import option

from ctxstream.cli.options import FORMAT, KAFKA, command
from ctxstream.processors.errors import CtxstreamError
from ctxstream.processors.messages.json_text import dumps, reformatted
from ctxstream.replay import run
from ctxstream.replay.files.inputs import Paths, is_among
from ctxstream.replay.output import open_output
from ctxstream.replay.sources import SessionFilter, TrafficSource, parse_share
from ctxstream.replay.sources.bounds import Bounds
from ctxstream.replay.sources.file import FileSource
from ctxstream.replay.tune import results
from ctxstream.replay.tune.limits import parse_limits
from ctxstream.replay.tune.search import VARIED, Search
from ctxstream.replay.tune.traffic import StoredTraffic
from ctxstream.streams.config import Configuration
from ctxstream.streams.system.terminal import note, printable, progress


@command(*KAFKA)
@click.argument("files", metavar="[FILE]...", nargs=-1)
@FORMAT
@option("--topic", is_flag=False, flag_value="session-log", metavar="[NAME]", help="session-log (default) or turns")
@option("--since", metavar="TIME", help="with --topic, such as 24h or 2026-03-01")
@option("--sample", metavar="SHARE", type=parse_share, default="1", help="a fixed share of sessions: 0.05 or 5%")
@option("--limit", metavar="NAME=SHARE", multiple=True, help="the most to lose, such as edits_lost=2%; repeatable")
@option("--jobs", metavar="N", type=click.IntRange(1), help="processes (default: one for each core)")
@option("--json", is_flag=True, help="print the outcome as JSON")
@option("--html", metavar="FILE", help="write a page that plots cost against loss")
async def tune(
    config: Configuration,
    files: tuple[str, ...],
    format: str | None,
    topic: str | None,
    since: str | None,
    sample: float,
    limit: tuple[str, ...],
    jobs: int | None,
    json: bool,
    html: str | None,
) -> None:
    """Recommend the cheapest settings whose losses on recorded traffic stay within limits.

    The traffic is a --topic, or files and folders of turns, conversations or logs; - is standard input.
    """
    if bool(files) == (topic is not None) or (files and since):
        raise CtxstreamError("tune needs either a FILE, or --topic and perhaps --since")
    read: Paths = [*files, config.sources.file] if config.sources and config.sources.file else files
    if html and (html == "-" or is_among(html, read)):
        raise CtxstreamError(f"--html {html}: name a file that tune does not read")
    limits, selection = parse_limits(limit), SessionFilter(sample=sample)
    _ = config.engines  # A wrong plugin is reported here, once, and not by every process.
    run.collect_garbage_rarely()
    async with AsyncExitStack() as stack:
        write_page = stack.enter_context(open_output(html)) if html else None
        traffic = stack.enter_context(closing(StoredTraffic()))
        if topic is None:
            source: TrafficSource = FileSource(files, selection, format=format, ask_questions=True)
        else:
            from ctxstream.replay.sources.topic import open_topic  # A file is read without loading Kafka's client.

            opened = open_topic(config.service, topic, Bounds.parse(since, None, ()), selection, warm_up=True)
            source = await stack.enter_async_context(opened)
        with progress("records read", source.total) as source.advance:
            await traffic.load(source.items(), VARIED)
        if not traffic.sizes:
            raise CtxstreamError(f"{source.name}: found no turn to replay")
        outcome = {"source": source.name, **await Search(config, traffic, limits, jobs).run()}
        outcome["notes"] += source.notes()
        if write_page:
            write_page(results.as_html(outcome))
    print(
        reformatted(dumps(outcome).decode(), indent=2) if json else "\n".join(map(printable, results.as_text(outcome)))
    )
    for line in outcome["notes"]:
        note(line)
