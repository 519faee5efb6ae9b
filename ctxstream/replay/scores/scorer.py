"""Score one session's requests as they come. Only what is new in a request is counted, checked and searched."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress

from ctxstream.processors import ContextResult, CtxstreamError, Message
from ctxstream.processors.formats import read
from ctxstream.processors.formats.base import REPLY_PRIMER
from ctxstream.processors.formats.claude import added_tool_tokens
from ctxstream.processors.formats.rules import violations
from ctxstream.processors.messages.json_text import dumps
from ctxstream.processors.messages.message import ITEMS, StoredMessage
from ctxstream.processors.settings.models import model_facts
from ctxstream.replay.player import Player, masked
from ctxstream.replay.scores.needs import Needs
from ctxstream.replay.scores.request import SentRequest
from ctxstream.streams.records.events import Event, TurnEvent

_CALL_ID = re.compile(rb'"(?:id|call_id|toolUseId)":"([^"]*)"')
_SHORTENED = 0.98
_MOST_MARKS = 4


class Scorer:
    """A scorer takes a session's turns in order, and adds to the counts that the scores are made of."""

    def __init__(self) -> None:
        self.sent, self._needs, self._rules = SentRequest(), Needs(), _Rules()
        self._is_judged = False
        self._holders: dict[str, int] = {}
        """For each text that the last request should have kept, this has the index of a section with it, or -1."""

    @property
    def weight(self) -> int:
        return self.sent.weight + 2 * self._needs.characters

    async def add_turn(self, event: Event, player: Player, evidence: Sequence[str], counts: Counter[str]) -> None:
        """Score the turn that was just played. A question has `evidence`, which its request should hold."""
        turn, outputs = event.fields if isinstance(event, TurnEvent) else {}, player.outputs
        op, history = turn.get("op") or "append", player.session.history
        if op != "replace" and outputs.added:
            self.add_messages(await _read_masked(outputs.added, player), counts)
        # What the caller takes back is no loss. What the window drops after an append is one.
        may_take_back = op != "append" or turn.get("rewind")
        if op == "replace" or (may_take_back and history.added_since(player.history_before) is None):
            self.start_over(await _read_masked(history, player))
        if outputs.result:
            self.add_request(outputs.result, counts)
        if evidence:
            with suppress(CtxstreamError):
                evidence = [await masked(text, [player.masking()], player.session.id) for text in evidence]
            counts["questions"] += 1
            counts["questions_with_evidence"] += bool(outputs.result) and self._holds(evidence)

    def add_messages(self, messages: Iterable[Message], counts: Counter[str]) -> None:
        """Take in new messages, before their request. One that calls tools judges the request before it."""
        for message in messages:
            for name, texts in self._needs.of_calls(message) if self._is_judged and message.tool_calls else ():
                counts[f"{name}_used"] += 1
                counts[f"{name}_lost"] += not self._holds(texts)
            # An answer that comes item by item goes on after its reasoning.
            self._is_judged &= ITEMS in message.native
            self._needs.add(message)

    def start_over(self, history: Iterable[Message]) -> None:
        self._needs, self._is_judged = Needs(), False
        self.add_messages(history, Counter())

    def add_request(self, result: ContextResult, counts: Counter[str]) -> None:
        sent, target, (claimed, history, budget) = self.sent, result.settings.target, result.tokens
        sent.update(result)
        counts["invalid"] += self._rules.are_broken(sent, target)
        counts["over_budget"] += REPLY_PRIMER + sent.tokens > budget
        counts["sent"] += REPLY_PRIMER + sent.tokens
        counts["sent_reused"] += sent.shared_tokens
        model = model_facts(result.settings)
        unwritten = added_tool_tokens(model, sent.tools) if target in ("anthropic", "bedrock") else 0
        plain_history = (history / result.memory.calibration[0].factor - unwritten) / model.token_safety_factor
        self._is_judged = round(plain_history) > budget or claimed < _SHORTENED * history
        self._needs.conventions = result.settings.conventions
        earlier, self._holders = self._holders, {}
        for name, texts in self._needs.standing(budget) if self._is_judged else ():
            counts[f"{name}_used"] += 1
            counts[f"{name}_lost"] += not all(self._still_has(text, earlier.get(text)) for text in texts)

    def _holds(self, texts: Iterable[str]) -> bool:
        return all(self.sent.find(text) >= 0 for text in texts)

    def _still_has(self, text: str, holder: int | None) -> bool:
        """Search only if the section that had the text has changed. If none had it, only new ones can."""
        if holder is None or not 0 <= holder < self.sent.shared:
            holder = self.sent.find(text, self.sent.shared if holder == -1 else 0)
        self._holders[text] = holder
        return holder >= 0


class _Rules:
    """A request that extends a valid one is checked by its newest messages, unless a rule links them to older ones."""

    def __init__(self) -> None:
        self._call_ids: set[bytes] = set()
        self._marks = 0
        self._start = 0
        """The last request's new messages began here. It is 0 unless that request was valid and extended another."""

    def are_broken(self, sent: SentRequest, target: str) -> bool:
        messages = sent.messages
        first_new = len(messages) - len(sent.sections) + sent.shared if sent.extends_previous else 0
        new = dumps(messages[max(first_new, 0) :])
        ids = set(_CALL_ID.findall(new))
        is_local = sent.extends_previous and self._start > 0 and ids.isdisjoint(self._call_ids)
        self._call_ids.update(ids)
        if target in ("anthropic", "bedrock"):  # They limit a request's cache marks, and its documents' names.
            kept = self._marks - _cache_marks(sent.removed_json)
            self._marks = kept + _cache_marks(sent.added_json) if is_local else _cache_marks(sent.json)
            is_local = is_local and self._marks <= _MOST_MARKS and b'"document"' not in new
        if is_local:
            opening = next((index for index, one in enumerate(messages, 1) if one.get("role") == "user"), self._start)
            recent = messages[: min(opening, self._start)] + messages[self._start :]
            shortened = {name: recent if value is messages else value for name, value in sent.fields.items()}
            is_local = not violations(shortened, target)
        is_broken = not is_local and bool(violations(sent.fields, target))
        self._start = 0 if is_broken else first_new
        return is_broken


def _cache_marks(text: bytes) -> int:
    """A mark with a lifetime counts as too many, since its place among all the others matters."""
    return text.count(b'"cache_control"') + text.count(b'"cachePoint"') + (_MOST_MARKS + 1) * text.count(b'"ttl"')


async def _read_masked(stored: Iterable[StoredMessage], player: Player) -> list[Message]:
    """Messages are masked as the requests are, so that masking is no loss."""
    messages = [message for one in stored for message in read(one)]
    if masking := player.masking():
        with suppress(CtxstreamError):  # Then the session gets error replies, and has no request to judge.
            return await masking.messages(messages, player.session.id)
    return messages
