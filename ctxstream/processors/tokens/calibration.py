"""Correct a session's budget from what the model API reports: its usage object, or its overflow error.

Stored counts never change. If the model counts 1.7 times as much as we do, the room for a request shrinks by 1.7
instead, so nothing is counted again and no request changes until the next compaction.
"""

import math
import re
import zlib
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec import Struct
from pydantic import BaseModel

from ctxstream.processors.settings.models import input_budget, model_facts
from ctxstream.processors.settings.session import SessionConfig

_MAX_MODELS = 4
_MARGIN = 1.03
_MOST_DRIFT = 0.15
_LEAST_DECREASE = 1.05
_FACTORS = (0.5, 4.0)
_FACTORS_FROM_A_SMALL_REQUEST = (1.0, 2.0)  # There, a fixed overhead such as a hidden prompt dominates the ratio.
_SMALL_SHARE_OF_BUDGET = 1 / 8
_SMALLEST_WINDOW = 256
_SHARE_AFTER_OVERFLOW = 0.75

# Keys are compared in lower case and without underscores, since SDKs and frameworks spell them both ways.
_WHOLE_INPUT = ("prompttokens", "prompttokencount", "promptevalcount")
_CACHE_READS_BESIDE_INPUT = ("cachereadinputtokens",)
_CACHE_WRITES_BESIDE_INPUT = ("cachecreationinputtokens", "cachewriteinputtokens")
_CACHE_READS = (
    *_CACHE_READS_BESIDE_INPUT,
    *("cachedtokens", "cachedcontenttokencount", "promptcachehittokens"),
    *("cachedinputtokens", "cacheread", "cachereadtokens"),
)
_CACHE_WRITES = (*_CACHE_WRITES_BESIDE_INPUT, "cachecreation", "cachewritetokens")
_DETAILS = ("prompttokensdetails", "inputtokensdetails", "inputtokendetails")
_HOSTED_CALLS = ("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call", "mcp_call")

_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size_error|(prompt|input) is too long|exceed context limit"
    r"|maximum (context|prompt) length|reduce the length of the messages|context window exceeds limit"
    r"|exceeds the (maximum number of tokens allowed|available context size|context window)"
    r"|exceeded model token limit|greater than the context length|too large for model with",
    re.IGNORECASE,
)
_NUMBER = r"(\d{1,3}(?:,\d{3}){1,2}|\d{1,9})\b"
_COUNT = re.compile(
    r"resulted in #|too long: # tokens|token count \(#|n_prompt_tokens\W+#|request \(# tokens|prompt contains # tokens"
    r"|# in (?:the|your) (?:messages|prompt)|context limit: # \+|request contains # tokens".replace("#", _NUMBER),
    re.IGNORECASE,
)
_LIMIT = re.compile(
    r"maximum (?:context|prompt) length is #|configured limit of #|> #|tokens allowed \(?#|n_ctx\W+#"
    r"|context size \(#|model with #|model token limit: #".replace("#", _NUMBER),
    re.IGNORECASE,
)


class Usage(NamedTuple):
    """The model API's count of a request's whole input, and of what it read from the prompt cache and wrote to it."""

    input_tokens: int
    cache_read: int | None
    cache_written: int | None
    """These two are None if the API does not say."""


class Calibration(NamedTuple):
    """What a session has learned about one model."""

    model: int
    """A checksum of the model's name and of how we count for it."""
    budget: int
    estimate: int
    """Our uncorrected count of the last request, which was built for `budget`."""
    factor: float = 1.0
    """The model's tokens for each of ours."""
    window: int = 0
    """The limit that an overflow error named, or 0."""
    refused: int = 0
    """Our count of a request that overflowed, or 0."""

    @property
    def expected(self) -> int:
        """Return the count that the model API should report for the last request."""
        return round(self.estimate * self.factor)


Calibrations = tuple[Calibration, ...]
"""The last request's model comes first."""


