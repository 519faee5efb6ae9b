"""Read traffic from files of turns, conversations, logs or exported records."""

import json
from collections.abc import AsyncIterator, Iterator
from dataclasses import KW_ONLY, dataclass, field
from itertools import chain, count
from typing import Any

from ctxstream.processors import History, InvalidMessage
from ctxstream.processors.formats import read
from ctxstream.replay.files import Conversation, FileTurn, read_traffic
from ctxstream.replay.files.inputs import Paths, name_of
from ctxstream.replay.files.own_format import SESSION_LOG, Recorded, to_json
from ctxstream.replay.files.readers.shapes import milliseconds
from ctxstream.replay.plan import Purpose, ReplayItem
from ctxstream.replay.scores.needs import content_texts
from ctxstream.replay.sources import SessionFilter, TrafficSource, session_of
from ctxstream.streams.records.wire import Record
from ctxstream.streams.system.tasks import interruptible

FILE_TIME = 1_767_225_600_000
"""This is 2026-01-01 UTC. Each conversation in a file starts then, since the clock would make two replays differ."""
_LONGEST_PAUSE_MS = 15 * 60_000
"""A pause this long outlasts the prompt cache. A much longer one would make the session expire."""

_ITEMS_AT_ONCE = 64
_QUESTION_STRIDE = 4
_SHORT_REPLY = {"role": "assistant", "content": "Noted."}
_QUESTION_PARTITION = 2**31 - 1


@dataclass
class FileSource(TrafficSource):
    """With `ask_questions`, some questions of its `qa` follow each conversation, and with `ask_for_probe` all do."""

    paths: Paths
    selection: SessionFilter = field(default_factory=SessionFilter)
    _: KW_ONLY
    format: str | None = None
    ask_questions: bool = False
    ask_for_probe: bool = False
    with_tools: bool = True

    def __post_init__(self) -> None:
        self._offsets, self._question_offsets = count(), count()
        traffic = read_traffic(self.paths, format=self.format)
        first = next(interruptible(traffic), None)
        self.name, self.is_log = name_of(self.paths), isinstance(first, Recorded) and first.topic == SESSION_LOG
        self._traffic = chain([first] if first else (), traffic)

    async def items(self) -> AsyncIterator[ReplayItem]:
        for item in interruptible(chain.from_iterable(map(self._items_of, self._traffic)), _ITEMS_AT_ONCE):
            self.advance()
            if self.selection.keeps(item.session_id):
                yield item

    def _items_of(self, entry: FileTurn | Conversation | Recorded) -> Iterator[ReplayItem]:
        if isinstance(entry, Recorded):
            from_log = entry.topic == SESSION_LOG
            purpose = Purpose.WARM_UP if entry.warm_up else Purpose.TRAFFIC
            yield ReplayItem(session_of(entry.record, from_log), entry.record, from_log, purpose, line=entry.line)
        elif isinstance(entry, FileTurn):
            yield self._item(entry)
        else:
            if not self.with_tools and isinstance(entry.settings, dict):
                entry = entry._replace(settings={name: v for name, v in entry.settings.items() if name != "tools"})
                entry = entry._replace(turn_fields={})  # The recorded usage counts the tools.
            yield from map(self._item, entry.turns(), _arrivals(entry))
            yield from self._questions(entry)

    def _item(self, turn: FileTurn, at: int = FILE_TIME) -> ReplayItem:
        record = Record(0, next(self._offsets), at, turn.key, turn.value)
        return ReplayItem((turn.key or b"").decode(errors="replace"), record, line=turn.line)

    def _questions(self, chat: Conversation) -> Iterator[ReplayItem]:
        with_evidence = []
        for index, item in enumerate(chat.qa if isinstance(chat.qa, list) else ()):
            if not isinstance(item, dict) or not isinstance(item.get("question"), str) or item.get("answer") is None:
                continue
            question, answer = {"role": "user", "content": item["question"]}, item["answer"]
            if self.ask_for_probe:
                answer = answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)
                yield self._added(chat, f"qa-{index}", question, purpose=Purpose.PROBE, answer=answer)
            if self.ask_questions and (evidence := _evidence(item.get("evidence"), chat.messages)):
                with_evidence.append((question, evidence))
        for index, (question, evidence) in enumerate(with_evidence[::_QUESTION_STRIDE], 1):
            yield self._added(chat, f"question-{index}", question, purpose=Purpose.QUESTION, evidence=evidence)
            yield self._added(chat, f"answer-{index}", _SHORT_REPLY, purpose=Purpose.QUESTION)

    def _added(self, chat: Conversation, turn_id: str, message: dict[str, str], **about: Any) -> ReplayItem:
        # Questions have positions of their own, so that asking them changes no other turn's default id.
        value = to_json({"session_id": chat.session_id, "id": turn_id, "message": message})
        record = Record(_QUESTION_PARTITION, next(self._question_offsets), FILE_TIME, chat.session_id.encode(), value)
        return ReplayItem(chat.session_id, record, **about)


def _arrivals(chat: Conversation) -> Iterator[int]:
    """Yield when each message arrives, with the pauses that the conversation's `times` or its `created_at` show."""
    dates = [message.get("created_at") if isinstance(message, dict) else None for message in chat.messages]
    times = chat.times if isinstance(chat.times, list) and len(chat.times) == len(dates) else dates
    at, latest = FILE_TIME, None
    for time in map(milliseconds, times):
        if time is not None and time > (latest or 0):
            at, latest = at + min(time - (latest or time), _LONGEST_PAUSE_MS), time
        yield at


def _evidence(indexes: Any, messages: list[Any]) -> tuple[str, ...]:
    indexes = indexes if isinstance(indexes, list) else ()
    known = [messages[index] for index in indexes if type(index) is int and 0 <= index < len(messages)]
    try:
        evidence = [message for stored in History.of(known) for message in read(stored)]
    except InvalidMessage:  # Its turn is refused, and reported there.
        return ()
    return tuple(text for message in evidence for text in content_texts(message))
