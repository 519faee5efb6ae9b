"""`ctxstream inspect SESSION`: why did the model not see this?"""

import asyncio
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from typing import Any

import orjson

from ctxstream.processors.errors import CtxstreamError
from ctxstream.processors.settings.session import SessionConfig
from ctxstream.streams.cli.options import add_kafka_options
from ctxstream.streams.config import Configuration
from ctxstream.streams.replay.inspection import describe, session_from_changelog, session_from_traffic
from ctxstream.streams.replay.sources.file import FileSource
from ctxstream.streams.replay.sources.selection import Selection
from ctxstream.streams.system.terminal import print_json_line, printable

_PREVIEW_CHARACTERS = 60
_ALWAYS_SHOWN = ("pipeline", "model", "target", "max_context_tokens", "context_compression_threshold")


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("session", metavar="SESSION", help="the session's id")
    add_kafka_options(parser)
    parser.add_argument("--file", metavar="FILE", help="play the session from this file instead of reading Kafka")
    parser.add_argument("--turn", metavar="ID", help="with --file: stop just after this turn")
    parser.add_argument("--find", metavar="TEXT", help="list only the messages that hold this text")
    parser.add_argument("--json", action="store_true", help="print everything, with whole texts, as JSON")


def run(arguments: Namespace, config: Configuration) -> int:
    if arguments.turn is not None and arguments.file is None:
        raise CtxstreamError("--turn needs --file; `ctxstream replay --topic --session ID --export FILE` makes one")
    found = asyncio.run(_inspect(arguments, config))
    fates = Counter(message["fate"] for message in found["messages"])
    wanted = (arguments.find or "").casefold()
    found["messages"] = [message for message in found["messages"] if wanted in message["text"].casefold()]
    if arguments.json:
        print_json_line(orjson.dumps(found))
    else:
        print(*map(printable, _lines(found, fates, wanted)), sep="\n")
    return 0


async def _inspect(arguments: Namespace, config: Configuration) -> dict[str, Any]:
    if arguments.file is None:
        session = await session_from_changelog(config.service, arguments.session)
    else:
        source = FileSource(arguments.file, Selection(frozenset([arguments.session])))
        session = await session_from_traffic(source, config, arguments.session, arguments.turn)
    return await describe(session, config)


def _lines(found: dict[str, Any], fates: Counter[str], wanted: str) -> Iterator[str]:
    tokens = found["tokens"]
    yield f"Session {found['session_id']}, after {found['seq']:,} turns, under configuration {found['config']}"
    yield f"Context: {tokens['context']:,} of {tokens['budget']:,} tokens. Whole history: {tokens['history']:,}."
    yield "Messages: " + (", ".join(f"{count:,} {fate}" for fate, count in fates.most_common()) or "none")
    yield ""
    if wanted and not found["messages"]:
        yield "No message in the session's window holds that text."
    else:
        yield from _message_table(found["messages"], wanted)
    yield from ("", "Summary")
    yield from (f"  {line}" for line in (found["summary"] or "none").split("\n"))
    yield from ("", "Settings (the rest have their defaults)")
    defaults = SessionConfig().model_dump(mode="json")
    for name, value in found["settings"].items():
        if name in _ALWAYS_SHOWN or value != defaults[name]:
            shown = [tool["function"]["name"] for tool in value] if name == "tools" else value
            yield f"  {name} = {_preview(orjson.dumps(shown).decode(), '')}"


def _message_table(messages: list[dict[str, Any]], wanted: str) -> Iterator[str]:
    rows = [("id", "role", "tokens", "fate", "by", "text")]
    for message in messages:
        # What else was done to a message does not matter once it has been left out.
        by = ", ".join(message["processors"][-1 if message["fate"] in ("summarized", "dropped") else 0 :])
        text = _preview(message["text"], wanted)
        rows.append((printable(message["id"]), message["role"], f"{message['tokens']:,}", message["fate"], by, text))
    widths = [min(max(map(len, column)), 40) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        cells[2] = row[2].rjust(widths[2])
        yield "  ".join(cells).rstrip()


def _preview(text: str, wanted: str) -> str:
    """The start of the text on one line, or the part around `wanted`."""
    start = max(text.casefold().find(wanted) - _PREVIEW_CHARACTERS // 3, 0)
    shown = " ".join(text[start : start + 4 * _PREVIEW_CHARACTERS].split())
    is_whole = len(shown) <= _PREVIEW_CHARACTERS and len(text) <= start + 4 * _PREVIEW_CHARACTERS
    return ("…" if start else "") + shown[:_PREVIEW_CHARACTERS] + ("" if is_whole else "…")
