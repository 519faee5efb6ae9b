"""The table of models, and what follows from it."""

import csv
from datetime import date
from importlib.resources import files

import pytest

from ctxstream.processors import CannotFit, ConfigError, SessionConfig, build_context, default_engine
from ctxstream.processors.formats import FORMATS
from ctxstream.processors.settings.known_models import call_price
from ctxstream.processors.settings.models import model_facts, shutdown_warning
from ctxstream.processors.testing import system, user
from tests.support.counting import tokens_of_request
from tests.support.histories import chat


def facts(model, **settings):
    return model_facts(SessionConfig(model=model, **settings))


def test_every_row_of_the_table_is_valid_and_found():
    rows = list(
        csv.DictReader((files("ctxstream.processors.settings") / "catalog/models.csv").read_text().splitlines())
    )
    assert len(rows) > 300
    for row in rows:
        assert str(facts(row["name"]).context_window or "") == row["context_window"]


@pytest.mark.parametrize("target", FORMATS)
def test_each_target_defaults_to_a_known_model_that_calls_tools_and_has_no_shutdown_date(target):
    known = model_facts(SessionConfig(target=target))
    assert known.supports_tools and known.max_output_tokens and known.shutdown_date is None


@pytest.mark.parametrize(
    ("given", "plain"),
    [
        ("openai/GPT-5.4", "gpt-5.4"),
        ("gpt-5.4-2031-01-01", "gpt-5.4"),
        ("ft:gpt-4.1-mini-2025-04-14:studio::a1b2", "gpt-4.1-mini"),
        ("anthropic/claude-haiku-4.5", "claude-haiku-4-5"),
        ("claude-haiku-4-5@20251001", "claude-haiku-4-5"),
        ("eu.anthropic.claude-haiku-4-5-20251001-v1:0", "claude-haiku-4-5"),
        ("arn:aws:bedrock:us-east-1:1:inference-profile/us.anthropic.claude-sonnet-5-5", "claude-sonnet-5-5"),
        ("models/gemini-3.8-flash", "gemini-3.8-flash"),
        ("deepseek/deepseek-v3:free", "deepseek-v3"),
    ],
)
def test_a_model_is_found_under_the_names_that_hosts_give_it(given, plain):
    assert facts(given).name == plain and facts(given).max_output_tokens
    assert facts(given, models={plain: {"input_price": 7}}).input_price == 7


@pytest.mark.parametrize(
    ("model", "factor"),
    [
        ("gpt-7", 1),
        ("gpt-oss-20b", 1.25),
        ("claude-3-7-sonnet-latest", 1.25),
        ("claude-sonnet-4-6", 1.25),
        ("claude-opus-4-20250514", 1.25),
        ("claude-opus-4-7", 1.6),
        ("claude-opus-9", 1.6),
        ("my-llama", 1.25),
    ],
)
def test_the_safety_factor_follows_the_family_even_for_models_that_the_table_lacks(model, factor):
    assert facts(model).token_safety_factor == factor


def test_an_entry_changes_only_its_own_keys_and_settings_win_over_it():
    models = {"gpt-4o": {"supports_vision": False, "token_safety_factor": 2}}
    known = facts("gpt-4o", models=models, token_safety_factor=3)
    assert (known.supports_vision, known.token_safety_factor, known.context_window) == (False, 3, 128_000)
    assert facts("gpt-5.4", models=models).supports_vision


def test_a_misspelt_key_is_named():
    with pytest.raises(ConfigError, match=r"models.mine.context_windw: unknown field \(did you mean context_window"):
        SessionConfig.parse({"models": {"mine": {"context_windw": 5}}})


@pytest.mark.parametrize(
    ("settings", "budget"),
    [
        ({"model": "gpt-4"}, 8192 - 1024),
        ({"model": "gpt-4", "max_output_tokens": 2000}, 8192 - 2000),
        ({"model": "gpt-4", "max_output_tokens": 2000, "request_params": {"max_tokens": 100}}, 8192 - 100),
        ({"model": "gpt-5.2", "max_output_tokens": 100_000}, 272_000),
        ({"model": "claude-haiku-4-5", "target": "anthropic"}, 200_000 - 4096),
        ({"model": "gemini-3.8-flash", "max_output_tokens": 60_000}, 1_048_576),
        ({"model": "gpt-4o", "models": {"gpt-4o": {"context_window": 500_000}}}, 500_000 - 4096),
        ({"model": "mine"}, 2_000_000),
        ({"model": "gpt-4", "max_context_tokens": 500}, 500),
    ],
)
def test_the_budget_never_exceeds_what_the_model_accepts(settings, budget):
    assert build_context([user("Hi")], {"max_context_tokens": 2_000_000} | settings).tokens.budget == budget


