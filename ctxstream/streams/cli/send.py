"""`ctxstream send FILE`."""

from contextlib import aclosing

import click
import orjson

from ctxstream.streams.cli.options import FORMAT, KAFKA, command
from ctxstream.streams.client.playing import play
from ctxstream.streams.config import Configuration
from ctxstream.streams.files import read_turns
from ctxstream.streams.kafka.names import Names
from ctxstream.streams.kafka.topics import ensure_topics
from ctxstream.streams.system.terminal import counted, note, print_json_line


@command(*KAFKA)
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@FORMAT
@click.option("--wait", is_flag=True, help="print each reply, in order; exit with 1 if any is an error")
@click.option("--timeout", metavar="SECONDS", default=60.0, help="for each turn (default 60)")
async def send(config: Configuration, files: tuple[str, ...], format: str | None, wait: bool, timeout: float) -> int:
    """Produce the turns or conversations in the files or folders; - is standard input."""
    service, names = config.service, Names.of(config.service)
    await ensure_topics(service, only=[names.turns, names.contexts] if wait else [names.turns])
    sent = rejected = 0
    playing = play(service, read_turns(files, format=format, tell=note), replies=wait, timeout=timeout)
    try:
        async with aclosing(playing):
            async for played in playing:
                sent += 1
                if played.reply:
                    print_json_line(played.reply)
                if wait:
                    rejected += played.reply is None or orjson.loads(played.reply)["status"] == "error"
    finally:
        if sent:
            refused = f", {rejected:,} with errors" if rejected else ""
            note(f"sent {counted(sent, 'turn')} to {names.turns}{refused}")
    return 1 if rejected else 0
