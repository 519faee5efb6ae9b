"""What is known about a model. Later wins: the shipped table, its family's rules, `[models."NAME"]`, the settings."""

import csv
import re
from collections.abc import Mapping
from datetime import date
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any, Literal

from pydantic import Field

from ctxstream.processors.settings.validation import Positive, StrictModel

MediaRules = Literal[
    "gpt-4o", "gpt-4o-mini", "gpt-5.2", "gpt-5.4", "gpt-5.5", "gpt-5.6", "claude-4", "claude-5", "gemini"
]
Family = Literal["openai", "mistral", "deepseek", "kimi", "qwen", "gemma"]


class PriceTier(StrictModel):
    """A surcharge on a whole call whose input is longer than `above_tokens`."""

    above_tokens: Positive
    input_factor: float = Field(gt=0)
    """Multiplies the prices of input, cached or not."""
    output_factor: float = Field(1, gt=0)


class ModelEntry(StrictModel):
    """Facts about one model. Each one that is set replaces what ctxstream knows."""

    context_window: Positive | None = None
    """The most tokens of input and output together."""
    max_input_tokens: Positive | None = None
    """The most tokens of input."""
    max_output_tokens: Positive | None = None
    """The most tokens of output."""
    supports_tools: bool | None = None
    """Whether the model takes tools."""
    supports_vision: bool | None = None
    """Whether the model takes images."""

    tokenizer: str | None = Field(None, min_length=1)
    """The model's own tokenizer, which wins over the session's."""
    token_safety_factor: float | None = Field(None, ge=1, le=10)
    """Multiplies its counts of text."""
    counts_media_like: MediaRules | None = None
    """Whose rules count its images and PDF pages."""

    rules_like: Family | None = None
    """Whose rules its Chat Completions requests follow."""
    alternate_roles: bool | None = None
    """Merge neighbouring messages of one role."""
    later_system_messages: bool | None = None
    """If false, later system messages become user text."""
    assistant_after_results: bool | None = None
    """Put an assistant turn between results and a user's message."""
    call_ids: Literal["any", "nine_characters", "numbered"] | None = None
    """The form of its call ids."""
    reasoning_content: Literal["required", "optional", "refused"] | None = None
    """Whether calls must return with this field."""
    json_arguments: bool | None = None
    """Wrap arguments that are not a JSON object."""

    input_price: float | None = Field(None, ge=0)
    """US dollars for a million tokens, like the other prices."""
    cache_read_price: float | None = Field(None, ge=0)
    """The price of cached input."""
    cache_write_price: float | None = Field(None, ge=0)
    """The price of input written to the cache."""
    output_price: float | None = Field(None, ge=0)
    """The price of output."""
    price_tiers: tuple[PriceTier, ...] | None = None
    """Surcharges on long input, each with `above_tokens`, `input_factor` and `output_factor`."""
    shutdown_date: date | None = None
    """`ctxstream check` and the workers warn from 90 days before it."""


def call_price(
    model: ModelEntry, input_tokens: int, output_tokens: int = 0, *, cache_read: int = 0, cache_written: int = 0
) -> float | None:
    """Return the price in US dollars, or None if a rate that it needs is not known.

    `input_tokens` is the whole input, including the tokens that were read from the prompt cache or written to it.
    """
    if model.input_price is None or (output_tokens and model.output_price is None):
        return None
    for_input = (
        (input_tokens - cache_read - cache_written) * model.input_price
        + cache_read * (model.input_price if model.cache_read_price is None else model.cache_read_price)
        + cache_written * (model.cache_write_price or model.input_price)
    )
    for_output = output_tokens * (model.output_price or 0)
    if exceeded := [tier for tier in model.price_tiers or () if input_tokens > tier.above_tokens]:
        tier = max(exceeded, key=lambda one: one.above_tokens)
        for_input, for_output = for_input * tier.input_factor, for_output * tier.output_factor
    return (for_input + for_output) / 1e6


Chosen = tuple[bool | None, bool | None, float | None]
"""A session's own `supports_tools`, `supports_vision` and `token_safety_factor`."""

