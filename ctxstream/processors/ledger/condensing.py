"""Shorten an old exchange without losing a fact: dense JSON, no repeated lines, less of the assistant's commentary."""

import re
from collections.abc import Sequence
from functools import partial
from itertools import compress, groupby
from operator import eq

import orjson

from ctxstream.processors.messages.message import Message
from ctxstream.processors.settings.texts import Texts, fill

_STRING_OR_SPACE = re.compile(r'("[^"\\]*+(?:\\.[^"\\]*+)*+")|\s+')
_COMMENTARY_START, _COMMENTARY_END = 120, 120
_WORTH_A_MARK = 100


def with_dense_results(messages: Sequence[Message], texts: Texts, spared: Sequence[Message] = ()) -> Sequence[Message]:
    """The messages in `spared` stay as they are."""
    change = partial(dense, texts=texts)
    return tuple([one.map_text(change) if one.origin.kind == "tool" and one not in spared else one for one in messages])


def with_less_commentary(messages: Sequence[Message], texts: Texts) -> Sequence[Message]:
    """What the assistant wrote beside its calls keeps its start and its end."""
    return tuple([one.map_text(partial(_ends_of, texts=texts)) if one.tool_calls else one for one in messages])


def dense(text: str, texts: Texts) -> str:
    """JSON without its spacing, or other text with each run of equal lines said once."""
    if text.startswith(("{", "[")) and _is_json(text):
        return "".join(filter(None, _STRING_OR_SPACE.split(text)))  # Parsing and writing it would change numbers.
    given, lines = text.split("\n"), []
    repeated = list(compress(given, map(eq, given, given[1:])))
    if len("".join(repeated)) + len(repeated) <= _WORTH_A_MARK:  # The usual case, found without a loop.
        return text
    for line, run in groupby(given):
        repeats = len(list(run)) - 1
        is_worth_it = repeats * (len(line) + 1) > _WORTH_A_MARK
        lines += [line, fill(texts.repeated_line, times=repeats)] if is_worth_it else [line] * (repeats + 1)
    return "\n".join(lines)


def _ends_of(text: str, texts: Texts) -> str:
    missing = len(text) - _COMMENTARY_START - _COMMENTARY_END
    if missing < _WORTH_A_MARK:
        return text
    return text[:_COMMENTARY_START] + fill(texts.cut_mark, characters=missing) + text[-_COMMENTARY_END:]


def _is_json(text: str) -> bool:
    try:
        orjson.loads(text)
    except orjson.JSONDecodeError:
        return False
    return True
