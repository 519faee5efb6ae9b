"""`ctxstream apply` builds requests from whole histories, with no broker."""

import json
import time

from ctxstream.cli.options import FILES, FORMAT, command
from ctxstream.replay.files import FileHistory, read_histories
from ctxstream.streams.config import Configuration
from ctxstream.streams.observability.logs import configure_logging, log_failure
from ctxstream.streams.records.events import Event, RejectedEvent
from ctxstream.streams.records.ingest import ingest
from ctxstream.streams.records.wire import Record
from ctxstream.streams.session import Session, step
from ctxstream.streams.system.terminal import print_json_line, warn


@command()
@FILES
@FORMAT
async def apply(config: Configuration, files: tuple[str, ...], format: str | None) -> int:
    """Build a request from each history in the files or folders (by default standard input), with no broker."""
    config.engines  # noqa: B018 - a plugin that cannot be loaded is one error, not one for each line
    configure_logging(config.service.log_level)
    failed = False
    for history in read_histories(files or "-", format=format):
        event = _as_event(history, history.session_id or f"line-{history.line:d}")
        _, outputs = await step(Session(event.session_id), 0, event, config)
        assert outputs.reply is not None
        print_json_line(outputs.reply.value)
        if outputs.reply.status == "error":
            message = json.loads(outputs.reply.value)["error"]["message"]
            warn(message if history.problem else f"line {history.line}: {message}")
            failed = True
        if outputs.failure:
            log_failure(outputs.failure)
    return int(failed)


def _as_event(history: FileHistory, session_id: str) -> Event:
    turn = {"session_id": session_id, "id": "apply", "op": "replace", "emit": True}
    # The standard encoder, because it lets a lone surrogate through for ingest to name.
    value = json.dumps(turn | {"messages": history.messages, "settings": history.settings}, ensure_ascii=False)
    record = Record(0, 0, time.time_ns() // 10**6, b"line-%d" % history.line, value.encode(errors="backslashreplace"))
    if history.problem:
        return RejectedEvent(session_id, record, "apply", "invalid_turn", history.problem)
    event = ingest(record).event
    assert event is not None
    return event
