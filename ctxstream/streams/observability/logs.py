"""Write the log to standard error, as one JSON object a line.

Use the standard library: `logging.getLogger(__name__).info("partitions assigned", extra={"count": 3})`. Keep the
message constant, put values in `extra`, and pass no chat text or key in either.
"""

import json
import logging
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from ctxstream.processors import ProcessorError

_OWN = "ctxstream"
_KAFKA_LIBRARIES = ("aiokafka", "faust", "mode")
_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime", "data"}
_REPEAT_SECONDS = 60
_MAX_TEXT = 500


def configure_logging(level: str = "info") -> None:
    """`level` is for ctxstream's own lines. Libraries stay at `warning`: below it they log records and URLs."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_JsonFormatter())
    handler.addFilter(partial(_is_worth_logging, {}))
    own_level = logging.getLevelNamesMapping()[level.upper()]
    logging.basicConfig(level=max(own_level, logging.WARNING), handlers=[handler], force=True)
    logging.getLogger(_OWN).setLevel(own_level)
    for library in _KAFKA_LIBRARIES:  # They log every retry. The workers say once that Kafka is away.
        logging.getLogger(library).setLevel(logging.WARNING if level == "debug" else logging.CRITICAL)
    logging.captureWarnings(True)


class RecordedFailure(ProcessorError):
    """This failure holds its cause's type and stack as text, so that it can come from another process."""

    def __init__(self, processor: str, reason: str, error: str, stack: list[str]) -> None:
        super().__init__(processor, reason)
        self.args = processor, reason, error, stack
        self.error, self.stack = error, stack

    @staticmethod
    def of(failure: ProcessorError) -> "RecordedFailure":
        if isinstance(failure, RecordedFailure):
            return failure
        error: BaseException = failure
        while isinstance(error, ProcessorError) and error.__cause__:
            error = error.__cause__
        return RecordedFailure(failure.processor, failure.reason, type(error).__name__, stack_of(error))


def log_failure(failure: ProcessorError) -> None:
    recorded = RecordedFailure.of(failure)
    about = {"processor": recorded.processor, "error": recorded.error, "stack": recorded.stack}
    logging.getLogger(__name__).error("a processor failed", extra=about)


def stack_of(error: BaseException) -> list[str]:
    return places(traceback.extract_tb(error.__traceback__))


def places(frames: Sequence[traceback.FrameSummary]) -> list[str]:
    """Describe the innermost frames, which come last, without any values."""
    return [f"{'/'.join(Path(at.filename).parts[-2:])}:{at.lineno} {at.name}" for at in frames[-12:]]


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": _message(record)[:_MAX_TEXT],
        }
        line |= {name: value for name, value in vars(record).items() if name not in _STANDARD_FIELDS}
        if record.exc_info and (error := record.exc_info[1]):
            # An exception's text may quote a message, so only its type and place are kept.
            line |= {"error": type(error).__name__, "stack": stack_of(error)}
        return json.dumps(line, default=lambda value: str(value)[:_MAX_TEXT])


def _message(record: logging.LogRecord) -> str:
    """Show the objects among a library's arguments by type alone, since Faust and aiokafka pass whole records."""
    if record.name.startswith(_OWN) or not record.args:
        return record.getMessage()
    if isinstance(record.args, tuple):
        with suppress(TypeError, ValueError):
            return str(record.msg) % tuple(map(_without_content, record.args))
    return str(record.msg)


def _without_content(argument: object) -> object:
    harmless = isinstance(argument, str | int | float | OSError) or type(argument).__module__ == "aiokafka.errors"
    return argument if harmless or argument is None else f"<{type(argument).__name__}>"


def _is_worth_logging(seen: dict[tuple[str, int], tuple[float, int]], record: logging.LogRecord) -> bool:
    """Log each of a library's messages once a minute. With a broker down, they repeat many times a second."""
    if record.name.startswith(_OWN):
        return True
    place = (record.pathname, record.lineno)
    shown_at, held_back = seen.get(place, (0, 0))
    if record.created - shown_at < _REPEAT_SECONDS:
        seen[place] = (shown_at, held_back + 1)
        return False
    seen[place] = (record.created, 0)
    if held_back:
        record.repeats = held_back
    return True