_OPENAI = r"gpt-(?!oss)|chatgpt-|chat-latest|o\d"
_OWN_TOKENIZER_FACTOR = 1.05  # Allows for the model's chat template.
_FAMILIES: dict[str, dict[str, Any]] = {
    # How models count, which the table's source does not say. Every pattern that matches applies, in order.
    _OPENAI: {"token_safety_factor": 1.0},
    r"gpt-(3\.5|35|4(-|$))": {"tokenizer": "cl100k_base"},
    r"gpt-4|chatgpt-4|o\d|gpt-5(\.1)?(-|$)": {"counts_media_like": "gpt-4o"},
    r"gpt-4o-mini": {"counts_media_like": "gpt-4o-mini"},
    r"gpt-5\.4": {"counts_media_like": "gpt-5.4"},
    r"gpt-5\.5": {"counts_media_like": "gpt-5.5"},
    r"gpt-(5\.[6-9]|[6-9])": {"counts_media_like": "gpt-5.6"},
    # tiktoken counts 15 to 20% below Claude up to 4.6, and later models make about 30% more tokens than those.
    r".*claude": {"token_safety_factor": 1.6, "counts_media_like": "claude-5"},
    r".*claude-([23v]|instant|([a-z]+-)?4(?!-[7-9]))": {"token_safety_factor": 1.25, "counts_media_like": "claude-4"},
    r"gemini": {"counts_media_like": "gemini"},
    # Where the source is silent or wrong.
    r"gpt-3\.?5|gpt-4(-0\d+|-32k.*)?$|o[13]-mini|o1-preview|deepseek-(chat|reasoner)": {"supports_vision": False},
    r"o1-(mini|preview)": {"supports_tools": False},
    r"deepseek-reasoner": {"supports_tools": True},
}
_STRICT_TURNS = {"alternate_roles": True, "later_system_messages": False, "assistant_after_results": True}
_CHAT_RULES: dict[Family, tuple[str, dict[str, Any]]] = {
    # Most servers that imitate Chat Completions run the model's own chat template. The first pattern found applies.
    "deepseek": (r"deepseek", {"reasoning_content": "required"}),  # Its distilled models carry their base's name too.
    "mistral": (
        r"(mi[sx]|minis|codes|pix|devs|magis|vox)tral",
        _STRICT_TURNS | {"call_ids": "nine_characters", "reasoning_content": "refused"},
    ),
    "kimi": (r"kimi|moonshot", {"call_ids": "numbered", "reasoning_content": "required"}),
    "qwen": (r"qwen|qwq", {"later_system_messages": False}),
    "gemma": (r"gemma", _STRICT_TURNS),
    "openai": (rf"^({_OPENAI})", {"json_arguments": False}),
}
_DECORATIONS = (
    r"^ft:|^[a-z-]+\.(?=[a-z]+\.[a-z])",  # A fine-tune's mark, or a Bedrock region.
    r"^[a-z]+\.(?=[a-z]{3})|(-v1|-v?\d(?=:\d$))?(:.*)?$",  # A Bedrock vendor; a version, or a tag after a colon.
    r"[-@](20\d\d-?\d\d-?\d\d|default)$",  # A snapshot's date.
)


class ModelFacts(ModelEntry):
    """Everything known about a session's model. An unknown limit, price or date is None."""

    name: str
    """In lower case, without what a gateway, Bedrock or a snapshot's date adds."""
    is_openai: bool
    supports_tools: bool = True
    supports_vision: bool = True
    tokenizer: str = "o200k_base"
    token_safety_factor: float = 1.25
    counts_media_like: MediaRules = "gpt-5.2"
    later_system_messages: bool = True
    json_arguments: bool = True


def look_up(
    model: str, configured: Mapping[str, ModelEntry], tokenizer: str | None = None, chosen: Chosen = (None, None, None)
) -> ModelFacts:
    """Find the facts about the model of this name, with the operator's `configured` corrections."""
    entry = None
    if configured:
        entries = {name.lower(): entry for name, entry in configured.items()}
        entry = next((entries[name] for name in _names(model) if name in entries), None)
    return _facts(model, entry, tokenizer, chosen)


@lru_cache(maxsize=256)
def _facts(model: str, entry: ModelEntry | None, tokenizer: str | None, chosen: Chosen) -> ModelFacts:
    names = _names(model)
    facts: dict[str, Any] = {**next((_table()[name] for name in names if name in _table()), {})}
    if tiers := facts.get("price_tiers"):
        facts["price_tiers"] = [dict(zip(PriceTier.model_fields, one.split(":"), strict=True)) for one in tiers.split()]
    facts |= {"name": names[-1], "is_openai": bool(re.match(_OPENAI, names[-1]))}
    for pattern, family in _FAMILIES.items():
        if re.match(pattern, names[-1]):
            facts |= family
    by_name = (rules for pattern, rules in _CHAT_RULES.values() if re.search(pattern, names[-1]))
    facts |= _CHAT_RULES[entry.rules_like][1] if entry and entry.rules_like else next(by_name, {})
    if names[0].startswith("groq/"):
        facts["reasoning_content"] = "refused"
    configured = {"tokenizer": tokenizer} if tokenizer else {}
    configured |= entry.model_dump(exclude_none=True) if entry else {}
    if configured.get("tokenizer", "").endswith(".json"):
        facts["token_safety_factor"] = _OWN_TOKENIZER_FACTOR
    settings = zip(("supports_tools", "supports_vision", "token_safety_factor"), chosen, strict=True)
    return ModelFacts(**facts | configured | {name: value for name, value in settings if value is not None})


@lru_cache(maxsize=256)
def _names(model: str) -> tuple[str, ...]:
    """Return the names to look a model up by, from the most exact to the plainest."""
    names = [model.lower(), model.lower().rpartition("/")[2]]
    for decoration in _DECORATIONS:
        names.append(re.sub(decoration, "", names[-1]))
    return (*names, names[-1].replace(".", "-")) if names[-1].startswith("claude") else tuple(names)


@cache
def _table() -> dict[str, dict[str, str]]:
    lines = (files(__package__) / "catalog/models.csv").read_text().splitlines()
    return {row["name"]: {column: value for column, value in row.items() if value} for row in csv.DictReader(lines)}
