"""Guess what a step of compaction would leave, from characters. Counting tokens for each step would be slow."""

from collections.abc import Sequence
from typing import NamedTuple

from ctxstream.processors.ledger.condensing import with_dense_results, with_less_commentary
from ctxstream.processors.ledger.entry import Entry
from ctxstream.processors.ledger.ledger import Ledger
from ctxstream.processors.messages.message import Message

_CHARACTERS_PER_MESSAGE = _CHARACTERS_PER_PLACEHOLDER = 50
_CHARACTERS_PER_MEDIUM = 4000


class Forecast(NamedTuple):
    """An exchange's tokens: as shown, once condensed, and once its results are cleared as well."""

    entry: Entry
    shown: int
    condensed: int
    cleared: int


def forecast(ledger: Ledger, entry: Entry) -> Forecast:
    """For an exchange that is shown."""
    tokens, messages = entry.shown.tokens, entry.shown.messages
    if not entry.is_tool_use:
        return Forecast(entry, tokens, tokens, tokens)
    settings = ledger.state.settings
    shorter = messages
    if entry.end >= ledger.memory.condensed:
        shorter = with_less_commentary(with_dense_results(messages, settings.texts), settings.texts)
    exempt = settings.tool_response_retention_strategy.exempt_tools
    spared = {call.id for message in messages for call in message.tool_calls if call.name in exempt}
    clearable = [one for one in shorter if one.origin.kind == "tool" and one.tool_call_id not in spared]
    freed = sum(max(_size([one]) - _CHARACTERS_PER_MESSAGE - _CHARACTERS_PER_PLACEHOLDER, 0) for one in clearable)
    size, smaller = _size(messages), _size(shorter)
    return Forecast(entry, tokens, tokens * smaller // size, tokens * (smaller - freed) // size)


def _size(messages: Sequence[Message]) -> int:
    size = 0
    for message in messages:
        size += _CHARACTERS_PER_MESSAGE + len(message.text) + sum([len(call.arguments) for call in message.tool_calls])
        if message.role != "assistant" and isinstance(message.content, list):
            size += _CHARACTERS_PER_MEDIUM * sum(part["type"] != "text" for part in message.content)
    return size
