"""`ctxstream replay` and `ctxstream tune` turn their options into a source and a plan, and show the results."""

import sys
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, get_args

import click
from click import option

from ctxstream.cli.options import FILES, FORMAT, KAFKA, command, shorthand
from ctxstream.processors import ConfigError, CtxstreamError
from ctxstream.processors.messages.json_text import indented
from ctxstream.replay import run, table
from ctxstream.replay.conditions import Condition
from ctxstream.replay.files.inputs import is_among
from ctxstream.replay.output import Export, open_output
from ctxstream.replay.plan import Plan, Side, Sink, Split, SummaryMode
from ctxstream.replay.report import candidates
from ctxstream.replay.report.page import build_report
from ctxstream.replay.sources import Bounds, SessionFilter, TrafficSource, parse_share
from ctxstream.replay.sources.file import FileSource
from ctxstream.replay.summary import summarize
from ctxstream.replay.tune import Search
from ctxstream.streams.config import ConfigSources, Configuration
from ctxstream.streams.system.tasks import interrupt_on_termination
from ctxstream.streams.system.terminal import note, printable, progress

_MODES = click.Choice(get_args(SummaryMode))
_TOPIC = option(
    "--topic", is_flag=False, flag_value="session-log", metavar="[NAME]", help="session-log (default) or turns"
)
_SINCE = option("--since", metavar="TIME", help="such as 24h, 2026-03-01 or 2026-03-01T09:30+01:00; UTC unless it says")
_SAMPLE = option(
    "--sample", metavar="SHARE", type=parse_share, default="1", help="a fixed share of sessions: 0.05 or 5%"
)
_JOBS = option("--jobs", metavar="N", type=click.IntRange(1), help="processes (default: one for each core)")


@command(*KAFKA, shorthand("--data-dir", "DIR", "holds the caches of live summaries and of the probe's answers"))
@FILES
@FORMAT
@_TOPIC
@_SINCE
@option("--until", metavar="TIME", help="the first moment left out")
@option("--offsets", metavar="[PARTITION=]START:END", multiple=True, help="END is left out; repeatable")
@option("--session", metavar="ID", multiple=True, help="only this session; repeatable")
@_SAMPLE
@option("--warm-up", is_flag=True, help="first play what the sessions did before the range")
@option("--without-tools", is_flag=True, help="leave out the tool definitions of conversations")
@option("--without-usage", is_flag=True, help="ignore recorded usage and overflow errors, as a comparison does")
@option("--summaries", type=_MODES, help="default: recorded for a session log, otherwise local")
@_JOBS
@option("--against", metavar="FILE", type=Path, help="the configuration to compare with; --set does not apply to it")
@option("--against-set", metavar="NAME=VALUE", multiple=True, help="a setting for that side; repeatable")
@option("--against-summaries", type=_MODES, help="summaries for that side")
@option("--probe", metavar="N", type=click.IntRange(1), help="have the [probe] model answer N compacted requests")
@option("--fail-if", metavar="CONDITION", multiple=True, help='exit with 1 if, say, "changed > 0"')
@option("--output", metavar="FILE", help="write every reply, one a line, in order; - for standard output")
@option("--output-topic", metavar="TOPIC", help="write every reply to a topic that is not in production")
@option("--export", metavar="FILE", help="write the records themselves, to replay or send later")
@option("--scores", is_flag=True, help="print the table of scores as well; it is the default result")
@option("--by", type=click.Choice(get_args(Split)), help="split the figures by this as well")
@option("--json", is_flag=True, help="print the figures as JSON")
@option("--html", metavar="FILE", help="write a report")
@option("--unmasked", is_flag=True, help="let the report show text that only one side masks")
async def replay(config: Configuration, **_options: Any) -> int:
    """Run recorded traffic again, or compare two configurations on it.

    The traffic is a --topic, or files and folders of turns, conversations or logs; - is standard input.
    """
    given = SimpleNamespace(**click.get_current_context().params)
    _check(given)
    interrupt_on_termination()  # Working files hold chat text, and must be removed.
    try:
        async with AsyncExitStack() as stack:
            summary = await _replay(given, config, stack)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise CtxstreamError(f"replay stopped: {error}; TMPDIR says where it keeps its working files") from None
    if given.json:
        print(indented(summary))
    elif given.scores:
        is_taken = "-" in (given.output, given.export, given.html)
        print(*map(printable, table.as_text(summary)), sep="\n", file=sys.stderr if is_taken else sys.stdout)
    elif given.output or given.output_topic:
        note(table.brief(summary))
    failed = [each for each in summary["conditions"] if each["failed"]]
    note(*summary["notes"], *map(table.failure, failed))
    return 1 if failed else 0


