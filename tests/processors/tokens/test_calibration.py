"""Learning from `usage` and `overflow`, against models whose way of counting the engine does not know."""

from itertools import pairwise

import pytest

from ctxstream.processors import CannotFit, Memory, build_context
from ctxstream.processors.testing import system, user
from tests.support.counting import tokens_of_request
from tests.support.histories import chat

BUDGET = 2000
SETTINGS = {"model": "mine", "max_context_tokens": BUDGET}
LONG = [*chat(30), user("Which slot was first?")]


def converse(ratio, settings=SETTINGS, turns=120):
    """Each request, with its size for a model that counts `ratio` times `o200k_base` and reports that."""
    messages, memory, usage, played = chat(turns), Memory(), None, []
    for end in (index + 1 for index, message in enumerate(messages) if message["role"] == "user"):
        built = build_context(messages[:end], settings, memory=memory, usage=usage)
        memory, usage = built.memory, {"prompt_tokens": round(ratio * tokens_of_request(built.request))}
        played.append((built, usage["prompt_tokens"]))
    return played


@pytest.mark.parametrize("ratio", [1, 1.7, 3])
@pytest.mark.parametrize("model", ["mine", "gpt-5.4"])
def test_requests_fit_the_models_count_and_still_use_the_budget(model, ratio):
    played = converse(ratio, SETTINGS | {"model": model})
    before_compaction = [size for (_, size), (built, _) in pairwise(played) if "summarized" in built.actions]
    assert max(size for _, size in played) <= BUDGET
    assert before_compaction and min(before_compaction) >= BUDGET * 2 / 3
    assert played[-1][0].tokens.context == pytest.approx(played[-1][1], rel=0.08)


def test_a_large_message_fits_though_it_counts_more_than_those_reported_so_far():
    first = build_context(LONG[:6], SETTINGS)
    usage = {"prompt_tokens": round(1.5 * tokens_of_request(first.request))}
    for words in range(600, 1200, 50):
        built = build_context([*LONG[:6], user("glaze " * words)], SETTINGS, memory=first.memory, usage=usage)
        assert 1.7 * tokens_of_request(built.request) <= BUDGET


def test_learning_changes_no_request_until_a_compaction():
    played = [built for built, _ in converse(1.7)]
    for earlier, built in pairwise(played):
        assert built.actions or built.messages[: len(earlier.messages)] == earlier.messages


def test_a_safety_factor_that_was_asked_for_stays():
    built, size = converse(1, SETTINGS | {"token_safety_factor": 2}, turns=30)[-1]
    assert built.tokens.context == 2 * size


@pytest.mark.parametrize("usage", [{"prompt_tokens": 3}, {"prompt_tokens": 10**9}, {"prompt_tokens": "many"}, {}, None])
def test_usage_that_cannot_be_the_requests_is_ignored(usage):
    first = build_context(LONG, SETTINGS)
    assert build_context(LONG, SETTINGS, memory=first.memory, usage=usage).tokens == first.tokens


def test_what_is_learned_belongs_to_one_model():
    first = build_context(LONG[:5], SETTINGS)
    usage, other = {"prompt_tokens": 2 * first.tokens.context}, SETTINGS | {"model": "other"}
    switched = build_context(LONG[:5], other, memory=first.memory, usage=usage)
    assert switched.tokens == first.tokens
    assert build_context(LONG[:5], SETTINGS, memory=switched.memory).tokens.context >= usage["prompt_tokens"]


@pytest.mark.parametrize("remembered", [True, False])
def test_each_overflow_without_figures_gives_a_smaller_request(remembered):
    built = build_context(LONG, {"model": "mine"})
    memory = built.memory if remembered else Memory()
    for _ in range(3):
        smaller = build_context(LONG, {"model": "mine"}, memory=memory, overflow="Input is too long.")
        assert smaller.tokens.context <= 0.75 * built.tokens.context and smaller.messages[-1] == LONG[-1]
        built, memory = smaller, smaller.memory


def test_one_overflow_with_figures_is_enough_for_the_rest_of_the_session():
    messages, settings, memory, overflows = chat(120), {"model": "mine"}, Memory(), 0
    for end in (index + 1 for index, message in enumerate(messages) if message["role"] == "user"):
        built = build_context(messages[:end], settings, memory=memory)
        if (size := 2 * tokens_of_request(built.request)) > 3000:
            error, overflows = f"prompt is too long: {size} tokens > 3000 maximum", overflows + 1
            built = build_context(messages[:end], settings, memory=built.memory, overflow=error)
        memory = built.memory
        assert 2 * tokens_of_request(built.request) <= 3000
    assert overflows == 1 and built.tokens.budget == 3000 - 3000 // 8


def test_a_new_budget_lifts_what_an_overflow_imposed():
    smaller = build_context(LONG, SETTINGS, overflow="too long")
    assert smaller.tokens.budget < BUDGET
    assert build_context(LONG, SETTINGS | {"max_context_tokens": 5000}, memory=smaller.memory).tokens.budget == 5000


def test_an_overflow_of_the_smallest_request_cannot_fit():
    with pytest.raises(CannotFit):
        build_context([system("Be brief. " * 100), user("Hi")], SETTINGS, overflow="too long")
