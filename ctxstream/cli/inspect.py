"""`ctxstream inspect` loads a session from the changelog or from files, and explains what the model sees of it."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import click

from ctxstream.cli.options import FORMAT, KAFKA, command
from ctxstream.processors import CtxstreamError, SessionConfig
from ctxstream.processors.engine.result import Explanation
from ctxstream.processors.messages.json_text import dumps
from ctxstream.processors.settings.tools import read_tools
from ctxstream.replay.files.own_format import SESSION_LOG
from ctxstream.replay.plan import Side
from ctxstream.replay.player import Player
from ctxstream.replay.sources import Bounds, SessionFilter, TrafficSource
from ctxstream.replay.sources.file import FileSource
from ctxstream.replay.word_trace import PLACES, WordTrace
from ctxstream.streams.config import Configuration, ServiceConfig
from ctxstream.streams.records.events import RejectedEvent, TurnEvent
from ctxstream.streams.session import Session, explain
from ctxstream.streams.session.settings import masking_of
from ctxstream.streams.storage.rows import row_prefix, split_row_key
from ctxstream.streams.system.terminal import print_json_line, printable, table

_PREVIEW_CHARACTERS = 60
_ALWAYS_SHOWN = ("pipeline", "model", "target", "max_context_tokens", "context_compression_threshold")
_SETTINGS_WITH_TEXT = (
    *("system_prompt", "inbox_guide", "tool_system_role", "tool_manifests", "history_summary"),
    *("history_summary_format", "input_template", "variables", "redact_patterns", "plugin_options"),
)
"""The engine has already masked `tools`, `request_params` and `texts`."""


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
        if not (player := await _play(source, config, turn, trace)):
            raise CtxstreamError(f"{source.name} holds no session {session!r}")
        state, built = player.session, player.outputs.result.explanation if player.outputs.result else None
    elif turn is not None:
        raise CtxstreamError("--turn needs --file; `ctxstream replay --topic --session ID --export FILE` makes one")
    else:
        state, built = await _from_changelog(config.service, session), None
        has_start = trace is None or await _trace_from_log(state, config, trace)
    explanation, wanted = built or await explain(state, config), find.casefold()
    found = await _as_json(state, config, explanation, unmasked)
    found["turn_id"] = turn
    if trace:
        found["requests"] = trace.stretches() if has_start else None
    outcomes = Counter(message["fate"] for message in found["messages"])
    found["messages"] = [message for message in found["messages"] if wanted in message["text"].casefold()]
    if json:
        print_json_line(dumps(found))
    else:
        print(*map(printable, _lines(found, outcomes, wanted)), sep="\n")


async def _from_changelog(service: ServiceConfig, session_id: str) -> Session:
    from ctxstream.streams.kafka.layout import partition_of  # A file is inspected without loading Kafka's client.
    from ctxstream.streams.kafka.reader import read_topic
    from ctxstream.streams.kafka.topics import partition_counts

    topic, prefix = service.names.history, row_prefix(session_id)
    owner = partition_of(session_id.encode(), (await partition_counts(service, topic))[topic])
    records = read_topic(service, topic, partitions=[owner])
    values = {split_row_key(one.key)[1]: one.value async for one in records if one.key and one.key.startswith(prefix)}
    if not (rows := sorted((offset, value) for offset, value in values.items() if value)):
        raise CtxstreamError(f"{topic} holds no session {session_id!r}")
    return Session(session_id).load(rows)


async def _play(
    source: TrafficSource, config: Configuration, turn: str | None, trace: WordTrace | None
) -> Player | None:
    """Play the source's one session, if it has one, to its end or to the turn, whose request is explained."""
    player, side = None, Side("", config, "recorded" if source.is_log else "local")
    async for item in source.items():
        if event := item.event()[0]:
            player = player or Player(item.session_id, side)
            is_wanted = isinstance(event, TurnEvent | RejectedEvent) and event.turn_id == turn
            outputs = await player.play(event, item.record, explain=is_wanted)
            if trace and outputs.result and isinstance(event, TurnEvent):
                await trace.add(event.turn_id, outputs.result)
            if is_wanted:
                return player
    if player and turn is not None:
        raise CtxstreamError(f"session {player.session.id!r} has no turn {turn!r} in {source.name}")
    return player


async def _trace_from_log(stored: Session, config: Configuration, trace: WordTrace) -> bool:
    """Add the session's requests to the trace. Return False if they are wrong, since the log has lost its start."""
    from ctxstream.replay.sources.topic import open_topic

    async with open_topic(config.service, SESSION_LOG, Bounds(), SessionFilter(frozenset([stored.id]))) as source:
        player = await _play(source, config, None, trace)
    return player is not None and (player.session.seq >= stored.seq or not source.start_is_gone)


async def _as_json(session: Session, config: Configuration, explanation: Explanation, unmasked: bool) -> dict[str, Any]:
    settings = explanation.settings.model_dump(mode="json")
    snippets = session.snippets._asdict()
    texts = {name: [one.text for one in group] for name, group in snippets.items()}
    texts |= {name: settings[name] for name in _SETTINGS_WITH_TEXT}
    if not unmasked:
        masking = masking_of(explanation.settings, config)
        texts = await masking.apply(texts, lambda mask, given: {k: mask.data(v) for k, v in given.items()}, session.id)
    messages = [message._asdict() for message in explanation.messages]
    for message in messages:
        original = message.pop("unmasked_text")
        message["text"] = original if unmasked else message["text"]
    return {
        "session_id": session.id,
        "seq": session.seq,
        "config": config.digest,
        "tokens": explanation.tokens._asdict(),
        "settings": settings | {name: texts[name] for name in _SETTINGS_WITH_TEXT},
        "summary": explanation.summary,
        "warnings": explanation.warnings,
        **{name: texts[name] for name in snippets},
        "messages": messages,
    }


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
    settings, defaults = found["settings"], SessionConfig().model_dump(mode="json")
    for name, value in settings.items():
        if name in _ALWAYS_SHOWN or value != defaults[name]:
            shown = [tool.name for tool in read_tools(value, settings["target"])] if name == "tools" else value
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