@command(*KAFKA)
@FILES
@FORMAT
@_TOPIC
@_SINCE
@_SAMPLE
@option("--limit", metavar="NAME=SHARE", multiple=True, help="the most to lose, such as edits_lost=2%; repeatable")
@_JOBS
@option("--json", is_flag=True, help="print the outcome as JSON")
@option("--html", metavar="FILE", help="write a page that plots cost against loss")
async def tune(config: Configuration, **_options: Any) -> None:
    """Recommend the cheapest settings whose losses on recorded traffic stay within limits.

    The traffic is a --topic, or files and folders of turns, conversations or logs; - is standard input.
    """
    as_replay = {"session": (), "until": None, "offsets": (), "probe": None, "without_tools": False}
    given = SimpleNamespace(**click.get_current_context().params, **as_replay, warm_up=True, scores=True)
    if bool(given.files) == (given.topic is not None) or (given.files and given.since):
        raise CtxstreamError("tune needs either a FILE, or --topic and perhaps --since")
    if given.html and (given.html == "-" or is_among(given.html, [*given.files, *filter(None, [given.config])])):
        raise CtxstreamError(f"--html {given.html}: name a file that tune does not read")
    search = Search(config, given.limit, given.jobs)
    async with AsyncExitStack() as stack:
        write_page = stack.enter_context(open_output(given.html)) if given.html else None
        source = await _open_source(given, config, stack)
        with progress("records read", source.total) as source.advance:
            await search.load(source.items())
        if not search.sizes:
            raise CtxstreamError(f"{source.name}: found no turn to replay")
        outcome = {"source": source.name, **await search.run()}
        outcome["notes"] += source.notes()
        if write_page:
            write_page(candidates.as_html(outcome))
    if given.json:
        print(indented(outcome))
    else:
        print(*map(printable, candidates.as_text(outcome)), sep="\n")
    note(*outcome["notes"])


async def _replay(given: SimpleNamespace, config: Configuration, stack: AsyncExitStack) -> dict[str, Any]:
    against = _against(given, config)
    conditions = [Condition.parse(text, comparing=bool(against), probing=bool(given.probe)) for text in given.fail_if]
    is_asked = any((given.scores, given.json, given.html, given.fail_if, given.probe, given.by, against))
    given.scores = is_asked or not (given.output or given.output_topic or given.export)
    source = await _open_source(given, config, stack)
    sides, learns = _sides(given, config, against, source), not (against or given.without_usage)
    plan = Plan(sides, given.scores, bool(given.html), learns, given.unmasked, given.by, given.probe or 0)
    if plan.probe:
        from ctxstream.replay.probe.run import open_probe  # Other replays start without an HTTP client.

        probe = await stack.enter_async_context(open_probe(config))
    sinks = await _open_sinks(given, plan, source, stack)
    write_report = stack.enter_context(open_output(given.html)) if given.html else None
    export = Export(source, stack.enter_context(open_output(given.export))) if given.export else None
    with progress("records read", source.total) as source.advance:
        if export and not (sinks or plan.scored):
            async for _ in export.items():
                pass
            done = f"Exported {export.written:,} records of {source.name}."
            return {"notes": [done, *source.notes(), *export.notes], "conditions": []}
        totals = await run.replay(plan, (export or source).items(), sinks, given.jobs)
    summary = summarize(source, plan, totals)
    summary["notes"] += export.notes if export else ()
    if not summary["turns"]:
        raise CtxstreamError(" ".join([f"{source.name}: found no turn to replay.", *summary["notes"]]))
    # An error such as `over_budget` is a finding about the configuration, and not a fault of the file.
    gave_nothing = not summary["new"]["requests"] and summary["new"]["errors_by_code"].keys() <= {"invalid_turn"}
    if given.files and not source.is_log and gave_nothing:
        raise CtxstreamError(" ".join([f"{source.name}: no request came of its turns.", *summary["notes"]]))
    judged = await probe.run(totals.sample, summary) if plan.probe else []
    summary["conditions"] = [condition.check(summary) for condition in conditions]
    if write_report:
        write_report(await build_report(summary, totals, judged, plan))
    return summary


