"""`ctxstream inspect` explains what the model sees of a session."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import click

from ctxstream.cli.options import FORMAT, KAFKA, command
from ctxstream.processors.errors import CtxstreamError
from ctxstream.processors.messages.json_text import dumps
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.processors.settings.tools import read_tools
from ctxstream.replay.inspection import (
    PLACES,
    WordTrace,
    describe,
    play_session,
    session_from_changelog,
    trace_from_log,
)
from ctxstream.replay.sources import SessionFilter
from ctxstream.replay.sources.file import FileSource
from ctxstream.streams.config import Configuration
from ctxstream.streams.system.terminal import print_json_line, printable, table

_PREVIEW_CHARACTERS = 60
_ALWAYS_SHOWN = ("pipeline", "model", "target", "max_context_tokens", "context_compression_threshold")


@command(*KAFKA)
@click.argument("session")
@click.option("--file", metavar="FILE", multiple=True, help="play the session from files or folders, not from Kafka")
@FORMAT
@click.option("--turn", metavar="ID", help="with --file: explain this turn's request; the report shows the ids")
@click.option("--find", metavar="TEXT", default="", help="say which messages hold this text, and which requests had it")
@click.option("--unmasked", is_flag=True, help="show messages as they are stored, with their secrets")
@click.option("--json", is_flag=True, help="print everything, with whole texts, as JSON")
async def inspect(
    config: Configuration,
    session: str,
    file: tuple[str, ...],
    format: str | None,
    turn: str | None,
    find: str,
    unmasked: bool,
    json: bool,
) -> None:
    """Explain what the model sees of one session."""
    trace, has_start = WordTrace(find) if find.strip() else None, True
    if file:
        source = FileSource(file, SessionFilter(frozenset([session])), format=format, ask_questions=turn is not None)
        if not (player := await play_session(source, config, turn, trace)):
            raise CtxstreamError(f"{source.name} holds no session {session!r}")
        state, built = player.session, player.outputs.result.explanation if player.outputs.result else None
    elif turn is not None:
        raise CtxstreamError("--turn needs --file; `ctxstream replay --topic --session ID --export FILE` makes one")
    else:
        state, built = await session_from_changelog(config.service, session), None
        has_start = trace is None or await trace_from_log(state, config, trace)
    found, wanted = await describe(state, config, built, unmasked), find.casefold()
    found["turn_id"] = turn
    if trace:
        found["requests"] = trace.stretches() if has_start else None
    outcomes = Counter(message["fate"] for message in found["messages"])
    found["messages"] = [message for message in found["messages"] if wanted in message["text"].casefold()]
    if json:
        print_json_line(dumps(found))
    else:
        print(*map(printable, _lines(found, outcomes, wanted)), sep="\n")


def _lines(found: dict[str, Any], outcomes: Counter[str], wanted: str) -> Iterator[str]:
    tokens = found["tokens"]
    moment = f"after {found['seq']:,} turns" if found["turn_id"] is None else f"at turn {found['turn_id']}"
    yield f"Session {found['session_id']}, {moment}, under configuration {found['config']}"
    yield f"Context: {tokens['context']:,} of {tokens['budget']:,} tokens. Whole history: {tokens['history']:,}."
    yield "Messages: " + (", ".join(f"{count:,} {name}" for name, count in outcomes.most_common()) or "none")
    yield ""
    if wanted and not found["messages"]:
        yield "No message in the session's window holds that text."
    else:
        yield from table(_rows(found["messages"], wanted), right=[3])
    if "requests" in found:
        yield from ("", "Which requests had those words, replayed under this configuration")
        if found["requests"] is None:
            yield "  That is unknown, since Kafka no longer holds the session's early turns."
        for stretch in found["requests"] or ():
            first, last = stretch["turns"][0], stretch["turns"][-1]
            yield f"  {f'Turn {first}' if first == last else f'Turns {first} to {last}'}: {PLACES[stretch['place']]}"
    if found["warnings"]:
        yield from ("", "Warnings", *(f"  {warning}" for warning in found["warnings"]))
    yield from ("", "Summary")
    yield from (f"  {line}" for line in (found["summary"] or "none").split("\n"))
    for name in ("knowledge", "memories"):
        if found[name]:
            yield from ("", name.title(), *(f"  {_preview(text, wanted)}" for text in found[name]))
    yield from ("", "Settings (the rest have their defaults)")
    defaults = SessionConfig().model_dump(mode="json")
    for name, value in found["settings"].items():
        if name in _ALWAYS_SHOWN or value != defaults[name]:
            is_tools = name == "tools"
            shown = [tool.name for tool in read_tools(value, found["settings"]["target"])] if is_tools else value
            yield f"  {name} = {_preview(dumps(shown).decode(), '')}"


def _rows(messages: list[dict[str, Any]], wanted: str) -> Iterator[tuple[str, ...]]:
    yield "id", "role", "purpose", "tokens", "fate", "by", "text"
    for message in messages:
        # What else was done to a message does not matter once it has been left out.
        by = ", ".join(message["processors"][-1 if message["fate"] in ("summarized", "dropped") else 0 :])
        text = _preview(message["text"], wanted)
        yield message["id"], message["role"], message["purpose"], f"{message['tokens']:,}", message["fate"], by, text


def _preview(text: str, wanted: str) -> str:
    """Show on one line the start of the text, or the part around `wanted`."""
    start = max(text.casefold().find(wanted) - _PREVIEW_CHARACTERS // 3, 0)
    shown = " ".join(text[start : start + 4 * _PREVIEW_CHARACTERS].split())
    is_whole = len(shown) <= _PREVIEW_CHARACTERS and len(text) <= start + 4 * _PREVIEW_CHARACTERS
    return ("…" if start else "") + shown[:_PREVIEW_CHARACTERS] + ("" if is_whole else "…")
