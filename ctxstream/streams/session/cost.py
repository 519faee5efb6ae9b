"""Work out what a session's input costs with ctxstream, and what it would cost to send the whole history.

The workers' metrics and replay both read it. `docs/replay.md` states its assumptions.
"""

from collections.abc import Mapping

from msgspec import Struct

from ctxstream.processors import ContextResult, SessionConfig
from ctxstream.processors.settings.known_models import ModelEntry, call_price, look_up
from ctxstream.processors.settings.models import CACHE_LIFE_MS, model_facts
from ctxstream.processors.tokens.calibration import Usage
from ctxstream.streams.config.service import SummarizerConfig

NANODOLLARS = 10**9
"""Sums are whole numbers of nanodollars, so that they do not depend on the order of adding."""
_LEAST_CACHED_TOKENS = 1024
_CACHE_ONLY_WHAT_IS_MARKED = ("anthropic", "bedrock")
_TYPICAL_PRICES = ModelEntry(input_price=1, cache_read_price=0.1, cache_write_price=1.25)


class Cost(Struct, gc=False):
    """Nanodollars for input, as ctxstream `sent` it and with the `whole` history. A correction may be negative."""

    sent: int
    whole: int
    is_priced: bool
    """For a model without a price, typical prices stand in, and only the ratio of the two sums means anything."""


class _Request(Struct, gc=False):
    """A request is described by its tokens, and by how many of them repeat the start of the one before."""

    model: ModelEntry
    caches: bool
    tokens: int
    reused: int
    whole_tokens: int
    whole_reused: int
    gap_ms: int
    extends_previous: bool


class Meter:
    """Prices one session's requests in order: at once by our counts, and again if their usage is reported."""

    __slots__ = ("_at", "_cache_life_ms", "_charged", "_factor", "_last", "_tokens")

    def __init__(self, tokens: int = 0, at: int = 0) -> None:
        """A session that is loaded from its rows knows only the size of its last request, and about when that was."""
        self._tokens, self._at, self._factor = tokens, at, 1.0
        self._last: _Request | None = None
        self._charged = Cost(0, 0, is_priced=True)
        self._cache_life_ms = CACHE_LIFE_MS

    def request(
        self,
        settings: SessionConfig,
        tokens: int,
        whole: int,
        at: int,
        result: ContextResult | None = None,
        resends: bool = False,
    ) -> Cost:
        """Charge for a request of `tokens`, built from a history of `whole` tokens at a time in milliseconds.

        Without the engine's `result`, a request is taken to extend the last one unless it has shrunk.
        """
        model, last = model_facts(settings), self._last
        factor = result.memory.calibration[0].factor if result else 1.0
        previous = min(round(self._tokens * factor / self._factor) if last else self._tokens, tokens)
        is_compacted = bool(result.actions) if result else tokens < min(self._tokens, whole)
        reused = min(result.reused_tokens, previous) if result and last else 0 if is_compacted else previous
        if last is None:
            whole_reused = previous and whole - tokens + previous
        elif last.model is not model and last.model != model:
            reused = whole_reused = 0
        elif (tokens == whole and last.tokens == last.whole_tokens) or not (reused or is_compacted):
            whole_reused = reused  # Whatever broke the prefix, such as other tools, breaks the whole history's too.
        else:
            whole_reused = min(round(last.whole_tokens * factor / self._factor), whole)
        caches, gap_ms = uses_cache(settings, model, resends), at - self._at
        self._last = _Request(model, caches, tokens, reused, whole, whole_reused, gap_ms, reused >= previous - 1)
        self._tokens, self._at, self._factor = tokens, at, factor
        if not caches or gap_ms > self._cache_life_ms:
            reused = whole_reused = 0
        self._charged = _cost(model, caches, (tokens, _cacheable(reused)), (whole, _cacheable(whole_reused)))
        return self._charged

    def usage(self, usage: Usage) -> list[Cost]:
        """Return the correction that the last request's usage makes to its charge."""
        if (last := self._last) is None:
            return []
        tokens, read, written = usage
        scale = tokens / last.tokens
        reused, whole_reused = (_cacheable(round(count * scale)) for count in (last.reused, last.whole_reused))
        caches = last.caches
        if read is None:
            is_warm = caches and last.gap_ms <= self._cache_life_ms
            read = reused if is_warm else 0
        else:
            caches = bool(read or written) if written is not None else caches or read > 0
            is_hit = 2 * read >= reused
            if is_hit and reused and last.extends_previous:
                self._cache_life_ms = max(self._cache_life_ms, last.gap_ms)  # This cache lasts longer than most.
            is_warm = is_hit and caches and last.gap_ms <= self._cache_life_ms
        whole = round(last.whole_tokens * scale)
        whole_read = min(read + is_warm * max(whole_reused - reused, 0), whole)
        return self._instead(_cost(last.model, caches, (tokens, read), (whole, whole_read)))

    def overflow(self) -> list[Cost]:
        """Return the refund for the last request, which the model API refused."""
        return self._instead(Cost(0, 0, self._charged.is_priced))

    def _instead(self, cost: Cost) -> list[Cost]:
        charged, self._charged = self._charged, cost
        return [Cost(cost.sent - charged.sent, cost.whole - charged.whole, cost.is_priced)]


def uses_cache(settings: SessionConfig, model: ModelEntry, resends: bool = False) -> bool:
    """Say whether requests under these settings get the prices of a prompt cache.

    The proxy's callers and the adapters' frameworks write their own requests, which shows in `repair` or in a session
    whose sender `resends` its history. Such a request is taken to have its own marks until usage denies that.
    """
    is_marked = settings.cache_breakpoints or resends or not settings.repair
    if settings.target in _CACHE_ONLY_WHAT_IS_MARKED and not is_marked:
        return False
    return model.cache_read_price is not None or model.input_price is None


def summary_price(config: SummarizerConfig, models: Mapping[str, ModelEntry], tokens_in: int, tokens_out: int) -> float:
    """Return the dollars for a summarizer's call. Its own prices win over the table's, and an unknown one is 0."""
    model = look_up(config.model, models)
    own = config.model_dump(include={"input_price", "output_price"}, exclude_none=True)
    prices = {"input_price": model.input_price or 0, "output_price": model.output_price or 0} | own
    return call_price(model.model_copy(update=prices), tokens_in, tokens_out) or 0


def _cacheable(tokens: int) -> int:
    return tokens if tokens >= _LEAST_CACHED_TOKENS else 0


def _cost(model: ModelEntry, caches: bool, sent: tuple[int, int], whole: tuple[int, int]) -> Cost:
    """`sent` and `whole` each give a request's tokens, and how many of them are read from the cache."""
    prices = _TYPICAL_PRICES if model.input_price is None else model
    paid = _nanodollars(prices, caches, *sent)
    return Cost(paid, paid if whole == sent else _nanodollars(prices, caches, *whole), prices is model)


def _nanodollars(prices: ModelEntry, caches: bool, tokens: int, read: int) -> int:
    written = tokens - read if caches and tokens >= _LEAST_CACHED_TOKENS else 0
    return round((call_price(prices, tokens, cache_read=read, cache_written=written) or 0) * NANODOLLARS)
