"""`ctxstream replay` turns its options into a source and a plan, and shows the results."""

import asyncio
import sys
from contextlib import AsyncExitStack, ExitStack
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, get_args

import click
from click import option

from ctxstream.cli.options import FORMAT, KAFKA, command, shorthand
from ctxstream.processors.errors import ConfigError, CtxstreamError
from ctxstream.processors.messages.json_text import dumps, reformatted
from ctxstream.replay import run, table
from ctxstream.replay.comparison import summarize
from ctxstream.replay.conditions import Condition
from ctxstream.replay.export import Export
from ctxstream.replay.files.inputs import is_among
from ctxstream.replay.output import open_output
from ctxstream.replay.plan import Plan, Side, Sink, Split, SummaryMode
from ctxstream.replay.report.page import build_report
from ctxstream.replay.sources import SessionFilter, TrafficSource, parse_share
from ctxstream.replay.sources.bounds import Bounds
from ctxstream.replay.sources.file import FileSource
from ctxstream.streams.config import ConfigSources, Configuration
from ctxstream.streams.system.tasks import interrupt_on_termination
from ctxstream.streams.system.terminal import note, printable, progress

_MODES = click.Choice(get_args(SummaryMode))


@command(*KAFKA, shorthand("--data-dir", "DIR", "holds the caches of live summaries and of the probe's answers"))
@click.argument("files", metavar="[FILE]...", nargs=-1)
@FORMAT
@option("--topic", is_flag=False, flag_value="session-log", metavar="[NAME]", help="session-log (default) or turns")
@option("--since", metavar="TIME", help="such as 24h, 2026-03-01 or 2026-03-01T09:30+01:00; UTC unless it says")
@option("--until", metavar="TIME", help="the first moment left out")
@option("--offsets", metavar="[PARTITION=]START:END", multiple=True, help="END is left out; repeatable")
@option("--session", metavar="ID", multiple=True, help="only this session; repeatable")
@option("--sample", metavar="SHARE", type=parse_share, default="1", help="a fixed share of sessions: 0.05 or 5%")
@option("--warm-up", is_flag=True, help="first play what the sessions did before the range")
@option("--without-tools", is_flag=True, help="leave out the tool definitions of conversations")
@option("--without-usage", is_flag=True, help="ignore recorded usage and overflow errors, as a comparison does")
@option("--summaries", type=_MODES, help="default: recorded for a session log, otherwise local")
@option("--jobs", metavar="N", type=click.IntRange(1), help="processes (default: one for each core)")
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
def replay(config: Configuration, **_options: Any) -> int:
    """Run recorded traffic again, or compare two configurations on it.

    The traffic is a --topic, or files and folders of turns, conversations or logs; - is standard input.
    """
    arguments = SimpleNamespace(**click.get_current_context().params)
    _check(arguments)
    against = _against(arguments, config)
    comparing, probing = against is not None, arguments.probe is not None
    conditions = [Condition.parse(text, comparing=comparing, probing=probing) for text in arguments.fail_if]
    run.collect_garbage_rarely()
    interrupt_on_termination()  # Working files hold chat text, and must be removed.
    try:
        summary = asyncio.run(_replay(arguments, config, against, conditions))
    except BrokenPipeError:
        raise
    except OSError as error:
        raise CtxstreamError(f"replay stopped: {error}; TMPDIR says where it keeps its working files") from None
    replies_on_stdout = "-" in (arguments.output, arguments.export, arguments.html)
    if arguments.json:
        print(reformatted(dumps(summary).decode(), indent=2))
    elif _is_scored(arguments):
        print(*map(printable, table.as_text(summary)), sep="\n", file=sys.stderr if replies_on_stdout else sys.stdout)
    elif not _only_exports(arguments):
        note(table.brief(summary))
    failed = [each for each in summary["conditions"] if each["failed"]]
    for line in (*summary["notes"], *map(table.failure, failed)):
        note(line)
    return 1 if failed else 0


async def _replay(
    arguments: SimpleNamespace, config: Configuration, against: Configuration | None, conditions: list[Condition]
) -> dict[str, Any]:
    async with AsyncExitStack() as stack:
        source = await _open_source(arguments, config, stack)
        sides, learns = _sides(arguments, config, against, source), not (against or arguments.without_usage)
        scored, detailed = _is_scored(arguments), bool(arguments.html)
        plan = Plan(
            sides, scored, detailed, learns, probe=arguments.probe or 0, unmasked=arguments.unmasked, by=arguments.by
        )
        probe = None
        if plan.probe:
            from ctxstream.replay.probe.run import open_probe  # Other replays start without an HTTP client.

            probe = await stack.enter_async_context(open_probe(config))
        sinks = await _open_sinks(arguments, plan, source, stack)
        write_report = stack.enter_context(open_output(arguments.html)) if arguments.html else None
        export = Export(source, stack.enter_context(open_output(arguments.export))) if arguments.export else None
        items = (export or source).items()
        reading = stack.enter_context(ExitStack())
        source.advance = reading.enter_context(progress("records read", source.total))
        if export and _only_exports(arguments):
            async for _ in items:
                pass
            done = f"Exported {export.written:,} records of {source.name}."
            return {"notes": [done, *source.notes(), *export.notes()], "conditions": []}
        totals = await run.replay(plan, items, sinks, arguments.jobs)
        reading.close()
        summary = summarize(source, plan, totals)
        summary["notes"] += export.notes() if export else ()
        if not summary["turns"]:
            raise CtxstreamError(" ".join([f"{source.name}: found no turn to replay.", *summary["notes"]]))
        if arguments.files and not source.is_log and _gave_nothing(summary["new"]):
            raise CtxstreamError(" ".join([f"{source.name}: no request came of its turns.", *summary["notes"]]))
        judged = await probe.run(totals.sample, summary) if probe else []
        summary["conditions"] = [condition.check(summary) for condition in conditions]
        if write_report:
            write_report(await build_report(summary, totals, judged, plan))
    return summary