class Room(Struct, frozen=True):
    """A request's `budget` is in the model's tokens, and `tokens` is the same in ours, each worth `factor` of those."""

    budget: int
    factor: float
    tokens: int
    limit: int
    """The most of our tokens that a request may have. The ratio may differ on text that is new to the model."""

    @staticmethod
    @lru_cache(maxsize=1024)  # A session mostly keeps its room from turn to turn.
    def of(budget: int, factor: float) -> "Room":
        tokens = int(budget / factor)
        return Room(budget, factor, tokens, int(tokens / (1 + min(abs(factor - 1), _MOST_DRIFT))))

    def corrected(self, tokens: int) -> int:
        """Convert one of our counts into the model's tokens."""
        return round(tokens * self.factor)


class Budget:
    """Gives each request its room under one set of settings. `tokens` is the budget before any correction."""

    def __init__(self, settings: SessionConfig) -> None:
        model = model_facts(settings)
        self._settings = settings
        self._model = zlib.crc32(
            repr((settings.target, settings.model, model.tokenizer, model.token_safety_factor)).encode()
        )
        # Usage can take away our own safety factor, but not one that was asked for, and never more than that.
        self._least_factor = 1.0 if settings.token_safety_factor else math.ceil(1000 / model.token_safety_factor) / 1000
        self.tokens = input_budget(settings)

    def room(self, calibrations: Calibrations) -> Room:
        known = self._among(calibrations)
        if known.refused:
            return Room.of(max(int(_SHARE_AFTER_OVERFLOW * known.refused * known.factor), 1), known.factor)
        return Room.of(self._within(known.window), known.factor)

    def widened(self, calibrations: Calibrations, tokens: int) -> Room:
        """Return a room that holds this many of our tokens, or as many as the model takes."""
        room, known, settings = self.room(calibrations), self._among(calibrations), self._settings
        wanted = math.ceil((tokens + 2) * room.budget / max(room.limit, 1))
        if not (known.window or model_facts(settings).context_window):
            wanted = min(wanted, settings.unknown_model_tokens)
        budget = input_budget(settings.model_copy(update={"max_context_tokens": wanted}), known.window)
        return room if known.refused else Room.of(max(budget, room.budget), room.factor)

    def after_request(self, calibrations: Calibrations, estimate: int) -> Calibrations:
        """Note our count of a request, for the usage or the overflow that may follow it."""
        others = [one for one in calibrations if one.model != self._model]
        return self._among(calibrations, max(estimate, 1)), *others[: _MAX_MODELS - 1]

    def _among(self, calibrations: Calibrations, estimate: int = 0) -> Calibration:
        for known in calibrations:
            if known.model == self._model:
                factor = max(known.factor, self._least_factor)
                # The refused size counts only while the budget is the same and the figures do not explain the error.
                refused = known.refused if known.budget == self.tokens else 0
                if refused and self._within(known.window) / factor <= 0.9 * refused:
                    refused = 0
                return Calibration(self._model, self.tokens, estimate, factor, known.window, refused)
        return Calibration(self._model, self.tokens, estimate)

    def _within(self, window: int) -> int:
        return min(self.tokens, input_budget(self._settings, window)) if window else self.tokens


def is_plausible(calibrations: Calibrations, reported: int) -> bool:
    """Say whether this many input tokens could be the last request's."""
    return bool(calibrations) and calibrations[0].estimate / 4 <= reported <= 16 * calibrations[0].estimate + 2000


def confirms(expected: int, reported: int) -> bool:
    """Say whether `with_usage` would leave the factor as it is. `expected` is our corrected count of the request."""
    return reported <= expected <= reported * _MARGIN * _LEAST_DECREASE


