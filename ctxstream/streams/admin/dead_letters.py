"""Read the dead letters, without those of sessions that have since been forgotten."""

from collections.abc import AsyncIterator
from typing import Any

from pydantic import ValidationError

from ctxstream.processors.messages.json_text import JsonError, loads
from ctxstream.streams.admin.erased import Erased
from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.kafka.names import Names
from ctxstream.streams.kafka.reader import read_topic
from ctxstream.streams.records.ingest import unframed
from ctxstream.streams.records.wire import DeadLetter
from ctxstream.streams.system.terminal import warn


async def read_letters(service: ServiceConfig) -> AsyncIterator[DeadLetter]:
    """Each letter comes once, although a crash may have written it twice."""
    names, seen, erased = Names.of(service), set(), None
    async for record in read_topic(service, names.dead_letters):
        try:
            letter = DeadLetter.model_validate_json(record.value or b"")
        except ValidationError:
            warn(f"record {record.partition}:{record.offset} is not a dead letter")
            continue
        erased = erased or await Erased.read(service)
        place = (letter.topic, letter.partition, letter.offset, letter.at)
        if place not in seen and not erased.holds_letter(letter, names):
            seen.add(place)
            yield letter


def turn_in(letter: DeadLetter) -> dict[str, Any]:
    """Return the fields of the letter's turn, or none if it is not a JSON object."""
    try:
        fields = loads(unframed(letter.original()).value or b"")
    except JsonError:
        return {}
    return fields if isinstance(fields, dict) else {}