async def _open_source(arguments: SimpleNamespace, config: Configuration, stack: AsyncExitStack) -> TrafficSource:
    selection = SessionFilter(frozenset(arguments.session), arguments.sample)
    if arguments.files:
        asks = {"ask_questions": _is_scored(arguments), "ask_for_probe": bool(arguments.probe)}
        return FileSource(
            arguments.files, selection, format=arguments.format, with_tools=not arguments.without_tools, **asks
        )
    from ctxstream.replay.sources.topic import open_topic  # A file is replayed without loading Kafka's client.

    bounds = Bounds.parse(arguments.since, arguments.until, arguments.offsets)
    topic = open_topic(config.service, arguments.topic, bounds, selection, arguments.warm_up)
    return await stack.enter_async_context(topic)


async def _open_sinks(
    arguments: SimpleNamespace, plan: Plan, source: TrafficSource, stack: AsyncExitStack
) -> list[Sink]:
    sinks: list[Sink] = []
    if arguments.output:
        write = stack.enter_context(open_output(arguments.output))

        async def write_reply(_session_id: str, reply: bytes, _headers: object) -> None:
            write(reply + b"\n")

        sinks.append(write_reply)
    if arguments.output_topic:
        from ctxstream.replay.output_topic import open_output_topic  # It loads Kafka's client.

        services = [side.config.service for side in plan.sides]
        sinks.append(await stack.enter_async_context(open_output_topic(arguments.output_topic, services, source.name)))
    return sinks


def _against(arguments: SimpleNamespace, config: Configuration) -> Configuration | None:
    if not _is_comparing(arguments):
        return None
    sources = config.sources or ConfigSources()
    if arguments.against:
        sources = replace(sources, file=arguments.against, assignments=sources.assignments[len(arguments.set) :])
    try:
        return Configuration.load(replace(sources, assignments=(*sources.assignments, *arguments.against_set)))
    except ConfigError as error:
        raise ConfigError(f"--against: {error}") from None


def _sides(
    arguments: SimpleNamespace, config: Configuration, against: Configuration | None, source: TrafficSource
) -> tuple[Side, ...]:
    mode: SummaryMode = arguments.summaries or ("recorded" if source.is_log else "local")
    name = arguments.config.name if arguments.config else "new" if against else "result"
    sides = [Side(name, config, mode)]
    if against:
        other = arguments.against.name if arguments.against else name
        if other == name:
            sides[0], other = sides[0]._replace(name="new"), "old"
        sides.append(Side(other, against, arguments.against_summaries or mode))
    if not source.is_log and any(side.summaries == "recorded" for side in sides):
        raise CtxstreamError(f"only a session log holds recorded summaries, and {source.name} is not one")
    if (live := [side for side in sides if side.summaries == "live"]) and not any(side.has_llm for side in live):
        raise ConfigError("live summaries need a [summarizer] in the configuration")
    for side in sides:
        _ = side.config.engines  # A wrong plugin is reported here, once, and not by every process.
    return tuple(sides)


def _check(arguments: SimpleNamespace) -> None:
    if (not arguments.files) == (arguments.topic is None):
        raise CtxstreamError("replay needs either a FILE or --topic")
    for name in ("since", "until", "offsets", "warm_up") if arguments.topic is None else ("without_tools",):
        if getattr(arguments, name):
            needed = "--topic" if arguments.topic is None else "a file of conversations"
            raise CtxstreamError(f"--{name.replace('_', '-')} needs {needed}")
    written = [path for path in (arguments.output, arguments.export, arguments.html) if path]
    if written.count("-") + arguments.json > 1:
        raise CtxstreamError("only one result can go to standard output")
    taken = [Path(path).resolve() for path in (arguments.config, arguments.against) if path]
    for path in written:
        if path != "-" and is_among(path, arguments.files):
            raise CtxstreamError(f"{path} is among the files to be read, and would be overwritten")
        if path != "-" and Path(path).resolve() in taken:
            raise CtxstreamError(f"{path} is named twice, and would be overwritten")
        taken.append(Path(path).resolve())


def _gave_nothing(side: dict[str, Any]) -> bool:
    """An error such as `over_budget` is a finding about the configuration, and not a fault of the file."""
    return not side["requests"] and side["errors_by_code"].keys() <= {"invalid_turn"}


def _is_comparing(arguments: SimpleNamespace) -> bool:
    return bool(arguments.against or arguments.against_set or arguments.against_summaries)


def _is_scored(arguments: SimpleNamespace) -> bool:
    asked = arguments.scores or arguments.json or arguments.html or arguments.fail_if or arguments.probe or arguments.by
    return (
        bool(asked) or _is_comparing(arguments) or not (arguments.output or arguments.output_topic or arguments.export)
    )


def _only_exports(arguments: SimpleNamespace) -> bool:
    return not (_is_scored(arguments) or arguments.output or arguments.output_topic)