@pytest.mark.parametrize(
    ("settings", "limit", "budget"),
    [
        ({}, 922_000, 922_000),
        ({"model": "claude-haiku-4-5"}, 200_000, 200_000 - 4096),
        ({"model": "mine"}, 100_000, 100_000),
        ({"model": "mine", "unknown_model_tokens": 7000}, 7000, 7000),
        ({"model": "mine", "models": {"mine": {"context_window": 500_000}}}, 500_000, 500_000 - 4096),
    ],
)
def test_the_default_budget_is_what_the_model_accepts(settings, limit, budget):
    built = build_context([user("Hi")], settings)
    assert (built.settings.max_context_tokens, built.tokens.budget, built.settings.has_budget) == (limit, budget, False)


def test_a_budget_that_equals_the_models_limit_still_counts_as_set():
    assert build_context([user("Hi")], {"max_context_tokens": 922_000}).settings.has_budget


def test_with_no_budget_a_long_message_is_sent_whole():
    messages = [user(" ".join(map(str, range(50_000))))]
    built = build_context(messages)
    assert built.tokens.context > 125_000 and built.request["messages"] == messages


def test_a_small_models_history_is_compacted_under_the_default_budget():
    built = build_context(chat(100), {"model": "mine", "models": {"mine": {"context_window": 800}}})
    assert built.summary and tokens_of_request(built.request) <= 700


def test_an_error_says_when_it_is_the_model_that_limits():
    with pytest.raises(CannotFit, match="the model's limit is 7168"):
        build_context([system("Be brief. " * 3000), user("Hi")], {"model": "gpt-4"})
    with pytest.raises(CannotFit, match="the default budget is 500"):
        build_context([system("Be brief. " * 3000), user("Hi")], {"model": "mine", "unknown_model_tokens": 500})


def test_an_output_cap_beyond_the_models_is_a_warning():
    [warning] = default_engine().validate({"model": "gpt-4o", "max_output_tokens": 20_000}).warnings
    assert "16384 that gpt-4o allows" in warning


@pytest.mark.parametrize(
    ("today", "warning"),
    [
        (date(2030, 1, 1), None),
        (date(2030, 4, 1), "the model mine shuts down on 2030-06-01"),
        (date(2030, 6, 1), "the model mine was due to shut down on 2030-06-01"),
    ],
)
def test_a_shutdown_is_announced_from_90_days_before(today, warning):
    settings = SessionConfig(model="mine", models={"mine": {"shutdown_date": "2030-06-01"}})
    assert shutdown_warning(settings, today) == warning


@pytest.mark.parametrize(
    ("model", "tokens", "cache", "dollars"),
    [
        ("gpt-5.4", (272_000, 1000), {}, 0.272 * 2.5 + 0.001 * 15),
        ("gpt-5.4", (300_000, 1000), {"cache_read": 100_000}, 0.2 * 5 + 0.1 * 0.5 + 0.001 * 22.5),
        ("claude-haiku-5-5", (200_000, 0), {"cache_written": 200_000}, 0.2 * 0.625),
        ("claude-opus-5-6", (1_000_000, 0), {}, 4),
        ("gemini-3.8-flash", (1_000_000, 0), {}, 1.5),
        ("mine", (1000, 0), {}, None),
    ],
)
def test_the_price_of_a_call_follows_the_cache_and_the_models_tiers(model, tokens, cache, dollars):
    assert call_price(facts(model), *tokens, **cache) == pytest.approx(dollars)


@pytest.mark.parametrize(
    "path",
    ["tool_response_retention_strategy.stages", "texts.repeated_line", "texts.summary_calls", "texts.summary_results"],
)
def test_a_retired_setting_is_refused_by_name(path):
    group, name = path.split(".")
    with pytest.raises(ConfigError, match=f"^{path}: unknown field"):
        SessionConfig.parse({group: {name: [1] if name == "stages" else "Words"}})
