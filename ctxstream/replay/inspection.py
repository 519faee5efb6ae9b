"""Load one session, from the history changelog or from recorded traffic, and explain what the model sees of it."""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from ctxstream.processors.engine.masking import Masking
from ctxstream.processors.engine.result import ContextResult, Explanation
from ctxstream.processors.errors import CtxstreamError
from ctxstream.replay.files.own_format import SESSION_LOG
from ctxstream.replay.plan import Side
from ctxstream.replay.player import Player, masked
from ctxstream.replay.scores.request import SentRequest
from ctxstream.replay.sources import Bounds, SessionFilter, TrafficSource
from ctxstream.streams.config import Configuration, ServiceConfig
from ctxstream.streams.records.events import RejectedEvent, TurnEvent
from ctxstream.streams.session import Session, explain
from ctxstream.streams.session.settings import masking_of
from ctxstream.streams.storage.rows import row_prefix, split_row_key

PLACES = {"whole": "whole", "recalled": "recalled", "summary": "in the summary", "absent": "not at all"}
"""Words that are in several places count for the first of these."""
_SETTINGS_WITH_TEXT = (
    *("system_prompt", "inbox_guide", "tool_system_role", "tool_manifests", "history_summary"),
    *("history_summary_format", "input_template", "variables", "redact_patterns", "plugin_options"),
)
"""The engine has already masked `tools`, `request_params` and `texts`."""


class WordTrace:
    """This finds which of a session's requests had some words, as one phrase, whatever their case and spacing."""

    def __init__(self, words: str) -> None:
        self._phrase, self._sent = _normal(words), SentRequest()
        self._holders: list[tuple[int, str]] = []
        """These sections of the latest request have the words, each in this place."""
        self._places: list[tuple[str, str]] = []

    async def add(self, turn_id: str, result: ContextResult, maskings: Sequence[Masking] = ()) -> None:
        """Take in the next request. Words that one of the `maskings` hides are not found."""
        self._sent.update(result)
        shared, texts = self._sent.shared, result.settings.texts
        self._holders = [(index, place) for index, place in self._holders if index < shared]
        for index, section in enumerate(self._sent.sections[shared:], shared):
            text, parts = await masked(section.text, maskings), {}
            for tag, heading in (("summary", texts.summary), ("recalled", texts.recall)):
                pieces = re.split(rf"(?s)<{tag}>\n{re.escape(heading)}(.*?)\n</{tag}>", text)
                text, parts[tag] = "\0".join(pieces[::2]), "\0".join(pieces[1::2])
            parts["whole"] = text
            self._holders += [(index, place) for place, part in parts.items() if self._phrase in _normal(part)]
        found = {place for _, place in self._holders}
        self._places.append((turn_id, next((place for place in PLACES if place in found), "absent")))

    def stretches(self) -> list[dict[str, Any]]:
        """Group the requests that follow each other and had the words in one place, by their turns' ids."""
        groups = groupby(self._places, lambda pair: pair[1])
        return [{"place": place, "turns": [turn_id for turn_id, _ in pairs]} for place, pairs in groups]


async def session_from_changelog(service: ServiceConfig, session_id: str) -> Session:
    """Load the session as a worker would."""
    from aiokafka.partitioner import DefaultPartitioner  # A file is inspected without loading Kafka's client.

    from ctxstream.streams.kafka.names import Names
    from ctxstream.streams.kafka.reader import read_topic
    from ctxstream.streams.kafka.topics import partition_counts

    topic, prefix = Names.of(service).history, row_prefix(session_id)
    partitions = list(range((await partition_counts(service, topic))[topic]))
    owner = DefaultPartitioner()(session_id.encode(), partitions, partitions)
    values: dict[int, bytes | None] = {}
    async for record in read_topic(service, topic, partitions=[owner]):
        if record.key and record.key.startswith(prefix):
            values[split_row_key(record.key)[1]] = record.value
    if not (rows := sorted((offset, value) for offset, value in values.items() if value)):
        raise CtxstreamError(f"{topic} holds no session {session_id!r}")
    return Session(session_id).load(rows)


async def play_session(
    source: TrafficSource, config: Configuration, turn_id: str | None, trace: WordTrace | None
) -> Player | None:
    """Play the source's one session to its end, or to the turn, whose request is explained.

    Each request is added to the `trace`. Returns None if the source has no record of the session.
    """
    player, side = None, Side("", config, "recorded" if source.is_log else "local")
    async for item in source.items():
        if event := item.event()[0]:
            player = player or Player(item.session_id, side)
            is_wanted = isinstance(event, TurnEvent | RejectedEvent) and event.turn_id == turn_id
            outputs = await player.play(event, item.record, explain=is_wanted)
            if trace and outputs.result and isinstance(event, TurnEvent):
                await trace.add(event.turn_id, outputs.result)
            if is_wanted:
                return player
    if player and turn_id is not None:
        raise CtxstreamError(f"session {player.session.id!r} has no turn {turn_id!r} in {source.name}")
    return player


async def trace_from_log(stored: Session, config: Configuration, trace: WordTrace) -> bool:
    """Add the session's requests to the trace. Return False if they are wrong, since the log has lost its start."""
    from ctxstream.replay.sources.topic import open_topic

    async with open_topic(config.service, SESSION_LOG, Bounds(), SessionFilter(frozenset([stored.id]))) as source:
        player = await play_session(source, config, None, trace)
    return player is not None and (player.session.seq >= stored.seq or not source.start_is_gone)


async def describe(
    session: Session, config: Configuration, built: Explanation | None, unmasked: bool
) -> dict[str, Any]:
    """Return what `inspect --json` prints, about the request that was `built` or else one that is built now."""
    explanation = built or await explain(session, config)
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


def _normal(text: str) -> str:
    return " ".join(text.casefold().split())
