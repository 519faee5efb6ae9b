"""Load one session, from the history changelog or from recorded traffic, and explain what the model sees of it."""

from collections import Counter
from typing import Any

from ctxstream.processors.engine.result import Explanation, MessageFate
from ctxstream.processors.errors import CtxstreamError
from ctxstream.processors.plugin.mask import Mask
from ctxstream.replay.files.recorded import SESSION_LOG
from ctxstream.replay.plan import Side
from ctxstream.replay.player import Player, SummaryAnswers
from ctxstream.replay.shard import event_of
from ctxstream.replay.sources import SessionFilter, TrafficSource
from ctxstream.replay.sources.bounds import Bounds
from ctxstream.replay.word_trace import WordTrace
from ctxstream.streams.config import Configuration, ServiceConfig
from ctxstream.streams.records.events import RejectedEvent, TurnEvent
from ctxstream.streams.session import Session, explain
from ctxstream.streams.session.settings import masking_of
from ctxstream.streams.storage.rows import row_prefix, split_row_key

_SETTINGS_WITH_TEXT = (
    *("system_prompt", "inbox_guide", "tool_system_role", "tool_manifests", "history_summary"),
    *("history_summary_format", "input_template", "variables", "redact_patterns", "plugin_options"),
)
"""The engine has already masked `tools`, `request_params` and `texts`."""


class NoSuchSession(CtxstreamError):
    """The traffic has no record of the session."""


async def session_from_changelog(service: ServiceConfig, session_id: str) -> Session:
    """Load the session as a worker would."""
    from aiokafka.partitioner import DefaultPartitioner  # A file is inspected without loading Kafka's client.

    from ctxstream.streams.kafka.names import Names
    from ctxstream.streams.kafka.reader import read_topic
    from ctxstream.streams.kafka.topics import partition_counts

    topic, prefix = Names.of(service).history, row_prefix(session_id)
    partitions = list(range((await partition_counts(service, topic))[topic]))
    owner = DefaultPartitioner()(session_id.encode(), partitions, partitions)
    rows: dict[int, bytes] = {}
    async for record in read_topic(service, topic, partitions=[owner]):
        if record.key and record.key.startswith(prefix):
            _, offset = split_row_key(record.key)
            if record.value:
                rows[offset] = record.value
            else:
                rows.pop(offset, None)
    if not rows:
        raise CtxstreamError(f"{topic} holds no session {session_id!r}")
    return Session(session_id).load(sorted(rows.items()))


async def session_from_traffic(
    source: TrafficSource, config: Configuration, session_id: str, turn_id: str | None, trace: WordTrace | None = None
) -> tuple[Session, Explanation | None]:
    """Play the session to its end or to the turn. Return its state, and that turn's own request if it had one.

    The source holds this session alone. Each request is added to the `trace`.
    """
    player, found = Player(session_id), False
    summaries = SummaryAnswers(Side("", config, "recorded" if source.is_log else "local"))
    async for item in source.items():
        if event := event_of(item)[0]:
            found = True
            is_wanted = isinstance(event, TurnEvent | RejectedEvent) and event.turn_id == turn_id
            outputs = await player.play(event, item.record, summaries, Counter(), explain=is_wanted)
            if trace and outputs.result and isinstance(event, TurnEvent):
                await trace.add(event.turn_id, outputs.result)
            if is_wanted:
                return player.session, outputs.result.explanation if outputs.result else None
    if not found:
        raise NoSuchSession(f"{source.name} holds no session {session_id!r}")
    if turn_id is not None:
        raise CtxstreamError(f"session {session_id!r} has no turn {turn_id!r} in {source.name}")
    return player.session, None


async def trace_from_log(stored: Session, config: Configuration, trace: WordTrace) -> bool:
    """Add the session's requests to the trace. Return False if they are wrong, since the log has lost its start."""
    from ctxstream.replay.sources.topic import open_topic

    async with open_topic(config.service, SESSION_LOG, Bounds(), SessionFilter(frozenset([stored.id]))) as source:
        try:
            played, _ = await session_from_traffic(source, config, stored.id, None, trace)
        except NoSuchSession:
            return False
    return played.seq >= stored.seq or not source.start_is_gone


async def describe(
    session: Session, config: Configuration, built: Explanation | None, unmasked: bool
) -> dict[str, Any]:
    """Return what `inspect --json` prints, about the request that was `built` or else one that is built now."""
    explanation = built or await explain(session, config)
    knowledge, memories = session.snippets
    settings = explanation.settings.model_dump(mode="json")
    texts = {
        "knowledge": [snippet.text for snippet in knowledge],
        "memories": [snippet.text for snippet in memories],
        **{name: settings[name] for name in _SETTINGS_WITH_TEXT},
    }
    if not unmasked:
        texts = await masking_of(explanation.settings, config).apply(texts, _masked_values, session.id)
    return {
        "session_id": session.id,
        "seq": session.seq,
        "config": config.digest,
        "tokens": explanation.tokens._asdict(),
        "settings": settings | {name: texts[name] for name in _SETTINGS_WITH_TEXT},
        "summary": explanation.summary,
        "warnings": explanation.warnings,
        "knowledge": texts["knowledge"],
        "memories": texts["memories"],
        "messages": [_described(message, unmasked) for message in explanation.messages],
    }


def _masked_values(mask: Mask, values: dict[str, Any]) -> dict[str, Any]:
    return {name: mask.data(value) for name, value in values.items()}


def _described(message: MessageFate, unmasked: bool) -> dict[str, Any]:
    fields = message._asdict()
    original = fields.pop("unmasked_text")
    return fields | {"text": original} if unmasked else fields