async def _open_source(given: SimpleNamespace, config: Configuration, stack: AsyncExitStack) -> TrafficSource:
    _ = config.engines  # A wrong plugin is reported here, once, and not by every process.
    selection = SessionFilter(frozenset(given.session), given.sample)
    if given.files:
        asks = {"ask_questions": given.scores, "ask_for_probe": bool(given.probe)}
        return FileSource(given.files, selection, format=given.format, with_tools=not given.without_tools, **asks)
    from ctxstream.replay.sources.topic import open_topic  # A file is replayed without loading Kafka's client.

    bounds = Bounds.parse(given.since, given.until, given.offsets)
    return await stack.enter_async_context(open_topic(config.service, given.topic, bounds, selection, given.warm_up))


async def _open_sinks(given: SimpleNamespace, plan: Plan, source: TrafficSource, stack: AsyncExitStack) -> list[Sink]:
    sinks: list[Sink] = []
    if given.output:
        write = stack.enter_context(open_output(given.output))

        async def write_reply(_session_id: str, reply: bytes, _headers: object) -> None:
            write(reply + b"\n")

        sinks.append(write_reply)
    if given.output_topic:
        from ctxstream.replay.output_topic import open_output_topic  # It loads Kafka's client.

        services = [side.config.service for side in plan.sides]
        sinks.append(await stack.enter_async_context(open_output_topic(given.output_topic, services, source.name)))
    return sinks


def _against(given: SimpleNamespace, config: Configuration) -> Configuration | None:
    if not (given.against or given.against_set or given.against_summaries):
        return None
    sources = config.sources or ConfigSources()
    if given.against:
        sources = replace(sources, file=given.against, assignments=sources.assignments[len(given.set) :])
    try:
        return Configuration.load(replace(sources, assignments=(*sources.assignments, *given.against_set)))
    except ConfigError as error:
        raise ConfigError(f"--against: {error}") from None


def _sides(
    given: SimpleNamespace, config: Configuration, against: Configuration | None, source: TrafficSource
) -> tuple[Side, ...]:
    mode: SummaryMode = given.summaries or ("recorded" if source.is_log else "local")
    name = given.config.name if given.config else "new" if against else "result"
    sides: tuple[Side, ...] = (Side(name, config, mode),)
    if against:
        _ = against.engines
        other = given.against.name if given.against else name
        name, other = ("new", "old") if other == name else (name, other)
        sides = Side(name, config, mode), Side(other, against, given.against_summaries or mode)
    if not source.is_log and any(side.summaries == "recorded" for side in sides):
        raise CtxstreamError(f"only a session log holds recorded summaries, and {source.name} is not one")
    if (live := [side for side in sides if side.summaries == "live"]) and not any(side.has_llm for side in live):
        raise ConfigError("live summaries need a [summarizer] in the configuration")
    return sides


def _check(given: SimpleNamespace) -> None:
    if (not given.files) == (given.topic is None):
        raise CtxstreamError("replay needs either a FILE or --topic")
    for name in ("since", "until", "offsets", "warm_up") if given.files else ("without_tools",):
        if getattr(given, name):
            needed = "--topic" if given.files else "a file of conversations"
            raise CtxstreamError(f"--{name.replace('_', '-')} needs {needed}")
    written = [path for path in (given.output, given.export, given.html) if path]
    if written.count("-") + given.json > 1:
        raise CtxstreamError("only one result can go to standard output")
    taken = [Path(path).resolve() for path in (given.config, given.against) if path]
    for path in (path for path in written if path != "-"):
        if is_among(path, given.files):
            raise CtxstreamError(f"{path} is among the files to be read, and would be overwritten")
        if Path(path).resolve() in taken:
            raise CtxstreamError(f"{path} is named twice, and would be overwritten")
        taken.append(Path(path).resolve())