def with_usage(calibrations: Calibrations, reported: int) -> Calibrations:
    """Learn from the input tokens reported for the last request, if they are plausible."""
    if not is_plausible(calibrations, reported):
        return calibrations
    last, *others = calibrations
    is_small = reported < _SMALL_SHARE_OF_BUDGET * min(last.window or last.budget, last.budget)
    least, most = _FACTORS_FROM_A_SMALL_REQUEST if is_small else _FACTORS
    ratio = reported / last.estimate
    if ratio > last.factor:
        last = last._replace(factor=max(last.factor, round(min(ratio * _MARGIN, most), 3)))
    elif ratio * _MARGIN * _LEAST_DECREASE < last.factor:
        last = last._replace(factor=min(last.factor, round(max(ratio * _MARGIN, least), 3)))
    if last.window:  # With the limit and the factor both known, the refused size has nothing to add.
        last = last._replace(refused=0, window=last.window if reported <= last.window else 0)
    return last, *others


def with_overflow(calibrations: Calibrations, overflow: tuple[int, int]) -> Calibrations:
    """Learn that the last request was too long, so that the next is smaller whatever figures the error gives."""
    (last, *others), (size, limit) = calibrations, overflow
    factor = max(last.factor, round(min(size / last.estimate * _MARGIN, _FACTORS[1]), 3))
    window = limit if limit >= _SMALLEST_WINDOW else last.window
    return last._replace(factor=factor, window=window, refused=last.estimate), *others


def read_usage(usage: object) -> Usage | None:
    """Read any target's usage, as a dict or an SDK's object. Return None unless it gives one request's input."""
    fields = _figures(usage)
    beside = _first(fields, _CACHE_READS_BESIDE_INPUT) + _first(fields, _CACHE_WRITES_BESIDE_INPUT)
    tokens = _first(fields, _WHOLE_INPUT) or _first(fields, ("inputtokens",)) + beside
    for name in _DETAILS:
        fields |= _normalized(fields.get(name))
    read, written = (
        min(_first(fields, names), tokens) if any(type(fields.get(name)) is int for name in names) else None
        for names in (_CACHE_READS, _CACHE_WRITES)
    )
    return Usage(tokens, 0 if written and read is None else read, written) if tokens else None


def holds_hosted_call(answer: object) -> bool:
    """Say whether a response, a message or a list of them holds a call that OpenAI ran itself.

    The usage of such a response adds up several passes over the context, and shows no sign of that.
    """
    if isinstance(answer, list):
        return any(map(holds_hosted_call, answer))
    if not isinstance(answer, dict):
        return False
    return answer.get("type") in _HOSTED_CALLS or holds_hosted_call(answer.get("output") or answer.get("content"))


def is_overflow(error: str) -> bool:
    return bool(_OVERFLOW.search(error)) and "string_above_max_length" not in error


def read_overflow(error: str) -> tuple[int, int]:
    """Read the request's real size and the model's limit. A figure that the error does not give is 0."""
    figures = (pattern.search(error[:10_000]) for pattern in (_COUNT, _LIMIT))
    size, limit = (int(found[found.lastindex or 0].replace(",", "")) if found else 0 for found in figures)
    return size, limit


def _figures(usage: object) -> dict[str, Any]:
    fields = _normalized(usage)
    # With server tools, Anthropic adds up several passes over the context, and may list them.
    passes = map(_normalized, listed) if isinstance(listed := fields.get("iterations"), list) else ()
    if messages := [one for one in passes if one.get("type") == "message"]:
        return messages[-1]
    return {} if any(_normalized(fields.get("servertooluse")).values()) else fields


def _normalized(fields: object) -> dict[str, Any]:
    items = fields.items() if isinstance(fields, Mapping) else fields if isinstance(fields, BaseModel) else ()
    return {str(name).replace("_", "").lower(): value for name, value in items}


def _first(fields: Mapping[str, Any], names: tuple[str, ...]) -> int:
    return next((value for name in names if type(value := fields.get(name)) is int and 0 < value < 2**31), 0)
